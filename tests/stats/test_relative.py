"""`wape` and `mape`."""

import math

import numpy as np
import pytest

from r2stream import DecayedR2, OnlineR2, RollingR2, windowed_r2
from tests.support.command import ROOT
from tests.support.oracle import awkward_rows, exact_rows


def exact(rows):
    rows = exact_rows(rows)
    shares = [(w, abs(y - p) / abs(y)) for y, p, w in rows if y]
    if not shares:
        return math.nan, math.nan
    wape = sum(w * abs(y - p) for y, p, w in rows) / sum(w * abs(y) for y, _, w in rows)
    return float(wape), float(sum(w * share for w, share in shares) / sum(w for w, _ in shares))


@pytest.mark.parametrize("seed", range(30))
def test_against_exact_arithmetic(seed):
    rng = np.random.default_rng(seed)
    rows = awkward_rows(rng, int(rng.choice([1, 3, 40, 1500])))
    y, p, w = map(np.array, zip(*rows, strict=True))
    many, singly, rolling = OnlineR2(), OnlineR2(), RollingR2(2000)
    many.update_many(y, p, w)
    rolling.update_many(y, p, w)
    for row in rows:
        singly.update(*row)
        singly.get()
    (table,) = windowed_r2({"y_true": y, "y_pred": p, "w": w}, weight="w").to_pylist()
    found = [(each.report().wape, each.report().mape) for each in (many, singly, rolling)]
    for pair in (*found, (table["wape"], table["mape"])):
        assert pair == pytest.approx(exact(rows), rel=1e-11, abs=0, nan_ok=True)


def test_a_target_of_zero_counts_only_in_wape_and_both_fade():
    faded = DecayedR2(1)
    faded.update_many([0, -2, 4], [1, -3, 3])
    assert (faded.report().wape, faded.report().mape) == pytest.approx((1.75 / 5, 0.5 / 1.5))


def test_rows_of_format_1_give_neither():
    old = OnlineR2.from_bytes((ROOT / "tests/stored/1/online.bin").read_bytes())
    old.update(3, 2)
    assert math.isnan(old.report().wape) and math.isnan(old.report().mape)
