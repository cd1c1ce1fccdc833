import dataclasses
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import metrics

from r2stream import DecayedR2, InputError, OnlineR2, RollingR2, rolling_r2, windowed_r2
from tests.support.oracle import assert_r2, awkward_rows, exact_r2

KINDS = [
    lambda **more: OnlineR2(**more),
    lambda **more: RollingR2(50, **more),
    lambda **more: RollingR2(period="50s", **more),
    lambda **more: DecayedR2(20, **more),
    lambda **more: DecayedR2("20s", **more),
]
Y, P = [1, 2, 4, 7], [1.5, 2.5, 3, 7.5]


def report_of(y, p, w=None, **settings):
    accumulator = OnlineR2(**settings)
    accumulator.update_many(y, p, w)
    return accumulator.report()


def close(one, other):
    mine, theirs = map(dataclasses.asdict, (one, other))
    same_status = mine.pop("status") == theirs.pop("status")
    return same_status and mine == pytest.approx(theirs, rel=1e-9, abs=1e-12, nan_ok=True)


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    y = rng.gamma(2, 10, 400)
    return y, 0.8 * y + 6 + rng.normal(0, 4, 400), rng.uniform(0.5, 2, 400)


def test_figures_match_independent_ones(rows):
    y, p, w = rows
    (var_y, cov), (_, var_p) = np.cov(y, p, aweights=w, ddof=0)
    r2, bias = metrics.r2_score(y, p, sample_weight=w), np.average(p - y, weights=w)
    expected = {
        "r2": r2,
        "adjusted_r2": 1 - (1 - r2) * 399 / 396,
        "ss_res": (w * (y - p) ** 2).sum(),
        "ss_tot": var_y * w.sum(),
        "explained_variance": metrics.explained_variance_score(y, p, sample_weight=w),
        "variance_ratio": var_p / var_y,
        "pearson_r2": cov**2 / var_p / var_y,
        "rmse": metrics.root_mean_squared_error(y, p, sample_weight=w),
        "mae": metrics.mean_absolute_error(y, p, sample_weight=w),
        "bias": bias,
        "target_mean": np.average(y, weights=w),
        "target_std": var_y**0.5,
        "loss_bias": bias**2 / var_y,
        "loss_scale": (cov / var_p - 1) ** 2 * var_p / var_y,
        "loss_noise": 1 - cov**2 / var_p / var_y,
    }
    report = report_of(y, p, w, n_features=3)
    assert {name: getattr(report, name) for name in expected} == pytest.approx(expected, rel=1e-10)


def test_least_squares_fit_has_three_equal_figures(rows):
    y, x, _ = rows
    report = report_of(y, np.polyval(np.polyfit(x, y, 1), x))
    assert [report.explained_variance, report.variance_ratio] == pytest.approx([report.r2] * 2, abs=1e-12)


@pytest.mark.parametrize(("slope", "noise"), [(1, 1e-9), (1e-9, 1e-10), (1, 1e6), (-2, 1), (1 + 1e-7, 0)])
def test_losses_add_up_near_perfect_and_near_constant(rows, slope, noise):
    y = rows[0]
    report = report_of(y, slope * y + noise * rows[1][::-1])
    total = report.loss_bias + report.loss_scale + report.loss_noise
    assert total == pytest.approx(report.ss_res / report.ss_tot, rel=1e-9, abs=0)


def test_constant_prediction():
    report = report_of(Y, [0.1] * 4)
    assert (report.loss_scale, report.loss_noise) == (0, 1)
    assert np.isnan(report.pearson_r2)


def test_statuses_and_causes():
    assert [report_of(y, y).status for y in ([], [1], [0.1] * 3, [1, 2])] == ["too_few_rows"] * 2 + [
        "constant_target",
        "ok",
    ]
    report = report_of(
        [None, 1, np.inf, 1e51, 1, 1, 1], [1, np.nan, 1, 1, 1, 1, 1], [1, 1, 1, 1, -1, 1e31, 0]
    )
    counts = [report.skipped_null, report.skipped_nan, report.skipped_infinite, report.skipped_too_large]
    assert (report.n, report.skipped, counts, report.skipped_bad_weight, report.skipped_zero_weight) == (
        0,
        7,
        [1] * 4,
        2,
        1,
    )


def test_interval_uses_the_effective_sample_size(rows):
    y, p, _ = rows
    # Without times, so that only the weights matter and not where the light rows stand.
    plain, scaled = (
        windowed_r2({"y_true": y[: len(w)], "y_pred": p[: len(w)], "w": w}, weight="w").to_pylist()[0]
        for w in ([1.0] * 50, [1e-9] * 50 + [1e-25] * 350)
    )
    assert plain["r2_low"] < plain["r2"] < plain["r2_high"] < 1
    assert (scaled["r2_low"], scaled["r2_high"]) == pytest.approx(
        (plain["r2_low"], plain["r2_high"]), rel=1e-9
    )


@pytest.mark.parametrize("kind", KINDS)
def test_batch_boundaries_and_merging_never_matter(kind, rows):
    y, p, w = rows
    t = np.arange(400)
    whole, pairs, parts = kind(), kind(), [kind() for _ in range(4)]
    whole.update_many(y, p, w, t)
    for row in range(400):
        pairs.update(y[row], p[row], w[row], t[row])
    for part, cut in zip(parts, np.split(t, [200, 380, 380]), strict=True):
        part.update_many(y[cut], p[cut], w[cut], t[cut])
    a, b, empty, c = parts
    before = a.to_bytes()
    for other in (pairs, a.merge(b).merge(empty).merge(c), a.merge(b.merge(c)), empty.merge(whole)):
        assert close(other.report(), whole.report())
        assert other.get() == pytest.approx(whole.get(), abs=1e-12)
    assert a.to_bytes() == before


@pytest.mark.parametrize("kind", KINDS)
def test_copies_go_on_as_the_original_does(kind, rows):
    y, p, _ = rows
    original = kind(n_features=2)
    for row in range(300):
        original.update(y[row], p[row], t=row)
    copies = [pickle.loads(pickle.dumps(original)), type(original).from_bytes(original.to_bytes())]
    for each in (original, *copies):
        each.update_many(y[300:310], p[300:310], t=np.arange(300, 310))
    assert all(close(copy.report(), original.report()) for copy in copies)


def test_foreign_bytes_are_refused():
    data = OnlineR2().to_bytes()
    for bad, reason in [
        (b"junk", "not a serialized"),
        (data[:-1], "checksum"),
        (data[:4] + b"\x09" + data[5:], "format 9"),
    ]:
        with pytest.raises(InputError, match=reason):
            OnlineR2.from_bytes(bad)
    with pytest.raises(InputError, match="hold a OnlineR2"):
        RollingR2.from_bytes(data)
    with pytest.raises(InputError, match="settings differ"):
        RollingR2(3).merge(RollingR2(4))


@pytest.mark.parametrize(
    "wrap",
    [
        tuple,
        lambda values: np.array(values, "f4"),
        lambda values: np.array(values)[:, None],
        lambda values: np.repeat(values, 2)[::2],
        lambda values: [Decimal(value) for value in values],
        lambda values: pa.array([0, *values])[1:],
        lambda values: pa.chunked_array([values[:1], values[1:]], pa.float64()),
        lambda values: pa.array(values).dictionary_encode(),
        lambda values: pd.Series(values, index=[9, 8, 7, 6], dtype="Float64"),
        lambda values: pl.Series(values, dtype=pl.Float64),
    ],
)
def test_containers(wrap):
    assert_r2(report_of(wrap(Y), wrap(P)).r2, 11 / 12)
    assert_r2(report_of(wrap(Y), P).r2, 11 / 12)


@pytest.mark.parametrize(
    "y", [pa.array([*Y, None]), pl.Series([*Y, None]), np.ma.array([*Y, 9], mask=[0] * 4 + [1])]
)
def test_nulls(y):
    report = report_of(y, [*P, 1])
    assert (report.n, report.skipped_null) == (4, 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "bad",
    [
        lambda m: m.update("1", 2, t=9),
        lambda m: m.update(1, "x", 5.0, t=9),
        lambda m: m.update(1, 2, "heavy", t=9),
        lambda m: m.update([1, 2], [1, 2], t=9),
        lambda m: m.update_many([1, 2], [1], t=[9, 9]),
        lambda m: m.update_many([1, 2], [1, 2], [1], t=[9, 9]),
        lambda m: m.update_many([1, 2], [[1, 2], [1, 2]], t=[9, 9]),
        lambda m: m.update_many([1, "two"], [1, 2], t=[9, 9]),
    ],
)
def test_a_failed_update_changes_nothing(kind, bad):
    tried, untouched = kind(), kind()
    for row in range(4):
        for each in (tried, untouched):
            each.update(Y[row], P[row], t=row)
        with pytest.raises(InputError):
            bad(tried)
    assert close(tried.report(), untouched.report())


@pytest.mark.parametrize("multioutput", ["raw_values", "uniform_average", "variance_weighted", [1, 2, 5]])
def test_several_outputs(rows, multioutput):
    y, p = (column[:399].reshape(-1, 3) * [1, 10, 100] for column in rows[:2])
    accumulator = OnlineR2(multioutput=multioutput)
    accumulator.update(y[0], p[0])
    accumulator.update_many(pd.DataFrame(y[1:50]), pl.DataFrame(p[1:50]))
    rest = OnlineR2(multioutput=multioutput)
    rest.update_many(y[50:], p[50:])
    both = OnlineR2.from_bytes(accumulator.merge(rest).to_bytes())
    assert both.get() == pytest.approx(metrics.r2_score(y, p, multioutput=multioutput))
    assert [report.n for report in both.report()] == [133] * 3
    with pytest.raises(InputError, match="outputs"):
        both.update(1.0, 2.0)


@pytest.mark.parametrize("seed", range(30))
def test_time_window_with_equal_and_late_times(seed):
    rng = np.random.default_rng(seed)
    rows = awkward_rows(rng, 600)
    times = (np.arange(600) // 3 - rng.integers(0, rng.choice([1, 5, 30]), 600) + 100).tolist()
    window, end = RollingR2(period="12s"), 0
    while end < 600:
        start, end = end, min(end + rng.choice([1, 1, 1, 4, 40]), 600)
        if rng.random() < 0.5:
            window.update_many(*np.array(rows[start:end]).T, t=times[start:end])
        else:
            for row in range(start, end):
                window.update(*rows[row], t=times[row])
        assert_r2(
            window.get(),
            exact_r2(row for row, t in zip(rows, times[:end], strict=False) if t > max(times[:end]) - 12),
        )


def test_kinds_of_time_agree():
    noon = datetime(2024, 6, 1, 12, tzinfo=UTC)
    window = RollingR2(period=timedelta(minutes=5))
    window.update(100, 0, t=noon - timedelta(minutes=5))
    times = [
        noon.astimezone(ZoneInfo("Asia/Tokyo")),
        noon.timestamp(),
        np.datetime64("2024-06-01T12:00"),
        pd.Timestamp(noon),
    ]
    for y, p, t in zip(Y, P, times, strict=True):
        window.update(y, p, t=t)
    assert_r2(window.get(), 11 / 12)
    for t, reason in [(None, "needs t="), (float("nan"), "not a time"), ("soon", "not a time")]:
        with pytest.raises(InputError, match=reason):
            window.update(1, 2, t=t)


@pytest.mark.parametrize(
    "make",
    [
        RollingR2,
        lambda: RollingR2(0),
        lambda: RollingR2("5m"),
        lambda: RollingR2(period=5),
        lambda: DecayedR2(-1.0),
        lambda: OnlineR2(-1),
    ],
)
def test_bad_settings(make):
    with pytest.raises(InputError):
        make()


def _big_score(_=None):
    y = np.arange(1_000_000.0)
    return report_of(y, y + 1).r2, rolling_r2(y, y + 1, 100)[-1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forks():
    expected = _big_score()
    with ThreadPoolExecutor(6) as threads, multiprocessing.get_context("fork").Pool(2) as children:
        assert list(threads.map(_big_score, range(12))) == [expected] * 12
        assert children.map_async(_big_score, range(2)).get(60) == [expected] * 2
