"""A join goes on expiring while every new prediction is refused for want of segments."""

import numpy as np
import pytest

from r2stream.io import Spelling
from r2stream.rows.counts import LABELS, PREDICTIONS
from tests.simulation.clock import SECOND_US, ScriptedClock
from tests.simulation.process import run
from tests.simulation.sources import ScriptedSource
from tests.support.scripted import NOW_S, Scripted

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


def full_join():
    return Scripted(id="id", time="ts", window="1m", max_delay="10m", by="model", max_segments=1)


def rows(first, ts, model):
    ids = np.arange(first, first + 10)
    return {"id": ids, "ts": np.full(10, ts), "model": [model] * 10, "y_true": ids * 1.0, "y_pred": ids * 1.0}


@pytest.mark.parametrize("is_counted_first", [True, False])
def test_labels_that_waited_to_be_counted_say_nothing_of_those_behind_them(is_counted_first):
    join = full_join()
    join.add(PREDICTIONS, rows(0, NOW_S - 7200, "old"))
    [held_up] = join.reducer.prepare_table(join.reducer.fields(LABELS), rows(0, 0, ""), Spelling())
    join.add(PREDICTIONS, rows(10, NOW_S - 3600, "old"))
    if is_counted_first:
        join.job.count(held_up)
    join.add(PREDICTIONS, rows(20, NOW_S, "new"))
    if not is_counted_first:
        join.job.count(held_up)
    join.add(PREDICTIONS, rows(30, NOW_S, "new"))
    join.add(LABELS, rows(10, 0, ""))
    assert join.counts["predictions.rejected.too_many_segments"] == 20
    assert join.counts["predictions.paired"] == 20


def test_refused_predictions_move_on_the_labels_that_came_first():
    join = full_join()
    join.add(PREDICTIONS, rows(0, NOW_S - 7200, "old"))
    join.add(LABELS, rows(10, 0, ""))
    join.add(PREDICTIONS, rows(10, NOW_S, "new"))
    assert join.counts["predictions.expired"] == 10
