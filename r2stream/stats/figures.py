"""The table of figures, as the parts declare them, and reading them from states."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from r2stream.jit import FloatGrid, Floats, IntGrid, Ints, array_type, floats_in, floats_of, kernel, prefetch
from r2stream.jit.threads import map_ranges
from r2stream.stats.state import PARTS, States, in_turn

STATUSES = ("ok", "too_few_rows", "constant_target")
COUNTS = tuple(name for part in PARTS if part.needs != "join" for name in part.counts)
FIGURES = tuple(name for part in PARTS if part.needs != "join" for name in part.figures)
# What a run must have, for its results to hold each count or figure.
NEEDS = {name: part.needs for part in PARTS for name in (*part.counts, *part.figures)}
RESULT_NEEDS = NEEDS | {"r2_within": "", "provisional": "join"}
# Those that a chart can show, with their titles.
CHARTED = {
    "r2": "R²",
    "skill": "Skill",
    "rmse": "RMSE",
    "mae": "MAE",
    "wape": "WAPE",
    "bias": "Bias",
    "pred_mean": "Prediction mean",
    "n": "Rows",
}

_ALL_COUNTS = [name for part in PARTS for name in part.counts]
_NAMES = (*NEEDS, *(name for part in PARTS for name in part.unlisted))
_RECORD = np.dtype([(name, "f8") for name in _NAMES], align=True)
_Records = Annotated[NDArray[np.void], array_type(_RECORD, writable=True)]
_read_parts = in_turn(part.read for part in PARTS)


@dataclass(frozen=True, slots=True)
class Report:
    """All figures for one set of rows. An undefined figure is NaN. docs/figures.md defines each."""

    __annotations__ = dict.fromkeys(COUNTS, int) | {"status": str} | dict.fromkeys(FIGURES, float)

    if TYPE_CHECKING:

        def __getattr__(self, figure: str) -> Any: ...


class Wanted(NamedTuple):
    counts: tuple[str, ...]
    figures: tuple[str, ...]
    # Their places in a record, counts first; and a record as it starts.
    slots: Ints
    blank: Floats


@lru_cache(64)
def wanted(names: Collection[str]) -> Wanted:
    counts = tuple(name for name in names if name in _ALL_COUNTS)
    figures = tuple(name for name in names if name not in _ALL_COUNTS)
    slots, blank = np.array([_NAMES.index(name) for name in counts + figures]), np.zeros(len(_NAMES))
    blank[slots[len(counts) :]] = np.nan
    return Wanted(counts, figures, slots, blank)


@kernel
def _read(
    states: States,
    order: Ints,
    start: int,
    features: int,
    slots: Ints,
    blank: Floats,
    out: _Records,
    counts: IntGrid,
    figures: FloatGrid,
) -> None:
    own, floats = floats_of(out[0]), states.view(np.float64)
    for index in range(len(order)):
        width = floats_in(states[order[index]])
        for line in range(0, width, 8):  # Too far apart for the processor to see them coming.
            prefetch(floats, width * order[min(index + 2, len(order) - 1)] + line)
        for slot in range(floats_in(out[0])):
            own[slot] = blank[slot]
        _read_parts(states[order[index]], out[0], features)
        for row in range(len(counts)):
            if own[slots[row]]:  # Untouched zeros cost no memory.
                counts[row, start + index] = own[slots[row]]
        for row in range(len(figures)):
            figures[row, start + index] = own[slots[len(counts) + row]]


def figure_grids(
    states: States, names: Wanted, order: Ints | None = None, n_features: int | None = None
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """A row for each of the counts and of the figures, and a column for each of `order`."""
    picked = np.arange(len(states)) if order is None else order
    counts, figures = (
        np.zeros((len(names.counts), len(picked)), np.int64),
        np.empty((len(names.figures), len(picked))),
    )
    features = -1 if n_features is None else n_features

    def read(start: int, stop: int) -> None:
        out = np.empty(1, _RECORD)
        _read(states, picked[start:stop], start, features, names.slots, names.blank, out, counts, figures)

    map_ranges(read, len(picked), 20)
    return counts, figures


def figures_of(states: States) -> dict[str, NDArray[Any]]:
    """Each figure as an array, with those of a join. `status` is an index into `STATUSES`."""
    counts, figures = figure_grids(states, names := wanted(_NAMES))
    return dict(zip(names.counts + names.figures, [*counts, *figures], strict=True))


def report_of(state: States, n_features: int | None = None) -> Report:
    counts, figures = figure_grids(state, wanted(COUNTS + FIGURES), n_features=n_features)
    values = counts[:, 0].tolist() + figures[:, 0].tolist()
    status = COUNTS.index("status")
    values[status] = STATUSES[values[status]]
    return Report(*values)
