"""How quickly each view answers, what thirty monitors take, and what open dashboards cost the reading."""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import httpx
import polars as pl
import psutil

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
    for path in ["metrics", *(f"api/view?limit=15&{each}" for each in ranges)]:
        urllib.request.urlopen(sys.argv[1] + path).read()
    time.sleep(max(started + 2 - time.monotonic(), 0))
"""


def month_of_panes(state):
    with Monitor("ts", "1h", "1m", "model", state) as monitor:
        for day in range(30):
            rows = frame(1_000_000, seconds=86_400, seed=day)
            monitor.update(rows.with_columns(pl.col("ts") + pl.duration(days=day - 30)))


@contextmanager
def serving(*arguments):
    with Running(*arguments, "--serve", "0") as run, httpx.Client(base_url=run.url(), timeout=60) as client:
        yield run, client


def slowest_ms(client, view, ranges):
    """Each is the quicker of two askings, so that loading a kernel does not count. None is a held answer."""
    times = [
        min(client.get(f"{view}?{each}&n={turn}").raise_for_status().elapsed for turn in range(2))
        for each in ranges
    ]
    return f"{1000 * max(times).total_seconds():.0f} ms"


def views(state):
    with serving("serve", state) as (_, client):
        print("| View | Slowest of 7 ranges and windows |\n|---|---|")
        for view in ("view", "series", "segments", "explain", "health"):
            print(f"| `/api/{view}` | {slowest_ms(client, f'api/{view}', RANGES)} |", flush=True)


def many_segments(state):
    """A month of hours, with a fault in its last days."""
    state = state.with_name("wide.db")
    with Monitor("ts", "1h", by="store", state=state) as monitor:
        for day in range(30):
            rows = frame(500_000, seconds=86_400, seed=day).with_columns(
                pl.col("ts") + pl.duration(days=day - 30), store=pl.int_range(pl.len()).shuffle(day) % 5000
            )
            monitor.update(rows.with_columns(pl.col("y_pred") + 20 * (day > 26) * (pl.col("store") < 500)))
    with serving("serve", state) as (_, client):
        print(f"\n5,000 segments, `/api/view`: {slowest_ms(client, 'api/view', RANGES[:4])}")


def _watch(run, client, title, write=lambda: None):
    process = psutil.Process(run.process.pid)
    run.until(lambda: all(each["score"] for each in client.get("api/monitors").json()["monitors"]))
    for seconds in (15, 30):  # The first lets it settle.
        process.cpu_percent()
        for _ in range(seconds):
            write()
            time.sleep(1)
    share, peak_mb = process.cpu_percent(), process.memory_info().rss / 1e6
    overview_ms = 1000 * client.get("api/monitors").elapsed.total_seconds()
    print(f"| {title} | {share:.1f}% | {peak_mb:.0f} MB | {overview_ms:.0f} ms |", flush=True)


def _team(folder, sources):
    tables = "".join(
        f'[[monitor]]\nname = "m{number}"\nsources = ["{source}"]\nstate = "{folder}/{number}.db"\n'
        for number, source in enumerate(sources)
    )
    shared = 'time = "ts"\nby = ["model"]\nwindow = "1h"\nstep = "1m"\nalert = ["r2<0.5"]\nfollow = true\n'
    (file := Path(folder, "team.toml")).write_text(shared + tables)
    return serving("run", "--config", file)


def _recent(count, seconds):
    rows = frame(count, seconds=seconds).select("y_true", "y_pred")
    place = pl.int_range(pl.len())
    return rows.with_columns(ts=time.time() - seconds * place.reverse() / count, model=place % 5)


def thirty_files(_state):
    print("\n| Thirty monitors | Of a core | Memory | `/api/monitors` |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.jsonl") for number in range(30)]

        def append(rows):
            for path in paths:
                with path.open("ab") as file:
                    rows.write_ndjson(file)

        append(_recent(50_000, 2 * 86_400))
        with _team(folder, paths) as (run, client):
            _watch(run, client, "Files, idle")
            _watch(run, client, "Files, each with two rows a second", lambda: append(_recent(2, 1)))


def thirty_topics(_state):
    with tempfile.TemporaryDirectory() as folder, running_broker() as topics:
        rows = _recent(50_000, 2 * 86_400)
        names = [send(topics, lines(rows), rows["model"].cast(pl.String).to_list()) for _ in range(30)]
        producer = topics.producer()

        def append():
            for name, line in product(names, _recent(2, 1).write_ndjson().splitlines()):
                producer.produce(name, line)
            producer.flush()

        with _team(folder, map(topics.url, names)) as (run, client):
            _watch(run, client, "Topics, idle")
            _watch(run, client, "Topics, each with two rows a second", append)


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
        path = Path(folder, "state.db")
        if selected("views") or selected("cost_to_reading"):
            month_of_panes(path)
            print(f"The state file has {path.stat().st_size / 1e6:,.0f} MB.\n")
        for section in (views, many_segments, thirty_files, thirty_topics, cost_to_reading):
            if selected(section.__name__):
                section(path)
