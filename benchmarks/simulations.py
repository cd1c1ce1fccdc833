"""Seeded simulations: does the interval cover, does the drift alert fire rightly, is the cause named?"""

import tempfile
from functools import partial, reduce
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from r2stream import DecayedR2, Monitor, OnlineR2, RollingR2, windowed_r2
from r2stream.alerts import drift
from r2stream.query.causes import log_losses
from r2stream.query.explain import explain
from r2stream.query.history import opened_history
from r2stream.stats.grouping import reduce_rows
from r2stream.stats.values import Values

WINDOW_ROWS = 500
FAULTS = (
    "bias",
    "bias, begun late",
    "scale",
    "noise",
    "target",
    "one segment",
    "opposite biases",
    "outlier",
    "none",
)


def autocorrelated(rng, shape, correlation):
    """AR(1) along the last axis, with variance 1 from the start."""
    shocks, scale = rng.normal(size=shape), (1 - correlation**2) ** 0.5
    shocks[..., 0] /= scale
    return lfilter([scale], [1, -correlation], shocks)


def additive(errors, r2=0.8, correlation=0.0):
    def make(rng, shape):
        p = autocorrelated(rng, shape, correlation) * r2**0.5
        return p + errors(rng, shape) * (1 - r2) ** 0.5, p, r2

    return make


def dependent(correlation, r2=0.8):
    """Both the predictions and the errors are AR(1)."""
    return additive(partial(autocorrelated, correlation=correlation), r2, correlation)


def claims(risk, luck):
    """The expected claim and its ratio to the real one are lognormal, with these σ. The model is right."""

    def make(rng, shape):
        p = rng.lognormal(0, risk, shape)
        r2 = np.expm1(risk**2) / np.expm1(risk**2 + luck**2)
        return p * rng.lognormal(-(luck**2) / 2, luck, shape), p, r2

    return make


# Each gives y and ŷ, with a row a trial, and the true R².
STREAMS = {
    "normal": dependent(0),
    "normal, R² 0.2": dependent(0, 0.2),
    "Laplace": additive(lambda rng, shape: rng.laplace(size=shape) / 2**0.5),
    "t(5)": additive(lambda rng, shape: rng.standard_t(5, shape) * 0.6**0.5),
    "autocorrelation 0.5": dependent(0.5),
    "autocorrelation 0.8": dependent(0.8),
    "autocorrelation 0.8, R² 0.2": dependent(0.8, 0.2),
    "autocorrelation 0.95": dependent(0.95),
    "claims": claims(1, 0.5),
    "claims, mostly luck": claims(0.5, 1),
    "claims, wilder": claims(1.5, 0.5),
}


def _timed(y, p, window_s, filled=1.0):
    """A trial a window, with its rows spread evenly over the first share of it."""
    trials, rows = y.shape
    seconds = 1_700_006_400 + window_s * (np.arange(trials)[:, np.newaxis] + np.arange(rows) * filled / rows)
    return {"ts": (seconds.ravel() * 1e6).astype("datetime64[us]"), "y_true": y.ravel(), "y_pred": p.ravel()}


def _ends(results, every=1):
    return [results[name].to_numpy()[every - 1 :: every] for name in ("r2_low", "r2_high")]


def _queried(y, p):
    with Monitor("ts", "1m") as monitor:
        monitor.update(_timed(y, p, 600))
        return _ends(monitor.query("10m"), 10)


def _shared_labels(y, p):
    """A city's two models, rolled up. They agree, and the second serves nine in ten of the requests."""
    rows = _timed(y, p, 3600) | {"id": np.arange(y.size)}
    with Monitor("ts", "1h", by=["city", "model"], id="id") as monitor:
        for model, kept in (("a", rows["id"] >= 0), ("b", rows["id"] % 10 > 0)):
            own = {name: rows[name][kept] for name in ("id", "ts", "y_pred")}
            monitor.add_predictions(
                own | {"model": np.full(kept.sum(), model), "city": np.zeros(kept.sum(), int)}
            )
        # A second city makes the roll-up partial. Its one row sorts last.
        monitor.add_predictions(
            {"id": [-1], "ts": rows["ts"][-1:], "y_pred": [0.0], "model": ["a"], "city": [1]}
        )
        monitor.add_labels({name: rows[name] for name in ("id", "y_true")})
        return _ends(monitor.query("1h", by="city")[:-1])


def _accumulated(make, parts=1):
    def one(y, p):
        accumulators = [make(len(y)) for _ in range(parts)]
        for accumulator, *rows in zip(accumulators, np.split(y, parts), np.split(p, parts), strict=True):
            accumulator.update_many(*rows)
        report = reduce(lambda earlier, later: earlier.merge(later), accumulators).report()
        return report.r2_low, report.r2_high

    return lambda y, p: np.array(list(map(one, y, p, strict=True))).T


# Each gives the two ends of every trial's interval.
PATHS = {
    "a time window of one step": lambda y, p: _ends(windowed_r2(_timed(y, p, 3600), "ts", "1h")),
    "the same, a twentieth full": lambda y, p: _ends(windowed_r2(_timed(y, p, 3600, 0.05), "ts", "1h")),
    "a time window of 5 steps": lambda y, p: _ends(windowed_r2(_timed(y, p, 300), "ts", "5m", "1m"), 5),
    "a window of rows": lambda y, p: _ends(
        windowed_r2({"y_true": y.ravel(), "y_pred": p.ravel()}, window=y.shape[1])
    ),
    "a query over 10 windows": _queried,
    "a roll-up with shared labels": _shared_labels,
    "`OnlineR2`": _accumulated(lambda rows: OnlineR2()),
    "`OnlineR2`, merged from 10": _accumulated(lambda rows: OnlineR2(), 10),
    "`RollingR2`": _accumulated(RollingR2),
    # It gets four times the rows, and 2.885 half-lives are worth as many as a window of that length.
    "`DecayedR2`": _accumulated(lambda rows: DecayedR2(rows / 4 / 2.885)),
}


def coverage(stream, rows, trials, path="a time window of one step", seed=0):
    """How often the interval holds the true R²."""
    y, p, r2 = STREAMS[stream](np.random.default_rng(seed), (trials, rows * (4 if "Decayed" in path else 1)))
    low, high = PATHS[path](y, p)
    assert len(low) == trials
    return np.mean((low <= r2) & (r2 <= high))


def print_coverage():
    sizes = (30, 200, 1000, 5000)
    print("| Stream |", " | ".join(f"{rows:,} rows" for rows in sizes), "|\n|---|---|---|---|---|")
    for stream in STREAMS:
        print(f"| {stream} |", " | ".join(f"{coverage(stream, rows, 5000):.1%}" for rows in sizes), "|")
    streams = ("normal", "autocorrelation 0.8", "claims")
    print("\n| 200 rows in |", " | ".join(streams), "|\n|---|---|---|---|")
    for path in PATHS:
        print(f"| {path} |", " | ".join(f"{coverage(each, 200, 5000, path):.1%}" for each in streams), "|")


def window_losses(rng, r2_by_window, streams, correlation):
    """log(1 − R²) and its standard error, with a row a window and a column a stream."""
    shape = (streams, len(r2_by_window) * WINDOW_ROWS)
    errors = lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], rng.normal(size=shape))
    r2 = np.repeat(r2_by_window, WINDOW_ROWS)
    p = rng.normal(size=shape) * r2**0.5
    y = p + errors * (1 - r2) ** 0.5
    windows = np.arange(y.size) // WINDOW_ROWS
    states = reduce_rows(windows, np.zeros(y.size, np.int32), Values(y.ravel(), p.ravel())).states
    return [each.reshape(streams, -1).T for each in log_losses(states)]


def our_alarms(losses, errors):
    fires = np.zeros(losses.shape, np.bool_)
    for end in range(drift.RECENT_WINDOWS + drift.MIN_REFERENCE_WINDOWS, len(losses) + 1):
        past, recent = losses[:end][::-1], drift.RECENT_WINDOWS
        reference = past[recent : recent + drift.REFERENCE_WINDOWS]
        fires[end - 1] = drift.detect_drift(
            past[:recent], errors[:end][::-1][:recent], drift.Usual.of(reference)
        )
    return fires


def river_alarms(make):
    def alarms(losses, _errors):
        fires = np.zeros(losses.shape, np.bool_)
        for stream, column in enumerate(losses.T.tolist()):
            detector = make()
            for window, loss in enumerate(column):
                detector.update(loss)
                fires[window, stream] = detector.drift_detected
        return fires

    return alarms


def drift_rates(alarms, correlation, streams, seed=0):
    """False alerts in 1,000 steady windows, and the share of falls from 0.9 to 0.8 caught in 3 windows."""
    fires = alarms(*window_losses(np.random.default_rng(seed), [0.9] * 100 + [0.8] * 3, streams, correlation))
    judged = fires[drift.RECENT_WINDOWS + drift.MIN_REFERENCE_WINDOWS - 1 : 100]
    return 1000 * judged.mean(), fires[100:].any(axis=0).mean()


def with_fault(rng, fault):
    """Seven windows of four segments. In the last, R² falls from 0.9 to about 0.8."""
    count = 7 * WINDOW_ROWS
    segments, is_now = rng.integers(0, 4, count), np.arange(count) >= count - WINDOW_ROWS
    signal, error = rng.normal(0, 3, count), rng.normal(0, 1, count)
    signal = np.where(is_now & (fault == "target"), signal * 2 / 3, signal)
    shift = {
        "bias": 1.0,
        "bias, begun late": 2.0 * (np.arange(count) >= count - WINDOW_ROWS // 4),
        "scale": signal / 3,
        "noise": rng.normal(0, 1, count),
        "one segment": 2.0 * (segments == 2),
        "opposite biases": (-1.0) ** segments,
        "outlier": 25.0 * (np.arange(count) == count - 7),
    }.get(fault, 0.0)
    return {
        "ts": np.arange(count) * 60 // WINDOW_ROWS,
        "city": segments,
        "y_true": signal + error,
        "y_pred": signal + is_now * shift,
    }


def named_rightly(fault, trials, seed=0):
    rng, right = np.random.default_rng(seed), 0
    cause = "bias" if "bias" in fault or fault == "one segment" else None if fault == "none" else fault
    for _ in range(trials):
        with tempfile.TemporaryDirectory() as folder:
            with Monitor("ts", "1m", "10s", "city", Path(folder, "state.db"), time_format="s") as monitor:
                monitor.update(with_fault(rng, fault))
            with opened_history(Path(folder, "state.db")) as history:
                found = explain(history)
        segment = {"one segment": {"city": "2"}, "outlier": found["segment"]}.get(fault)
        right += (found["cause"], found["segment"]) == (cause, segment)
    return right / trials


def main():
    from river.drift import ADWIN, KSWIN, PageHinkley

    print_coverage()
    detectors = {
        "r2stream": our_alarms,
        "River `ADWIN`": river_alarms(lambda: ADWIN(clock=1, min_window_length=1)),
        "River `KSWIN`": river_alarms(lambda: KSWIN(window_size=43, stat_size=10, seed=0)),
        "River `PageHinkley`, tuned for 0": river_alarms(lambda: PageHinkley(10, 0.1, 0.5, mode="up")),
        "River `PageHinkley`, tuned for 0.8": river_alarms(lambda: PageHinkley(10, 0.2, 0.6, mode="up")),
    }
    print("\n| Detector | Autocorrelation 0 | 0.5 | 0.8 |\n|---|---|---|---|")
    for name, alarms in detectors.items():
        rates = (drift_rates(alarms, correlation, 500) for correlation in (0, 0.5, 0.8))
        print(f"| {name} |", " | ".join(f"{false:.2f}; {caught:.1%}" for false, caught in rates), "|")
    print("\n| Fault | Named rightly |\n|---|---|")
    for fault in FAULTS:
        print(f"| {fault} | {named_rightly(fault, 500):.1%} |", flush=True)


if __name__ == "__main__":
    main()
