"""Seeded simulations: does the interval cover, does the drift alert fire rightly, is the cause named?"""

import tempfile
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from r2stream import Monitor, windowed_r2
from r2stream.alerts import drift
from r2stream.query.causes import log_losses
from r2stream.query.explain import explain_periods, periods
from r2stream.query.history import opened_history
from r2stream.stats.panes import reduce_rows
from r2stream.stats.values import Values

# Each has variance 1.
ERRORS = {
    "normal": lambda rng, count: rng.normal(size=count),
    "Laplace": lambda rng, count: rng.laplace(size=count) / 2**0.5,
    "t(5)": lambda rng, count: rng.standard_t(5, count) * 0.6**0.5,
}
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


def coverage(errors, rows, r2, trials, seed=0):
    rng = np.random.default_rng(seed)
    p = rng.normal(size=rows * trials) * r2**0.5
    y = p + ERRORS[errors](rng, len(p)) * (1 - r2) ** 0.5
    found = windowed_r2({"y_true": y, "y_pred": p}, window=rows)
    return np.mean((found["r2_low"].to_numpy() <= r2) & (r2 <= found["r2_high"].to_numpy()))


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
        fires[end - 1] = drift.detect_drift(past[:recent], errors[:end][::-1][:recent], reference).fires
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
                chosen = history.select({})
                found = explain_periods(history, *periods(history, chosen), chosen)
        segment = {"one segment": {"city": "2"}, "outlier": found["segment"]}.get(fault)
        right += (found["cause"], found["segment"]) == (cause, segment)
    return right / trials


def main():
    from river.drift import ADWIN, KSWIN, PageHinkley

    sizes = (30, 200, 1000, 5000)
    print("| Errors | R² |", " | ".join(f"{rows:,} rows" for rows in sizes), "|\n|---|---|---|---|---|---|")
    for errors in ERRORS:
        for r2 in (0.2, 0.5, 0.9):
            shares = (coverage(errors, rows, r2, 10_000) for rows in sizes)
            print(f"| {errors} | {r2} |", " | ".join(f"{share:.1%}" for share in shares), "|")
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
