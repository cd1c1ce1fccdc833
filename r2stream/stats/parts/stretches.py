"""The rows' sums over up to eight consecutive stretches of time, whose spread shows dependent errors.

A row's tick is its time or its number. Stretches are 2**level ticks long and start at multiples of that,
with the least level at which eight span the rows. So they nest, and a state is the same in whatever
order and batches its rows came. Rows without ticks are in no stretch.
"""

from typing import Any

import numpy as np

from r2stream.jit import add_any_order, add_product, helper, inline
from r2stream.stats.comparison import STRETCHES, comparison, comparisons_in
from r2stream.stats.core import shares
from r2stream.stats.part import Field, Part, State, plain
from r2stream.stats.values import Values, block_at, is_usable

# With fewer rows, finding each stretch's run costs more than vectorised sums save.
MIN_ROWS_FOR_RUNS = 128


@inline
def level_for(first: int, last: int) -> int:
    # The float's exponent is the span's bit length, or one more where rounding has left no doubt.
    level: Any = max((np.float64(last - first).view(np.int64) >> 52 & 2047) - 1025, 0)
    return int(level + ((last >> level) - (first >> level) >= STRETCHES))


@inline
def level_of(s: State) -> int:
    return level_for(int(s.first_tick), int(s.stop_tick) - 1)


@inline
def stretch_at(tick: int, first_tick: int, level: int) -> int:
    """Clipped, since a float rounds ticks that are centuries away."""
    return min(max((tick >> level) - (first_tick >> level), 0), STRETCHES - 1)


@inline
def _add(s: State, stretch: int, weight: float, dy: float, dy2: float, e2: float) -> None:
    own = np.uintp(stretch)
    s.stretch_weight[own] += weight
    s.stretch_dy[own] += dy
    s.stretch_dy2[own] += dy2
    s.stretch_e2[own] += e2


@inline
def _sums(s: State, stretch: int) -> tuple[float, float, float, float]:
    return s.stretch_weight[stretch], s.stretch_dy[stretch], s.stretch_dy2[stretch], s.stretch_e2[stretch]


@inline
def _sum_rows(s: State, rows: Values) -> tuple[float, float, float, float]:
    """For rows that are all usable."""
    y_mean, y_mean_low = s.y_mean, s.y_mean_low
    weight = dy1 = dy2 = e2 = 0.0
    for row in range(len(rows.y)):
        w, dy, e = rows.w[row], rows.y[row] - y_mean - y_mean_low, rows.y[row] - rows.p[row]
        weight, dy1 = add_any_order(weight, w), add_product(dy1, w, dy)
        dy2, e2 = add_product(dy2, w * dy, dy), add_product(e2, w * e, e)
    return weight, dy1, dy2, e2


@inline
def run_end(rows: Values, start: int, level: int) -> int:
    """Where the stretch of row `start` ends, among rows in order."""
    last, count = start, len(rows.t) - start
    while count > 1:
        half = count // 2
        last += half if rows.t[last + half] >> level == rows.t[start] >> level else 0
        count -= half
    return last + 1


@helper
def _set_sums(s: State, rows: Values) -> None:
    first, last, is_sorted = rows.t[0], rows.t[-1], True
    later = rows.t[1:]
    for row in range(len(later)):
        is_sorted &= rows.t[row] <= later[row]
    for row in range(0 if is_sorted else len(rows.t)):
        first, last = min(first, rows.t[row]), max(last, rows.t[row])
    s.stretch_n, s.first_tick, s.stop_tick = s.n, first, last + 1
    level, are_usable = level_for(first, last), s.n == len(rows.t)
    if is_sorted and are_usable and len(rows.t) >= MIN_ROWS_FOR_RUNS:
        start = 0
        while start < len(rows.t):
            stop = run_end(rows, start, level)
            _add(s, stretch_at(rows.t[start], first, level), *_sum_rows(s, block_at(rows, start, stop)))
            start = stop
        return
    # Four rows far apart at a time, since additions to one stretch have to wait for each other.
    count, y_mean, y_mean_low = len(rows.t), s.y_mean, s.y_mean_low
    quarter = (count + 3) // 4
    for start in range(quarter):
        for step in range(4):
            own = np.uintp(start + step * quarter)
            if own < np.uintp(count) and (are_usable or is_usable(rows.y[own], rows.p[own], rows.w[own])):
                w, dy, e = rows.w[own], rows.y[own] - y_mean - y_mean_low, rows.y[own] - rows.p[own]
                _add(s, (rows.t[own] >> level) - (first >> level), w, w * dy, w * dy * dy, w * e * e)


@inline
def _set_block(s: State, rows: Values, _is_plain: bool) -> None:
    if len(rows.t):
        _set_sums(s, rows)


@inline
def place(s: State, start: int, stop: int) -> None:
    """Put rows that came without ticks at these, which the state that they join must hold in one stretch."""
    s.stretch_n, s.first_tick, s.stop_tick = s.n, start, stop
    _add(s, 0, s.weight + s.weight_low, 0.0, s.ss_tot + s.ss_tot_low, s.ss_res + s.ss_res_low)


@inline
def _carry_comparisons(a: State, target: int, b: State, source: int) -> None:
    for slot in range(comparisons_in(a)):
        comparison(a, slot).stretch_e2[target] += comparison(b, slot).stretch_e2[source]
        comparison(a, slot).stretch_d2[target] += comparison(b, slot).stretch_d2[source]


@inline
def _move(s: State, source: int, target: int) -> None:
    _carry_comparisons(s, target, s, source)
    for slot in range(comparisons_in(s)):
        comparison(s, slot).stretch_e2[source] = comparison(s, slot).stretch_d2[source] = 0.0
    _add(s, target, *_sums(s, source))
    s.stretch_weight[source] = s.stretch_dy[source] = s.stretch_dy2[source] = s.stretch_e2[source] = 0.0


@helper
def _recut(s: State, first_tick: float, stop_tick: float, delay: int) -> None:
    """Move each stretch to where its middle is among those of the new ticks, once `delay` is added to it."""
    old_level, old_first = level_of(s), int(s.first_tick)
    s.first_tick, s.stop_tick = first_tick, stop_tick
    level, first, last = level_of(s), int(first_tick), int(stop_tick) - 1
    middle = (old_first >> old_level << old_level) + (1 << old_level >> 1) + delay
    # In these orders, no stretch lands on one that has yet to leave.
    for source in range(STRETCHES):
        target = stretch_at(min(middle + (source << old_level), last), first, level)
        if target < source:
            _move(s, source, target)
    for source in range(STRETCHES - 1, -1, -1):
        target = stretch_at(min(middle + (source << old_level), last), first, level)
        if target > source:
            _move(s, source, target)


@inline
def postpone(s: State, ticks: int) -> None:
    """Stretches move whole, so this is the one step that is not exact."""
    if s.stop_tick != s.first_tick:
        _recut(s, s.first_tick + ticks, s.stop_tick + ticks, ticks)


@inline
def _merge(a: State, b: State) -> None:
    if b.stop_tick == b.first_tick:
        return
    if a.stop_tick == a.first_tick:
        a.first_tick, a.stop_tick = b.first_tick, b.stop_tick
    first_tick, stop_tick = min(a.first_tick, b.first_tick), max(a.stop_tick, b.stop_tick)
    first = int(first_tick)
    level = level_for(first, int(stop_tick) - 1)
    if level != level_of(a) or first >> level != int(a.first_tick) >> level:
        _recut(a, first_tick, stop_tick, 0)
    a.first_tick, a.stop_tick = first_tick, stop_tick
    a.stretch_n += b.stretch_n
    # Sums of dy are about the state's mean, which is about to move.
    a_share, b_share, _ = shares(a.weight + a.weight_low, b.weight + b.weight_low)
    gap = (b.y_mean - a.y_mean) + (b.y_mean_low - a.y_mean_low)
    by = -gap * b_share
    for stretch in range(STRETCHES):
        a.stretch_dy2[stretch] += by * (2.0 * a.stretch_dy[stretch] + by * a.stretch_weight[stretch])
        a.stretch_dy[stretch] += by * a.stretch_weight[stretch]
    by = gap * a_share
    b_first, b_last = int(b.first_tick), int(b.stop_tick) - 1
    b_level = level_of(b)
    for source in range(stretch_at(b_last, b_first, b_level) + 1 if comparisons_in(a) else 0):
        _carry_comparisons(a, stretch_at(b_first + (source << b_level), first, level), b, source)
    if b_first >> level == b_last >> level:  # As a pane does in a long window.
        weight, dy2 = b.weight + b.weight_low, b.ss_tot + b.ss_tot_low
        _add(
            a,
            stretch_at(b_first, first, level),
            weight,
            by * weight,
            dy2 + by * by * weight,
            b.ss_res + b.ss_res_low,
        )
        return
    for source in range(stretch_at(b_last, b_first, b_level) + 1):
        weight, dy, dy2, e2 = _sums(b, source)
        target = stretch_at(b_first + (source << b_level), first, level)
        _add(a, target, weight, dy + by * weight, dy2 + by * (2.0 * dy + by * weight), e2)


_SUMS = [Field(f"stretch_{name}", True, (STRETCHES,)) for name in ("weight", "dy", "dy2", "e2")]
# `stretch_n` is how many of the rows that count are in a stretch. The interval reads this part.
PART = Part(39, [*plain("stretch_n", "first_tick", "stop_tick"), *_SUMS], set_block=_set_block, merge=_merge)
