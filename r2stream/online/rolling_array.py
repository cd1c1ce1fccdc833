"""R² for every row of an array, over the rows that end there.

Rows are cut into tiles. A window is the tail of some earlier rows, whole tiles, and the head of the tile
that it ends in, so the cost is O(1) a row at any size and nothing is subtracted.
"""

import math
from typing import Any

import numpy as np

from r2stream.errors import InputError
from r2stream.online.inputs import as_outputs, as_weights
from r2stream.online.rolling import parse_size
from r2stream.stats.jit import FloatGrid, Floats, FloatsOut, helper, inline, kernel
from r2stream.stats.state import (
    CORE_FLOATS,
    EMPTY_CORE,
    Core,
    States,
    StatesOut,
    core_of,
    core_r2,
    empty_states,
    is_usable,
    load_core,
    merge_cores,
    r2_of,
    row_core,
    store_core,
)
from r2stream.stats.summarize import set_rows
from r2stream.stats.threads import map_ranges

_TILE_ROWS = 1024
_EPSILON = 2.0**-53
_TOLERANCE = 3e-12


@inline
def _row(y: Floats, p: Floats, w: Floats, row: int) -> tuple[float, float, float]:
    index = np.uintp(row)
    return y[index], p[index], w[index] if len(w) else 1.0


@inline
def _add_about(sums: Any, row: tuple[float, float, float], guess: float) -> Any:
    y, p, w = row
    if not is_usable(y, p, w):
        return sums
    dy, e = y - guess, y - p
    return sums[0] + w, sums[1] + w * dy, sums[2] + w * dy * dy, sums[3] + w * e * e


@inline
def _roll_by_sums(
    y: Floats, p: Floats, w: Floats, size: int, edges: Any, middle: Core, tails: FloatGrid, out: FloatsOut
) -> bool:
    """Try plain sums about a guess at the mean. Returns whether their error bound held for every row."""
    start, stop, middle_start = edges
    guess = middle[3] if middle[0] else y[start]
    weight = middle[1] + middle[2]
    sums = (
        weight,
        weight * middle[4],
        middle[5] + middle[6] + weight * middle[4] ** 2,
        middle[7] + middle[8],
    )
    oldest = start - size + 1
    for row in range(max(middle_start - 1, stop - size), oldest - 1, -1):
        if 0 <= row < middle_start:
            sums = _add_about(sums, _row(y, p, w, row), guess)
        if row - oldest < stop - start:
            tail = tails[np.uintp(row - oldest)]
            tail[0], tail[1], tail[2], tail[3] = sums
    least_kept = 3 * _EPSILON * (stop - start + middle_start - oldest + 8) / _TOLERANCE
    sums, holds = (0.0, 0.0, 0.0, 0.0), True
    for row in range(start, stop):
        sums = _add_about(sums, _row(y, p, w, row), guess)
        tail = tails[np.uintp(row - start)]
        first, second = sums[1] + tail[1], sums[2] + tail[2]
        ss_tot = second - first * (first / (sums[0] + tail[0]))
        holds &= ss_tot >= least_kept * second
        out[np.uintp(row)] = r2_of(sums[3] + tail[3], ss_tot)
    return holds


@helper
def _roll_by_merging(
    y: Floats, p: Floats, w: Floats, size: int, edges: Any, middle: Core, tails: FloatGrid, out: FloatsOut
) -> None:
    start, stop, middle_start = edges
    core, oldest = middle, start - size + 1
    for row in range(max(middle_start - 1, stop - size), oldest - 1, -1):
        if 0 <= row < middle_start:
            core = merge_cores(core, row_core(*_row(y, p, w, row)))
        if row - oldest < stop - start:
            store_core(tails[row - oldest], core)
    core = EMPTY_CORE
    for row in range(start, stop):
        core = merge_cores(core, row_core(*_row(y, p, w, row)))
        out[row] = core_r2(merge_cores(load_core(tails[row - start]), core))


@kernel
def _sum_tiles(
    y: Floats, p: Floats, w: Floats, tile: int, low: int, high: int, totals: StatesOut, spare: StatesOut
) -> None:
    for index in range(low, high):
        set_rows(totals[index], spare[0], y, p, w, index * tile, min((index + 1) * tile, len(y)))


@kernel
def _roll(
    y: Floats,
    p: Floats,
    w: Floats,
    size: int,
    tile: int,
    low: int,
    high: int,
    totals: States,
    tails: FloatGrid,
    out: FloatsOut,
) -> None:
    whole_tiles = size // tile - 1
    for index in range(low, high):
        middle = EMPTY_CORE
        for earlier in range(max(index - whole_tiles, 0), index):
            middle = merge_cores(middle, core_of(totals[earlier]))
        edges = (index * tile, min((index + 1) * tile, len(y)), (index - whole_tiles) * tile)
        if not _roll_by_sums(y, p, w, size, edges, middle, tails, out):
            _roll_by_merging(y, p, w, size, edges, middle, tails, out)


def rolling_r2(y_true: Any, y_pred: Any, size: int = 1000, w: Any = None) -> Floats:
    """One R² a row, over up to `size` rows ending there; NaN where it is undefined.

    >>> rolling_r2([1, 2, 4, 7], [1.5, 2.5, 3, 7.5], size=3).round(3).tolist()
    [nan, 0.0, 0.679, 0.882]
    """
    outputs = as_outputs(y_true, y_pred)
    if len(outputs) > 1:
        raise InputError(f"rolling_r2 takes one output, not {len(outputs)}. Call it once for each column")
    y, p = outputs[0]
    weights = as_weights(w, len(y))
    size = max(min(parse_size(size), len(y)), 1)
    # Tiles grow with very long windows, which would otherwise merge too many of them.
    tile = size // math.ceil(
        size / max(_TILE_ROWS // 2 if size > _TILE_ROWS // 4 else size, 2 * math.isqrt(size))
    )
    if size > _TILE_ROWS // 4:
        tile = min(tile, size // 2)
    tiles = -(-len(y) // tile)
    totals, out = empty_states(tiles if tile < size else 0), np.empty(len(y))
    if len(totals):
        map_ranges(
            lambda low, high: _sum_tiles(y, p, weights, tile, low, high, totals, empty_states(1)), tiles, tile
        )

    def roll(low: int, high: int) -> None:
        _roll(y, p, weights, size, tile, low, high, totals, np.empty((tile, CORE_FLOATS)), out)

    map_ranges(roll, tiles, tile)
    return out
