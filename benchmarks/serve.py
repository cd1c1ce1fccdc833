"""How quickly each view answers, and what open dashboards cost the reading."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import polars as pl

from benchmarks.harness import frame, selected
from benchmarks.topics import lines, messages, running_broker, send
from r2stream import Monitor
from tests.support.command import Running, counts

RANGES = [
    "",
    "last=1d",
    "last=7d",
    "last=30d",
    "last=30d&window=1m",
    "last=30d&window=7d",
    "last=6h&window=1d",
]
# Ten pages, each with its own range, and a scraper. Like the page, they ask every two seconds.
CLIENTS = """
import sys, time, urllib.request
ranges = ["", "window=1m", "window=5m", "window=1d", *(f"last={each}" for each in "1h 6h 1d 7d 30d all".split())]
while True:
    started = time.monotonic()
    for path in ["metrics", *(f"api/{view}?{each * (view in ('series', 'segments', 'explain'))}"
            for each in ranges for view in ("about", "health", "series", "segments", "explain"))]:
        urllib.request.urlopen(sys.argv[1] + path).read()
    time.sleep(max(started + 2 - time.monotonic(), 0))
"""


def month_of_panes(state):
    with Monitor("ts", "1h", "1m", "model", state) as monitor:
        for day in range(30):
            rows = frame(1_000_000, seconds=86_400, seed=day)
            monitor.update(rows.with_columns(pl.col("ts") + pl.duration(days=day - 30)))


def views(state):
    with (
        Running("serve", state, "--serve", "0") as run,
        httpx.Client(base_url=run.url(), timeout=60) as client,
    ):
        print("| View | Slowest of 7 ranges and windows |\n|---|---|")
        for view in ("api/about", "api/health", "api/series", "api/segments", "api/explain", "metrics"):
            client.get(f"{view}?last=1h")  # Loads its kernels.
            time.sleep(1.1)  # So that no answer is a held one.
            answers = {
                each: client.get(f"{view}?{each}").raise_for_status().elapsed.total_seconds()
                for each in RANGES
            }
            print(f"| `/{view}` | {1000 * max(answers.values()):.0f} ms |", flush=True)


def cost_to_reading(state):
    with running_broker() as topics:
        topic = None
        for seed in range(6):
            rows = messages(5_000_000, seed)
            topic = send(topics, lines(rows), rows["model"], topic, compression_type="lz4")
        best = {}
        for is_watched in (False, True) * 3:
            copy = topics.broker.folder / f"{time.monotonic()}.db"
            subprocess.run(["cp", state, copy], check=True)
            subprocess.run(["sync"], check=True)
            flags = [
                "--time",
                "ts",
                "--by",
                "model",
                "--state",
                copy,
                "--serve",
                "0",
                "--out",
                copy.with_suffix(".jsonl"),
            ]
            with Running("run", topics.url(topic), *flags) as run:
                clients = subprocess.Popen([sys.executable, "-c", CLIENTS if is_watched else "", run.url()])
                marks = []
                for least in (35_000_000, 60_000_000):
                    read = run.until(
                        lambda least=least, copy=copy: (now := counts(copy)["rows.read"]) >= least and now,
                        200,
                    )
                    marks.append((read, time.monotonic()))
                assert not is_watched or clients.poll() is None
                clients.kill()
            best[is_watched] = max(
                best.get(is_watched, 0), (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])
            )
            copy.unlink()
    print(
        f"\nReading: {best[False]:,.0f}/s alone and {best[True]:,.0f}/s watched,"
        f" a change of {best[True] / best[False] - 1:+.0%}."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        month_of_panes(path := Path(folder, "state.db"))
        print(f"The state file has {path.stat().st_size / 1e6:,.0f} MB.\n")
        for section in (views, cost_to_reading):
            if selected(section.__name__):
                section(path)
