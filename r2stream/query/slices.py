"""The slice that holds a change in the error, if one does beyond doubt, and what happened in it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from r2stream.jit import Floats
from r2stream.query.causes import PARTS
from r2stream.query.columns import Column, Table, shown_number
from r2stream.query.sampled import Drawn
from r2stream.query.slice_search import LEAST_LEAD, Change, Condition, Conditions, best_slice, rows_in
from r2stream.rows.sample import Sampled
from r2stream.text.buffers import Mask

MIN_ROWS = 30
# In standard errors. It is this high because thousands of slices were tried.
_SURE = 4.5
_MIN_SIDE_ROWS = 5
_WILD_ROWS, _WILD_TIMES = 4, 2.0


class Rows(NamedTuple):
    """Of both periods. Each one's weights add up to 1."""

    weights: Floats
    errors: Floats
    predictions: Floats
    is_worse: Mask

    def share(self, rows: Mask) -> float:
        return float(self.weights @ rows)

    def mean(self, values: Floats, rows: Mask) -> float:
        return float(self.weights @ (values * rows)) / max(self.share(rows), 1e-300)

    def mean_and_variance(self, values: Floats, rows: Mask, least_spread: float) -> tuple[float, float]:
        """The variance is the mean's. A few rows may show less spread than there is."""
        weights, mean = self.weights[rows] / self.share(rows), self.mean(values, rows)
        return mean, max(
            float(((weights * (values[rows] - mean)) ** 2).sum()), least_spread / int(rows.sum())
        )

    def line(self, rows: Mask) -> tuple[float, float, Floats]:
        """Their bias, the slope of their errors on ŷ, and their mean squared error from bias, scale and noise."""
        bias, centred = self.mean(self.errors, rows), self.predictions - self.mean(self.predictions, rows)
        spread = self.mean(centred**2, rows)
        slope = self.mean(centred * self.errors, rows) / spread if spread else 0.0
        rest = self.mean((self.errors - bias) ** 2, rows) - slope**2 * spread
        return bias, slope, np.array([bias**2, slope**2 * spread, rest])


def _tamed(rows: Sampled) -> Floats:
    """Their errors. No few rows may steer the search, so the largest are cut to a multiple of those that follow."""
    errors = rows["p"] - rows["y"]
    most = _WILD_TIMES * np.partition(np.abs(errors), -_WILD_ROWS - 1)[-_WILD_ROWS - 1]
    tamed: Floats = errors.clip(-most, most) if most else errors
    return tamed


def _rows_of(now: Drawn, before: Drawn, *, fell: bool) -> tuple[Rows, bool]:
    """And whether any error was cut."""
    rows = np.concatenate((now.sample.rows, before.sample.rows))
    weights = [each.multiples * each.sample.rows["w"] for each in (now, before)]
    errors = np.concatenate([_tamed(each.sample.rows) for each in (now, before)])
    is_worse = (np.arange(len(rows)) < len(now.multiples)) == fell
    found = Rows(np.concatenate([each / each.sum() for each in weights]), errors, rows["p"], is_worse)
    return found, bool((errors != rows["p"] - rows["y"]).any())


def _change_of(rows: Rows) -> Change | None:
    losses, is_worse = rows.errors**2, rows.is_worse
    worse, usual = rows.mean(losses, is_worse), rows.mean(losses, ~is_worse)
    if worse <= usual:
        return None
    parts = np.where(is_worse, 1, -1) * rows.weights * (losses - usual) / (worse - usual)
    usual = max(usual, 1e-9 * worse)
    tails = np.clip((rows.mean((losses / usual) ** 2, ~is_worse) - 1) / 2, 1, 4)
    fair_rows = 1 / (rows.weights[is_worse] ** 2).sum()
    return Change(
        np.array([parts, rows.weights * is_worse, is_worse]),
        worse / usual - 1,
        max(fair_rows, is_worse.sum() / 2) / tails,
    )


def _got_worse(rows: Rows, inside: Mask) -> bool:
    """By a greater factor than the rest did. Errors count by their logarithms, so a few wild ones prove nothing."""
    losses, is_worse = rows.errors**2, rows.is_worse
    worse, usual = rows.mean(losses, is_worse), rows.mean(losses, ~is_worse)
    sides = [inside, ~inside]
    are_known = min(np.count_nonzero(side & ~is_worse) for side in sides) >= _MIN_SIDE_ROWS
    scales = np.where(
        inside, *(rows.mean(losses, side & ~is_worse) if are_known else usual for side in sides)
    )
    scales = np.where(is_worse, worse / max(usual, 1e-9 * worse), 1) * np.maximum(scales, 1e-9 * worse)
    sizes = np.log1p(losses / scales)
    spread = rows.mean((sizes - rows.mean(sizes, is_worse)) ** 2, is_worse)
    groups = [side & period for period in [is_worse, ~is_worse][: 1 + are_known] for side in sides]
    means, variances = np.array([rows.mean_and_variance(sizes, each, spread) for each in groups]).T
    return bool(means @ [1, -1, -1, 1][: len(means)] > _SURE * variances.sum() ** 0.5)


def _grew(rows: Rows, inside: Mask) -> bool:
    (now, doubt), (before, other) = (
        rows.mean_and_variance(inside.astype(float), each, 0.0) for each in (rows.is_worse, ~rows.is_worse)
    )
    return bool(now - before > _SURE * (doubt + other) ** 0.5)


def _share_of_line(rows: Rows, inside: Mask) -> float:
    """What the slice would hold of a change that is only one of scale, for every row."""
    centred = (rows.predictions - rows.mean(rows.predictions, rows.is_worse)) ** 2
    return rows.mean(centred * inside, rows.is_worse) / max(rows.mean(centred, rows.is_worse), 1e-300)


def _cause(parts: Floats, old_parts: Floats) -> str:
    """Noise in the predictions makes them swing too much too. But then no line through them mends the errors."""
    cause = PARTS[int((parts - old_parts).argmax())]
    return "noise" if cause == "scale" and parts[2] > 2 * old_parts[2] else cause


def _spelt(condition: Condition) -> list[dict[str, Any]]:
    column, low, high, codes = condition
    tests: list[tuple[str, Any]] = [("is missing", None)]
    if codes and column.labels:
        labels = sorted((column.labels[code] for code in codes), key=lambda each: (str(type(each)), each))
        tests = [("in", labels) if len(labels) > 1 else ("=", labels[0])]
    elif low == high:
        tests = [("=", shown_number(low))]
    elif condition.bounds:
        tests = [(op, shown_number(bound)) for op, bound in ((">=", low), ("<=", high)) if np.isfinite(bound)]
    return [{"field": column.name, "op": op, "value": value} for op, value in tests]


class Slice(NamedTuple):
    conditions: Conditions
    # As docs/explain.md lists them.
    figures: dict[str, Any]
    # Of the errors on ŷ there.
    slope: float

    @property
    def spelt(self) -> list[dict[str, Any]]:
        return [test for each in self.conditions for test in _spelt(each)]


@np.errstate(all="ignore")
def find_slice(columns: Sequence[Column], table: Table, *, fell: bool, cause: str) -> Slice | None:
    """`cause` is that of the change as a whole."""
    rows, has_wild_rows = _rows_of(table.now, table.before, fell=fell)
    if not (change := _change_of(rows)) or not (conditions := best_slice(columns, change)):
        return None
    inside, is_worse = rows_in(conditions), rows.is_worse
    held, usual = float(change.parts[0] @ inside), rows.mean(rows.errors**2, ~is_worse)
    (bias, slope, parts), was_known = (
        rows.line(inside & is_worse),
        (inside & ~is_worse).sum() >= _MIN_SIDE_ROWS,
    )
    old_bias, _, old_parts = rows.line(inside & ~is_worse if was_known else ~is_worse)
    shares = rows.share(inside & is_worse), rows.share(inside & ~is_worse)
    has_only_grown = (
        was_known
        and (shares[0] - shares[1]) * (old_parts.sum() - usual) > shares[0] * (parts - old_parts).sum()
    )
    if not (_grew if has_only_grown else _got_worse)(rows, inside):
        return None
    if cause == "scale" and held < _share_of_line(rows, inside) + LEAST_LEAD:
        return None
    errors = [float(parts.sum() ** 0.5), float(old_parts.sum() ** 0.5) if was_known else float("nan")]
    order = 1 if fell else -1
    trends = (
        ("grew", "worse" if was_known else "new") if fell else ("shrank", "better" if was_known else "gone")
    )
    figures = {
        "change_share": held,
        **dict(zip(("row_share", "reference_row_share"), shares[::order], strict=True)),
        "cause": "mix" if has_only_grown else _cause(parts, old_parts),
        "trend": trends[0 if has_only_grown else 1],
        **dict(zip(("rmse", "reference_rmse"), errors[::order], strict=True)),
        "bias": bias if fell else old_bias if was_known else float("nan"),
        "estimated": has_wild_rows or not (table.now.is_whole and table.before.is_whole),
    }
    return Slice(conditions, figures, slope)
