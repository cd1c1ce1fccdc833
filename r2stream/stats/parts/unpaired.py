"""The usable predictions that the moments may lack, so that `pred_mean` and `pred_std` cover every one.

Without a join these are the rows whose y is unusable, and they add to the moments' predictions. In a
join they are all predictions, taken as they arrive, and the moments' are not read.
"""

import math

from r2stream.jit import add_any_order, add_product, helper, inline
from r2stream.stats.core import MAX_CANCELLED, MAX_GUESSES, merge_means, shares, two_sum
from r2stream.stats.part import Figures, Part, State, plain, weighted
from r2stream.stats.values import MAX_VALUE, Values, is_usable


@helper
def _set_sums(s: State, rows: Values) -> None:
    s.unpaired_mean = s.p_mean
    for _ in range(MAX_GUESSES):
        guess = s.unpaired_mean
        n = weight = dp1 = dp2 = 0.0
        for row in range(len(rows.y)):
            p, w = rows.p[row], rows.w[row]
            counts = is_usable(p, p, w) & (not abs(rows.y[row]) <= MAX_VALUE)
            w = w if counts else 0.0
            dp = p - guess if counts else 0.0
            n, weight = add_any_order(n, 1.0 if counts else 0.0), add_any_order(weight, w)
            dp1, dp2 = add_product(dp1, w, dp), add_product(dp2, w * dp, dp)
        off = dp1 / weight if n else -guess
        s.unpaired_n, s.unpaired_weight, s.unpaired_dp2 = n, weight, max(dp2 - dp1 * off, 0.0)
        s.unpaired_mean, s.unpaired_mean_low = two_sum(guess, off)
        if dp1 * off <= MAX_CANCELLED * (dp2 + s.dp2):
            break


@inline
def _set_block(s: State, rows: Values, _is_plain: bool) -> None:
    if s.n < len(rows.y):
        s.unpaired_seen = len(rows.y) - s.n
        _set_sums(s, rows)


@inline
def _joined(a: State, weight: float, mean: float, mean_low: float, dp2: float) -> tuple[float, ...]:
    """The same four, with the unpaired predictions of `a`."""
    a_share, share, gap_weight = shares(a.unpaired_weight, weight)
    mean, mean_low, gap = merge_means(a.unpaired_mean, a.unpaired_mean_low, mean, mean_low, a_share, share)
    return a.unpaired_weight + weight, mean, mean_low, a.unpaired_dp2 + dp2 + gap * gap * gap_weight


@inline
def _merge(a: State, b: State) -> None:
    if b.unpaired_seen:
        a.unpaired_seen += b.unpaired_seen
        a.unpaired_n += b.unpaired_n
        sums = _joined(a, b.unpaired_weight, b.unpaired_mean, b.unpaired_mean_low, b.unpaired_dp2)
        a.unpaired_weight, a.unpaired_mean, a.unpaired_mean_low, a.unpaired_dp2 = sums


@inline
def _read(s: State, out: Figures, _n_features: int) -> None:
    if s.unpaired_seen != (s.predictions or out.skipped):
        return
    paired = 0.0 if s.predictions else 1.0
    out.usable_predictions = s.unpaired_n + paired * s.n
    weight, mean, _, dp2 = _joined(s, paired * s.weight, s.p_mean, s.p_mean_low, paired * s.dp2)
    if weight > 0.0:
        out.pred_mean = mean
        out.pred_std = math.sqrt(dp2 / weight)


PART = Part(
    offset=33,
    fields=[
        *plain("unpaired_seen"),  # usable or not
        *plain("unpaired_n", "unpaired_mean", "unpaired_mean_low"),
        *weighted("unpaired_weight", "unpaired_dp2"),
    ],
    figures=("pred_mean", "pred_std"),
    unlisted=("usable_predictions",),
    set_block=_set_block,
    merge=_merge,
    read=_read,
)
