"""The 95% interval for R² or skill, by the delta method on the log of its ratio of sums of squares.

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
def student_for(crowding: float) -> float:
    """Student's t for stretches whose shares' squares add up to this."""
    # With under three degrees of freedom, the true t would leave an interval that no fall could clear.
    per_freedom = min(crowding / max(1.0 - crowding, 0.01), 1.0 / 3.0)
    return 1.96 + per_freedom * (2.3 + 4.1 * per_freedom)


@inline
def effective_rows(s: State, weight: float) -> float:
    return float(weight / s.typical_weight * (1.0 - s.repeats / s.n))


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
    return variance if s.stretch_n == s.n else 0.0, student_for(crowding)


@inline
def interval(s: State, loss: float) -> tuple[float, float, float]:
    sums = (s.weight, s.ss_res, s.ss_tot, s.e4, s.e2_dy2, s.dy4)
    return ratio_interval(effective_rows(s, s.weight), loss, sums, _stretch_variance(s))


@inline
def ratio_interval(
    rows: float, loss: float, sums: tuple[float, ...], stretches: tuple[float, float]
) -> tuple[float, float, float]:
    """The ends for 1 − `loss`, and the standard error of log(`loss`) if rows are independent.

    `loss` is Σe² / Σd², where d is a target's distance from its mean or its baseline.
    """
    weight, e2, d2, e4, e2_d2, d4 = sums
    if not (rows >= _MIN_ROWS and d4 >= _MIN_FOURTH_MOMENT):
        return np.nan, np.nan, np.nan
    if loss < 1e-20:
        return 1.0, 1.0, 0.0
    if e4 < _MIN_FOURTH_MOMENT:
        return np.nan, np.nan, np.nan
    per_res, per_tot = 1.0 / e2, 1.0 / d2
    error_tails = e4 * per_res * (weight * per_res)
    target_tails = d4 * per_tot * (weight * per_tot)
    shared = e2_d2 * per_res * (weight * per_tot)
    variance = max(error_tails + target_tails - 2.0 * shared, 0.0) / (rows - 3.0)
    # A small sample has seldom met its tails, so it understates the variance.
    row_reach = (1.96 + 0.9 / math.sqrt(rows)) * math.sqrt(variance)
    # More so where a few targets hold most of the spread. The errors' tails are left out of this, so that
    # wild predictions do not widen the interval that has to show them.
    reach = row_reach * (1.0 + 4.0 * min(max(target_tails - _USUAL_TAILS, 0.0) / rows, 1.0))
    between, student = stretches
    # Only what the rows leave unexplained is as doubtful as t says.
    excess = max(between - 0.7 * variance, 0.0)
    reach = max(reach, math.sqrt(row_reach * row_reach + student * student * excess))
    lean = 0.8 * (error_tails - target_tails) / rows
    lean = min(max(lean, -0.5 * row_reach), 0.5 * row_reach)
    return 1.0 - loss * math.exp(lean + reach), 1.0 - loss * math.exp(lean - reach), row_reach / 1.96
