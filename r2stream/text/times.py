"""Columns of any type as microseconds since the Unix epoch."""

import logging
import re
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from r2stream.errors import InputError
from r2stream.stats.jit import Floats, Ints, IntsOut, kernel
from r2stream.text import date_scan
from r2stream.text.buffers import (
    Mask,
    is_text,
    raw_values,
    text_array,
    text_buffers,
    to_arrow,
    valid_of,
    values_of,
)
from r2stream.text.durations import DAY_US
from r2stream.text.numbers import to_floats

log = logging.getLogger("r2stream")

NO_TIME = -(2**63)
# The years 1678 to 2261, which every dataframe library can hold.
MAX_TIME_US = 106_650 * DAY_US
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_UNIT_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_ORDERS = {"dmy": date_scan.DAY_FIRST, "mdy": date_scan.MONTH_FIRST, "ymd": date_scan.YEAR_FIRST}
_SPREADSHEET_EPOCH_DAY = 25_569


def now_us() -> int:
    return time.time_ns() // 1000


def format_time(time_us: int) -> str:
    return (EPOCH + timedelta(microseconds=time_us)).isoformat().replace("+00:00", "Z")


@kernel
def _scale_epochs(values: Ints, unit_ns: int, out: IntsOut) -> None:
    for row in range(len(values)):
        value, size = values[row], abs(values[row])
        # Without a unit, size tells: the years 1973 to 5138 in one unit overlap those in no other.
        unit = unit_ns or (
            10**9 if size < 10**11 else 10**6 if size < 10**14 else 10**3 if size < 10**17 else 1
        )
        if unit == 1:
            out[row] = value // 1000 if value != NO_TIME else NO_TIME
        else:
            scaled = float(value) * unit
            out[row] = value * (unit // 1000) if abs(scaled) <= MAX_TIME_US * 1000.0 else NO_TIME


@kernel
def all_in_range(times_us: Ints) -> bool:
    fits = True
    for row in range(len(times_us)):
        fits &= (times_us[row] >= -MAX_TIME_US) & (times_us[row] <= MAX_TIME_US)
    return fits


def scale_epochs(values: Ints, unit: str | None) -> Ints:
    out = np.empty(len(values), np.int64)
    _scale_epochs(values, _UNIT_NS.get(unit or "", 0), out)
    return out


def from_local(local_us: Ints, timezone: str, *, repeated: str = "earliest") -> Ints:
    """Wall-clock times in `timezone` as instants. One that a clock change skipped moves to its end."""
    if timezone == "UTC":
        return local_us
    import pyarrow.compute as pc

    naive = to_arrow(local_us, kind=pa.timestamp("us"))
    return values_of(pc.assume_timezone(naive, timezone, ambiguous=repeated, nonexistent="latest"), np.int64)


def to_local(times_us: Ints, timezone: str) -> Ints:
    import pyarrow.compute as pc

    return values_of(pc.local_timestamp(to_arrow(times_us, kind=pa.timestamp("us", timezone))), np.int64)


def check_timezone(timezone: str) -> str:
    try:
        ZoneInfo(timezone)
    except (KeyError, ValueError, OSError):
        raise InputError(f'unknown time zone "{timezone}". Use a name such as UTC or Europe/Berlin') from None
    return timezone


def _normal_format(time_format: str | None) -> str | None:
    if time_format is None or time_format in (*_UNIT_NS, *_ORDERS, "excel"):
        return time_format
    # Of a strptime pattern only the order matters; the reader takes any separators and clock.
    order = "".join(re.findall(r"%([dmbByY])", time_format)).lower().replace("b", "m")
    if order not in _ORDERS:
        raise InputError(f'unknown --time-format "{time_format}". Use dmy, mdy, ymd, s, ms, us, ns or excel')
    return order


class TimeReader:
    """Reads one time field. With `may_stop`, it settles the spelling from the first values that show it.

    Without, as on a topic, where one message must not end the run, a doubtful value is unreadable.
    """

    def __init__(
        self, timezone: str = "UTC", time_format: str | None = None, *, may_stop: bool = True
    ) -> None:
        self._timezone = timezone
        self._format = _normal_format(time_format)
        self._may_stop = may_stop
        self._numbers_checked = self._format is not None or not may_stop
        self._warned = False

    def read(self, column: pa.Array, name: str) -> Ints:
        """A null, unreadable or out-of-range time becomes `NO_TIME`."""
        kind = column.type
        if pa.types.is_dictionary(kind):
            return self.read(column.dictionary_decode(), name)
        if pa.types.is_date(kind):
            return self.read(column.cast(pa.timestamp("ms")), name)
        if pa.types.is_timestamp(kind):
            times = values_of(column, np.int64)
            if kind.unit != "us" or not all_in_range(times):
                times = scale_epochs(times, kind.unit)
            if kind.tz is None and self._timezone != "UTC":
                times = self._localize(times, valid_of(column))
        elif is_text(kind):
            times = self._read_text(column, name)
        elif pa.types.is_integer(kind) and self._format == "ymd":
            times = self._read_text(column.cast(pa.large_string()), name)
        elif pa.types.is_integer(kind):
            times = self._read_numbers(values_of(column.cast(pa.int64(), safe=False), np.int64), name)
        elif pa.types.is_floating(kind) or pa.types.is_decimal(kind) or kind == pa.null():
            times = self._read_numbers(to_floats(column, name), name)
        else:
            raise InputError(f"{name} holds {kind}, not times")
        return np.where(valid_of(column), times, NO_TIME) if column.null_count else times

    def _localize(self, times: Ints, is_local: Mask) -> Ints:
        rows = is_local & (times != NO_TIME)
        local, times = times[rows], times.copy()
        times[rows] = from_local(local, self._timezone)
        if not self._warned and (from_local(local, self._timezone, repeated="latest") != times[rows]).any():
            self._warned = True
            log.warning(
                "some times fall in an hour that %s repeats; they count in its first pass", self._timezone
            )
        return times

    def _read_numbers(self, values: Ints | Floats, name: str) -> Ints:
        if not self._numbers_checked and len(values):
            self._refuse_disguised_dates(values, name)
            self._numbers_checked = True
        if self._format == "excel":
            local = _round_times((values - _SPREADSHEET_EPOCH_DAY) * 86_400e3, 1000)
            return self._localize(local, local != NO_TIME)
        if values.dtype == np.int64:
            return scale_epochs(values.view(np.int64), self._format)
        size = np.abs(values)
        guessed = np.select([size < 1e11, size < 1e14, size < 1e17], [1e6, 1e3, 1.0], 1e-3)
        return _round_times(
            values * (_UNIT_NS[self._format] / 1e3 if self._format in _UNIT_NS else guessed), 1
        )

    @staticmethod
    def _refuse_disguised_dates(values: Ints | Floats, name: str) -> None:
        low, high = values.min(), values.max()
        if any(19_000_101 * scale <= low and high <= 21_001_232 * scale for scale in (1, 10**6)):
            fix = "a date. Try --time-format ymd"
        elif low >= 32_874 and high <= 54_789:  # 1990 to 2050
            fix = "a spreadsheet's day number. Try --time-format excel"
        else:
            return
        raise InputError(f"{low} in {name} could be an epoch time or {fix}, or --time-format s")

    def _read_text(self, text: pa.Array, name: str) -> Ints:
        offsets, data = text_buffers(text)

        def scan(order: int) -> tuple[Ints, NDArray[np.uint8]]:
            times, kinds = np.empty(len(text), np.int64), np.empty(len(text), np.uint8)
            date_scan.scan_times(offsets, data, order, times, kinds)
            return times, kinds

        times, kinds = scan(_ORDERS.get(self._format or "", date_scan.UNKNOWN_ORDER))
        if self._format is None and self._may_stop and not kinds.all():
            as_dmy, as_mdy = (scan(_ORDERS[order])[1] > kinds for order in ("dmy", "mdy"))
            if as_dmy.any() or as_mdy.any():
                self._format = _proven_order(text, as_dmy, as_mdy, name)
                times, kinds = scan(_ORDERS[self._format])
        is_integer, is_decimal = kinds == date_scan.INTEGER, kinds == date_scan.DECIMAL
        if is_integer.all():
            return self._read_numbers(times, name)
        times[(kinds == date_scan.UNREADABLE) | (~is_integer & (np.abs(times) > MAX_TIME_US))] = NO_TIME
        times[is_integer] = self._read_numbers(times[is_integer], name)
        if is_decimal.any():
            decimals = text.filter(to_arrow(is_decimal))
            mark = "," if b"," in (raw_values(decimals[:1])[0] or b"") else None
            times[is_decimal] = self._read_numbers(to_floats(decimals, name, mark), name)
        return times if self._timezone == "UTC" else self._localize(times, kinds == date_scan.LOCAL)


def _round_times(ticks: NDArray[np.floating], tick_us: int) -> Ints:
    fits = np.abs(ticks) <= MAX_TIME_US / tick_us
    return np.where(fits, np.rint(np.where(fits, ticks, 0)).astype(np.int64) * tick_us, NO_TIME)


def _proven_order(text: pa.Array, as_dmy: Mask, as_mdy: Mask, name: str) -> str:
    only_dmy, only_mdy = (as_dmy & ~as_mdy).any(), (as_mdy & ~as_dmy).any()
    if only_dmy != only_mdy:
        return "dmy" if only_dmy else "mdy"
    example = text[int(np.argmax(as_dmy | as_mdy))]
    doubt = "mixes day-first and month-first dates" if only_dmy else "could put the day or the month first"
    raise InputError(f'{name} {doubt}, as in "{example}". Try --time-format dmy or --time-format mdy')


def parse_time(value: str | float | datetime, name: str, timezone: str = "UTC") -> int:
    """One time, such as a flag's."""
    time_us = int(TimeReader(timezone).read(text_array([str(value)]), name)[0])
    if time_us == NO_TIME:
        raise InputError(
            f"{name} {value!r:.60} is not a time. Write it as 2024-01-31 or 2024-01-31T08:00:00Z"
        )
    return time_us
