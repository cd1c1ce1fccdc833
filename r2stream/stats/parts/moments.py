"""The moments of the rows that count, and the figures that they give.

With dy, dp and de for the distances of y, ŷ and e = y − ŷ from their means, every sum is weighted.
A `_low` field holds what rounding took from the field before it.
"""

import math

import numpy as np

from r2stream.jit import add_any_order, add_product, floats_of, helper, inline
from r2stream.stats.core import (
    MAX_CANCELLED,
    MAX_GUESSES,
    MIN_SS_TOT,
    core_r2,
    merge_cores,
    merge_means,
    shares,
    store_core,
    two_sum,
)
from r2stream.stats.interval import interval
from r2stream.stats.part import Figures, Part, State, plain, weighted
from r2stream.stats.parts.relative import share_of
from r2stream.stats.values import MAX_VALUE, Values, is_usable, row_at


@inline
def moved_moments(s: State, by: float) -> tuple[float, float, float, float]:
    """The higher moments about a point `by` below the mean of y."""
    return (
        s.dy3 + by * (3.0 * s.ss_tot + by * by * s.weight),
        s.dy4 + by * (4.0 * s.dy3 + by * (6.0 * s.ss_tot + by * by * s.weight)),
        s.e2_dy + by * s.ss_res,
        s.e2_dy2 + by * (2.0 * s.e2_dy + by * s.ss_res),
    )


@inline
def _merge(a: State, b: State) -> None:
    a_share, b_share, gap_weight = shares(a.weight + a.weight_low, b.weight + b.weight_low)
    y_gap = (b.y_mean - a.y_mean) + (b.y_mean_low - a.y_mean_low)
    a.p_mean, a.p_mean_low, p_gap = merge_means(
        a.p_mean, a.p_mean_low, b.p_mean, b.p_mean_low, a_share, b_share
    )
    a.e_mean, a.e_mean_low, e_gap = merge_means(
        a.e_mean, a.e_mean_low, b.e_mean, b.e_mean_low, a_share, b_share
    )
    a.dy3, a.dy4, a.e2_dy, a.e2_dy2 = moved_moments(a, -y_gap * b_share)
    dy3, dy4, e2_dy, e2_dy2 = moved_moments(b, y_gap * a_share)
    a.dy3 += dy3
    a.dy4 += dy4
    a.e2_dy += e2_dy
    a.e2_dy2 += e2_dy2
    a.dp2 += b.dp2 + p_gap * p_gap * gap_weight
    a.de2 += b.de2 + e_gap * e_gap * gap_weight
    a.dy_dp += b.dy_dp + y_gap * p_gap * gap_weight
    a.dp_de += b.dp_de + p_gap * e_gap * gap_weight
    a.typical_weight = a.typical_weight * a_share + b.typical_weight * b_share
    a.abs_e += b.abs_e
    a.e4 += b.e4
    store_core(floats_of(a), merge_cores(a, b))


@inline
def _terms(rows: Values, row: int, y_guess: float, p_guess: float, is_plain: bool) -> tuple[float, ...]:
    """A row's weight, dy, dp and e, which are all zero if it is not usable."""
    y, p, w = rows.y[row], rows.p[row], rows.w[row]
    if is_plain:
        return 1.0, y - y_guess, p - p_guess, y - p
    usable = is_usable(y, p, w)
    return (
        w if usable else 0.0,
        y - y_guess if usable else 0.0,
        p - p_guess if usable else 0.0,
        y - p if usable else 0.0,
    )


@inline
def _sum_about(s: State, rows: Values, is_plain: bool) -> tuple[float, float, float]:
    """Fill `s` with sums about the means that it holds. Returns the first moments.

    Compiled twice: a plain pass takes every row to be usable and to weigh 1.
    """
    y_guess, p_guess, e_guess = s.y_mean, s.p_mean, s.e_mean
    y1 = p1 = e1 = dy2 = dp2 = de2 = dy_dp = dp_de = e2 = abs_e = dy3 = dy4 = e4 = e2_dy = e2_dy2 = 0.0
    n = weight = weight2 = float(len(rows.y)) if is_plain else 0.0
    abs_y = abs_share = 0.0
    per_weight = 1.0 / s.typical_weight
    # Two loops, so that each one's sums fit in AVX2's 16 registers.
    for row in range(len(rows.y)):
        w_row, dy, dp, e = _terms(rows, row, y_guess, p_guess, is_plain)
        de = e - e_guess
        w_dy, w_dp, w_de = w_row * dy, w_row * dp, w_row * de
        y1, p1, e1 = add_any_order(y1, w_dy), add_any_order(p1, w_dp), add_any_order(e1, w_de)
        dy2, dp2, de2 = add_product(dy2, w_dy, dy), add_product(dp2, w_dp, dp), add_product(de2, w_de, de)
        dy_dp, dp_de = add_product(dy_dp, w_dy, dp), add_product(dp_de, w_dp, de)
        if not is_plain:
            n = add_any_order(n, 1.0 if w_row > 0.0 else 0.0)
    for row in range(len(rows.y)):
        w_row, dy, _, e = _terms(rows, row, y_guess, p_guess, is_plain)
        w_dy, w_e2 = w_row * dy, w_row * e * e
        e2, abs_e = add_any_order(e2, w_e2), add_product(abs_e, w_row, abs(e))
        dy3, dy4 = add_product(dy3, w_dy, dy * dy), add_product(dy4, w_dy * dy, dy * dy)
        e4 = add_product(e4, w_e2, e * e)
        e2_dy, e2_dy2 = add_product(e2_dy, w_e2, dy), add_product(e2_dy2, w_e2, dy * dy)
        size = abs(rows.y[row]) if is_plain or w_row > 0.0 else 1.0
        abs_y, abs_share = add_product(abs_y, w_row, size), add_product(abs_share, w_row, abs(e) / size)
        if not is_plain:
            weight, weight2 = add_any_order(weight, w_row), add_product(weight2, w_row * per_weight, w_row)
    s.n, s.weight, s.ss_tot, s.ss_res, s.abs_e = n, weight, dy2, e2, abs_e
    s.dp2, s.de2, s.dy_dp, s.dp_de = dp2, de2, dy_dp, dp_de
    s.dy3, s.dy4, s.e4, s.e2_dy, s.e2_dy2 = dy3, dy4, e4, e2_dy, e2_dy2
    s.abs_y, s.abs_share, s.nonzero_weight = abs_y, abs_share, weight
    s.typical_weight = min(weight2 / weight * s.typical_weight, weight)
    return y1, p1, e1


@helper
def _set_sums(s: State, rows: Values, is_plain: bool) -> None:
    """`s` comes with one usable row, as the first guess at the means."""
    for guess in range(MAX_GUESSES):
        y1, p1, e1 = _sum_about(s, rows, True) if is_plain else (0.0, 0.0, 0.0)
        # Small sums about a small mean prove that every row was usable.
        is_plain = is_plain and s.ss_tot + s.ss_res + s.y_mean**2 <= (MAX_VALUE / 2) ** 2
        if not is_plain:
            y1, p1, e1 = _sum_about(s, rows, False)
        y_off, p_off, e_off = y1 / s.weight, p1 / s.weight, e1 / s.weight
        s.y_mean, s.y_mean_low = two_sum(s.y_mean, y_off)
        s.p_mean, s.p_mean_low = two_sum(s.p_mean, p_off)
        s.e_mean, s.e_mean_low = two_sum(s.e_mean, e_off)
        near = (
            (y1 * y_off <= MAX_CANCELLED * s.ss_tot)
            & (p1 * p_off <= MAX_CANCELLED * s.dp2)
            & (e1 * e_off <= MAX_CANCELLED * s.de2)
        )
        if near or guess == MAX_GUESSES - 1:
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


@inline
def _set_block(s: State, rows: Values, is_plain: bool) -> None:
    for row in range(len(rows.y)):
        y, p, w = row_at(rows, row)
        if is_usable(y, p, w):
            e = y - p
            s.n, s.weight, s.typical_weight, s.y_mean, s.p_mean, s.e_mean = 1.0, w, w, y, p, e
            s.ss_res, s.abs_e, s.e4 = w * e * e, w * abs(e), w * e * e * (e * e)
            s.abs_y, s.abs_share, s.nonzero_weight = w * abs(y), w * share_of(e, y), w * (y != 0.0)
            break
    if s.n and len(rows.y) > 1:
        _set_sums(s, rows, is_plain)


@inline
def _read(s: State, out: Figures, n_features: int) -> None:
    out.n = s.n
    out.ss_res = s.ss_res + s.ss_res_low
    out.ss_tot = s.ss_tot + s.ss_tot_low
    out.r2 = core_r2(s)
    out.status = 0 if out.r2 == out.r2 else 1 if s.n < 2.0 else 2
    if s.weight > 0.0:
        per_weight = 1.0 / (s.weight + s.weight_low)
        out.rmse = math.sqrt(out.ss_res * per_weight)
        out.mae = s.abs_e * per_weight
        out.bias = 0.0 - s.e_mean
        out.target_mean = s.y_mean
        out.target_std = math.sqrt(out.ss_tot * per_weight)
    if out.status:
        return
    per_tot = 1.0 / out.ss_tot
    if out.r2_low or out.r2_high:
        out.r2_low, out.r2_high, out.row_error = interval(s, out.ss_res * per_tot)
    if 0 <= n_features < s.n - 1.0:
        out.adjusted_r2 = 1.0 - (1.0 - out.r2) * (s.n - 1.0) / (s.n - n_features - 1.0)
    out.explained_variance = 1.0 - s.de2 * per_tot
    out.variance_ratio = s.dp2 * per_tot
    varies = s.dp2 >= MIN_SS_TOT
    per_dp2 = 1.0 / s.dp2 if varies else 0.0
    explained = s.dy_dp * per_dp2 * s.dy_dp
    wrong_slope = s.dp_de * per_dp2 * s.dp_de
    # Either difference is what recalibration leaves. The one with the smaller terms cancels less.
    noise = s.de2 - wrong_slope if varies and s.de2 < out.ss_tot else out.ss_tot - explained
    out.pearson_r2 = min(explained * per_tot, 1.0) if varies else np.nan
    out.loss_bias = s.weight * s.e_mean * s.e_mean * per_tot
    out.loss_scale = wrong_slope * per_tot
    out.loss_noise = max(noise, 0.0) / out.ss_tot


PART = Part(
    offset=0,
    fields=[
        *plain("n"),
        *weighted("weight", "weight_low"),
        *plain("y_mean", "y_mean_low"),
        *weighted("ss_tot", "ss_tot_low", "ss_res", "ss_res_low"),
        *plain("p_mean", "p_mean_low", "e_mean", "e_mean_low"),
        *weighted("typical_weight"),  # Σw² / Σw, which unlike Σw² cannot underflow
        *weighted("dp2", "de2", "dy_dp", "dp_de", "abs_e"),
        *weighted("dy3", "dy4", "e4", "e2_dy", "e2_dy2"),  # for the interval
    ],
    counts=("n", "status"),
    figures=(
        *("r2", "r2_low", "r2_high", "adjusted_r2", "ss_res", "ss_tot"),
        *("explained_variance", "variance_ratio", "pearson_r2", "rmse", "mae", "bias"),
        *("target_mean", "target_std", "loss_bias", "loss_scale", "loss_noise"),
    ),
    unlisted=("row_error",),
    set_block=_set_block,
    merge=_merge,
    read=_read,
)
