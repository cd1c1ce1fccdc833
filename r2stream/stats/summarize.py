"""From rows to a state."""

import numpy as np

from r2stream.jit import Floats, Ints, IntsOut, helper, inline, kernel
from r2stream.stats.part import State
from r2stream.stats.parts.stretches import level_for, place
from r2stream.stats.state import PARTS, NarrowStates, StatesOut, clear, in_turn, merge
from r2stream.stats.values import BLOCK_ROWS, Values, block_at, is_usable, row_at, skip_cause, uncompared

_set_parts = in_turn(part.set_block for part in PARTS)


@inline
def set_block(s: State, rows: Values, is_plain: bool) -> None:
    clear(s)
    _set_parts(s, rows, is_plain)


@helper
def set_rows(s: State, spare: State, values: Values, start: int, stop: int) -> None:
    """Make `s` the state of the rows from `start` to `stop`, at least one."""
    for low in range(start, stop, BLOCK_ROWS):
        # Where most blocks have had a skipped row, a plain pass would be wasted.
        is_clean = low == start or low - start - s.n < 0.5 * (low - start) / BLOCK_ROWS
        rows = block_at(values, low, min(low + BLOCK_ROWS, stop))
        set_block(s if low == start else spare, rows, is_clean and not len(values.w))
        if low != start:
            merge(s, spare)


@helper
def add_in_order(states: StatesOut, values: Values, count: int, first: int, total: int) -> None:
    """Merge the first `count` rows into `states[0]`. The next two states are scratch.

    Without ticks, they are numbered from `first`, among `total` rows in all. Summing them a stretch at a
    time then costs nothing a row.
    """
    level, start = level_for(0, total - 1), 0
    while start < count:
        stop = count if len(values.t) else min(((first + start >> level) + 1 << level) - first, count)
        set_rows(states[1], states[2], values, start, stop)
        if not len(values.t):
            place(states[1], first + start, first + stop)
        merge(states[0], states[1])
        start = stop


@kernel
def add_rows(states: NarrowStates, y: Floats, p: Floats, w: Floats, t: Ints, before: int, after: int) -> None:
    """These rows follow those of `states[0]` and `before` others, and `after` more will follow them."""
    first = int(states[0].stop_tick) + before
    add_in_order(states, uncompared(y, p, w, t), len(y), first, first + len(y) + after)


@kernel
def summarize_groups(edges: Ints, values: Values, out: NarrowStates) -> None:
    """`out` has one state more than there are groups, as a spare."""
    for group in range(len(edges) - 1):
        set_rows(out[group], out[group + 1], values, edges[group], edges[group + 1])


@kernel
def _find_causes(values: Values, rows: IntsOut, causes: IntsOut) -> int:
    found = 0
    for row in range(len(values.y)):
        if not is_usable(*row_at(values, row)):
            rows[found], causes[found] = row, skip_cause(*row_at(values, row))
            found += 1
    return found


def skipped_rows(values: Values) -> tuple[Ints, Ints]:
    """The rows that add nothing, and the index in `CAUSES` of each one's cause."""
    rows, causes = np.empty((2, values.size), np.int64)
    found = _find_causes(values, rows, causes)
    return rows[:found], causes[:found]
