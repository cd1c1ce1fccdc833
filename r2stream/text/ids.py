"""The ids by which labels find their predictions. Each value has one spelling, whose fingerprint is stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa

from r2stream.jit import Bytes, Ints, IntsOut, at, inline, kernel
from r2stream.text import buffers
from r2stream.text.buffers import (
    Mask,
    joined,
    take,
    text_array,
    text_buffers,
    to_arrow,
    true_of,
    valid_of,
    values_of,
)
from r2stream.text.fingerprints import Prints, as_text, fingerprints
from r2stream.text.frame_types import with_names
from r2stream.text.scanning import is_digit, skip_digits
from r2stream.text.times import DASH_IS_OFFSET, NO_TIME, TimeReader, from_local, to_local

_MINUS, _PLUS, _POINT, _ZERO, _LOWER_E, _UPPER_T = b"-+.0eT"
_SHOWN_BYTES = 200
# Only this form is a time: looser ones are also order numbers. A leap second would read as the one before.
_ISO = (
    r"^\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::[0-5]\d(?:\.\d{1,6}(?P<nanos>\d{0,3})0*)?)?"
    r"(?P<zone>Z| UTC|[+-]\d\d(?::?\d\d)?)?)?$"
)
_BASIC_ISO = r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)"
# With a point or a sign, unlike the hexadecimal 12e3.
_EXPONENT = r"^-?\d(?:\.\d+[eE][+-]?|[eE][+-])\d{1,3}$"


@inline
def _may_be_date(data: Bytes, start: int, stop: int) -> bool:
    if stop - start < 10:
        return False
    is_extended = at(data, start + 4) == _MINUS and at(data, start + 7) == _MINUS
    return bool(is_extended or (at(data, start + 8) == _UPPER_T and is_digit(at(data, start + 7))))


@inline
def _may_have_exponent(data: Bytes, start: int, stop: int) -> bool:
    if stop - start < 4:
        return False
    second = start + 1 + (at(data, start) == _MINUS)
    if at(data, second) != _POINT:
        is_signed = (at(data, second + 1) == _MINUS) | (at(data, second + 1) == _PLUS)
        return bool(is_signed & (at(data, second) | 32 == _LOWER_E))
    end = skip_digits(data, second + 1, stop)
    return bool(end < stop and at(data, end) | 32 == _LOWER_E)


@inline
def _end_of_whole(data: Bytes, start: int, stop: int) -> int:
    """Where the point is in "7.0" or "-7.000"; `stop` for any other text, such as "007.0" or "1.10"."""
    if stop - start < 3 or at(data, stop - 1) != _ZERO:
        return stop
    point = stop - 2
    while point > start and at(data, point) == _ZERO:
        point -= 1
    first = start + (at(data, start) == _MINUS)
    is_whole = at(data, point) == _POINT and is_digit(at(data, first))
    is_padded = at(data, first) == _ZERO and point > first + 1
    return point if is_whole and not is_padded and skip_digits(data, first, point) == point else stop


@kernel
def _survey(offsets: Ints, data: Bytes) -> tuple[bool, bool, bool]:
    """Whether any value is a whole number with a point, may have an exponent, or may be a date."""
    has_point = has_exponent = has_date = False
    for row in range(len(offsets) - 1):
        has_point |= _end_of_whole(data, offsets[row], offsets[row + 1]) != offsets[row + 1]
        has_exponent |= _may_have_exponent(data, offsets[row], offsets[row + 1])
        has_date |= _may_be_date(data, offsets[row], offsets[row + 1])
    return has_point, has_exponent, has_date


@kernel
def _cut_wholes(data: Bytes, starts: IntsOut, stops: IntsOut) -> None:
    for row in range(len(starts)):
        stop = _end_of_whole(data, starts[row], stops[row])
        if stop < stops[row] and at(data, starts[row]) == _MINUS and at(data, starts[row] + 1) == _ZERO:
            starts[row] += 1
        stops[row] = stop


def _instants(text: pa.Array, timezone: str) -> pa.Array:
    """ISO dates and times as the wall clock of `timezone` shows them, with no needless zeros."""
    import pyarrow.compute as pc

    coded = text.cast(pa.large_binary()).dictionary_encode()
    extended = pc.replace_substring_regex(coded.dictionary, _BASIC_ISO, r"\1-\2-\3T\4:\5:\6")
    parts = pc.extract_regex(extended, _ISO)
    is_iso = valid_of(parts)
    if not is_iso.any():
        return text
    iso = coded.dictionary.filter(to_arrow(is_iso)).cast(pa.large_string())
    nanos, zones = parts.filter(to_arrow(is_iso)).flatten()
    times = TimeReader(may_stop=False).read(iso, "the id", dict(DASH_IS_OFFSET))
    is_time = times != NO_TIME
    times = np.where(is_time, times, 0)
    stays_zoned = np.zeros(len(times), np.bool_)
    if timezone != "UTC":
        # Towards the wall clock, since the other way would merge the times that a clock change skips.
        local = to_local(times, timezone)
        is_zoned = values_of(pc.binary_length(zones), np.int64) > 0
        stays_zoned = is_zoned & (from_local(local, timezone) != times)  # The second pass of an hour.
        times = np.where(is_zoned & ~stays_zoned, local, times)
    nothing, zone_mark = text_array(["", "Z"])
    spelt = to_arrow(times, kind=pa.timestamp("us")).cast(pa.large_string())
    spelt = pc.binary_join_element_wise(spelt, nanos.cast(pa.large_string()), nothing)
    spelt = pc.ascii_rtrim(pc.ascii_rtrim(spelt, "0"), ".")
    zoned = pc.binary_join_element_wise(spelt, zone_mark, nothing)
    spelt = pc.if_else(to_arrow(stays_zoned), zoned, pc.replace_substring_regex(spelt, " 00:00:00$", ""))
    spelt = pc.if_else(to_arrow(is_time), spelt, iso).cast(pa.large_binary())
    return pc.replace_with_mask(coded.dictionary, to_arrow(is_iso), spelt).take(coded.indices)


def _in_full(number: str) -> str:
    exact = Decimal(number)
    nearest = float(number)
    # A float prints with fewer digits than the whole number that it holds.
    if nearest.is_integer() and abs(nearest) < 2**63 and Decimal(repr(nearest)) == exact:
        return str(int(nearest))
    digits = f"{exact:f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def _without_exponents(text: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    text = text.cast(pa.large_binary())
    has_exponent = to_arrow(true_of(pc.match_substring_regex(text, _EXPONENT)))
    numbers = text.filter(has_exponent).cast(pa.large_string()).to_pylist()
    return pc.replace_with_mask(text, has_exponent, text_array(list(map(_in_full, numbers))).cast(text.type))


def _by_value(column: pa.Array, path: str, timezone: str) -> pa.Array:
    """A decimal is its text: 1.10 is "1.10". It cannot also be "1.1", since those two texts are two ids."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _by_value(column.dictionary_decode(), path, timezone)
    if pa.types.is_timestamp(kind):
        # Each distinct value once, and in UTC, because text drops the seconds of an offset.
        coded = column.cast(pa.timestamp(kind.unit, kind.tz and "UTC")).dictionary_encode()
        return _instants(coded.dictionary.cast(pa.large_string()), timezone).take(coded.indices)
    text = as_text(with_names(column), f'"{path}"')
    if pa.types.is_integer(kind):
        return text
    offsets, data = text_buffers(text)
    has_point, has_exponent, has_date = _survey(offsets, data)
    if has_point:
        starts = offsets[:-1].copy()
        stops = offsets[1:].copy()
        _cut_wholes(data, starts, stops)
        text = buffers.gather_text(data, starts, stops)
    if has_exponent:
        text = _without_exponents(text)
    return _instants(text, timezone) if has_date else text


def _may_be_respelt(column: pa.Array, text: pa.Array) -> bool:
    return text is not column and not pa.types.is_integer(column.type)


def lacks_id(column: pa.Array, path: str) -> Mask:
    if pa.types.is_integer(column.type) or pa.types.is_timestamp(column.type):
        return ~valid_of(column)
    text = as_text(column, f'"{path}"')
    offsets = text_buffers(text)[0]
    is_empty: Mask = offsets[1:] == offsets[:-1]
    return is_empty | ~valid_of(text)


@dataclass(frozen=True)
class Ids:
    prints: Prints
    # These rows' ids, as bytes for messages.
    spelt: Callable[[Ints], pa.Array]
    # The fingerprints of the ids as they were written, which older state files hold. None if the same.
    as_written: Callable[[], Prints] | None
    # The ids of these rows' records, had they held lists, at these positions in them.
    in_lists: Callable[[Ints, Ints], Ids]
    has_lists: bool

    def texts(self, rows: Ints) -> list[str]:
        return [each.decode(errors="replace") for each in self.spelt(rows).to_pylist()]

    def text(self, row: int) -> str:
        return self.texts(np.array([row]))[0]

    def take(self, rows: Ints) -> Ids:
        written = self.as_written
        own_written = (lambda: written()[rows]) if written else None
        return Ids(
            self.prints[rows],
            lambda some: self.spelt(rows[some]),
            own_written,
            lambda some, positions: self.in_lists(rows[some], positions),
            self.has_lists,
        )


def _prints(texts: Sequence[pa.Array], positions: Ints | None) -> Prints:
    prints = fingerprints(*texts)
    if positions is not None:
        # The first element keeps the plain id, so that a list of one matches a lone label.
        later = positions > 0
        prints[later] = fingerprints(*texts, to_arrow(positions).cast(pa.large_string()))[later]
    return prints


def read_ids(columns: Mapping[str, pa.Array], positions: Ints | None, timezone: str) -> Ids:
    """`positions` has each row's place in its record's list of values, where records hold lists."""
    texts = [_by_value(column, path, timezone) for path, column in columns.items()]

    def shown(rows: Ints) -> pa.Array:
        import pyarrow.compute as pc

        fields = [
            pc.binary_slice(_some(text, rows).cast(pa.large_binary()), 0, _SHOWN_BYTES) for text in texts
        ]
        whole = joined(*fields, by=b", ")
        if positions is not None:
            places = (
                to_arrow(positions[rows], positions[rows] > 0).cast(pa.large_string()).cast(pa.large_binary())
            )
            whole = pc.if_else(places.is_valid(), joined(whole, b"[", places, b"]"), whole)
        return pc.replace_substring(whole, b"\xff", b"?")

    def as_written() -> Prints:
        return _prints([as_text(column, f'"{path}"') for path, column in columns.items()], positions)

    def in_lists(rows: Ints, others: Ints) -> Ids:
        return read_ids({path: take(column, rows) for path, column in columns.items()}, others, timezone)

    is_respelt = any(map(_may_be_respelt, columns.values(), texts, strict=True))
    has_lists = positions is not None and bool(positions.any())
    return Ids(_prints(texts, positions), shown, as_written if is_respelt else None, in_lists, has_lists)


def _some(text: pa.Array, rows: Ints) -> pa.Array:
    return text.slice(rows[0], 1) if len(rows) == 1 else take(text, rows)
