"""The features whose values have moved between two periods. It takes no label."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from r2stream.jit import Floats, Ints
from r2stream.query.columns import FEW_VALUES, Column, Table
from r2stream.text.buffers import Mask

_SHOWN = 3
_SURE = 4.5
# The least share of the rows that is news: for what was not there before, and for what only shifts.
_APPEARS, _SHIFTS = 0.02, 0.2
_QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
# A unit changes every quantile by one factor, to within the first, and by at least the second.
_SAME_FACTOR, _LEAST_FACTOR = 1.25, 1.5
# A move is usual if panes with this share of the reference went that far towards it.
_USUAL_SHARE, _NEARLY = 0.05, 0.75
# These mean that something broke, so they come before features that only shifted.
BREAKS = ("not_a_number", "missing", "new_category", "unit", "stuck")


class Move(NamedTuple):
    field: str
    change: str
    value: Any
    now: float
    reference: float
    sentence: str


class _Periods:
    def __init__(self, table: Table) -> None:
        size = len(table.now.multiples)
        self._parts = (slice(size), slice(size, None))
        self._weights = [each.multiples / each.multiples.sum() for each in (table.now, table.before)]
        self._noise = sum(float((each**2).sum()) for each in self._weights)
        self._panes = np.unique(table.before.sample.rows["pane"], return_inverse=True)[1]

    def shares(self, codes: Ints, count: int) -> list[Floats]:
        return [
            np.bincount(codes[part], each, count)
            for part, each in zip(self._parts, self._weights, strict=True)
        ]

    def share(self, rows: Mask) -> tuple[float, float]:
        now, before = (float(each[1]) for each in self.shares(rows.astype(np.int64), 2))
        return now, before

    def is_news(self, rows: Mask) -> bool:
        """That they have become commoner: beyond chance, and not just as on every weekend or night."""
        (now, before), weights = self.share(rows), self._weights[1]
        # The arcsine gives every share the same variance.
        angle, usual = 2 * np.arcsin(np.sqrt(np.clip([now, before], 0, 1)))
        masses = np.bincount(self._panes, weights)
        shares = np.bincount(self._panes, weights * rows[self._parts[1]]) / masses
        doubts = np.sqrt(np.bincount(self._panes, weights**2)) / masses
        went_there = shares - before > _NEARLY * (now - before)
        went_there &= 2 * np.arcsin(np.sqrt(shares.clip(0, 1))) - usual > 2.5 * doubts
        return bool(angle - usual > _SURE * self._noise**0.5 and masses @ went_there < _USUAL_SHARE)


def _in_rows(now: float, before: float) -> str:
    return f"in {now:.0%} of rows, against {before:.0%}"


def _of_gaps(column: Column, periods: _Periods) -> Iterator[tuple[Mask, Move]]:
    kinds: list[tuple[str, str | None, str, Mask]] = [("missing", None, "is missing", column.is_missing)]
    if column.is_garbled is not None:
        kinds.insert(
            0, ("not_a_number", column.garble, f'is text such as "{column.garble}"', column.is_garbled)
        )
    for change, value, said, rows in kinds:
        now, before = periods.share(rows)
        if now - before >= _APPEARS and now > 1.5 * before:
            yield (
                rows,
                Move(
                    column.name, change, value, now, before, f"{column.name} {said} {_in_rows(now, before)}"
                ),
            )


def _of_categories(column: Column, periods: _Periods) -> Iterator[tuple[Mask, Move]]:
    if (
        column.codes is None
        or not column.labels
        or (column.numbers is not None and len(column.labels) > FEW_VALUES)
    ):
        return
    now, before = (each[1:] for each in periods.shares(column.codes + 1, len(column.labels) + 1))
    is_new = (before <= now / 50) & (now >= _APPEARS)
    code = int((now - before + is_new).argmax())
    label, shares = column.labels[code], (float(now[code]), float(before[code]))
    if is_new[code]:
        said = f"{column.name} has a new value, {label}, in {shares[0]:.0%} of rows"
        yield column.codes == code, Move(column.name, "new_category", label, *shares, said)
    elif shares[0] - shares[1] >= _SHIFTS:
        said = f"{column.name}={label} is {_in_rows(*shares)}"
        yield column.codes == code, Move(column.name, "category", label, *shares, said)


def _unit_factor(new: Floats, old: Floats) -> float | None:
    """From the two periods' quantiles."""
    factors = (new / old)[np.abs(old) > 0.1 * np.abs(old).max()]
    if len(factors) < 2 or not 0 < factors.max() <= _SAME_FACTOR * factors.min():
        return None
    factor = float(np.median(factors))
    power = 10.0 ** round(np.log10(factor))
    if max(factor, 1 / factor) < _LEAST_FACTOR:
        return None
    return power if max(factor / power, power / factor) <= _SAME_FACTOR else float(f"{factor:.2g}")


def _of_numbers(column: Column, periods: _Periods) -> Iterator[tuple[Mask, Move]]:
    if (numbers := column.numbers) is None:
        return
    (distinct, codes), name = np.unique(numbers, return_inverse=True), column.name
    shares = [each[~np.isnan(distinct)] for each in periods.shares(codes, len(distinct))]
    if min(each.sum() for each in shares) < _SHIFTS:
        return
    now, before = (each.cumsum() / each.sum() for each in shares)
    new, old = (distinct[each.searchsorted(_QUANTILES)] for each in (now, before))
    commonest, widest = int((shares[0] - shares[1]).argmax()), int(np.abs(now - before).argmax())
    stuck, medians = (
        (float(shares[0][commonest]), float(shares[1][commonest])),
        (float(new[2]), float(old[2])),
    )
    past_widest = numbers <= distinct[widest] if now[widest] > before[widest] else numbers > distinct[widest]
    if stuck[0] - stuck[1] >= _SHIFTS and stuck[1] < stuck[0] / 5 and len(np.unique(old)) > 3:
        value = float(distinct[commonest])
        yield (
            numbers == value,
            Move(name, "stuck", value, *stuck, f"{name} is {value:.6g} {_in_rows(*stuck)}"),
        )
    elif factor := _unit_factor(new, old):
        said = f"{name} is about {factor:,.10g} times what it was, as if its unit had changed"
        yield past_widest, Move(name, "unit", factor, *medians, said)
    elif abs(now[widest] - before[widest]) >= _SHIFTS:
        said = f"{name} is mostly from {new[0]:.3g} to {new[-1]:.3g}, against {old[0]:.3g} to {old[-1]:.3g}"
        yield past_widest, Move(name, "shift", None, *medians, said)


@np.errstate(all="ignore")
def moved_features(table: Table) -> list[Move]:
    periods, found = _Periods(table), []
    for column in table.features:
        moves = (each for of in (_of_gaps, _of_numbers, _of_categories) for each in of(column, periods))
        news = [(rows, move) for rows, move in moves if periods.is_news(rows)]
        if news:
            rows, move = min(news, key=lambda each: each[1].change not in BREAKS)
            now, before = periods.share(rows)
            found.append((move.change not in BREAKS, before - now, move))
    return [move for *_, move in sorted(found, key=lambda each: each[:2])[:_SHOWN]]
