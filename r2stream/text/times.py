"""Columns of any type as microseconds since the Unix epoch."""

import re
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from r2stream.errors import InputError, log
from r2stream.jit import Bytes, Ints
from r2stream.text import buffers, date_scan, epochs, time_proofs, time_text
from r2stream.text.buffers import Mask, struct_member, take, text_buffers, to_arrow, valid_of, values_of
from r2stream.text.date_scan import DECIMAL, INTEGER, LOCAL, UNREADABLE
from r2stream.text.epochs import MAX_TIME_US as MAX_TIME_US
from r2stream.text.epochs import NO_TIME as NO_TIME
from r2stream.text.epochs import UNIT_NS, Numbers, scale_epochs
from r2stream.text.epochs import all_in_range as all_in_range
from r2stream.text.epochs import now_us as now_us
from r2stream.text.fingerprints import as_text
from r2stream.text.frame_types import is_period, period_starts
from r2stream.text.numbers import to_floats
from r2stream.text.time_text import EPOCH as EPOCH
from r2stream.text.time_text import Pattern, Scanned

# The members of a struct that holds a time in two parts.
DATE_AND_CLOCK = ["the date", "the time of day"]
# Any number is an epoch time, in the unit that its size tells.
ANY_EPOCH = "epoch"
# With this settled, each number is judged alone, and a doubtful one is unreadable.
TIMES_ONE_BY_ONE = {"times": "dates"}
# With this settled, 08:00-09:00 is never a span.
DASH_IS_OFFSET = {"dash": "offset"}

_ORDERS = {"dmy": date_scan.DAY_FIRST, "mdy": date_scan.MONTH_FIRST, "ymd": date_scan.YEAR_FIRST}
# The number that each count of days gives to 1970-01-01.
_DAY_COUNTS = {"days": 0, "excel": 25_569}
_NUMBER_FORMATS = (*UNIT_NS, *_DAY_COUNTS, ANY_EPOCH)
_POINT, _COMMA = b".,"


def format_time(time_us: int) -> str:
    return (EPOCH + timedelta(microseconds=time_us)).isoformat().replace("+00:00", "Z")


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
    except KeyError, ValueError, OSError:
        raise InputError(f'unknown time zone "{timezone}". Use a name such as UTC or Europe/Berlin') from None
    return timezone


class _Format(NamedTuple):
    numbers: str | None = None
    order: str | None = None
    pattern: Pattern | None = None
    # The pattern has its day, month and year in an order that the usual spellings would misread.
    is_odd: bool = False


def _parse_format(time_format: str | None) -> _Format:
    if time_format is None or time_format in _NUMBER_FORMATS:
        return _Format(numbers=time_format)
    if time_format in _ORDERS:
        return _Format(order=time_format)
    parts = "".join(re.findall(r"%([dmbByY])", time_format)).lower().replace("b", "m")
    order = parts if parts in _ORDERS else None
    with suppress(ValueError):
        return _Format(None, order, Pattern(time_format), is_odd=len(parts) == 3 and not order)
    if order:
        return _Format(order=order)
    raise InputError(
        f'unknown --time-format "{time_format}". Use {", ".join((*_ORDERS, *_NUMBER_FORMATS))}, '
        'or a strptime pattern with a year, such as "%Y%m". ISO weeks are "%G-W%V"'
    )


class _Read(NamedTuple):
    times: Ints
    # Which are wall-clock times, still to be placed in the zone.
    is_local: Mask | bool


class TimeReader:
    """Reads one time field. With `may_stop`, it settles the spelling from the first values that show it.

    Without, as on a topic, where one message must not end the run, each value is read alone, and a
    doubtful one is unreadable.
    """

    def __init__(
        self, timezone: str = "UTC", time_format: str | None = None, *, may_stop: bool = True
    ) -> None:
        self._timezone = timezone
        self._format = _parse_format(time_format)
        self._may_stop = may_stop
        self._settled: dict[str, str] = {}
        self._warned = False

    def read(self, column: pa.Array, name: str, settled: dict[str, str] | None = None) -> Ints:
        """A null, unreadable or out-of-range time becomes `NO_TIME`.

        `settled` has what the source's earlier values proved, and gains what these do.
        """
        settled = self._settled if settled is None else settled
        if pa.types.is_struct(column.type) and column.type.names == DATE_AND_CLOCK:
            dates, clocks = struct_member(column, 0), struct_member(column, 1)
            times, is_local = self._add_clocks(self._read(dates, name, settled), clocks, name, settled)
        else:
            times, is_local = self._read(column, name, settled)
        return times if self._timezone == "UTC" or is_local is False else self._localize(times, is_local)

    def _read(self, column: pa.Array, name: str, settled: dict[str, str]) -> _Read:
        kind = column.type
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
        if pa.types.is_dictionary(kind):
            return self._read(column.dictionary_decode(), name, settled)
        if is_period(kind):
            return self._read(period_starts(column, name), name, settled)
        if pa.types.is_date(kind):
            return self._read(column.cast(pa.timestamp("ms")), name, settled)
        if buffers.is_text(kind) or (is_number and self._numbers_are_dates):
            return self._read_text(as_text(column, name), name, settled)
        if pa.types.is_timestamp(kind):
            times, is_local = values_of(column, np.int64), kind.tz is None
            if kind.unit != "us" or not all_in_range(times):
                times = scale_epochs(times, kind.unit)
        elif is_number or kind == pa.null():
            if pa.types.is_integer(kind):
                values: Numbers = values_of(column.cast(pa.int64(), safe=False), np.int64)
            else:
                values = to_floats(column, name)
            self._settle_kind(values[valid_of(column)] if column.null_count else values, 0, name, settled)
            times = self._read_numbers(values, settled)
            is_local = self._format.numbers in _DAY_COUNTS
        else:
            raise InputError(f"{name} holds {kind}, not times")
        return _Read(np.where(valid_of(column), times, NO_TIME) if column.null_count else times, is_local)

    @property
    def _numbers_are_dates(self) -> bool:
        return self._format.order == "ymd" or bool(self._format.pattern and self._format.pattern.digits)

    def _add_clocks(self, dates: _Read, clocks: pa.Array, name: str, settled: dict[str, str]) -> _Read:
        if pa.types.is_duration(clocks.type):
            clock_us = scale_epochs(values_of(clocks, np.int64), clocks.type.unit)
            kinds = np.where(valid_of(clocks) & (clock_us != NO_TIME), LOCAL, UNREADABLE)
        else:
            text = time_text.clocks_as_times(as_text(clocks, name))
            clock_us, kinds, _ = self._scan_in_order(text, date_scan.UNKNOWN_ORDER, name, settled)
        fits = (dates.times != NO_TIME) & (kinds != UNREADABLE)
        days = np.where(fits, dates.times, 0)
        if self._timezone != "UTC":
            days = np.where(dates.is_local, days, to_local(days, self._timezone))
        times = days + np.where(fits, clock_us, 0)
        return _Read(np.where(fits & (np.abs(times) <= MAX_TIME_US), times, NO_TIME), kinds == LOCAL)

    def _localize(self, times: Ints, is_local: Mask | bool) -> Ints:
        rows = is_local & (times != NO_TIME)
        local, times = times[rows], times.copy()
        times[rows] = from_local(local, self._timezone)
        if not self._warned and (from_local(local, self._timezone, repeated="latest") != times[rows]).any():
            self._warned = True
            zone = self._timezone
            log.warning("some times fall in an hour that %s repeats; they count in its first pass", zone)
        return times

    def _settle_kind(self, numbers: Numbers, dates: int, name: str, settled: dict[str, str]) -> None:
        """`dates` is how many of the column's other values were read as dates."""
        is_open = self._may_stop and not self._format.numbers and "times" not in settled
        if is_open and (kind := time_proofs.proven_kind(numbers, dates, name)):
            settled["times"] = kind

    def _read_numbers(self, values: Numbers, settled: dict[str, str]) -> Ints:
        unit = self._format.numbers
        if unit in _DAY_COUNTS:
            return epochs.round_times((values.astype(np.float64) - _DAY_COUNTS[unit]) * 86_400e3, 1000)
        times = scale_epochs(values, unit)
        if unit is None:
            may_be_dates = settled.get("times") != "epoch"
            times[epochs.doubtful_rows(values, times, may_be_dates=may_be_dates)] = NO_TIME
        return times

    def _scan_in_order(
        self, text: pa.Array, order: int, name: str, settled: dict[str, str]
    ) -> tuple[Ints, Bytes, pa.Array | None]:
        """Also gives the values that are still unread, if any."""
        times, kinds = time_text.scan(text, order)
        if kinds.all():
            return times, kinds, None
        rows = np.flatnonzero((kinds == UNREADABLE) & (np.diff(text_buffers(text)[0]) > 0))
        if not len(rows):
            return times, kinds, None
        unread = take(text, rows)
        may_stop = self._may_stop and len(rows) > int(np.count_nonzero(kinds))
        if (plain := time_proofs.with_plain_dashes(unread, name, settled, may_stop=may_stop)) is not None:
            times[rows], kinds[rows] = time_text.scan(plain, order)
            unread = take(plain, np.flatnonzero(kinds[rows] == UNREADABLE))
        return times, kinds, unread if len(unread) else None

    def _scan_usual(self, text: pa.Array, name: str, settled: dict[str, str]) -> Scanned:
        order = self._format.order or settled.get("date_order")
        code = _ORDERS.get(order or "", date_scan.UNKNOWN_ORDER)
        times, kinds, unread = self._scan_in_order(text, code, name, settled)
        if order is None and self._may_stop and unread is not None:
            if proven := time_proofs.proven_order(unread, name):
                settled.setdefault("date_order", proven)
                return self._scan_usual(text, name, settled)
            if "times" not in settled and not self._format.pattern and len(unread) > np.count_nonzero(kinds):
                time_proofs.refuse_known_patterns(unread, name)
        kinds[(kinds >= LOCAL) & (np.abs(times) > MAX_TIME_US)] = UNREADABLE
        if self._numbers_are_dates:
            kinds[kinds < LOCAL] = UNREADABLE
        return times, kinds

    def _scan(self, text: pa.Array, name: str, settled: dict[str, str]) -> Scanned:
        """What a pattern does not fit is read in the usual spellings, as the other side's times may be."""
        pattern = self._format.pattern
        if pattern is None:
            return self._scan_usual(text, name, settled)
        if self._format.is_odd:
            return pattern.scan(text)
        scans = [pattern.scan, lambda rest: self._scan_usual(rest, name, settled)]
        first, second = scans if pattern.is_fast or not self._format.order else reversed(scans)
        times, kinds = first(text)
        rest = np.flatnonzero(kinds == UNREADABLE)
        if len(rest):
            times[rest], kinds[rest] = second(take(text, rest))
        return times, kinds

    def _read_text(self, text: pa.Array, name: str, settled: dict[str, str]) -> _Read:
        times, kinds = self._scan(text, name, settled)
        counts_days = self._format.numbers in _DAY_COUNTS
        is_integer = kinds == INTEGER
        if is_integer.all():
            self._settle_kind(times, 0, name, settled)
            return _Read(self._read_numbers(times, settled), counts_days)
        is_decimal = kinds == DECIMAL
        is_number = is_integer | is_decimal
        integers = times[is_integer]
        decimals = _decimals(text, is_decimal, name) if is_decimal.any() else np.empty(0)
        numbers = np.concatenate([integers, decimals]) if len(decimals) else integers
        self._settle_kind(numbers, int(np.count_nonzero(kinds >= LOCAL)), name, settled)
        times[kinds == UNREADABLE] = NO_TIME
        for rows, values in ((is_integer, integers), (is_decimal, decimals)):
            if len(values):
                times[rows] = self._read_numbers(values, settled)
        return _Read(times, (kinds == LOCAL) | (is_number & counts_days))


def _decimals(text: pa.Array, rows: Mask, name: str) -> Numbers:
    """Each has one mark at most, which is either."""
    offsets, data = text_buffers(take(text, np.flatnonzero(rows)))
    return to_floats(buffers.to_text(offsets, np.where(data == _COMMA, np.uint8(_POINT), data)), name)


def parse_time(
    value: str | float | datetime, name: str, timezone: str = "UTC", time_format: str | None = None
) -> int:
    """One time, such as a flag's. A small number is seconds, unless it looks like a date.

    `time_format` is that of the rows. Where they count in seconds, every number does.
    """
    text, time_us = buffers.text_array([str(value)]), NO_TIME
    with suppress(InputError):
        time_us = int(TimeReader(timezone, ANY_EPOCH).read(text, name, dict(DASH_IS_OFFSET))[0])
    number, times = to_floats(text, name), np.array([time_us])
    is_in_doubt = time_format not in ("s", ANY_EPOCH) and np.isfinite(number[0])
    is_in_doubt = is_in_doubt and len(epochs.doubtful_rows(number, times, may_be_dates=True)) > 0
    if is_in_doubt and epochs.likely_format(number):
        time_us = NO_TIME
    if time_us == NO_TIME:
        advice = "Write it as 2024-01-31 or 2024-01-31T08:00:00Z"
        raise InputError(f"{name} {value!r:.60} is not a time. {advice}")
    return time_us
