"""Which windows are judged: each that has settled since the last look, the newest, and those whose labels are due."""

from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from r2stream.alerts.past import Past
from r2stream.alerts.windows import Windows
from r2stream.jit import Floats, Ints
from r2stream.stats.keys import MAX_PANE
from r2stream.text.buffers import Mask
from r2stream.text.durations import HOUR_US

# More missed windows than this, or more provisional ones, are judged several at a time.
_MAX_MISSED = 200
_MAX_EARLY = 32
# A segment whose window leaves more doubt than about 200 ordinary rows do is also judged on several together.
_SURE_LOSS = 0.17
_POOLED_WINDOWS = (4, 16, 64)
_POOLED_REVISED = 2
# The first hours of a window this long are no sample of the whole, since they are all of one time of day.
_LONG_US = 6 * HOUR_US
_NEARLY_ALL = 0.9


class Evidence:
    def __init__(
        self,
        past: Past,
        judged_to: int | None,
        changed: Collection[int],
        has_moved: Mask,
        gained: Ints,
        *,
        is_final: bool,
        has_lost_rows: bool,
    ) -> None:
        """Windows that end by `judged_to` have had their turn. `has_moved` marks the segments that get new panes.

        `changed` numbers the tumbling windows that have changed since the last look, and `gained` counts the
        panes by which each segment has moved on since then.
        """
        self._changed, self._gained = changed, gained
        # Whether a file was taken back since then.
        self.has_lost_rows = has_lost_rows
        self.past, self.history = past, past.history
        self._judged_to, self._has_moved, self._is_final = judged_to, has_moved, is_final
        self._current, self._length = self.history.frontier.current, self.history.length
        self.size = len(self._current)
        self.settled_end = min(self.history.newest_end, self.history.provisional_from)
        # Rows are still coming for the newest pane.
        self.complete_end = min(self.history.newest_end - 1, self.settled_end)

    def _ending(self, last_panes: Ints) -> Windows:
        totals = self.history.windows_ending(last_panes, self._length)
        return Windows(totals, self.size, last_panes + 1 - self._length, last_panes + 1)

    def _spanning(self, low: int, high: int) -> Windows:
        return Windows(self.history.panes.total(max(low, self.history.horizon), high), self.size, low, high)

    def _up_to(self, end: int) -> Windows:
        """Each segment's newest by then. One that has long had no rows is history, unless it only runs late."""
        is_live = (self._current >= end - 2 * self._length) | self._has_moved
        return self._ending(np.where(is_live, np.minimum(self._current, end - 1), -MAX_PANE))

    @cached_property
    def newest(self) -> Windows:
        """Settled or not."""
        history, length = self.history, self._length
        if history.axis.is_time:
            windows = self._up_to(history.newest_end)
        else:
            windows = self._ending(np.where(self._has_moved, self._current, -MAX_PANE))
        if history.axis.step and length < 4:
            windows.is_complete = windows.high < history.newest_end if history.axis.is_time else False
            if self.is_of_one_daytime:
                end = history.newest_end - length
                rows, ss_tot = (self.past.grid(end, length, 2, name) for name in ("rows", "ss_tot"))
                windows.is_complete |= windows["rows"] >= _NEARLY_ALL * np.where(rows[0], rows[0], np.inf)
                windows.least_ss_tot = np.where(
                    windows.is_complete | self._is_final, 0.0, np.fmin.reduce(ss_tot)
                )
        return windows

    @property
    def is_of_one_daytime(self) -> bool:
        return self._length < 4 and self.history.window_us >= _LONG_US

    @cached_property
    def complete(self) -> list[Windows]:
        """Oldest first. The last is judged again at each look, since late rows may have changed it."""
        end, length = self.complete_end, self._length
        if not self.history.axis.is_time:
            # Segments have their own row numbers, so each goes back to where it stood at the last look.
            unseen = np.minimum(np.maximum(self._gained, 1), self._current)
            backs = range(1, min(int(unseen.max(initial=1)), _MAX_MISSED * length) + 1, length)
            return [
                self._ending(np.where(back <= unseen, self._current - back, -MAX_PANE))
                for back in backs[::-1]
            ]
        if end <= -MAX_PANE:
            return []
        start = end if self._judged_to is None else max(self._judged_to, self.history.first_pane)
        stride = length * max(-(-(end - start) // (length * _MAX_MISSED)), 1)
        missed = [self._spanning(high - stride, high) for high in range(end - length, start, -stride)]
        return [*reversed(missed), self._up_to(end)]

    @cached_property
    def revised(self) -> list[Windows]:
        """Those that have had their turn, and have since got late rows, late labels or corrections."""
        length, stop = self._length, min(self._judged_to or -MAX_PANE, self.complete_end - 1)
        highs = sorted((number + 1) * length for number in self._changed)
        highs = [high for high in highs if self.history.horizon + length <= high <= stop]
        found = [self._spanning(high - length, high) for high in highs[-_MAX_MISSED:]]
        for windows in found:
            windows.is_revised = True
            windows.may_clear = False
        return found

    def _pooled_up_to(self, last: Windows, end: int) -> list[Windows]:
        """Longest first, for the segments that `last` says little about."""
        found, is_unsure = [], (last["n"] > 0) & ~(last["loss_doubt"] <= _SURE_LOSS)
        for count in _POOLED_WINDOWS:
            if is_unsure.any():
                found.append(windows := self._spanning(end - count * self._length, end).only(is_unsure))
                windows.last, windows.is_revised, windows.may_clear = last, last.is_revised, last.may_clear
                is_unsure &= ~(windows["loss_doubt"] <= _SURE_LOSS)
        return found[::-1]

    def pooled(self) -> Iterator[Windows]:
        """Once a window, and for the worst of those that were revised."""
        end, length = self.complete_end, self._length
        for last in sorted(self.revised, key=lambda each: -np.nan_to_num(each["loss"], nan=-99).max())[
            :_POOLED_REVISED
        ]:
            yield from self._pooled_up_to(last, int(last.high[0]))
        is_new = self._judged_to is None or end // length > self._judged_to // length
        if self.history.axis.is_time and self.complete and is_new:
            yield from self._pooled_up_to(self.complete[-1], end)

    @cached_property
    def early(self) -> list[Windows]:
        history, length, end = self.history, self._length, self.history.newest_end
        if not history.axis.is_time or self.settled_end >= end:
            return []
        start = max(self.settled_end, history.first_pane) // length * length
        stride = length * max(-(-(end - start) // (length * _MAX_EARLY)), 1)
        found = [
            self._spanning(low, low + stride) for low in range(start // stride * stride, end - length, stride)
        ]
        found = [windows for windows in (*found, self._up_to(end)) if windows["n"].any()]
        usual = self._usual_variance(found[0]) if found else 0.0
        for windows in found:
            windows.is_early = True
            windows.is_complete = (windows["coverage"] >= 0.99) & (windows.high < end)
            # The labels that come first may be those of small targets, which vary less.
            variance = windows["target_std"] ** 2
            whole = np.fmax(variance, usual) / variance * windows["ss_tot"] / windows["coverage"]
            is_newest = windows.high == end
            windows.least_ss_tot = np.fmax(whole, np.where(is_newest, self.newest.least_ss_tot, 0.0))
        return found

    def _usual_variance(self, oldest: Windows) -> Floats:
        """Of the target, in settled windows. Without those, predictions vary no more than it does."""
        end = max(self.settled_end, self.history.first_pane) // self._length * self._length
        settled = np.fmin.reduce(self.past.grid(end, self._length, 4, "target_std"))
        return np.where(np.isnan(settled), np.fmin(oldest["pred_std"], self.newest["pred_std"]), settled) ** 2

    def aged(self, age: int) -> Windows:
        """The newest that is so old. It can end an alert that a revision fired, having had its own time for one."""
        high = (self.history.newest_end - age) // self._length * self._length
        windows = self._spanning(high - self._length, high)
        windows.is_revised = True
        return windows

    def of_scores(self) -> Iterator[Windows]:
        """In the order in which their verdicts count."""
        yield from self.revised
        yield from self.complete
        yield from self.pooled()
        yield from self.early if self.settled_end < self.history.newest_end else [self.newest]

    def of_predictions(self) -> list[Windows]:
        """What needs no label waits for none."""
        if self.settled_end >= self.history.newest_end:
            return [*self.revised, *self.complete, self.newest]
        return [self._up_to(self.history.newest_end - 1), self.newest]
