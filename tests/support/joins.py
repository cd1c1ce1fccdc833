"""Untidy traffic for a join, and what DuckDB makes of it."""

import duckdb
import numpy as np
import pyarrow as pa

from tests.support.oracle import START_S, assert_windows, by_window, exact_r2

DELAY_S = 600
JOIN = {
    "time": "ts",
    "window": "5m",
    "by": "model",
    "id": "id",
    "label_time": "at",
    "max_delay": f"{DELAY_S}s",
}
FLAGS = ["--time", "ts", "--window", "5m", "--by", "model", "--id", "id", "--label-time", "at"]


def traffic(seed, count=400, seconds=6000):
    """Predictions and labels in time order, with every kind of repeat, gap and bad value."""
    rng, predictions, labels = np.random.default_rng(seed), [], []
    for number in range(count):
        ts, y = START_S + int(rng.integers(seconds)), float(rng.normal(50, 10))
        for model in rng.choice(["a", "b"], rng.choice([0, 1, 1, 2, 3])).tolist():
            ts += int(rng.choice([0, 0, 200]))
            quote = {
                "id": number,
                "ts": ts,
                "model": model,
                "y_pred": np.nan if number % 41 == 0 else y + ts % 7,
            }
            predictions += [quote] * rng.choice([1, 1, 1, 2])
            if number % 3 == 0:
                predictions += [
                    quote | {"y_pred": other} for other in (y - 3, np.nan if number % 2 else y - 3)
                ]
        for at in np.unique(ts + rng.integers(-100, 800, rng.choice([0, 1, 1, 1, 2, 3]))).tolist():
            labels += [{"id": str(number), "at": at, "y_true": rng.choice([y, y, y + 5, None])}] * rng.choice(
                [1, 1, 2]
            )
    return sorted(predictions, key=lambda row: row["ts"]), sorted(labels, key=lambda row: row["at"])


def joined(predictions, labels, delay_s=DELAY_S):
    database = duckdb.connect()
    database.register("predictions", pa.Table.from_pylist(predictions))
    database.register("labels", pa.Table.from_pylist(labels))
    return database.sql(f"""
        SELECT model, (ts // 300 + 1) * 300, arg_max(y_true, "at"), y_pred
        FROM predictions p LEFT JOIN labels l ON p.id::text = l.id
            AND abs("at" - ts) <= {delay_s} AND y_true IS NOT NULL
        GROUP BY p.id, model, ts, y_pred""").fetchall()


def check(results, tally, predictions, labels, delay_s=DELAY_S, other_labels=0):
    """`other_labels` were read too, and should have left no trace."""
    rows, windows = joined(predictions, labels, delay_s), {}
    for model, end, y, p in rows:
        windows.setdefault((model, end), []).append((y, p))
    paired = {key: sum(y is not None and p == p for y, p in pairs) for key, pairs in windows.items()}
    assert_windows(
        results,
        {
            key: (paired[key], sum(p != p for _, p in pairs), exact_r2(pairs))
            for key, pairs in windows.items()
        },
    )
    assert {key: result["predictions"] for key, result in by_window(results).items()} == {
        key: len(pairs) for key, pairs in windows.items()
    }
    for side, given in (("predictions", len(predictions)), ("labels", len(labels) + other_labels)):
        own = [count for name, count in tally.items() if name.startswith(side) and name != f"{side}.read"]
        assert sum(own) == tally[f"{side}.read"] == given
        assert min(own) >= 0
    assert tally["predictions.paired"] == sum(paired.values())
    assert tally["predictions.duplicates"] == len(predictions) - len(rows)
