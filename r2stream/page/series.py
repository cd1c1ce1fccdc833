"""Windows over a range, at a resolution that keeps any range quick to answer."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from r2stream.alerts.windows import judged_figures
from r2stream.jit import Floats, Ints
from r2stream.query.history import History
from r2stream.query.periods import Period, shifts_of
from r2stream.stats.figures import CHARTED, NEEDS, STATUSES, figures_of
from r2stream.stats.keys import SEGMENTS_PER_BLOCK, pane_keys, segment_major
from r2stream.stats.panes import Panes, combine, regroup, slide
from r2stream.stats.pooling import pool_segments
from r2stream.stats.windows import Marks, marked_windows
from r2stream.store.pane_table import coarsen
from r2stream.text.buffers import Mask

# How many states a grid may read.
FOR_A_SERIES, FOR_A_CHART, FOR_A_GLANCE = 150_000, 75_000, 20_000
_MIN_PANES = 12
_SHOWN = (*CHARTED, "skipped", "r2_low", "r2_high", "skill_low", "skill_high")

# For each figure, a row a line and a column a window. A window with no rows is NaN.
Lines = dict[str, Floats]


def shown_of(history: History) -> tuple[str, ...]:
    return tuple(name for name in _SHOWN if history.settings.offers(NEEDS[name]))


class Grid:
    """The finest one within the limits, of stretches of `stride` panes. A window is a whole number of them."""

    def __init__(
        self, history: History, span: Period, length: int, points: int, wanted: Mask, states: int
    ) -> None:
        self._history, self._wanted, self._shifts = history, wanted, shifts_of(history, span)
        self._is_shifted = bool(self._shifts[wanted].any())
        self._groups = np.unique(np.flatnonzero(wanted) // SEGMENTS_PER_BLOCK)
        read = max(min(len(wanted), len(self._groups) * SEGMENTS_PER_BLOCK), 1)
        affordable = max(states // read, _MIN_PANES)
        low, levels = span.low, history.panes.levels
        if self._is_shifted:  # Roll-ups are of no use where each segment has its own edges.
            low, levels = max(low, span.high - max(FOR_A_CHART // len(wanted), 1)), [1]
        reach = min(span.high - low + length, history.panes.count_between(low - length, span.high))
        least = max(-(-(span.high - low) // points), 1)
        finest = min((level for level in levels if reach // level <= affordable), default=levels[-1])
        self._level = max(finest, max(level for level in levels if level <= 2 * least - 1))
        self.stride = -(-least // self._level) * self._level
        self._stretches = -(-length // self.stride)
        self._first = max(low // self.stride, -(-history.horizon // self.stride) + self._stretches - 1)
        # Of each window, in panes.
        self.length = self._stretches * self.stride
        self.ends: Ints = (np.arange(self._first, (span.high - 1) // self.stride + 1) + 1) * self.stride

    @cached_property
    def _read(self) -> Panes:
        panes, factor = self._history.panes, self.stride // self._level
        low, high = (self._first - self._stretches + 1) * factor, (self._first + len(self.ends)) * factor
        if not self._is_shifted:
            return coarsen(panes.read(low, high, self._level, self._groups), factor)
        segments = np.flatnonzero(self._wanted)
        marks = Marks.of(*(segment_major(segments, edge + self._shifts[segments]) for edge in (low, high)))
        parts = (
            regroup(pane_keys((own.panes - self._shifts[own.segments]) // factor, own.segments), own.states)
            for own in marked_windows(panes, marks, 1)
        )
        return combine(list(parts))

    def of_groups(self, groups: Ints, count: int) -> Lines:
        """`groups` gives each segment's line, or -1 to leave it out."""
        is_wanted = groups[self._read.segments] >= 0
        own = self._read if is_wanted.all() else self._read.where(is_wanted)
        keys, is_whole = pane_keys(own.panes, groups[own.segments]), len(groups) > 1 and not groups.any()
        pooled = pool_segments(keys, own.states, every_segment=is_whole)
        ends = segment_major(np.arange(count)[:, np.newaxis], self._first + np.arange(len(self.ends)))
        windows, found = slide(pooled, ends.ravel(), self._stretches), {}
        for name, values in judged_figures(windows.states).items():
            found[name] = np.full((count, len(self.ends)), np.nan)
            found[name][windows.segments, windows.panes - self._first] = values
        return found

    def end_in_rows(self, chosen: Mask) -> Mask:
        """Which windows have a scored or skipped row in their last stretch."""
        own = self._read.where(chosen[self._read.segments])
        figures = figures_of(own.states)
        return np.isin(self.ends // self.stride - 1, own.panes[figures["n"] + figures["skipped"] > 0])

    def line(self, chosen: Mask) -> dict[str, Floats]:
        return {name: rows[0] for name, rows in self.of_groups(np.where(chosen, 0, -1), 1).items()}


def described(history: History, grid: Grid, lines: Sequence[tuple[Any, Mask]]) -> dict[str, Any]:
    """Each of `lines` is a selection and its segments."""
    step, shown = history.axis.step, []
    assert step
    for select, chosen in lines:
        figures = grid.line(chosen)
        found: dict[str, Any] = {name: figures[name].tolist() for name in (*shown_of(history), "coverage")}
        found["status"] = ["no_rows" if code != code else STATUSES[int(code)] for code in figures["status"]]
        found |= {name: np.nan_to_num(figures[name]).astype(int).tolist() for name in ("n", "skipped")}
        shown.append({"select": select} | found)
    return {
        "window": str(step.times(grid.length)),
        "step": str(step.times(grid.stride)),
        "window_end": [history.edge(end) for end in grid.ends.tolist()],
        "provisional": (grid.ends > history.provisional_from).tolist(),
        "lines": shown,
    }
