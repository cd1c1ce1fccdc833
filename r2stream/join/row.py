"""A kept prediction or label."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from r2stream.jit import Ints, array_type, inline
from r2stream.text.buffers import Mask
from r2stream.text.fingerprints import Prints

# The order is part of the state file's format. A new field goes last: older rows give it zero, and it
# takes no space on disk while it does not vary.
ROW = np.dtype(
    [
        ("id0", "<u8"),
        ("id1", "<u8"),
        ("time", "<i8"),
        ("value", "<f8"),
        ("weight", "<f8"),
        # The segment, plus the flags below.
        ("tag", "<i4"),
        # The next row of its chain in the table. It is not stored.
        ("next", "<i4"),
        # The file that it came from, or 0.
        ("source", "<i8"),
        # Of a guest in the table: its run and its slot there.
        ("home", "<i8"),
        # Of a prediction: its value in the column of --baseline, or 0.
        ("baseline", "<f8"),
        # Of a prediction: the number under which its features wait, or 0.
        ("features", "<i8"),
    ],
    align=True,
)
KeptRows = Annotated[NDArray[np.void], array_type(ROW, writable=True)]

LABEL, UNTIMED = 1 << 22, 1 << 23
# A first label that has met no prediction yet. Repeats and corrections are counted on arrival.
UNMATCHED = 1 << 24
# The last row that its id has room for, on its side.
FULL = 1 << 25
# From a file of format 1: the fingerprint is of its id's spelling, not of its value.
AS_WRITTEN = 1 << 26
# Its run does not know yet that it has been matched, or labelled anew.
CHANGED = 1 << 27
# Counted as a duplicate. A prediction that has it is kept only in case the file of its twin is forgotten.
REPEATED = 1 << 28
# Counted as a correction.
CORRECTS = 1 << 29
# A label with no value is a withdrawal. With this, it undoes all that arrived before it, whatever their times.
ERASES = 1 << 30
# Its record's key is not its id, so no tombstone is meant for it.
OTHER_KEY = 1 << 21
# Of a label: the earlier version of its file had it too, and has it again if this one is forgotten.
INHERITED = 1 << 20
# Only on an arriving row: it comes from a tombstone, or is a table's latest word on its id, whatever its time.
TOMBSTONE, SUPERSEDES = 1, 2
# Of a label from a prediction's own record: it reaches no other time.
SAME_TIME = 4

# The home of a row that is in no run.
OWN = 0
SLOT_BITS = 32
_CACHE_LINE = 64


@inline
def is_prediction(row: Any) -> bool:
    return bool(row.tag & (LABEL | REPEATED) == 0)


def are_predictions(rows: KeptRows) -> Mask:
    found: Mask = rows["tag"] & (LABEL | REPEATED) == 0
    return found


def split_home(homes: Ints) -> tuple[Ints, Ints]:
    """The runs and the slots."""
    return homes >> SLOT_BITS, homes & (1 << SLOT_BITS) - 1


def ids_of(rows: KeptRows) -> Prints:
    return np.column_stack((rows["id0"], rows["id1"]))


def aligned(count: int, kind: np.dtype[Any]) -> NDArray[Any]:
    """Empty, and starting at a cache line."""
    raw = np.empty(count * kind.itemsize + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + count * kind.itemsize].view(kind)


def empty_rows(count: int) -> KeptRows:
    return aligned(count, ROW)
