"""Skill against a baseline. This part's sums are the comparisons of a wide state."""

from typing import Any

import numpy as np

from r2stream.jit import Floats, add_any_order, add_product, helper, inline
from r2stream.stats.comparison import BASELINE, STRETCHES, comparison, comparisons_in
from r2stream.stats.core import MIN_SS_TOT, two_sum
from r2stream.stats.interval import effective_rows, ratio_interval, student_for
from r2stream.stats.part import Figures, Part, State
from r2stream.stats.parts.stretches import MIN_ROWS_FOR_RUNS, level_of, run_end, stretch_at
from r2stream.stats.values import MAX_VALUE, Values, block_at, is_usable


@inline
def _terms(rows: Values, others: Floats, row: int) -> tuple[float, float, float]:
    """A row's weight, e² and d², which are all zero if it is not compared."""
    y, p, w, b = rows.y[row], rows.p[row], rows.w[row], others[row]
    counts = is_usable(y, p, w) & (abs(b) <= MAX_VALUE)
    return w if counts else 0.0, (y - p) * (y - p) if counts else 0.0, (y - b) * (y - b) if counts else 0.0


@helper
def _add_rows(own: Any, rows: Values, others: Floats) -> tuple[float, float]:
    """Returns what they add to `e2` and `d2`."""
    n = weight = e2 = d2 = e4 = e2_d2 = d4 = 0.0
    for row in range(len(others)):
        w, e, d = _terms(rows, others, row)
        n, weight = add_any_order(n, 1.0 if w > 0.0 else 0.0), add_any_order(weight, w)
        e2, d2 = add_any_order(e2, w * e), add_any_order(d2, w * d)
        e4, e2_d2, d4 = add_product(e4, w * e, e), add_product(e2_d2, w * e, d), add_product(d4, w * d, d)
    own.n, own.weight, own.e2, own.d2 = own.n + n, own.weight + weight, own.e2 + e2, own.d2 + d2
    own.e4, own.e2_d2, own.d4 = own.e4 + e4, own.e2_d2 + e2_d2, own.d4 + d4
    return e2, d2


@inline
def _add_to_stretch(own: Any, stretch: int, e2: float, d2: float) -> None:
    own.stretch_e2[np.uintp(stretch)] += e2
    own.stretch_d2[np.uintp(stretch)] += d2


@helper
def _set_sums(s: State, own: Any, rows: Values, others: Floats) -> None:
    level, first, is_sorted, later = (
        level_of(s),
        int(s.first_tick),
        len(rows.t) >= MIN_ROWS_FOR_RUNS,
        rows.t[1:],
    )
    for row in range(len(later) if is_sorted else 0):
        is_sorted &= rows.t[row] <= later[row]
    start = 0
    while is_sorted and start < len(rows.t):
        stop = run_end(rows, start, level)
        sums = _add_rows(own, block_at(rows, start, stop), others[start:stop])
        _add_to_stretch(own, stretch_at(rows.t[start], first, level), *sums)
        start = stop
    if not is_sorted:
        _add_rows(own, rows, others)
        for row in range(len(rows.t)):
            w, e2, d2 = _terms(rows, others, row)
            _add_to_stretch(own, stretch_at(rows.t[row], first, level), w * e2, w * d2)


@inline
def _set_block(s: State, rows: Values, _is_plain: bool) -> None:
    for slot in range(comparisons_in(s)):
        others = rows.b if slot == BASELINE else rows.rival
        if len(others):
            _set_sums(s, comparison(s, slot), rows, others)


@inline
def _merge(a: State, b: State) -> None:
    """The stretches go with the state's own."""
    for slot in range(comparisons_in(a)):
        own, other = comparison(a, slot), comparison(b, slot)
        own.n, own.weight = own.n + other.n, own.weight + other.weight
        own.e2, e2_low = two_sum(own.e2, other.e2)
        own.d2, d2_low = two_sum(own.d2, other.d2)
        own.e2_low, own.d2_low = own.e2_low + other.e2_low + e2_low, own.d2_low + other.d2_low + d2_low
        own.e4, own.e2_d2, own.d4 = own.e4 + other.e4, own.e2_d2 + other.e2_d2, own.d4 + other.d4


@inline
def _stretch_variance(own: Any) -> tuple[float, float]:
    """As for R². A stretch's share is that of its errors, since only some of its rows may be compared."""
    variance = crowding = covered = 0.0
    for stretch in range(STRETCHES):
        e2, d2 = own.stretch_e2[stretch] / own.e2, own.stretch_d2[stretch] / own.d2
        share = (e2 + d2) / 2.0
        variance += (e2 - d2) ** 2 / max(1.0 - share, 0.01)
        crowding, covered = crowding + share * share, covered + share
    return variance if covered > 0.999 else 0.0, student_for(crowding)


@inline
def _read(s: State, out: Figures, _n_features: int) -> None:
    if not comparisons_in(s):
        return
    own = comparison(s, BASELINE)
    out.n_compared, d2 = own.n, own.d2 + own.d2_low
    loss = (own.e2 + own.e2_low) / d2
    if d2 >= MIN_SS_TOT and loss < np.inf:
        out.skill = 1.0 - loss
        sums = (own.weight, own.e2, own.d2, own.e4, own.e2_d2, own.d4)
        ends = ratio_interval(effective_rows(s, own.weight), loss, sums, _stretch_variance(own))
        out.skill_low, out.skill_high, out.skill_row_error = ends


PART = Part(
    offset=78,
    fields=(),
    counts=("n_compared",),
    figures=("skill", "skill_low", "skill_high"),
    unlisted=("skill_row_error",),
    set_block=_set_block,
    merge=_merge,
    read=_read,
    needs="baseline",
)
