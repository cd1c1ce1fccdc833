"""A source's doubt lasts until it has reached someone."""

import threading
from contextlib import closing, contextmanager

import pytest

from r2stream import InputError
from r2stream.io import Piece, Source
from r2stream.run.delivery import Delivery
from r2stream.run.doubts import ALERTED_S
from tests.support.scripted import Scripted


class Doubting(Source):
    def __init__(self, doubts):
        self._doubts = doubts

    def read(self, _reader, _positions, _stop: threading.Event):
        yield Piece(doubts=self._doubts, notices={"t (old rows)": "old rows went"})


@contextmanager
def life(state, day=0, **alerts):
    with closing(Scripted(state, time="ts")) as run, run.job.watching(alerts, {}):
        run.now_s += day * 86_400
        run.add("rows", [{"ts": run.now_s, "y_true": 1, "y_pred": 2}])
        yield run


def read(run, doubts, *, is_endless=False):
    source = Doubting(doubts)
    source.is_endless = is_endless
    with run.job.feeds([source]) as feeds:
        list(run.job.run(feeds, Delivery()))


def wait(run, seconds):
    """The alerts that are firing afterwards."""
    run.commit()
    run.now_s += seconds
    run.commit()
    run.now_s += 1
    run.commit()
    return [event["detail"] for event in run.job.checkpoint.alerts.firing if event["rule"] == "not_reading"]


def test_it_lapses_only_after_an_hour_of_alerting(state):
    with life(state) as run:
        read(run, {"t": "rows changed"}, is_endless=True)
        wait(run, 9 * ALERTED_S)
        health = run.job.checkpoint.health
        assert list(health.warnings.values()) == ["rows changed"]
    for day in (1, 2):
        with life(state, day, alert_no_data="1d") as run:
            assert wait(run, ALERTED_S - 9) == ["rows changed"]
    with life(state, 3, alert_no_data="1d") as run:
        assert wait(run, ALERTED_S) == []


def test_a_finite_run_fails_with_it_once_and_a_notice_is_no_warning(state, caplog):
    with life(state) as run:
        read(run, {"t": "rows changed"}, is_endless=True)
    with pytest.raises(InputError, match="rows changed"), life(state) as run:
        read(run, {})
    with life(state) as run:
        read(run, {})
    health = run.job.checkpoint.health
    assert (health.warnings, list(health.notices.values())) == ({}, ["old rows went"])
    assert "old rows went" in caplog.text
