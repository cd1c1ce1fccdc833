"""Times in text: the usual spellings, spans, strptime patterns, and a time of day."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from r2stream.jit import Bytes, Ints
from r2stream.text import buffers, date_scan
from r2stream.text.buffers import take, text_array, text_buffers, to_text, true_of, valid_of, values_of
from r2stream.text.date_scan import LOCAL, UNREADABLE, ZONED
from r2stream.text.durations import DAY_US, HOUR_US
from r2stream.text.epochs import MAX_TIME_US, NO_TIME

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

# Each with a quick test for text that may hold it.
_SPANS = {
    r"^(?P<start>.+?)(?: +(?:-|to) +| *(?:–|—) *)(?P<end>.+)$": (b" - ", b" to ", "–".encode(), "—".encode()),
    r"^(?P<start>\s*\d{4}-[^/]+)/(?P<end>.+)$": (b"/",),
    r"(?i)^(?P<start>.+ [\d:]+(?: ?[ap]m)?)-(?P<end>[\d:]+ ?[ap]m)\s*$": (b"m", b"M"),
}
_CLOCK = r"(?i)^\d\d?(:\d\d){0,2}( ?[ap]m)?\s*$"
_TWELVE_HOUR_CLOCK = r"(?i)(?:^|[ T])(?P<clock>\d\d?(?::\d\d){0,2} ?[ap]m)\s*$"
_SAMPLE_TIME = datetime(2026, 11, 23, 14, 35, 46, 123456, UTC)
# Arrow's strptime is the C library's, which lacks or ignores the others.
_ARROW_DIRECTIVES = set("YymdjbBaAHIMSpz%")

# Each value, and which of `date_scan`'s kinds it is.
Scanned = tuple[Ints, Bytes]


def _as_bytes(text: pa.Array) -> pa.Array:
    """Regular expressions stop at bad UTF-8 in a string, and not in bytes."""
    return text.cast(pa.large_binary())


def _scan_plain(text: pa.Array, order: int) -> Scanned:
    values, kinds = np.empty(len(text), np.int64), np.empty(len(text), np.uint8)
    date_scan.scan_times(*text_buffers(text), order, values, kinds)
    if text.null_count:
        kinds[~valid_of(text)] = UNREADABLE
    return values, kinds


def _in_half_of_day(starts_us: Ints, starts: pa.Array, ends: pa.Array) -> Ints:
    """In "1:00 - 2:00 PM", the start is the last 1:00 before the end."""
    import pyarrow.compute as pc

    (end_clocks,) = pc.extract_regex(ends, _TWELVE_HOUR_CLOCK).flatten()
    clocks_us = starts_us % DAY_US
    is_open = valid_of(end_clocks) & (clocks_us >= HOUR_US) & (clocks_us < 13 * HOUR_US)
    if not is_open.any():
        return starts_us
    ends_us, end_kinds = _scan_plain(clocks_as_times(end_clocks), date_scan.UNKNOWN_ORDER)
    is_open &= (end_kinds == LOCAL) & true_of(pc.match_substring_regex(starts, r" \d\d?(:\d\d)*$"))
    lengths_us = (ends_us - clocks_us - 1) % (12 * HOUR_US) + 1
    return np.where(is_open, starts_us - clocks_us + (ends_us - lengths_us) % DAY_US, starts_us)


def scan(text: pa.Array, order: int) -> Scanned:
    """A span, "start - end", is its start."""
    values, kinds = _scan_plain(text, order)
    for span, signs in _SPANS.items():
        if kinds.all():
            break
        offsets, data = text_buffers(text)
        rows = np.flatnonzero((kinds == UNREADABLE) & (offsets[1:] > offsets[:-1]))
        unread = data[offsets[rows[0]] : offsets[rows[-1] + 1]].tobytes() if len(rows) else b""
        if not any(sign in unread for sign in signs):
            continue
        import pyarrow.compute as pc

        starts, ends = pc.extract_regex(_as_bytes(take(text, rows)), span).flatten()
        start_values, start_kinds = _scan_plain(starts, order)
        # An end that is anything else, such as "09:00 PST", may say how the start is meant.
        fits = _scan_plain(ends, order)[1] == start_kinds
        if not fits.all():
            fits |= true_of(pc.match_substring_regex(ends, _CLOCK))
        fits &= start_kinds >= LOCAL
        values[rows[fits]] = _in_half_of_day(start_values, starts, ends)[fits]
        kinds[rows[fits]] = start_kinds[fits]
    return values, kinds


def _without_zero_fraction(text: pa.Array) -> pa.Array:
    """pandas writes whole numbers as 8.0 in a column that has a gap."""
    import pyarrow.compute as pc

    return pc.replace_substring_regex(_as_bytes(text), r"^\s*(\d+)(?:\.0+)?\s*$", r"\1")


def clocks_as_times(text: pa.Array) -> pa.Array:
    """An hour (0 to 24) or a time of day, on the day whose midnight is time zero. Anything else is null."""
    import pyarrow.compute as pc

    text = _without_zero_fraction(text)
    is_clock = true_of(pc.match_substring_regex(text, r"^\s*\d"))
    return to_text(*text_buffers(pc.replace_substring_regex(text, r"^\s*(\d)", r"1970-01-01 \1")), is_clock)


class Pattern:
    """A strptime pattern. Raises ValueError unless it has a year, and reads back what it writes."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        directives = set(re.findall("%(.)", pattern))
        written = _SAMPLE_TIME.strftime(pattern)
        # strptime wants a day with an ISO week, so one that has none is given its Monday.
        self._lacks_weekday = "V" in directives and not directives & set("uwaA")
        try:
            read_back = self._strptime(written, pattern).replace(tzinfo=UTC)
        except re.error:  # A directive is given twice.
            raise ValueError(pattern) from None
        if not directives & set("YyG") or read_back.strftime(pattern) != written:
            raise ValueError(pattern)
        self.is_fast = directives <= _ARROW_DIRECTIVES
        self.digits = len(written) if written.isdecimal() else 0
        self._kind = ZONED if re.search("%z|Z|UTC|GMT", pattern) else LOCAL

    def scan(self, text: pa.Array) -> Scanned:
        if self.digits:
            text = self._at_full_width(text)
        values = self._read(text, self._pattern)
        unread = np.flatnonzero((values == NO_TIME) & valid_of(text))
        if len(unread) and "%H" in self._pattern:
            days = self._read(take(text, unread), self._pattern.replace("%H", "24"))
            values[unread] = np.where((days != NO_TIME) & (days % DAY_US == 0), days + DAY_US, NO_TIME)
        fits = (values >= -MAX_TIME_US) & (values <= MAX_TIME_US)
        return values, np.where(fits, self._kind, UNREADABLE).astype(np.uint8)

    def _read(self, text: pa.Array, pattern: str) -> Ints:
        import pyarrow.compute as pc

        if self.is_fast:
            strings = to_text(*text_buffers(text), valid_of(text))
            times = pc.strptime(pc.ascii_trim_whitespace(strings), pattern, "us", error_is_null=True)
            return np.where(valid_of(times), values_of(times, np.int64), NO_TIME)
        encoded = _as_bytes(text).dictionary_encode(null_encoding="encode")
        distinct = [self._parse(each, pattern) for each in buffers.raw_values(encoded.dictionary)]
        return np.array(distinct, np.int64).take(values_of(encoded.indices, np.int32))

    def _at_full_width(self, text: pa.Array) -> pa.Array:
        """As a number, 01032026 loses its zero, and strptime would read 10 March."""
        import pyarrow.compute as pc

        text = _without_zero_fraction(text)
        padded = pc.ascii_lpad(to_text(*text_buffers(text)), self.digits, "0")
        lacking = self.digits - np.diff(text_buffers(text)[0])
        fits = valid_of(text) & (lacking >= 0) & (lacking <= 1)
        return to_text(*text_buffers(padded), fits) if len(text) else text_array([])

    def _strptime(self, text: str, pattern: str) -> datetime:
        if self._lacks_weekday:
            return datetime.strptime(f"{text} 1", f"{pattern} %u")
        return datetime.strptime(text, pattern)

    def _parse(self, value: bytes | None, pattern: str) -> int:
        with suppress(ValueError, OverflowError):
            time = self._strptime((value or b"").decode().strip(), pattern)
            return (time.replace(tzinfo=time.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)
        return NO_TIME
