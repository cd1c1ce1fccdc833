"""R² over every row so far."""

from typing import Self

import numpy as np

from r2stream.jit import Floats, FloatsOut, Ints, inline, kernel
from r2stream.online.accumulator import STAGE_ROWS, Accumulator, Multioutput
from r2stream.online.inputs import add_columns
from r2stream.stats.core import core_r2
from r2stream.stats.parts.stretches import place, postpone
from r2stream.stats.state import (
    PARTS,
    STATE_FLOATS,
    NarrowStates,
    States,
    as_floats,
    empty_states,
    merge,
)
from r2stream.stats.summarize import add_in_order, set_block
from r2stream.stats.values import NO_TICKS, Values, block_at, uncompared

_FIRST_FORMAT_FLOATS = 33
_DUMP_FLOATS = [*(part.offset for part in PARTS if part.offset >= _FIRST_FORMAT_FLOATS), STATE_FLOATS]
# Compiled in place, it drops the work on a single row's zeros.
_merge_row = inline(merge)


def load_state(states: NarrowStates, dumped: Floats) -> None:
    """A dump from before a part was added ends where that part starts."""
    if len(dumped) not in _DUMP_FLOATS:
        raise ValueError(f"a state does not have {len(dumped)} numbers")
    as_floats(states)[0, : len(dumped)] = dumped
    if not (np.isfinite(dumped).all() and 0 <= states["n"][0] < 2**63 and states["weight"][0] >= 0):
        raise ValueError("no rows have such sums")
    _place_older_rows(states)


@kernel
def _place_older_rows(states: NarrowStates) -> None:
    """As one stretch, or an accumulator of format 1 would never gain any."""
    if states[0].n and states[0].stop_tick == states[0].first_tick:
        place(states[0], 0, int(states[0].n))


@inline
def fold_stage(memory: FloatsOut, states: NarrowStates, staged: int, ticks: Ints) -> float:
    """Merge the staged pairs into `states[0]`. The next two states are scratch."""
    stage = uncompared(memory[:STAGE_ROWS], memory[STAGE_ROWS:], memory[2 * STAGE_ROWS :], ticks)
    first = int(states[0].stop_tick)
    if staged == 1:
        set_block(states[1], block_at(stage, 0, 1), False)
        if not len(ticks):
            place(states[1], first, first + 1)
        _merge_row(states[0], states[1])
    else:
        add_in_order(states, stage, staged, first, first + staged)
    for row in range(staged):
        stage.w[row] = 1.0
    return core_r2(states[0])


@kernel
def _fold(memory: FloatsOut, states: NarrowStates, staged: int) -> float:
    return fold_stage(memory, states, staged, NO_TICKS)


@kernel
def _append(states: NarrowStates, later: NarrowStates) -> None:
    postpone(later[0], int(states[0].stop_tick))
    merge(states[0], later[0])


class OnlineR2(Accumulator):
    """R² over every row so far, in constant memory. `n_features` gives adjusted R².

    >>> m = OnlineR2()
    >>> m.update(1.0, 1.5)
    >>> m.update_many([2, 4, 7], [2.5, 3, 7.5])
    >>> round(m.get(), 4), m.report().n
    (0.9167, 4)
    """

    __slots__ = ()
    _KIND = "OnlineR2"

    def __init__(self, n_features: int | None = None, multioutput: Multioutput = "uniform_average") -> None:
        super().__init__({}, n_features, multioutput, _fold.unchecked, empty_states(3))

    def _add(self, columns: Values, t_us: Floats) -> None:
        add_columns(self._window, columns)

    def _state(self) -> States:
        return self._window[:1]

    def _absorb(self, other: Self) -> None:
        _append(self._window, other._state().copy())

    def _dump(self) -> Floats:
        return as_floats(self._state()).ravel()

    def _blank(self, dumped: Floats) -> None:
        dumped[:] = 0.0

    def _load(self, dumped: Floats) -> None:
        load_state(self._window, dumped)
