"""Timing, test data and the table that every benchmark prints."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

COMMAND = str(Path(sys.executable).with_name("r2stream"))
WINDOWS = ["--time", "ts", "--by", "model", "--window", "1m"]
START_S = 1_700_000_040


def selected(name):
    """Words on the command line pick the rows whose names hold one of them."""
    return len(sys.argv) < 2 or any(word in name for word in sys.argv[1:])


def race(contenders, rounds=7, budget_s=4.0):
    """Each one's best time in seconds, and its result. They take turns, so that noise hits all alike."""
    results = {name: work() for name, work in contenders.items()}
    best, deadline = dict.fromkeys(contenders, np.inf), time.perf_counter() + budget_s
    for number in range(rounds):
        for name, work in contenders.items():
            time.sleep(0.05)  # The last contender's threads may still be spinning, or freeing memory.
            calls, started = 0, time.perf_counter()
            while not calls or time.perf_counter() - started < 0.1:
                work()
                calls += 1
            best[name] = min(best[name], (time.perf_counter() - started) / calls)
        if number >= 2 and time.perf_counter() > deadline:
            break
    return best, results


def rate(count, seconds):
    per_second = float(f"{count / seconds:.3g}")
    return f"{per_second / 1e6:,g}M/s" if per_second >= 1e6 else f"{per_second / 1e3:g}k/s"


def header():
    print("| Work | r2stream | Fastest peer | Ratio | Target |\n|---|---|---|---|---|")


def row(name, count, seconds, target=1, note=""):
    """`seconds` has "r2stream" and the peers."""
    peer = min((each for each in seconds if each != "r2stream"), key=seconds.get)
    ratio = seconds[peer] / seconds["r2stream"]
    verdict = f"{target:g}×" + ("" if ratio >= target else " **missed**")
    ours, theirs = rate(count, seconds["r2stream"]), rate(count, seconds[peer])
    print(
        f"| {name} | {ours}{note} | {peer}, {theirs} | {ratio:,.{2 if ratio < 10 else 0}f}× | {verdict} |",
        flush=True,
    )


def compare(name, count, contenders, target=1, tolerance=1e-6):
    """Contenders return R², so that a wrong or idle one shows."""
    if selected(name):
        seconds, results = race(contenders)
        for peer, result in results.items():
            np.testing.assert_allclose(result, results["r2stream"], rtol=tolerance, err_msg=f"{name}: {peer}")
        row(name, count, seconds, target)


class Finished(NamedTuple):
    seconds: float
    megabytes: float
    stdout: str


def process(*command):
    """A whole process, with its peak memory."""
    with tempfile.NamedTemporaryFile("r") as usage:
        started = time.perf_counter()
        # GNU time, because a child of this process would inherit its peak.
        done = subprocess.run(
            ["/usr/bin/time", "-f%M", "-o", usage.name, *map(str, command)],
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - started
        assert done.returncode == 0, done.stderr[-3000:]
        return Finished(seconds, int(usage.read()) * 1024 / 1e6, done.stdout)


def best_of(rounds, commands):
    """`commands` maps a name to a function that runs a process."""
    runs = [{name: run() for name, run in commands.items()} for _ in range(rounds)]
    return {name: min((each[name] for each in runs), key=lambda done: done.seconds) for name in commands}


def pairs(count, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.normal(100, 20, count)
    return y, y + rng.normal(0, 6, count)


def frame(count, segments=100, seconds=None, shuffled=False, seed=0):
    """Rows at 1,000 a second unless `seconds` is given."""
    rng, (y, p) = np.random.default_rng(seed + 1), pairs(count, seed)
    times_us = START_S * 10**6 + np.arange(count) * ((seconds or count / 1000) * 1e6 / count)
    rows = pl.DataFrame(
        {
            "ts": pl.Series(times_us.astype(np.int64) // 1000 * 1000).cast(pl.Datetime("us", "UTC")),
            "model": pl.Series([f"model-{number}" for number in range(segments)]).gather(
                rng.integers(0, segments, count)
            ),
            "y_true": y,
            "y_pred": p,
        }
    )
    return rows.sample(fraction=1, shuffle=True, seed=seed) if shuffled else rows


def uuids(count, seed=0):
    digits = (
        np.frombuffer(np.random.default_rng(seed).bytes(18 * count).hex().encode(), np.uint8)
        .reshape(count, 36)
        .copy()
    )
    digits[:, [8, 13, 18, 23]] = ord("-")
    return pl.Series("id", digits.view("S36").ravel()).cast(pl.String)
