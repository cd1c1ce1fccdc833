"""The 95% interval for R², by the delta method on log(1 − R²).

The constants were chosen by the coverage and the width that benchmarks/simulations.py measures.
"""

import math

import numpy as np

from r2stream.jit import add_any_order, add_product, inline
from r2stream.stats.part import State

_MIN_ROWS = 5.0
# Below this, fourth powers have started to underflow.
_MIN_FOURTH_MOMENT = 1e-290
# A normal target has a kurtosis of 3, and a sample of one seldom shows more than this.
_USUAL_TAILS = 5.0


@inline
def _stretch_variance(s: State) -> tuple[float, float]:
    """The variance that the spread between stretches implies, and Student's t for so few of them."""
    per_weight, per_res, per_tot = 1.0 / s.weight, 1.0 / s.ss_res, 1.0 / s.ss_tot
    variance = crowding = 0.0
    for stretch in range(len(s.stretch_weight)):
        share = s.stretch_weight[stretch] * per_weight
        pull = s.stretch_e2[stretch] * per_res - s.stretch_dy2[stretch] * per_tot
        variance = add_any_order(variance, pull * pull / max(1.0 - share, 0.01))
        crowding = add_product(crowding, share, share)
    # With under three degrees of freedom, the true t would leave an interval that no fall could clear.
    per_freedom = min(crowding / max(1.0 - crowding, 0.01), 1.0 / 3.0)
    return variance, 1.96 + per_freedom * (2.3 + 4.1 * per_freedom)


@inline
def interval(s: State, loss: float) -> tuple[float, float, float]:
    """Its ends, for `loss` = 1 − R², and the standard error of log(`loss`) if rows are independent."""
    rows = s.weight / s.typical_weight * (1.0 - s.repeats / s.n)
    if not (rows >= _MIN_ROWS and s.dy4 >= _MIN_FOURTH_MOMENT):
        return np.nan, np.nan, np.nan
    if loss < 1e-20:
        return 1.0, 1.0, 0.0
    if s.e4 < _MIN_FOURTH_MOMENT:
        return np.nan, np.nan, np.nan
    per_res, per_tot = 1.0 / s.ss_res, 1.0 / s.ss_tot
    error_tails = s.e4 * per_res * (s.weight * per_res)
    target_tails = s.dy4 * per_tot * (s.weight * per_tot)
    shared = s.e2_dy2 * per_res * (s.weight * per_tot)
    variance = max(error_tails + target_tails - 2.0 * shared, 0.0) / (rows - 3.0)
    # A small sample has seldom met its tails, so it understates the variance.
    row_reach = (1.96 + 0.9 / math.sqrt(rows)) * math.sqrt(variance)
    # More so where a few targets hold most of the spread. The errors' tails are left out of this, so that
    # wild predictions do not widen the interval that has to show them.
    reach = row_reach * (1.0 + 4.0 * min(max(target_tails - _USUAL_TAILS, 0.0) / rows, 1.0))
    if s.stretch_n == s.n:
        between, student = _stretch_variance(s)
        # Only what the rows leave unexplained is as doubtful as t says.
        excess = max(between - 0.7 * variance, 0.0)
        reach = max(reach, math.sqrt(row_reach * row_reach + student * student * excess))
    lean = 0.8 * (error_tails - target_tails) / rows
    lean = min(max(lean, -0.5 * row_reach), 0.5 * row_reach)
    return 1.0 - loss * math.exp(lean + reach), 1.0 - loss * math.exp(lean - reach), row_reach / 1.96
