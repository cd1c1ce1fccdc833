"""Compiled walkers for Kafka's record batches (format 2). Every length is checked before it is used."""

import numpy as np

from r2stream.io import Bytes, IntGrid, Ints, at, inline, kernel
from r2stream_connectors.formats.binary import read_zigzag

# The columns of a table of batches. BODY to END holds the records, compressed or not.
COLUMNS = 13
START, BODY, END, FIRST_OFFSET, LAST_OFFSET, EPOCH, CRC = range(7)
ATTRIBUTES, FIRST_TIME, MAX_TIME, PRODUCER, COUNT, IS_ABORT = range(7, COLUMNS)
CODEC_MASK, APPEND_TIME, TRANSACTIONAL, CONTROL = 7, 8, 16, 32
CRC_FROM = 21
_HEADER_BYTES = 61
_MIN_RECORD_BYTES = 7
# The rows of a table of records. A start and its stop are neighbours, and a pair for each wanted header follows.
BATCH, OFFSET, TIME, KEY, VALUE, HEADERS = 0, 1, 2, 3, 5, 7


@inline
def _integer(data: Bytes, position: int, width: int) -> int:
    value = int(np.int8(at(data, position)))
    for step in range(1, width):
        value = value << 8 | at(data, position + step)
    return value


@inline
def _field(data: Bytes, position: int, stop: int) -> tuple[int, int, int]:
    """A length-prefixed field's start and stop, both -1 if it is null, and the position after it."""
    length, position = read_zigzag(data, position, stop)
    if length < -1 or length > stop - position:
        return -1, -1, stop + 1
    return (-1, -1, position) if length < 0 else (position, position + length, position + length)


@kernel
def _scan_batches(data: Bytes, out: IntGrid) -> int:
    count = position = 0
    while position + 17 <= len(data):
        end = position + 12 + _integer(data, position + 8, 4)
        if data[position + 16] != 2 or end < position + _HEADER_BYTES:
            return count if count else -1
        if end > len(data):
            break
        batch, body = out[count], position + _HEADER_BYTES
        batch[START] = position
        batch[BODY] = body
        batch[END] = end
        batch[FIRST_OFFSET] = _integer(data, position, 8)
        batch[EPOCH] = _integer(data, position + 12, 4)
        batch[CRC] = _integer(data, position + 17, 4) & 0xFFFFFFFF
        batch[ATTRIBUTES] = _integer(data, position + 21, 2)
        batch[LAST_OFFSET] = batch[FIRST_OFFSET] + _integer(data, position + 23, 4)
        batch[FIRST_TIME] = _integer(data, position + 27, 8)
        batch[MAX_TIME] = _integer(data, position + 35, 8)
        batch[PRODUCER] = _integer(data, position + 43, 8)
        batch[COUNT] = _integer(data, position + 57, 4)
        batch[IS_ABORT] = 0
        if batch[ATTRIBUTES] & CONTROL:
            # Past the length, attributes, time and offset, the key holds a version and then the type.
            after = read_zigzag(data, read_zigzag(data, read_zigzag(data, body, end)[1] + 1, end)[1], end)[1]
            key, key_stop, _ = _field(data, after, end)
            batch[IS_ABORT] = key_stop - key >= 4 and _integer(data, key + 2, 2) == 0
        count, position = count + 1, end
    return count


def scan_batches(data: Bytes) -> Ints | None:
    """A row for each whole batch; a cut-off last one is left out. None if the first is not of format 2."""
    out = np.empty((len(data) // _HEADER_BYTES, COLUMNS), np.int64)
    count = _scan_batches(data, out)
    return None if count < 0 else out[:count]


@inline
def _is_name(data: Bytes, start: int, stop: int, names: Bytes, name_start: int, name_stop: int) -> bool:
    same = stop - start == name_stop - name_start
    for step in range(stop - start if same else 0):
        same &= at(data, start + step) == at(names, name_start + step)
    return same


@kernel
def _walk(
    data: Bytes, batches: IntGrid, lows: Ints, highs: Ints, names: Bytes, name_offsets: Ints, out: IntGrid
) -> tuple[int, int]:
    count = 0
    for number in range(len(batches)):
        batch, first = batches[number], count
        position, end = batch[BODY], batch[END]
        if not 0 <= batch[COUNT] <= (end - position) // _MIN_RECORD_BYTES:
            return first, number
        for _ in range(batch[COUNT]):
            start, stop, _ = _field(data, position, end)
            if start < 0:
                return first, number
            time_delta, position = read_zigzag(data, start + 1, stop)
            offset_delta, position = read_zigzag(data, position, stop)
            out[KEY, count], out[KEY + 1, count], position = _field(data, position, stop)
            out[VALUE, count], out[VALUE + 1, count], position = _field(data, position, stop)
            headers, position = read_zigzag(data, position, stop)
            for row in range(HEADERS, len(out)):
                out[row, count] = -1
            while headers > 0 and position <= stop:
                name, name_stop, position = _field(data, position, stop)
                value, value_stop, position = _field(data, position, stop)
                for wanted in range(len(name_offsets) - 1):
                    if _is_name(data, name, name_stop, names, name_offsets[wanted], name_offsets[wanted + 1]):
                        out[HEADERS + 2 * wanted, count] = value
                        out[HEADERS + 2 * wanted + 1, count] = value_stop
                headers -= 1
            if position != stop:
                return first, number
            out[BATCH, count], out[OFFSET, count] = number, batch[FIRST_OFFSET] + offset_delta
            is_appended = batch[ATTRIBUTES] & APPEND_TIME
            out[TIME, count] = batch[MAX_TIME] if is_appended else batch[FIRST_TIME] + time_delta
            count += lows[number] <= out[OFFSET, count] < highs[number]
        if position != end:
            return first, number
    return count, -1


def walk(data: Bytes, batches: Ints, lows: Ints, highs: Ints, edges: Ints, names: Bytes) -> tuple[Ints, int]:
    """The records of uncompressed batches whose offsets are from each batch's `lows` up to its `highs`.

    They stop before the first batch whose records are malformed. Also returns that one, or -1.
    """
    most = np.clip(batches[:, COUNT], 0, (batches[:, END] - batches[:, BODY]) // _MIN_RECORD_BYTES).sum()
    out = np.empty((HEADERS + 2 * (len(edges) - 1), most), np.int64)
    count, corrupt = _walk(data, batches, lows, highs, names, edges, out)
    return out[:, :count], corrupt
