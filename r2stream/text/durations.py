"""Lengths of windows and delays, as users write them."""

import re
from datetime import timedelta
from numbers import Integral
from typing import NamedTuple

from r2stream.errors import InputError

SECOND_US = 1_000_000
MINUTE_US = 60 * SECOND_US
HOUR_US = 60 * MINUTE_US
DAY_US = 24 * HOUR_US
MAX_DURATION_US = 36_500 * DAY_US
MAX_ROWS = 10**15

WEEKS, MONTHS = "w", "mo"
MONTH_US = 2_629_746 * SECOND_US
_CALENDAR_US = {WEEKS: 7 * DAY_US, MONTHS: MONTH_US}
_IN_CALENDAR = re.compile(r"([1-9][0-9]{0,3}) ?(?:(w)(?:eeks?)?|(mo)(?:nths?)?)")
_SHORT_UNITS = {"d": DAY_US, "h": HOUR_US, "m": MINUTE_US, "s": SECOND_US, "ms": 1000, "us": 1}
_LONG_UNITS = {
    "week": 7 * DAY_US,
    "day": DAY_US,
    "hour": HOUR_US,
    "hr": HOUR_US,
    "minute": MINUTE_US,
    "min": MINUTE_US,
    "second": SECOND_US,
    "sec": SECOND_US,
}
_UNITS = _SHORT_UNITS | _LONG_UNITS | {f"{name}s": us for name, us in _LONG_UNITS.items()} | {"w": 7 * DAY_US}
_PART = r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?([a-z]{1,7}) ?"

Length = str | int | timedelta


class Span(NamedTuple):
    """A positive number of rows or of microseconds."""

    amount: int
    in_rows: bool
    # `WEEKS` or `MONTHS` for a length that follows the calendar. A month's amount is the mean one.
    calendar: str = ""

    def times(self, count: int) -> Span:
        return self._replace(amount=self.amount * count)

    def __str__(self) -> str:
        if self.calendar:
            return f"{self.amount // _CALENDAR_US[self.calendar]}{self.calendar}"
        return str(self.amount) if self.in_rows else format_duration(self.amount)


def parse_span(length: Length, name: str) -> Span:
    """`name` is the setting that an error should blame.

    >>> parse_span("1h30m", "window").amount, parse_span(500, "window").in_rows
    (5400000000, True)
    """
    span = None
    if isinstance(length, timedelta):
        span = Span(length // timedelta(microseconds=1), False)
    elif isinstance(length, Integral) and not isinstance(length, bool):
        span = Span(int(length), True)
    elif isinstance(length, str) and "M" not in length:  # 1M is a month to some and a minute to others.
        text = length.strip().lower()
        if re.fullmatch(r"[0-9]{1,18}", text):
            span = Span(int(text), True)
        elif re.fullmatch(f"(?:{_PART}){{1,6}}", text):
            parts = re.findall(_PART, text)
            if all(unit in _UNITS for _, unit in parts):
                span = Span(sum(round(float(count) * _UNITS[unit]) for count, unit in parts), False)
    if span is None:
        advice = "Write 30s, 5m, 1h, 14d, 2w, or a number of rows. A window or a step may also be 1mo"
        raise InputError(f"{name} {length!r:.60} is not a length. {advice}")
    if not 0 < span.amount <= (MAX_ROWS if span.in_rows else MAX_DURATION_US):
        raise InputError(f"{name} must be above zero and at most 100 years or 1e15 rows, not {length!r:.60}")
    return span


def parse_window(length: Length, name: str) -> Span:
    """Here whole weeks and months follow the calendar.

    >>> [str(parse_window(each, "window")) for each in ("2 weeks", "14d", "3mo")]
    ['2w', '14d', '3mo']
    """
    if isinstance(length, str) and (found := _IN_CALENDAR.fullmatch(length.strip().lower())):
        unit = found[2] or found[3]
        if (amount := int(found[1]) * _CALENDAR_US[unit]) <= MAX_DURATION_US:
            return Span(amount, False, unit)
    return parse_span(length, name)


def parse_duration(length: Length, name: str) -> int:
    """Microseconds."""
    span = parse_span(length, name)
    if span.in_rows:
        examples = f"{length}s, {length}m, {length}h or {length}d"
        raise InputError(f"{name} {length!r} needs a unit, as in {examples}")
    return span.amount


def format_duration(duration_us: int) -> str:
    unit = next(unit for unit, us in _SHORT_UNITS.items() if duration_us % us == 0)
    return f"{duration_us // _SHORT_UNITS[unit]}{unit}"
