"""A compiled reader for dates and times as people and programs write them.

Arrow's parsers take one spelling a column, and fail the whole column on one bad value.
"""

import numpy as np

from r2stream.jit import Bytes, BytesOut, Ints, IntsOut, at, helper, inline, kernel
from r2stream.text.scanning import is_digit, read_digits, skip_digits, trim

# What a value turned out to be.
UNREADABLE, INTEGER, DECIMAL, LOCAL, ZONED = range(5)
# The order of a date that is all digits and does not start with a four-digit year.
UNKNOWN_ORDER, DAY_FIRST, MONTH_FIRST, YEAR_FIRST = range(4)

_COLON, _POINT, _COMMA, _PLUS, _MINUS, _SLASH, _SPACE, _BRACKET, _UPPER_T, _UPPER_Z = b":.,+-/ [TZ"
_MICROS_PER_DIGIT = 10 ** np.arange(6, -1, -1)


def _key(word: str) -> int:
    return int.from_bytes(word.encode())


_MONTHS = tuple(
    map(_key, ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"))
)
_IGNORED = tuple(
    map(_key, ("mon", "tue", "wed", "thu", "fri", "sat", "sun", "t", "st", "nd", "rd", "th", "at"))
)
_UTC = tuple(map(_key, ("z", "utc", "gmt")))
_AM, _PM = _key("am"), _key("pm")
_MONTH_DAYS = np.array([31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_DAYS_BEFORE_MONTH = np.cumsum(_MONTH_DAYS) - _MONTH_DAYS


@inline
def _digits(data: Bytes, position: int, stop: int) -> tuple[int, int]:
    return read_digits(data, position, stop, 0)


@inline
def _two_digits(data: Bytes, position: int) -> int:
    tens, ones = at(data, position), at(data, position + 1)
    return int((tens - 48) * 10 + (ones - 48)) if is_digit(tens) & is_digit(ones) else -1_000_000


@inline
def _is_before_digit(data: Bytes, position: int, stop: int, byte: int) -> bool:
    return bool(position + 1 < stop and at(data, position) == byte and is_digit(at(data, position + 1)))


@inline
def _epoch_day(year: int, month: int, day: int) -> tuple[int, bool]:
    if not (1 <= year <= 9999 and 1 <= month <= 12):
        return 0, False
    leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    past = year - 1
    days = past * 365 + past // 4 - past // 100 + past // 400 - 719_162
    days += _DAYS_BEFORE_MONTH[month - 1] + (leap and month > 2) + day - 1
    return days, 1 <= day <= _MONTH_DAYS[month - 1] + (leap and month == 2)


@inline
def _clock(data: Bytes, position: int, stop: int) -> tuple[int, int]:
    """Microseconds in ":MM", ":MM:SS" or ":MM:SS.fff", or -1; and where that ends."""
    minute = _two_digits(data, position + 1) if position + 3 <= stop else -1
    second = micros = 0
    end = position + 3
    if end + 3 <= stop and at(data, end) == _COLON:
        second, end = _two_digits(data, end + 1), end + 3
        if _is_before_digit(data, end, stop, _POINT) or _is_before_digit(data, end, stop, _COMMA):
            micros, last = _digits(data, end + 1, min(end + 7, stop))
            micros, end = micros * at(_MICROS_PER_DIGIT, last - end - 1), skip_digits(data, last, stop)
    fits = 0 <= minute < 60 and 0 <= second <= 60 and not (end < stop and is_digit(at(data, end)))
    return (minute * 60 + min(second, 59)) * 1_000_000 + micros if fits else -1, end


@inline
def _offset(data: Bytes, position: int, stop: int) -> tuple[int, int]:
    """Minutes in "+1", "+01", "+0100" or "+01:00"; and where that ends, or -1."""
    value, end = _digits(data, position + 1, stop)
    length = end - position - 1
    hours, minutes = (value // 100, value % 100) if length == 4 else (value, 0)
    if length == 2 and _is_before_digit(data, end, stop, _COLON):
        minutes, end = _digits(data, end + 1, stop)
    is_in_range = 0 <= minutes < 60 and hours * 60 + minutes <= 18 * 60
    fits = (length == 1 or length == 2 or length == 4) and is_in_range
    return (hours * 60 + minutes) * (1 if at(data, position) == _PLUS else -1), end if fits else -1


@inline
def _may_be_span(data: Bytes, hour_at: int, end: int, stop: int) -> bool:
    """08:00-09:00 and 08-09 may be spans or have a zone's offset. With ISO's T, or seconds, it is an offset."""
    if end - hour_at > 5 or not _is_before_digit(data, end, stop, _MINUS):
        return False
    return bool(at(data, hour_at - 1) != _UPPER_T and skip_digits(data, end + 1, stop) <= end + 3)


@inline
def _read_iso(data: Bytes, start: int, stop: int) -> tuple[int, int]:
    """A short cut for 2024-01-31T08:00…, with or without a Z or an offset."""
    has_form = stop - start >= 16 and (at(data, start + 4) == _MINUS) & (at(data, start + 7) == _MINUS) & (
        at(data, start + 13) == _COLON
    ) & ((at(data, start + 10) == _UPPER_T) | (at(data, start + 10) == _SPACE))
    if not has_form:
        return 0, UNREADABLE
    year, hour = _two_digits(data, start) * 100 + _two_digits(data, start + 2), _two_digits(data, start + 11)
    days, exists = _epoch_day(year, _two_digits(data, start + 5), _two_digits(data, start + 8))
    clock_us, end = _clock(data, start + 13, stop)
    kind, zone_minutes = LOCAL, 0
    if end < stop and at(data, end) == _UPPER_Z:
        kind, end = ZONED, end + 1
    elif end < stop and (at(data, end) == _PLUS or at(data, end) == _MINUS):
        if _may_be_span(data, start + 11, end, stop):
            return 0, UNREADABLE
        zone_minutes, end = _offset(data, end, stop)
        kind = ZONED
    fits = exists and 0 <= hour < 24 and clock_us >= 0 and end == stop
    return ((days * 24 + hour) * 60 - zone_minutes) * 60_000_000 + clock_us, kind if fits else UNREADABLE


@inline
def _arrange(parts: tuple[int, int, int], year_at: int, month_at: int, order: int) -> tuple[int, int, int]:
    """Year, month and day, given where a four-digit year and a month's name stood."""
    first, second, third = parts
    if year_at == 0 or (order == YEAR_FIRST and year_at < 0):
        year, month, day = first, second, third
    elif year_at == 1:
        return 0, 0, 0
    elif month_at == 0 or (month_at < 0 and order == MONTH_FIRST):
        year, month, day = third, first, second
    elif month_at == 1 or (month_at < 0 and order == DAY_FIRST):
        year, month, day = third, second, first
    else:
        return 0, 0, 0
    return year if year_at >= 0 else year + (2000 if year < 69 else 1900), month, day


@helper
def _read_date(data: Bytes, position: int, stop: int, order: int) -> tuple[int, int]:
    parts, count, year_at, month_at = (0, 0, 0), 0, -1, -1
    hour, clock_us, zone_minutes, kind = -1, 0, 0, LOCAL
    while position < stop:
        byte = at(data, position)
        if is_digit(byte):
            value, end = _digits(data, position, stop)
            length = end - position
            if hour < 0 and length <= 2 and _is_before_digit(data, end, stop, _COLON):
                hour = value
                clock_us, end = _clock(data, end, stop)
                if count and _may_be_span(data, position, end, stop):
                    return 0, UNREADABLE
            elif count == 0 and length == 8:
                parts, count, year_at = (value // 10_000, value // 100 % 100, value % 100), 3, 0
            elif count == 3 and hour < 0 and length == 6 and value // 100 % 100 < 60 and value % 100 < 60:
                hour, clock_us = value // 10_000, (value // 100 % 100 * 60 + value % 100) * 1_000_000
            elif count == 3 and hour < 0 and length <= 2:
                hour = value
                if _may_be_span(data, position, end, stop):
                    return 0, UNREADABLE
            elif count < 3 and (length <= 2 or (length == 4 and year_at < 0)):
                year_at = count if length == 4 else year_at
                parts, count = (parts[1], parts[2], value), count + 1
            else:
                return 0, UNREADABLE
            position = end
        elif hour >= 0 and (byte == _PLUS or byte == _MINUS):
            zone_minutes, position = _offset(data, position, stop)
            if position < 0:
                return 0, UNREADABLE
            kind = ZONED
        elif byte == _MINUS or byte == _SPACE or byte == _SLASH or byte == _POINT or byte == _COMMA:
            position += 1
        elif 97 <= byte | 32 <= 122:
            word, start = 0, position
            while position < stop and 97 <= at(data, position) | 32 <= 122:
                word = word << 8 | at(data, position) | 32 if position - start < 3 else word
                position += 1
            if word in _UTC:
                kind = ZONED
            elif (word == _AM or word == _PM) and 1 <= hour <= 12 and kind == LOCAL:
                hour = hour % 12 + (12 if word == _PM else 0)
            elif word not in _IGNORED:
                month = 0
                for index in range(12):
                    month = index + 1 if word == _MONTHS[index] else month
                if month == 0 or count == 3:
                    return 0, UNREADABLE
                parts, month_at, count = (parts[1], parts[2], month), count, count + 1
        elif byte == _BRACKET and kind == ZONED:  # Java names the zone after its offset.
            break
        elif byte == _COLON and count == 3 and hour < 0:  # Web server logs
            position += 1
        else:
            return 0, UNREADABLE
    year, month, day = _arrange(parts, year_at, month_at, order)
    days, exists = _epoch_day(year, month, day)
    is_in_day = hour < 24 or (hour == 24 and clock_us == 0)  # 24:00 is the next midnight.
    if not (count == 3 and exists and clock_us >= 0 and is_in_day):
        return 0, UNREADABLE
    return ((days * 24 + max(hour, 0)) * 60 - zone_minutes) * 60_000_000 + clock_us, kind


@kernel
def scan_times(offsets: Ints, data: Bytes, order: int, values: IntsOut, kinds: BytesOut) -> None:
    """Each value as microseconds (`LOCAL`, `ZONED`) or as it stands (`INTEGER`)."""
    for row in range(len(values)):
        start, stop = trim(data, offsets[row], offsets[row + 1])
        values[row], kinds[row] = _read_iso(data, start, stop)
        if kinds[row] != UNREADABLE:
            continue
        first_digit = start + (start < stop and at(data, start) == _MINUS)
        value, end = _digits(data, first_digit, stop)
        if end == stop and order != YEAR_FIRST:
            values[row] = value if first_digit == start else -value
            kinds[row] = INTEGER if 0 < end - first_digit <= 19 and value >= 0 else UNREADABLE
            continue
        if _is_before_digit(data, end, stop, _POINT) or _is_before_digit(data, end, stop, _COMMA):
            end = _digits(data, end + 1, stop)[1]
        if order != YEAR_FIRST and end > first_digit and (end == stop or at(data, end) | 32 == 101):
            values[row], kinds[row] = 0, DECIMAL
        else:
            values[row], kinds[row] = _read_date(data, start, stop, order)
