"""A compiled walker for Protobuf's wire format. It accepts what Google's runtime does, and checks every length."""

from typing import Any

import numpy as np

from r2stream.io import Bytes, IntGrid, Ints, IntsOut, at, helper, inline, kernel
from r2stream_connectors.formats.binary import read_fixed, read_varint, skip_bytes, skip_utf8, unzigzag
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
from r2stream_connectors.formats.nodes import NO_SLOT, NOTHING, ROOT, SPELT, Nodes, child_numbered

_VARINT, _EIGHT_BYTES, _SIZED, _GROUP_START, _GROUP_END, _FOUR_BYTES = range(6)
# The low three bits of an encoding are its wire type, as in a tag.
_WIRE_BITS = 7
INT64, INT32, UINT32, SINT64, SINT32, BOOL, CLOSED_ENUM = range(_VARINT + 8, 64, 8)
FIXED64 = _EIGHT_BYTES
FIXED32, SFIXED32 = range(_FOUR_BYTES, 16, 8)
BYTES, UTF8, MESSAGE, MAP_ENTRY = range(_SIZED, 32, 8)
GROUP = _GROUP_START
_MAX_TAG = 2**32 - 1
_MAX_TAG_BYTES = 5
# A message that has a speller keeps its bytes, as children with this node, which no value has.
_SPAN = ROOT
# The columns of the stack.
_NODE, _CELL, _STOP, _GROUP = range(4)


@inline
def _message_type(nodes: Nodes, data: Bytes, position: int, stop: int) -> tuple[int, int]:
    """The node that Confluent's indexes lead to, or `NOTHING`; and where they end.

    The root is the file's scope. A scope's first child is its own message, and the rest are the scopes in it.
    """
    count, position = read_varint(data, position, stop)
    scope = ROOT
    for _ in range(max(count >> 1, 1)):
        index = 0
        if count:  # A lone zero stands for the first message.
            index, position = read_varint(data, position, stop)
        if position > stop or not 0 <= index >> 1 < at(nodes, scope).child_count - 1:
            return NOTHING, position
        scope = at(nodes, scope).children + 1 + (index >> 1)
    return at(nodes, scope).children, position


@inline
def _read_value(wire: int, data: Bytes, position: int, stop: int) -> tuple[int, int, int]:
    """Its bits or its span, and the position after it. The span of a group runs to `stop`, for all we know."""
    if wire == _EIGHT_BYTES or wire == _FOUR_BYTES:
        bits, position = read_fixed(data, position, stop, 8 if wire == _EIGHT_BYTES else 4)
        return bits, 0, position
    if wire == _GROUP_START or wire == _GROUP_END:
        return position, stop, position
    if wire > _FOUR_BYTES:
        return 0, 0, stop + 1
    number, position = read_varint(data, position, stop)
    if wire == _VARINT:
        return number, 0, position
    end = skip_bytes(position, stop, number)
    return position, end, end


@inline
def _number(encoding: int, bits: int) -> int:
    if encoding == INT32 or encoding == CLOSED_ENUM or encoding == SFIXED32:
        return int(np.int64(np.int32(bits)))
    if encoding == UINT32 or encoding == SINT32:
        bits &= 0xFFFF_FFFF
    if encoding == SINT32 or encoding == SINT64:
        return unzigzag(bits)
    return int(bits != 0) if encoding == BOOL else bits


@inline
def _lay_slots(nodes: Nodes, index: int, cells: Cells, cell: int, used: int) -> int:
    """Make `cell` a message in which no field is set."""
    node = at(nodes, index)
    if used + node.slot_count > len(cells):
        return FULL
    fill(at(cells, cell), index, 0, 0)
    for slot in range(node.slot_count):
        fill(at(cells, used + slot), node.slots + slot, 0, 0)
        adopt(cells, cell, used + slot)
    return int(used + node.slot_count)


@helper
def _open_message(nodes: Nodes, index: int, cells: Cells, cell: int, used: int) -> int:
    """As `_lay_slots`. An entry of a map has a value even if none is written."""
    used = _lay_slots(nodes, index, cells, cell, used)
    node = at(nodes, index)
    if used != FULL and node.encoding == MAP_ENTRY and at(nodes, node.children + 1).encoding == MESSAGE:
        return _lay_slots(nodes, node.children + 1, cells, at(cells, cell).last, used)
    return used


@inline
def _may_be_packed(field: Any) -> bool:
    wire = field.encoding & _WIRE_BITS
    return bool(field.is_repeated and wire != _SIZED and wire != _GROUP_START)


@inline
def _is_message(field: Any) -> bool:
    return bool(field.encoding == MESSAGE or field.encoding == MAP_ENTRY or field.encoding == GROUP)


@inline
def _keep(
    nodes: Nodes, index: int, first: int, last: int, cells: Cells, parent: int, used: int
) -> tuple[int, int]:
    """Put a field's value in its slot. Returns the cell for what the value holds, and the count in use or `FULL`."""
    if used + 2 > len(cells):
        return NO_CELL, FULL
    field = at(nodes, index)
    cell = at(cells, parent).first + field.slot
    if field.is_repeated:
        adopt(cells, cell, used)
        cell = used
        used += 1
    if not _is_message(field):
        fill(at(cells, cell), index, first, last)
        return cell, used
    if field.is_repeated or at(cells, cell).node != index:  # Or else the two are merged.
        used = _open_message(nodes, index, cells, cell, used)
    if field.form != SPELT:
        return cell, used
    fill(at(cells, used), _SPAN, first, last)
    adopt(cells, cell, used)
    return used, used + 1


@inline
def _walk_message(
    nodes: Nodes, data: Bytes, position: int, stop: int, cells: Cells, used: int, stack: IntGrid
) -> int:
    # The message that is open: its node; its cell, if it is kept; and its field's number, if it is a group.
    outer, position = _message_type(nodes, data, position, stop)
    parent, group = used, 0
    if at(nodes, outer).encoding != MESSAGE:
        return MALFORMED
    if used == len(cells):
        return FULL
    adopt(cells, NO_CELL, parent)
    used = _open_message(nodes, outer, cells, parent, used + 1)
    # Packed values have no tags: up to `packed_until`, each is of the same field as the last.
    depth = packed_until = index = wire = number = 0
    while used != FULL:
        end = position
        is_packed = position < packed_until
        if not is_packed and position < stop:
            tag, position = read_varint(data, position, stop)
            wire, number = tag & _WIRE_BITS, tag >> 3
            if not 8 <= tag <= _MAX_TAG or position - end > _MAX_TAG_BYTES:
                return MALFORMED
            index = child_numbered(nodes, at(nodes, outer), number)
        elif not is_packed:
            wire, number = _GROUP_END, 0  # A message ends as a group of no number would.
        if wire == _GROUP_END:
            if number != group:
                return MALFORMED
            if depth == 0:
                return used
            if parent != NO_CELL and at(cells, parent).node == _SPAN:
                at(cells, parent).last = end
            depth -= 1
            outer, parent = stack[depth, _NODE], stack[depth, _CELL]
            stop, group = stack[depth, _STOP], stack[depth, _GROUP]
            continue

        limit = packed_until if is_packed else stop
        first, last, position = _read_value(wire, data, position, limit)
        if position > limit:
            return MALFORMED
        field = at(nodes, index)
        has_slots = parent != NO_CELL and at(cells, parent).node != _SPAN
        is_kept = has_slots and field.is_kept
        if wire == _SIZED and _may_be_packed(field):
            wire = field.encoding & _WIRE_BITS
            if is_kept or wire == _VARINT:
                position, packed_until = first, last
            elif (last - first) % (8 if wire == _EIGHT_BYTES else 4):
                return MALFORMED
            continue
        is_known = index != NOTHING and wire == field.encoding & _WIRE_BITS
        if is_known:
            first = _number(field.encoding, first)
            is_known = field.encoding != CLOSED_ENUM or child_numbered(nodes, field, first) != NOTHING
        if not is_known:
            if has_slots and at(nodes, outer).encoding == MAP_ENTRY:
                at(cells, parent).node = NOTHING  # The runtime sets the whole entry aside.
            if wire != _GROUP_START:
                continue
            index, field, is_kept = NOTHING, at(nodes, NOTHING), False
        if field.encoding == UTF8 and skip_utf8(data, first, last) < last:
            return MALFORMED

        cell = NO_CELL
        if is_kept:
            cell, used = _keep(nodes, index, first, last, cells, parent, used)
        elif has_slots and field.slot != NO_SLOT:  # It displaces a wanted field of its oneof.
            at(cells, at(cells, parent).first + field.slot).node = NOTHING
        if wire == _GROUP_START or _is_message(field):
            if depth == len(stack):
                return TOO_DEEP
            stack[depth, _NODE], stack[depth, _CELL] = outer, parent
            stack[depth, _STOP], stack[depth, _GROUP] = stop, group
            depth += 1
            outer, parent, group = index, cell, number if wire == _GROUP_START else 0
            position, stop = first, last
    return FULL


@kernel
def walk(
    nodes: Nodes, data: Bytes, starts: Ints, stops: Ints, cells: Cells, stack: IntGrid, roots: IntsOut
) -> tuple[int, int]:
    """A `Walker`. Each message begins with Confluent's indexes."""
    return walk_each(_walk_message, nodes, data, starts, stops, cells, stack, roots)
