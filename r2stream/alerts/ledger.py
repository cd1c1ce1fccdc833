"""Which alerts are firing. Each fires once and resolves once, across restarts too."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import islice
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from msgspec.structs import replace

from r2stream.errors import log
from r2stream.rows.segments import Name
from r2stream.stats.keys import MAX_PANE
from r2stream.store.checkpoint import AlertNotes, Case, Event
from r2stream.text.times import format_time

if TYPE_CHECKING:
    from r2stream.alerts.couriers import Courier

WHOLE_RUN, _SUMMARY = -1, -(2**40)
# A fault that hits every segment should not page for every segment.
MAX_FIRING_PER_RULE = 50
# The rules that compare with the usual, and that nobody asked for by name.
_UNASKED = ("prediction_drift", "segment_silent", "lost_labels", "not_judging")
_LOW_CAP = 10
_RECENT_EVENTS = 50
_NAMED_IN_SUMMARY = 5
_KEPT_IN_RESOLUTION = ("rule", "segment", "title", "since", "monitor", "view", "url")


def headline(event: Event) -> str:
    monitor = f"[{event['monitor']}] " if "monitor" in event else ""
    return f"{event['state'].upper()} {monitor}{event['title']}"


class Ledger:
    """A case is numbered by its segment, or else below zero. One past the cap is open, but has no event."""

    def __init__(
        self,
        stored: AlertNotes,
        couriers: Sequence[Courier],
        monitor: str | None = None,
        public_url: str | None = None,
    ) -> None:
        self.now_us = 0
        self._couriers, self._public_url = couriers, public_url
        self._named = {"monitor": monitor} if monitor else {}
        self._cases: defaultdict[str, dict[int, Case]] = defaultdict(dict)
        for case in stored.cases:
            self._cases[case.rule][case.number] = case
        self._stored, self._rules, self._recent = stored, stored.rules, stored.recent
        self._fresh: list[Event] = []
        # What waits for an address that is no longer given goes to any that is new, as when one was mended.
        self._parked = dict(stored.unsent)
        strays = [
            events for name, events in self._parked.items() if name not in {each.name for each in couriers}
        ]
        for courier in couriers:
            courier.take(stored.unsent.get(courier.name, max(strays, key=len, default=[])))
            self._parked = {}

    def cases(self, rule: str) -> dict[int, Case]:
        """Closed ones stay a while, so that the rows that fired them cannot again."""
        return self._cases[rule]

    def open(self, rule: str) -> dict[int, Case]:
        return {number: case for number, case in self._cases[rule].items() if case.is_open}

    def room(self, rule: str) -> int:
        cap = _LOW_CAP if rule in _UNASKED else MAX_FIRING_PER_RULE
        shown = (case for number, case in self._cases[rule].items() if case.event and number != _SUMMARY)
        return cap - len(list(islice(shown, cap)))

    def fire(self, rule: str, number: int, title: str, details: Event | None, name: Name = ()) -> Case:
        """Without `details`, it goes only into the rule's summary."""
        case = self._cases[rule][number] = Case(rule, number, name, title, opened_us=self.now_us)
        if details:
            time = format_time(self.now_us)
            event = {
                "state": "firing",
                "rule": rule,
                "time": time,
                "since": time,
                "segment": {},
                "title": title,
            }
            case.event = event | self._named | self._link(details.get("view", {})) | details
            self._announce(case.event)
        return case

    def _link(self, view: dict[str, str]) -> Event:
        query = urlencode(self._named | view)
        return {"url": self._public_url + f"?{query}" * bool(query)} if self._public_url else {}

    def _announce(self, event: Event) -> None:
        self._fresh.append(event | {"text": f"{headline(event)}: {event['detail']}"})

    def resolve(self, case: Case, detail: str) -> None:
        if event := case.event:
            kept = {name: event[name] for name in _KEPT_IN_RESOLUTION if name in event}
            news = {"state": "resolved", "time": format_time(self.now_us), "detail": detail}
            self._announce(kept | news)
        case.is_open, case.event = False, None
        if case.number < 0:
            del self._cases[case.rule][case.number]

    def set(
        self, rule: str, problem: str | None, recovery: str | None, number: int = WHOLE_RUN, title: str = ""
    ) -> None:
        """For what is about no one segment. With neither sentence, it stays as it is."""
        case = self._cases[rule].get(number)
        if problem and case and case.event:
            case.event["detail"] = problem
        elif problem and not case:
            has_room = number in (WHOLE_RUN, _SUMMARY) or self.room(rule) > 0
            self.fire(
                rule, number, title or rule.replace("_", " "), {"detail": problem} if has_room else None
            )
        elif not problem and recovery and case:
            self.resolve(case, recovery)

    def forget_closed(self, before: int = MAX_PANE) -> None:
        for rule, cases in self._cases.items():
            self._cases[rule] = {
                number: case for number, case in cases.items() if case.is_open or case.low >= before
            }

    def settle(self, rules: Collection[str]) -> AlertNotes:
        """Store these before `send`, so that a crash may repeat a message but never loses one."""
        self._rules = sorted(rules)
        for rule in list(self._cases):
            for case in self.open(rule).values() if rule not in rules else ():
                self.resolve(
                    case, "the rule was removed" if rules else "the run was restarted without alerts"
                )
            titles = [case.title for case in self.open(rule).values() if case.event is None]
            named = "; ".join(titles[:_NAMED_IN_SUMMARY])
            problem = f"{len(titles):,} more are firing, and get no alert of their own. Among them: {named}."
            self.set(rule, problem if titles else None, "none is left", _SUMMARY, f"{rule} for many more")
        self._recent = (self._recent + self._fresh)[-_RECENT_EVENTS:]
        if not rules:  # Whoever was paged is still owed the end of it.
            self._parked = {name: events + self._fresh for name, events in self._parked.items()}
        return self._notes()

    def _notes(self) -> AlertNotes:
        unsent = {courier.name: [*courier.unsent, *self._fresh] for courier in self._couriers}
        cases = [case for rule in self._rules for case in self._cases[rule].values()]
        troubles = [
            f"alerts cannot be sent to {each.label}: {each.trouble}"
            for each in self._couriers
            if each.trouble
        ]
        own = {"rules": self._rules, "cases": cases, "recent": self._recent, "unsent": self._parked | unsent}
        self._stored = replace(self._stored, **own, troubles=troubles)
        return self._stored

    def send(self) -> None:
        fresh, self._fresh = self._fresh, []
        for event in fresh:
            log.warning("%s%s", event["text"], f" {event['url']}" if "url" in event else "")
        for courier in self._couriers if fresh else ():
            courier.take(fresh)

    def close(self) -> AlertNotes:
        for courier in self._couriers:
            courier.close()
        return self._notes()
