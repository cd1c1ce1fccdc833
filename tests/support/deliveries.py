"""Some hours of deliveries with features, of which the last has a fault."""

import numpy as np
import polars as pl

from r2stream import Monitor
from tests.simulation.slices import HOUR_S

BIKE = pl.col("vehicle") == "bike"
IS_NOW = pl.col("ts") // 3600 == pl.col("ts").max() // 3600


def deliveries(rows_an_hour, hours=5, shift=0, seed=0):
    rng, count = np.random.default_rng(seed), rows_an_hour * hours
    signal = rng.normal(30, 6, count)
    rows = {
        "id": np.arange(count),
        "ts": HOUR_S + np.arange(count) * 3600 // rows_an_hour,
        "city": rng.choice(["Oslo", "Rome", "Bern"], count),
        "vehicle": rng.choice(["bike", "car", "van"], count, p=[0.15, 0.55, 0.3]),
        "km": rng.uniform(0, 10, count).round(2),
        "zone": rng.integers(0, 20, count),
        "rating": np.where(rng.random(count) < 0.1, np.nan, rng.integers(1, 6, count)),
        "y_true": signal + rng.normal(0, 1.5, count),
        "y_pred": signal,
    }
    return pl.DataFrame(rows, nan_to_null=True).with_columns(pl.col("y_pred") + IS_NOW * shift)


def explained(rows, **settings):
    with Monitor("ts", "1h", explain_by="*", **settings) as monitor:
        monitor.update(rows)
        return monitor.explain()
