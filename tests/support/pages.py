"""Streams with known faults, and their pages."""

import numpy as np
import polars as pl

from r2stream import Monitor
from r2stream.page.question import Question
from r2stream.page.whole import whole_page
from r2stream.query.history import opened_history

HOUR, DAY = 3600, 86_400
START = 1_767_225_600


def page_of(state, **parameters):
    pairs = [(name, str(each)) for name, own in parameters.items() for each in np.atleast_1d(own).tolist()]
    with opened_history(state) as history:
        return whole_page(history, Question.of(pairs))


def stream(hours, per_hour=200, segments=("a",), seed=0, start=START):
    rng, count = np.random.default_rng(seed), int(hours * per_hour)
    y = rng.normal(30, 6, count)
    return pl.DataFrame(
        {
            "id": np.arange(count),
            "ts": start + np.arange(count) * HOUR / per_hour,
            "store": rng.choice(segments, count),
            "y_true": y,
            "y_pred": y + rng.normal(0, 1.5, count),
        }
    )


def biased(rows, where, by=8.0):
    return rows.with_columns(y_pred=pl.col("y_pred") + by * where)


def stored(state, rows, window="1h", step=None, by="store", **more):
    with Monitor("ts", window, step, by, state, time_format="s", **more) as monitor:
        monitor.update(rows)
    return state
