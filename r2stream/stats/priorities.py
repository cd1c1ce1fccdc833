"""The rows of highest priority in each cell. Such a choice merges, and does not depend on the rows' order."""

from typing import NamedTuple

import numpy as np

from r2stream.jit import Codes, Floats, FloatsOut, Ints, IntsOut, at, kernel
from r2stream.stats.grouping import slots_of
from r2stream.stats.keys import pane_keys
from r2stream.stats.values import Values, is_usable, row_at


class Top(NamedTuple):
    rows: Ints
    # Each row's cell, and by cell the least priority that was kept; 0 where it has room for more.
    cells: Codes
    floors: Floats


@kernel
def _keep_top(
    cells: Codes, priorities: Floats, edges: Ints, floors: FloatsOut, kept: FloatsOut, rows: IntsOut
) -> None:
    """A cell's places run from its edge to the next, lowest priority first."""
    for row in range(len(cells)):
        cell, priority = np.uint32(cells[row]), priorities[row]
        if priority > floors[cell]:
            place, last = edges[cell], edges[cell + 1] - 1
            while place < last and at(kept, place + 1) < priority:
                kept[place], rows[place] = kept[place + 1], rows[place + 1]
                place += 1
            kept[place], rows[place] = priority, row
            floors[cell] = kept[edges[cell]]


def top_rows(panes: Ints, within: Codes, priorities: Floats, most: int) -> Top:
    """A cell is a pane and a number `within` it. Only a priority above zero counts."""
    if dense := slots_of(panes, within):
        cells, counts = dense.slots, dense.counts
    else:
        _, inverse, sizes = np.unique(pane_keys(panes, within), return_inverse=True, return_counts=True)
        cells, counts = inverse.astype(np.int32), sizes.astype(np.int32)
    edges = np.concatenate(([0], np.minimum(counts, most).cumsum()), dtype=np.int64)
    floors, kept, rows = np.zeros(len(counts)), np.zeros(edges[-1]), np.empty(edges[-1], np.int64)
    _keep_top(cells, priorities, edges, floors, kept, rows)
    return Top(rows[kept > 0], cells, np.where(counts >= most, floors, 0.0))


@kernel
def _errors(values: Values, errors: FloatsOut) -> None:
    for row in range(len(errors)):
        y, p, w = row_at(values, row)
        errors[row] = abs(y - p) if is_usable(y, p, w) else 0.0


def errors_of(values: Values) -> Floats:
    """Absolute, and zero for a row that does not count."""
    errors = np.empty(values.size)
    _errors(values, errors)
    return errors
