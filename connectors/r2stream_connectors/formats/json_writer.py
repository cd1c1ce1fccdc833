"""Kernels that write trees of cells as JSON."""

import json
from typing import Any

import numpy as np

from r2stream.io import Bytes, BytesOut, Ints, IntsOut, at, helper, inline, kernel
from r2stream.text.scanning import COPY_SLACK, copy_bytes, find_byte
from r2stream_connectors.formats.binary import skip_utf8
from r2stream_connectors.formats.cells import NO_CELL, Cells
from r2stream_connectors.formats.nodes import (
    INTEGER,
    LITERAL,
    LOCAL_TIME,
    NOTHING,
    PARENT,
    SPELT,
    STRING,
    SYMBOL,
    TIMESTAMP,
    UNSIGNED,
    Nodes,
    child_numbered,
)

_QUOTE, _BACKSLASH, _COMMA, _MINUS, _POINT, _COLON, _ZERO, _NEWLINE, _LOWER_N, _UPPER_T, _UPPER_Z = (
    b'"\\,-.:0\nnTZ'
)
_NULL = np.frombuffer(b"null" + bytes(COPY_SLACK), np.uint8)
# What stands for each byte that cannot be copied. One that is not UTF-8 becomes the replacement character.
_ESCAPED = [json.dumps(chr(byte) if byte < 128 else "\ufffd")[1:-1].encode() for byte in range(256)]
_ESCAPES = np.frombuffer(b"".join(_ESCAPED) + bytes(COPY_SLACK), np.uint8)
_ESCAPE_EDGES = np.cumsum([0, *map(len, _ESCAPED)])
_LONGEST_ESCAPE = max(map(len, _ESCAPED))
_POWERS_OF_TEN = np.array([10**power for power in range(20)], np.uint64)
_DIGIT_PAIRS = np.frombuffer(b"".join(b"%02d" % pair for pair in range(100)), np.uint8)
# The years 1 to 9999.
_FIRST_SECOND, _LAST_SECOND = -62_135_596_800, 253_402_300_799
_SECOND_NS = 10**9


@inline
def _put(out: BytesOut, filled: int, byte: int) -> int:
    out[np.uintp(filled)] = byte
    return filled + 1


@helper
def _write_digits(out: BytesOut, filled: int, value: int, width: int) -> int:
    """`value` is taken as unsigned, and zeros pad it to `width`."""
    rest = np.uint64(value)
    while width < len(_POWERS_OF_TEN) and rest >= at(_POWERS_OF_TEN, width):
        width += 1
    for position in range(filled + width - 2, filled - 1, -2):
        pair = 2 * np.int64(rest % np.uint64(100))
        _put(out, position, at(_DIGIT_PAIRS, pair))
        _put(out, position + 1, at(_DIGIT_PAIRS, pair + 1))
        rest //= np.uint64(100)
    if width & 1:
        _put(out, filled, _ZERO + int(np.int64(rest)))
    return filled + width


@inline
def _write_string(data: Bytes, position: int, stop: int, out: BytesOut, filled: int) -> int:
    filled = _put(out, filled, _QUOTE)
    valid_until = -1
    while position < stop:
        if valid_until < position:
            valid_until = skip_utf8(data, position, stop)
        odd = find_byte(data, position, valid_until, _QUOTE, _BACKSLASH, 32)
        filled = copy_bytes(data, position, odd, out, filled)
        if odd < stop:
            byte = at(data, odd)
            filled = copy_bytes(_ESCAPES, _ESCAPE_EDGES[byte], _ESCAPE_EDGES[byte + 1], out, filled)
        position = odd + 1
    return _put(out, filled, _QUOTE)


@inline
def _date_of(days: int) -> tuple[int, int, int]:
    """Years are counted from March, which puts the leap day last, and in quarters of a day."""
    quarters = 4 * (days + 719_468) + 3
    century = quarters // 146_097
    quarters = quarters % 146_097 | 3
    year, day = 100 * century + quarters // 1461, quarters % 1461 // 4
    month = (5 * day + 2) // 153
    return year + (month >= 10), (month + 2) % 12 + 1, day - (153 * month + 2) // 5 + 1


@helper
def _write_time(out: BytesOut, filled: int, seconds: int, nanos: int, form: int) -> int:
    if not (_FIRST_SECOND <= seconds <= _LAST_SECOND and 0 <= nanos < _SECOND_NS):
        return copy_bytes(_NULL, np.int64(0), np.int64(4), out, filled)  # type: ignore[arg-type]
    year, month, day = _date_of(seconds // 86_400)
    clock = seconds % 86_400
    for mark, value, width in (
        (_QUOTE, year, 4),
        (_MINUS, month, 2),
        (_MINUS, day, 2),
        (_UPPER_T, clock // 3600, 2),
        (_COLON, clock // 60 % 60, 2),
        (_COLON, clock % 60, 2),
    ):
        filled = _write_digits(out, _put(out, filled, mark), value, width)
    if nanos:
        # A time may name a segment, so each format keeps the digits that its library gives.
        width = 9 if nanos % 1000 else 3 if form == TIMESTAMP and nanos % 1_000_000 == 0 else 6
        fraction = nanos // int(np.int64(_POWERS_OF_TEN[9 - width]))
        filled = _write_digits(out, _put(out, filled, _POINT), fraction, width)
    if form != LOCAL_TIME:
        filled = _put(out, filled, _UPPER_Z)
    return _put(out, filled, _QUOTE)


@inline
def _write_value(
    nodes: Nodes, texts: Bytes, data: Bytes, spelt: Bytes, cells: Cells, cell: Any, out: BytesOut, filled: int
) -> int:
    node = at(nodes, cell.node)
    if node.form == LITERAL or node.form == PARENT:
        return filled
    if node.form == SPELT:
        return copy_bytes(spelt, cell.first, cell.last, out, filled)
    if node.form == STRING:
        return _write_string(data, cell.first, cell.last, out, filled)
    if node.form == SYMBOL:
        symbol = child_numbered(nodes, node, cell.first)
        if symbol != NOTHING:
            return copy_bytes(texts, at(nodes, symbol).before, at(nodes, symbol).end, out, filled)
    if node.form == INTEGER or node.form == UNSIGNED or node.form == SYMBOL:
        is_negative = cell.first < 0 and node.form != UNSIGNED
        if is_negative:
            filled = _put(out, filled, _MINUS)
        return _write_digits(out, filled, -cell.first if is_negative else cell.first, int(np.int64(1)))
    if node.form == TIMESTAMP:
        seconds, nanos = at(cells, cell.first).first, at(cells, cell.last).first
    else:
        seconds, nanos = cell.first // node.number, cell.first % node.number * (_SECOND_NS // node.number)
    return _write_time(out, filled, seconds, nanos, node.form)


@kernel
def point_at_lines(spelt: Bytes, chosen: Ints, cells: Cells) -> None:
    """Give each chosen cell in turn the span of a line."""
    position = 0
    for index in chosen:
        cells[index].first = position
        position = find_byte(spelt, position, len(spelt), _NEWLINE, _NEWLINE, 0)
        cells[index].last = position
        position += 1


@kernel
def most_bytes(nodes: Nodes, cells: Cells) -> int:
    """The room that `write_documents` needs, beside that for what was spelt."""
    total = COPY_SLACK
    for index in range(NO_CELL + 1, len(cells)):
        cell = cells[index]
        total += at(nodes, cell.node).most_bytes
        if at(nodes, cell.node).form == STRING:
            total += _LONGEST_ESCAPE * (cell.last - cell.first)
    return total


@kernel
def write_documents(
    nodes: Nodes,
    texts: Bytes,
    data: Bytes,
    spelt: Bytes,
    cells: Cells,
    roots: Ints,
    out: BytesOut,
    sizes: IntsOut,
) -> int:
    """One after another, with nothing for a fault. Returns their whole length."""
    filled = 0
    for message in range(len(roots)):
        index, document_start = roots[message], filled
        while index > NO_CELL:
            cell = at(cells, index)
            node, start = at(nodes, cell.node), filled
            value_start = filled = copy_bytes(texts, node.before, node.after, out, filled)
            if node.form == PARENT and cell.first != NO_CELL:
                index = cell.first
                continue
            filled = _write_value(nodes, texts, data, spelt, cells, cell, out, filled)
            if node.omits_null and at(out, value_start) == _LOWER_N:
                filled = start
            else:
                filled = copy_bytes(texts, node.after, node.end, out, filled)
            index = cell.next
            while index < NO_CELL:
                parent = at(cells, -index)
                filled -= at(out, filled - 1) == _COMMA
                node = at(nodes, parent.node)
                filled = copy_bytes(texts, node.after, node.end, out, filled)
                index = parent.next
        sizes[message] = filled - document_start
    return filled
