"""Picking the rows with the largest errors, since one wild prediction is a common cause of a fall."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from r2stream.jit import Codes, FloatsOut, Ints, IntsOut, kernel
from r2stream.stats.values import Values, is_usable, row_at

# A batch that spans more panes than this keeps its worst rows for stretches of several panes.
_STRETCHES = 64
ROWS_PER_PANE = 3


class WorstRow(NamedTuple):
    pane: int
    error: float
    segment: int
    y_true: float
    y_pred: float
    place: str


@kernel
def _pick(panes: Ints, values: Values, low: int, shift: int, errors: FloatsOut, rows: IntsOut) -> None:
    for row in range(len(panes)):
        error = abs(values.y[row] - values.p[row])
        slot = ((panes[row] - low) >> shift) * ROWS_PER_PANE  # The smallest of a stretch comes first.
        if error > errors[np.uintp(slot)] and is_usable(*row_at(values, row)):
            last = slot + ROWS_PER_PANE - 1
            while slot < last and errors[slot + 1] < error:
                errors[slot], rows[slot] = errors[slot + 1], rows[slot + 1]
                slot += 1
            errors[slot], rows[slot] = error, row


def pick_worst(panes: Ints, segments: Codes, values: Values, place: Callable[[int], str]) -> list[WorstRow]:
    if not len(panes):
        return []
    low = int(panes.min())
    shift = ((int(panes.max()) - low) // _STRETCHES).bit_length()
    errors, rows = np.zeros(_STRETCHES * ROWS_PER_PANE), np.empty(_STRETCHES * ROWS_PER_PANE, np.int64)
    _pick(panes, values, low, shift, errors, rows)
    rows = rows[errors > 0]
    y, p = values.y[rows], values.p[rows]
    columns = (column.tolist() for column in (panes[rows], np.abs(y - p), segments[rows], y, p))
    return list(map(WorstRow._make, zip(*columns, map(place, rows.tolist()), strict=True)))
