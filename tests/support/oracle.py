"""Slow, obviously right answers, in exact rational arithmetic."""

import json
import math
from collections import defaultdict
from datetime import datetime
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

SHARED = Path(__file__).parents[3] / "shared"


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"../shared/{name} is absent")
    return SHARED / name


def _hard_rows(rng):
    """(name, y, ŷ, w, window) for inputs on which sums of raw squares, or windows by subtraction, go wrong."""

    def near(count, offset=0.0, spread=1.0):
        y = offset + spread * rng.normal(size=count)
        return y, y + 0.4 * spread * rng.normal(size=count)

    for offset in (1e9, -1e12, 1e15):
        yield f"offset {offset:g}", *near(7, offset, 0.5), None, None
        yield f"offset {offset:g}, rolling", *near(150, offset, 0.5), None, 5
    for column, name in enumerate("ypw"):
        for spike in (1e13, 1e29, 1e200, np.inf, np.nan, -1.0, 0.0):
            for age in (2, 5, 70):
                columns = [*near(80), rng.uniform(0.1, 3, 80)]
                columns[column][-1 - age] = spike
                yield f"{name} was {spike:g}, {age} rows ago", *columns, 5
    y, p = near(12)
    yield "turns constant", np.append(y, [0.3] * 5), np.append(p, [0.7] * 5), None, 5
    yield "constant and perfect", np.full(6, 0.3), np.full(6, 0.3), None, None
    yield "weights run out", y, p, np.repeat([1.0, 0.0], 6), 5
    yield "one weight", y, p, np.eye(12)[4], None
    yield "weights that add up to under 1", y, p, np.full(12, 0.01), None
    yield "far below zero", y, 1e6 - p, None, None
    yield "no rows", y[:0], p[:0], None, None
    yield "one row", y[:1], p[:1], None, None
    yield "fading outlier", *(column + 1e14 * 0.7 ** np.arange(200) for column in near(200)), None, 5
    narrow = [("float32", 3e6, 2), ("float32", 0, 1e20), ("uint8", 128, 30), ("int32", 0, 4e8)]
    for dtype, offset, spread in narrow:
        yield f"{dtype} at {offset:g}", *(each.astype(dtype) for each in near(9, offset, spread)), None, None


def numeric_cases():
    """Our own, and those in ../shared if it is there."""
    cases = []
    for name, y, p, w, window in _hard_rows(np.random.default_rng(0)):
        rows = list(zip(y.tolist(), p.tolist(), np.ones(len(y)) if w is None else w, strict=True))
        given = {"y_true": y, "y_pred": p, "weight": w, "dtype": y.dtype, "window": window}
        cases.append({"case": name, "exact": exact_r2(rows[-(window or 0) :])} | given)
    path = SHARED / "cases/numeric.jsonl"
    return cases + [json.loads(line) for line in (path.read_text().splitlines() if path.exists() else [])]


def case_columns(case):
    y, p = (
        np.array([float(value) for value in case[name]]).astype(case["dtype"])
        for name in ("y_true", "y_pred")
    )
    return y, p, None if case["weight"] is None else np.array(case["weight"])


def usable(y, p, w=1.0):
    return None not in (y, p, w) and abs(y) <= 1e50 and abs(p) <= 1e50 and 0 < w <= 1e30


def exact_rows(rows):
    return [(*map(Fraction, map(float, row)), Fraction(1))[:3] for row in rows if usable(*row)]


def exact_r2(rows):
    """Of (y, ŷ) or (y, ŷ, w) rows; None where it is undefined."""
    rows = exact_rows(rows)
    if len(rows) < 2:
        return None
    mean = sum(w * y for y, _, w in rows) / sum(w for *_, w in rows)
    ss_tot = sum(w * (y - mean) ** 2 for y, _, w in rows)
    return float(1 - sum(w * (y - p) ** 2 for y, p, w in rows) / ss_tot) if ss_tot else None


def exact_skill(rows):
    """Of (y, ŷ, w, b) rows: how many are compared, and the skill or None."""
    rows = [[Fraction(float(each)) for each in row] for row in rows if usable(*row[:3]) and usable(0, row[3])]
    base = sum(w * (y - b) ** 2 for y, _, w, b in rows)
    return len(rows), float(1 - sum(w * (y - p) ** 2 for y, p, w, _ in rows) / base) if base else None


# The powers of dy, dp, de and e in each weighted sum of a state.
_POWERS = {
    "weight": (0, 0, 0, 0),
    "ss_tot": (2, 0, 0, 0),
    "ss_res": (0, 0, 0, 2),
    "dp2": (0, 2, 0, 0),
    "de2": (0, 0, 2, 0),
    "dy_dp": (1, 1, 0, 0),
    "dp_de": (0, 1, 1, 0),
    "dy3": (3, 0, 0, 0),
    "dy4": (4, 0, 0, 0),
    "e4": (0, 0, 0, 4),
    "e2_dy": (1, 0, 0, 2),
    "e2_dy2": (2, 0, 0, 2),
}
# By Cauchy and Schwarz, a mixed sum is within the geometric mean of these two.
_BOUNDS = {
    "dy_dp": ("ss_tot", "dp2"),
    "dp_de": ("dp2", "de2"),
    "dy3": ("ss_tot", "dy4"),
    "e2_dy": ("e4", "ss_tot"),
    "e2_dy2": ("e4", "dy4"),
}


def exact_moments(rows):
    """{field: (its value, the size that its rounding is measured against)}, for at least one usable row."""
    # The error is taken as the state takes it, rounded once.
    rows = [(y, p, Fraction(float(y - p)), w) for y, p, w in exact_rows(rows)]
    weights = [w for *_, w in rows]
    means = [sum(row[column] * row[3] for row in rows) / sum(weights) for column in range(3)]
    terms = [(y - means[0], p - means[1], e - means[2], e) for y, p, e, _ in rows]

    def total(powers):
        return sum(
            w * math.prod(map(pow, row, powers, strict=True)) for row, w in zip(terms, weights, strict=True)
        )

    sums = {name: float(total(powers)) for name, powers in _POWERS.items()}
    return {
        name: (value, math.prod(math.sqrt(sums[each]) for each in _BOUNDS.get(name, (name, name))))
        for name, value in sums.items()
    }


def assert_r2(actual, expected, context=None):
    if expected is None:
        assert actual is None or math.isnan(actual), (actual, context)
    else:
        assert actual is not None, (expected, context)
        assert abs(actual - expected) <= 1e-11 * max(1, abs(expected)), (actual, expected, context)


def awkward_rows(rng, count, weighted=True):
    """Rows at any offset and spread, with spikes, constant stretches, bad values and lopsided weights."""
    spread = 10.0 ** rng.choice([-45, -8, -1, 0, 6, 30])
    y = spread * (rng.choice([0, 1e3, 1e9, 1e13, -1e15]) + rng.normal(size=count))
    p = y + spread * rng.choice([0, 1e-9, 0.3, 100]) * rng.normal(size=count)
    w = 10.0 ** rng.uniform(-25, 25, count) if weighted and rng.random() < 0.4 else np.ones(count)
    for _ in range(rng.integers(0, 5) if count else 0):
        row, column = rng.integers(count), [y, p, w][rng.integers(3 if weighted else 2)]
        column[row] = rng.choice(
            [np.nan, np.inf, 1e200, 0.0, -1.0, spread * 1e14 if column is not w else 1e29]
        )
    if count and rng.random() < 0.3:
        start = rng.integers(count)
        y[start : start + count // 2] = y[start]
    return list(zip(y.tolist(), p.tolist(), w.tolist(), strict=True))


def exact_windows(rows, window_s, step_s):
    """From (segment, time in seconds, y, ŷ) rows: {(segment, window end): (n, skipped, R²)}."""
    members, newest = defaultdict(list), defaultdict(lambda: -math.inf)
    for segment, time_s, *values in rows:
        first_end = (int(time_s // step_s) + 1) * step_s
        newest[segment] = max(newest[segment], first_end)
        for end in range(first_end, first_end + window_s, step_s):
            members[segment, end].append(values)
    return {
        key: (n := len(exact_rows(values)), len(values) - n, exact_r2(values))
        for key, values in members.items()
        if key[1] <= newest[key[0]]
    }


def by_window(results, segment="model"):
    """The last result for each segment and window end."""

    def seconds(end):
        return (
            end
            if isinstance(end, int)
            else (datetime.fromisoformat(end) if isinstance(end, str) else end).timestamp()
        )

    return {(result.get(segment), seconds(result["window_end"])): result for result in results}


def assert_windows(results, expected):
    found = by_window(results)
    assert found.keys() == expected.keys()
    for key, (n, skipped, r2) in expected.items():
        assert (found[key]["n"], found[key]["skipped"]) == (n, skipped), key
        assert_r2(found[key]["r2"], r2, key)


START_S = 1_700_000_040


def stream(count, seed=0, seconds=1800, models=("a", "b", "c")):
    """Records in time order."""
    rng = np.random.default_rng(seed)
    times = START_S + np.sort(rng.integers(0, seconds, count))
    y = rng.normal(100, 20, count).round(3)
    p = y + rng.normal(0, 5, count)
    columns = (rng.choice(models, count).tolist(), times.tolist(), y.tolist(), p.tolist())
    return [
        dict(zip(("model", "ts", "y_true", "y_pred"), row, strict=True)) for row in zip(*columns, strict=True)
    ]


def windows_of(records, window_s, step_s):
    return exact_windows(
        [(each["model"], each["ts"], each["y_true"], each["y_pred"]) for each in records], window_s, step_s
    )
