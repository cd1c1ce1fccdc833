"""Two predictions and a baseline, in memory: beside one prediction, and beside peers that give the same figures."""

import duckdb
import numpy as np
import polars as pl

from benchmarks.harness import frame, header, race, row, selected
from r2stream import windowed_r2

PREDICTORS = ["y_pred", "challenger"]
FIGURES = ["r2", "rmse", "wape", "skill", "n_compared"]


def with_rivals(rows):
    """One baseline in a hundred is missing."""
    rng, y = np.random.default_rng(2), pl.col("y_true")
    noise = [pl.Series(rng.normal(0, spread, len(rows))) for spread in (5, 9)]
    is_known = pl.lit(pl.Series(rng.random(len(rows)) > 0.01))
    return rows.with_columns(challenger=y + noise[0], naive=pl.when(is_known).then(y + noise[1]))


def by_polars(rows):
    y, b, figures = pl.col("y_true"), pl.col("naive"), {}
    for name in PREDICTORS:
        e = y - pl.col(name)
        figures |= {
            f"r2 {name}": 1 - (e**2).mean() / y.var(0),
            f"rmse {name}": (e**2).mean().sqrt(),
            f"wape {name}": e.abs().sum() / y.abs().sum(),
            f"skill {name}": 1 - pl.when(b.is_not_null()).then(e**2).sum() / ((y - b) ** 2).sum(),
        }
    groups = rows.lazy().group_by("model", pl.col("ts").dt.truncate("1m"))
    return (
        groups.agg(n=pl.len(), n_compared=b.count(), **figures)
        .sort("ts", "model")
        .collect(engine="streaming")
    )


def by_duckdb(rows):
    figures = [
        f"""1 - avg({e} * {e}) / var_pop(y_true), sqrt(avg({e} * {e})), sum(abs{e}) / sum(abs(y_true)),
        1 - sum(CASE WHEN naive IS NOT NULL THEN {e} * {e} END) / sum((y_true - naive) * (y_true - naive))
            AS "skill {name}" """
        for name in PREDICTORS
        for e in [f"(y_true - {name})"]
    ]
    query = f"SELECT model, epoch_ms(ts) // 60000 t, count(*), count(naive), {', '.join(figures)} FROM rows"
    return duckdb.sql(f"{query} GROUP BY model, t ORDER BY t, model").pl()


def measure(name, rows):
    def ours(**settings):
        return windowed_r2(rows, "ts", "1m", by="model", **settings)

    both = {"y_pred": PREDICTORS, "baseline": "naive"}
    seconds, results = race(
        {
            "r2stream": lambda: ours(**both, figures=FIGURES),
            "polars": lambda: by_polars(rows),
            "DuckDB": lambda: by_duckdb(rows),
        }
    )
    for peer in ("polars", "DuckDB"):
        theirs = np.concatenate([results[peer][f"skill {each}"] for each in PREDICTORS])
        np.testing.assert_allclose(*map(np.nanmedian, (theirs, results["r2stream"]["skill"].to_numpy())))
    row(f"{name}: {', '.join(FIGURES)}", len(rows), seconds, 1.5)
    seconds = race({"r2stream": lambda: ours(**both), "r2stream, one prediction": ours})[0]
    row(f"{name}: every figure", len(rows), seconds, 0.6)


if __name__ == "__main__":
    header()
    for title, shape in [
        ("5M rows, 100 segments", {"count": 5_000_000}),
        ("the same at 35 rows a pane", {"count": 5_000_000, "seconds": 86_400}),
        ("10k rows", {"count": 10_000}),
    ]:
        if selected(title):
            measure(title, with_rivals(frame(**shape)))
