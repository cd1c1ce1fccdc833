"""From rows to a state."""

import numpy as np

from r2stream.jit import Floats, Ints, IntsOut, add_any_order, add_product, helper, inline, kernel
from r2stream.stats.state import (
    CAUSES,
    MAX_VALUE,
    USABLE,
    State,
    StatesOut,
    clear,
    is_usable,
    merge,
    moved_moments,
    skip_cause,
    two_sum,
)
from r2stream.stats.values import Values

# Short enough to stay in the first-level cache, and for plain sums to keep 13 digits.
BLOCK_ROWS = 1024
ONES = np.ones(BLOCK_ROWS)
# Sums are taken about a guess at the mean. If centring cancels more than this share, guess again.
_MAX_CANCELLED = 31 / 32
# A guess gains 15 digits, and values span 100.
_MAX_GUESSES = 9


@inline
def _terms(y: float, p: float, w: float, y_guess: float, p_guess: float, plain: bool) -> tuple[float, ...]:
    """A row's weight, dy, dp and e, which are all zero if it is not usable."""
    if plain:
        return 1.0, y - y_guess, p - p_guess, y - p
    usable = is_usable(y, p, w)
    return (
        w if usable else 0.0,
        y - y_guess if usable else 0.0,
        p - p_guess if usable else 0.0,
        y - p if usable else 0.0,
    )


@inline
def _sum_about(s: State, y: Floats, p: Floats, w: Floats, plain: bool) -> tuple[float, float, float]:
    """Fill `s` with sums about the means that it holds. Returns the first moments.

    Compiled twice: a `plain` pass takes every row to be usable and to weigh 1.
    """
    y_guess, p_guess, e_guess = s.y_mean, s.p_mean, s.e_mean
    y1 = p1 = e1 = dy2 = dp2 = de2 = dy_dp = dp_de = e2 = abs_e = dy3 = dy4 = e4 = e2_dy = e2_dy2 = 0.0
    n = weight = weight2 = float(len(y)) if plain else 0.0
    per_weight = 1.0 / s.typical_weight
    # Two loops, so that each one's sums fit in AVX2's 16 registers.
    for row in range(len(y)):
        w_row, dy, dp, e = _terms(y[row], p[row], w[row], y_guess, p_guess, plain)
        de = e - e_guess
        w_dy, w_dp, w_de = w_row * dy, w_row * dp, w_row * de
        y1, p1, e1 = add_any_order(y1, w_dy), add_any_order(p1, w_dp), add_any_order(e1, w_de)
        dy2, dp2, de2 = add_product(dy2, w_dy, dy), add_product(dp2, w_dp, dp), add_product(de2, w_de, de)
        dy_dp, dp_de = add_product(dy_dp, w_dy, dp), add_product(dp_de, w_dp, de)
        if not plain:
            n = add_any_order(n, 1.0 if w_row > 0.0 else 0.0)
    for row in range(len(y)):
        w_row, dy, _, e = _terms(y[row], p[row], w[row], y_guess, p_guess, plain)
        w_dy, w_e2 = w_row * dy, w_row * e * e
        e2, abs_e = add_any_order(e2, w_e2), add_product(abs_e, w_row, abs(e))
        dy3, dy4 = add_product(dy3, w_dy, dy * dy), add_product(dy4, w_dy * dy, dy * dy)
        e4 = add_product(e4, w_e2, e * e)
        e2_dy, e2_dy2 = add_product(e2_dy, w_e2, dy), add_product(e2_dy2, w_e2, dy * dy)
        if not plain:
            weight, weight2 = add_any_order(weight, w_row), add_product(weight2, w_row * per_weight, w_row)
    s.n, s.weight, s.ss_tot, s.ss_res, s.abs_e = n, weight, dy2, e2, abs_e
    s.dp2, s.de2, s.dy_dp, s.dp_de = dp2, de2, dy_dp, dp_de
    s.dy3, s.dy4, s.e4, s.e2_dy, s.e2_dy2 = dy3, dy4, e4, e2_dy, e2_dy2
    s.typical_weight = min(weight2 / weight * s.typical_weight, weight)
    return y1, p1, e1


@inline
def set_row(s: State, y: float, p: float, w: float) -> None:
    """Make `s` the state of one row."""
    clear(s)
    if not is_usable(y, p, w):
        s.skipped[skip_cause(y, p, w)] = 1.0
        return
    e = y - p
    s.n, s.weight, s.typical_weight, s.y_mean, s.p_mean, s.e_mean = 1.0, w, w, y, p, e
    s.ss_res, s.abs_e, s.e4 = w * e * e, w * abs(e), w * e * e * (e * e)


@inline
def _count_causes(s: State, y: Floats, p: Floats, w: Floats) -> None:
    packed = 0  # Ten bits a cause, for all but the first row, so that the loop is vectorised.
    for row in range(1, len(y)):
        cause = skip_cause(y[row], p[row], w[row])
        packed += 0 if cause == USABLE else 1 << 10 * cause
    first = skip_cause(y[0], p[0], w[0])
    for cause in range(len(CAUSES)):
        s.skipped[cause] = (packed >> 10 * cause & 1023) + (cause == first)


@helper
def _set_block(s: State, y: Floats, p: Floats, w: Floats, plain: bool) -> None:
    first = 0
    while first < len(y) - 1 and not is_usable(y[first], p[first], w[first]):
        first += 1
    set_row(s, y[first], p[first], w[first])
    if len(y) == 1:
        return
    for guess in range(_MAX_GUESSES if s.n else 0):
        y1, p1, e1 = _sum_about(s, y, p, w, True) if plain else (0.0, 0.0, 0.0)
        # Small sums about a small mean prove that every row was usable.
        plain = plain and s.ss_tot + s.ss_res + s.y_mean**2 <= (MAX_VALUE / 2) ** 2
        if not plain:
            y1, p1, e1 = _sum_about(s, y, p, w, False)
        y_off, p_off, e_off = y1 / s.weight, p1 / s.weight, e1 / s.weight
        s.y_mean, s.y_mean_low = two_sum(s.y_mean, y_off)
        s.p_mean, s.p_mean_low = two_sum(s.p_mean, p_off)
        s.e_mean, s.e_mean_low = two_sum(s.e_mean, e_off)
        near = (
            (y1 * y_off <= _MAX_CANCELLED * s.ss_tot)
            & (p1 * p_off <= _MAX_CANCELLED * s.dp2)
            & (e1 * e_off <= _MAX_CANCELLED * s.de2)
        )
        if near or guess == _MAX_GUESSES - 1:
            s.dy3, s.dy4, s.e2_dy, s.e2_dy2 = moved_moments(s, -y_off)
            # `moved_moments` takes the first moment to be zero; these are its terms.
            s.dy3 += 3.0 * y_off * y_off * y1
            s.dy4 -= 4.0 * y_off * y_off * y_off * y1
            s.ss_tot -= y1 * y_off
            s.dp2 -= p1 * p_off
            s.de2 -= e1 * e_off
            s.dy_dp -= y1 * p_off
            s.dp_de -= p1 * e_off
            break
    if s.n < len(y):
        _count_causes(s, y, p, w)


@helper
def set_rows(s: State, spare: State, y: Floats, p: Floats, w: Floats, start: int, stop: int) -> None:
    """Make `s` the state of the rows from `start` to `stop`, at least one. An empty `w` weighs each 1."""
    for low in range(start, stop, BLOCK_ROWS):
        high = min(low + BLOCK_ROWS, stop)
        weights = w[low:high] if len(w) else ONES[: high - low]
        # Where most blocks have had a skipped row, a plain pass would be wasted.
        is_plain = len(w) == 0 and (low == start or low - start - s.n < 0.5 * (low - start) / BLOCK_ROWS)
        _set_block(s if low == start else spare, y[low:high], p[low:high], weights, is_plain)
        if low != start:
            merge(s, spare)


@kernel
def add_rows(states: StatesOut, y: Floats, p: Floats, w: Floats) -> None:
    """Merge the rows into `states[0]`. The next two states are scratch."""
    if len(y):
        set_rows(states[1], states[2], y, p, w, 0, len(y))
        merge(states[0], states[1])


@kernel
def _find_causes(y: Floats, p: Floats, w: Floats, rows: IntsOut, causes: IntsOut) -> int:
    found = 0
    for row in range(len(y)):
        weight = w[row] if len(w) else 1.0
        if not is_usable(y[row], p[row], weight):
            rows[found], causes[found] = row, skip_cause(y[row], p[row], weight)
            found += 1
    return found


def skipped_rows(values: Values) -> tuple[Ints, Ints]:
    """The rows that add nothing, and the index in `CAUSES` of each one's cause."""
    rows, causes = np.empty((2, values.size), np.int64)
    found = _find_causes(*values, rows, causes)
    return rows[:found], causes[:found]
