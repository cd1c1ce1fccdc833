"""Between Arrow arrays and the flat buffers that kernels work on.

Arrow's own converters import pandas when it is installed, which costs a short run a quarter of a second.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import pyarrow as pa
from llvmlite import ir
from numpy.typing import NDArray

from r2stream.jit import Bytes, BytesOut, Ints, IntsOut, at, inline, instruction, kernel

Mask = NDArray[np.bool_]
NO_BYTES: Bytes = np.empty(0, np.uint8)
# The widest copy that `copy_bytes` makes past the end of what it is asked for.
COPY_SLACK = 8


def values_of(array: pa.Array, dtype: Any) -> NDArray[Any]:
    """A view of a fixed-width array's values. Those of null slots are arbitrary."""
    if not len(array):
        return np.empty(0, dtype)
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * np.dtype(dtype).itemsize)
    return values if values.flags.aligned else values.copy()


def _bits(buffer: pa.Buffer, array: pa.Array) -> Mask:
    first_byte, skip = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8)[first_byte:]
    return np.unpackbits(packed, count=skip + len(array), bitorder="little")[skip:].view(np.bool_)


def valid_of(array: pa.Array) -> Mask:
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return _bits(array.buffers()[0], array)


def true_of(array: pa.Array) -> Mask:
    """Where a boolean array is true, and not null."""
    return _bits(array.buffers()[1], array) & valid_of(array) if len(array) else np.empty(0, np.bool_)


def _bitmap(valid: Mask | None) -> pa.Buffer | None:
    return None if valid is None or valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))


def to_arrow(values: NDArray[Any], valid: Mask | None = None, kind: pa.DataType | None = None) -> pa.Array:
    kind = kind or pa.from_numpy_dtype(values.dtype)
    data = (
        np.packbits(values, bitorder="little") if values.dtype == np.bool_ else np.ascontiguousarray(values)
    )
    return pa.Array.from_buffers(kind, len(values), [_bitmap(valid), pa.py_buffer(data)])


def to_text(offsets: Ints, data: Any, valid: Mask | None = None) -> pa.Array:
    """The text array over `data`. Nothing checks that it is UTF-8."""
    buffers = [_bitmap(valid), pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def text_array(values: Sequence[str | bytes | None]) -> pa.Array:
    encoded = [value.encode() if isinstance(value, str) else value or b"" for value in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return to_text(offsets, b"".join(encoded), np.array([value is not None for value in values], np.bool_))


def is_text(kind: pa.DataType) -> bool:
    return kind in _TEXT_TYPES


_TEXT_TYPES = {
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.large_binary(),
    pa.binary_view(),
}


def text_buffers(text: pa.Array) -> tuple[Ints, Bytes]:
    """The offsets and bytes of an array of any text type."""
    if not len(text):
        return np.zeros(1, np.int64), NO_BYTES
    if text.type in (pa.string_view(), pa.binary_view()):
        text = text.cast(pa.large_binary())
    _, offsets, data = text.buffers()
    width = 4 if text.type in (pa.string(), pa.binary()) else 8
    edges = np.frombuffer(offsets, f"i{width}", len(text) + 1, text.offset * width)
    return np.require(edges, np.int64, "A"), np.frombuffer(data, np.uint8) if data else NO_BYTES


def check_buffers(column: pa.Array) -> None:
    """Raises if offsets from outside point out of bounds, since kernels trust them. Text need not be UTF-8."""
    binary = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}.get(column.type)
    column.validate()
    (column.view(binary) if binary else column).validate(full=True)


def take(column: pa.Array, rows: Ints) -> pa.Array:
    """`column.take`, which Arrow lacks for string views."""
    if column.type not in (pa.string_view(), pa.binary_view()) or not len(column):
        return column.take(to_arrow(rows))
    _, views, *data = column.buffers()
    picked = (
        np.frombuffer(views, np.int64, 2 * len(column), 16 * column.offset).reshape(-1, 2).take(rows, axis=0)
    )
    validity = _bitmap(valid_of(column)[rows]) if column.null_count else None
    return pa.Array.from_buffers(column.type, len(rows), [validity, pa.py_buffer(picked), *data])


def struct_member(column: pa.Array, index: int) -> pa.Array:
    """Null where the struct is. Arrow's `flatten` aborts the process if a member is a union."""
    member = column.field(index)
    if not column.null_count:
        return member
    if member.type in (pa.string_view(), pa.binary_view()):
        member = member.cast(pa.large_binary())
    return member.take(to_arrow(np.arange(len(column)), valid_of(column)))


def raw_values(text: pa.Array) -> list[bytes | None]:
    values: list[bytes | None] = text.cast(pa.large_binary()).to_pylist()
    return values


def _word_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    if context.enable_boundscheck:
        last = builder.add(arguments[1], arguments[1].type(7))
        numba.core.cgutils.do_boundscheck(context, builder, last, array.nitems)
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), ir.IntType(64).as_pointer())


@instruction
def load_word(_context: Any, data: Any, index: Any) -> Any:
    """The eight bytes from `data[index]` on, first byte lowest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_word_pointer(context, builder, signature, arguments), align=1)

    return numba.uint64(data, numba.int64), emit


@instruction
def _store_word(_context: Any, data: Any, index: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _word_pointer(context, builder, signature, arguments), align=1)

    return numba.void(data, numba.int64, numba.uint64), emit


@instruction
def _trailing_zeros(_context: Any, word: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return numba.int64(numba.uint64), emit


_LOW_BITS = np.uint64(0x0101_0101_0101_0101)
_POWERS_OF_TEN = 10 ** np.arange(9)
_HIGH_BITS = np.uint64(0x8080_8080_8080_8080)


@inline
def _bytes_below(word: Any, limit: int) -> Any:
    """Sets the high bit of the first byte that is below `limit`, and of no earlier byte."""
    return (word - _LOW_BITS * np.uint64(limit)) & ~word & _HIGH_BITS


@inline
def find_byte(data: Bytes, position: int, stop: int, one: int, other: int, below: int) -> int:
    """Where the first byte is that equals `one` or `other` or is under `below`; `stop` if there is none."""
    while position + 8 <= stop:
        word = load_word(data, position)
        hits = (
            _bytes_below(word ^ (_LOW_BITS * np.uint64(one)), 1)
            | _bytes_below(word ^ (_LOW_BITS * np.uint64(other)), 1)
            | _bytes_below(word, below)
        )
        if hits:
            return position + (int(_trailing_zeros(hits)) >> 3)
        position += 8
    while position < stop:
        byte = at(data, position)
        if byte == one or byte == other or byte < below:
            break
        position += 1
    return position


@inline
def copy_bytes(data: Bytes, start: int, stop: int, out: BytesOut, filled: int) -> int:
    """Append to `out`, which needs `COPY_SLACK` spare bytes. Returns its new length."""
    if stop + 8 <= len(data):
        for step in range(0, stop - start, 8):
            _store_word(out, filled + step, load_word(data, start + step))
    else:
        for step in range(stop - start):
            out[filled + step] = data[start + step]
    return filled + stop - start


@inline
def is_digit(byte: int) -> bool:
    return (byte >= 48) & (byte <= 57)


@inline
def _first_non_digit(word: Any) -> int:
    """From 0 to 8, which means that there is none."""
    strays = ((word + _LOW_BITS * np.uint64(127 - 57)) | (word - _LOW_BITS * np.uint64(48))) & _HIGH_BITS
    return int(_trailing_zeros(strays)) >> 3


@inline
def skip_digits(data: Bytes, position: int, stop: int) -> int:
    while position + 8 <= stop:
        count = _first_non_digit(load_word(data, position))
        position += count
        if count < 8:
            return position
    while position < stop and is_digit(at(data, position)):
        position += 1
    return position


@inline
def read_digits(data: Bytes, position: int, stop: int, value: int) -> tuple[int, int]:
    """Append the digits at `position` to `value`, which wraps past 18 of them. Also returns where they end."""
    while position + 8 <= len(data):
        word = load_word(data, position)
        count = min(_first_non_digit(word), stop - position)
        if count <= 0:
            return value, position
        # Move the digits to the top, then add neighbours: pairs, fours, and all eight.
        word = (word & _LOW_BITS * np.uint64(15)) << np.uint64(64 - 8 * count)
        word = (word * np.uint64(10) + (word >> np.uint64(8))) & np.uint64(0x00FF_00FF_00FF_00FF)
        word = (word * np.uint64(100) + (word >> np.uint64(16))) & np.uint64(0x0000_FFFF_0000_FFFF)
        word = (word * np.uint64(10_000) + (word >> np.uint64(32))) & np.uint64(0xFFFF_FFFF)
        value, position = value * at(_POWERS_OF_TEN, count) + np.int64(word), position + count
        if count < 8:
            return value, position
    while position < stop and is_digit(at(data, position)):
        value, position = value * 10 + (at(data, position) - 48), position + 1
    return value, position


@inline
def is_space(byte: int) -> bool:
    return (byte == 32) | (byte == 9) | (byte == 10) | (byte == 13)


@inline
def skip_spaces(data: Bytes, position: int, stop: int) -> int:
    while position < stop and at(data, position) <= 32 and is_space(at(data, position)):
        position += 1
    return position


@inline
def trim(data: Bytes, start: int, stop: int) -> tuple[int, int]:
    start = skip_spaces(data, start, stop)
    while stop > start and is_space(at(data, stop - 1)):
        stop -= 1
    return start, stop


@kernel
def _gather(data: Bytes, starts: Ints, stops: Ints, offsets: IntsOut, out: BytesOut) -> None:
    offsets[0] = 0
    for row in range(len(starts)):
        offsets[row + 1] = copy_bytes(data, starts[row], stops[row], out, offsets[row])


def gather_text(data: Bytes, starts: Ints, stops: Ints) -> pa.Array:
    """The spans of `data` as a text array. A span from -1 to -1 is null."""
    offsets = np.empty(len(starts) + 1, np.int64)
    out = np.empty(int(stops.sum() - starts.sum()) + COPY_SLACK, np.uint8)
    _gather(data, starts, stops, offsets, out)
    return to_text(offsets, out, starts >= 0)
