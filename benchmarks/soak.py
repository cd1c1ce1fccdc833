"""A Kafka run with a join, alerts and an open dashboard, restarted now and then: `python -m benchmarks.soak [MINUTES]`.

It fails unless memory and file handles stay flat, and every count and window is exact at the end.
"""

import json
import subprocess
import sys
import threading
import time

import numpy as np
import polars as pl
import psutil

from benchmarks.serve import CLIENTS
from benchmarks.topics import running_broker
from tests.support.command import Running, counts, r2stream

PER_TICK, TICK_S, LABEL_DELAY_TICKS = 500, 0.1, 30
FLAGS = "--id id --max-delay 30s --time ts --by model --window 1m --step 5s --alert r2<0.8 --alert-drift"
HAS_LABEL = pl.col("id") % 10 > 0
# Each life's share of the time, and whether it ends by kill -9.
LIVES = [(0.1, True), (0.05, False), (0.05, True), (0.6, True), (0.1, False), (0.1, True)]


def produce(topics, names, stop, sent):
    """A tenth of the predictions never get a label."""
    rng, producer = np.random.default_rng(0), topics.producer(linger_ms=20)
    while not stop.wait(TICK_S):
        y, now_ms = rng.normal(100, 20, PER_TICK), time.time_ns() // 10**6
        rows = pl.DataFrame(
            {"id": len(sent) * PER_TICK + np.arange(PER_TICK), "model": rng.integers(0, 20, PER_TICK)}
        )
        sent.append(rows.with_columns(ts=pl.lit(now_ms), y_true=y, y_pred=y + rng.normal(0, 6, PER_TICK)))
        sides = [
            sent[-1].drop("y_true"),
            *(labels_of(due) for due in sent[-1 - LABEL_DELAY_TICKS : -LABEL_DELAY_TICKS]),
        ]
        for name, side in zip(names, sides, strict=False):
            for record in side.iter_rows(named=True):
                producer.produce(name, json.dumps(record), str(record["id"]))
        producer.poll(0)
    assert producer.flush(60) == 0


def labels_of(rows):
    return rows.filter(HAS_LABEL).select("id", "y_true")


def live(command, state, seconds, *, is_killed):
    """Memory in MB and open files, once a second."""
    with Running(*command, "--serve", "0") as run:
        run.until(lambda: counts(state).get("predictions.paired"))
        with subprocess.Popen([sys.executable, "-c", CLIENTS, run.url()]) as clients:
            process, samples = psutil.Process(run.process.pid), []
            for _ in range(int(seconds)):
                time.sleep(1)
                samples.append((process.memory_info().rss / 1e6, process.num_fds()))
            is_watched = clients.poll() is None
            clients.kill()
        assert is_watched and "Traceback" not in run.stderr, run.stderr
        if not is_killed:
            run.terminate()
    return np.array(samples)


def check_results(state, sent):
    pairs = pl.concat(sent[:-LABEL_DELAY_TICKS]).filter(HAS_LABEL)
    found, predictions = counts(state), PER_TICK * len(sent)
    assert (found["predictions.read"], found["labels.read"]) == (predictions, len(pairs)), found
    assert found["predictions.paired"] == found["labels.matched"] == len(pairs), found
    assert found["predictions.waiting"] + found["predictions.expired"] == predictions - len(pairs), found
    y, p = pl.col("y_true"), pl.col("y_pred")
    expected = (
        pairs.group_by(pl.col("ts") // 5000, pl.col("model").cast(str))
        .agg(n=pl.len(), r2=1 - ((y - p) ** 2).mean() / y.var(0))
        .sort("ts", "model")
    )
    windows = pl.DataFrame(
        r2stream("query", state, "--window", "5s").results, infer_schema_length=None
    ).filter(pl.col("n") > 0)
    np.testing.assert_allclose(windows["n", "r2"], expected["n", "r2"], rtol=1e-11)
    print(f"\n{predictions:,} predictions, {len(pairs):,} pairs and {len(windows):,} windows are exact.")


def main(minutes):
    with running_broker() as topics:
        names, state = [topics.create(4) for _ in range(3)], topics.broker.folder / "soak.db"
        command = [
            "run",
            topics.url(names[0]),
            "--labels",
            topics.url(names[1]),
            "--out",
            topics.url(names[2]),
            "--state",
            state,
        ]
        command += FLAGS.split()
        stop, sent = threading.Event(), []
        producer = threading.Thread(target=produce, args=(topics, names, stop, sent), daemon=True)
        producer.start()
        lives = [
            live(command, state, 60 * minutes * share, is_killed=is_killed) for share, is_killed in LIVES
        ]
        stop.set()
        producer.join()
        r2stream(*command, "--drain")
        memory, files = np.array([part.max(axis=0) for part in np.array_split(max(lives, key=len), 5)]).T
        print(
            f"Peaks in each fifth of the longest life: {memory.round().tolist()} MB, {files.tolist()} open files."
        )
        check_results(state, sent)
        assert memory[-1] < 1.1 * memory[1] and files[-1] <= files[1] + 2


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 15)
