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
from tests.support.pages import DAY, HOUR, biased, page_of, stored, stream

NOW = int(time.time())
STORES = list("abcd")
IS_RECENT, IN_A = pl.col("ts") >= NOW - 5 * HOUR, pl.col("store") == "a"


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
    "future": (lambda rows: rows.with_columns(pl.col("ts") + 365 * DAY), "warning", "future"),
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
    ("is_lost", "expected"), [(pl.col("ts") > NOW - 60 * HOUR, "stale"), (IS_RECENT & IN_A, "warning")]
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
