"""Columns of any type as float64."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import pyarrow as pa

from r2stream import jit
from r2stream.errors import InputError
from r2stream.jit import Bytes, BytesOut, Floats, FloatsOut, Ints, IntsOut, at, helper, inline, kernel
from r2stream.stats.values import NULL_VALUE
from r2stream.text import buffers
from r2stream.text.buffers import Mask, is_text, take, text_buffers, to_text, true_of, valid_of, values_of
from r2stream.text.scanning import COPY_SLACK, copy_bytes, is_digit, read_digits, trim

_POINT, _COMMA, _PLUS, _MINUS, _LOWER_E = b".,+-e"
# Stands for the point of a number whose format has no other, such as JSON. It is decimal under either mark.
FIXED_POINT = 0x1F
_POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])
_NULL_WORDS = {b"null", b"none", b"na", b"n/a", b"#n/a", b"<na>", b"\\n", b"-"}
_DRESS = (
    (r"^\s*([-+−(]?)\p{Sc}\p{Zs}*", r"\1"),
    (r"\p{Zs}*\p{Sc}(\)?)\s*$", r"\1"),
    (r"^\s*\((.*)\)\s*$", r"-\1"),
    (r"\p{Zs}*%\s*$", "e-2"),
)
# Only these are made plain, since the same normal form would turn 5² into 52.
_FULL_WIDTH = r"^[ -~\p{Sc}\x{3000}\x{FF01}-\x{FF5E}]+$"
_IS_DRESS = np.array([byte > 127 or byte in b"$%(" for byte in range(256)])
_UNICODE_MINUS = tuple("−".encode())


@inline
def _group_mark_length(data: Bytes, position: int, stop: int, mark: int) -> int:
    """The bytes in a thousands separator at `position` that has just three digits after it, or 0."""
    byte, length = data[position], 0
    if byte == _POINT + _COMMA - mark or byte == 32 or byte == 39:
        length = 1
    elif byte == 0xC2 and position + 1 < stop and data[position + 1] == 0xA0:  # no-break space
        length = 2
    elif byte == 0xE2 and position + 2 < stop and data[position + 1] == 0x80:  # thin spaces, ’
        length = 3
    end = position + length
    while end < stop and is_digit(data[end]):
        end += 1
    return length if end - position - length == 3 else 0


@helper
def _respell(
    data: Bytes, position: int, stop: int, mark: int, grouped: bool, out: BytesOut, filled: int
) -> int:
    """Append the digits in plain spelling. Returns the new length, or -1 if they are not a number."""
    first, groups = filled, 0
    while position < stop:
        if is_digit(data[position]):
            out[filled] = data[position]
            filled, position = filled + 1, position + 1
            continue
        length = _group_mark_length(data, position, stop, mark) if grouped else 0
        if length == 0 or (groups == 0 and not (0 < filled - first <= 3 and out[first] != 48)):
            break
        position, groups = position + length, groups + 1
    digits = filled - first
    if position < stop and (data[position] == mark or data[position] == FIXED_POINT):
        out[filled] = _POINT
        filled, position = filled + 1, position + 1
        while position < stop and is_digit(data[position]):
            out[filled] = data[position]
            filled, position, digits = filled + 1, position + 1, digits + 1
    if position < stop and data[position] | 32 == _LOWER_E:
        end = position + 1
        end += end < stop and (data[end] == _PLUS or data[end] == _MINUS)
        while end < stop and is_digit(data[end]):
            end += 1
        if is_digit(data[end - 1]):
            filled, position = copy_bytes(data, position, end, out, filled), end
    return filled if digits and position == stop else -1


@inline
def _quotient(whole: int, power: float) -> float:
    """The float nearest to `whole / power`, or NaN in the rare case that it is too close to call."""
    rounded = float(whole)
    first = rounded / power
    correction = (jit.fused_multiply_add(-first, power, rounded) + (whole - int(rounded))) / power
    low, high = first + correction * (1 - 1e-9), first + correction * (1 + 1e-9)
    return low if low == high else np.nan


@kernel
def _read_numbers(
    offsets: Ints,
    data: Bytes,
    mark: int,
    grouped: bool,
    values: FloatsOut,
    long_offsets: IntsOut,
    long: BytesOut,
) -> None:
    """Read plain decimals of up to 18 digits. Respell the rest into `long`, for Arrow.

    The value of a long number is its sign, and that of anything else but a number is NaN.
    """
    filled = long_offsets[0] = 0
    for row in range(len(values)):
        start, stop = trim(data, offsets[row], offsets[row + 1])
        sign = 1.0
        if start == stop:
            values[row], long_offsets[row + 1] = NULL_VALUE, filled
            continue
        if at(data, start) == _MINUS or at(data, start) == _PLUS:
            sign, start = -1.0 if at(data, start) == _MINUS else 1.0, start + 1
        elif stop - start > 3 and (data[start], data[start + 1], data[start + 2]) == _UNICODE_MINUS:
            sign, start = -1.0, start + 3
        whole, mark_at = read_digits(data, start, stop, 0)
        has_mark = mark_at < stop and (at(data, mark_at) == mark or at(data, mark_at) == FIXED_POINT)
        position = mark_at
        if has_mark:
            whole, position = read_digits(data, mark_at + 1, stop, whole)
        is_short = position == stop and 0 < stop - start - has_mark <= 18
        value = _quotient(whole, at(_POWERS_OF_TEN, stop - mark_at - has_mark)) if is_short else np.nan
        if value == value:
            values[row] = sign * value
        else:
            end = _respell(data, start, stop, mark, grouped, long, filled)
            values[row], filled = np.nan if end < 0 else sign, max(end, filled)
        long_offsets[row + 1] = filled


def _word_value(word: bytes) -> float:
    word = word.strip().lower()
    if word in _NULL_WORDS:
        return NULL_VALUE
    return float(word) if re.fullmatch(rb"[+-]?inf(inity)?", word) else np.nan


def _undressed(text: pa.Array) -> pa.Array:
    """Without a spreadsheet's formatting: "($5)" is -5, and "12%" is 0.12. `text` itself if it has none."""
    offsets, data = text_buffers(text)
    if not _IS_DRESS.take(data[offsets[0] : offsets[-1]]).any():
        return text
    import pyarrow.compute as pc

    text = to_text(offsets, data, valid_of(text))
    is_wide = pc.match_substring_regex(text, _FULL_WIDTH).fill_null(False)
    text = pc.replace_with_mask(text, is_wide, pc.utf8_normalize(text.filter(is_wide), "NFKC"))
    for pattern, plain in _DRESS:
        text = pc.replace_substring_regex(text, pattern, plain)
    return text


def _read_plain(text: pa.Array, decimal: str | None) -> Floats:
    offsets, data = text_buffers(text)
    values, long_offsets = np.empty(len(text)), np.empty(len(offsets), np.int64)
    long = np.empty(offsets[-1] - offsets[0] + COPY_SLACK, np.uint8)
    _read_numbers(offsets, data, ord(decimal or "."), decimal is not None, values, long_offsets, long)
    if long_offsets[-1]:
        rows = np.flatnonzero(long_offsets[1:] > long_offsets[:-1])
        long_texts = to_text(np.append(0, long_offsets[rows + 1]), long)
        values[rows] *= values_of(long_texts.cast(pa.float64()), np.float64)
    return values


def _text_to_floats(text: pa.Array, decimal: str | None) -> Floats:
    values = _read_plain(text, decimal)
    odd = np.flatnonzero(np.isnan(values))
    if not len(odd):
        return values
    if (bare := _undressed(words := take(text, odd))) is not words:
        values[odd] = _read_plain(bare, decimal)
        odd = odd[np.isnan(values[odd])]
    offsets, data = text_buffers(text)
    for row in odd[offsets[odd + 1] > offsets[odd]].tolist():
        values[row] = _word_value(data[offsets[row] : offsets[row + 1]].tobytes() or b"null")
    return values


@kernel
def _fill_nulls(values: Floats, validity: Bytes, first_bit: int, out: FloatsOut) -> None:
    for row in range(len(values)):
        out[row] = values[row]
    for byte in range(first_bit >> 3, (first_bit + len(values) + 7) >> 3):
        for row in range(8 * byte - first_bit, 8 * byte - first_bit + 8 * (validity[byte] != 255)):
            if 0 <= row < len(values) and not validity[byte] >> (row + first_bit & 7) & 1:
                out[row] = NULL_VALUE


def to_floats(column: pa.Array, name: str, decimal: str | None = None) -> Floats:
    """A null becomes `NULL_VALUE`, and text that is no number becomes NaN.

    With `decimal`, the other of "." and "," may separate thousands.
    """
    kind = column.type
    if kind == pa.float64():
        values = values_of(column, np.float64)
    elif pa.types.is_dictionary(kind):
        return to_floats(column.dictionary_decode(), name, decimal)
    elif is_text(kind):
        values = _text_to_floats(column, decimal)
    elif pa.types.is_decimal(kind):
        # Arrow's direct cast is not always the nearest float.
        values = _text_to_floats(column.cast(pa.large_string()), None)
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        letter = "f" if pa.types.is_floating(kind) else str(kind)[0]
        values = values_of(column, f"{letter}{kind.byte_width}").astype(np.float64)
    elif kind == pa.bool_():
        values = true_of(column).astype(np.float64)
    elif kind == pa.null():
        return np.full(len(column), NULL_VALUE)
    else:
        raise InputError(f"{name} holds {kind}, not numbers")
    if not column.null_count:
        return values
    filled = np.empty(len(values))
    _fill_nulls(values, np.frombuffer(column.buffers()[0], np.uint8), column.offset, filled)
    return filled


def fix_points(text: pa.Array, rows: Mask) -> pa.Array:
    """With `FIXED_POINT` for the points in these rows."""
    offsets, data = text_buffers(text)
    used = data[offsets[0] : offsets[-1]].copy()
    used[(used == _POINT) & rows.repeat(np.diff(offsets))] = FIXED_POINT
    return to_text(offsets - offsets[0], used, valid_of(text))


def _spelling(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"(\d*|[1-9]\d{{0,2}}([{group}'’\s]\d{{3}})+)"
    return re.compile(rf"[+−-]?{whole}([{mark}]\d*)?([eE][+-]?\d+)?")


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}
_SAMPLE_VALUES = 2000
# Which digit it is does not matter, unless it is a zero. That leaves few shapes to match.
_DIGIT_SHAPES = bytes.maketrans(b"23456789", b"11111111")


@lru_cache(4096)
def _marks_that_fit(shape: bytes) -> str:
    value = shape.decode(errors="replace").strip()
    fits = "".join(mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(value))
    if fits == ".,":
        return "1,234" if "," in value else "1.234" if "." in value else "1 234"
    return fits


def _decimal_proofs(columns: Iterable[pa.Array]) -> tuple[Counter[str], dict[str, str]]:
    """Counts and examples of the first values with a separator.

    By the one mark that fits, or if both do, by what they hold: "1,234", "1.234" or "1 234".
    """
    proofs: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for column in map(_undressed, columns):
        offsets, data = text_buffers(column)
        used = data[offsets[0] : offsets[-1]]
        is_mark = (used == _POINT) | (used == _COMMA) | (used == 32) | (used == 39) | (used > 127)
        marks = np.flatnonzero(is_mark)
        rows = np.unique(np.searchsorted(offsets, marks[:_SAMPLE_VALUES] + offsets[0], "right") - 1)
        for value in filter(None, buffers.raw_values(take(column, rows))):
            fits = _marks_that_fit(value.translate(_DIGIT_SHAPES))
            proofs[fits] += 1
            if fits not in examples:
                examples[fits] = value.decode(errors="replace").strip()
    return proofs, examples


def find_decimal_mark(
    columns: Iterable[pa.Array],
    where: str,
    *,
    point_is_likely: bool,
    given: str | None = None,
    is_comma_separated: bool = False,
) -> str | None:
    """The mark that the first values with a separator prove. None if no value has one.

    The `given` mark settles doubt, but may be meant for another file, so it does not overrule them.
    """
    proofs, examples = _decimal_proofs(columns)
    fix = "Try --decimal . or --decimal ,"
    if min(proofs["."], proofs[","]) * 10 > max(proofs["."], proofs[","]):
        if given:
            return given
        raise InputError(f'{where} mixes decimal marks, as in "{examples["."]}" and "{examples[","]}". {fix}')
    doubt = "1,234" if proofs["1,234"] else "1.234" if proofs["1.234"] and not point_is_likely else None
    if proofs["."] or proofs[","]:
        proven = "." if proofs["."] >= proofs[","] else ","
        if given and given != proven and doubt and proofs[doubt] > proofs[proven]:
            raise InputError(
                f'"{examples[proven]}" in {where} does not fit --decimal {given} so "{examples[doubt]}" could '
                "have decimals or thousands. Save the file with no thousands separators"
            )
        return proven
    if doubt and not given:
        raise InputError(f'"{examples[doubt]}" in {where} could have decimals or thousands. {fix}')
    if given == "," and proofs["1.234"] and not doubt:
        if is_comma_separated:
            return "."
        raise InputError(
            f'"{examples["1.234"]}" in {where} looks like a fraction, but --decimal , would make it thousands. '
            "Save every file with one decimal mark, or this one with semicolons if it does have thousands"
        )
    return (given or ".") if doubt or proofs["1.234"] or proofs["1 234"] else None
