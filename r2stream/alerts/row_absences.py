"""Segments that have stopped, where windows are of rows."""

from collections.abc import Iterable

import numpy as np

from r2stream.alerts.absences import version_fields
from r2stream.alerts.cases import Cases
from r2stream.alerts.flow import RETIRED_SPELLS, SEGMENT_SILENT
from r2stream.alerts.rules import Verdict
from r2stream.alerts.siblings import siblings_of
from r2stream.alerts.windows import Windows
from r2stream.query.history import History
from r2stream.stats.panes import NO_PANES
from r2stream.store.checkpoint import Event
from r2stream.text.buffers import Mask
from r2stream.text.durations import DAY_US
from r2stream.text.times import format_time

_MISSED_US, _MISSED_ROWS = 4 * DAY_US, 30


def _were_replaced(history: History, heard: np.ndarray) -> Mask:
    began = np.where(history.silences == 0, heard["first"], np.nan)
    successors = siblings_of(history.segments).most(began, version_fields(history.segments.by))
    return (history.silences > 0) & (successors > heard["first"])


def missed_segments(history: History) -> Mask:
    """Those that have lately fallen silent when rows were to be expected, with no newer version in their place."""
    activity, size = history.checkpoint.activity, len(history.segments)
    if not activity:
        return np.zeros(size, np.bool_)
    heard = activity.of_segments(size)
    is_recent = (heard["wall_us"] > activity.wall_us - _MISSED_US) | (history.silences == 1)
    is_due = (activity.missed_rows(size) >= _MISSED_ROWS) & (heard["rows"] >= _MISSED_ROWS)
    is_missed: Mask = (history.silences > 0) & is_due & is_recent
    return is_missed & ~_were_replaced(history, heard) if is_missed.any() else is_missed


class RowAbsenceRules:
    names = (SEGMENT_SILENT,)

    def judge(self, cases: Cases, rules: Iterable[str], _is_quiet: Mask) -> None:
        history, current = cases.history, cases.history.frontier.current
        assert history.checkpoint.activity
        heard = history.checkpoint.activity.of_segments(len(history.segments))
        is_missed, silences = missed_segments(history)[: len(current)], history.silences[: len(current)]

        def describe(number: int) -> Event:
            since = format_time(int(heard["wall_us"][number]))
            return cases.messages.about(number, None, f"it has had no rows since {since}, while others have.")

        verdict = Verdict(is_missed, silences == 0, heard["rows"][: len(current)].astype(float))
        newest = Windows(NO_PANES, len(current), current, current + 1)
        cases.update(SEGMENT_SILENT, verdict, newest, describe, lambda _: "it has rows", "no rows")
        if not silences.any():
            return
        is_gone = (silences >= RETIRED_SPELLS) | _were_replaced(history, heard)[: len(current)]
        for rule in rules:
            for number, case in cases.open(rule).items():
                if silences[number] and not is_missed[number] and (is_gone[number] or rule == SEGMENT_SILENT):
                    cases.retire(case, "it has no new rows")
