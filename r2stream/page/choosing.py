"""Which window to explain, and against what, when nobody has said."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from r2stream.alerts.rules import MIN_ROWS
from r2stream.page.series import Grid
from r2stream.query.history import History
from r2stream.query.periods import REFERENCE_WINDOWS, Period
from r2stream.text.buffers import Mask
from r2stream.text.durations import DAY_US

# A window that may yet get more rows needs this many, or half of the usual.
TELLING_ROWS = 100
_USUAL_FROM_WINDOWS = 4
_POINTS, _FURTHER = 720, 30
# How far back a better time is sought: the longer of these.
_MEMORY_US, _MEMORY_WINDOWS = 60 * DAY_US, 240
_CANDIDATES = 120
# Growths in 1 − R², beyond chance: a fall that matters, and one that shows a fault had already begun.
FALL, _TAINT = 1.25, 1.05
_STANDARD_ERRORS = 3.0

Figures = Mapping[str, Any]


def is_worse(now: Figures, before: Figures, by: float = FALL) -> bool:
    doubt = math.hypot(now["loss_doubt"], before["loss_doubt"])
    return bool(now["loss"] - before["loss"] > math.log(by) + _STANDARD_ERRORS * doubt)


def _rows(grid: Grid, chosen: Mask) -> Any:
    """A window of invalid rows says a great deal. One that only slides on over older rows says nothing new."""
    line = grid.line(chosen)
    return np.nan_to_num(line["n"] + line["skipped"]) * grid.end_in_rows(chosen)


def newest_telling_end(history: History, chosen: Mask, newest: Period) -> int:
    """That of the last window up to `newest` which has rows enough, be it provisional or not."""
    high, length = newest.high, newest.high - newest.low
    whole_to, reach = min(high - 1, history.provisional_from), REFERENCE_WINDOWS * length
    while True:  # Back until there are whole windows, which show how many rows are usual.
        low = max(high - reach, history.first_pane)
        grid = Grid(history, newest._replace(low=low), length, _POINTS, chosen)
        rows = _rows(grid, chosen)
        usual = rows[(rows > 0) & (grid.ends <= whole_to)]
        if low == history.first_pane or len(usual) * grid.stride >= _USUAL_FROM_WINDOWS * length:
            break
        reach *= _FURTHER
    half = max(np.median(usual) * length / grid.length / 2, 2) if len(usual) else 2
    while True:
        least = np.minimum(np.where(grid.ends <= whole_to, MIN_ROWS, TELLING_ROWS), half)
        telling = np.flatnonzero(rows >= least * grid.length / length)
        telling = telling if len(telling) else np.flatnonzero(rows)
        if not len(telling):
            return high
        high = min(int(grid.ends[telling[-1]]), high)
        finer = Grid(history, newest._replace(low=high - grid.length, high=high), length, _POINTS, chosen)
        if finer.stride >= grid.stride:
            return high
        grid, rows = finer, _rows(finer, chosen)


def _earlier(history: History, grid: Grid, chosen: Mask, like: Period) -> Iterator[tuple[Period, Figures]]:
    """Newest first, and none that is undefined."""
    line = grid.line(chosen)
    for point in np.flatnonzero((line["loss_doubt"] >= 0) & (grid.ends <= like.high))[::-1].tolist():
        high = int(grid.ends[point])
        low = max(high - grid.length, history.first_pane) if like.newest is None else high - grid.length
        yield like._replace(low=low, high=high), {name: line[name][point] for name in ("loss", "loss_doubt")}


def before_the_change(
    history: History, recent: Period, lines: Sequence[tuple[Mask, Figures, Figures]]
) -> Period:
    """`recent`, unless a fall had begun by then or it has no score. A line is its segments, now and recently."""
    length = recent.high - recent.low
    memory = _MEMORY_WINDOWS * length // REFERENCE_WINDOWS
    if history.axis.step and history.axis.is_time:
        memory = max(memory, _MEMORY_US // history.axis.step.amount)
    span = recent._replace(low=max(recent.high - memory, history.first_pane))
    if span.low >= span.high:
        return recent
    grid = Grid(history, span, length, _CANDIDATES, np.logical_or.reduce([line[0] for line in lines]))
    found = []
    for chosen, now, lately in lines:
        best, figures = recent, lately
        for period, own in _earlier(history, grid, chosen, recent):
            has_fallen = is_worse(now, figures)
            if has_fallen and period.high <= best.low and not is_worse(figures, own, _TAINT):
                break
            is_better = is_worse(figures, own, _TAINT) if has_fallen else is_worse(now, own)
            if is_better or (now["n"] and not figures["loss_doubt"] >= 0):
                best, figures = period, own
        found.append(best)
    return min(found, key=lambda period: period.high)
