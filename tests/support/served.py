"""A state with a known fault in it, and a server for it."""

import time
from contextlib import contextmanager

import httpx
import numpy as np

from r2stream import Monitor
from r2stream.serve.monitors import Served
from r2stream.serve.server import Server

HOSTILE = '<img src=x onerror="window.hacked=1">\'); DROP TABLE panes; --\n{a="b"} \\ <!channel>'
CITIES = ("Berlin", "Lisbon", HOSTILE)


def recent_rows(minutes=120, per_minute=300, bias=6.0, faulty_minutes=10, seed=0):
    """Up to the last whole minute. In the last few, Lisbon's predictions are too high."""
    rng, count = np.random.default_rng(seed), minutes * per_minute
    end_s = int(time.time()) // 60 * 60
    times = end_s - minutes * 60 + np.arange(count) * 60 // per_minute
    cities, y = rng.choice(CITIES, count), rng.normal(30, 6, count)
    is_faulty = (cities == "Lisbon") & (times >= end_s - faulty_minutes * 60)
    return {
        "ts": times,
        "city": cities,
        "y_true": y,
        "y_pred": y + rng.normal(0, 1.5, count) + bias * is_faulty,
    }


def fill(state, rows):
    with Monitor("ts", "5m", "1m", "city", state, time_format="s") as monitor:
        monitor.update(rows)
    return state


@contextmanager
def served(state, address="0", token=None):
    with (
        Server(
            [Served(each) for each in (state if isinstance(state, list) else [state])],
            address,
            token,
            no_token=False,
        ) as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
    ):
        yield client
