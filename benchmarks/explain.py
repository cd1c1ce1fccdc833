"""--explain-by: beside SliceLine, on a month of data, and what it costs a run."""

import sqlite3
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import START_S, best_of, frame, header, race, row, selected
from benchmarks.join import JOIN, send_pairs
from benchmarks.topics import lines, messages, ours, running_broker, send
from r2stream import Monitor
from tests.simulation.slices import Stream

DAY_S = 86_400
TAILS = (0.02, 0.05, 0.1, 0.2, 0.3)


def with_features(rows, seed=0):
    """Six numbers and four categories."""
    rng, count = np.random.default_rng([seed, 1]), len(rows)
    numbers = {f"x{number}": rng.normal(size=count).round(4) for number in range(6)}
    words = pl.Series([f"kind-{number}" for number in range(30)])
    return rows.with_columns(
        **numbers, **{f"c{n}": words.gather(rng.integers(0, 3 * n + 3, count)) for n in range(4)}
    )


def for_sliceline(stream, tails):
    """It tests only for equality, so each number comes as deciles, and again as each of these `tails`."""
    fields, columns = [], []
    for name, values in stream.columns.items():
        if name in ("ts", "y_true", "y_pred", "request", "session"):
            continue
        own = [np.unique(values, return_inverse=True)[1]] if values.dtype.kind == "U" else []
        if not own:
            shares = [np.arange(1, 10) / 10, *([each, 1 - each] for each in tails)]
            own = [
                np.where(np.isnan(values), -1, np.nanquantile(values, each).searchsorted(values))
                for each in shares
            ]
        fields, columns = fields + [name] * len(own), columns + own
    return np.array(fields), np.column_stack(columns)


def sliceline(stream, tails):
    """Its seconds, whether its slice is right, and whether its fields are. Binning is not timed."""
    from sliceline.slicefinder import Slicefinder

    fields, table = for_sliceline(stream, tails)
    errors = (stream.columns["y_true"] - stream.columns["y_pred"])[stream.is_now] ** 2
    finder, started = Slicefinder(alpha=0.8, k=1, max_l=2, verbose=False), time.perf_counter()
    finder.fit(table[stream.is_now], errors)
    seconds = time.perf_counter() - started
    if not len(finder.top_slices_):
        return seconds, False, False
    used = np.array([each is not None for each in finder.top_slices_[0]])
    rows = (table[:, used] == finder.top_slices_[0][used].astype(int)).all(axis=1)
    return seconds, stream.is_right(set(fields[used]), rows), set(fields[used]) == stream.fields


def beside_sliceline():
    print("| Rows | Conditions | Its numbers | r2stream | SliceLine; its fields | Time of each | Ratio |")
    print("|---" * 7 + "|")
    cases = [(5000, conditions, 40, tails) for tails in ((), TAILS) for conditions in (1, 2)]
    for size, conditions, streams, tails in (*cases, (30_000, 2, 3, ())):
        results = []
        for seed in range(2000, 2000 + streams):
            with (stream := Stream.of(seed, conditions, size)).monitor() as monitor:
                started = time.perf_counter()
                found = monitor.explain()
            results.append(
                (time.perf_counter() - started, stream.names_rightly(found), *sliceline(stream, tails))
            )
        (own_s, _, peer_s, *_), (_, own, _, peer, fields) = (
            np.median(results, axis=0),
            np.mean(results, axis=0),
        )
        times = f"{own_s * 1000:.0f} ms; {peer_s * 1000:,.0f} ms | {peer_s / own_s:.1f}×"
        case = f"{size:,} | {conditions} | {'with tails' if tails else 'deciles'}"
        print(f"| {case} | {own:.0%} | {peer:.0%}; {fields:.0%} | {times} |", flush=True)


def month():
    """30 days of one-minute panes for 20 segments, at 5 rows a second. From day 20, one category is biased."""
    with tempfile.TemporaryDirectory() as folder:
        state, start_s = Path(folder, "state.db"), START_S // DAY_S * DAY_S
        with Monitor("ts", "1h", "1m", "model", state, explain_by="*") as monitor:
            for day in range(30):
                rows = with_features(frame(5 * DAY_S, 20, seed=day), day)
                bias = 20.0 * (pl.col("c3") == "kind-1") * (day >= 20)
                monitor.update(
                    rows.with_columns(
                        pl.col("y_pred") + bias, ts=start_s + day * DAY_S + pl.int_range(pl.len()) // 5
                    )
                )
            first, middle = (
                {"reference_since": start_s, "reference_until": start_s + days * DAY_S} for days in (1, 15)
            )
            views = {
                "The last hour against the first day": first,
                "15 days against the 15 before": middle | {"since": start_s + 15 * DAY_S},
                "The same, for one segment": middle
                | {"since": start_s + 15 * DAY_S, "where": "model=model-3"},
            }
            seconds, found = race({name: partial(monitor.explain, **view) for name, view in views.items()})
        for name, each in found.items():
            assert each["slice"] == [{"field": "c3", "op": "=", "value": "kind-1"}], each["sentence"]
            print(f"| {name} | {seconds[name] * 1000:.0f} ms |")
        with closing(sqlite3.connect(state)) as sql:
            sizes = sql.execute("SELECT sum(length(data)) / 30e6 FROM samples GROUP BY kind").fetchall()
        print(f"A day takes {sizes[0][0]:.1f} MB of largest errors, and {sizes[1][0]:.1f} MB of drawn rows.")


def kafka():
    header()
    with running_broker() as topics:
        rows = with_features(messages(3_000_000))
        topic, pairs = send(topics, lines(rows), rows["model"]), send_pairs(topics, rows[:1_000_000])
        named = [f"--explain-by={name}" for name in rows.columns[-10:]]
        for name, count, run in (
            ("3M messages", len(rows), partial(ours, topics, topic)),
            ("1M pairs", 1_000_000, partial(ours, topics, pairs[0], "--labels", topics.url(pairs[1]), *JOIN)),
        ):
            every = ["--explain-by=*"]
            runs = best_of(3, {"": run, "ten named": partial(run, *named), "`'*'`": partial(run, *every)})
            for way in list(runs)[1:]:
                seconds = {"r2stream": runs[way].seconds, "without the flag": runs[""].seconds}
                row(f"{name}, {way}", count, seconds, 0.5, f", {runs[way].megabytes:.0f} MB")


if __name__ == "__main__":
    for section in (beside_sliceline, month, kafka):
        if selected(section.__name__):
            section()
