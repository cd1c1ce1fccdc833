"""The Python interface beside its peers. Peers compute R² alone; r2stream computes every figure's sums."""

import warnings
from datetime import datetime, timedelta

import bottleneck
import duckdb
import numpy as np
import polars as pl
from river import metrics, stats, utils
from sklearn.metrics import r2_score as sklearn_r2

from benchmarks.harness import compare, frame, header, pairs, selected
from r2stream import DecayedR2, Monitor, OnlineR2, RollingR2, r2_score, rolling_r2, windowed_r2
from r2stream.river import R2

Y, P, W = pl.col("y_true"), pl.col("y_pred"), pl.col("w")
POLARS_R2 = (1 - ((Y - P) ** 2).mean() / Y.var(0)).alias("r2")


class RiverDecayed:
    def __init__(self, half_life):
        fading = 1 - 0.5 ** (1 / half_life)
        self.error, self.variance = stats.EWMean(fading), stats.EWVar(fading)

    def update(self, y, p):
        self.error.update((y - p) * (y - p))
        self.variance.update(y)

    def get(self):
        return 1 - self.error.get() / (self.variance.get() or 1)


def one_pair():
    rows = list(zip(*(column.tolist() for column in pairs(100_000)), strict=True))
    timed = [(*row, datetime(2024, 1, 1) + timedelta(seconds=number)) for number, row in enumerate(rows)]

    def update(metric):
        for y, p in rows:
            metric.update(y, p)
        return metric.get()

    def update_get(metric):
        for y, p in rows:
            metric.update(y, p)
            r2 = metric.get()
        return r2

    def update_get_timed(metric):
        for y, p, t in timed:
            metric.update(y, p, t=t)
            r2 = metric.get()
        return r2

    period = timedelta(seconds=1000)
    for name, loop, ours, theirs, target in [
        ("`update` + `get` per pair", update_get, OnlineR2, metrics.R2, 2),
        ("`update` alone", update, OnlineR2, metrics.R2, 1.5),
        ("`river.R2`, `update` + `get`", update_get, R2, metrics.R2, 1),
        (
            "`RollingR2(1000)`, `update` + `get`",
            update_get,
            lambda: RollingR2(1000),
            lambda: utils.Rolling(metrics.R2, window_size=1000),
            5,
        ),
        (
            "`RollingR2(period=)`, `update` + `get`",
            update_get_timed,
            lambda: RollingR2(period=period),
            lambda: utils.TimeRolling(metrics.R2, period=period),
            1,
        ),
        (
            "`DecayedR2(1000)`, `update` + `get`",
            update_get,
            lambda: DecayedR2(1000),
            lambda: RiverDecayed(1000),
            1,
        ),
    ]:
        contenders = {
            "r2stream": lambda loop=loop, make=ours: loop(make()),
            "River": lambda loop=loop, make=theirs: loop(make()),
        }
        compare(name, len(rows), contenders, target)


def updated(accumulator, *columns):
    accumulator.update_many(*columns)
    return accumulator.get()


def numpy_r2(y, p):
    error, centred = y - p, y - y.mean()
    return 1 - error @ error / (centred @ centred)


def batch(name, count, change=lambda rows: rows, target=1, score=POLARS_R2):
    if selected(name := f"`update_many`, {name}"):
        rows = change(pl.DataFrame(dict(zip(("y_true", "y_pred"), pairs(count), strict=True))))
        columns = [column.to_arrow() if column.null_count() else column.to_numpy() for column in rows]
        contenders = {
            "r2stream": lambda: updated(OnlineR2(), *columns),
            "polars": lambda: rows.lazy().select(score).collect(engine="streaming").item(),
        }
        if count <= 10_000:
            contenders["numpy"] = lambda: numpy_r2(*columns)
        compare(name, count, contenders, target, 1e-4)


def batches():
    batch("20M rows", 20_000_000, target=2)
    for name, count in (("10", 10), ("10k", 10_000), ("100M", 100_000_000)):
        batch(f"{name} rows", count)
    weighted = 1 - (W * (Y - P) ** 2).sum() / ((W * Y * Y).sum() - (W * Y).sum() ** 2 / W.sum())
    batch("20M weighted", 20_000_000, lambda rows: rows.with_columns(w=Y.abs() % 3), score=weighted)
    batch("20M with 1% nulls", 20_000_000, lambda rows: rows.with_columns(pl.when(Y % 1 > 0.01).then(Y)))
    batch("20M float32", 20_000_000, lambda rows: rows.cast(pl.Float32))
    batch("20M int64", 20_000_000, lambda rows: rows.cast(pl.Int64))
    y, p = (column.reshape(-1, 4) for column in pairs(20_000_000))
    wide = {"r2stream": lambda: updated(OnlineR2(), y, p), "scikit-learn": lambda: sklearn_r2(y, p)}
    compare("`update_many`, 5M rows of 4 outputs", len(y), wide)
    for count in (10, 5_000_000):
        y, p = pairs(count)
        compare(
            f"`r2_score`, {count:,} rows",
            count,
            {"r2stream": lambda y=y, p=p: r2_score(y, p), "scikit-learn": lambda y=y, p=p: sklearn_r2(y, p)},
        )
    last = {"half_life": 1000}
    decayed = (
        pl.DataFrame({"y_true": y, "y_pred": p})
        .lazy()
        .select(1 - ((Y - P) ** 2).ewm_mean(**last).last() / Y.ewm_var(**last, bias=True).last())
    )
    compare(
        "`DecayedR2.update_many`, 5M rows",
        len(y),
        {"r2stream": lambda: updated(DecayedR2(1000), y, p), "polars": lambda: decayed.collect().item()},
    )


def rolling():
    for count, size in ((5_000_000, 10), (5_000_000, 1000), (5_000_000, 1_000_000), (10_000, 100)):
        y, p = pairs(count)
        contenders = {
            "r2stream": lambda y=y, p=p, size=size: rolling_r2(y, p, size)[-1],
            "bottleneck": lambda y=y, p=p, size=size: (
                1 - bottleneck.move_mean((y - p) ** 2, size, 1) / bottleneck.move_var(y, size, 1)
            )[-1],
        }
        compare(f"`rolling_r2`, {count:,} rows, size {size:,}", count, contenders, 3 if count > 10_000 else 1)


def polars_tumbling(rows, time):
    return (
        rows.lazy().group_by("model", time.dt.truncate("1m")).agg(POLARS_R2).collect(engine="streaming")["r2"]
    )


def duckdb_tumbling(rows):
    sql = """SELECT 1 - avg((y_true - y_pred) ** 2) / var_pop(y_true) r2 FROM rows
        GROUP BY model, date_trunc('minute', ts::timestamp)"""
    return duckdb.sql(sql).to_arrow_table()["r2"]


def polars_hopping(rows):
    sums = {"n": pl.len(), "y": Y.sum(), "yy": (Y * Y).sum(), "ee": ((Y - P) ** 2).sum()}
    panes = rows.lazy().group_by("model", pl.col("ts").dt.truncate("1m")).agg(**sums).sort("ts")
    n, y, yy, ee = (pl.col(name).rolling_sum_by("ts", "1d").over("model") for name in sums)
    return panes.select(r2=1 - ee / (yy - y * y / n)).collect(engine="streaming")["r2"]


def typical(scores):
    """Cheap beside the work, and the same whatever the order of rows."""
    scores = scores.to_numpy()
    return np.count_nonzero((scores > 0.91) & (scores < 2))


def windows():
    for name, shape, target in [
        ("5M rows, 100 string segments, 1m", {"count": 5_000_000}, 2),
        ("the same at 35 rows a pane", {"count": 5_000_000, "seconds": 86_400}, 1),
        ("shuffled times", {"count": 5_000_000, "shuffled": True}, 1),
        ("1 segment", {"count": 5_000_000, "segments": 1}, 1),
        ("100,000 segments", {"count": 5_000_000, "segments": 100_000, "seconds": 120}, 1),
        ("ISO text times", {"count": 5_000_000}, 1),
        ("10 rows", {"count": 10, "segments": 2}, 1),
        ("10k rows", {"count": 10_000}, 1),
        ("100M rows", {"count": 100_000_000}, 1),
    ]:
        if selected(name := f"`windowed_r2`, {name}"):
            rows, time = frame(**shape), pl.col("ts")
            if "ISO" in name:
                rows, time = (
                    rows.with_columns(time.dt.strftime("%Y-%m-%dT%H:%M:%S%.3fZ")),
                    time.str.to_datetime("%Y-%m-%dT%H:%M:%S%.3fZ"),
                )
            contenders = {
                "r2stream": lambda rows=rows: typical(windowed_r2(rows, "ts", "1m", by="model")["r2"]),
                "polars": lambda rows=rows, time=time: typical(polars_tumbling(rows, time)),
                "DuckDB": lambda rows=rows: typical(duckdb_tumbling(rows)),
            }
            compare(name, len(rows), contenders, target)
    if selected(name := "`windowed_r2`, 1d by 1m (1,440 steps)"):
        rows = frame(5_000_000, 10, 3 * 86_400)
        contenders = {
            "r2stream": lambda: typical(windowed_r2(rows, "ts", "1d", "1m", "model")["r2"]),
            "polars": lambda: typical(polars_hopping(rows)),
        }
        compare(name, len(rows), contenders, tolerance=1e-3)


def monitors():
    """The peer keeps running sums in polars and recomputes the changed windows, with no durability."""
    sums = {"n": pl.len(), "y": Y.sum(), "yy": (Y * Y).sum(), "ee": ((Y - P) ** 2).sum()}
    n, y, yy, ee = map(pl.col, sums)
    for size, calls in ((1, 300), (10_000, 100)):
        parts = frame(size * calls, 1 if size == 1 else 100).to_arrow().combine_chunks().to_batches(size)

        def ours(parts=parts):
            with Monitor("ts", "1m", by="model") as monitor:
                return [monitor.update(part) for part in parts][-1]["r2"][-1].as_py()

        def theirs(parts=parts):
            panes = []
            for part in parts:
                new = (
                    pl.from_arrow(part)
                    .lazy()
                    .group_by("model", pl.col("ts").dt.truncate("1m"))
                    .agg(**sums)
                    .collect()
                )
                panes = [pl.concat([*panes, new]).lazy().group_by("model", "ts").sum().collect()]
                changed = (
                    panes[0]
                    .lazy()
                    .join(new.lazy(), ["model", "ts"], "semi")
                    .sort("ts", "model")
                    .select(1 - ee / (yy - y * y / n))
                    .collect()
                )
            return changed[-1].item()

        compare(f"`Monitor.update`, batches of {size:,}", size * calls, {"r2stream": ours, "polars": theirs})


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)
    header()
    for section in (one_pair, batches, rolling, windows, monitors):
        section()
