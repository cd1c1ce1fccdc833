"""R² in which old rows fade.

A row is weighed against a landmark, a whole number of half-lives at or past the newest row. Moving the
landmark scales the state by a power of two, which is exact, so no rounding builds up.
"""

import math
from typing import Self

import numpy as np

from r2stream.errors import InputError
from r2stream.jit import Floats, FloatsOut, IntsOut, helper, kernel
from r2stream.online.accumulator import STAGE_FLOATS, STAGE_ROWS, Accumulator, Multioutput
from r2stream.online.cumulative import fold_stage, load_state
from r2stream.online.inputs import add_columns, widen
from r2stream.stats.state import NarrowStates, States, as_floats, empty_states, merge_into, scale
from r2stream.stats.values import MAX_WEIGHT, Values
from r2stream.text.durations import Length, parse_span

_HALF_LIFE, _IN_ROWS, _NEWEST, _LANDMARK = range(STAGE_FLOATS, STAGE_FLOATS + 4)
# Past this many half-lives a weight stops shrinking, so that it never reads as a zero weight.
_MAX_AGE = 900.0
_BATCH_ROWS = 1 << 20
# Ticks go round like a clock's hand. If they ran on, one stretch would come to hold all the weight.
_TURN_HALF_LIVES = 4.0
_TURN_TICKS = 2.0**40


@helper
def _advance(memory: FloatsOut, states: NarrowStates, newest: float) -> None:
    if newest > memory[_NEWEST]:
        landmark = np.ceil(newest / memory[_HALF_LIFE])
        if landmark > memory[_LANDMARK]:
            scale(states, math.exp2(memory[_LANDMARK] - landmark))
        memory[_NEWEST], memory[_LANDMARK] = newest, landmark


@helper
def _fade(memory: FloatsOut, states: NarrowStates, w: FloatsOut, t: Floats, ticks: IntsOut) -> None:
    """Move on to the newest of these rows, and turn their weights into faded ones. `ticks` may be `t`."""
    in_rows, newest = memory[_IN_ROWS] > 0, memory[_NEWEST]
    first = max(newest, 0.0) + 1.0
    for row in range(len(w)):
        newest = max(newest, first + row if in_rows else t[row])
    _advance(memory, states, newest)
    half_life = memory[_HALF_LIFE]
    landmark = memory[_LANDMARK] * half_life
    per_turn = 1.0 / (_TURN_HALF_LIVES * half_life)
    for row in range(len(w)):
        moment = first + row if in_rows else t[row]
        if w[row] <= MAX_WEIGHT:
            w[row] *= math.exp2(-min((landmark - moment) / half_life, _MAX_AGE))
        turns = moment * per_turn
        ticks[row] = (turns - np.floor(turns)) * _TURN_TICKS


@kernel
def _fold(memory: FloatsOut, states: NarrowStates, staged: int) -> float:
    t = memory[3 * STAGE_ROWS : STAGE_FLOATS]
    ticks = t.view(np.int64)
    _fade(memory, states, memory[2 * STAGE_ROWS : 2 * STAGE_ROWS + staged], t, ticks)
    return fold_stage(memory, states, staged, ticks)


_fade_batch = kernel(_fade)
_scale = kernel(scale)
_advance_to = kernel(_advance)


class DecayedR2(Accumulator):
    """R² in which a row's weight halves every `half_life`: a number of rows, or a time such as "10m".

    >>> m = DecayedR2(half_life=2)
    >>> m.update_many([0, 9] + [1, 2, 4, 7] * 20, [9, 0] + [1, 2, 4, 7] * 20)
    >>> round(m.get(), 6)
    1.0
    """

    __slots__ = ()
    _KIND = "DecayedR2"

    def __init__(
        self,
        half_life: Length | float,
        n_features: int | None = None,
        multioutput: Multioutput = "uniform_average",
    ) -> None:
        if isinstance(half_life, float):
            if not 0.01 <= half_life <= 1e15:
                raise InputError(f"half_life must be from 0.01 to 1e15 rows, not {half_life}")
            amount, in_rows = float(half_life), True
            setting: float | str = amount
        else:
            span = parse_span(half_life, "half_life")
            amount, in_rows = span.amount, span.in_rows
            setting = amount if in_rows else str(span)
        settings = {"half_life": setting}
        super().__init__(
            settings, n_features, multioutput, _fold.unchecked, empty_states(3), 4, timed=not in_rows
        )
        self._memory[_HALF_LIFE:] = amount, in_rows, -np.inf, -np.inf

    def _add(self, columns: Values, t_us: Floats) -> None:
        for start in range(0, columns.size, _BATCH_ROWS):
            part = columns.take(slice(start, start + _BATCH_ROWS))
            faded = widen(part.w).copy() if len(part.w) else np.ones(part.size)
            ticks = np.empty(part.size, np.int64)
            _fade_batch(self._memory, self._window, faded, t_us[start:], ticks)
            add_columns(self._window, part._replace(w=faded, t=ticks))

    def _state(self) -> States:
        """With weights as of the newest row."""
        state, (half_life, _, newest, landmark) = self._window[:1].copy(), self._memory[_HALF_LIFE:]
        if math.isfinite(newest):
            _scale(state, math.exp2((landmark * half_life - newest) / half_life))
        return state

    def _absorb(self, other: Self) -> None:
        theirs = other._memory[_NEWEST] + (0.0 if self._timed else max(self._memory[_NEWEST], 0.0))
        _advance_to(self._memory, self._window, theirs)
        state, (half_life, _, _, landmark) = other._state(), self._memory[_HALF_LIFE:]
        _scale(state, math.exp2((theirs - landmark * half_life) / half_life))
        merge_into(self._window, state)

    def _dump(self) -> Floats:
        return np.concatenate([as_floats(self._window)[0], self._memory[_NEWEST:]])

    def _blank(self, dumped: Floats) -> None:
        dumped[:-2] = 0.0

    def _load(self, dumped: Floats) -> None:
        load_state(self._window, dumped[:-2])
        newest, landmark = self._memory[_NEWEST:] = dumped[-2:]
        is_in_range = abs(newest) < 2**63 or newest == -np.inf
        if not is_in_range or landmark != np.ceil(newest / self._memory[_HALF_LIFE]):
            raise ValueError("their clock is impossible")
