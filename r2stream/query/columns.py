"""Two periods' features as columns of numbers or categories, less those that can explain nothing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.jit import Floats, Ints
from r2stream.query.history import History
from r2stream.query.sampled import Drawn
from r2stream.rows.notes import cells_of
from r2stream.rows.sample import Sample, Sampled
from r2stream.settings import EVERY_OTHER
from r2stream.text.buffers import Mask, null_outside, take, text_buffers, to_arrow, valid_of, values_of
from r2stream.text.numbers import to_floats

MISSING = -1
# Of the reasons to leave a field out, those that could hide a cause.
_AN_ID, _IN_PART = MAY_MATTER = ("an id", "not kept throughout")
_NO_TEXT = {"", "null", "nan"}
# Beside words these may be categories, as NA is a country.
_NO_NUMBER = _NO_TEXT | {"none", "na", "n/a", "#n/a", "<na>", "-", "?"}
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key|no|nr|number|index|seq|offset)|(user|order|customer|account|session|request|"
    r"trace|device|event|row|item|product|store|client)id)$|[a-z]I[dD]$"
)
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+([eE][-+]?[0-9]+)?)?")
_CODE = re.compile(r"0[0-9]+|-?[0-9]{16,}")
_TIME = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{4}|\d\d?:\d\d:\d\d")
_STARTS_A_NUMBER, _PROBED = np.isin(np.arange(256), list(b"0123456789+-. $")), 100
# Numbers with few values may be codes, and so may whole ones that repeat.
FEW_VALUES, _MANY_IDS = 40, 1000
# Among values that seldom repeat, one that has this share of the reference is no id.
_COMMON = 0.01
_CORRELATED_ROWS, _LIKE_THE_ERROR = 2000, 0.8
# A field that stays this close to the prediction, in its standard deviations, is a forecast: a quantile or a rival's.
# It says less than an input.
_CLOSE, _OF_A_FORECAST = 0.3, 0.25
_NUMERIC_SHARE, _KNOWN_SHARE = 0.9, 0.95


@dataclass
class Column:
    """The period's rows come first, and then the reference's. It has numbers, categories or both."""

    name: str
    is_missing: Mask
    numbers: Floats | None = None
    # A row that is not missing may yet have no code, if its value is too rare to name.
    codes: Ints | None = None
    labels: list[str | float] | None = None
    # The share of its score that a range of it forfeits.
    handicap: float = 0.0
    # Of numbers: the rows that have other text, and one such.
    is_garbled: Mask | None = None
    garble: str = ""


class _Useless(Exception):
    """Says why."""


def shown_number(number: float) -> float:
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def typed(text: str | None) -> str | float | None:
    """As a number, if that is how a number would be written."""
    is_number = text is not None and _NUMBER.fullmatch(text) and np.isfinite(float(text))
    return shown_number(float(text or 0)) if is_number else text


def _label(raw: bytes) -> str:
    """Formats spell some values differently."""
    text = raw.decode(errors="replace").strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text


def _categories(name: str, text: pa.Array, blanks: set[str] = _NO_TEXT) -> Column:
    encoded = text.dictionary_encode()
    labels = list(map(_label, encoded.dictionary.to_pylist()))
    distinct = dict.fromkeys(label for label in labels if label.lower() not in blanks)
    numbers = {label: number for number, label in enumerate(distinct)}
    lookup = np.array([*(numbers.get(label, MISSING) for label in labels), MISSING])
    codes = lookup[np.where(valid_of(text), values_of(encoded.indices, np.int32), -1)]
    return Column(name, codes == MISSING, codes=codes, labels=list(distinct))


def _ranks(values: Floats) -> Ints:
    return values.argsort().argsort()


def _counts_up(numbers: Floats, times: Ints, now: int) -> bool:
    """As a counter or a clock does: within the reference, and on into the period."""
    is_known, parts = ~np.isnan(numbers), (slice(now, None), slice(now))
    earlier, later = (numbers[part][is_known[part]] for part in parts)
    if times[:now].mean() < times[now:].mean():
        later, earlier = earlier, later
    if not (len(later) and len(earlier)) or np.quantile(later, 0.05) < np.quantile(earlier, 0.95):
        return False
    for part in parts:
        own, own_times = numbers[part][is_known[part]], times[part][is_known[part]]
        if np.ptp(own_times) and np.ptp(own):
            return bool(np.corrcoef(_ranks(own), own_times)[0, 1] > 0.7)
    # With one time each there is no trend to see, but a new unit would have changed the spread too.
    is_like_a_unit = later.std() >= 3 * earlier.std() or later.mean() <= earlier.mean()
    return not is_like_a_unit and len(np.unique(later)) > len(later) / 2


def _is_the_error(numbers: Floats, rows: Sampled, now: int) -> bool:
    """A scored table often has a residual or a percentage error of its own."""
    own, errors = np.abs(numbers[now:]), np.abs(rows["y"] - rows["p"])[now:]
    known = np.flatnonzero(~np.isnan(own + errors))[:_CORRELATED_ROWS]
    if len(np.unique(own[known])) < 3:
        return False
    return bool(np.corrcoef(_ranks(own[known]), _ranks(errors[known]))[0, 1] > _LIKE_THE_ERROR)


def _numbers_in(text: pa.Array, name: str, now: int) -> Floats:
    """Words are left out first, since each would be tried as a name for a number."""
    (offsets, data), numbers = text_buffers(text), np.full(len(text), np.nan)
    if not len(data):
        return numbers
    rows = np.flatnonzero(_STARTS_A_NUMBER[data.take(offsets[:-1], mode="clip")] & (np.diff(offsets) > 0))
    usual = rows[rows >= now] if rows.max(initial=0) >= now else rows
    probe = usual[:: len(usual) // _PROBED + 1]
    if 2 * np.isfinite(to_floats(take(text, probe), name)).sum() > len(probe):
        numbers[rows] = to_floats(take(text, rows), name)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _as_numbers(name: str, text: pa.Array, now: int) -> Column | None:
    """If that is what the reference has, or failing that, the period."""
    numbers = _numbers_in(text, name, now)
    is_number = ~np.isnan(numbers)
    if not is_number.any():
        return None
    words = _categories(name, null_outside(text, ~is_number), _NO_NUMBER)
    part = slice(now, None) if (is_number | ~words.is_missing)[now:].any() else slice(now)
    if is_number[part].sum() < _NUMERIC_SHARE * (is_number | ~words.is_missing)[part].sum():
        return None
    garble = str(words.labels[0]) if words.labels else ""
    return Column(name, ~is_number, numbers, is_garbled=~words.is_missing, garble=garble)


def _without_ids(column: Column, now: int, *, has_id_name: bool) -> Column:
    """The reference shows what the field is like, since one value may flood the period."""
    assert column.codes is not None
    counts = np.bincount(column.codes[now:] + 1, minlength=len(column.labels or ()) + 1)[1:]
    kinds = np.count_nonzero(counts)
    if has_id_name and kinds > min(max(FEW_VALUES, 0.1 * counts.sum()), _MANY_IDS):
        raise _Useless(_AN_ID)
    if kinds <= max(FEW_VALUES, 0.4 * counts.sum()):
        return column
    is_common = np.append(counts >= max(_COMMON * counts.sum(), 10), False)
    if not is_common.any():
        raise _Useless(_AN_ID)
    return replace(column, codes=np.where(is_common[column.codes], column.codes, MISSING))


def _column(name: str, text: pa.Array, rows: Sampled, now: int) -> Column:
    column, has_id_name = _as_numbers(name, text, now), bool(_ID_NAME.search(name))
    if column is None or column.numbers is None:
        column = _categories(name, text)
        if column.labels and _TIME.match(str(column.labels[0])):
            raise _Useless("a time")
        return _without_ids(column, now, has_id_name=has_id_name)
    if _counts_up(column.numbers, rows["time"], now):
        raise _Useless("a counter")
    if _is_the_error(column.numbers, rows, now):
        raise _Useless("the error itself")
    gaps = np.abs(column.numbers - rows["p"])[~column.is_missing]
    column.handicap = _OF_A_FORECAST * bool(np.median(gaps) < _CLOSE * rows["p"].std())
    distinct = np.unique(column.numbers[~column.is_missing])
    are_whole_repeats = (distinct == np.floor(distinct)).all() and len(distinct) <= 0.2 * len(gaps)
    if not (has_id_name or are_whole_repeats or len(distinct) <= FEW_VALUES):
        return column
    spelt = _categories(name, null_outside(text, ~column.is_missing))
    texts = list(map(str, spelt.labels or ()))
    if has_id_name or any(map(_CODE.fullmatch, texts)):
        column.numbers = None
    # A label is a number unless that would lose something, as of version 1.10.
    column.codes = spelt.codes
    column.labels = [each if str(value := typed(each)) != each or value is None else value for each in texts]
    return _without_ids(column, now, has_id_name=has_id_name) if column.numbers is None else column


def _of_segments(history: History, segments: Ints) -> Iterator[Column]:
    distinct, places = np.unique(segments, return_inverse=True)
    for name, values in zip(history.segments.by, history.segments.columns(), strict=True):
        own = _categories(name, values.take(to_arrow(distinct)).cast(pa.large_binary()))
        assert own.codes is not None
        yield Column(name, own.is_missing[places], codes=own.codes[places], labels=own.labels)


class Table(NamedTuple):
    now: Drawn
    before: Drawn
    segments: list[Column]
    # In the order of their source.
    features: list[Column]
    # Why each other field was left out.
    unsearched: dict[str, str]

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, history: History, now: Drawn, before: Drawn) -> Table:
        both, size = Sample.joined([now.sample, before.sample]), len(now.multiples)
        table, cells = (
            cls(now, before, list(_of_segments(history, both.rows["segment"])), [], {}),
            cells_of(both.notes),
        )
        has_every_field = cells.pop(EVERY_OTHER)[1] if EVERY_OTHER in cells else np.False_
        for name in (name for name in cells if name not in history.segments.by):
            text, is_known = cells[name][0], cells[name][1] | has_every_field
            try:
                if min(is_known[:size].mean(), is_known[size:].mean()) < _KNOWN_SHARE:
                    raise _Useless(_IN_PART)
                table.features.append(_column(name, text, both.rows, size))
            except _Useless as why:
                table.unsearched[name] = str(why)
        return table
