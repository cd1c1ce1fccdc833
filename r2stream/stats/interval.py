"""The 95% interval for R²."""

import math

import numpy as np

from r2stream.jit import inline
from r2stream.stats.part import State

_MIN_ROWS_FOR_INTERVAL = 5.0
# Below this, fourth powers have started to underflow.
_MIN_FOURTH_MOMENT = 1e-290


@inline
def interval(s: State, loss: float) -> tuple[float, float]:
    """By the delta method on the logarithm of `loss`, which is 1 − R²."""
    rows = s.weight / s.typical_weight * (1.0 - s.repeats / s.n)
    if not (rows >= _MIN_ROWS_FOR_INTERVAL and s.dy4 >= _MIN_FOURTH_MOMENT and loss == loss):
        return np.nan, np.nan
    if loss < 1e-20:
        return 1.0, 1.0
    if s.e4 < _MIN_FOURTH_MOMENT:
        return np.nan, np.nan
    per_res, per_tot = 1.0 / s.ss_res, 1.0 / s.ss_tot
    error_tails = s.e4 * per_res * (s.weight * per_res)
    target_tails = s.dy4 * per_tot * (s.weight * per_tot)
    shared = s.e2_dy2 * per_res * (s.weight * per_tot)
    variance = max(error_tails + target_tails - 2.0 * shared, 0.0) / (rows - 3.0)
    # A small sample has seldom met its tails, so it understates the variance. The constants bring
    # coverage to 95% in benchmarks/simulations.py.
    reach = (1.96 + 0.9 / math.sqrt(rows)) * math.sqrt(variance)
    lean = 0.8 * (error_tails - target_tails) / rows
    lean = min(max(lean, -0.5 * reach), 0.5 * reach)
    return 1.0 - loss * math.exp(lean + reach), 1.0 - loss * math.exp(lean - reach)
