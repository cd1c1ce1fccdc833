"""R² against exact arithmetic, on every path."""

import csv
from functools import reduce

import numpy as np
import pyarrow as pa
import pytest

from r2stream import DecayedR2, Monitor, OnlineR2, RollingR2, r2_score, rolling_r2, windowed_r2
from tests.support.oracle import assert_r2, awkward_rows, case_columns, exact_r2, numeric_cases, shared


def table_of(y, p, w):
    return pa.table(
        {"y_true": y, "y_pred": p, "w": np.ones(len(y)) if w is None else w, "ts": np.arange(len(y))}
    )


def pairs_of(y, p, w):
    return zip(y, p, np.ones(len(y)) if w is None else w, strict=True)


def last_r2(results):
    return results["r2"][-1].as_py() if len(results) else None


def pair_by_pair(accumulator, y, p, w, read=False):
    for row, pair in enumerate(pairs_of(y, p, w)):
        accumulator.update(*pair, t=row)
        if read:
            accumulator.get()
    return accumulator.get()


def at_once(accumulator, y, p, w):
    accumulator.update_many(y, p, w, t=np.arange(len(y)))
    return accumulator.get()


def merged(y, p, w):
    parts = []
    for start in range(0, len(y), 3):
        parts.append(OnlineR2())
        parts[-1].update_many(
            *(None if column is None else column[start : start + 3] for column in (y, p, w))
        )
    return reduce(OnlineR2.merge, reversed(parts), OnlineR2()).get()


def monitored(y, p, w, size):
    with Monitor(window=size, step=1, weight="w") as monitor:
        results = [monitor.update(batch) for batch in table_of(y, p, w).to_batches(37)]
    return last_r2(results[-1]) if results else None


WHOLE = {
    "pairs": lambda *rows: pair_by_pair(OnlineR2(), *rows),
    "pairs and reads": lambda *rows: pair_by_pair(OnlineR2(), *rows, read=True),
    "batch": lambda *rows: at_once(OnlineR2(), *rows),
    "merge": merged,
    "panes": lambda *rows: last_r2(windowed_r2(table_of(*rows), weight="w")),
}
ROLLING = {
    "rolling pairs": lambda y, p, w, size: pair_by_pair(RollingR2(size), y, p, w, read=True),
    "rolling batch": lambda y, p, w, size: at_once(RollingR2(size), y, p, w),
    "rolling time": lambda y, p, w, size: pair_by_pair(RollingR2(period=f"{size}s"), y, p, w),
    "array": lambda y, p, w, size: rolling_r2(y, p, size, w)[-1] if len(y) else None,
    "row panes": lambda y, p, w, size: last_r2(
        windowed_r2(table_of(y, p, w), window=size, step=1, weight="w")
    ),
    "time panes": lambda y, p, w, size: last_r2(
        windowed_r2(table_of(y, p, w), "ts", f"{size}s", "1s", weight="w", time_format="s")
    ),
    "monitor": monitored,
}


def check_every_path(y, p, w, size, expected):
    for name, path in ROLLING.items():
        assert_r2(path(y, p, w, size or max(len(y), 1)), expected, name)
    last = [None if column is None else column[-(size or 0) :] for column in (y, p, w)]
    for name, path in WHOLE.items():
        assert_r2(path(*last), expected, name)


@pytest.mark.parametrize("case", numeric_cases(), ids=lambda case: case["case"])
def test_cases_that_other_tools_get_wrong(case):
    check_every_path(*case_columns(case), case["window"], case["exact"])


@pytest.mark.parametrize("seed", range(150))
def test_awkward_rows(seed):
    rng = np.random.default_rng(seed)
    rows, size = awkward_rows(rng, rng.integers(1, 90)), int(rng.integers(1, 60))
    check_every_path(*np.array(rows).T, size, exact_r2(rows[-size:]))


@pytest.mark.parametrize("seed", range(40))
def test_every_step_of_a_window(seed):
    rng = np.random.default_rng(seed)
    rows, size = awkward_rows(rng, 70, weighted=seed % 2), int(rng.integers(1, 20))
    y, p, w = np.array(rows).T
    window, scores = RollingR2(size), rolling_r2(y, p, size, w if seed % 2 else None)
    for index, row in enumerate(rows):
        window.update(*row)
        expected = exact_r2(rows[: index + 1][-size:])
        assert_r2(window.get(), expected)
        assert_r2(scores[index], expected)


@pytest.mark.parametrize("seed", range(24))
def test_windows_of_many_tiles(seed):
    rng = np.random.default_rng(seed)
    rows, size = awkward_rows(rng, 6000, weighted=seed % 2), int(rng.choice([200, 257, 700, 1025, 2999]))
    y, p, w = np.array(rows).T
    scores = rolling_r2(y, p, size, w if seed % 2 else None)
    for index in [size - 1, size, *rng.integers(0, len(rows), 3)]:
        assert_r2(scores[index], exact_r2(rows[: index + 1][-size:]), index)
    assert_r2(at_once(OnlineR2(), y, p, w), exact_r2(rows))


def test_rounding_does_not_build_up_over_millions_of_rows():
    cycle = [(1e9 + 0.1, 1e9 + 0.2, 0.1), (1e9 + 0.7, 1e9 + 0.3, 0.1)]
    y, p, w = np.tile(np.array(cycle), (1_500_000, 1)).T
    accumulator = OnlineR2()
    for row in cycle * 500_000:
        accumulator.update(*row)
        accumulator.get()
    for r2 in (accumulator.get(), at_once(OnlineR2(), y, p, w), *rolling_r2(y, p, 1_000_000, w)[1::299_998]):
        assert_r2(r2, exact_r2(cycle))


@pytest.mark.parametrize("spread", [1e-100, 1e-140, 1e-160, 1e-300])
def test_tiny_spreads_are_right_or_undefined(spread):
    y, p = spread * np.array([[1, 2, 4, 7], [1.5, 2.5, 3, 7.5]])
    for r2 in [path(y, p, None) for path in WHOLE.values()] + [
        path(y, p, None, 4) for path in ROLLING.values()
    ]:
        assert np.isnan(r2) or r2 == pytest.approx(11 / 12, abs=1e-11)
    assert r2_score(y, p) == pytest.approx(11 / 12, abs=1e-11)


@pytest.mark.parametrize("seed", range(20))
def test_decay_equals_explicit_weights(seed):
    rng = np.random.default_rng(seed)
    rows, times = awkward_rows(rng, 300, weighted=False), rng.permutation(300)
    y, p, _ = np.array(rows).T

    def faded(ages):
        return exact_r2(zip(y, p, 0.5 ** (ages / 17), strict=True))

    assert_r2(pair_by_pair(DecayedR2(17), y, p, None), faded(np.arange(300)[::-1]))
    assert_r2(at_once(DecayedR2(17), y, p, None), faded(np.arange(300)[::-1]))
    timed = DecayedR2("17s")
    timed.update_many(y[:100], p[:100], t=1.7e9 + times[:100])
    for row in range(100, 300):
        timed.update(y[row], p[row], t=1.7e9 + int(times[row]))
    assert_r2(timed.get(), faded(299 - times))


def test_nist_certified_values():
    with shared("data/nist/expected.csv").open() as file:
        for expected in csv.DictReader(file):
            y, p = np.loadtxt(shared(f"data/nist/{expected['set']}.csv"), delimiter=",", skiprows=1).T
            check_every_path(y, p, None, None, float(expected["exact_float64"]))
            assert r2_score(y, p) == pytest.approx(float(expected["certified"]), abs=1e-12)


def test_textbook_case():
    y = 60 + np.array([-24, -8, -4, 2, 10, 24])
    report = OnlineR2()
    report.update_many(y, y + np.array([20, -10, 2, 1, -1, 0]))
    report = report.report()
    assert (report.target_mean, report.ss_res, report.ss_tot, round(report.r2, 4)) == (60, 506, 1336, 0.6213)
