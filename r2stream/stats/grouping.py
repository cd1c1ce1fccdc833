"""From rows in any order to their panes. They are sorted once, however many predictors they have."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from r2stream.jit import (
    Codes,
    CodesOut,
    FloatGrid,
    Floats,
    FloatsOut,
    Ints,
    array_type,
    at,
    inline,
    kernel,
    prefetch,
)
from r2stream.stats.keys import MAX_PANE, pane_keys, pane_of, segment_of
from r2stream.stats.panes import Panes, regroup
from r2stream.stats.state import States, StatesOut, merge, state_type
from r2stream.stats.summarize import set_rows
from r2stream.stats.values import BLOCK_ROWS, Values

# The values of the predictors after the first, a row for each.
Later = Annotated[NDArray[np.float64], array_type("f8", dimensions=2)]
_NO_LATER: Later = np.empty((0, 0))


@kernel
def _extent(panes: Ints, segments: Codes) -> tuple[int, int, int]:
    low, high, last_segment = MAX_PANE, -MAX_PANE, 0
    for row in range(len(panes)):
        low = min(low, panes[row])
        high = max(high, panes[row])
        last_segment = max(last_segment, segments[row])
    return low, high, last_segment + 1


@kernel
def _count_slots(
    panes: Ints, segments: Codes, low: int, width: int, slots: CodesOut, counts: CodesOut
) -> None:
    for row in range(len(panes)):
        slots[row] = slot = (panes[row] - low) * width + segments[row]
        counts[np.uintp(slot)] += 1


class Slots(NamedTuple):
    """A slot for each pane from `low` on, and each of `width` segments."""

    slots: CodesOut
    counts: CodesOut
    low: int
    width: int


def slots_of(panes: Ints, segments: Codes) -> Slots | None:
    """None where most would be empty."""
    low, high, width = _extent(panes, segments)
    if not 0 < (size := (high - low + 1) * width) <= 4 * len(panes) + 1024:
        return None
    slots, counts = np.empty(len(panes), np.int32), np.zeros(size, np.int32)
    _count_slots(panes, segments, low, width, slots, counts)
    return Slots(slots, counts, low, width)


@inline
def _columns(values: Values, later: Later) -> tuple[int, int, int, int]:
    """Scattered rows have y, ŷ, w, b, the rival, later predictors and t, less those that are empty.

    Returns where b, the rival and the later predictors are, and the width.
    """
    b = 2 + (len(values.w) > 0)
    rival = b + (len(values.b) > 0)
    first_later = rival + (len(values.rival) > 0)
    return b, rival, first_later, first_later + len(later) + (len(values.t) > 0)


@kernel
def _scatter(slots: Codes, cursors: CodesOut, values: Values, later: Later, out: FloatsOut) -> None:
    """Each row's values go side by side, so that a slot is one stream of writes and not several."""
    b, rival, first_later, width = _columns(values, later)
    is_plain = first_later + len(later) == b
    for row in range(len(slots)):
        slot = np.uint32(slots[row])
        target = np.uintp(np.uint32(cursors[slot])) * np.uintp(width)
        cursors[slot] += 1
        prefetch(out, np.int64(target) + 16)
        out[target], out[target + np.uintp(1)] = values.y[row], values.p[row]
        if len(values.w):
            out[target + np.uintp(2)] = values.w[row]
        if len(values.t):
            out[target + np.uintp(width - 1)] = np.int64(values.t[row]).view(np.float64)
        if is_plain:
            continue
        if len(values.b):
            out[target + np.uintp(b)] = values.b[row]
        if len(values.rival):
            out[target + np.uintp(rival)] = values.rival[row]
        for number in range(len(later)):
            out[target + np.uintp(first_later + number)] = later[number, row]


@inline
def _gather(rows: Floats, width: int, count: int, block: FloatGrid) -> None:
    for row in range(count):
        for column in range(width):
            block[column, row] = at(rows, width * row + column)


@inline
def _of_predictor(values: Values, later: Later, number: int) -> Values:
    """Each is compared with the first: in place of a baseline, or beside it."""
    y, first, w, t, b, rival = values
    if not len(later):
        return values
    if not number:
        return Values(y, first, w, t, b if len(b) else first, rival)
    return Values(y, later[number - 1], w, t, b if len(b) else first, first if len(b) else rival)


@inline
def _add_to_group(
    out: StatesOut, group: int, values: Values, later: Later, start: int, stop: int, is_new: bool
) -> None:
    """`out` has a state for each group and predictor, and two spare."""
    for number in range(len(later) + 1):
        own = out[group * (len(later) + 1) + number]
        set_rows(own if is_new else out[-1], out[-2], _of_predictor(values, later, number), start, stop)
        if not is_new:
            merge(own, out[-1])


@kernel
def _summarize_sorted(edges: Ints, values: Values, later: Later, out: StatesOut) -> None:
    for group in range(len(edges) - 1):
        _add_to_group(out, group, values, later, edges[group], edges[group + 1], True)


@kernel
def _summarize_scattered(
    edges: Ints, rows: Floats, values: Values, later: Later, block: FloatGrid, gathered: Later, out: StatesOut
) -> None:
    """`rows` is what `_scatter` made of the values. `gathered` is `block` again, as read-only as they are."""
    b, rival, first_later, width = _columns(values, later)
    w, ticks = gathered[2][: len(values.w)], gathered[width - 1].view(np.int64)[: len(values.t)]
    own = Values(
        gathered[0], gathered[1], w, ticks, gathered[b][: len(values.b)], gathered[rival][: len(values.rival)]
    )
    own_later = gathered[first_later : first_later + len(later)]
    for group in range(len(edges) - 1):
        for start in range(edges[group], edges[group + 1], BLOCK_ROWS):
            count = min(edges[group + 1] - start, BLOCK_ROWS)
            if width == 2:  # The usual widths, which are vectorised when they are constants.
                _gather(rows[width * start :], 2, count, block)
            elif width == 3:
                _gather(rows[width * start :], 3, count, block)
            elif width == 4:
                _gather(rows[width * start :], 4, count, block)
            elif width == 5:
                _gather(rows[width * start :], 5, count, block)
            else:
                _gather(rows[width * start :], width, count, block)
            _add_to_group(out, group, own, own_later, 0, count, start == edges[group])


def _room_for(keys: Ints, values: Values, later: Later) -> States:
    return np.empty(len(keys) * (len(later) + 1) + 2, state_type(is_wide=len(values.b) + len(later) > 0))


def _reduce(panes: Ints, segments: Codes, values: Values, later: Later) -> tuple[Ints, States]:
    """The keys in order, and for each a state for each predictor."""
    rows = len(panes)
    if rows < 2:
        keys, edges = pane_keys(panes, segments), np.arange(rows + 1)
    elif dense := slots_of(panes, segments):
        slots, counts, low, width = dense
        used = counts.nonzero()[0]
        keys = pane_keys(used // width + low, used % width)
        edges = np.concatenate(([0], counts[used].cumsum()))
        if len(used) > 1 and (width > 1 or (slots[1:] < slots[:-1]).any()):
            counts[used] = edges[:-1]
            grouped = np.empty(sum(map(len, values)) + later.size)
            _scatter(slots, counts, values, later, grouped)
            block = np.empty((len(values) + len(later), BLOCK_ROWS + 8))
            states = _room_for(keys, values, later)
            _summarize_scattered(edges, grouped, values, later, block, block, states)
            return keys, states[:-2]
    else:
        keys = pane_keys(panes, segments)
        order = keys.argsort()
        keys, values = keys[order], values.take(order)
        later = later.take(order, axis=1) if len(later) else later
        edges = np.flatnonzero(np.concatenate(([True], keys[1:] != keys[:-1], [True])))
        keys = keys[edges[:-1]]
    _summarize_sorted(edges, values, later, states := _room_for(keys, values, later))
    return keys, states[:-2]


def reduce_rows(panes: Ints, segments: Codes, values: Values) -> Panes:
    return Panes(*_reduce(panes, segments, values, _NO_LATER))


def reduce_predictors(
    panes: Ints,
    segments: Codes,
    values: Values,
    later: Sequence[Floats],
    later_segments: Callable[[Codes], list[Codes]],
) -> Panes:
    """`segments` and `values` are the first predictor's. `later_segments` gives the others' segments from those."""
    if not later:
        return reduce_rows(panes, segments, values)
    keys, states = _reduce(
        panes, segments, values, later[0][np.newaxis] if len(later) == 1 else np.stack(later)
    )
    firsts = segment_of(keys).astype(np.int32)
    keys = pane_keys(pane_of(keys)[:, np.newaxis], np.column_stack((firsts, *later_segments(firsts)))).ravel()
    return Panes(keys, states) if (keys[1:] > keys[:-1]).all() else regroup(keys, states)
