"""`r2stream run` on a real S3 server that is 30 ms away, beside polars, as whole processes."""

import itertools
import os
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from deltalake import write_deltalake

from benchmarks.harness import COMMAND, WINDOWS, best_of, frame, header, process, row, selected
from tests.support.s3 import Link, Prefix, running_s3

OBJECTS, ROWS_EACH, DELAY_S, ROUNDS = 10_000, 20, 0.03, 2
POLARS = """
import sys, polars as pl
path, out = sys.argv[1:]
schema = {"ts": pl.Datetime("us", "UTC"), "model": pl.String, "y_true": pl.Float64, "y_pred": pl.Float64}
rows = pl.scan_ndjson(path, schema=schema) if path.endswith("jsonl") else pl.scan_delta(path)
y, p = pl.col("y_true"), pl.col("y_pred")
windows = rows.group_by("model", pl.col("ts").dt.truncate("1m")).agg(r2=1 - ((y - p) ** 2).mean() / y.var(0))
windows.sort("ts", "model").sink_parquet(out, engine="streaming")
"""
# By default polars keeps few requests in flight on a small machine.
WIDE = [
    f"POLARS_{name}=256" for name in ("CONCURRENCY_BUDGET", "MAX_CONCURRENT_SCANS", "NUM_READERS_PRE_INIT")
]
# What the requests alone cost, through pyarrow.fs.
FETCH = """
import sys
from concurrent.futures import ThreadPoolExecutor
from r2stream_connectors.stores.clients import CONNECTIONS
from r2stream_connectors.stores.store import Store
store = Store(waits=False)
urls = [entry.url for entry in store.entries(sys.argv[1], is_deep=True) if entry.size]
print(sum(map(len, ThreadPoolExecutor(CONNECTIONS).map(store.read, urls))))
"""


def contest(name, count, url, pattern, folder, more=()):
    states = (folder / f"{name}-{number}.db" for number in itertools.count())
    python = [sys.executable, "-c"]

    def ours(out, *flags):
        return process(COMMAND, "run", url, *WINDOWS, "--out", folder / f"{out}.parquet", *flags)

    commands = {
        "`run`": partial(ours, "plain"),
        "`run --state`": lambda: ours("state", "--state", next(states)),
        "polars": partial(process, *python, POLARS, pattern, folder / "polars.parquet"),
        "polars, 256 at once": partial(
            process, "env", *WIDE, *python, POLARS, pattern, folder / "wide.parquet"
        ),
    }
    runs = best_of(ROUNDS, commands | dict(more))
    expected = pl.read_parquet(folder / "polars.parquet")["r2"]
    for out in ("plain", "state", "wide"):
        np.testing.assert_allclose(pl.read_parquet(folder / f"{out}.parquet")["r2"], expected, rtol=1e-6)
    peers = {each: run.seconds for each, run in runs.items() if each.startswith("polars")}
    for each in ("`run`", "`run --state`"):
        note = f", {runs[each].seconds:.1f} s, {runs[each].megabytes:.0f} MB"
        row(f"{each}, {name}", count, {"r2stream": runs[each].seconds, **peers}, note=note)
    return f"{name}: " + "; ".join(f"{each} {run.seconds:.1f} s" for each, run in runs.items())


def main(prefix, folder):
    os.environ.update(prefix.env, AWS_ALLOW_HTTP="true")
    header()
    notes = []
    if selected(name := f"{OBJECTS:,} objects of {ROWS_EACH} JSON lines"):
        parts = enumerate(frame(OBJECTS * ROWS_EACH).iter_slices(ROWS_EACH))
        prefix.put_all({f"logs/{n // 1000}/{n}.jsonl": rows.write_ndjson().encode() for n, rows in parts})
        url = f"{prefix.url}/logs"
        fetch = {"pyarrow.fs, only fetching": partial(process, sys.executable, "-c", FETCH, url)}
        notes.append(contest(name, OBJECTS * ROWS_EACH, url, f"{url}/**/*.jsonl", folder, fetch))
    if selected(name := "a Delta table of 10M rows in 20 files"):
        url = f"{prefix.url}/table"
        for rows in frame(10_000_000).iter_slices(500_000):
            write_deltalake(url, rows, mode="append", storage_options=prefix.direct)
        notes.append(contest(name, 10_000_000, url, url, folder))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_s3() as s3,
        closing(Link(s3.port, DELAY_S)) as link,
    ):
        main(Prefix(s3, link), Path(scratch))
