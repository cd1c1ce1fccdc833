"""Which alerts are firing. Each fires once and resolves once, across restarts too."""

from collections.abc import Callable, Collection, Sequence

from r2stream.alerts.couriers import Courier, Event
from r2stream.errors import log
from r2stream.store.checkpoint import AlertNotes
from r2stream.text.times import format_time

WHOLE_RUN = -1
# A fault that hits every segment should not page for every segment.
MAX_FIRING_PER_RULE = 50
_RECENT_EVENTS = 50


class Ledger:
    def __init__(self, stored: AlertNotes, couriers: Sequence[Courier], rules: Collection[str]) -> None:
        self._couriers = couriers
        self._firing = {(rule, number): event for rule, number, event in stored.firing}
        self._recent = stored.recent
        self._fresh: list[Event] = []
        self._rules = sorted(rules)
        for courier in couriers:
            courier.take(stored.unsent.get(courier.name, []))

    def firing(self, rule: str) -> dict[int, Event]:
        return {number: event for (own, number), event in self._firing.items() if own == rule}

    def fire(self, rule: str, number: int, now_us: int, describe: Callable[[], Event]) -> bool:
        """`number` is the segment's. Returns whether the rule has room for more."""
        if len(self.firing(rule)) >= MAX_FIRING_PER_RULE:
            return False
        if (rule, number) not in self._firing:
            event = {"state": "firing", "rule": rule, "time": format_time(now_us), "segment": {}} | describe()
            self._firing[rule, number] = event
            self._fresh.append(event | {"text": f"FIRING {event['title']}: {event['detail']}"})
        return True

    def resolve(self, rule: str, number: int, now_us: int, detail: str) -> None:
        if event := self._firing.pop((rule, number), None):
            kept = {name: event[name] for name in ("rule", "segment", "title")}
            text = f"RESOLVED {event['title']}: {detail}"
            self._fresh.append(
                {"state": "resolved", "time": format_time(now_us), **kept, "detail": detail, "text": text}
            )

    def settle(self, now_us: int) -> AlertNotes:
        """Store these before `send`, so that a crash may repeat a message but never loses one."""
        for rule, number in [key for key in self._firing if key[0] not in self._rules]:
            self.resolve(rule, number, now_us, "the rule was removed")
        self._recent = (self._recent + self._fresh)[-_RECENT_EVENTS:]
        return self._notes()

    def _notes(self) -> AlertNotes:
        unsent = {courier.name: [*courier.unsent.copy(), *self._fresh] for courier in self._couriers}
        firing = [(*key, event) for key, event in self._firing.items()]
        return AlertNotes(self._rules, firing, self._recent, unsent)

    def send(self) -> None:
        fresh, self._fresh = self._fresh, []
        for event in fresh:
            log.warning("%s", event["text"])
        for courier in self._couriers if fresh else ():
            courier.take(fresh)

    def close(self) -> AlertNotes:
        for courier in self._couriers:
            courier.close()
        return self._notes()
