"""Tables of results as text and as JSON, for sinks."""

from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pyarrow as pa

from r2stream.text.buffers import text_array, to_arrow, valid_of, values_of
from r2stream.text.times import EPOCH


def _time_text(column: pa.Array) -> pa.Array:
    """RFC 3339, in the column's zone."""
    zone = ZoneInfo(column.type.tz)
    distinct, codes = np.unique(values_of(column, np.int64), return_inverse=True)
    times = [(EPOCH + timedelta(microseconds=time_us)).astimezone(zone) for time_us in distinct.tolist()]
    texts = text_array([time.isoformat().replace("+00:00", "Z") for time in times])
    return texts.take(to_arrow(codes, valid_of(column)))


def text_columns(results: pa.Table) -> list[pa.Array]:
    """The table's columns, with times as text."""
    columns = [column.chunk(0) for column in results.combine_chunks().columns] if results.num_rows else []
    return [_time_text(column) if pa.types.is_timestamp(column.type) else column for column in columns]


@lru_cache(16)
def _record_type(names: tuple[str, ...]) -> Callable[..., Any]:
    fields = [f"field{index}" for index in range(len(names))]
    return msgspec.defstruct("Result", fields, rename=dict(zip(fields, names, strict=True)), gc=False)


def json_records(results: pa.Table) -> list[Any]:
    """Objects that msgspec encodes as the rows, with NaN as null."""
    columns = [
        values_of(column, "f8" if column.type == pa.float64() else "i8").tolist()
        if column.type in (pa.float64(), pa.int64()) and not column.null_count
        else column.to_pylist()
        for column in text_columns(results)
    ]
    names = tuple(results.column_names)
    if any(not name.isprintable() or '"' in name or "\\" in name for name in names):  # msgspec refuses these.
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    return list(map(_record_type(names), *columns, strict=True)) if columns else []
