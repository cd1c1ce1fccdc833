"""The fixed-size state that sums up any set of rows: its parts, put together. All zeros is the empty state."""

import pkgutil
from collections.abc import Callable, Iterable
from functools import reduce
from importlib import import_module
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from r2stream.jit import array_type, floats_in, floats_of, helper, inline, kernel
from r2stream.stats import parts
from r2stream.stats.comparison import COMPARISON, FIELD, SLOTS
from r2stream.stats.part import Part, State

FOUND_MODULES = [
    import_module(f"{parts.__name__}.{each.name}") for each in pkgutil.iter_modules(parts.__path__)
]
PARTS: list[Part] = sorted((module.PART for module in FOUND_MODULES), key=lambda part: part.offset)


def _record(comparisons: int) -> np.dtype[np.void]:
    """Even a narrow one has the last field, or numba would take a wide one for its subtype, and share their code."""
    fields = [(field.name, "f8", field.shape) for part in PARTS for field in part.fields]
    return np.dtype([*fields, (FIELD, "f8", (comparisons * COMPARISON.itemsize // 8,))], align=True)


# Runs with a baseline have wide states, so that the others carry nothing for it. Kernels have a form for each.
STATE, WIDE_STATE = _record(0), _record(SLOTS)
STATE_FLOATS = STATE.itemsize // 8
assert all(
    STATE.fields and STATE.fields[part.fields[0].name][1] == 8 * part.offset for part in PARTS if part.fields
)

# The part and the field of each float.
_FLOATS = [(part, field) for part in PARTS for field in part.fields for _ in np.ndindex(field.shape)]
_WEIGHTED = np.flatnonzero([field.is_weighted for _, field in _FLOATS])
_SUMMED = np.flatnonzero([part.merge is None for part, _ in _FLOATS])

States = Annotated[NDArray[np.void], array_type(STATE), array_type(WIDE_STATE)]
StatesOut = Annotated[
    NDArray[np.void], array_type(STATE, writable=True), array_type(WIDE_STATE, writable=True)
]
# For the kernels that never meet a wide one.
NarrowStates = Annotated[NDArray[np.void], array_type(STATE, writable=True)]
StateType = np.dtype[np.void]


def state_type(*, is_wide: bool) -> StateType:
    return WIDE_STATE if is_wide else STATE


def empty_states(count: int, kind: StateType = STATE) -> States:
    return np.zeros(count, kind)


def as_floats(states: States) -> NDArray[np.float64]:
    """A view with one row a state. numpy copies and gathers it far faster than records."""
    return states.view(np.float64).reshape(-1, states.itemsize // 8)


def as_states(floats: NDArray[np.float64]) -> States:
    return floats.reshape(-1).view(state_type(is_wide=floats.shape[1] > STATE_FLOATS))


def widest_of(parts: Iterable[States]) -> StateType:
    return state_type(is_wide=any(states.itemsize > STATE.itemsize for states in parts))


def widened_to(kind: StateType, states: States) -> States:
    if states.itemsize == kind.itemsize:
        return states
    wide = empty_states(len(states), kind)
    as_floats(wide)[:, :STATE_FLOATS] = as_floats(states)
    return wide


def comparisons_of(states: States) -> NDArray[np.void]:
    """Of wide states: a view with a column for each slot."""
    return states[FIELD].view(COMPARISON)


def in_turn(functions: Iterable[Callable[..., None] | None]) -> Callable[..., None]:
    """One `inline` function that calls each of these."""

    def both(first: Callable[..., None], second: Callable[..., None]) -> Callable[..., None]:
        @inline
        def call(*arguments: Any) -> None:
            first(*arguments)
            second(*arguments)

        return call

    return reduce(both, filter(None, functions))


_merge_parts = in_turn(part.merge for part in reversed(PARTS))


@helper
def merge(a: State, b: State) -> None:
    """Add the rows of `b` to `a`."""
    _merge_parts(a, b)
    for index in _SUMMED:
        floats_of(a)[index] += floats_of(b)[index]


@helper
def scale(states: NarrowStates, factor: float) -> None:
    """Multiply the weight of every row of `states[0]` by `factor`."""
    for index in _WEIGHTED:
        floats_of(states[0])[index] *= factor


@inline
def clear(s: State) -> None:
    for index in range(floats_in(s)):
        floats_of(s)[index] = 0.0


@kernel
def merge_into(total: NarrowStates, parts: NarrowStates) -> None:
    """Add every state of `parts` to `total[0]`."""
    for index in range(len(parts)):
        merge(total[0], parts[index])
