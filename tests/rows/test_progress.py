"""What moves expiry and `retain`, and what must not, under a scripted clock."""

from contextlib import closing

import numpy as np
import pytest

from r2stream.rows.counts import LABELS, PREDICTIONS, ROWS
from r2stream.rows.progress import Progress
from r2stream.text.times import NO_TIME
from tests.support.scripted import NOW_S, Scripted

MINUTE, HOUR, DAY = 60, 3600, 86_400
JOIN = {"time": "ts", "window": "1m", "id": "id", "max_delay": "10m"}
YEAR_2099 = 4_070_908_800


def rows(first, ts, count=10):
    ids = np.arange(first * 100, first * 100 + count)
    return {"id": ids, "ts": np.broadcast_to(ts, count).copy(), "y_true": ids * 1.0, "y_pred": ids * 1.0}


def rejected(run):
    return {name: count for name, count in run.counts.items() if "rejected" in name}


@pytest.mark.parametrize("ahead_s", [0, 1, 5 * MINUTE])
def test_a_fast_clock_expires_as_a_true_one_does(ahead_s):
    run = Scripted(**JOIN, label_time="ts", retain="20m")
    for minute in range(60):
        run.now_s = NOW_S + minute * MINUTE
        run.add(PREDICTIONS, rows(minute, run.now_s + ahead_s))
        run.add(LABELS, rows(minute, run.now_s + ahead_s, 5))
    assert 5 * 11 <= run.counts["predictions.waiting"] <= 5 * (14 + ahead_s / MINUTE)
    assert (run.now_s - 22 * MINUTE) <= run.job.checkpoint.horizon * MINUTE <= run.now_s - 20 * MINUTE
    assert not rejected(run)


@pytest.mark.parametrize("leads_d", [[21], [1, 7, 28], [400]], ids=str)
@pytest.mark.parametrize("batch_rows", [1, 10])
def test_forecasts_move_retention_to_the_clock_and_no_further(state, leads_d, batch_rows):
    settings = {"time": "ts", "window": "1h", "retain": "2h"}
    with closing(Scripted(state, **settings)) as run:
        run.add(ROWS, rows(0, NOW_S - 30 * DAY))
        run.add(ROWS, rows(0, YEAR_2099))
    for hour in range(8):
        with closing(Scripted(state, **settings)) as run:
            run.now_s = NOW_S + hour * HOUR
            for lead_d in leads_d:
                for _ in range(4 // batch_rows or 1):
                    run.add(ROWS, rows(hour, run.now_s + lead_d * DAY, batch_rows))
    with closing(Scripted(state, **settings)) as run:
        run.now_s = NOW_S + 7 * HOUR
        assert run.now_s - 5 * HOUR <= run.job.checkpoint.horizon * HOUR <= run.now_s - 2 * HOUR
        run.add(ROWS, rows(0, run.now_s - 2 * HOUR))
        assert not rejected(run)


def test_a_live_lane_that_turns_to_forecasts_keeps_moving():
    progress = Progress({})
    for second in range(20):
        now_us = (NOW_S + second) * 10**6
        progress.observe("", np.full(10, now_us + (21 * DAY * 10**6 if second else 0)), now_us)
    assert now_us - 2 * 10**6 <= progress.reached_us <= now_us


@pytest.mark.parametrize(
    "wild",
    [
        lambda step: YEAR_2099,
        lambda step: YEAR_2099 + step * 30 * DAY,
        lambda step: np.random.default_rng(step).integers(NOW_S + 9 * DAY, YEAR_2099, 10),
        lambda step: NOW_S + 3650 * DAY + step * HOUR,
        lambda step: NOW_S + 100 * DAY,
        lambda step: NOW_S + step * 30 * DAY,
    ],
    ids=["constant", "racing", "random", "ticking", "near and constant", "near and racing"],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_a_burst_of_wild_times_in_a_replay_expires_nothing(wild, is_first):
    run, start_s = Scripted(**JOIN, label_time="ts", retain="20m"), NOW_S - 300 * DAY
    if not is_first:
        run.add(PREDICTIONS, rows(0, start_s))
        run.add(LABELS, rows(0, start_s, 5))
    for step in range(1, 12):
        run.now_s += HOUR
        run.add(PREDICTIONS, rows(step, wild(step)))
        run.add(LABELS, rows(step, wild(step)))
    run.add(PREDICTIONS, rows(20, start_s + 1))
    assert run.counts["predictions.expired"] == 0
    assert not rejected(run)


def see(progress, now_s, times_s, *, is_behind=False):
    """Returns how far the side has then been read."""
    progress.observe("a", np.repeat(times_s, 10) * 10**6, now_s * 10**6)
    progress.set_behind(["a"] if is_behind else [])
    return progress.reached_us // 10**6


def test_a_fast_clock_in_a_backlog_moves_its_lane_only_as_far_as_it_ticks():
    progress, start_s = Progress({}), NOW_S - 1000 * HOUR
    see(progress, NOW_S, start_s, is_behind=True)
    for passed_s in range(0, 5 * HOUR, HOUR):
        now_s = NOW_S + passed_s
        assert see(progress, now_s, now_s + 365 * DAY, is_behind=True) == start_s + passed_s
    assert see(progress, now_s, now_s + 365 * DAY) == now_s


@pytest.mark.parametrize("was_caught_up", [True, False])
def test_forecasts_that_always_have_a_backlog_still_move_their_lane(was_caught_up):
    progress = Progress({})
    for hour in range(30):
        now_s = NOW_S + hour * HOUR
        reached_s = see(progress, now_s, now_s + DAY, is_behind=hour > 1 or not was_caught_up)
        if hour >= (1 if was_caught_up else 24):
            assert reached_s == now_s


def test_wild_times_are_no_part_of_a_backlog_s_early_end():
    progress, start_s = Progress({}), NOW_S - 300 * DAY
    assert see(progress, NOW_S, [start_s, start_s + 28 * DAY], is_behind=True) == start_s
    assert see(progress, NOW_S, YEAR_2099, is_behind=True) == start_s
    assert see(progress, NOW_S, [start_s + 1, YEAR_2099, YEAR_2099], is_behind=True) == start_s + 1


@pytest.mark.parametrize("leads_d", [[21], [21, 28, 35]], ids=str)
@pytest.mark.parametrize("jumps", [1, 20])
@pytest.mark.parametrize("set_back_s", [0, 3 * DAY])
def test_times_that_jump_further_ahead_pause_their_lane_for_an_hour(leads_d, jumps, set_back_s):
    progress = Progress({})
    for jump in range(jumps):
        see(progress, NOW_S + set_back_s, NOW_S + 4 * DAY + jump * 12 * HOUR)
    for now_s in range(NOW_S, NOW_S + HOUR + 1, 10 * MINUTE):
        for lead_d in leads_d:
            reached_s = see(progress, now_s, now_s + lead_d * DAY)
        assert (reached_s == now_s) == (now_s == NOW_S + HOUR)


def test_a_wild_burst_is_forgotten_before_the_clock_reaches_it():
    progress, start_us, now_us = Progress({}), (NOW_S - 300 * DAY) * 10**6, NOW_S * 10**6
    for step in range(10):
        now_us += HOUR * 10**6
        progress.observe("", np.full(10, start_us + step), now_us)
        progress.observe("", np.full(10, now_us + MINUTE * 10**6), now_us)
        assert progress.reached_us == start_us + step


@pytest.mark.parametrize("ahead_s", [0, 1])
@pytest.mark.parametrize("sides", [(PREDICTIONS, LABELS), (LABELS, PREDICTIONS)], ids="-".join)
def test_untimed_labels_move_the_horizon_whichever_comes_first(sides, ahead_s):
    run = Scripted(**JOIN)
    for minute in range(40):
        run.now_s = NOW_S + minute * MINUTE
        for side in sides:
            run.add(side, rows(minute, run.now_s + ahead_s, 5 if side == LABELS else 10))
    assert 5 * 11 <= run.counts["predictions.waiting"] <= 5 * 14
    assert run.counts["predictions.paired"] == 200


def test_a_label_for_one_wild_prediction_expires_nothing():
    run = Scripted(**JOIN)
    run.add(PREDICTIONS, rows(0, NOW_S - DAY))
    run.add(PREDICTIONS, rows(1, NOW_S))
    run.add(PREDICTIONS, rows(2, YEAR_2099, 1))
    run.add(LABELS, rows(2, 0, 1))
    assert run.counts["predictions.expired"] == 0


@pytest.mark.parametrize("lane", ["", "files", "starting"])
def test_a_backlog_of_untimed_labels_holds_expiry(lane):
    run = Scripted(**JOIN)
    run.reducer.progress[LABELS].set_behind([lane])
    run.add(PREDICTIONS, rows(0, NOW_S - DAY))
    run.add(PREDICTIONS, rows(1, NOW_S))
    run.add(LABELS, rows(1, 0))
    assert run.counts["predictions.expired"] == 0
    run.reducer.progress[LABELS].set_behind([])
    run.commit()
    assert run.counts["predictions.expired"] == 10


@pytest.mark.parametrize("leads", [[0], [0, 500, 2000]], ids=["in order", "forecasts"])
@pytest.mark.parametrize("seed", range(10))
def test_progress_never_passes_an_unread_row(seed, leads):
    rng, progress = np.random.default_rng(seed), Progress({})
    unread = {
        lane: np.add.outer(np.sort(rng.integers(0, rng.choice([100, 10_000]), 300)), leads) for lane in "abcd"
    }
    progress.set_behind(unread)
    assert progress.reached_us == NO_TIME
    while unread:
        lane, size = rng.choice(list(unread)), rng.choice([1, 3, 50])
        progress.observe(lane, unread[lane][:size].ravel(), 10**6)
        unread[lane] = unread[lane][size:]
        unread = {name: times for name, times in unread.items() if len(times)}
        progress.set_behind(unread)
        assert all(progress.reached_us <= times.min() for times in unread.values())
    assert progress.reached_us > 50
