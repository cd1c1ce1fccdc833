"""The nine floats that R² itself needs, and how they merge. Rolling windows carry these alone."""

from typing import Any, NamedTuple

import numpy as np

from r2stream.jit import inline
from r2stream.stats.values import is_usable

# Below this, squares have started to underflow and the ratio would be wrong.
MIN_SS_TOT = 1e-280
# Sums are taken about a guess at the mean. If centring cancels more than this share, guess again.
MAX_CANCELLED = 31 / 32
# A guess gains 15 digits, and values span 100.
MAX_GUESSES = 9


class Core(NamedTuple):
    """A state starts with these, and serves as one. A `_low` holds what rounding took from the field before."""

    n: float
    weight: float
    weight_low: float
    y_mean: float
    y_mean_low: float
    ss_tot: float
    ss_tot_low: float
    ss_res: float
    ss_res_low: float


CORE_FLOATS = len(Core._fields)
EMPTY_CORE = Core(*[0.0] * CORE_FLOATS)


@inline
def two_sum(a: float, b: float) -> tuple[float, float]:
    """The rounded sum and its exact rounding error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


@inline
def merge_means(
    a: float, a_low: float, b: float, b_low: float, a_share: float, b_share: float
) -> tuple[float, float, float]:
    """The joint mean in two floats, and b's mean less a's."""
    gap = (b - a) + (b_low - a_low)
    # Step from the heavier side: a long step from a light outlier would land with the outlier's rounding.
    from_a = a_share >= b_share
    mean, low = two_sum(a if from_a else b, a_low + gap * b_share if from_a else b_low - gap * a_share)
    return mean, low, gap


@inline
def shares(a_weight: float, b_weight: float) -> tuple[float, float, float]:
    """Each side's share of the weight, and the weight that the gap between their means carries."""
    total = max(a_weight + b_weight, 5e-324)
    a_share = a_weight / total
    b_share = b_weight / total
    return a_share, b_share, min(a_weight, b_weight) * max(a_share, b_share)


@inline
def merge_cores(a: Core, b: Core) -> Core:
    a_share, b_share, gap_weight = shares(a.weight + a.weight_low, b.weight + b.weight_low)
    mean, mean_low, gap = merge_means(a.y_mean, a.y_mean_low, b.y_mean, b.y_mean_low, a_share, b_share)
    weight, weight_low = two_sum(a.weight, b.weight)
    ss_tot, ss_tot_low = two_sum(a.ss_tot, b.ss_tot + gap * gap * gap_weight)
    ss_res, ss_res_low = two_sum(a.ss_res, b.ss_res)
    weight_low += a.weight_low + b.weight_low
    ss_tot_low += a.ss_tot_low + b.ss_tot_low
    ss_res_low += a.ss_res_low + b.ss_res_low
    return Core(a.n + b.n, weight, weight_low, mean, mean_low, ss_tot, ss_tot_low, ss_res, ss_res_low)


@inline
def row_core(y: float, p: float, w: float) -> Core:
    if not is_usable(y, p, w):
        return EMPTY_CORE
    return Core(1.0, w, 0.0, y, 0.0, 0.0, 0.0, w * (y - p) * (y - p), 0.0)


@inline
def core_r2(core: Core) -> float:
    ss_tot = core.ss_tot + core.ss_tot_low
    r2 = 1.0 - (core.ss_res + core.ss_res_low) / ss_tot
    return r2 if (ss_tot >= MIN_SS_TOT) & (r2 > -np.inf) else np.nan


@inline
def load_core(slot: Any) -> Core:
    return Core(slot[0], slot[1], slot[2], slot[3], slot[4], slot[5], slot[6], slot[7], slot[8])


@inline
def store_core(slot: Any, core: Core) -> None:
    slot[0], slot[1], slot[2], slot[3], slot[4], slot[5], slot[6], slot[7], slot[8] = core
