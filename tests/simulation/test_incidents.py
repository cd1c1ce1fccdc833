"""Each scenario of incidents.py, and what else an alert promises over days of stream time."""

import json
from datetime import datetime
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import r2_score

from r2stream import StateError
from r2stream.page.health import health
from r2stream.page.question import Question
from r2stream.page.whole import whole_page
from r2stream.query.history import opened_history
from r2stream.query.views import View, query
from r2stream.serve.metrics import families_of
from tests.simulation.incidents import SCENARIOS, SCORE, cycles, many_cycles, segment_stops, steadily_bad
from tests.simulation.streams import HOUR_US, START_US, Run, Stream
from tests.support.command import counts
from tests.support.oracle import SHARED

SHORT = [each for each in SCENARIOS.values() if each not in (cycles, many_cycles)]
SEEDS = range(6)
# Each runs days or months of a stream.
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("scenario", SHORT, ids=lambda each: each.__name__)
def test_it_pages_in_time_and_for_nothing_else(scenario, seed):
    outcome = scenario(seed)
    assert max(outcome.delays, default=0) <= outcome.limit + 0.01, outcome.run.story
    assert not outcome.false_pages, outcome.run.story


@pytest.mark.parametrize(("scenario", "seed"), [(cycles, 0), (cycles, 3), (many_cycles, 0)])
def test_cycles_page_no_one(scenario, seed):
    outcome = scenario(seed, 360)
    assert not outcome.false_pages, outcome.run.story


def test_lucky_first_rows_resolve_nothing():
    assert [page.state for page in steadily_bad(2).run.pages] == ["firing"] * 6


def test_a_silent_segment_shows_no_old_score():
    run = segment_stops(0).run
    with opened_history(run.state) as history:
        gauges = b"".join(samples for _, samples in families_of(history, {})).decode()
    assert 'r2stream_r2{city="b"} NaN' in gauges and 'r2stream_r2{city="a"} 0.' in gauges


def test_past_the_cap_there_is_one_summary_and_retired_segments_go():
    names = ["a", *(f"old{number}" for number in range(60))]
    stream = Stream(0, 32, 60, names, lambda hour, own: (own == "a") | (hour < 3))
    stream.break_where(stream.segment != "a", noise=5)
    run = Run(stream, looks=1).until()
    (summary,) = [page for page in run.fired(SCORE) if page.segment is None]
    assert len(run.fired(SCORE)) == 51 and "10 more" in summary.event["detail"]
    assert not [event for event in run.job.checkpoint.alerts.firing if event["rule"] == SCORE]
    assert sum("retired" in page.event["detail"] for page in run.pages if page.rule == SCORE) == 50


def test_a_long_incident_is_explained_from_before_it_and_links_to_that_view():
    stream = Stream(0, 80, 300)
    stream.prediction += 3 * (stream.hour >= 30)
    (page,) = Run(stream, from_hour=79).until(public_url="https://r2.example/price/").fired(SCORE)
    found = page.event["explanation"]
    assert found["cause"] == "bias" and found["reference"]["r2"] > 0.85
    assert "within chance" not in page.event["text"] and page.event["url"].startswith(
        "https://r2.example/price/?"
    )


def test_a_link_opens_the_alerts_own_explanation():
    stream = Stream(0, 40, 300, ("a", "b & c"))
    stream.break_where((stream.hour >= 10) & (stream.segment != "a"))
    run = Run(stream, looks=1).until(public_url="http://localhost:8080")
    (page,) = run.fired()
    query = {name: value for name, (value,) in parse_qs(urlsplit(page.event["url"]).query).items()}
    assert json.loads(query["filter"]) == {"city": "b & c"}
    with opened_history(run.state) as history:
        shown = whole_page(history, Question.of(query.items()))["why"]
    told = page.event["explanation"]
    assert [shown[name] for name in ("period", "reference", "cause")] == [
        told[name] for name in ("period", "reference", "cause")
    ]


def test_a_rule_may_be_limited_to_some_segments_and_says_if_it_has_none():
    stream = Stream(0, 6, 200, ("a", "b", "c"))
    stream.break_where(True)
    run = Run(stream).until(alert=("r2<0.8 for city=a and city=c", "mae>9 where city=a, city=Olso"))
    assert sorted(page.event["title"] for page in run.fired()) == [
        "not judging",
        *(f"r2<0.8 for city={each}" for each in "ac"),
    ]
    assert "Olso" in run.fired("not_judging")[0].event["detail"]


def test_an_incident_during_downtime_is_paged():
    stream = Stream(0, 12, 200)
    stream.break_where((stream.hour >= 5) & (stream.hour < 7))
    run = Run(stream).until(3)
    run.clock.true_us = START_US + 11 * HOUR_US
    assert [(page.state, page.rule) for page in run.until().pages] == [("firing", SCORE), ("resolved", SCORE)]


def test_a_correction_of_old_windows_fires_once_and_resolves():
    stream = Stream(0, 30, 200)
    stream.delay_labels(0.2)
    rows = np.flatnonzero((stream.hour >= 5) & (stream.hour < 8))
    stream.corrections = (rows, np.full(len(rows), 20.0), stream.truth[rows] + 5)
    assert [(page.state, page.rule) for page in Run(stream).until().pages] == [
        ("firing", SCORE),
        ("resolved", SCORE),
    ]


def test_untimed_labels_settle_by_the_datas_own_time_in_a_replay():
    stream = Stream(0, 100, 200)
    stream.delay_labels(26 - stream.hour % 24, coverage=0.7)
    run = Run(stream, looks=1)
    run.clock.error_us = 400 * 24 * HOUR_US
    assert not run.until().pages
    assert run.job.checkpoint.join.provisional_from == START_US // HOUR_US + 96


@pytest.mark.parametrize(
    ("by", "successor", "pages"), [("model", "c", 0), ("model", "", 1), ("city", "c", 1)]
)
def test_only_a_new_version_excuses_a_silent_segment(by, successor, pages):
    stream = Stream(0, 24, 200, ("a", "b"))
    stream.segment = np.where((stream.segment == "a") & (stream.hour >= 20), successor, stream.segment)
    assert [(page.rule, page.segment) for page in Run(stream, by=by).until().fired()] == [
        ("segment_silent", "a")
    ] * pages


def test_a_restart_is_no_all_clear():
    stream = Stream(0, 16, 200)
    stream.truth = np.where(stream.hour < 4, stream.truth, np.nan)
    run = Run(stream, looks=1)
    for hour in range(1, 17):
        run.until(hour, alert=("r2<0.8", "invalid>1"))
    assert [(page.state, page.rule) for page in run.pages] == [("firing", "not_judging")]


def test_a_failing_courier_shows_on_the_page_and_in_the_metrics():
    run = Run(Stream(0, 2, 100))
    run.pager.trouble = "it answered 503"
    with opened_history(run.until().state) as history:
        assert health(history)["warnings"] == ["alerts cannot be sent to pager: it answered 503"]
        assert b"r2stream_failing_couriers 1.0" in b"".join(
            samples for _, samples in families_of(history, {})
        )


def test_a_slow_segment_in_windows_of_rows_is_held_against_its_own_past():
    stream = Stream(0, 30, 400, ("a", "b"), lambda _, own: np.where(own == "a", 1.0, 0.5))
    stream.break_where((stream.segment == "b") & (stream.hour >= 25))
    run = Run(stream)
    run.settings["window"] = 200
    assert [
        (page.rule, page.segment)
        for page in run.until(alert=(), alert_drift=True, alert_no_data="1h").fired()
    ] == [("drift", "b")]


def test_windows_of_rows_that_came_and_went_between_two_looks_are_judged():
    stream = Stream(0, 3, 4000)
    stream.break_where((stream.hour >= 1.1) & (stream.hour < 1.25))
    run = Run(stream)
    run.settings["window"] = 200
    pages = run.until(alert_no_data="1h").pages
    assert [(page.state, page.rule) for page in pages] == [("firing", SCORE), ("resolved", SCORE)]


def test_a_restart_without_alerts_tells_the_truth():
    stream = Stream(0, 8, 200)
    stream.break_where(True)
    run = Run(stream).until(3).until(5, alert=())
    with opened_history(run.state) as history:
        alerts = health(history)["alerts"]
    assert (alerts["rules"], alerts["firing"]) == ([], []) and "without alerts" in alerts["recent"][0][
        "detail"
    ]
    assert [page.state for page in run.until().pages] == ["firing", "resolved", "firing"]


@pytest.mark.parametrize("setting", ["y_pred", "y_true", "time"])
@pytest.mark.parametrize("joined", [False, True])
def test_a_wrong_field_is_rejected_and_shown_and_mending_it_loses_no_row(setting, joined):
    stream = Stream(0, 6, 1000)
    if joined:
        stream.delay_labels(0.0)
    run = Run(stream, looks=4)
    right, run.settings = run.settings, run.settings | {setting: "mistyped"}
    assert '"mistyped"' in run.until(2).fired("not_judging")[0].event["detail"]
    assert sum(count for name, count in counts(run.state).items() if ".rejected." in name) > 1500
    run.settings = right
    found = run.until().job.checkpoint.counts
    assert found["predictions"].paired + found["rows"].counted == stream.size and not found.rejected()
    assert not run.job.checkpoint.alerts.firing
    with opened_history(run.state) as history:
        assert [
            sum(table["skipped"].to_pylist()) + sum(table["n"].to_pylist())
            for table in query(history, View())
        ] == [0, stream.size]
    run.settings = right | {setting: "mistyped"}
    with pytest.raises(StateError):
        run.until()


def test_nights_without_rows_page_only_the_first_time_and_a_daytime_outage_at_once():
    def traffic(hour, _):
        return (hour % 24 >= 6) & ~((hour >= 84) & (hour < 90))

    run = Run(Stream(0, 96, 100, traffic=traffic)).until()
    assert [(page.rule, int(page.hour)) for page in run.fired() if page.hour > 30] == [("no_data", 85)]


def test_a_warning_that_comes_and_goes_is_logged_once(caplog):
    stream = Stream(0, 6, 200)
    stream.delay_labels(0.1)
    Run(stream, looks=6, label_id="y_true").until(alert=())
    assert len(caplog.messages) == 1


@pytest.mark.skipif(not (SHARED / "data/flights").exists(), reason="needs the flights")
def test_flights_settle_within_a_day_and_page_for_every_bad_day():
    rows, labels = (
        pq.read_table(SHARED / f"data/flights/{name}.parquet") for name in ("predictions", "labels")
    )
    rows = rows.join(labels, "id", join_type="left outer").sort_by("ts")
    hours = [rows[name].to_numpy().astype("M8[s]") for name in ("ts", "landed")]
    first = hours[0][0].astype("M8[D]")
    stream = Stream(0, 181 * 24, 1)
    stream.hour, landed = ((each - first) / np.timedelta64(1, "h") for each in hours)
    stream.size, stream.segment = len(rows), rows["origin"].to_numpy()
    stream.prediction, stream.truth = rows["champion"].to_numpy(), rows["air_time"].to_numpy()
    stream.label_hour = np.nan_to_num(landed, nan=np.inf)
    run = Run(stream, "1d", step="1h", looks=6).until(alert=("r2<0.93",), alert_drift=True)
    assert run.clock.true_us - run.job.checkpoint.join.provisional_from * HOUR_US < 24 * HOUR_US
    # The blizzard of 8 and 9 February cancelled a third of the flights.
    assert [int(page.hour // 24) for page in run.fired() if page.rule not in ("r2<0.93", "drift")] == [8]

    def score(origin, low, high):
        own = (
            (stream.segment == origin) & (stream.hour >= low) & (stream.hour < high) & ~np.isnan(stream.truth)
        )
        return r2_score(stream.truth[own], stream.prediction[own]) if own.sum() >= 200 else np.nan

    bad_days = [
        (own, day)
        for own in ("EWR", "JFK", "LGA")
        for day in range(180)
        if score(own, 24 * day, 24 * day + 24) < 0.89
    ]
    assert len(bad_days) > 10
    for origin, day in bad_days:
        told = [
            page
            for page in run.pages
            if (page.rule, page.segment) == ("r2<0.93", origin) and page.hour <= 24 * day + 48
        ]
        assert told[-1].state == "firing" or told[-1].hour > 24 * day + 24, (origin, day)
    for page in run.fired("r2<0.93"):
        low, high = (
            (datetime.fromisoformat(page.event[name]).timestamp() * 1e6 - START_US) / HOUR_US
            for name in ("window_start", "window_end")
        )
        assert not score(page.segment, low, high) >= 0.93
    print(f"{len(bad_days)} bad days, {len(run.fired('r2<0.93'))} pages\n{run.story}")
