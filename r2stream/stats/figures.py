"""The table of figures, as the parts declare them, and reading them from states."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray

from r2stream.jit import FloatGrid, IntGrid, Ints, array_type, floats_of, kernel, prefetch
from r2stream.jit.threads import map_ranges
from r2stream.stats.state import PARTS, STATE_FLOATS, States, in_turn

STATUSES = ("ok", "too_few_rows", "constant_target")
COUNTS = tuple(name for part in PARTS if not part.needs_join for name in part.counts)
FIGURES = tuple(name for part in PARTS if not part.needs_join for name in part.figures)
JOIN_COUNTS = tuple(name for part in PARTS if part.needs_join for name in part.counts)
JOIN_FIGURES = tuple(name for part in PARTS if part.needs_join for name in part.figures)
_UNLISTED = tuple(name for part in PARTS for name in part.unlisted)

_NAMES = COUNTS + JOIN_COUNTS + FIGURES + JOIN_FIGURES + _UNLISTED
_RECORD = np.dtype([(name, "f8") for name in _NAMES], align=True)
_RECORD_FLOATS = len(_NAMES)
_FIRST_FIGURE = len(COUNTS + JOIN_COUNTS)
_Records = Annotated[NDArray[np.void], array_type(_RECORD, writable=True)]
_read_parts = in_turn(part.read for part in PARTS)


@dataclass(frozen=True, slots=True)
class Report:
    """All figures for one set of rows. An undefined figure is NaN. docs/figures.md defines each."""

    __annotations__ = dict.fromkeys(COUNTS, int) | {"status": str} | dict.fromkeys(FIGURES, float)

    if TYPE_CHECKING:

        def __getattr__(self, figure: str) -> Any: ...


@kernel
def _read(
    states: States, order: Ints, start: int, features: int, out: _Records, counts: IntGrid, figures: FloatGrid
) -> None:
    own, floats = floats_of(out[0]), states.view(np.float64)
    for index in range(len(order)):
        for line in range(0, STATE_FLOATS, 8):  # Too far apart for the processor to see them coming.
            prefetch(floats, STATE_FLOATS * order[min(index + 2, len(order) - 1)] + line)
        for slot in range(_RECORD_FLOATS):
            own[slot] = 0.0 if slot < _FIRST_FIGURE else np.nan
        _read_parts(states[order[index]], out[0], features)
        for row in range(len(counts)):
            if own[row]:  # Untouched zeros cost no memory.
                counts[row, start + index] = own[row]
        for row in range(len(figures)):
            figures[row, start + index] = own[_FIRST_FIGURE + row]


def figure_grids(
    states: States, order: Ints | None = None, n_features: int | None = None, *, joined: bool = False
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """A row for each of `COUNTS` and of `FIGURES`, with `joined` for all the rest, and a column for each of `order`."""
    picked = np.arange(len(states)) if order is None else order
    counts = np.zeros((_FIRST_FIGURE if joined else len(COUNTS), len(picked)), np.int64)
    figures = np.empty((_RECORD_FLOATS - _FIRST_FIGURE if joined else len(FIGURES), len(picked)))
    features = -1 if n_features is None else n_features

    def read(start: int, stop: int) -> None:
        _read(states, picked[start:stop], start, features, np.empty(1, _RECORD), counts, figures)

    map_ranges(read, len(picked), 20)
    return counts, figures


def figures_of(states: States) -> dict[str, NDArray[Any]]:
    """Each figure as an array, with those of a join. `status` is an index into `STATUSES`."""
    counts, figures = figure_grids(states, joined=True)
    return dict(zip(_NAMES, [*counts, *figures], strict=True))


def report_of(state: States, n_features: int | None = None) -> Report:
    counts, figures = figure_grids(state, n_features=n_features)
    values = counts[:, 0].tolist() + figures[:, 0].tolist()
    status = COUNTS.index("status")
    values[status] = STATUSES[values[status]]
    return Report(*values)
