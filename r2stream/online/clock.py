"""The `t` of an update, as microseconds in a float: exact until the year 2255."""

from datetime import UTC, datetime
from typing import Any

import numpy as np

from r2stream.errors import InputError
from r2stream.jit import Floats

_NAIVE_EPOCH = datetime(1970, 1, 1)
_AWARE_EPOCH = _NAIVE_EPOCH.replace(tzinfo=UTC)
_MAX_SECONDS = 9e9
_ROUNDER = 2.0**52


def time_us(t: Any) -> float:
    kind = type(t)
    if kind is datetime:
        t = (t - (_NAIVE_EPOCH if t.tzinfo is None else _AWARE_EPOCH)).total_seconds()
    elif kind is not float and kind is not int:
        return float(times_us(None if t is None else [t], 1)[0])
    if 0 <= t < _MAX_SECONDS / 2:
        return t * 1e6 + _ROUNDER - _ROUNDER  # type: ignore[no-any-return]
    return float(times_us([t], 1)[0])


def times_us(t: Any, rows: int) -> Floats:
    import pyarrow as pa

    from r2stream.text.times import ANY_EPOCH, NO_TIME, TimeReader

    if t is None:
        raise InputError("this window is measured in time, so each update needs t=")
    if isinstance(t, str | datetime | np.generic | int | float):
        return np.full(rows, time_us(t))
    try:
        if isinstance(t, list | tuple) and t and isinstance(t[0], np.datetime64):
            t = np.array(t, "datetime64[us]")
        column = pa.chunked_array(t) if hasattr(t, "__arrow_c_stream__") else pa.chunked_array([t])
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise InputError(f"t cannot be read as times: {error}") from None
    if len(column) != rows:
        raise InputError(f"there are {rows} rows, but {len(column)} times")
    # Only the distances between times matter here, so a count of seconds may start anywhere.
    times = TimeReader(time_format=ANY_EPOCH, may_stop=False).read(column.combine_chunks(), "t")
    if (times == NO_TIME).any():
        raise InputError(f"t holds {column[int(np.argmin(times))]}, which is not a time")
    return times.astype(np.float64)
