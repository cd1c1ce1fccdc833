"""Columns of Python objects as Arrow arrays. Those that have no one type become text, as in a file."""

from collections.abc import Iterable, Iterator
from datetime import date, datetime, time, timedelta
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from r2stream.errors import InputError
from r2stream.text.buffers import text_array
from r2stream.text.objects import is_missing, plain, to_json

_FAILURES = (pa.ArrowException, OverflowError, TypeError, ValueError)
# The usual columns, which need no second look.
_TIMELESS_TYPE_IDS = {kind.id for kind in (pa.int64(), pa.float64(), pa.string(), pa.large_string())}
_TIME_TYPES = (datetime, date, time, timedelta, np.datetime64, np.timedelta64)


def _has_one_kind_of_time(values: Iterable[Any], kind: pa.DataType) -> bool:
    """Arrow reads every value like the first: it drops a time of day, or takes a naive time for UTC."""
    if pa.types.is_struct(kind):
        records = [value for value in values if isinstance(value, dict)]
        return all(_has_one_kind_of_time((each.get(f.name) for each in records), f.type) for f in kind)
    if pa.types.is_list(kind):
        lists = (value for value in values if not is_missing(value))
        return _has_one_kind_of_time(chain.from_iterable(lists), kind.value_type)
    if not pa.types.is_temporal(kind):
        return True
    found = {(type(value), getattr(value, "tzinfo", None) is None) for value in values if value is not None}
    bases = {
        (next((base for base in _TIME_TYPES if issubclass(own, base)), own), naive) for own, naive in found
    }
    return len(bases) < 2 and not any(own.__name__ == "NaTType" for own, _ in found)


def _typed(values: Any) -> pa.Array | pa.ChunkedArray | None:
    try:
        column = pa.array(values)
        if column.type.id in _TIMELESS_TYPE_IDS:
            return column
        has_objects = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)
        return column if not has_objects or _has_one_kind_of_time(values, column.type) else None
    except _FAILURES:
        return None


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return to_json(value) if isinstance(value, int | float | list | tuple | dict) else _text(plain(value))


def arrow_column(values: Any, name: str) -> tuple[pa.Array | pa.ChunkedArray, pa.Array | None]:
    """Where the result is text made from objects, also which of them were not text."""
    if isinstance(values, (pa.Array, pa.ChunkedArray)):
        return values, None
    if isinstance(values, Iterator) or getattr(values, "ndim", 1) > 1:
        values = list(values if isinstance(values, Iterator) else np.asarray(values))
    if (column := _typed(values)) is not None:
        return column, None
    try:
        values = [None if is_missing(value) else value for value in values]
        if (column := _typed(values)) is not None:
            return column, None
        return text_array(list(map(_text, values))), pa.array([not isinstance(each, str) for each in values])
    except (*_FAILURES, RecursionError) as error:
        raise InputError(f'"{name}" cannot be read as a column: {error}') from None
