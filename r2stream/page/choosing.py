"""Which window to explain, and against what, when nobody has said."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from r2stream.alerts.rules import MIN_ROWS
from r2stream.alerts.windows import Windows
from r2stream.page.series import FOR_A_CHART, Grid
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
# Growths in 1 − R², beyond chance: a fall that matters, and one that shows a fault had already begun.
FALL, _TAINT = 1.25, 1.05
_STANDARD_ERRORS = 3.5

Figures = Mapping[str, Any] | Windows
FiguresIn = Callable[[Period], Figures]


def is_worse(now: Figures, before: Figures, by: float = FALL, errors: float = _STANDARD_ERRORS) -> Any:
    doubt = np.hypot(now["loss_doubt"], before["loss_doubt"])
    return now["loss"] - before["loss"] > np.maximum(math.log(by), errors * doubt)


def have_fallen(now: Figures, before: Figures, by: float = FALL) -> Any:
    """For one set of rows, or each of many. A target that narrows each night is no fault of the model's."""
    chance = ndtr(-_STANDARD_ERRORS) / max(np.count_nonzero(now["n"]), 1)
    has_rows = np.minimum(now["n"], before["n"]) >= MIN_ROWS
    has_grown = now["rmse"] > math.sqrt(by) * before["rmse"]
    return has_rows & has_grown & is_worse(now, before, by, -ndtri(chance))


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
        grid = Grid(history, newest._replace(low=low), length, _POINTS, chosen, FOR_A_CHART)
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
        finer = Grid(
            history, newest._replace(low=high - grid.length, high=high), length, _POINTS, chosen, FOR_A_CHART
        )
        if finer.stride >= grid.stride:
            return high
        grid, rows = finer, _rows(finer, chosen)


def earlier(history: History, recent: Period) -> Iterator[Period]:
    """Stretches like it, ever further back. Their edges are those of roll-ups, so each is quick to read."""
    length, first = recent.high - recent.low, history.first_pane
    memory = _MEMORY_WINDOWS * length // REFERENCE_WINDOWS
    if history.axis.step and history.axis.is_time:
        memory = max(memory, _MEMORY_US // history.axis.step.amount)
    back, last = length // 2, recent
    while last.low > first and recent.high - last.high < memory:
        level = max(level for level in history.panes.levels if level <= max(length, back // 4))
        high = (recent.high - back) // level * level
        if history.axis.is_time:  # Past any silence.
            high = -(-(history.panes.extent(first, high) or (first, first))[1] // level) * level
        low = high - -(-length // level) * level
        if low <= first:
            low, high = first, min(max(high, first + length // 2), recent.high - 1)
        if low < high < last.high:
            yield (last := recent._replace(low=low, high=high))
        elif low == first:
            return
        back = 2 * max(back, recent.high - high, 1)


def before_the_change(history: History, now: Figures, recent: Period, figures_in: FiguresIn) -> Period:
    """`recent`, unless a fall had begun by then or it has no score."""
    best, figures = recent, figures_in(recent)
    for period in earlier(history, recent) if now["n"] else ():
        if not (own := figures_in(period))["loss_doubt"] >= 0:
            continue
        has_fallen = best is not recent or is_worse(now, figures)
        # One window may be too small to show a fall that its reference, which shares it, shows plainly.
        is_shared = now["loss"] > (figures["loss"] + own["loss"]) / 2 and is_worse(figures, own)
        # A fault at its end widens a stretch's interval, and must not hide behind that.
        is_tainted = is_worse({"loss": figures["loss"], "loss_doubt": 0.0}, own, _TAINT)
        is_better = is_tainted if has_fallen else is_shared or is_worse(now, own)
        if is_better or not figures["loss_doubt"] >= 0:
            best, figures = period, own
        elif has_fallen and period.high <= best.low:
            break
    return best
