"""The features whose values have moved between two periods. It takes no label."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from r2stream.jit import Floats, Ints
from r2stream.query.columns import Column
from r2stream.query.sampled import Drawn

_SHOWN = 3
_SURE = 4.5
# The least share of the rows that is news: for what was not there before, and for what only shifts.
_APPEARS, _SHIFTS = 0.02, 0.2
_QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
# A unit changes every quantile by one factor, to within the first, and by at least the second.
_SAME_FACTOR, _LEAST_FACTOR = 1.25, 1.5
# These mean that something broke, so they come before features that only shifted.
BREAKS = ("missing", "new_category", "unit", "stuck")


class Move(NamedTuple):
    size: float
    field: str
    change: str
    value: Any
    now: float
    reference: float
    sentence: str

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "size"}


class _Periods:
    def __init__(self, now: Drawn, before: Drawn) -> None:
        size = len(now.multiples)
        self.parts = (slice(size), slice(size, None))
        self.weights = [each.multiples / each.multiples.sum() for each in (now, before)]
        self._noise = sum(float((each**2).sum()) for each in self.weights)
        self.panes = before.sample.rows["pane"]

    def shares(self, codes: Ints, count: int) -> list[Floats]:
        return [
            np.bincount(codes[part], each, count) for part, each in zip(self.parts, self.weights, strict=True)
        ]

    def is_sure(self, now: Any, before: Any) -> Any:
        """That one share is above another. The arcsine gives every share the same variance."""
        gap = np.arcsin(np.sqrt(np.clip(now, 0, 1))) - np.arcsin(np.sqrt(np.clip(before, 0, 1)))
        return 2 * gap > _SURE * self._noise**0.5

    def follows_the_clock(self, values: Floats) -> bool:
        """As the hour and the weekday do: within the reference it varies, but not within a pane."""
        own = values[self.parts[1]]
        is_known = ~np.isnan(own)
        _, panes, counts = np.unique(self.panes[is_known], return_inverse=True, return_counts=True)
        own = own[is_known]
        if len(np.unique(own)) < 3 or len(own) < 3 * len(counts):
            return False
        return bool((own - (np.bincount(panes, own) / counts)[panes]).var() < 0.1 * own.var())


def _of_categories(column: Column, periods: _Periods) -> Iterator[Move]:
    assert column.codes is not None and column.labels
    now, before = (each[1:] for each in periods.shares(column.codes + 1, len(column.labels) + 1))
    is_new = (before <= now / 50) & (now >= _APPEARS)
    is_news = (is_new | (now - before >= _SHIFTS)) & periods.is_sure(now, before)
    if is_news.any():
        code = int(np.where(is_news, now - before + is_new, -1).argmax())
        label, shares = column.labels[code], (float(now[code]), float(before[code]))
        said = f"{column.name}={label} is in {shares[0]:.0%} of rows, against {shares[1]:.0%}"
        if is_new[code]:
            said = f"{column.name} has a new value, {label}, in {shares[0]:.0%} of rows"
        change = "new_category" if is_new[code] else "category"
        yield Move(shares[0] - shares[1], column.name, change, label, *shares, said)


def _of_numbers(column: Column, periods: _Periods) -> Iterator[Move]:
    assert column.numbers is not None
    distinct, codes = np.unique(column.numbers, return_inverse=True)
    shares = [each[~np.isnan(distinct)] for each in periods.shares(codes, len(distinct))]
    if min(each.sum() for each in shares) < _SHIFTS:
        return
    now, before = (each.cumsum() / each.sum() for each in shares)
    widest, name = int(np.abs(now - before).argmax()), column.name
    size = abs(float(now[widest] - before[widest]))
    if size < _SHIFTS / 2 or not periods.is_sure(
        max(now[widest], before[widest]), min(now[widest], before[widest])
    ):
        return
    new, old = (distinct[each.searchsorted(_QUANTILES)] for each in (now, before))
    commonest = int((shares[0] - shares[1]).argmax())
    stuck = float(shares[0][commonest]), float(shares[1][commonest])
    factors, factor = (new / old)[np.abs(old) > 0.1 * np.abs(old).max()], float("nan")
    if len(factors) > 1 and 0 < factors.max() <= _SAME_FACTOR * factors.min():
        factor = float(np.median(factors))
    if stuck[0] - stuck[1] >= _SHIFTS and stuck[1] < stuck[0] / 5 and len(np.unique(old)) > 3:
        value = float(distinct[commonest])
        yield Move(
            size,
            name,
            "stuck",
            value,
            *stuck,
            f"{name} is {value:.6g} in {stuck[0]:.0%} of rows, against {stuck[1]:.0%}",
        )
    elif max(factor, 1 / factor) >= _LEAST_FACTOR:
        power = 10.0 ** round(np.log10(factor))
        factor = power if max(factor / power, power / factor) <= _SAME_FACTOR else float(f"{factor:.2g}")
        said = f"{name} is about {factor:,.10g} times what it was, as if its unit had changed"
        yield Move(size, name, "unit", factor, float(new[2]), float(old[2]), said)
    elif size >= _SHIFTS:
        said = f"{name} is mostly from {new[0]:.3g} to {new[-1]:.3g}, against {old[0]:.3g} to {old[-1]:.3g}"
        yield Move(size, name, "shift", None, float(new[2]), float(old[2]), said)


def _of_column(column: Column, periods: _Periods) -> Iterator[Move]:
    """The first is the one to tell."""
    now, before = (float(each[1]) for each in periods.shares(column.is_missing.astype(np.int64), 2))
    if now - before >= _APPEARS and now > 1.5 * before and periods.is_sure(now, before):
        said = f"{column.name} is missing in {now:.0%} of rows, against {before:.0%}"
        yield Move(now - before, column.name, "missing", None, now, before, said)
    values = (
        column.numbers
        if column.numbers is not None
        else np.where(column.is_missing, np.nan, np.asarray(column.codes))
    )
    if periods.follows_the_clock(values):
        return
    moves = [*(_of_numbers(column, periods) if column.numbers is not None else ())]
    moves += _of_categories(column, periods) if column.labels else ()
    yield from sorted(moves, key=lambda move: (move.change != "unit", move.change != "new_category"))


@np.errstate(all="ignore")
def moved_features(columns: Sequence[Column], now: Drawn, before: Drawn) -> list[Move]:
    periods = _Periods(now, before)
    moves = filter(None, (next(_of_column(column, periods), None) for column in columns))
    return sorted(moves, key=lambda move: (move.change not in BREAKS, -move.size))[:_SHOWN]
