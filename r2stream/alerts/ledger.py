"""Which alerts are firing. Each fires once and resolves once, across restarts too."""

import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

from r2stream.alerts.couriers import Courier, Event
from r2stream.store.database import Database
from r2stream.text.times import format_time

log = logging.getLogger("r2stream")

WHOLE_RUN = -1
# A fault that hits every segment should not page for every segment.
MAX_FIRING_PER_RULE = 50
_RECENT_EVENTS = 50


class Ledger:
    def __init__(self, database: Database, couriers: Sequence[Courier], rules: Collection[str]) -> None:
        self._database, self._couriers = database, couriers
        stored = database.load("alerts", {})
        self._firing: dict[tuple[str, int], Event] = {
            (rule, number): event for rule, number, event in stored.get("firing", ())
        }
        self._recent: list[Event] = stored.get("recent", [])
        self._fresh: list[Event] = []
        self._rules = sorted(rules)
        for courier in couriers:
            courier.take(stored.get("unsent", {}).get(courier.name, []))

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

    def settle(self, now_us: int) -> None:
        """Store first and send after, so that a crash may repeat a message but never loses one."""
        for rule, number in [key for key in self._firing if key[0] not in self._rules]:
            self.resolve(rule, number, now_us, "the rule was removed")
        fresh, self._fresh = self._fresh, []
        self._recent = (self._recent + fresh)[-_RECENT_EVENTS:]
        stored: dict[str, Any] = {
            "rules": self._rules,
            "firing": [(*key, event) for key, event in self._firing.items()],
            "recent": self._recent,
            "unsent": {courier.name: [*courier.unsent.copy(), *fresh] for courier in self._couriers},
        }
        with self._database.transaction(write=True):
            self._database.save(alerts=stored)
        for event in fresh:
            log.warning("%s", event["text"])
        for courier in self._couriers if fresh else ():
            courier.take(fresh)
