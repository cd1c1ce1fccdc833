"""Text as 128-bit fingerprints, which kernels can hash and compare without touching the text again.

Up to 15 bytes are their own fingerprint. Longer text is hashed: among a billion distinct values, the
chance that any two collide is about 1e-20. Fingerprints of ids are part of the state file's format.
"""

from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from r2stream.errors import InputError
from r2stream.stats.jit import Bytes, Codes, CodesOut, Ints, IntsOut, array_type, at, inline, kernel
from r2stream.text.buffers import is_text, load_word, text_buffers, valid_of, values_of

Prints = Annotated[NDArray[np.uint64], array_type("u8", dimensions=2)]
PrintsOut = Annotated[NDArray[np.uint64], array_type("u8", writable=True, dimensions=2)]

_ODD_A, _ODD_B, _ODD_C = map(np.uint64, (0x9E37_79B9_7F4A_7C15, 0xD6E8_FEB8_6659_FD93, 0xA076_1D64_78BD_642F))
_HASHED = np.uint64(1 << 63)
_NULL = np.uint64(1 << 62)
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_INLINE_VIEW_BYTES = 12


@inline
def _mix(word: Any) -> Any:
    word = (word ^ word >> np.uint64(32)) * _ODD_B
    word = (word ^ word >> np.uint64(29)) * _ODD_C
    return word ^ word >> np.uint64(32)


@inline
def _absorb(a: Any, b: Any, one: Any, other: Any) -> tuple[Any, Any]:
    a = _mix(a ^ one)
    b = _mix((b ^ other) + a)
    return a + b, b


@inline
def _short_word(data: Bytes, start: int, length: int) -> Any:
    if start + 8 <= len(data):
        return load_word(data, start) & at(_LOW_BYTES, length)
    word = np.uint64(0)
    for step in range(length):
        word |= np.uint64(data[start + step]) << np.uint64(8 * step)
    return word


@kernel
def _fingerprint(offsets: Ints, data: Bytes, out: PrintsOut) -> None:
    for row in range(len(out)):
        start, stop = offsets[row], offsets[row + 1]
        length = stop - start
        if length <= 15:
            out[row, 0] = _short_word(data, start, min(length, 8))
            out[row, 1] = _short_word(data, start + 8, max(length - 8, 0)) | np.uint64(length << 56)
            continue
        a, b = _ODD_A, np.uint64(length) * _ODD_A
        for position in range(start, stop - 16, 16):
            a, b = _absorb(a, b, load_word(data, position), load_word(data, position + 8))
        a, b = _absorb(a, b, load_word(data, stop - 16), load_word(data, stop - 8))
        out[row, 0], out[row, 1] = a, b | _HASHED


@kernel
def _chain(prints: PrintsOut, more: Prints) -> None:
    for row in range(len(prints)):
        a, b = _absorb(_ODD_C, _ODD_A, prints[row, 0], prints[row, 1])
        a, b = _absorb(a, b, more[row, 0], more[row, 1])
        prints[row, 0], prints[row, 1] = a, b | _HASHED


def as_text(column: pa.Array, name: str) -> pa.Array:
    """Ids and segments match as text, so that 7 in one source is "7" in another."""
    if is_text(column.type):
        return column
    if pa.types.is_dictionary(column.type):
        return as_text(column.dictionary_decode(), name)
    if isinstance(column.type, pa.UuidType):
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    if pa.types.is_floating(column.type):
        # A column of whole numbers becomes float when it has a gap. Arrow would write 1e+10.
        import pyarrow.compute as pc

        is_whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**63))
        whole = column.cast(pa.int64(), safe=False).cast(pa.large_string())
        return pc.if_else(
            is_whole, whole, pc.if_else(pc.is_nan(column), None, column.cast(pa.large_string()))
        )
    try:
        return column.cast(pa.large_string())
    except pa.ArrowException:
        raise InputError(f"{name} holds {column.type}, which cannot be read as text") from None


def fingerprints(*texts: pa.Array) -> PrintsOut:
    """One for each row of these text columns taken together."""
    prints = np.empty((len(texts[0]), 2), np.uint64)
    _fingerprint(*text_buffers(texts[0]), prints)
    if texts[0].null_count:
        prints[~valid_of(texts[0])] = (0, _NULL)
    for text in texts[1:]:
        _chain(prints, fingerprints(text))
    return prints


@inline
def hash_print(a: Any, b: Any) -> Any:
    """Its high bits are the good ones."""
    word = (a ^ a >> np.uint64(29)) * _ODD_A + b * _ODD_C
    return (word ^ word >> np.uint64(32)) * _ODD_B


@kernel
def _number(prints: Prints, shift: int, table: PrintsOut, codes: CodesOut, first_rows: IntsOut) -> int:
    """Returns the count of distinct values, or -1 once `first_rows` is full."""
    count, mask = 0, np.uint64(len(table) - 1)
    for row in range(len(prints)):
        a, b = prints[row, 0], prints[row, 1]
        slot = hash_print(a, b) >> np.uint64(shift)
        while (table[slot, 0] != a) | (table[slot, 1] != b) | (table[slot, 2] == 0):
            if table[slot, 2] == 0:
                if count == len(first_rows):
                    return -1
                first_rows[count], count = row, count + 1
                table[slot, 0], table[slot, 1], table[slot, 2] = a, b, count
            else:
                slot = (slot + np.uint64(1)) & mask
        codes[row] = table[slot, 2] - np.uint64(1)
    return count


def number_distinct(prints: Prints) -> tuple[Codes, Ints]:
    """A code from 0 up for each row, and the first row with each code."""
    codes = np.empty(len(prints), np.int32)
    enough_bits = (2 * len(prints)).bit_length() + 1
    bits = min(13, enough_bits)
    while True:
        # A sparse table makes nearly every first probe a hit, which keeps the branch predictable.
        first_rows = np.empty(1 << (bits - 2), np.int64) if bits > 2 else np.empty(1, np.int64)
        count = _number(prints, 64 - bits, np.zeros((1 << bits, 3), np.uint64), codes, first_rows)
        if count >= 0:
            return codes, first_rows[:count]
        bits = max(bits + 1, min(bits + 3, enough_bits))


def local_prints(column: pa.Array, name: str) -> Prints:
    """Fingerprints that tell this column's values apart, by the cheapest way that its type allows."""
    if column.type == pa.string_view() and len(column) and not column.null_count:
        views = np.frombuffer(column.buffers()[1], np.uint64, 2 * len(column), 16 * column.offset).reshape(
            -1, 2
        )
        if views.view(np.uint32)[:, 0].max() <= _INLINE_VIEW_BYTES:
            return views
    if pa.types.is_integer(column.type):
        prints = np.empty((len(column), 2), np.uint64)
        prints[:, 0], prints[:, 1] = values_of(column, f"u{column.type.byte_width}"), valid_of(column)
        return prints
    return fingerprints(as_text(column, name))
