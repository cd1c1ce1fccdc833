"""`r2stream run` and `query` beside polars and DuckDB, as whole processes."""

import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import COMMAND, WINDOWS, best_of, frame, header, process, race, row, selected, uuids
from r2stream_connectors.files.listing import Listing
from tests.support.command import EXAMPLE_JOB

POLARS = """
import sys, polars as pl
path, out, *labels = sys.argv[1:]
def scan(path):
    if path.endswith("jsonl"):
        return pl.scan_ndjson(path, schema_overrides={"ts": pl.Datetime("us", "UTC")})
    return pl.scan_csv(path, try_parse_dates=True) if path.endswith("csv") else pl.scan_parquet(path)
rows, y, p = scan(path), pl.col("y_true"), pl.col("y_pred")
rows = rows.join(scan(labels[0]), "id") if labels else rows
windows = rows.group_by("model", pl.col("ts").dt.truncate("1m")).agg(r2=1 - ((y - p) ** 2).mean() / y.var(0))
windows.sort("ts", "model").sink_parquet(out, engine="streaming")
"""
DUCKDB = """
import sys, duckdb
path, out, *labels = sys.argv[1:]
rows = f"'{path}' JOIN '{labels[0]}' USING (id)" if labels else f"'{path}'"
duckdb.sql(f'''COPY (SELECT model, epoch_ms(ts) // 60000 t, 1 - avg((y_true - y_pred) ** 2) / var_pop(y_true) r2
    FROM {rows} GROUP BY ALL ORDER BY t, model) TO '{out}' ''')
"""


def contest(name, count, folder, ours, *paths, peers=("polars", "DuckDB"), target=1, rounds=4):
    out = {name: folder / f"{name}.parquet" for name in ("r2stream", *peers)}
    commands = {
        "r2stream": lambda: process(COMMAND, *(ours() if callable(ours) else ours), "--out", out["r2stream"])
    }
    commands |= {
        peer: partial(
            process,
            sys.executable,
            "-c",
            {"polars": POLARS, "DuckDB": DUCKDB}[peer],
            paths[0],
            out[peer],
            *paths[1:],
        )
        for peer in peers
    }
    runs = best_of(rounds, commands)
    for peer in peers:
        np.testing.assert_allclose(
            *(pl.read_parquet(out[each])["r2"] for each in ("r2stream", peer)), rtol=1e-6
        )
    row(
        name,
        count,
        {name: run.seconds for name, run in runs.items()},
        target,
        f", {runs['r2stream'].seconds:.2f} s, {runs['r2stream'].megabytes:.0f} MB",
    )


def small_files(count, folder):
    """Each has 20 rows. The state is new each time, and the peers keep none."""
    (files := folder / f"files-{count}").mkdir()
    for number, rows in enumerate(frame(20 * count).iter_slices(20)):
        rows.write_csv(files / f"{number}.csv")
    states = (folder / f"files-{count}-{number}.db" for number in itertools.count())
    name = f"`run --state`, {count:,} CSV files of 20 rows"
    contest(
        name,
        20 * count,
        folder,
        lambda: ["run", files, *WINDOWS, "--state", next(states)],
        files / "*.csv",
        rounds=2,
    )
    listing = Listing([str(files)], ())
    seconds = race({"listing": lambda: listing.files(print)})[0]["listing"]
    return f"listing {count:,} files: {seconds / count * 1e6:.1f} µs each"


def main(folder):
    header()
    for name, count, suffix in [
        ("50M rows of Parquet", 50_000_000, "parquet"),
        ("10M rows of CSV", 10_000_000, "csv"),
        ("10M rows of JSON Lines", 10_000_000, "jsonl"),
        ("10k rows of CSV", 10_000, "csv"),
    ]:
        if selected(name):
            path = folder / f"rows.{suffix}"
            getattr(frame(count), f"write_{suffix.replace('jsonl', 'ndjson')}")(path)
            contest(f"`run`, {name}", count, folder, ["run", path, *WINDOWS], path)
    if selected(name := "`query` of 10M rows' state; peers read the rows"):
        frame(10_000_000).write_parquet(path := folder / "rows.parquet")
        process(
            COMMAND, "run", path, *WINDOWS, "--state", folder / "state.db", "--out", folder / "first.parquet"
        )
        contest(name, 10_000_000, folder, ["query", folder / "state.db", "--window", "1m"], path)
    if selected(name := "`run --labels`, 10M pairs, Parquet to Parquet"):
        rows, paths = (
            frame(10_000_000).with_columns(uuids(10_000_000)),
            [folder / "predictions.parquet", folder / "labels.parquet"],
        )
        rows.drop("y_true").write_parquet(paths[0])
        rows.select("id", "y_true").sample(fraction=1, shuffle=True, seed=0).write_parquet(paths[1])
        contest(
            name,
            len(rows),
            folder,
            ["run", paths[0], "--labels", paths[1], "--id", "id", *WINDOWS],
            *paths,
            peers=["DuckDB"],
        )
    if selected("small files"):
        print("\n" + "; ".join([small_files(count, folder) for count in (1000, 100_000)]))
    if selected("start-up"):
        runs = best_of(
            5,
            {
                "`import r2stream`": partial(process, sys.executable, "-c", "import r2stream"),
                "`--help`": partial(process, COMMAND, "--help"),
            },
        )
        runs["first run, which compiles"] = process("env", f"NUMBA_CACHE_DIR={folder}", COMMAND, *EXAMPLE_JOB)
        print("\n" + "; ".join(f"{name}: {run.seconds:.2f} s" for name, run in runs.items()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
