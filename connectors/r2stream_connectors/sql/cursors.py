"""The types that a cursor may have. Its values are handled as integers: microseconds, days, or its own."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.io import Ints, Numbered
from r2stream.text.buffers import values_of
from r2stream.text.durations import DAY_US, HOUR_US

_FARTHEST_ZONE_US = 14 * HOUR_US


class CursorKind(NamedTuple):
    name: str
    # SQL that makes a value from the text of an integer and its `unit`.
    from_text: str
    unit: str = ""
    # Microseconds in one step of it, or 0 if it is no time.
    step_us: int = 0
    # How far its clock may be ahead of UTC, and how far it may be put back.
    lead_us: int = 0
    setback_us: int = 0

    @property
    def is_finite(self) -> str:
        return "{0} > '-infinity' AND {0} < 'infinity'" if self.step_us else "{0} IS NOT NULL"

    @property
    def lacks_value(self) -> tuple[str, ...]:
        """An index can answer each."""
        return ("IS NULL", "IN ('-infinity', 'infinity')") if self.step_us else ("IS NULL",)

    def present(self, now_us: int) -> int | None:
        """Values past this are wild, or forecasts: later rows will lie below them."""
        return (now_us + self.lead_us) // self.step_us if self.step_us else None

    def put_back(self, value: int) -> int:
        return value - self.setback_us // self.step_us if self.step_us else value


_INTEGER = CursorKind("an integer", "{}::bigint")
# By PostgreSQL's name. A time with no zone may be local, and then repeats an hour each autumn.
KINDS = {
    "int2": _INTEGER,
    "int4": _INTEGER,
    "int8": _INTEGER,
    "date": CursorKind("a date", "date 'epoch' + {}::int", "", DAY_US, _FARTHEST_ZONE_US, DAY_US),
    "timestamp": CursorKind(
        "a timestamp", "timestamp 'epoch' + {}::interval", " us", 1, _FARTHEST_ZONE_US, HOUR_US
    ),
    "timestamptz": CursorKind("a timestamptz", "timestamptz 'epoch' + {}::interval", " us", 1),
}


def cursor_values(records: pa.RecordBatch) -> Ints:
    """Of the first column."""
    return values_of(records[0], f"i{records[0].type.byte_width}").astype(np.int64, copy=False)


def places_by_cursor(records: pa.RecordBatch, origin: str) -> Callable[[int], str]:
    text, kind, values = f"{origin} {records.schema.names[0]} ", records[0].type, cursor_values(records)
    if pa.types.is_integer(kind):
        return Numbered([text], lambda rows: (0, values[rows]))
    times = values.view("datetime64[D]" if pa.types.is_date(kind) else "datetime64[us]")
    zone = "Z" if getattr(kind, "tz", None) else ""
    return lambda row: f"{text}{times[row]}{zone}"
