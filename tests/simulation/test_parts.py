"""The scripted parts, used by hand."""

import numpy as np
import pytest

from tests.simulation.clock import SECOND_US, ScriptedClock
from tests.simulation.crashes import Crash
from tests.simulation.process import run
from tests.simulation.sinks import ScriptedSink
from tests.simulation.sources import ScriptedSource
from tests.support.oracle import assert_r2, exact_r2

HOUR_US = 3600 * SECOND_US
START_US = 1_767_225_600 * SECOND_US


def test_a_joined_stream_alerts_once_through_a_crash_and_a_restart(state):
    rng = np.random.default_rng(0)
    times_us = START_US + np.arange(2400) * HOUR_US // 100
    y = rng.normal(size=2400)
    p = y + rng.normal(size=2400) * np.where(times_us < START_US + 12 * HOUR_US, 0.1, 1.0)
    ids, answered_us = np.arange(2400), times_us + HOUR_US // 2
    clock = ScriptedClock(range(START_US, START_US + 26 * HOUR_US, HOUR_US // 2))
    sources = [
        ScriptedSource(clock, "p", {"id": ids, "ts": times_us.astype("M8[us]"), "y_pred": p}, times_us)
    ]
    answers = {"id": ids, "ts": answered_us.astype("M8[us]"), "y_true": y}
    labels = [ScriptedSource(clock, "y", answers, answered_us)]
    settings = {"id": "id", "time": "ts", "label_time": "ts", "window": "1h", "max_delay": "2h"}
    sink = ScriptedSink(clock)

    def run_until(hour):
        return run(
            *(state, clock, settings, sources, labels),
            sinks=[sink],
            until_us=START_US + hour * HOUR_US,
            watch=lambda job: job.watching({"alert": "r2<0.8"}, {}),
        )

    assert not run_until(10).checkpoint.alerts.recent
    clock.fuse.light(30, "sql in a write")
    with pytest.raises(Crash):
        run_until(25)
    clock.fuse.mend()
    job = run_until(25)

    assert [event["state"] for event in job.checkpoint.alerts.recent if "r2" in event["rule"]] == ["firing"]
    assert job.checkpoint.counts["predictions"].paired == 2400
    last = {row["window_start"]: row["r2"] for row in sink.upserts()}
    for hour in range(24):
        rows = slice(100 * hour, 100 * hour + 100)
        assert_r2(last[START_US + hour * HOUR_US], exact_r2(list(zip(y[rows], p[rows], strict=True))))
