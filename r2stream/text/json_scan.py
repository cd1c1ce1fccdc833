"""A compiled scanner that checks each JSON document alone and picks out parts of it as text.

Arrow's reader fails a whole block on one bad document, on NaN, or on a number in quotes, and its rows
need not line up with the documents. Here row i is always document i. Strings come out unescaped, and
everything else as written, so JSON inside a string is just another column to scan.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.jit import Bytes, BytesOut, IntGrid, Ints, IntsOut, at, helper, inline, kernel
from r2stream.text.buffers import Mask, text_array, text_buffers, to_arrow, to_text
from r2stream.text.names import MAX_NESTING, fold
from r2stream.text.numbers import fix_points
from r2stream.text.scanning import COPY_SLACK, copy_bytes, find_byte, is_digit, skip_digits, skip_spaces

WHOLE, MALFORMED, TOO_DEEP, BLANK = range(4)
_NULL, _TEXT, _NUMBER = range(3)

_QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _PLUS, _POINT = b'"\\,:-+.'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY, _LOWER_N, _LOWER_U = b"{}[]nu"
# Python's json module writes the last two by default.
_WORDS = tuple(int.from_bytes(word) for word in (b"null", b"true", b"false", b"NaN", b"Infinity"))
_ESCAPES = np.zeros(256, np.uint8)
_ESCAPES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.full(256, -(1 << 20), np.int64)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_FOLDED = np.frombuffer(bytes(range(256)).lower().replace(b" ", b"_").replace(b"-", b"_"), np.uint8)


@inline
def _code_unit(data: Bytes, position: int, stop: int) -> int:
    """The value of the \\uXXXX at `position`; negative if there is none."""
    if position + 6 > stop or data[position] != _BACKSLASH or data[position + 1] != _LOWER_U:
        return -1
    unit = 0
    for digit in range(position + 2, position + 6):
        unit = unit * 16 + _HEX[data[digit]]
    return unit


@inline
def _skip_string(data: Bytes, position: int, stop: int) -> int:
    """From an opening quote to just past the closing one. Like every skip, negative on a fault."""
    position += 1
    while True:
        position = find_byte(data, position, stop, _QUOTE, _BACKSLASH, 32)
        if position >= stop or at(data, position) < 32:
            return -MALFORMED
        if at(data, position) == _QUOTE:
            return position + 1
        if position + 1 >= stop or not (
            _ESCAPES[data[position + 1]] or _code_unit(data, position, stop) >= 0
        ):
            return -MALFORMED
        position += 2


@inline
def _skip_digits(data: Bytes, position: int, stop: int) -> int:
    end = skip_digits(data, position, stop)
    return end if end > position else -MALFORMED


@inline
def _skip_scalar(data: Bytes, position: int, stop: int) -> int:
    if at(data, position) == _QUOTE:
        return _skip_string(data, position, stop)
    signed = at(data, position) == _MINUS
    position += signed
    if position < stop and is_digit(at(data, position)):
        position = position + 1 if at(data, position) == 48 else _skip_digits(data, position, stop)
        if position < stop and at(data, position) == _POINT:
            position = _skip_digits(data, position + 1, stop)
        if 0 <= position < stop and at(data, position) | 32 == 101:
            position += 1
            position += position < stop and (at(data, position) == _PLUS or at(data, position) == _MINUS)
            position = _skip_digits(data, position, stop)
        return position
    word, limit = 0, min(stop, position + 8)
    while position < limit and 97 <= at(data, position) | 32 <= 122:
        word, position = word << 8 | at(data, position), position + 1
    return position if word == _WORDS[4] or (word in _WORDS and not signed) else -MALFORMED


@inline
def _skip_name(data: Bytes, position: int, stop: int) -> tuple[int, int]:
    """Where a member's name ends, and where its value starts."""
    is_string = position < stop and at(data, position) == _QUOTE
    end = _skip_string(data, position, stop) if is_string else -MALFORMED
    colon = skip_spaces(data, end, stop) if end >= 0 else stop
    if colon >= stop or at(data, colon) != _COLON:
        return end, -MALFORMED
    return end, skip_spaces(data, colon + 1, stop)


@helper
def _skip_nested(data: Bytes, position: int, stop: int) -> int:
    depth, in_object = 0, 0  # One bit a level.
    while 0 <= position < stop:
        byte = at(data, position)
        opened = byte == _OPEN_OBJECT or byte == _OPEN_ARRAY
        if opened:
            depth, in_object, position = depth + 1, in_object << 1 | (byte == _OPEN_OBJECT), position + 1
            if depth >= MAX_NESTING:
                return -TOO_DEEP
        else:
            position = _skip_scalar(data, position, stop)
        while position >= 0:
            position = skip_spaces(data, position, stop)
            if position >= stop or at(data, position) != (_CLOSE_OBJECT if in_object & 1 else _CLOSE_ARRAY):
                break
            depth, in_object, position, opened = depth - 1, in_object >> 1, position + 1, False
            if depth == 0:
                return position
        if not opened:
            if not (0 <= position < stop and at(data, position) == _COMMA):
                break
            position = skip_spaces(data, position + 1, stop)
        if in_object & 1:
            position = _skip_name(data, position, stop)[1]
    return -MALFORMED


@inline
def skip_value(data: Bytes, position: int, stop: int) -> int:
    if not 0 <= position < stop:
        return -MALFORMED
    if at(data, position) | 32 == _OPEN_OBJECT:
        return _skip_nested(data, position, stop)
    return _skip_scalar(data, position, stop)


@inline
def _name_match(data: Bytes, start: int, names: Bytes, name_start: int, length: int) -> int:
    """2 for the same name, 1 for the same but for case and spacing, else 0."""
    match = 2
    for step in range(length):
        mine, theirs = at(names, name_start + step), at(data, start + step)
        if mine != theirs:
            if _FOLDED[mine] != _FOLDED[theirs]:
                return 0
            match = 1
    return match


@kernel
def _find_members(
    data: Bytes,
    starts: Ints,
    stops: Ints,
    names: Bytes,
    name_offsets: Ints,
    name_slots: Ints,
    value_starts: IntGrid,
    value_stops: IntGrid,
    faults: BytesOut,
    others: IntsOut,
) -> None:
    """`others` gets where each object's first member of another name starts, or -1."""
    for row in range(len(starts)):
        stop, other = stops[row], -1
        position = skip_spaces(data, starts[row], stop)
        for slot in range(len(value_starts)):
            value_starts[slot, row] = value_stops[slot, row] = -1
        fault = BLANK if position >= stop else MALFORMED
        more = position < stop and at(data, position) == _OPEN_OBJECT
        if more:
            position = skip_spaces(data, position + 1, stop)
            if position < stop and at(data, position) == _CLOSE_OBJECT:
                more, fault = False, WHOLE
        while more:
            name_end, value_start = _skip_name(data, position, stop)
            value_stop = skip_value(data, value_start, stop)
            if value_stop < 0:
                fault = -value_stop
                break
            length, is_known = name_end - position - 2, False
            for name in range(len(name_slots)):
                if name_offsets[name + 1] - name_offsets[name] == length:
                    own = np.uintp(name_slots[name])
                    match = _name_match(data, position + 1, names, name_offsets[name], length)
                    is_known |= match > 0
                    if match == 2 or (match == 1 and value_starts[own, row] < 0):
                        value_starts[own, row], value_stops[own, row] = value_start, value_stop
            other = position if other < 0 and not is_known else other
            position = skip_spaces(data, value_stop, stop)
            more = position < stop and at(data, position) == _COMMA
            if more:
                position = skip_spaces(data, position + 1, stop)
            elif position < stop and at(data, position) == _CLOSE_OBJECT:
                fault = WHOLE
        if fault == WHOLE and skip_spaces(data, position + 1, stop) < stop:
            fault = MALFORMED
        faults[row], others[row] = fault, other if fault == WHOLE else -1
        if fault != WHOLE:
            for slot in range(len(value_starts)):
                value_starts[slot, row] = value_stops[slot, row] = -1


@kernel
def _find_elements(
    offsets: Ints, data: Bytes, may_open: Bytes, edges: IntsOut, starts: IntsOut, stops: IntsOut
) -> None:
    """A value that is no well-formed array is its own only element."""
    count = edges[0] = 0
    for row in range(len(offsets) - 1):
        stop = offsets[row + 1]
        position = skip_spaces(data, offsets[row], stop)
        is_array = may_open[row] and position < stop and at(data, position) == _OPEN_ARRAY
        end = _skip_nested(data, position, stop) if is_array else -1
        if end >= 0 and skip_spaces(data, end, stop) == stop:
            position = skip_spaces(data, position + 1, stop)
            while position < end - 1:
                starts[count], stops[count] = position, skip_value(data, position, stop)
                position = skip_spaces(data, skip_spaces(data, stops[count], stop) + 1, stop)
                count += 1
        else:
            starts[count], stops[count] = -2 - offsets[row], -2 - stop
            count += 1
        edges[row + 1] = count


@helper
def _unescape(data: Bytes, position: int, stop: int, out: BytesOut, filled: int) -> int:
    while True:
        escape = find_byte(data, position, stop, _BACKSLASH, _BACKSLASH, 0)
        filled = copy_bytes(data, position, escape, out, filled)
        if escape >= stop:
            return filled
        point, position = _code_unit(data, escape, stop), escape + 6
        if point < 0:
            point, position = _ESCAPES[data[escape + 1]], escape + 2
        elif 0xD800 <= point < 0xE000:
            low = _code_unit(data, position, stop)
            paired = point < 0xDC00 and 0xDC00 <= low < 0xE000
            point = 0x10000 + ((point - 0xD800) << 10) + low - 0xDC00 if paired else 0xFFFD
            position += 6 * paired
        extra = int(point >= 0x80) + int(point >= 0x800) + int(point >= 0x10000)
        out[filled] = (0xFF80 >> extra & 0xFF if extra else 0) | point >> 6 * extra
        for step in range(1, extra + 1):
            out[filled + step] = 0x80 | point >> 6 * (extra - step) & 0x3F
        filled += extra + 1


@kernel
def _gather_values(
    data: Bytes, starts: Ints, stops: Ints, offsets: IntsOut, out: BytesOut, kinds: BytesOut
) -> None:
    """A span of -1 is absent. One below that, from `_find_elements`, is text to copy as it is."""
    filled = offsets[0] = 0
    for row in range(len(starts)):
        start, stop = starts[row], stops[row]
        is_valid = start != stop and (start < 0 or at(data, start) != _LOWER_N)
        kinds[row] = _TEXT if is_valid else _NULL
        if start < -1:
            filled = copy_bytes(data, -2 - start, -2 - stop, out, filled)
        elif is_valid and at(data, start) == _QUOTE:
            filled = _unescape(data, start + 1, stop - 1, out, filled)
        elif is_valid:
            kinds[row] = _NUMBER if at(data, start) <= 57 else _TEXT  # A minus or a digit
            filled = copy_bytes(data, start, stop, out, filled)
        offsets[row + 1] = filled


class Values(NamedTuple):
    text: pa.Array
    # Which were numbers, and so are spelt the same in every country.
    is_number: Mask

    def column(self, *, fixed_points: bool) -> pa.Array:
        return fix_points(self.text, self.is_number) if fixed_points else self.text


def _values(data: Bytes, starts: Ints, stops: Ints) -> Values:
    offsets, kinds = np.empty(len(starts) + 1, np.int64), np.empty(len(starts), np.uint8)
    out = np.empty(int(np.abs(stops - starts).sum()) + COPY_SLACK, np.uint8)
    _gather_values(data, starts, stops, offsets, out, kinds)
    return Values(to_text(offsets, out, kinds != _NULL), kinds == _NUMBER)


_NAMING_ROWS = 8


@lru_cache(256)
def _spellings(names: tuple[str, ...]) -> tuple[Bytes, Ints, Ints]:
    dumps = (partial(json.dumps, ensure_ascii=False), json.dumps)
    pairs = {(dump(name)[1:-1], slot) for slot, name in enumerate(names) for dump in dumps}
    offsets, data = text_buffers(text_array([spelling for spelling, _ in pairs]))
    return data, offsets, np.array([slot for _, slot in pairs], np.int64)


class _Members(NamedTuple):
    starts: IntGrid
    stops: IntGrid
    faults: BytesOut
    others: IntsOut

    @classmethod
    def of(cls, data: Bytes, starts: Ints, stops: Ints, names: Sequence[str]) -> _Members:
        spans = np.empty((2, len(names), len(starts)), np.int64)
        found = cls(spans[0], spans[1], np.empty(len(starts), np.uint8), np.empty(len(starts), np.int64))
        _find_members(
            data,
            starts,
            stops,
            *_spellings(tuple(names)),
            found.starts,
            found.stops,
            found.faults,
            found.others,
        )
        return found

    def values(self, data: Bytes) -> list[Values]:
        return [_values(data, *spans) for spans in zip(self.starts, self.stops, strict=True)]


def member_values(data: Bytes, starts: Ints, stops: Ints, names: Sequence[str]) -> tuple[list[Values], Bytes]:
    """The values of each of `names` in the objects at these spans, and each span's fault."""
    found = _Members.of(data, starts, stops, names)
    return found.values(data), found.faults


def _names_in(data: Bytes, starts: Ints, stops: Ints, rows: Ints) -> Iterator[str]:
    for row in rows[:: len(rows) // _NAMING_ROWS + 1].tolist():
        with suppress(ValueError, RecursionError, AttributeError):
            keys = json.loads(data[starts[row] : stops[row]].tobytes().decode(errors="replace")).keys()
            yield from (key.encode(errors="replace").decode() for key in keys)


def every_member(
    data: Bytes, starts: Ints, stops: Ints, named: Sequence[str], most: int
) -> tuple[list[str], list[Values], Bytes]:
    """As `member_values`, and for up to `most` other names too, which it gives. Even the rarest is found."""
    names, rows = list(named), np.arange(len(starts))
    found = None
    while True:
        known = set(map(fold, names))
        fresh = {fold(name): name for name in _names_in(data, starts, stops, rows) if fold(name) not in known}
        more = list(fresh.values())[: len(named) + most - len(names)]
        if found and not more:
            break
        names += more
        found = _Members.of(data, starts[rows], stops[rows], names)
        rows = rows[found.others >= 0]
    if len(found.faults) < len(starts):
        found = _Members.of(data, starts, stops, names)
    return names, found.values(data), found.faults


def nested_members(text: pa.Array, most: int) -> tuple[dict[str, pa.Array], Mask]:
    """Every member of those values that are objects; and which are objects or arrays."""
    offsets, data = text_buffers(text)
    names, found, faults = every_member(data, offsets[:-1], offsets[1:], (), most)
    is_array = are_arrays(text)
    if is_array.any():  # Or it is text such as "[0, 5)".
        is_array &= data.take(offsets[1:] - 1, mode="clip") == _CLOSE_ARRAY
    return {name: each.text for name, each in zip(names, found, strict=True)}, (faults == WHOLE) | is_array


def members_of(text: pa.Array, names: Sequence[str], *, fixed_points: bool = False) -> list[pa.Array]:
    offsets, data = text_buffers(text)
    found = member_values(data, offsets[:-1], offsets[1:], names)[0]
    return [values.column(fixed_points=fixed_points) for values in found]


def are_arrays(text: pa.Array) -> Mask:
    """Which values start as an array does."""
    offsets, data = text_buffers(text)
    if not len(data):
        return np.zeros(len(text), np.bool_)
    opens: Mask = data.take(offsets[:-1], mode="clip") == _OPEN_ARRAY
    return opens & (offsets[1:] > offsets[:-1]) if opens.any() else opens


def elements(text: pa.Array, rows: Mask | None = None, *, fixed_points: bool = False) -> pa.Array:
    """A list for each value: an array's elements, or else the value itself, as it is outside `rows`."""
    offsets, data = text_buffers(text)
    most = len(text) + np.count_nonzero(data[offsets[0] : offsets[-1]] == _COMMA)
    edges, (starts, stops) = np.empty(len(offsets), np.int64), np.empty((2, most), np.int64)
    may_open = np.ones(len(text), np.uint8) if rows is None else rows.view(np.uint8)
    _find_elements(offsets, data, may_open, edges, starts, stops)
    values = _values(data, starts[: edges[-1]], stops[: edges[-1]])
    return pa.LargeListArray.from_arrays(to_arrow(edges), values.column(fixed_points=fixed_points))
