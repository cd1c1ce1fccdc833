"""R² over the newest rows, with two stacks: nothing is ever subtracted.

Rows are kept in time order. Each row of the older stack has the core of itself and the stack's later
rows, and the newer stack has one running core. A row in order costs O(1) amortised, and a late one
the number of rows that it passes.
"""

from typing import Any, Self

import numpy as np

from r2stream.errors import InputError
from r2stream.jit import FloatGrid, Floats, FloatsOut, helper, inline, kernel
from r2stream.online.accumulator import STAGE_FLOATS, STAGE_ROWS, Accumulator, Multioutput
from r2stream.online.inputs import state_of, widened
from r2stream.stats.core import (
    CORE_FLOATS,
    EMPTY_CORE,
    Core,
    core_r2,
    load_core,
    merge_cores,
    row_core,
    store_core,
)
from r2stream.stats.state import States
from r2stream.stats.values import Values
from r2stream.text.durations import Length, Span, parse_duration, parse_span

# The older stack runs from _FIRST to _SPLIT, and the newer from there to _END.
_SPAN, _IN_ROWS, _FIRST, _SPLIT, _END, _NEWER = range(STAGE_FLOATS, STAGE_FLOATS + 6)
_OWN_FLOATS = _NEWER + CORE_FLOATS - STAGE_FLOATS
_Y, _P, _W, _T, _CORE = range(5)
# No R² is above 1, so this can stand for "the rows need a larger array".
_NO_ROOM = 2.0


@inline
def _core_at(rows: FloatGrid, row: int) -> Core:
    return row_core(rows[row, _Y], rows[row, _P], rows[row, _W])


@helper
def _restack(memory: FloatsOut, rows: FloatGrid, first: int, end: int) -> int:
    # In a time window the newer half stays unstacked, so that a slightly late row is cheap.
    split = end if memory[_IN_ROWS] else (first + end + 1) // 2
    core = EMPTY_CORE
    for row in range(split, end):
        core = merge_cores(core, _core_at(rows, row))
    store_core(memory[_NEWER:], core)
    core = EMPTY_CORE
    for row in range(split - 1, first - 1, -1):
        core = merge_cores(core, _core_at(rows, row))
        store_core(rows[row, _CORE:], core)
    return split


@kernel
def _fold(memory: FloatsOut, rows: FloatGrid, staged: int) -> float:
    first, split, end = int(memory[_FIRST]), int(memory[_SPLIT]), int(memory[_END])
    if end + staged > len(rows):
        if 3 * (end - first + staged) > 2 * len(rows):
            return _NO_ROOM
        for row in range(first, end):
            for column in range(_CORE + CORE_FLOATS):
                rows[row - first, column] = rows[row, column]
        first, split, end = 0, split - first, end - first
    for index in range(staged):
        newest = rows[end - 1, _T] if end > first else -np.inf
        t = max(newest, 0.0) + 1.0 if memory[_IN_ROWS] else memory[3 * STAGE_ROWS + index]
        w, memory[2 * STAGE_ROWS + index] = memory[2 * STAGE_ROWS + index], 1.0
        if t <= newest - memory[_SPAN]:
            continue
        row, end = end, end + 1
        while row > first and rows[row - 1, _T] > t:
            for column in range(_CORE):
                rows[row, column] = rows[row - 1, column]
            row -= 1
        rows[row, _Y] = memory[index]
        rows[row, _P] = memory[STAGE_ROWS + index]
        rows[row, _W] = w
        rows[row, _T] = t
        if row < split:
            split = first
        store_core(memory[_NEWER:], merge_cores(load_core(memory[_NEWER:]), _core_at(rows, row)))
        while first < end - 1 and rows[first, _T] <= t - memory[_SPAN]:
            first += 1
    if first >= split:
        split = _restack(memory, rows, first, end)
    memory[_FIRST], memory[_SPLIT], memory[_END] = first, split, end
    if first == end:
        return np.nan
    return core_r2(merge_cores(load_core(rows[first, _CORE:]), load_core(memory[_NEWER:])))


class RollingR2(Accumulator):
    """R² over the last `size` rows, or over the `period` that ends with the newest `t`.

    >>> m = RollingR2(size=4)
    >>> m.update_many([1e12, 1, 2, 4, 7], [0, 1.5, 2.5, 3, 7.5])
    >>> round(m.get(), 4)
    0.9167
    """

    __slots__ = ()
    _KIND = "RollingR2"

    def __init__(
        self,
        size: int | None = None,
        period: Length | None = None,
        n_features: int | None = None,
        multioutput: Multioutput = "uniform_average",
    ) -> None:
        if size is not None and period is None:
            span = Span(parse_size(size), True)
        elif period is not None and size is None:
            span = Span(parse_duration(period, "period"), False)
        else:
            raise InputError('give either size, as in size=1000, or period, as in period="5m"')
        settings = {"size": span.amount} if span.in_rows else {"period": str(span)}
        window = np.empty((0, _CORE + CORE_FLOATS))
        super().__init__(
            settings, n_features, multioutput, _fold.unchecked, window, _OWN_FLOATS, not span.in_rows
        )
        self._memory[_SPAN], self._memory[_IN_ROWS] = span.amount, span.in_rows

    def get(self) -> float | Any:
        if not self._is_plain:
            return super().get()
        r2 = self._fold(self._memory, self._window, self._staged)
        if r2 == _NO_ROOM:
            self._make_room()
            r2 = self._fold(self._memory, self._window, self._staged)
        self._staged = 0
        return r2

    def _flush(self) -> None:
        if self._staged and not self._outputs:
            self._make_room()
            super()._flush()

    def _make_room(self) -> None:
        needed = len(self._rows()) + self._staged
        if 3 * needed > 2 * len(self._window):
            self._keep(self._rows(), 2 * needed)

    def _rows(self) -> FloatGrid:
        return self._window[int(self._memory[_FIRST]) : int(self._memory[_END]), :_CORE]

    def _keep(self, rows: FloatGrid, capacity: int) -> None:
        window = np.empty((capacity, _CORE + CORE_FLOATS))
        window[: len(rows), :_CORE] = rows
        self._window = window
        self._memory[_FIRST : _END + 1] = 0, 0, len(rows)  # The next fold restacks.

    def _add(self, columns: Values, t_us: Floats) -> None:
        span = self._memory[_SPAN]
        values = widened(columns if self._timed else columns.take(slice(-int(span), None)))
        inside = np.flatnonzero(t_us > t_us.max() - span) if self._timed else slice(None)
        new = np.ones((_CORE, len(values.y[inside])))
        for target, column in zip(new, (values.y, values.p, values.w, t_us), strict=True):
            if len(column):
                target[:] = column[inside]
        if self._timed:
            new = new[:, np.argsort(new[_T], kind="stable")]
        kept = self._rows()
        passed = len(kept) - np.searchsorted(kept[:, _T], new[_T, 0], "right") if self._timed else 0
        if new.shape[1] * (1 + passed) > len(kept):
            self._load(np.concatenate([kept, new.T]))
            return
        for start in range(0, new.shape[1], STAGE_ROWS):
            part = new[:, start : start + STAGE_ROWS]
            self._memory[:STAGE_FLOATS].reshape(_CORE, STAGE_ROWS)[:, : part.shape[1]] = part
            self._staged = part.shape[1]
            self._flush()

    def _state(self) -> States:
        return state_of(Values(*self._rows()[:, :_T].T))

    def _absorb(self, other: Self) -> None:
        self._load(np.concatenate([self._rows(), other._rows()]))

    def _dump(self) -> Floats:
        return self._rows().ravel()

    def _blank(self, dumped: Floats) -> None:
        dumped[_Y::_CORE] = np.nan

    def _load(self, dumped: Floats) -> None:
        rows = dumped.reshape(-1, _CORE)
        if self._timed:
            if not np.isfinite(rows[:, _T]).all():
                raise ValueError("a row has no time")
            rows = rows[np.argsort(rows[:, _T], kind="stable")]
        else:
            rows[:, _T] = np.arange(1, len(rows) + 1)
        if len(rows):
            rows = rows[rows[:, _T] > rows[-1, _T] - self._memory[_SPAN]]
        self._keep(rows, 2 * len(rows))


def parse_size(size: int) -> int:
    span = parse_span(size, "size")
    if not span.in_rows:
        raise InputError(
            f"size is a number of rows, not {size!r}. For a time, use RollingR2(period={size!r})"
        )
    return span.amount
