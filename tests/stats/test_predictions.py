"""`pred_mean` and `pred_std` cover every usable prediction, labelled or not."""

import gzip
import math
import shutil

import numpy as np
import pytest

from r2stream import DecayedR2, Monitor, OnlineR2, RollingR2, windowed_r2
from r2stream.stats.figures import figures_of
from r2stream.stats.grouping import reduce_rows
from r2stream.stats.state import as_floats, merge_into
from r2stream.stats.values import Values
from tests.support.command import ROOT, r2stream
from tests.support.oracle import awkward_rows, exact_rows


def assert_predictions(mean, std, p, w):
    rows = exact_rows(zip(p, p, w, strict=True))
    if not rows:
        assert math.isnan(mean) and math.isnan(std)
        return
    weight = sum(w for *_, w in rows)
    exact_mean = sum(w * p for p, _, w in rows) / weight
    exact_std = math.sqrt(sum(w * (p - exact_mean) ** 2 for p, _, w in rows) / weight)
    assert mean == pytest.approx(float(exact_mean), rel=1e-13, abs=1e-11 * exact_std)
    assert std == pytest.approx(exact_std, rel=1e-10, abs=0)


def state_of(y, p):
    return reduce_rows(
        np.zeros(len(y), np.int64), np.zeros(len(y), np.int32), Values(*np.array([y, p]))
    ).states


@pytest.mark.parametrize("seed", range(60))
def test_rows_without_a_usable_y_count(seed):
    rng = np.random.default_rng(seed)
    y, p, w = np.array(awkward_rows(rng, rng.integers(1, 50))).T
    y[rng.random(len(y)) < rng.choice([0, 0.3, 1])] = np.nan
    pairs, batch, rolling = OnlineR2(), OnlineR2(), RollingR2(50)
    for row in zip(y, p, w, strict=True):
        pairs.update(*row)
        pairs.get()
    batch.update_many(y, p, w)
    rolling.update_many(y, p, w)
    for report in (pairs.report(), batch.report(), rolling.report()):
        assert_predictions(report.pred_mean, report.pred_std, p, w)
    (result,) = windowed_r2({"y_true": y, "y_pred": p, "w": w}, weight="w").to_pylist()
    assert_predictions(result["pred_mean"], result["pred_std"], p, w)


def test_they_fade():
    faded = DecayedR2(1)
    for pair in [(None, 10.0), (1.0, 2.0), (None, 4.0), (3.0, 5.0)]:
        faded.update(*pair)
        faded.get()
    assert_predictions(faded.report().pred_mean, faded.report().pred_std, [10, 2, 4, 5], [1, 2, 4, 8])


def test_a_join_has_them_before_any_label_and_after_a_correction():
    p, w = [1.0, 2.0, np.nan, 8.0, 100.0, 3.0], [1.0, 2.0, 1.0, 0.5, 0.0, 1.0]
    with Monitor("ts", "1m", id="id", weight="w", max_delay="1h", time_format="s") as monitor:
        steps = [
            monitor.add_predictions({"id": range(6), "ts": range(6), "y_pred": p, "w": w}),
            monitor.add_labels({"id": [0, 1, 2], "y_true": [1.0, 3.0, 4.0]}),
            monitor.add_labels({"id": [1], "y_true": [2.5]}),
        ]
    results = [step.to_pylist()[-1] for step in steps]
    assert [(each["n"], each["skipped"], each["ss_res"]) for each in results] == [
        (0, 2, 0),
        (2, 2, 2),
        (2, 2, 0.5),
    ]
    for result in results:
        assert_predictions(result["pred_mean"], result["pred_std"], p, w)


@pytest.mark.parametrize(("old_y", "usable"), [([1, 2], 4), ([1, np.nan], np.nan)])
def test_an_older_state_gives_them_only_if_it_skipped_nothing(old_y, usable):
    old = state_of(old_y, [1.0, 3.0])
    as_floats(old)[0, 33:] = 0
    merge_into(old, state_of([np.nan, 5.0], [5.0, 7.0]))
    figures = figures_of(old)
    assert [figures["usable_predictions"][0], figures["pred_mean"][0]] == pytest.approx(
        [usable] * 2, nan_ok=True
    )


def test_an_older_join_gives_none(state):
    with gzip.open(ROOT / "tests/stored/1/state.db.gz") as packed, state.open("wb") as file:
        shutil.copyfileobj(packed, file)
    results = r2stream("query", state).results
    assert any(result["n"] for result in results)
    assert {(result["pred_mean"], result["pred_std"]) for result in results} == {(None, None)}
