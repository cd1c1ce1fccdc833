"""Two periods' features as columns of numbers or categories, less those that only name a row or tell the time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from r2stream.jit import Floats, Ints
from r2stream.query.history import History
from r2stream.query.sampled import Drawn
from r2stream.rows.notes import cells_of
from r2stream.rows.sample import Sample
from r2stream.settings import EVERY_OTHER
from r2stream.text.buffers import Mask, take, text_buffers, to_arrow, valid_of, values_of
from r2stream.text.numbers import to_floats

MISSING = -1
_NO_VALUE = {"", "null", "none", "nan", "na", "n/a", "#n/a", "<na>", "nat"}
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key|no|nr|number|index|seq|offset))$|[a-z]I[dD]$")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+([eE][-+]?[0-9]+)?)?")
_TIME = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{4}|\d\d?:\d\d:\d\d")
# Numbers with so few values may be codes.
_FEW_VALUES = 40
_MANY_IDS = 1000
_CORRELATED_ROWS, _LIKE_THE_ERROR = 2000, 0.8
_STARTS_A_NUMBER, _PROBED = np.isin(np.arange(256), list(b"0123456789+-. $")), 100
# In the predictions' standard deviations.
_CLOSE = 0.3
_NUMERIC_SHARE, _KNOWN_SHARE = 0.9, 0.95


@dataclass
class Column:
    """The period's rows come first, and then the reference's. It has numbers, categories or both."""

    name: str
    is_missing: Mask
    numbers: Floats | None = None
    codes: Ints | None = None
    labels: list[str | float] | None = None
    # Whether it stays close to the prediction.
    is_forecast: bool = False


def shown_number(number: float) -> float:
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def typed(text: str | None) -> str | float | None:
    """As a number, if that is how a number would be written."""
    is_number = text is not None and _NUMBER.fullmatch(text) and np.isfinite(float(text))
    return shown_number(float(text or 0)) if is_number else text


def _categories(name: str, text: pa.Array) -> Column:
    encoded = text.dictionary_encode()
    labels = [each.decode(errors="replace").strip() for each in encoded.dictionary.to_pylist()]
    distinct = {label: None for label in labels if label.lower() not in _NO_VALUE}
    numbers = {label: number for number, label in enumerate(distinct)}
    lookup = np.array([*(numbers.get(label, MISSING) for label in labels), MISSING])
    codes = lookup[np.where(valid_of(text), values_of(encoded.indices, np.int32), -1)]
    return Column(name, codes == MISSING, codes=codes, labels=list(distinct))


def _counts_up(numbers: Floats, panes: Ints, now: int) -> bool:
    """As a counter or a clock does: within the reference, and on into the period."""
    is_known = ~np.isnan(numbers)
    later, earlier = (numbers[part][is_known[part]] for part in (slice(now), slice(now, None)))
    if panes[:now].mean() < panes[now:].mean():
        later, earlier = earlier, later
    if not (len(later) and len(earlier)) or np.quantile(later, 0.05) < np.quantile(earlier, 0.95):
        return False
    for part in (slice(now, None), slice(now)):
        own, times = numbers[part][is_known[part]], panes[part][is_known[part]]
        if np.ptp(times) and np.ptp(own):
            return bool(np.corrcoef(_ranks(own), times)[0, 1] > 0.7)
    # With one pane each there is no trend to see, but a new unit would have changed the spread as much as the size.
    return bool(
        np.ptp(earlier)
        and later.mean() > earlier.mean()
        and later.std() < 3 * earlier.std()
        and len(np.unique(later)) > len(later) / 2
    )


def _numbers_in(text: pa.Array, name: str) -> Floats:
    """Words are left out first, since each would be tried as a name for a number."""
    offsets, data = text_buffers(text)
    may_be = (
        _STARTS_A_NUMBER[data.take(offsets[:-1], mode="clip")] if len(data) else np.zeros(len(text), np.bool_)
    )
    rows = np.flatnonzero(may_be & (np.diff(offsets) > 0))
    numbers, probe = np.full(len(text), np.nan), rows[:: len(rows) // _PROBED + 1]
    if 2 * np.isfinite(to_floats(take(text, probe), name)).sum() > len(probe):
        numbers[rows] = to_floats(take(text, rows), name)
    return numbers


def _column(name: str, text: pa.Array, panes: Ints, now: int) -> Column | None:
    numbers, has_id_name = _numbers_in(text, name), bool(_ID_NAME.search(name))
    is_number = np.isfinite(numbers)
    count, column = (
        int(is_number.sum()),
        _categories(name, text.take(to_arrow(np.arange(len(text)), ~is_number))),
    )
    if count and count >= _NUMERIC_SHARE * (count + np.count_nonzero(~column.is_missing)):
        numbers = np.where(is_number, numbers, np.nan)
        distinct, column = np.unique(numbers[is_number]), Column(name, ~is_number, numbers)
        if _counts_up(numbers, panes, now):
            return None
        is_whole = bool((distinct == np.floor(distinct)).all())
        if is_whole and (len(distinct) <= _FEW_VALUES or has_id_name):
            column.codes = np.where(is_number, distinct.searchsorted(numbers), MISSING)
            column.labels = list(map(shown_number, distinct.tolist()))
            column.numbers = None if has_id_name else numbers
    else:
        column = _categories(name, text) if count else column
        if column.labels and _TIME.match(str(column.labels[0])):
            return None
    if column.labels is None or column.codes is None or column.numbers is not None:
        return column
    # The reference shows what the field is like. A value that floods the period must not hide that it is an id.
    usual = column.codes[now:][~column.is_missing[now:]]
    kinds = len(np.unique(usual))
    is_id = kinds > _FEW_VALUES and kinds > len(usual) * (0.1 if has_id_name else 0.4)
    return None if is_id or (has_id_name and kinds > _MANY_IDS) else column


def _ranks(values: Floats) -> Ints:
    return values.argsort().argsort()


def _is_the_error(column: Column, errors: Floats, now: int) -> bool:
    """A scored table often has a residual or a percentage error of its own, which explains nothing."""
    if column.numbers is None:
        return False
    rows = (now + np.flatnonzero(~column.is_missing[now:]))[:_CORRELATED_ROWS]
    own, errors = np.abs(column.numbers[rows]), np.abs(errors[rows])
    return len(np.unique(own)) > 2 and bool(np.corrcoef(_ranks(own), _ranks(errors))[0, 1] > _LIKE_THE_ERROR)


def _of_segments(history: History, segments: Ints) -> Iterator[Column]:
    distinct, places = np.unique(segments, return_inverse=True)
    for name, values in zip(history.segments.by, history.segments.columns(), strict=True):
        own = _categories(name, values.take(to_arrow(distinct)).cast(pa.large_binary()))
        assert own.codes is not None
        yield Column(name, own.is_missing[places], codes=own.codes[places], labels=own.labels)


def columns_of(history: History, now: Drawn, before: Drawn, *, are_scored: bool) -> list[Column]:
    """In the order of their source. A field that either period did not keep is left out."""
    both, size = Sample.joined([now.sample, before.sample]), len(now.multiples)
    cells, panes = cells_of(both.notes), both.rows["pane"]
    has_every_field = cells.pop(EVERY_OTHER)[1] if EVERY_OTHER in cells else np.False_
    found = list(_of_segments(history, both.rows["segment"])) if are_scored else []
    for name, (text, is_noted) in cells.items():
        is_known = is_noted | has_every_field
        if (
            min(is_known[:size].mean(), is_known[size:].mean()) >= _KNOWN_SHARE
            and name not in history.segments.by
        ):
            found += filter(None, [_column(name, text, panes, size)])
    for column in found:
        if column.numbers is not None:
            gaps = np.abs(column.numbers - both.rows["p"])[~column.is_missing]
            column.is_forecast = bool(np.median(gaps) < _CLOSE * both.rows["p"].std())
    errors = both.rows["y"] - both.rows["p"]
    return [each for each in found if not (are_scored and _is_the_error(each, errors, size))]
