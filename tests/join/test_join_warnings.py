"""What a join says about its input, and that it says nothing of a healthy one."""

import re
import uuid
from contextlib import closing

import numpy as np
import pytest

from r2stream.rows.counts import LABELS, PREDICTIONS
from r2stream.rows.progress import Inflow
from tests.support.scripted import NOW_S, Scripted

JOIN = {"time": "ts", "window": "5m", "id": "id", "max_delay": "14d"}
TIMED = JOIN | {"label_time": "ts"}
STEP_S = 120


def table(ids, ts=NOW_S, value=1.0):
    ids = list(ids)
    return {
        "id": ids,
        "ts": np.zeros(len(ids)) + ts,
        "y_pred": [value] * len(ids),
        "y_true": [value] * len(ids),
    }


def warnings(run, final=False):
    return run.job.warn(Inflow(has_ended=final))


def shown(sentence):
    return [re.findall(r'"(.*?)"', part) for part in sentence.split(" ids: ")[1:]]


def name_of(number):
    return str(uuid.UUID(int=int(number)))


def play(
    run, delays_s=(30, 30), labelled=1.0, wrong=lambda number: False, began_s=0, predicted=1.0, seconds=3000
):
    """A prediction a second, some from before the run began. Yields the second and the warnings, at each commit."""
    rng = np.random.default_rng(0)
    made = np.arange(began_s, seconds)
    answered = made + rng.integers(delays_s[0], delays_s[1] + 1, len(made))
    has_label = rng.random(len(made)) < labelled
    is_logged = rng.random(len(made)) < predicted
    for start in range(0, seconds, STEP_S):
        run.now_s = NOW_S + start + STEP_S
        due = has_label & (answered >= start) & (answered < start + STEP_S)
        names = [name_of(number + 10**6) + "x" * int(wrong(number)) for number in made[due]]
        run.add(LABELS, table(names, NOW_S + answered[due]))
        yield start, warnings(run)
        due = is_logged & (made >= start) & (made < start + STEP_S)
        run.add(PREDICTIONS, table(map(name_of, made[due] + 10**6), NOW_S + made[due]))
        yield start, warnings(run)


@pytest.mark.parametrize(
    "settings", [JOIN, TIMED, TIMED | {"max_delay": "15m"}], ids=["untimed", "timed", "brief"]
)
@pytest.mark.parametrize(
    "stream",
    [
        {"delays_s": (0, 800), "labelled": 0.5},
        {"delays_s": (700, 700), "labelled": 0.3},
        {"delays_s": (-200, -100), "labelled": 0.5},
        {"delays_s": (0, 800), "labelled": 0.5, "began_s": -800},
        {"delays_s": (0, 300), "predicted": 0.4},
    ],
    ids=["late", "all late", "labels first", "begun in mid-stream", "few predicted"],
)
@pytest.mark.slow
def test_a_healthy_stream_gets_no_warning(settings, stream):
    run = Scripted(**settings)
    for second, found in play(run, **stream):
        assert not found or (second == 0 and list(found) == ["nothing_joins"]), second
    assert not warnings(run, final=True)


@pytest.mark.parametrize("settings", [JOIN, TIMED], ids=["untimed", "timed"])
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("labelled", [1.0, 0.6])
def test_ids_that_go_wrong_in_mid_run_are_shown_until_they_are_mended(settings, every, labelled):
    def wrong(number):
        return 1500 <= number < 2400 and number % every == 0

    run = Scripted(**settings)
    said = {second: found for second, found in play(run, (0, 60), labelled, wrong, seconds=3600) if found}
    assert 1500 - STEP_S <= min(said) <= 2100
    assert 2280 <= max(said) <= 3240
    for found in said.values():
        predictions, labels = shown(found["many_unmatched"])
        assert predictions and labels and all(label.endswith("x") for label in labels)
        assert labelled < 1 or all(wrong(uuid.UUID(each).int - 10**6) for each in predictions)


def test_a_total_break_is_still_said_when_the_last_pair_has_expired():
    run = Scripted(**TIMED | {"max_delay": "10m"})
    said = [second for second, found in play(run, wrong=lambda n: n > 300) if "many_unmatched" in found]
    assert sorted(set(said)) == list(range(said[0], 3000, STEP_S))
    assert said[0] <= 600 and run.counts["labels.orphans"] > 0


def test_a_backfill_of_untimed_labels_is_judged_as_a_live_stream_is():
    run = Scripted(**JOIN)
    ids = np.arange(-300, 3000)
    arrival = ids + np.random.default_rng(0).integers(300, size=len(ids))
    for start in range(0, 3000, 100):
        made = np.arange(start, start + 100)
        run.add(PREDICTIONS, table(made, NOW_S - 10**7 + made))
        run.add(LABELS, table(ids[(arrival // 100 == start // 100) & (ids % 3 > 0)]))
        assert not warnings(run)


def test_one_file_a_side_is_enough_in_a_run_that_goes_on():
    run = Scripted(**JOIN)
    run.add(
        PREDICTIONS,
        table((str(n) if n % 2 else f"0{n}" for n in range(10, 110)), NOW_S - 10**7 + np.arange(100)),
    )
    run.add(LABELS, table(range(10, 110)))
    assert [each[0] for each in shown(warnings(run)["many_unmatched"])[0]] == ["0"] * 3


def test_half_wrong_from_the_start_is_said_early():
    run = Scripted(**TIMED)
    assert min(second for second, found in play(run, wrong=lambda n: n % 2, seconds=600) if found) <= 240


@pytest.mark.parametrize("rows", [6, 20_000])
def test_a_finite_run_shows_ids_that_really_are_unmatched(state, rows):
    numbers = range(rows)
    with closing(Scripted(state, id="id")) as run:
        run.add(PREDICTIONS, table(f"0{n}" if n >= rows // 2 else str(n) for n in numbers))
    with closing(Scripted(state, id="id")) as run:
        run.add(LABELS, table(numbers))
        (sentence,) = warnings(run, final=True).values()
    assert sentence.startswith("50% of predictions have no label, and 50% of labels no prediction")
    predictions, labels = shown(sentence)
    assert [each[0] for each in predictions] == ["0"] * 3
    assert [int(each) >= rows // 2 for each in labels] == [True] * 3


@pytest.mark.parametrize("settings", [JOIN, TIMED, {"id": "id"}], ids=["untimed", "timed", "no times"])
def test_a_replay_is_not_judged_by_what_is_still_unread(settings):
    run, start_s = Scripted(**settings), NOW_S - 10**7
    ids = np.arange(4000)
    for progress in run.reducer.progress.values():
        progress.set_behind(["", "unread"])
    for side, part in [(LABELS, 1), (PREDICTIONS, 0), (PREDICTIONS, 2), (LABELS, 0), (LABELS, 3)]:
        run.add(side, table(ids[part::4], start_s + ids[part::4]))
        assert not warnings(run)
    assert not warnings(run, final=True)
    for progress in run.reducer.progress.values():
        progress.set_behind([])
    assert list(warnings(run, final=True)) == ["many_unmatched"]


def test_nothing_joining_names_the_times_if_the_ids_match():
    run = Scripted(**TIMED)
    run.add(PREDICTIONS, table("ab"))
    assert not warnings(run, final=True)
    run.add(LABELS, table("ab", NOW_S - 10**7))
    assert "check --label-time" in warnings(run)["nothing_joins"]


@pytest.mark.parametrize("label_time", [None, "ts"])
def test_clashes_are_said_until_their_rows_expire(state, label_time):
    settings = JOIN | {"label_time": label_time, "max_delay": "1h"}
    with closing(Scripted(state, **settings)) as run:
        for side in (PREDICTIONS, LABELS) * 2:
            run.add(side, table("ab"))
        run.add(PREDICTIONS, table("a", NOW_S - 1, 2.0))
        if label_time:
            run.add(LABELS, table("a", NOW_S + 1, 2.0))
        assert not warnings(run)
        run.add(PREDICTIONS, table("b", value=2.0))
        assert list(warnings(run)) == ["predictions_differ"]
        for value in (3.0, 1.0):
            run.add(LABELS, table("b", value=value))
            assert list(run.reducer.kept.table.predictions(np.array([1])).values.y) == [value]
    with closing(Scripted(state, **settings)) as run:
        assert re.search('id "b".* --by', warnings(run)["predictions_differ"])
        assert re.search('id "b".* last to arrive', warnings(run)["labels_conflict"])
        run.now_s += 10_000
        for side in (PREDICTIONS, LABELS):
            run.add(side, table("cdefg", run.now_s))
        assert not warnings(run)
