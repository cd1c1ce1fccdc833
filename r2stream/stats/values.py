"""The numbers of a batch of rows, as one value, and which rows are usable."""

from typing import Any, NamedTuple

import numpy as np

from r2stream.jit import Floats, Ints, inline

MAX_VALUE = 1e50
MAX_WEIGHT = 1e30

CAUSES = ("null", "nan", "infinite", "too_large", "bad_weight", "zero_weight")
NULL, NAN, INFINITE, TOO_LARGE, BAD_WEIGHT, ZERO_WEIGHT = range(len(CAUSES))
USABLE = -1

# A NaN with its own bits, so that a null stays apart from a computed NaN inside a float array.
_NULL_BITS = 0x7FF8_0000_0000_0001
NULL_VALUE = float(np.int64(_NULL_BITS).view(np.float64))

# Short enough to stay in the first-level cache, and for plain sums to keep 13 digits.
BLOCK_ROWS = 1024
_ONES = np.ones(BLOCK_ROWS)
NO_VALUES: Floats = np.empty(0)
UNWEIGHTED = NO_VALUES
NO_TICKS: Ints = np.empty(0, np.int64)


class Values(NamedTuple):
    """A column that a run does not use is empty. Without `w`, each row weighs 1."""

    y: Floats
    p: Floats
    w: Floats = UNWEIGHTED
    # Ticks: each row's time or number, from which the interval learns which rows are neighbours.
    t: Ints = NO_TICKS
    # What ŷ is compared with: the baseline, and beside it the first of several predictors.
    b: Floats = NO_VALUES
    rival: Floats = NO_VALUES

    @property
    def size(self) -> int:
        return len(self.y)

    def take(self, rows: Any) -> Values:
        """By a slice, a mask or row numbers."""
        return Values._make([column[rows] if len(column) else column for column in self])

    def unlabelled(self) -> Values:
        """With ŷ in place of y, so that a row is usable exactly if its prediction is."""
        return Values(self.p, self.p, self.w, self.t)


@inline
def row_at(values: Values, row: int) -> tuple[float, float, float]:
    return values.y[row], values.p[row], values.w[row] if len(values.w) else 1.0


@inline
def block_at(values: Values, start: int, stop: int) -> Values:
    """Up to `BLOCK_ROWS` rows, always with weights, so that a loop over them has no branch."""
    w = values.w[start:stop] if len(values.w) else _ONES[: stop - start]
    y, p, t = values.y[start:stop], values.p[start:stop], values.t[start:stop]
    return Values(y, p, w, t, values.b[start:stop], values.rival[start:stop])


@inline
def uncompared(y: Floats, p: Floats, w: Floats, t: Ints) -> Values:
    return Values(y, p, w, t, y[:0], y[:0])


@inline
def is_usable(y: float, p: float, w: float) -> bool:
    return (abs(y) <= MAX_VALUE) & (abs(p) <= MAX_VALUE) & (w > 0.0) & (w <= MAX_WEIGHT)


@inline
def skip_cause(y: float, p: float, w: float) -> int:
    """Without branches, so that a loop over it is vectorised. A bad prediction comes first."""
    value = y if abs(p) <= MAX_VALUE else p
    not_number = NULL if np.float64(value).view(np.int64) == _NULL_BITS else NAN
    too_big = INFINITE if abs(value) == np.inf else TOO_LARGE
    by_weight = USABLE if is_usable(y, p, w) else ZERO_WEIGHT if w == 0.0 else BAD_WEIGHT
    return by_weight if abs(value) <= MAX_VALUE else too_big if value == value else not_number
