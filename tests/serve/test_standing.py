"""No monitor is green while something is broken, and a healthy one is."""

import time

import polars as pl
import pytest

from r2stream import Monitor
from r2stream.page import freshness
from r2stream.page.question import Question
from r2stream.page.scope import Scope
from r2stream.page.standing import glance
from r2stream.query.history import opened_history
from r2stream.run.merge import merge_states
from tests.simulation.streams import Run, Stream
from tests.support.pages import DAY, HOUR, START, biased, page_of, stored, stream

NOW = START + 100 * DAY + 1000
STORES = list("abcd")
IS_RECENT, IN_A = pl.col("ts") >= NOW - 5 * HOUR, pl.col("store") == "a"


@pytest.fixture(autouse=True)
def _at_a_fixed_time(monkeypatch):
    monkeypatch.setattr(freshness, "now_us", lambda: NOW * 10**6)


def live(hours=72, per_hour=400, **more):
    return stream(hours, per_hour, STORES, start=NOW - hours * HOUR, **more)


def glanced(state):
    with opened_history(state) as history:
        return glance(history)


def scaled(rows, where, by):
    return rows.with_columns(pl.col("y_true", "y_pred") * pl.when(where).then(by).otherwise(1))


FAULTS = {
    "invalid": (
        lambda rows: rows.with_columns(y_pred=pl.when(~(IS_RECENT & IN_A)).then("y_pred")),
        "unscored",
        "store=a",
    ),
    "silent": (lambda rows: rows.filter(~(IS_RECENT & IN_A)), "warning", "store=a"),
    "small": (lambda rows: scaled(biased(rows, IS_RECENT & IN_A, 20), IN_A, 0.01), "fell", "store=a"),
    "chronic": (lambda rows: biased(rows, 1, 20), "poor", "worse than guessing"),
    "lasting": (lambda rows: biased(rows, pl.col("ts") >= NOW - 30 * HOUR, 1.5), "fell", "fell from 0.9"),
    "future": (
        lambda rows: rows.with_columns(pl.col("ts") - NOW + int(time.time()) + 365 * DAY),
        "warning",
        "future",
    ),
}


@pytest.mark.parametrize(("spoil", "expected", "words"), FAULTS.values(), ids=FAULTS)
def test_a_fault_shows_without_any_alert(state, spoil, expected, words):
    found = glanced(stored(state, spoil(live()), "1h", "10m"))
    assert found["state"] == expected and words in found["problems"][expected]


def test_healthy_monitors_are_green_though_a_store_closes_each_night(tmp_path):
    is_closed = IN_A & ((NOW - pl.col("ts")) % DAY < 6 * HOUR)
    states = [
        stored(tmp_path / f"{seed}.db", live(seed=seed).filter(~is_closed), "1h", "10m") for seed in range(10)
    ]
    assert {glanced(state)["state"] for state in states} == {"ok"}


def since(days):
    return pl.col("ts") >= NOW - days * DAY


IS_WEEKEND = (NOW + 6 * HOUR - pl.col("ts")) % (7 * DAY) < 1.5 * DAY
IS_ONE_IN_20 = pl.col("id") % 20 == 0
AS_VERSIONS = pl.when(IN_A & since(3)).then(pl.lit("a2")).otherwise("store")
OVER_WEEKS = {
    "a small store has been broken for days": (
        lambda rows: scaled(biased(rows, since(9) & IN_A, 20), IN_A, 0.01),
        "R² of store=a fell from 0.9",
    ),
    "a store has been silent for days": (lambda rows: rows.filter(~(since(4) & IN_A)), "store=a since"),
    "a young store has been silent for days": (
        lambda rows: rows.filter(~IN_A | (since(5) & ~since(3))),
        "store=a since",
    ),
    "a store with five rows an hour has been broken for days": (
        lambda rows: biased(rows, since(3) & IN_A, 4).filter(~IN_A | IS_ONE_IN_20),
        "over the rows since",
    ),
    "it has been silent for days": (
        lambda rows: rows.filter(~IN_A | (IS_ONE_IN_20 & ~since(3))),
        "store=a since",
    ),
    "it is well": (lambda rows: rows.filter(~IN_A | IS_ONE_IN_20), None),
    "a relapse": (lambda rows: biased(rows, ~since(3) | IS_RECENT, 3), "R² fell from 0.9"),
    "a bad weekend": (lambda rows: biased(biased(rows, IS_WEEKEND, 2), IS_RECENT, 3), "R² fell"),
    "a store has retired": (lambda rows: rows.filter(~(since(9) & IN_A)), None),
    "weekends are harder": (lambda rows: biased(rows, IS_WEEKEND, 2), None),
    "one store's are": (lambda rows: scaled(biased(rows, IS_WEEKEND & IN_A, 3), IN_A, 0.01), None),
    "a store closes at weekends": (lambda rows: rows.filter(~(IS_WEEKEND & IN_A)), None),
}


@pytest.mark.parametrize(("spoil", "words"), OVER_WEEKS.values(), ids=OVER_WEEKS)
def test_a_lasting_fault_stays_in_sight_and_a_weekly_pattern_is_none(state, spoil, words):
    problems = glanced(stored(state, spoil(live(24 * 24)), "1h", "30m"))["problems"]
    assert any(words in text for text in problems.values()) if words else not problems


def test_a_hard_weekend_is_explained_against_the_last_one(state):
    page = page_of(stored(state, biased(live(24 * 24), IS_WEEKEND, 2), "1h", "30m"))
    assert page["why"]["cause"] is None and not page["score"]["lines"][0]["has_fallen"]


def test_a_version_that_was_replaced_days_ago_is_not_missed(state):
    rows = live(24 * 24).with_columns(model=AS_VERSIONS)
    assert not glanced(stored(state, rows, "1h", "30m", "model"))["problems"]


def test_a_new_version_that_is_bad_in_one_small_store_is_held_against_the_old(state):
    rows = scaled(biased(live(24 * 9), since(3) & IN_A, 4), IN_A, 0.01)
    rows = rows.with_columns(model=pl.when(since(3)).then(pl.lit("v2")).otherwise(pl.lit("v1")))
    found = glanced(stored(state, rows, "1h", "30m", ["model", "store"]))["problems"]["fell"]
    assert "model=v2, store=a is 0." in found and "for earlier versions" in found


def test_a_small_store_that_has_lost_its_labels_for_days_is_held_against_its_best(state):
    rows = live(24 * 9).filter(~IN_A | IS_ONE_IN_20)
    with Monitor("ts", "1h", "30m", "store", state, id="id", max_delay="2d", label_time="ts") as monitor:
        monitor.add_predictions(rows.drop("y_true"))
        monitor.add_labels(rows.filter(~(since(4) & IN_A)).drop("y_pred"))
    assert (
        "store=a, 0% of predictions get a label, against a usual 100%"
        in glanced(state)["problems"]["warning"]
    )


def test_rejected_records_are_no_sign_of_life(state, monkeypatch):
    stored(state, live(), "1d")
    later_us = int((time.time() + 400) * 1e6)
    with Monitor("ts", "1d", by="store", state=state) as monitor:
        monkeypatch.setattr(monitor._job.clock, "now_us", lambda: later_us)
        monitor.update(live(2).with_columns(ts=pl.lit("never")))
    monkeypatch.setattr(freshness, "now_us", lambda: later_us)
    found = glanced(state)
    assert found["state"] == "stale" and "rejected" in found["problems"]["warning"]


def test_a_challenger_that_gives_only_nan_is_named(state):
    rows = live().with_columns(new=pl.when(~IS_RECENT).then("y_pred"))
    found = glanced(stored(state, rows, "1h", "10m", None, y_pred=["y_pred", "new"]))
    assert "predictor=new, 100%" in found["problems"]["unscored"]


@pytest.mark.parametrize("max_delay", ["2d", "14d"])
@pytest.mark.parametrize(
    ("is_lost", "expected"),
    [(since(2.5), "stale"), (IS_RECENT & IN_A, "warning"), (since(2) & IN_A, "warning")],
)
def test_labels_that_have_stopped_show(state, is_lost, expected, max_delay):
    rows, join = live(), {"id": "id", "max_delay": max_delay, "label_time": "ts"}
    with Monitor("ts", "1h", "10m", "store", state, **join) as monitor:
        monitor.add_predictions(rows.drop("y_true"))
        monitor.add_labels(rows.filter(~is_lost).drop("y_pred"))
    assert glanced(state)["state"] == expected


def test_labels_of_unknown_delay_show_as_stopped_minutes_after_a_backfill(state, monkeypatch):
    rows = live()
    with Monitor("ts", "1h", "10m", "store", state, id="id", max_delay="14d") as monitor:
        monitor.add_predictions(rows.drop("y_true"))
        monitor.add_labels(rows.filter(~IS_RECENT).drop("y_pred", "ts"))
    monkeypatch.setattr(freshness, "now_us", lambda: int((time.time() + 301) * 1e6))
    with opened_history(state) as history:
        assert "No label has come for 5 min." in freshness.Freshness(Scope(history, Question())).doubts()


def test_a_bad_release_is_named_with_its_fault(state):
    rows = biased(live(), IS_RECENT, 10).with_columns(
        model=pl.when(IS_RECENT).then(pl.lit("v2")).otherwise(pl.lit("v1"))
    )
    page = page_of(stored(state, rows, "1h", "10m", ["model", "store"]))
    assert "model=v2, which is new (mix). There predictions run" in page["why"]["sentence"]
    assert list(page["standing"]["problems"]) == ["fell"]


def test_a_merge_says_when_one_of_its_states_has_gone_quiet(tmp_path):
    parts = [stored(tmp_path / "eu.db", live()), stored(tmp_path / "us.db", live()[:9000])]
    merge_states(parts, tmp_path / "all.db")
    assert "One of the states" in glanced(tmp_path / "all.db")["problems"]["stale"]


def test_a_merge_shows_the_alerts_of_its_states_until_they_resolve(tmp_path):
    calm = stored(
        tmp_path / "calm.db", stream(6).rename({"store": "city"}).with_columns(city=pl.lit("x")), by="city"
    )
    rows = Stream(1, 6, 300, ("a", "b"))
    rows.break_where((rows.segment == "b") & (rows.hour > 2) & (rows.hour < 4))
    broken, merged = Run(rows).until(3.5), tmp_path / "all.db"
    merge_states([calm, broken.state], merged)
    (alert,) = page_of(merged)["alerts"]["firing"]
    assert (
        glanced(merged)["alerts"] == [alert["title"]] == ["r2<0.8 for city=b"] and float(alert["now"]) < 0.5
    )
    merge_states([broken.until().state], merged)
    alerts = page_of(merged)["alerts"]
    assert not alerts["firing"] and [each["state"] for each in alerts["recent"]] == ["resolved", "firing"]
