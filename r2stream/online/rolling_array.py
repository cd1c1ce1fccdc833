"""R² for every row of an array, over the rows that end there.

Rows are cut into tiles. A window is the tail of some earlier rows, a middle of whole tiles, and the head
of the tile that it ends in, so the cost is O(1) a row at any size and nothing is subtracted. Plain sums
about a nearby mean come first; a tile whose error bound they miss is done again by merging.
"""

from typing import Any, NamedTuple

import numpy as np

from r2stream.errors import InputError
from r2stream.jit import FloatGrid, Floats, FloatsOut, Ints, add_any_order, floats_of, helper, inline, kernel
from r2stream.jit.threads import map_ranges
from r2stream.online.inputs import as_outputs, widened
from r2stream.online.rolling import parse_size
from r2stream.stats.core import (
    CORE_FLOATS,
    EMPTY_CORE,
    MIN_SS_TOT,
    Core,
    core_r2,
    load_core,
    merge_cores,
    row_core,
    store_core,
)
from r2stream.stats.keys import pane_keys, segment_major
from r2stream.stats.panes import NO_PANES, Panes, slide
from r2stream.stats.state import NarrowStates, States, empty_states
from r2stream.stats.summarize import summarize_groups
from r2stream.stats.values import BLOCK_ROWS, MAX_VALUE, Values, block_at, is_usable, row_at

_ROUNDING_PER_TERM = 3 * 2.0**-53
_TOLERANCE = 3e-12
# No R² is above 1, so this can mark a row whose sums cancelled too much.
_REDO = 2.0
# Four sums of a block's heads, then of its tails, spaced so that they do not share cache sets.
_STRIDE = BLOCK_ROWS + 24
_HEADS, _TAILS = 0, 4 * _STRIDE
_DY, _DY2, _E2 = (np.uintp(index * _STRIDE) for index in (1, 2, 3))


class _Sums(NamedTuple):
    weight: float
    dy: float
    dy2: float
    e2: float


class _Tiling(NamedTuple):
    """The rows in a window, in a tile, and in a block of tiles that are summed together."""

    size: int
    tile: int
    block: int


_NO_SUMS = _Sums(0.0, 0.0, 0.0, 0.0)


@inline
def _terms(y: float, p: float, w: float, guess: float) -> _Sums:
    usable = is_usable(y, p, w)
    w, dy, e = w if usable else 0.0, y - guess if usable else 0.0, y - p if usable else 0.0
    return _Sums(w, w * dy, w * dy * dy, w * e * e)


@inline
def _load(sums: FloatsOut, slot: int) -> _Sums:
    own = np.uintp(slot)
    return _Sums(sums[own], sums[own + _DY], sums[own + _DY2], sums[own + _E2])


@inline
def _store(sums: FloatsOut, slot: int, terms: _Sums) -> None:
    own = np.uintp(slot)
    sums[own], sums[own + _DY], sums[own + _DY2], sums[own + _E2] = terms


@inline
def _plus(a: _Sums, b: _Sums) -> _Sums:
    return _Sums(a.weight + b.weight, a.dy + b.dy, a.dy2 + b.dy2, a.e2 + b.e2)


@helper
def _store_terms(values: Values, start: int, count: int, guess: float, sums: FloatsOut) -> None:
    """Rows before the array's start are empty."""
    missing = min(max(-start, 0), count)
    for slot in range(missing):
        _store(sums, slot, _NO_SUMS)
    rows = block_at(values, max(start, 0), max(start + count, 0))
    own_sums = sums[missing:]
    for row in range(len(rows.y)):
        _store(own_sums, row, _terms(rows.y[row], rows.p[row], rows.w[row], guess))


@inline
def _nearby_mean(y: Floats) -> float:
    total = count = 0.0
    for row in range(len(y)):
        fits = abs(y[row]) <= MAX_VALUE
        total = add_any_order(total, y[row] if fits else 0.0)
        count = add_any_order(count, 1.0 if fits else 0.0)
    return total / max(count, 1.0)


@inline
def _roll_by_sums(
    values: Values, tiling: _Tiling, start: int, middle: Core, sums: FloatsOut, out: FloatsOut
) -> bool:
    """For the rows of `out`, which has several tiles only if there is no middle. Returns whether any needs redoing."""
    size, tile, _ = tiling
    guess = middle.y_mean if middle.n > len(out) else _nearby_mean(values.y[start : start + len(out)])
    weight = middle.weight + middle.weight_low
    off = (middle.y_mean - guess) + middle.y_mean_low
    dy2 = middle.ss_tot + middle.ss_tot_low + weight * off * off
    base = _Sums(weight, weight * off, dy2, middle.ss_res + middle.ss_res_low)
    _store_terms(values, start, len(out), guess, sums[_HEADS:])
    _store_terms(values, start - size, len(out), guess, sums[_TAILS:])
    for first in range(0, len(out), tile):
        last, head, tail = min(first + tile, len(out)) - 1, _NO_SUMS, base
        for row in range(max(start + last + 1 - size, 0), start + first - (size // tile - 1) * tile):
            tail = _plus(tail, _terms(*row_at(values, row), guess))
        for step in range(last - first + 1):
            head = _plus(head, _load(sums, _HEADS + first + step))
            _store(sums, _HEADS + first + step, head)
            leaving = _load(sums, _TAILS + last - step)
            _store(sums, _TAILS + last - step, tail)
            tail = _plus(tail, leaving)
    least_kept, redo = _ROUNDING_PER_TERM * (tile + size % tile + 8) / _TOLERANCE, False
    for row in range(len(out)):
        total = _plus(_load(sums, _HEADS + row), _load(sums, _TAILS + row))
        ss_tot = total.dy2 - total.dy * (total.dy / total.weight)
        r2 = 1.0 - total.e2 / ss_tot
        holds = (ss_tot >= least_kept * total.dy2) & (ss_tot >= MIN_SS_TOT) & (r2 > -np.inf)
        out[row] = r2 if holds else _REDO
        redo |= not holds
    return redo


@helper
def _roll_by_merging(
    values: Values, tiling: _Tiling, start: int, middle: Core, tails: FloatGrid, out: FloatsOut
) -> None:
    """For the rows of `out`, which is one tile."""
    core = middle
    oldest = start - tiling.size + 1
    middle_start = start - (tiling.size // tiling.tile - 1) * tiling.tile
    for row in range(max(middle_start - 1, oldest + len(out) - 1), oldest - 1, -1):
        if 0 <= row < middle_start:
            core = merge_cores(core, row_core(*row_at(values, row)))
        if row - oldest < len(out):
            store_core(tails[row - oldest], core)
    core = EMPTY_CORE
    for row in range(start, start + len(out)):
        core = merge_cores(core, row_core(*row_at(values, row)))
        out[row - start] = core_r2(merge_cores(load_core(tails[row - start]), core))


@kernel
def _roll(
    values: Values,
    tiling: _Tiling,
    starts: Ints,
    middles: NarrowStates,
    sums: FloatsOut,
    tails: FloatGrid,
    out: FloatsOut,
) -> None:
    _, tile, block = tiling
    for start in starts:
        middle = load_core(floats_of(middles[start // tile - 1])) if len(middles) and start else EMPTY_CORE
        own = out[start : start + block]
        if _roll_by_sums(values, tiling, start, middle, sums, own):
            for first in range(0, len(own), tile):
                scores = own[first : first + tile]
                redo = False
                for r2 in scores:
                    redo |= r2 == _REDO
                if redo:
                    _roll_by_merging(values, tiling, start + first, middle, tails, scores)


def _middles(values: Values, tile: int, length: int) -> States:
    """For each tile, the state of the `length` tiles that end with it."""
    edges = np.append(np.arange(0, values.size, tile), values.size)
    tiles = np.arange(len(edges) - 1)
    totals = empty_states(len(edges))
    # A tile is one block, so no thread uses the next one's state as a spare.
    map_ranges(
        lambda low, high: summarize_groups(edges[low : high + 1], values, totals[low:]), len(tiles), tile
    )
    return slide(Panes(pane_keys(tiles, 0), totals[:-1]), segment_major(0, tiles), length).states


def rolling_r2(y_true: Any, y_pred: Any, size: int = 1000, w: Any = None) -> Floats:
    """One R² a row, over up to `size` rows ending there; NaN where it is undefined.

    >>> rolling_r2([1, 2, 4, 7], [1.5, 2.5, 3, 7.5], size=3).round(3).tolist()
    [nan, 0.0, 0.679, 0.882]
    """
    outputs = as_outputs(y_true, y_pred, w)
    if len(outputs) > 1:
        raise InputError(f"rolling_r2 takes one output, not {len(outputs)}. Call it once for each column")
    values = widened(outputs[0])
    out = np.empty(values.size)
    size = tile = max(min(parse_size(size), len(out)), 1)
    block, middles = BLOCK_ROWS // tile * tile, NO_PANES.states
    if size > BLOCK_ROWS:
        # The rows that whole tiles leave over are added one by one, so pick the tile that leaves fewest.
        tiles = range(min(BLOCK_ROWS, size // 2), BLOCK_ROWS // 3, -1)
        block = tile = min(tiles, key=lambda tile: size % tile)
        middles = _middles(values, tile, size // tile - 1)

    starts = np.arange(0, len(out), block)

    def roll(low: int, high: int) -> None:
        sums, tails = np.empty(8 * _STRIDE), np.empty((tile, CORE_FLOATS))
        _roll(values, _Tiling(size, tile, block), starts[low:high], middles, sums, tails, out)

    map_ranges(roll, len(starts), block)
    return out
