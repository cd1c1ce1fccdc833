"""`/api/view`: every panel describes the same rows, and none passes old news for new."""

import json
import time
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import mean_absolute_error, r2_score

from r2stream import Monitor
from r2stream.page import freshness
from r2stream.store.checkpoint import Arrivals
from tests.simulation.streams import Run, Stream
from tests.support.command import ROOT
from tests.support.pages import DAY, HOUR, START, biased, page_of, stored, stream
from tests.support.served import fill, recent_rows


def seconds(edge):
    return datetime.fromisoformat(edge).timestamp()


def rows_in(rows, period):
    return rows.filter(pl.col("ts").is_between(seconds(period["start"]), seconds(period["end"]), "left"))


def r2(rows):
    return r2_score(rows["y_true"], rows["y_pred"])


def last_point(page, line=0):
    drawn = [trace for trace in page["over_time"]["chart"]["data"] if trace["mode"] == "markers"]
    return drawn[1 + line]["y"][-1]


def assert_one_period(page, rows):
    """The headline, the chart's mark, the sentence, the bars, the table and the largest errors."""
    why, own = page["why"], rows_in(rows, page["why"]["period"])
    expected, errors = r2(own), (own["y_true"] - own["y_pred"]).abs()
    assert page["score"]["lines"][0]["value"] == pytest.approx(expected)
    assert page["over_time"]["chart"]["data"][-1]["y"] == [pytest.approx(expected)]
    assert f"{expected:.3f}" in why["sentence"]
    before = rows_in(rows, why["reference"])
    growth = (errors**2).mean() - ((before["y_true"] - before["y_pred"]) ** 2).mean()
    assert sum(sum(bar["x"]) for bar in why["chart"]["data"]) == pytest.approx(growth)
    assert sum(row["n"] for row in page["segments"]["segments"]) == len(own)
    assert why["worst_rows"][0]["y_true"] == own["y_true"][errors.arg_max()]
    assert {y for y, _ in page["rows"]["predicted"]["data"][1]["customdata"]} <= set(own["y_true"])


def test_a_stopped_feed_is_stale_and_leaves_a_gap(state, monkeypatch):
    rows = recent_rows(bias=0)
    stored(state, rows, "1h", "1m", "city")
    assert page_of(state)["standing"]["state"] == "ok"
    later_us = int((time.time() + 420) * 1e6)
    monkeypatch.setattr(freshness, "now_us", lambda: later_us)
    page = page_of(state)
    assert page["standing"]["state"] == "stale" and 420 <= page["standing"]["age"] < 500
    layout = page["over_time"]["chart"]["layout"]
    assert any("no rows for" in shape["label"]["text"] for shape in layout["shapes"])
    assert seconds(layout["xaxis"]["range"][1] + "Z") == pytest.approx(later_us / 1e6, abs=1)


def test_a_nightly_feed_learns_its_pause_and_one_outage_teaches_nothing():
    nightly, steady = Arrivals(0), Arrivals(0)
    for day in range(1, 4):
        nightly.note(day * DAY * 10**6)
    for second in (1, 2, 5000, 5001):
        steady.note(second * 10**6)
    assert (nightly.usual_pause_us, steady.usual_pause_us) == (DAY * 10**6, 0)


def test_labels_that_match_nothing_are_counted_with_their_ids(state):
    rows = stream(3)
    strays = pl.DataFrame({"id": np.arange(333) + 9_000_000, "y_true": 1.0})
    with Monitor("ts", "1h", state=state, id="id", time_format="s") as monitor:
        monitor.add_predictions(rows.drop("y_true"))
        monitor.add_labels(pl.concat([rows.select("id", "y_true")[5:], strays]))
    health = page_of(state)["health"]
    assert health["counts"]["labels.waiting"] == 333
    assert health["unmatched_ids"]["labels"] and all(
        int(id) >= 9_000_000 for id in health["unmatched_ids"]["labels"]
    )
    assert all(int(id) < 5 for id in health["unmatched_ids"]["predictions"])


@pytest.mark.parametrize("back", [0, 2])
def test_windows_of_rows_are_lined_up_in_every_panel(state, back):
    rows = pl.read_csv(ROOT / "examples/deliveries.csv").drop_nulls(["y_true", "y_pred"])
    with Monitor(window=100, by="city", state=state) as monitor:
        monitor.update(rows)
    ends = page_of(state)["over_time"]["window_end"]
    page = page_of(state, at=ends[-1 - back]) if back else page_of(state)
    pane = pl.int_range(pl.len()).over("city") // 100
    own = rows.with_columns(pane=pane).filter(pl.col("pane") == pl.col("pane").max().over("city") - back)
    assert page["score"]["lines"][0]["value"] == pytest.approx(r2(own)) == page["why"]["period"]["r2"]
    assert page["over_time"]["chart"]["data"][4]["y"][-1 - back] == pytest.approx(r2(own))
    assert (
        page["why"]["worst_rows"][0]["y_true"]
        == own["y_true"][(own["y_true"] - own["y_pred"]).abs().arg_max()]
    )
    for row in page["segments"]["segments"]:
        assert row["r2"] == pytest.approx(r2(own.filter(city=row["select"]["city"])))
        assert row["sparkline"][-1 - back] == pytest.approx(row["r2"])


@pytest.mark.parametrize("days", [0.3, 1.5, 9])
@pytest.mark.parametrize("last", ["1d", "7d", "all"])
def test_the_reference_is_from_before_the_change(state, days, last):
    began = START + int((20 - days) * 24) * HOUR
    stored(state, biased(stream(20 * 24), pl.col("ts") >= began))
    why = page_of(state, last=last)["why"]
    assert why["cause"] == "bias" and seconds(why["reference"]["end"]) <= began == seconds(why["began"])


def test_a_healthy_model_is_held_against_the_windows_just_before(state):
    rows = stream(20 * 24)
    stored(state, rows)
    for hours in range(30, 480, 15):
        page = page_of(state, at=START + hours * HOUR)
        assert page["why"]["reference"]["end"] == page["why"]["period"]["start"]
        assert not page["score"]["lines"][0]["has_fallen"]


@pytest.mark.parametrize(("step", "later"), [("1h", 0), ("1h", 90 * DAY), ("1m", 3 * HOUR), ("1m", 90 * DAY)])
def test_one_row_in_a_new_window_is_passed_over(state, step, later):
    rows = biased(stream(30, start=START - 100 * DAY), pl.col("id") >= 29 * 200)
    rows = pl.concat([rows, rows[-1:].with_columns(pl.col("ts") + 30 + later)])
    page = page_of(stored(state, rows, step=step))
    assert page["why"]["cause"] == "bias" and page["why"]["period"]["n"] >= 100
    assert_one_period(page, rows)


def test_a_sparse_segment_shows_its_own_newest_window(state):
    rows = pl.concat([stream(5, 400), stream(40, 4, start=START + 5 * HOUR)])
    assert seconds(page_of(stored(state, rows))["why"]["period"]["end"]) == START + 45 * HOUR


def test_a_window_of_invalid_rows_is_not_passed_over(state):
    start = int(time.time()) // HOUR * HOUR - 30 * HOUR
    rows = stream(30, start=start).with_columns(y_pred=pl.when(pl.col("id") < 29 * 200).then("y_pred"))
    page = page_of(stored(state, rows))
    assert (page["standing"]["state"], page["score"]["lines"][0]["skipped"]) == ("unscored", 200)


def test_a_provisional_cliff_is_explained_and_marked(state):
    rows = biased(stream(30 * 24, 100), pl.col("ts") >= START + 27 * DAY)
    delays = np.random.default_rng(1).uniform(DAY, 14 * DAY, len(rows))
    labels = rows.select("id", "y_true", at=pl.col("ts") + delays).filter(pl.col("at") < START + 30 * DAY)
    join = {"id": "id", "label_time": "at", "max_delay": "20d", "mature_after": "14d", "time_format": "s"}
    with Monitor("ts", "1d", state=state, **join) as monitor:
        monitor.add_predictions(rows.drop("y_true"))
        monitor.add_labels(labels)
    page = page_of(state)
    assert page["why"]["cause"] == "bias" and page["why"]["period"]["provisional"]
    assert seconds(page["why"]["period"]["start"]) >= START + 27 * DAY
    assert "have a label" in page["score"]["provisional"] and "settled" in page["score"]["provisional"]
    assert page["rows"]["sampled"]["explained"] > 50


def test_times_are_in_the_monitors_zone_unless_another_is_asked_for(state):
    stored(
        state,
        biased(stream(10 * 24, start=START + 5 * HOUR), pl.col("id") >= 9 * 24 * 200),
        "1d",
        timezone="America/New_York",
    )
    page, other = page_of(state), page_of(state, zone="Asia/Tokyo")
    assert page["score"]["period"] == "2026-01-10 00:00 to 2026-01-11 00:00 EST"
    assert "began at about 2026-01-10 00:00 EST" in page["why"]["sentence"]
    assert other["score"]["period"] == "2026-01-10 14:00 to 2026-01-11 14:00 JST"
    chart = page["over_time"]["chart"]
    assert chart["layout"]["xaxis"]["title"]["text"] == "America/New_York"
    assert {x[11:16] for x in chart["data"][0]["x"]} == {"00:00"}


def test_the_chart_does_not_turn_back_when_the_clocks_do(state):
    stored(state, stream(6, start=seconds("2026-11-01T03:00Z")), "10m", timezone="America/New_York")
    dates = page_of(state, last="all")["over_time"]["chart"]["data"][0]
    assert dates["x"] == sorted(set(dates["x"]))
    assert "2026-11-01 01:50 EDT to 01:00 EST" in dates["text"]


def test_segments_are_ranked_by_harm_searched_paged_and_never_vanish(state):
    big = biased(
        stream(30, 6000, [f"s{number:02}" for number in range(60)]),
        (pl.col("store") == "s41") & (pl.col("ts") >= START + 29 * HOUR),
        4,
    )
    big = big.filter((pl.col("store") != "s07") | (pl.col("ts") < START + 28 * HOUR))
    big = big.filter((pl.col("store") != "s08") | (pl.col("ts") < START + 2 * HOUR))
    tiny = stream(1, 800, [f"t{number}" for number in range(400)], start=START + 29 * HOUR)
    stored(state, pl.concat([big, tiny]))
    listed = page_of(state, limit=500)["segments"]
    assert listed["segments"][0]["name"] == "store=s41" and listed["segments"][0]["harm_share"] > 0.4
    assert [(row["name"], row["is_missed"]) for row in listed["silent"]] == [
        ("store=s07", True),
        ("store=s08", False),
    ]
    names = [row["name"] for row in listed["segments"]]
    assert [row["name"] for row in page_of(state, offset=50, limit=20)["segments"]["segments"]] == names[
        50:70
    ]
    assert [row["name"] for row in page_of(state, sort="-name", limit=500)["segments"]["segments"]] == sorted(
        names
    )[::-1]
    assert page_of(state, sort="r2")["segments"]["segments"][0]["n"] < 5
    found = page_of(state, search="S0")["segments"]
    assert (found["count"], found["silent_count"]) == (8, 2)


def test_overlaid_lines_are_compared_and_not_pooled(state):
    rows = biased(stream(30, 400, ("a", "b")), (pl.col("store") == "b") & (pl.col("ts") >= START + 29 * HOUR))
    page = page_of(stored(state, rows), compare=[json.dumps({"store": each}) for each in "ab"])
    own = rows_in(rows, page["why"]["period"])
    expected = [r2(own.filter(store=each)) for each in "ab"]
    assert [line["value"] for line in page["score"]["lines"]] == pytest.approx(expected)
    assert [line["is_explained"] for line in page["score"]["lines"]] == [False, True]
    assert page["why"]["period"]["r2"] == pytest.approx(expected[1])
    assert "store=a has the best R²" in page["score"]["ranking"] and "chance" not in page["score"]["ranking"]


def test_compared_models_get_a_line_each_and_a_verdict(state):
    rows = stream(48).with_columns(new=(pl.col("y_true") + pl.col("y_pred")) / 2)
    with Monitor("ts", "1h", state=state, y_pred=["y_pred", "new"], time_format="s") as monitor:
        monitor.update(rows)
        (sentence,) = monitor.compare()["sentence"].to_pylist()
    page = page_of(state, figure="skill")
    assert [line["value"] for line in page["score"]["lines"]] == pytest.approx([0, 0.75])
    assert page["verdicts"]["models"] == [{"verdict": "better", "sentence": sentence}]


def test_a_point_of_a_coarsened_chart_is_explained_as_it_is_drawn(state):
    rows = biased(stream(40 * 24, 120), pl.col("ts").is_between(START + 30 * DAY, START + 31 * DAY))
    stored(state, rows, "5m", "1m")
    chart = page_of(state, last="all")["over_time"]
    point = next(
        number for number, end in enumerate(chart["window_end"]) if seconds(end) > START + 30.5 * DAY
    )
    page = page_of(state, last="all", at=chart["window_end"][point], span=chart["window"])
    assert chart["coarsened"] and page["why"]["cause"] == "bias"
    assert page["why"]["period"]["r2"] == pytest.approx(chart["chart"]["data"][4]["y"][point])
    assert_one_period(page, rows)


def test_a_fault_that_began_mid_window_has_one_period_and_its_own_cause(state):
    rows = biased(stream(30, 3000), pl.col("ts") >= START + 30 * HOUR - 900)
    page = page_of(stored(state, rows, "1h", "1m"))
    assert page["why"]["cause"] == "bias" and "in the last 15m of the period" in page["why"]["sentence"]
    assert max(page["why"]["chart"]["data"], key=lambda bar: sum(bar["x"]))["name"] == "bias"
    assert_one_period(page, rows)


def test_each_figure_is_that_of_the_rows(state):
    rows = stream(30)
    stored(state, rows)
    y, p = rows["y_true"][-200:].to_numpy(), rows["y_pred"][-200:].to_numpy()
    figures = {"rmse": np.sqrt(np.mean((y - p) ** 2)), "mae": mean_absolute_error(y, p), "n": 200}
    figures |= {"wape": np.abs(y - p).sum() / np.abs(y).sum(), "bias": np.mean(p - y), "pred_mean": p.mean()}
    for figure, expected in figures.items():
        page = page_of(state, figure=figure)
        shown = (
            page["score"]["lines"][0]["value"],
            last_point(page),
            page["segments"]["segments"][0][figure],
        )
        assert shown == pytest.approx([expected] * 3), figure


@pytest.mark.parametrize("explain_by", [None, "store"])
def test_the_errors_distribution_is_that_of_all_rows(state, explain_by):
    rows = biased(
        stream(48, 4000, list("abcde")), (pl.col("store") == "a") & (pl.col("ts") >= START + 24 * HOUR), 12
    )
    charts = page_of(stored(state, rows, "1d", "1h", None, explain_by=explain_by))["rows"]
    shares = [
        sum(y for x, y in zip(bars["x"], bars["y"], strict=True) if x > 6)
        for bars in charts["errors"]["data"]
    ]
    assert shares == pytest.approx([0, 0.2], abs=0.03)
    assert np.mean([p - y > 6 for y, p in charts["predicted"]["data"][1]["customdata"]]) == pytest.approx(
        0.2, abs=0.06
    )


def test_an_alert_gives_its_value_now_and_links_to_its_own_window_even_once_resolved():
    broken = Stream(0, 80, 200, ("a", "b"))
    broken.break_where((broken.segment == "b") & (broken.hour >= 26) & (broken.hour < 70))
    run = Run(broken).until(65)
    (fired,) = run.fired("r2<0.8")
    page = page_of(run.state)
    (alert,) = [each for each in page["alerts"]["firing"] if each["title"].startswith("r2<")]
    row = page["segments"]["segments"][0]
    assert row["alerts"] and alert["now"] == f"{row['r2']:.3f}".replace("-", "−") != alert["at_firing"]
    assert page_of(run.state, filter=alert["view"]["filter"])["why"]["cause"]
    run.until()
    (resolved,) = [
        each for each in page_of(run.state)["alerts"]["recent"] if each["title"] == alert["title"]
    ][:1]
    why, told = page_of(run.state, **resolved["view"])["why"], fired.event["explanation"]
    assert resolved["state"] == "resolved" and why["cause"] == told["cause"]
    for name in ("period", "reference"):
        assert (why[name]["start"], why[name]["end"]) == (told[name]["start"], told[name]["end"])


def test_a_filter_that_matches_nothing_shows_no_other_rows(state):
    page = page_of(fill(state, recent_rows()), filter=json.dumps({"city": "Nowhere"}))
    assert (page["score"]["lines"][0]["n"], page["segments"]["count"], page["why"]["worst_rows"]) == (
        0,
        0,
        [],
    )
