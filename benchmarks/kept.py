"""The README's join on two topics, with many rows kept: memory, speed, restart, stalls and disk.

Arguments are millions of rows. The state is filled with 14 days of predictions. Each run then reads new predictions,
and labels for old ones that are spread evenly over all 14 days. It is set beside an empty state that is given the same
work, whose predictions cover the 14 days, and beside one that gets prompt labels.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing
from itertools import count
from pathlib import Path
from sqlite3 import connect

import numpy as np
import polars as pl

from benchmarks.harness import START_S, frame, rate, uuids
from benchmarks.topics import PARTITIONS, lines, running_broker, send
from r2stream import Monitor

PAIRS, BATCH = 2_000_000, 500_000
ROUNDS = 4
SPAN_MS = 14 * 86_400_000 - 3_600_000
END_MS = START_S * 1000 + SPAN_MS
SETTINGS = {"time": "ts", "by": "model", "window": "1d", "step": "1h"}
SETTINGS |= {"id": "id", "label_time": "at", "max_delay": "14d"}
# The command, which also reports its longest commit and its peak of private memory.
WATCHED = """
import json, os, re, sys, threading, time
from r2stream.cli import main
from r2stream.run.job import Job
seen, commit = {"stall_s": 0, "megabytes": 0}, Job.commit
def timed(job):
    started = time.perf_counter()
    commit(job)
    seen.update(stall_s=max(seen["stall_s"], time.perf_counter() - started), counts=job.checkpoint.counts.named())
def watch():
    while not time.sleep(0.02):
        kilobytes = re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]
        seen["megabytes"] = max(seen["megabytes"], int(kilobytes) * 1024 / 1e6)
Job.commit = timed
threading.Thread(target=watch, daemon=True).start()
leave = os._exit
os._exit = lambda status: (print(json.dumps(seen), flush=True), leave(status))
main()
"""


def rows_of(seed, size, first_ms, span_ms):
    times = pl.Series("ts", first_ms + np.arange(size) * span_ms // size)
    return frame(size, seed=seed).with_columns(times, uuids(size, seed), pl.col("y_true", "y_pred").round(4))


def fill(state, size):
    """Returns labels for some of its predictions, in no order."""
    batches, labels = size // BATCH, []
    with Monitor(state=state, **SETTINGS) as monitor:
        for seed in range(batches):
            rows = rows_of(seed, BATCH, START_S * 1000 + seed * SPAN_MS // batches, SPAN_MS // batches)
            monitor.add_predictions(rows.drop("y_true"))
            labels.append(rows.select("id", "y_true").sample(ROUNDS * PAIRS // batches, seed=seed))
    return pl.concat(labels).sample(fraction=1, shuffle=True, seed=0)


class Runs:
    def __init__(self, topics):
        self._topics, self._seeds = topics, count(10_000)

    def run(self, state, names=None):
        topics = self._topics
        predictions, labels = map(topics.url, names or [topics.create(PARTITIONS) for _ in range(2)])
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
        command = ["run", predictions, "--labels", labels, *flags, "--drain", "--state", state]
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", WATCHED, *command, "--out", topics.url(topics.create())],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout) | {"seconds": time.perf_counter() - started}

    def topics_for(self, labels=None, *, is_spread=False):
        """New predictions, and these labels or their own."""
        span = (START_S * 1000, SPAN_MS) if is_spread else (END_MS, 600_000)
        rows = rows_of(next(self._seeds), PAIRS, *span)
        if labels is None:
            labels = rows.select("id", "y_true").sample(fraction=1, shuffle=is_spread, seed=0)
        labels = labels.with_columns(at=END_MS + pl.int_range(len(labels)) * 600_000 // len(labels))
        return [send(self._topics, lines(side), side["id"]) for side in (rows.drop("y_true"), labels)]


def evict(path):
    os.sync()
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_kept(state):
    with closing(connect(state)) as sql:
        # Its own total of bytes overflows at 4 GB.
        query = "SELECT pageno * page_size FROM dbstat('main', 1), pragma_page_size WHERE name = 'kept'"
        return sql.execute(query).fetchone()[0]


def measure(topics, size):
    folder, runs = Path(topics.broker.folder), Runs(topics)
    if shutil.disk_usage(folder).free < 64 * size + 10**10:
        sys.exit(f"{size:,} rows need {64 * size / 1e9 + 10:.0f} GB of free disk")
    full = folder / f"{size}.db"
    labels = fill(full, size)
    start_s = min(runs.run(folder / f"{size} idle {each}.db")["seconds"] for each in range(2))

    def empty_s(is_spread):
        names = runs.topics_for(is_spread=is_spread)
        states = (folder / f"{size} empty {is_spread} {each}.db" for each in range(2))
        return min(runs.run(state, names)["seconds"] for state in states) - start_s

    spread_s, prompt_s = empty_s(True), empty_s(False)
    restart_s = min(runs.run(full)["seconds"] for _ in range(2))
    warm = [runs.run(full, runs.topics_for(labels.slice(each * PAIRS, PAIRS))) for each in range(2)]
    warm_s = min(each["seconds"] for each in warm) - restart_s
    evict(full)
    cold_restart_s = runs.run(full)["seconds"]
    names = runs.topics_for(labels.slice(2 * PAIRS, PAIRS))
    evict(full)
    cold = runs.run(full, names)
    assert cold["counts"]["predictions.paired"] == 3 * PAIRS
    # One label in a hundred corrects an earlier one, so that every pane is rebuilt.
    fixes = labels.head(PAIRS // 100).with_columns(pl.col("y_true") + 1)
    mixed = pl.concat([labels.slice(3 * PAIRS, PAIRS - len(fixes)), fixes]).sample(
        fraction=1, shuffle=True, seed=0
    )
    fixed = runs.run(full, runs.topics_for(mixed))
    every = [*warm, cold, fixed]
    cells = [
        f"{size / 1e6:g}M",
        f"{max(each['megabytes'] for each in every):,.0f} MB",
        rate(PAIRS, warm_s),
        f"{spread_s / warm_s:.2f}; {prompt_s / warm_s:.2f}",
        rate(PAIRS, cold["seconds"] - cold_restart_s),
        rate(PAIRS, fixed["seconds"] - restart_s),
        f"{restart_s:.1f} s; {cold_restart_s:.1f} s",
        f"{max(each['stall_s'] for each in (*warm, fixed)):.2f} s; {cold['stall_s']:.2f} s",
        f"{bytes_kept(full) / (size + 2 * ROUNDS * PAIRS):.0f} B",
    ]
    print("|", " | ".join(cells), "|", flush=True)
    full.unlink()


if __name__ == "__main__":
    print(
        "| Rows kept | Private memory | Pairs | Of an empty state's: spread; prompt | Cold | With 1% corrections ",
        end="",
    )
    print("| Restart; cold | Longest commit; cold | Disk for a row |\n" + "|---" * 9 + "|")
    with running_broker() as running:
        for millions in sys.argv[1:] or (20, 200):
            measure(running, int(millions) * 10**6)
