"""With windows of rows, a segment that has stopped leaves the score, and pages unless it was replaced."""

import numpy as np
import pytest
from sklearn.metrics import r2_score

from r2stream import open as open_state
from r2stream.page import freshness
from tests.simulation.streams import Run, Stream
from tests.support.pages import page_of


def run_of(stream, by, monkeypatch, hour=None):
    run = Run(stream, "2m", by=by)
    run.settings["window"] = 200
    run.until(hour)
    monkeypatch.setattr(freshness, "now_us", run.clock.now_us)
    return run


def test_a_replaced_model_leaves_the_score_and_its_alert_retires(monkeypatch):
    stream = Stream(0, 1, 2000, ("v1", "v2"), lambda hour, model: (model == "v1") == (hour < 0.7))
    stream.break_where(stream.segment == "v1")
    run = run_of(stream, "model", monkeypatch)
    assert [(page.state, page.rule, page.segment) for page in run.pages] == [
        ("firing", "r2<0.8", "v1"),
        ("resolved", "r2<0.8", "v1"),
    ]
    page = page_of(run.state)
    (line,) = page["score"]["lines"]
    newest = np.flatnonzero(stream.segment == "v2")[400:600]
    assert line["value"] == pytest.approx(r2_score(stream.truth[newest], stream.prediction[newest]))
    assert page["standing"]["state"] == "ok"
    assert [row["name"] for row in page["segments"]["segments"]] == ["model=v2"]
    assert [(row["name"], row["last_row"][:10]) for row in page["segments"]["silent"]] == [
        ("model=v1", "2026-01-05")
    ]
    assert open_state(run.state).explain()["period"]["n"] == np.count_nonzero(stream.segment == "v2") % 200
    alone = page_of(run.state, filter='{"model": "v1"}')
    assert alone["score"]["lines"][0]["value"] < 0.5 and alone["standing"]["state"] == "stale"


def test_a_city_that_stops_pages_and_a_rare_one_does_not(monkeypatch):
    def traffic(hour, city):
        return np.select([city == "rare", city == "cut"], [0.005, (hour < 0.7) | (hour > 1.2)], 1.0)

    stream = Stream(0, 1.4, 2000, ("a", "cut", "rare"), traffic)
    run = run_of(stream, "city", monkeypatch, 1.1)
    assert "city=cut" in page_of(run.state)["standing"]["problems"]["warning"]
    told = [(page.state, page.rule, page.segment) for page in run.until().pages]
    assert told == [(state, "segment_silent", "cut") for state in ("firing", "resolved")]
