"""From verdicts on segments to their alerts, for one look at a state."""

from collections.abc import Callable, Iterable

import numpy as np

from r2stream.alerts.evidence import Evidence
from r2stream.alerts.flow import SEGMENT_SILENT
from r2stream.alerts.ledger import Ledger
from r2stream.alerts.messages import Messages
from r2stream.alerts.rules import Verdict
from r2stream.alerts.windows import Windows
from r2stream.jit import Floats, Ints
from r2stream.rows.segments import show_name
from r2stream.store.checkpoint import Case, Event

_TOLD_STRETCHES = 8
_MAX_AGES = 50

_Stretches = list[tuple[int, int]]


def _with(stretches: _Stretches, low: int, high: int) -> _Stretches:
    touching = [(start, stop) for start, stop in stretches if low <= stop and high >= start]
    merged = (min([low, *(start for start, _ in touching)]), max([high, *(stop for _, stop in touching)]))
    return [*(each for each in stretches if each not in touching), merged][-_TOLD_STRETCHES:]


def _without(stretches: _Stretches, low: int, high: int) -> _Stretches:
    parts = (
        part for start, stop in stretches for part in ((start, min(stop, low)), (max(start, high), stop))
    )
    return [(start, stop) for start, stop in parts if start < stop]


class Cases:
    def __init__(self, ledger: Ledger, evidence: Evidence, rules: Iterable[str]) -> None:
        self.ledger, self.evidence, self.history = ledger, evidence, evidence.history
        self.messages = Messages(self.history)
        names = self.history.segments.names
        for rule in rules:  # A freed segment's alert must not pass to the one that got its number.
            for number, case in self._of_segments(rule):
                if number >= evidence.size or case.name != names[number]:
                    ledger.resolve(case, "its rows are older than --retain")
                    del ledger.cases(rule)[number]

    def _of_segments(self, rule: str) -> list[tuple[int, Case]]:
        return [(number, case) for number, case in self.ledger.cases(rule).items() if number >= 0]

    def open(self, rule: str) -> dict[int, Case]:
        return {number: case for number, case in self._of_segments(rule) if case.is_open}

    def aged(self, rules: Iterable[str]) -> list[Windows]:
        ages = sorted({case.age for rule in rules for case in self.open(rule).values()} - {0}, reverse=True)
        return [self.evidence.aged(age) for age in ages[:_MAX_AGES]]

    def limits(self, rule: str, count: int) -> list[Floats]:
        limits = np.full((count, self.evidence.size), np.nan)
        for number, case in self.open(rule).items():
            limits[:, number] = case.limits
        return list(limits)

    def update(
        self,
        rule: str,
        verdict: Verdict,
        windows: Windows,
        describe: Callable[[int], Event],
        recovery: Callable[[int], str],
        title: str = "",
    ) -> None:
        """A window that starts before the one that last spoke of a segment has no say, unless it was revised."""
        ledger, segments = self.ledger, self.history.segments
        fires = verdict.fires.copy()
        # What fired on rows that were taken back need not wait for its window to fill.
        is_mended = (verdict.clears & windows.is_revised) | (verdict.is_inside & self.evidence.has_lost_rows)
        is_mended &= not windows.is_pooled
        for number, case in self._of_segments(rule):
            low, high = int(windows.low[number]), int(windows.high[number])
            has_say = low >= case.low
            if case.is_open and fires[number]:
                self._tell(case, windows)
            elif case.is_open and has_say and verdict.clears[number] and windows.may_clear:
                if self.history.newest_end - high < case.age:
                    continue
                case.low = low
                ledger.resolve(case, recovery(number))
            elif case.is_open and case.causes and is_mended[number]:
                case.told, case.causes = _without(case.told, low, high), _without(case.causes, low, high)
                if not case.causes:
                    ledger.resolve(case, f"its rows were revised, and {recovery(number)}")
            if fires[number] and windows.is_revised:
                has_say = not any(low <= stop and high >= start for start, stop in case.told)
            fires[number] &= has_say and not case.is_open
        if not fires.any():
            return
        firing = np.flatnonzero(fires)
        self._make_room(rule, len(firing) - ledger.room(rule))
        room = ledger.room(rule)
        for rank, number in enumerate(firing[np.argsort(-verdict.badness[firing], kind="stable")].tolist()):
            name, before = segments.names[number], ledger.cases(rule).get(number)
            own_title = (title or rule.replace("_", " ")) + (
                f" for {show_name(segments.by, name)}" if name else ""
            )
            case = ledger.fire(rule, number, own_title, describe(number) if rank < room else None, name)
            case.limits = [float(limits[number]) for limits in verdict.limits]
            case.told = before.told if before else []
            self._tell(case, windows)

    def _tell(self, case: Case, windows: Windows) -> None:
        low, high = windows.period(case.number)[:2]
        if not windows.may_clear:  # Newer windows may yet be revised as this one was.
            case.age = max(case.age, self.history.newest_end - high + 2 * self.history.length)
        case.low = max(case.low, low)
        case.told = _with(case.told, low, high)
        case.causes = _with(case.causes, *(windows.last or windows).period(case.number)[:2])

    @property
    def gaps(self) -> Ints:
        """In panes: how long each segment has had no rows, as far as they have settled."""
        return self.evidence.settled_end - 1 - self.history.frontier.current

    def _make_room(self, rule: str, wanted: int) -> None:
        """Alerts of segments that have no rows give way to those that have."""
        gaps = self.gaps
        shown = [case for case in self.open(rule).values() if case.event and self.history.axis.is_time]
        stale = [
            case for case in shown if gaps[case.number] >= 2 * self.history.length and rule != SEGMENT_SILENT
        ]
        for case in sorted(stale, key=lambda case: -gaps[case.number])[: max(wanted, 0)]:
            self.retire(case, "it has no new rows, and its place is needed")

    def retire(self, case: Case, why: str) -> None:
        self.ledger.resolve(case, f"retired, since {why}")
        # Only a window with a newer pane may fire it again.
        reach = 0 if case.rule == SEGMENT_SILENT else self.history.length - 1
        case.low = int(self.history.frontier.current[case.number]) + 1 - reach
