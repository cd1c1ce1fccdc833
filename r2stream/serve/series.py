"""Windows over a range, at a resolution that keeps any range quick to answer."""

from typing import Any, NamedTuple

import numpy as np

from r2stream.jit import Ints
from r2stream.query.history import History
from r2stream.query.periods import Period
from r2stream.query.results import pool
from r2stream.stats.figures import STATUSES, figures_of
from r2stream.stats.keys import segment_major
from r2stream.stats.panes import Panes, slide
from r2stream.store.pane_table import coarsen

_MAX_STATES = 150_000
_SHOWN = ("n", "skipped", "r2", "r2_low", "r2_high", "rmse", "bias")


def shown_of(history: History) -> tuple[str, ...]:
    return _SHOWN + ("skill", "skill_low", "skill_high") * history.settings.compares


class Grid(NamedTuple):
    """Window i ends with the stretch `first + i`, where a stretch is `stride` panes."""

    level: int
    stride: int
    # The window, in stretches.
    length: int
    first: int
    windows: int


def plan(history: History, span: Period, length: int, points: int) -> Grid:
    """The finest grid within the limits. Its window is rounded up to a whole number of stretches."""
    panes, levels = span.high - span.low, history.panes.levels
    reach = min(panes + length, history.panes.count_between(span.low - length, span.high))
    least = max(-(-panes // points), 1)
    affordable = [level for level in levels if reach // level * len(history.segments) <= _MAX_STATES]
    level = max(min(affordable, default=levels[-1]), max(level for level in levels if level <= 2 * least - 1))
    stride = -(-least // level) * level
    stretches = -(-length // stride)
    first = max(span.low // stride, -(-history.horizon // stride) + stretches - 1)
    return Grid(level, stride, stretches, first, max((span.high - 1) // stride + 1 - first, 0))


def read_stretches(history: History, grid: Grid) -> Panes:
    factor = grid.stride // grid.level
    low, high = grid.first - grid.length + 1, grid.first + grid.windows
    return coarsen(history.panes.read(low * factor, high * factor, grid.level), factor)


def windows_on(grid: Grid, stretches: Panes, groups: Ints) -> Panes:
    """`groups` gives each segment's line, or -1 to leave it out."""
    pooled = pool(stretches.where(groups[stretches.segments] >= 0), groups)[0]
    lines = np.arange(groups.max(initial=-1) + 1)[:, np.newaxis]
    return slide(pooled, segment_major(lines, grid.first + np.arange(grid.windows)).ravel(), grid.length)


def lines_of(grid: Grid, windows: Panes, lines: int, names: tuple[str, ...]) -> dict[str, Any]:
    """For each figure, a row a line and a column a window. A window with no rows is NaN."""
    figures = figures_of(windows.states)
    found = {}
    for name in names:
        found[name] = np.full((lines, grid.windows), np.nan)
        found[name][windows.segments, windows.panes - grid.first] = figures[name]
    return found


def series(
    history: History, span: Period, length: int, selections: list[dict[str, str | None]], points: int
) -> dict[str, Any]:
    assert history.axis.step
    grid = plan(history, span, length, points)
    stretches, ends = read_stretches(history, grid), (grid.first + 1 + np.arange(grid.windows)) * grid.stride
    lines = []
    for selection in selections:
        windows = windows_on(grid, stretches, np.where(history.select(selection), 0, -1))
        figures = lines_of(grid, windows, 1, (*shown_of(history), "status", "coverage"))
        found = {name: rows[0].tolist() for name, rows in figures.items()}
        found["status"] = ["no_rows" if code != code else STATUSES[int(code)] for code in found["status"]]
        found |= {name: np.nan_to_num(figures[name][0]).astype(int).tolist() for name in ("n", "skipped")}
        lines.append({"select": selection} | found)
    step = history.axis.step
    return {
        "window": str(step.times(grid.length * grid.stride)),
        "step": str(step.times(grid.stride)),
        "coarsened": grid.length * grid.stride != length,
        "window_end": [history.edge(end) for end in ends.tolist()],
        "provisional": (ends > history.provisional_from).tolist(),
        "lines": lines,
    }
