"""Late rows in a sliding window: output stays under input, and every window still ends up right."""

from contextlib import closing

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import r2_score

from r2stream.rows.progress import Inflow
from r2stream.run.delivery import ToSinks, Turn
from tests.support.scripted import NOW_S, Scripted

DAY_S = 86_400


class Kept:
    remembers = streams = True

    def __init__(self):
        self.sent, self.windows = 0, {}

    def start(self, *, continuous):
        assert continuous

    def write(self, results):
        self.sent += results.num_rows
        ends_s = (results["window_end"].cast("int64").to_numpy() // 10**6).tolist()
        self.windows |= zip(ends_s, results["r2"].to_pylist(), strict=True)

    def flush(self):
        return


@pytest.fixture
def monitor(state):
    with closing(Scripted(state, time="ts", time_format="s", window="1d", step="1m")) as scripted:
        scripted.sink, scripted.rows, rng = Kept(), [], np.random.default_rng(0)
        scripted.delivery = ToSinks([scripted.sink])

        def add(times_s):
            y = rng.normal(0, 3, len(times_s))
            scripted.rows.append(pl.DataFrame({"ts": times_s, "y_true": y, "y_pred": rng.normal(y)}))
            scripted.add("rows", scripted.rows[-1].to_arrow())

        scripted.add_at = add
        add(np.arange(NOW_S - 3 * DAY_S, NOW_S, 30))
        yield scripted


def is_right(monitor, end_s):
    rows = pl.concat(monitor.rows).filter(pl.col("ts").is_between(end_s - DAY_S, end_s, "left"))
    return monitor.sink.windows[end_s] == pytest.approx(r2_score(rows["y_true"], rows["y_pred"]), abs=1e-12)


def flood(monitor, turns):
    """A new row and one from two days ago, every five seconds."""
    for _ in range(turns):
        monitor.now_s += 5
        monitor.add_at(np.array([monitor.now_s - 1, monitor.now_s - 2 * DAY_S]))


def test_a_lone_correction_goes_at_once(monitor):
    flood(monitor, 1)
    assert is_right(monitor, NOW_S - DAY_S)


def test_a_flood_gathers_but_holds_no_new_window_back_and_is_sent_in_the_end(monitor):
    before = monitor.sink.sent
    flood(monitor, 126)
    assert monitor.sink.sent - before < 2000 + 20 * 630 + 2 * 1440 < 126 * 1440 / 10
    assert all(is_right(monitor, NOW_S + 60 * minute) for minute in range(1, 12))
    assert not is_right(monitor, NOW_S - DAY_S + 600)
    monitor.now_s += 864
    monitor.commit()
    assert is_right(monitor, NOW_S - DAY_S + 600)


def test_a_run_that_is_stopped_holds_nothing_back(monitor):
    flood(monitor, 5)
    assert not is_right(monitor, NOW_S - DAY_S)
    monitor.job.turn(Turn(inflow=Inflow(continuous=True, has_ended=True)), monitor.delivery)
    assert is_right(monitor, NOW_S - DAY_S)
