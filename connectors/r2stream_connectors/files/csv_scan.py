"""A compiled splitter for delimited text.

With Arrow's reader, one stray quote swallows the rows after it, and a bad row has no line number once
threads are on. Here a bad row costs its own line, and every row knows its line.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.io import Bytes, BytesOut, IntGrid, Ints, at, inline, kernel
from r2stream.text.buffers import gather_text, to_arrow
from r2stream.text.scanning import find_byte, trim

_QUOTE, _SPACE, _RETURN = b'" \r'
_WHOLE, _MALFORMED, _HAS_QUOTES = 0, 1, 2
# A quote still open after this many bytes is a stray one.
_MAX_QUOTED_BYTES = 1 << 20


@inline
def _closing_quote(data: Bytes, position: int, limit: int, newline: int) -> tuple[int, int, bool]:
    """Where it is, or `limit`; the line breaks before it; and whether quotes are doubled inside."""
    breaks, doubled = 0, False
    while True:
        position = find_byte(data, position, limit, _QUOTE, newline, 0)
        if position >= limit:
            return limit, breaks, doubled
        if at(data, position) == newline:
            breaks, position = breaks + 1, position + 1
        elif position + 1 < len(data) and at(data, position + 1) == _QUOTE:
            doubled, position = True, position + 2
        else:
            return position, breaks, doubled


@kernel
def _split(
    data: Bytes,
    delimiter: int,
    newline: int,
    slots: Ints,
    is_last: bool,
    starts: IntGrid,
    stops: IntGrid,
    records: IntGrid,
    flags: BytesOut,
) -> tuple[int, int]:
    """`slots` has each column's row in `starts`, or -1. `records` gets each record's start, stop and line.

    Returns the count of records, and where the first one starts that later data may complete.
    """
    count = position = line = 0
    size = len(data)
    while position < size:
        record_start, column, breaks, flag, has_text = position, 0, 0, _WHOLE, False
        while True:
            start = position
            while start < size and at(data, start) == _SPACE:
                start += 1
            if start < size and at(data, start) == _QUOTE:
                start += 1
                limit = min(size, start + _MAX_QUOTED_BYTES)
                stop, inner_breaks, doubled = _closing_quote(data, start, limit, newline)
                if stop == size and not is_last:
                    return count, record_start
                position = stop + 1
                breaks += inner_breaks
                flag |= _HAS_QUOTES if doubled else 0
                while (
                    position < size
                    and at(data, position) != newline
                    and at(data, position) in (_SPACE, _RETURN)
                ):
                    position += 1
                closed = stop < size and at(data, stop) == _QUOTE
                if not closed or (
                    position < size and at(data, position) != delimiter and at(data, position) != newline
                ):
                    flag, has_text = _MALFORMED, True
                    break
            else:
                position = stop = find_byte(data, start, size, delimiter, newline, 0)
            if stop > start and (at(data, stop - 1) <= _SPACE or at(data, start) <= _SPACE):
                start, stop = trim(data, start, stop)
            has_text |= stop > start
            if column >= len(slots):
                flag |= _MALFORMED if stop > start else 0
            elif at(slots, column) >= 0:
                slot = np.uintp(at(slots, column))
                starts[slot, count], stops[slot, count] = (start, stop) if stop > start else (-1, -1)
            column += 1
            if position >= size or at(data, position) == newline:
                break
            position += 1
        if has_text:
            if flag & _MALFORMED or column < len(slots):
                flag = _MALFORMED
                breaks = 0
                position = find_byte(data, record_start, size, newline, newline, 0)
                for row in range(len(starts)):
                    starts[row, count] = stops[row, count] = -1
            records[0, count] = record_start
            records[1, count] = position
            records[2, count] = line
            flags[count] = flag
            count += 1
        position, line = position + 1, line + 1 + breaks
    return count, size


class Split(NamedTuple):
    columns: list[pa.Array]
    starts: Ints
    stops: Ints
    lines: Ints
    malformed: Ints
    consumed: int


def split(data: Bytes, lines: int, delimiter: int, newline: int, slots: Ints, *, is_last: bool) -> Split:
    """`lines` is at least the number of line breaks in `data`. Records with no text at all are left out."""
    starts, stops = np.empty((2, int(slots.max()) + 1, lines + 1), np.int64)
    records, flags = np.empty((3, lines + 1), np.int64), np.empty(lines + 1, np.uint8)
    count, consumed = _split(data, delimiter, newline, slots, is_last, starts, stops, records, flags)
    columns = [gather_text(data, *edges) for edges in zip(starts[:, :count], stops[:, :count], strict=True)]
    flags = flags[:count]
    if columns and flags.max(initial=0) == _HAS_QUOTES:
        import pyarrow.compute as pc

        doubled = to_arrow(flags == _HAS_QUOTES)
        columns = [pc.if_else(doubled, pc.replace_substring(column, '""', '"'), column) for column in columns]
    malformed = np.flatnonzero(flags == _MALFORMED)
    return Split(columns, records[0, :count], records[1, :count], records[2, :count], malformed, consumed)
