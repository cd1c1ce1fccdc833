"""Between Arrow arrays and the flat buffers that kernels work on.

Arrow's own converters import pandas when it is installed, which costs a short run a quarter of a second.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from r2stream.jit import Bytes, BytesOut, Ints, IntsOut, kernel
from r2stream.text.scanning import COPY_SLACK, copy_bytes

Mask = NDArray[np.bool_]
NO_BYTES: Bytes = np.empty(0, np.uint8)
_VIEW_TYPES = (pa.string_view(), pa.binary_view())
_TEXT_TYPES = {pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), *_VIEW_TYPES}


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
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(kind, len(values), [_bitmap(valid), pa.py_buffer(data)])


def to_text(offsets: Ints, data: Any, valid: Mask | None = None) -> pa.Array:
    """The text array over `data`. Nothing checks that it is UTF-8."""
    buffers = [_bitmap(valid), pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def text_array(values: Sequence[str | bytes | None]) -> pa.Array:
    encoded = [value.encode() if isinstance(value, str) else value or b"" for value in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return to_text(offsets, b"".join(encoded), np.array([value is not None for value in values], np.bool_))


def binary_array(values: Sequence[str | bytes | None]) -> pa.Array:
    return text_array(values).view(pa.large_binary())


def joined(*parts: pa.Array | pa.Scalar | bytes, by: bytes = b"") -> pa.Array:
    """Binary columns, row by row. A null is empty."""
    import pyarrow.compute as pc

    columns = (binary_array([part])[0] if isinstance(part, bytes) else part for part in (*parts, by))
    return pc.binary_join_element_wise(*columns, null_handling="replace")


def is_text(kind: pa.DataType) -> bool:
    return kind in _TEXT_TYPES


def text_buffers(text: pa.Array) -> tuple[Ints, Bytes]:
    """The offsets and bytes of an array of any text type."""
    if not len(text):
        return np.zeros(1, np.int64), NO_BYTES
    if text.type in _VIEW_TYPES:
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


def views_of(column: pa.Array) -> NDArray[np.uint64]:
    """The two words that stand for each value of a string view."""
    return np.frombuffer(column.buffers()[1], np.uint64, 2 * len(column), 16 * column.offset).reshape(-1, 2)


def take(column: pa.Array, rows: Ints) -> pa.Array:
    """`column.take`, which Arrow lacks for string views."""
    if column.type not in _VIEW_TYPES or not len(column):
        return column.take(to_arrow(rows))
    picked = views_of(column).take(rows, axis=0)
    data = column.buffers()[2:]
    validity = _bitmap(valid_of(column)[rows]) if column.null_count else None
    return pa.Array.from_buffers(column.type, len(rows), [validity, pa.py_buffer(picked), *data])


def null_outside(column: pa.Array, rows: Mask) -> pa.Array:
    return column.take(to_arrow(np.arange(len(column)), rows))


def has_values(column: pa.Array | None) -> bool:
    return column is not None and column.null_count < len(column)


def struct_member(column: pa.Array, index: int) -> pa.Array:
    """Null where the struct is. Arrow's `flatten` aborts the process if a member is a union."""
    member = column.field(index)
    if not column.null_count:
        return member
    if member.type in _VIEW_TYPES:
        member = member.cast(pa.large_binary())
    return null_outside(member, valid_of(column))


def raw_values(text: pa.Array) -> list[bytes | None]:
    values: list[bytes | None] = text.cast(pa.large_binary()).to_pylist()
    return values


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
