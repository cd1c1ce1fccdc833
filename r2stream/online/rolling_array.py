"""R² for every row of an array, over the rows that end there.

Rows are cut into tiles. A window is the tail of some earlier rows, a middle of whole tiles, and the head
of the tile that it ends in, so the cost is O(1) a row at any size and nothing is subtracted. Plain sums
about a nearby mean come first; a tile whose error bound they miss is done again by merging.
"""

from typing import Any

import numpy as np

from r2stream.errors import InputError
from r2stream.jit import FloatGrid, Floats, FloatsOut, add_any_order, helper, inline, kernel
from r2stream.jit.threads import map_ranges
from r2stream.online.inputs import as_outputs, as_weights, widen
from r2stream.online.rolling import parse_size
from r2stream.stats.keys import pane_keys, segment_major
from r2stream.stats.panes import Panes, slide
from r2stream.stats.state import (
    CORE_FLOATS,
    EMPTY_CORE,
    MAX_VALUE,
    MIN_SS_TOT,
    Core,
    States,
    StatesOut,
    core_of,
    core_r2,
    empty_states,
    is_usable,
    load_core,
    merge_cores,
    row_core,
    store_core,
)
from r2stream.stats.summarize import BLOCK_ROWS, ONES, set_rows

_ROUNDING_PER_TERM = 3 * 2.0**-53
_TOLERANCE = 3e-12
# No R² is above 1, so this can mark a row whose sums cancelled too much.
_REDO = 2.0
# Four sums of a block's heads, then of its tails, spaced so that they do not share cache sets.
_STRIDE = BLOCK_ROWS + 24
_HEADS, _TAILS = 0, 4 * _STRIDE


@inline
def _terms(y: float, p: float, w: float, guess: float) -> tuple[float, float, float, float]:
    usable = is_usable(y, p, w)
    w, dy, e = w if usable else 0.0, y - guess if usable else 0.0, y - p if usable else 0.0
    return w, w * dy, w * dy * dy, w * e * e


@inline
def _load(sums: FloatsOut, slot: int) -> tuple[float, float, float, float]:
    own = np.uintp(slot)
    return (
        sums[own],
        sums[own + np.uintp(_STRIDE)],
        sums[own + np.uintp(2 * _STRIDE)],
        sums[own + np.uintp(3 * _STRIDE)],
    )


@inline
def _store(sums: FloatsOut, slot: int, values: Any) -> None:
    own = np.uintp(slot)
    (
        sums[own],
        sums[own + np.uintp(_STRIDE)],
        sums[own + np.uintp(2 * _STRIDE)],
        sums[own + np.uintp(3 * _STRIDE)],
    ) = values


@inline
def _plus(a: Any, b: Any) -> tuple[float, float, float, float]:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@helper
def _store_terms(
    y: Floats, p: Floats, w: Floats, start: int, count: int, guess: float, sums: FloatsOut
) -> None:
    """Rows before the array's start are empty."""
    missing = min(max(-start, 0), count)
    for slot in range(missing):
        _store(sums, slot, (0.0, 0.0, 0.0, 0.0))
    low, high = max(start, 0), max(start + count, 0)
    own_y, own_p, own_w, own_sums = (
        y[low:high],
        p[low:high],
        w[low:high] if len(w) else ONES[: high - low],
        sums[missing:],
    )
    for row in range(len(own_y)):
        _store(own_sums, row, _terms(own_y[row], own_p[row], own_w[row], guess))


@inline
def _nearby_mean(y: Floats) -> float:
    total = count = 0.0
    for row in range(len(y)):
        fits = abs(y[row]) <= MAX_VALUE
        total, count = (
            add_any_order(total, y[row] if fits else 0.0),
            add_any_order(count, 1.0 if fits else 0.0),
        )
    return total / max(count, 1.0)


@inline
def _roll_by_sums(
    y: Floats,
    p: Floats,
    w: Floats,
    size: int,
    tile: int,
    start: int,
    middle: Core,
    sums: FloatsOut,
    out: FloatsOut,
) -> bool:
    """For the rows of `out`, which has several tiles only if there is no middle. Returns whether any needs redoing."""
    guess = middle[3] if middle[0] > len(out) else _nearby_mean(y[start : start + len(out)])
    weight, off = middle[1] + middle[2], (middle[3] - guess) + middle[4]
    base = (weight, weight * off, middle[5] + middle[6] + weight * off * off, middle[7] + middle[8])
    _store_terms(y, p, w, start, len(out), guess, sums[_HEADS:])
    _store_terms(y, p, w, start - size, len(out), guess, sums[_TAILS:])
    for first in range(0, len(out), tile):
        last, head, tail = min(first + tile, len(out)) - 1, (0.0, 0.0, 0.0, 0.0), base
        for row in range(max(start + last + 1 - size, 0), start + first - (size // tile - 1) * tile):
            tail = _plus(tail, _terms(y[row], p[row], w[row] if len(w) else 1.0, guess))
        for step in range(last - first + 1):
            head = _plus(head, _load(sums, _HEADS + first + step))
            _store(sums, _HEADS + first + step, head)
            leaving = _load(sums, _TAILS + last - step)
            _store(sums, _TAILS + last - step, tail)
            tail = _plus(tail, leaving)
    least_kept, redo = _ROUNDING_PER_TERM * (tile + size % tile + 8) / _TOLERANCE, False
    for row in range(len(out)):
        weight, first_moment, second_moment, ss_res = _plus(
            _load(sums, _HEADS + row), _load(sums, _TAILS + row)
        )
        ss_tot = second_moment - first_moment * (first_moment / weight)
        r2 = 1.0 - ss_res / ss_tot
        holds = (ss_tot >= least_kept * second_moment) & (ss_tot >= MIN_SS_TOT) & (r2 > -np.inf)
        out[row], redo = r2 if holds else _REDO, redo | (not holds)
    return redo


@helper
def _roll_by_merging(
    y: Floats,
    p: Floats,
    w: Floats,
    size: int,
    tile: int,
    start: int,
    middle: Core,
    tails: FloatGrid,
    out: FloatsOut,
) -> None:
    """For the rows of `out`, which is one tile."""
    core, oldest, middle_start = middle, start - size + 1, start - (size // tile - 1) * tile
    for row in range(max(middle_start - 1, oldest + len(out) - 1), oldest - 1, -1):
        if 0 <= row < middle_start:
            core = merge_cores(core, row_core(y[row], p[row], w[row] if len(w) else 1.0))
        if row - oldest < len(out):
            store_core(tails[row - oldest], core)
    core = EMPTY_CORE
    for row in range(start, start + len(out)):
        core = merge_cores(core, row_core(y[row], p[row], w[row] if len(w) else 1.0))
        out[row - start] = core_r2(merge_cores(load_core(tails[row - start]), core))


@kernel
def _roll(
    y: Floats,
    p: Floats,
    w: Floats,
    size: int,
    tile: int,
    block: int,
    low: int,
    high: int,
    middles: States,
    sums: FloatsOut,
    tails: FloatGrid,
    out: FloatsOut,
) -> None:
    for start in range(low * block, min(high * block, len(y)), block):
        middle = core_of(middles[start // tile - 1]) if len(middles) and start else EMPTY_CORE
        own = out[start : start + block]
        if _roll_by_sums(y, p, w, size, tile, start, middle, sums, own):
            for first in range(0, len(own), tile):
                redo = False
                for r2 in own[first : first + tile]:
                    redo |= r2 == _REDO
                if redo:
                    _roll_by_merging(
                        y, p, w, size, tile, start + first, middle, tails, own[first : first + tile]
                    )


@kernel
def _sum_tiles(y: Floats, p: Floats, w: Floats, tile: int, low: int, high: int, totals: StatesOut) -> None:
    for index in range(low, high):  # A tile is one block, which needs no spare state.
        set_rows(totals[index], totals[index], y, p, w, index * tile, min((index + 1) * tile, len(y)))


def _middles(y: Floats, p: Floats, w: Floats, tile: int, length: int) -> States:
    """For each tile, the state of the `length` tiles that end with it."""
    tiles = np.arange(-(-len(y) // tile))
    totals = empty_states(len(tiles))
    map_ranges(lambda low, high: _sum_tiles(y, p, w, tile, low, high, totals), len(tiles), tile)
    return slide(Panes(pane_keys(tiles, 0), totals), segment_major(0, tiles), length).states


def rolling_r2(y_true: Any, y_pred: Any, size: int = 1000, w: Any = None) -> Floats:
    """One R² a row, over up to `size` rows ending there; NaN where it is undefined.

    >>> rolling_r2([1, 2, 4, 7], [1.5, 2.5, 3, 7.5], size=3).round(3).tolist()
    [nan, 0.0, 0.679, 0.882]
    """
    outputs = as_outputs(y_true, y_pred)
    if len(outputs) > 1:
        raise InputError(f"rolling_r2 takes one output, not {len(outputs)}. Call it once for each column")
    y, p = map(widen, outputs[0])
    weights, out = widen(as_weights(w, len(y))), np.empty(len(y))
    size = tile = max(min(parse_size(size), len(y)), 1)
    block, middles = BLOCK_ROWS // tile * tile, empty_states(0)
    if size > BLOCK_ROWS:
        # The rows that whole tiles leave over are added one by one, so pick the tile that leaves fewest.
        block = tile = min(
            range(min(BLOCK_ROWS, size // 2), BLOCK_ROWS // 3, -1), key=lambda tile: size % tile
        )
        middles = _middles(y, p, weights, tile, size // tile - 1)

    def roll(low: int, high: int) -> None:
        _roll(
            y,
            p,
            weights,
            size,
            tile,
            block,
            low,
            high,
            middles,
            np.empty(8 * _STRIDE),
            np.empty((tile, CORE_FLOATS)),
            out,
        )

    map_ranges(roll, -(-len(y) // block), block)
    return out
