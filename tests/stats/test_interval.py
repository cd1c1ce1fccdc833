"""The interval covers dependent and heavy-tailed rows, and does not depend on how they arrive."""

import gzip
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

from benchmarks import simulations
from r2stream import DecayedR2, Monitor, OnlineR2, RollingR2, windowed_r2
from r2stream.query.causes import split_change
from r2stream.stats.figures import figures_of
from r2stream.stats.grouping import reduce_rows
from r2stream.stats.panes import combine
from r2stream.stats.state import as_floats, merge_into
from r2stream.stats.values import NO_TICKS, Values
from tests.support.command import ROOT, r2stream
from tests.support.oracle import awkward_rows, exact_rows, usable

QUICK_PATHS = ("a time window of one step", "the same, a twentieth full", "a window of rows", "`OnlineR2`")


def dependent_rows(count, seed=0):
    y, p, _ = simulations.STREAMS["autocorrelation 0.95"](np.random.default_rng(seed), (count,))
    return y, p


def state_of(y, p, w=None, t=NO_TICKS):
    values = Values(y, p, t=t) if w is None else Values(y, p, w, t)
    return reduce_rows(np.zeros(len(y), np.int64), np.zeros(len(y), np.int32), values)


def ends(results):
    return np.array([results["r2_low"], results["r2_high"]])


def width(result):
    return np.log((1 - result["r2_low"]) / (1 - result["r2_high"]))


@pytest.mark.parametrize("stream", ["normal", "autocorrelation 0.8", "claims"])
@pytest.mark.parametrize(
    "path",
    [
        each if each in QUICK_PATHS else pytest.param(each, marks=pytest.mark.slow)
        for each in simulations.PATHS
    ],
)
def test_it_covers_on_every_path(path, stream):
    # The counts cannot tell how many labels are shared there, so they understate how few rows hold the tails.
    least = 0.85 if (path, stream) == ("a roll-up with shared labels", "claims") else 0.91
    assert least <= simulations.coverage(stream, 200, 5000, path) <= 0.985


@pytest.mark.parametrize("stream", ["Laplace", "t(5)", "autocorrelation 0.8, R² 0.2", "claims, mostly luck"])
@pytest.mark.parametrize("rows", [200, 1000])
def test_it_covers_other_streams(stream, rows):
    assert 0.91 <= simulations.coverage(stream, rows, 2000, seed=1) <= 0.985


def test_claims_need_no_order():
    y, p, r2 = simulations.STREAMS["claims"](np.random.default_rng(1), (3000, 200))
    rows = {"y_true": y.ravel(), "y_pred": p.ravel(), "trial": np.arange(y.size) // 200}
    low, high = ends(windowed_r2(rows, by="trial"))
    assert np.mean((low <= r2) & (r2 <= high)) >= 0.91


@pytest.mark.parametrize("seed", range(60))
def test_stretches_hold_exact_sums_in_any_order_and_batches(seed):
    rng = np.random.default_rng(seed)
    rows = awkward_rows(rng, rng.integers(1, 80))
    ticks = np.sort(rng.integers(0, 10 ** rng.integers(0, 15), len(rows))) + rng.choice(
        [0, -40, 1_700_000_000_000_000]
    )
    first, last = int(ticks[0]), int(ticks[-1])
    level = next(level for level in range(64) if (last >> level) - (first >> level) < 8)
    counted = exact_rows(rows)
    stretches = [
        (int(tick) >> level) - (first >> level) for tick, row in zip(ticks, rows, strict=True) if usable(*row)
    ]
    mean = sum(w * y for y, _, w in counted) / (sum(w for *_, w in counted) or 1)
    expected = np.zeros((3, 8), object)
    for stretch, (y, p, w) in zip(stretches, counted, strict=True):
        expected[:, stretch] += [w, w * (y - mean) ** 2, w * Fraction(float(y - p)) ** 2]
    values = Values(*np.array(rows).T.copy(), ticks)
    batches = np.array_split(rng.permutation(len(rows)), rng.integers(1, len(rows) + 1))
    for panes in (state_of(*values[:4]), combine([state_of(*values.take(batch)[:4]) for batch in batches])):
        for name, sums in zip(("weight", "dy2", "e2"), expected.astype(float), strict=True):
            assert panes.states[f"stretch_{name}"][0] == pytest.approx(sums, rel=0, abs=1e-10 * sums.sum()), (
                name
            )


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("step", ["10m", "1m"])
def test_neither_order_nor_batches_nor_restarts_change_a_time_window(step, weight, state):
    rng, (y, p) = np.random.default_rng(0), dependent_rows(9000)
    y[::97] = np.nan
    columns = {"ts": np.arange(9000) // 5, "model": rng.integers(0, 2, 9000), "w": rng.uniform(1, 2, 9000)}
    table = pa.table(columns | {"y_true": y, "y_pred": p})
    settings = {
        "time": "ts",
        "window": "10m",
        "step": step,
        "by": "model",
        "weight": weight,
        "time_format": "s",
    }
    expected = ends(windowed_r2(table, **settings))
    shuffled = table.take(rng.permutation(9000))
    assert ends(windowed_r2(shuffled, **settings)) == pytest.approx(expected, rel=1e-10)
    for start, stop in [(0, 1), (1, 40), (40, 5000), (5000, 9000)]:
        with Monitor(**settings, state=state) as monitor:
            monitor.update(shuffled[start:stop])
            stored = monitor.query("10m")
    assert ends(stored) == pytest.approx(expected, rel=1e-10)


def test_batches_do_not_change_a_window_of_rows():
    table = pa.table(dependent_rows(2000), names=["y_true", "y_pred"])
    with Monitor(window=500, step=250) as monitor:
        for batch in table.to_batches(333):
            monitor.update(batch)
        assert ends(monitor.query(500)) == pytest.approx(
            ends(windowed_r2(table, window=500, step=250)), rel=1e-10
        )


@pytest.mark.parametrize(
    "make", [OnlineR2, lambda: RollingR2(700), lambda: DecayedR2(80), lambda: DecayedR2("80s")]
)
@pytest.mark.parametrize("count", [900, 700_000])
def test_batches_do_not_change_an_accumulator(make, count):
    y, p = dependent_rows(count)
    y, t = y.astype(np.float32), np.arange(count)
    y[:3] = np.nan
    whole, pieces = make(), make()
    whole.update_many(y, p, t=t)
    for row in range(600):
        pieces.update(y[row], p[row], t=row)
        if row < 200:
            pieces.get()
    pieces = type(pieces).from_bytes(pieces.to_bytes())
    for cut in np.split(t[600:], [7, 100]):
        pieces.update_many(y[cut], p[cut], t=cut)
    one, other = whole.report(), pieces.report()
    assert (one.r2_low, one.r2_high) == pytest.approx((other.r2_low, other.r2_high), rel=1e-9)


@pytest.mark.parametrize("seed", range(30))
def test_merged_accumulators_lose_no_stretch(seed):
    rng, (y, p) = np.random.default_rng(seed), dependent_rows(500)
    total = OnlineR2()
    for cut in np.split(np.arange(500), np.sort(rng.integers(0, 500, 3))):
        (part := OnlineR2()).update_many(y[cut], p[cut])
        total = total.merge(part)
    state = total._state()[0]
    sums = [state[f"stretch_{name}"].sum() for name in ("weight", "dy2", "e2")]
    assert sums == pytest.approx([500, total.report().ss_tot, total.report().ss_res])


@pytest.mark.parametrize("time", [None, "ts"])
def test_rolling_up_models_that_share_labels_is_no_surer_than_one_of_them(time):
    rng = np.random.default_rng(0)
    y = rng.normal(size=600)
    rows = {"id": np.arange(600), "ts": np.arange(600), "city": np.arange(600) % 2}
    rows["y_pred"] = y + rng.normal(0, 0.5, 600)
    with Monitor(time, time and "1h", by=["city", "model"], id="id", time_format="s") as monitor:
        for model in "ab":
            monitor.add_predictions(rows | {"model": [model] * 600})
        monitor.add_labels({"id": rows["id"], "y_true": y})
        each, by_city, by_model = (monitor.query(by=by).to_pylist() for by in (None, "city", "model"))
    assert list(map(width, by_city)) == pytest.approx(list(map(width, each[::2])), rel=0.01)
    # A model's cities share nothing, so there the rows do add up.
    (alone,) = windowed_r2(rows | {"y_true": y}, time, time and "1h", time_format="s").to_pylist()
    assert list(map(width, by_model)) == pytest.approx([width(alone)] * 2)


def test_one_wild_prediction_does_not_hide_in_its_own_interval():
    y = np.random.default_rng(0).normal(size=500)
    p = y * 0.9
    p[77] = 60
    assert figures_of(state_of(y, p, t=np.arange(500)).states)["r2_high"] < 0


def test_a_window_that_holds_an_older_pane_rests_on_its_rows_alone(state):
    y, p = dependent_rows(400)
    mixed = state_of(y[:100], p[:100], t=np.arange(100)).states
    as_floats(mixed)[0, 33:] = 0
    merge_into(mixed, state_of(y[100:], p[100:], t=np.arange(100, 400)).states)
    assert ends(figures_of(mixed)) == pytest.approx(ends(figures_of(state_of(y, p).states)))
    state.write_bytes(gzip.decompress((ROOT / "tests/stored/1/state.db.gz").read_bytes()))
    assert any(result["r2_low"] is not None for result in r2stream("query", state, "--window", "1h").results)


def test_a_steady_model_with_dependent_errors_is_mostly_within_chance():
    y, p, _ = simulations.STREAMS["autocorrelation 0.8"](np.random.default_rng(0), (400, 2100))
    ticks, verdicts = np.arange(2100), []
    for rows in map(Values, y, p, strict=True):
        now, before = (
            state_of(*rows._replace(t=ticks).take(cut)[:4]) for cut in (slice(1800, None), slice(1800))
        )
        verdicts.append(split_change(now, before).is_significant)
    assert np.mean(verdicts) < 0.12
