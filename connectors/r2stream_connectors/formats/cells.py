"""The values that a walker keeps from its messages, as trees of cells."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from r2stream.io import Bytes, IntGrid, Ints, IntsOut, array_type, at, inline

# `first` is a number, or a float's bits. With `last`, it is a span of bytes, or a parent's first and last child.
# `next` is the cell's sibling, or for the last child, minus its parent.
CELL = np.dtype([("node", np.int32), ("next", np.int32), ("first", np.int64), ("last", np.int64)])
Cells = Annotated[NDArray[Any], array_type(CELL, writable=True)]
# No value has this cell, so zeros are an empty parent as well as an empty string and a zero.
NO_CELL = 0

# What the walk of a message gives if it fails, in place of the count of cells in use.
MALFORMED, TOO_DEEP, FULL = -1, -2, -3
# As in Google's runtime. A walker has a stack of this many rows, and `STACK_COLUMNS`.
MAX_DEPTH = 100
STACK_COLUMNS = 4

# Given nodes, data, the messages' starts and stops, cells and a stack, it fills in each one's root cell or fault.
# It stops when the cells run out, and returns the counts of messages walked and of cells in use.
Walker = Callable[..., tuple[int, int]]


@inline
def fill(cell: Any, node: int, first: int, last: int) -> None:
    cell.node = node
    cell.first = first
    cell.last = last


@inline
def adopt(cells: Cells, parent: int, child: int) -> None:
    """As the last child. That of `NO_CELL` is a root."""
    at(cells, child).next = -parent
    if parent != NO_CELL:
        own = at(cells, parent)
        if own.first == NO_CELL:
            own.first = child
        else:
            at(cells, own.last).next = child
        own.last = child


@inline
def walk_each(
    walk_message: Callable[..., int],
    nodes: Any,
    data: Bytes,
    starts: Ints,
    stops: Ints,
    cells: Cells,
    stack: IntGrid,
    roots: IntsOut,
) -> tuple[int, int]:
    """The loop of a `Walker`."""
    used = NO_CELL + 1
    for message in range(len(starts)):
        outcome = walk_message(nodes, data, starts[message], stops[message], cells, used, stack)
        if outcome == FULL:
            return message, used
        roots[message] = min(used, outcome)
        used = max(used, outcome)
    return len(starts), used
