"""The fixed-size state that sums up any set of rows. All zeros is the empty state.

With dy, dp and de for the distances of y, ŷ and e = y − ŷ from their means, every sum below is
weighted. A `_low` field holds what rounding took from the field before it.
"""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from r2stream.jit import array_type, helper, inline, kernel

MAX_VALUE = 1e50
MAX_WEIGHT = 1e30
# Below this, squares have started to underflow and the ratio would be wrong.
MIN_SS_TOT = 1e-280

CAUSES = ("null", "nan", "infinite", "too_large", "bad_weight", "zero_weight")
NULL, NAN, INFINITE, TOO_LARGE, BAD_WEIGHT, ZERO_WEIGHT = range(len(CAUSES))
USABLE = -1

# A NaN with its own bits, so that a null stays apart from a computed NaN inside a float array.
_NULL_BITS = 0x7FF8_0000_0000_0001
NULL_VALUE = float(np.int64(_NULL_BITS).view(np.float64))

# The order is part of the stored formats.
_FIELDS = (
    *("n", "weight", "weight_low", "y_mean", "y_mean_low", "ss_tot", "ss_tot_low", "ss_res", "ss_res_low"),
    *("p_mean", "p_mean_low", "e_mean", "e_mean_low"),
    "typical_weight",  # Σw² / Σw, which unlike Σw² cannot underflow
    *("dp2", "de2", "dy_dp", "dp_de", "abs_e"),
    *("dy3", "dy4", "e4", "e2_dy", "e2_dy2"),  # for the interval
    "predictions",  # with a join: labelled or not
    "repeats",  # pairs whose label also serves an earlier prediction of the same segment
    "pooled_repeats",  # the same, of any segment
)
STATE = np.dtype([*((name, "f8") for name in _FIELDS), ("skipped", "f8", (len(CAUSES),))], align=True)
STATE_FLOATS = STATE.itemsize // 8

State = Any
States = Annotated[NDArray[np.void], array_type(STATE)]
StatesOut = Annotated[NDArray[np.void], array_type(STATE, writable=True)]

# The first nine fields: all that R² itself needs. Rolling windows carry these alone.
Core = tuple[float, float, float, float, float, float, float, float, float]
CORE_FLOATS = 9
EMPTY_CORE: Core = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


def empty_states(count: int) -> States:
    return np.zeros(count, STATE)


def as_floats(states: States) -> NDArray[np.float64]:
    """A view with one row a state. numpy copies and gathers it far faster than records."""
    return states.view(np.float64).reshape(-1, STATE_FLOATS)


def as_states(floats: NDArray[np.float64]) -> States:
    return floats.reshape(-1).view(STATE)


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


@inline
def two_sum(a: float, b: float) -> tuple[float, float]:
    """The rounded sum and its exact rounding error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


@inline
def _merge_means(
    a: float, a_low: float, b: float, b_low: float, a_share: float, b_share: float
) -> tuple[float, float, float]:
    """The joint mean in two floats, and b's mean less a's."""
    gap = (b - a) + (b_low - a_low)
    # Step from the heavier side: a long step from a light outlier would land with the outlier's rounding.
    from_a = a_share >= b_share
    mean, low = two_sum(a if from_a else b, a_low + gap * b_share if from_a else b_low - gap * a_share)
    return mean, low, gap


@inline
def _shares(a_weight: float, b_weight: float) -> tuple[float, float, float]:
    """Each side's share of the weight, and the weight that the gap between their means carries."""
    total = max(a_weight + b_weight, 5e-324)
    a_share, b_share = a_weight / total, b_weight / total
    return a_share, b_share, min(a_weight, b_weight) * max(a_share, b_share)


@inline
def merge_cores(a: Core, b: Core) -> Core:
    a_share, b_share, gap_weight = _shares(a[1] + a[2], b[1] + b[2])
    mean, mean_low, gap = _merge_means(a[3], a[4], b[3], b[4], a_share, b_share)
    weight, weight_low = two_sum(a[1], b[1])
    ss_tot, ss_tot_low = two_sum(a[5], b[5] + gap * gap * gap_weight)
    ss_res, ss_res_low = two_sum(a[7], b[7])
    return (
        a[0] + b[0],
        weight,
        a[2] + b[2] + weight_low,
        mean,
        mean_low,
        ss_tot,
        a[6] + b[6] + ss_tot_low,
        ss_res,
        a[8] + b[8] + ss_res_low,
    )


@inline
def row_core(y: float, p: float, w: float) -> Core:
    if not is_usable(y, p, w):
        return EMPTY_CORE
    return (1.0, w, 0.0, y, 0.0, 0.0, 0.0, w * (y - p) * (y - p), 0.0)


@inline
def r2_of(ss_res: float, ss_tot: float) -> float:
    r2 = 1.0 - ss_res / ss_tot
    return r2 if (ss_tot >= MIN_SS_TOT) & (r2 > -np.inf) else np.nan


@inline
def core_r2(core: Core) -> float:
    return r2_of(core[7] + core[8], core[5] + core[6])


@inline
def core_of(s: State) -> Core:
    return (
        s.n,
        s.weight,
        s.weight_low,
        s.y_mean,
        s.y_mean_low,
        s.ss_tot,
        s.ss_tot_low,
        s.ss_res,
        s.ss_res_low,
    )


@inline
def load_core(c: Any) -> Core:
    return (c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8])


@inline
def store_core(slot: Any, core: Core) -> None:
    slot[0], slot[1], slot[2], slot[3], slot[4], slot[5], slot[6], slot[7], slot[8] = core


@inline
def moved_moments(s: State, by: float) -> tuple[float, float, float, float]:
    """The higher moments about a point `by` below the mean of y."""
    return (
        s.dy3 + by * (3.0 * s.ss_tot + by * by * s.weight),
        s.dy4 + by * (4.0 * s.dy3 + by * (6.0 * s.ss_tot + by * by * s.weight)),
        s.e2_dy + by * s.ss_res,
        s.e2_dy2 + by * (2.0 * s.e2_dy + by * s.ss_res),
    )


@helper
def merge(a: State, b: State) -> None:
    """Add the rows of `b` to `a`."""
    a_share, b_share, gap_weight = _shares(a.weight + a.weight_low, b.weight + b.weight_low)
    y_gap = (b.y_mean - a.y_mean) + (b.y_mean_low - a.y_mean_low)
    a.p_mean, a.p_mean_low, p_gap = _merge_means(
        a.p_mean, a.p_mean_low, b.p_mean, b.p_mean_low, a_share, b_share
    )
    a.e_mean, a.e_mean_low, e_gap = _merge_means(
        a.e_mean, a.e_mean_low, b.e_mean, b.e_mean_low, a_share, b_share
    )
    of_a, of_b = moved_moments(a, -y_gap * b_share), moved_moments(b, y_gap * a_share)
    a.dy3, a.dy4 = of_a[0] + of_b[0], of_a[1] + of_b[1]
    a.e2_dy, a.e2_dy2 = of_a[2] + of_b[2], of_a[3] + of_b[3]
    a.dp2 += b.dp2 + p_gap * p_gap * gap_weight
    a.de2 += b.de2 + e_gap * e_gap * gap_weight
    a.dy_dp += b.dy_dp + y_gap * p_gap * gap_weight
    a.dp_de += b.dp_de + p_gap * e_gap * gap_weight
    a.typical_weight = a.typical_weight * a_share + b.typical_weight * b_share
    a.abs_e += b.abs_e
    a.e4 += b.e4
    a.predictions += b.predictions
    a.repeats += b.repeats
    a.pooled_repeats += b.pooled_repeats
    for cause in range(len(CAUSES)):
        a.skipped[cause] += b.skipped[cause]
    core = merge_cores(core_of(a), core_of(b))
    a.n, a.weight, a.weight_low, a.y_mean, a.y_mean_low, a.ss_tot, a.ss_tot_low, a.ss_res, a.ss_res_low = core


@helper
def scale(s: State, factor: float) -> None:
    """Multiply every row's weight by `factor`."""
    s.weight, s.weight_low = s.weight * factor, s.weight_low * factor
    s.ss_tot, s.ss_tot_low = s.ss_tot * factor, s.ss_tot_low * factor
    s.ss_res, s.ss_res_low = s.ss_res * factor, s.ss_res_low * factor
    s.typical_weight, s.abs_e = s.typical_weight * factor, s.abs_e * factor
    s.dp2, s.de2, s.dy_dp, s.dp_de = s.dp2 * factor, s.de2 * factor, s.dy_dp * factor, s.dp_de * factor
    s.dy3, s.dy4, s.e4 = s.dy3 * factor, s.dy4 * factor, s.e4 * factor
    s.e2_dy, s.e2_dy2 = s.e2_dy * factor, s.e2_dy2 * factor


@inline
def clear(s: State) -> None:
    s.n = s.weight = s.weight_low = s.y_mean = s.y_mean_low = s.ss_tot = s.ss_tot_low = 0.0
    s.ss_res = s.ss_res_low = s.p_mean = s.p_mean_low = s.e_mean = s.e_mean_low = s.typical_weight = 0.0
    s.dp2 = s.de2 = s.dy_dp = s.dp_de = s.abs_e = s.dy3 = s.dy4 = s.e4 = s.e2_dy = s.e2_dy2 = 0.0
    s.predictions = s.repeats = s.pooled_repeats = 0.0
    for cause in range(len(CAUSES)):
        s.skipped[cause] = 0.0


@kernel
def merge_into(total: StatesOut, parts: States) -> None:
    """Add every state of `parts` to `total[0]`."""
    for index in range(len(parts)):
        merge(total[0], parts[index])
