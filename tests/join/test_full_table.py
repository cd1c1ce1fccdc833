"""A join goes on expiring while every new prediction is refused for want of segments."""

import numpy as np

from tests.simulation.clock import SECOND_US, ScriptedClock
from tests.simulation.process import run
from tests.simulation.sources import ScriptedSource

HOUR_US = 3600 * SECOND_US
IDS = np.arange(240)
TIMES_US = 1_767_225_600 * SECOND_US + IDS * HOUR_US // 10


def counts_of_a_day(state, **settings):
    """There is room for one model, and a second takes over after two hours."""
    clock = ScriptedClock(TIMES_US[9::10])
    columns = {"id": IDS, "ts": TIMES_US.astype("M8[us]"), "model": np.where(IDS < 20, "old", "new")}
    columns |= {"y_true": IDS * 1.0, "y_pred": IDS * 1.0}
    sides = ([ScriptedSource(clock, name, columns, TIMES_US)] for name in ("predictions", "labels"))
    settings |= {
        "id": "id",
        "time": "ts",
        "window": "1h",
        "max_delay": "1h",
        "by": "model",
        "max_segments": 1,
    }
    return run(state, clock, settings, *sides, until_us=TIMES_US[-1] + SECOND_US).checkpoint.counts


def test_labels_of_refused_predictions_do_not_pile_up(state):
    labels = counts_of_a_day(state, label_time="ts")["labels"]
    assert labels.read == 240
    assert labels.waiting <= 40


def test_untimed_labels_that_have_nothing_to_answer_let_old_segments_go(state):
    predictions = counts_of_a_day(state, retain="2h")["predictions"]
    assert predictions.read == 240
    assert 0 < predictions.rejected["too_many_segments"] <= 50
    assert predictions.paired == 240 - predictions.rejected["too_many_segments"]
