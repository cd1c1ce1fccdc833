"""Which windows have had their labels, judged without being fooled by the quick ones that arrive first.

A window settles by the first of three kinds of evidence: its coverage has reached that of older ones; it is older
than nearly all labels have lately been, which holds when coverage falls; or it is older than --max-delay.
"""

import math

import numpy as np

from r2stream.jit import Ints
from r2stream.join.coverage import Coverage
from r2stream.join.delays import Delays
from r2stream.join.notes import JoinNotes
from r2stream.rows.progress import Progress
from r2stream.settings import Settings
from r2stream.stats.keys import MAX_PANE
from r2stream.text.durations import DAY_US, HOUR_US
from r2stream.text.times import NO_TIME

# A lower plateau may be only the first wave of labels, so it must last a quarter of --max-delay, or a week.
_PLAUSIBLE_COVERAGE = 0.45
_LOW_PLATEAU_US = 7 * DAY_US
_REST_US = 3 * HOUR_US


class Maturity:
    def __init__(self, settings: Settings, notes: JoinNotes) -> None:
        self._axis, self._notes = settings.axis, notes
        self._max_delay_us = settings.duration_us("max_delay")
        self._given_us = settings.duration_us("mature_after")
        step_us = self._axis.step.amount if self._axis.step else 1
        self._ticks = math.gcd(step_us, 8)
        self._tick_us = step_us // self._ticks
        self._is_learnt = self._given_us is None and self._max_delay_us is not None and self._axis.is_time
        self._coverage = Coverage(notes.coverage)
        self._delays = Delays(notes.delays)

    @property
    def is_blank(self) -> bool:
        return self._is_learnt and not self._notes.coverage

    def forget(self) -> None:
        self._coverage = Coverage(b"")

    def see(self, times_us: Ints, *, are_labelled: bool, sign: int = 1) -> None:
        """The times of usable predictions that have just arrived, or just been labelled. A `sign` of -1 undoes that."""
        if self._is_learnt:
            self._coverage.add(
                self._axis.panes_of(times_us, self._ticks), are_labelled=are_labelled, sign=sign
            )

    def hear(self, times_us: Ints, waits_us: Ints) -> None:
        """Of predictions that have just been labelled. Those from before the first labels were a backlog."""
        if self._max_delay_us and self._notes.heard_us != NO_TIME:
            self._delays.add(waits_us[times_us >= self._notes.heard_us])

    def advance(self, clock_us: int, predictions: Progress, labels: Progress) -> range:
        """To where the labels have been read. Returns the last panes of the windows that stop being provisional."""
        notes, before = self._notes, self._notes.provisional_from
        if self._max_delay_us and notes.heard_us != NO_TIME:
            self._learn(clock_us, self._max_delay_us)
        notes.mature_after_us = wait_us = self._max_delay_us if self._given_us is None else self._given_us
        notes.low_coverage = None
        if wait_us is None or not self._axis.is_time:
            notes.provisional_from = MAX_PANE
            return range(0)
        due = [before if before < MAX_PANE else -MAX_PANE]
        if self._is_learnt:
            due += self._due_by_coverage(max(clock_us, predictions.furthest_us), wait_us, labels)
        if clock_us != NO_TIME:
            due.append(self._axis.pane_at(clock_us - (notes.mature_after_us or 0)))
        read_to = self._axis.pane_at(predictions.reached_us) if predictions.is_behind else MAX_PANE
        notes.provisional_from = max(due[0], min(max(due), read_to))
        notes.coverage = self._coverage.stored()
        return range(before, notes.provisional_from)

    def _learn(self, clock_us: int, max_delay_us: int) -> None:
        """A delay is known once labels have had as long again to come later."""
        notes, span_us = self._notes, clock_us - self._notes.heard_us
        if (elapsed_us := clock_us - max(notes.learnt_us, notes.heard_us)) > 0:
            notes.learnt_us = clock_us
            self._delays.fade(
                (elapsed_us / max_delay_us * 4, elapsed_us / min(notes.window_us, max_delay_us))
            )
        notes.delays, learnt = self._delays.stored(), self._delays.quantiles()
        is_known = learnt and (span_us >= max_delay_us or 0 < span_us >= 2 * learnt[1])
        notes.median_delay_us, notes.late_delay_us = learnt if learnt and is_known else (None, None)

    def _due_by_coverage(self, now_us: int, max_delay_us: int, labels: Progress) -> list[int]:
        """Panes before which all are settled. It also shortens `mature_after_us`, where coverage allows."""
        notes = self._notes
        if now_us == NO_TIME:
            return []
        now, longest = (
            int(self._axis.panes_of(np.array([now_us]), self._ticks)[0]),
            max_delay_us // self._tick_us,
        )
        self._coverage.fold(now, now - longest - longest // 4 - self._ticks)
        found = self._coverage.plateau(
            now, notes.window_us // self._tick_us, longest, _REST_US // self._tick_us
        )
        has_lasted = found.level > 0 and found.span * self._tick_us >= min(max_delay_us // 4, _LOW_PLATEAU_US)
        is_plausible = (found.level >= _PLAUSIBLE_COVERAGE or has_lasted) and not found.is_rising
        notes.is_filling = found.is_rising and found.span < longest
        if not (is_plausible or found.is_rising or labels.is_behind):
            notes.low_coverage = found.level
        if notes.late_delay_us is not None and (is_plausible or found.span >= longest or not found.span):
            notes.mature_after_us = min(notes.late_delay_us, max_delay_us)
        # Labels that are read in no order make a plateau of their own, until they are all read.
        may_be_level = (is_plausible or found.span >= longest) and not labels.is_behind
        ends = (found.complete_to, found.level_to if may_be_level else None)
        return [end // self._ticks for end in ends if end is not None]
