"""The one or two conditions that pick out a change in the squared error.

Each row has a share of the change, and the period's rows a share of the weight. A slice scores as the likelihood of
one error variance inside it and another outside, less a price for each thing that it says. So it gains by leaving
out rows that did not change, and by taking in all that did.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from r2stream.jit import Floats, Ints
from r2stream.query.columns import Column
from r2stream.text.buffers import Mask

# A slice holds this much of the change, which is this much more than its share of the rows.
LEAST_CHANGE, LEAST_LEAD = 0.5, 0.2
_MIN_ROWS = 5
_BINS = 40
# The two places after the bins.
_MISSING, _OTHER = _BINS, _BINS + 1
_MAX_CATEGORIES = 5
_BEAM = 5
# What a further category, a second bound and a second field cost: a share of the score, and so much a row.
_CATEGORY, _BOUND, _FIELD = np.array([0.01, 6.0]), np.array([0.015, 10.0]), np.array([0.03, 18.0])
# Of fields that do about equally well, the source's first is named.
_NEARLY = 0.9
_LOWS, _HIGHS = (each[:-1] for each in np.tril_indices(_BINS)[::-1])


class Condition(NamedTuple):
    """Bounds, codes, or with neither, that the value is missing."""

    column: Column
    low: float = -np.inf
    high: float = np.inf
    codes: tuple[int, ...] = ()

    @property
    def bounds(self) -> int:
        return int(self.low > -np.inf) + int(self.high < np.inf)

    @property
    def price(self) -> Floats:
        price: Floats = _CATEGORY * max(len(self.codes) - 1, 0) + _BOUND * (self.bounds == 2)
        price[0] += self.column.handicap * (self.bounds > 0)
        return price

    def holds(self) -> Mask:
        numbers, codes = self.column.numbers, self.column.codes
        if self.codes and codes is not None:
            return np.isin(codes, self.codes)
        if self.bounds and numbers is not None:
            return (self.low <= numbers) & (numbers <= self.high)
        return self.column.is_missing


Conditions = tuple[Condition, ...]


def rows_in(conditions: Conditions) -> Mask:
    found: Mask = np.logical_and.reduce([each.holds() for each in conditions])
    return found


class Change(NamedTuple):
    # For each row: its share of the change, its share of the weight, and whether it is of the worse period.
    parts: Floats
    # The change, as a multiple of the better period's error; and how many normal rows the evidence is worth.
    growth: float
    rows: float

    @np.errstate(all="ignore")
    def score(self, totals: Any, price: Any) -> Any:
        """`totals` has those three sums first, and `price` its two parts."""
        change, share, count = totals
        inside = share * np.log1p(change * self.growth / share)
        outside = (1 - share) * np.log(np.maximum(1 + (1 - change) * self.growth / (1 - share), 0.5))
        gain = (np.log1p(self.growth) - inside - outside) * (1 - price[0]) - price[1] / self.rows
        may_be_named = (
            (change >= LEAST_CHANGE) & (change - share >= LEAST_LEAD) & (count >= _MIN_ROWS) & (share < 0.99)
        )
        return np.where(may_be_named, gain, -np.inf)

    def of(self, conditions: Conditions) -> float:
        price = sum(each.price for each in conditions) + _FIELD * (len(conditions) - 1)
        return float(self.score(self.parts @ rows_in(conditions), price))


class _Binned(NamedTuple):
    column: Column
    bins: Ints
    # Where each bin of numbers starts, or each bin's code.
    edges: Floats | None = None
    codes: Ints | None = None


def _binned(column: Column, change: Change) -> Iterator[_Binned]:
    parts, shares, is_now = change.parts
    if column.codes is not None and column.labels:
        own = np.bincount(column.codes + 1, parts, len(column.labels) + 1)[1:]
        codes = np.argsort(-own, kind="stable")[:_BINS]
        bins = np.full(len(column.labels) + 1, _OTHER)
        bins[codes] = np.arange(len(codes))
        yield _Binned(column, np.where(column.is_missing, _MISSING, bins[column.codes]), codes=codes)
    if column.numbers is not None and len(rows := np.flatnonzero((is_now > 0) & ~column.is_missing)):
        # Half of the bins go where the change is, so that a small slice has several.
        rows = rows[column.numbers[rows].argsort()]
        mass = (shares[rows] + np.abs(parts[rows]) / np.abs(parts * is_now).sum()).cumsum()
        edges = np.unique(column.numbers[rows[mass.searchsorted(np.arange(_BINS) * mass[-1] / _BINS)]])
        bins = (edges.searchsorted(column.numbers, "right") - 1).clip(min=0)
        yield _Binned(column, np.where(column.is_missing, _MISSING, bins), edges)


def _best_of(binned: _Binned, totals: Floats, change: Change, price: Floats) -> tuple[float, Condition]:
    column, edges = binned.column, binned.edges
    missing, price = change.score(totals[:, _MISSING], price), price + np.array([column.handicap, 0])
    if edges is not None:
        is_real = len(edges) > _HIGHS
        lows, highs = np.append(_LOWS[is_real], _BINS - 1), np.append(_HIGHS[is_real], _BINS - 1)
        sums = np.pad(totals[:, :_BINS].cumsum(axis=1), ((0, 0), (1, 0)))
        has_low, has_high = lows > 0, highs < len(edges) - 1
        scores = change.score(
            sums[:, highs + 1] - sums[:, lows], price[:, None] + np.outer(_BOUND, has_low & has_high)
        )
        best = int(np.where(has_low | has_high, scores, -np.inf).argmax())
        low = edges[lows[best]] if has_low[best] and lows[best] < len(edges) else -np.inf
        high = np.nextafter(edges[highs[best] + 1], -np.inf) if has_high[best] else np.inf
        found = Condition(column, float(low), float(high))
        score = scores[best] if found.bounds else -np.inf
    else:
        assert binned.codes is not None
        own = totals[:, : len(binned.codes)]
        density = np.where(own[2] >= 3, own[0] / (own[1] + _MIN_ROWS / change.rows), -np.inf)
        order = np.argsort(-density, kind="stable")[:_MAX_CATEGORIES]
        scores = change.score(
            own[:, order].cumsum(axis=1), price[:, None] + np.outer(_CATEGORY, np.arange(len(order)))
        )
        score, found = (
            scores.max(),
            Condition(column, codes=tuple(binned.codes[order[: scores.argmax() + 1]].tolist())),
        )
    return (float(missing), Condition(column)) if missing >= score else (float(score), found)


def _ranked(
    all_binned: Sequence[_Binned], change: Change, beside: Conditions = ()
) -> list[tuple[float, Condition]]:
    """Each field's best condition, given those `beside` it. The best comes first."""
    rows = rows_in(beside).nonzero()[0] if beside else slice(None)
    parts, price = change.parts[:, rows], sum((each.price + _FIELD for each in beside), np.zeros(2))
    found = []
    for binned in all_binned:
        if not any(each.column is binned.column for each in beside):
            bins = binned.bins[rows]
            found.append(
                _best_of(
                    binned, np.array([np.bincount(bins, each, _OTHER + 1) for each in parts]), change, price
                )
            )
    return sorted((each for each in found if each[0] > -np.inf), key=lambda each: -each[0])


def _tightened(conditions: Conditions, place: int, side: str, change: Change) -> Conditions:
    """With that bound at the best value of any row, and then at the roundest number that does as well."""
    own, sign = conditions[place], 1 if side == "high" else -1
    assert own.column.numbers is not None

    def at(bound: float) -> Conditions:
        return (*conditions[:place], own._replace(**{side: bound}), *conditions[place + 1 :])  # type: ignore[arg-type]

    open_ended = at(sign * np.finfo(np.float64).max)
    rows = rows_in(open_ended).nonzero()[0]
    rows = rows[(sign * own.column.numbers[rows]).argsort()]
    values = own.column.numbers[rows]
    lasts = np.flatnonzero(np.append(values[1:] != values[:-1], True))
    exact = float(
        values[lasts[change.score(change.parts[:, rows].cumsum(axis=1)[:, lasts], np.zeros(2)).argmax()]]
    )
    enough = 0.995 * change.of(at(exact))
    rounded = (float(f"{exact:.{digits}g}") for digits in range(1, 8))
    scale = 10.0 ** np.floor(np.log10(np.ptp(values) or 1))
    candidates = chain((float(np.round(exact / scale) * scale) + 0.0,), rounded)
    return at(next((each for each in candidates if change.of(at(each)) >= enough), exact))


def best_slice(columns: Sequence[Column], change: Change) -> Conditions:
    """Empty if no slice holds enough of it."""
    all_binned = [each for column in columns for each in _binned(column, change)]
    if not (singles := _ranked(all_binned, change)):
        return ()
    score, order = singles[0][0], {id(column): number for number, column in enumerate(columns)}
    near = (each for own, each in singles if own >= min(_NEARLY * score, score))
    best: Conditions = (min(near, key=lambda each: order[id(each.column)]),)
    for _, first in singles[:_BEAM]:
        for pair_score, second in _ranked(all_binned, change, (first,))[:1]:
            own = [each for each in all_binned if each.column is first.column]
            pair_score, refit = max(
                [(pair_score, first), *_ranked(own, change, (second,))], key=itemgetter(0)
            )
            if pair_score > score:
                score, best = pair_score, (refit, second)
    for place, side in ((place, side) for place in range(len(best)) for side in ("low", "high")):
        if np.isfinite(getattr(best[place], side)):
            best = _tightened(best, place, side, change)
    return tuple(sorted(best, key=lambda each: order[id(each.column)]))
