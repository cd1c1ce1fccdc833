"""Text as 128-bit fingerprints, which kernels can hash and compare without touching the text again.

Up to 15 bytes are their own fingerprint. Longer text is hashed: among a billion distinct values, the
chance that any two collide is about 1e-20. Fingerprints of ids are part of the state file's format.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from r2stream import jit
from r2stream.errors import InputError
from r2stream.jit import Bytes, Codes, Ints, IntsOut, array_type, at, helper, inline, kernel, prefetch
from r2stream.text.buffers import Mask, is_text, text_buffers, valid_of, values_of, views_of
from r2stream.text.scanning import load_word

Prints = Annotated[NDArray[np.uint64], array_type("u8", dimensions=2)]
Words = Annotated[NDArray[np.uint64], array_type("u8")]
WordsOut = Annotated[NDArray[np.uint64], array_type("u8", writable=True)]
PrintsOut = Annotated[NDArray[np.uint64], array_type("u8", writable=True, dimensions=2)]

_ODD_A, _ODD_B, _ODD_C = map(np.uint64, (0x9E37_79B9_7F4A_7C15, 0xD6E8_FEB8_6659_FD93, 0xA076_1D64_78BD_642F))
_HASHED = np.uint64(1 << 63)
_NULL = np.uint64(1 << 62)
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_INLINE_VIEW_BYTES = 12
_LOOK_UP_ROWS = 256
_CACHED_SLOTS = 16_384


@inline
def mix(word: Any) -> Any:
    word = (word ^ word >> np.uint64(32)) * _ODD_B
    word = (word ^ word >> np.uint64(29)) * _ODD_C
    return word ^ word >> np.uint64(32)


@inline
def _absorb(a: Any, b: Any, one: Any, other: Any) -> tuple[Any, Any]:
    a = mix(a ^ one)
    b = mix((b ^ other) + a)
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
        fractions = pc.if_else(pc.is_nan(column), None, column.cast(pa.large_string()))
        return pc.if_else(is_whole, whole, fractions)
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


@inline
def _home(slots: int, a: Any, b: Any) -> Any:
    return (hash_print(a, b) >> np.uint64(32)) * np.uint64(slots) >> np.uint64(32)


@helper
def _slot_of(table: PrintsOut, a: Any, b: Any) -> Any:
    """Where this fingerprint is, or would go. A slot holds it inverted (never zero), and its number + 1."""
    slot = _home(len(table), a, b)
    while ((table[slot, 0] != ~a) | (table[slot, 1] != ~b)) and table[slot, 2]:
        slot = (slot + np.uint64(1)) & np.uint64(len(table) - 1)
    return slot


@kernel
def _look_up(words: Words, table: PrintsOut, flat_table: Words, codes: jit.CodesOut) -> int:
    """`words` is the fingerprints, flat: with fixed strides the hashing is vectorised."""
    misses: Any = 0
    for start in range(0, len(codes), _LOOK_UP_ROWS):
        own, own_codes = words[2 * start :], codes[start : start + _LOOK_UP_ROWS]
        for row in range(len(own_codes)):
            own_codes[row] = 3 * _home(len(table), own[2 * row], own[2 * row + 1])
        for row in range(len(own_codes) if len(table) > _CACHED_SLOTS else 0):
            prefetch(flat_table, own_codes[row])
        for row in range(len(own_codes)):
            a, b, slot = ~own[2 * row], ~own[2 * row + 1], np.int64(np.uint32(own_codes[row]))
            if (flat_table[slot] != a) | (flat_table[slot + 1] != b):
                slot = 3 * np.int64(np.uint32(_slot_of(table, ~a, ~b)))
            # Another thread may be filling the slot, so its number counts only with its fingerprint.
            is_found = (flat_table[slot] == a) & (flat_table[slot + 1] == b)
            code = np.int64(flat_table[slot + 2]) - 1 if is_found else -1
            own_codes[row], misses = code, misses + (code < 0)
    return int(misses)


@kernel
def _insert(prints: Prints, numbers: Codes, table: PrintsOut, new_rows: IntsOut) -> int:
    """Lists the rows that were not in the table yet."""
    count = 0
    for row in range(len(prints)):
        slot = _slot_of(table, prints[row, 0], prints[row, 1])
        if not table[slot, 2]:
            table[slot, 0] = ~prints[row, 0]
            table[slot, 1] = ~prints[row, 1]
            table[slot, 2] = numbers[row] + 1
            new_rows[count], count = row, count + 1
    return count


def _empty_table(entries: int) -> PrintsOut:
    # While it is small, a sparse table makes nearly every first probe a hit, which the processor predicts.
    slots = max(3 * entries, min(64 * entries, _CACHED_SLOTS - 1), 1)
    return np.zeros((1 << slots.bit_length(), 3), np.uint64)


def first_rows(prints: Prints) -> Ints:
    """The first row with each distinct fingerprint."""
    rows = np.empty(len(prints), np.int64)
    table = np.zeros((1 << (len(prints) * 3 // 2 + 1).bit_length(), 3), np.uint64)
    return rows[: _insert(prints, np.zeros(len(prints), np.int32), table, rows)]


class PrintIndex:
    """Numbers for fingerprints. Any thread may look up while one adds."""

    def __init__(self) -> None:
        self._table, self._count = _empty_table(0), 0

    def look_up(self, prints: Prints) -> tuple[Codes, int]:
        """Each row's number or -1, and how many are -1."""
        codes, table = np.empty(len(prints), np.int32), self._table
        return codes, _look_up(prints.reshape(-1), table, table.reshape(-1), codes)

    def add(self, prints: Prints, numbers: Codes) -> None:
        table, self._count = self._table, self._count + len(prints)
        if len(table) <= max(3 * self._count, min(64 * self._count, _CACHED_SLOTS - 1)):
            old, table = table[table[:, 2] > 0], _empty_table(self._count)
            prints = np.concatenate([~old[:, :2], prints])
            numbers = np.concatenate([old[:, 2] - 1, numbers], dtype=np.int32, casting="unsafe")
        _insert(prints, numbers, table, np.empty(len(prints), np.int64))
        self._table = table


def cheap_prints(columns: Sequence[pa.Array], names: Sequence[str]) -> tuple[str, Prints]:
    """Fingerprints by the cheapest way that the types allow, and its name: each way has its own values."""
    column = columns[0]
    if len(columns) == 1 and column.type == pa.string_view() and len(column) and not column.null_count:
        views = views_of(column)
        if not any(column.buffers()[2:]) or views.view(np.uint32)[:, 0].max() <= _INLINE_VIEW_BYTES:
            return "views", views
    if len(columns) == 1 and pa.types.is_integer(column.type):
        prints = np.empty((len(column), 2), np.uint64)
        prints[:, 1] = valid_of(column)
        prints[:, 0] = values_of(column, f"u{column.type.byte_width}") * prints[:, 1]
        return str(column.type), prints
    return "text", fingerprints(*map(as_text, columns, names, strict=False))


def are_among(prints: Prints, others: Prints) -> Mask:
    index = PrintIndex()
    index.add(others, np.zeros(len(others), np.int32))
    found: Mask = index.look_up(prints)[0] == 0
    return found
