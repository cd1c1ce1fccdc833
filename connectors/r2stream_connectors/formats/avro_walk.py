"""A compiled walker for Avro's binary encoding. Every length is checked before it is used."""

from typing import Any

from r2stream.io import Bytes, IntGrid, Ints, IntsOut, at, inline, kernel
from r2stream_connectors.formats.binary import read_fixed, read_zigzag, skip_bytes
from r2stream_connectors.formats.cells import (
    FULL,
    MALFORMED,
    NO_CELL,
    TOO_DEEP,
    Cells,
    adopt,
    fill,
    walk_each,
)
from r2stream_connectors.formats.nodes import ROOT, Nodes

# A node's `number` is the width of BITS and FIXED. BLOCKS is an array, or a map as an array of entries.
NULL, BOOLEAN, LONG, ENUM, BITS, SIZED, FIXED, UNION, RECORD, BLOCKS = range(10)
# A null or a record takes no bytes, so a few bytes can claim any number of them.
_FREE_VALUES = 256
_VALUES_PER_BYTE = 16
# The columns of the stack.
_NODE, _CELL, _LEFT = range(3)


@inline
def _read_scalar(node: Any, data: Bytes, position: int, stop: int) -> tuple[int, int, int]:
    """Its cell's `first` and `last`, and the position after it."""
    if node.encoding == BITS:
        bits, position = read_fixed(data, position, stop, node.number)
        return bits, 0, position
    if node.encoding == BOOLEAN:
        return int(position < stop and at(data, position) != 0), 0, position + 1
    number = node.number
    if node.encoding != FIXED:
        number, position = read_zigzag(data, position, stop)
    if node.encoding == LONG:
        return number, 0, position
    if node.encoding == ENUM or node.encoding == UNION:
        return number, 0, position if 0 <= number < node.child_count else stop + 1
    end = skip_bytes(position, stop, number)
    return position, end, end


@inline
def _next_block(item: Any, is_kept: bool, data: Bytes, position: int, stop: int) -> tuple[int, int]:
    """How many items are to be walked, which is none at the end, and where they start."""
    while True:
        count, position = read_zigzag(data, position, stop)
        if count < 0:  # Its size in bytes follows, which nothing vouches for.
            count, position = -count, read_zigzag(data, position, stop)[1]
        if count < 0:
            return 0, stop + 1
        if count == 0 or is_kept or item.encoding != BITS:
            return count, position
        position = skip_bytes(position, stop, min(count, stop) * item.number)


@inline
def _walk_message(
    nodes: Nodes, data: Bytes, position: int, stop: int, cells: Cells, used: int, stack: IntGrid
) -> int:
    allowance = len(nodes) + _FREE_VALUES + _VALUES_PER_BYTE * (stop - position)
    # The record or array that is open: its node, its cell, and how many of its values are left.
    outer, parent, left = ROOT, used, nodes[ROOT].child_count
    if used == len(cells):
        return FULL
    fill(at(cells, used), ROOT, 0, 0)
    adopt(cells, NO_CELL, used)
    used += 1
    depth = 0
    while position <= stop and allowance:
        holder = at(nodes, outer)
        if left == 0 and holder.encoding == BLOCKS:
            left, position = _next_block(at(nodes, holder.children), parent != NO_CELL, data, position, stop)
        if left == 0:
            if depth == 0:
                return used if position == stop else MALFORMED
            depth -= 1
            outer, parent, left = stack[depth, _NODE], stack[depth, _CELL], stack[depth, _LEFT]
            continue
        index = holder.children + (holder.child_count - left if holder.encoding == RECORD else 0)
        left -= 1
        allowance -= 1
        is_kept = parent != NO_CELL and at(nodes, index).is_kept
        while True:
            node = at(nodes, index)
            first = last = 0
            if NULL < node.encoding < RECORD:
                first, last, position = _read_scalar(node, data, position, stop)
            if node.encoding != UNION or position > stop:
                break
            index = node.children + first
        cell = NO_CELL
        if is_kept:
            if used == len(cells):
                return FULL
            cell = used
            used += 1
            fill(at(cells, cell), index, first, last)
            adopt(cells, parent, cell)
        if node.encoding >= RECORD:
            if depth == len(stack):
                return TOO_DEEP
            stack[depth, _NODE], stack[depth, _CELL], stack[depth, _LEFT] = outer, parent, left
            depth += 1
            outer, parent, left = index, cell, node.child_count if node.encoding == RECORD else 0
    return MALFORMED


@kernel
def walk(
    nodes: Nodes, data: Bytes, starts: Ints, stops: Ints, cells: Cells, stack: IntGrid, roots: IntsOut
) -> tuple[int, int]:
    """A `Walker`. The root is a record whose one field is the message."""
    return walk_each(_walk_message, nodes, data, starts, stops, cells, stack, roots)
