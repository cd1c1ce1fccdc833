"""Calendar weeks and months, and reading stored panes at a longer step. pandas is the oracle."""

import numpy as np
import pandas as pd
import pytest

from r2stream import InputError, Monitor, windowed_r2
from tests.support.command import r2stream
from tests.support.oracle import assert_r2, exact_r2

ZONE = "America/New_York"


@pytest.fixture(scope="module")
def rows():
    """Across a leap day and both changes of the clock, with a month of silence."""
    rng = np.random.default_rng(0)
    times = pd.date_range("2023-10-28", "2024-04-03", freq="127min", tz="UTC")
    times = times[times.month != 12]
    y = rng.normal(50, 10, len(times))
    columns = {"ts": times, "city": rng.choice(list("abc"), len(y)), "y_true": y}
    return pd.DataFrame(columns | {"y_pred": y + rng.normal(0, 3, len(y))})


def check(table, rows, period, zone=ZONE):
    periods = rows["ts"].dt.tz_convert(zone).dt.tz_localize(None).dt.to_period(period)
    expected, found = list(rows.groupby(periods)), table.to_pylist()
    assert len(found) == len(expected)
    for result, (span, own) in zip(found, expected, strict=True):
        bounds = [each.start_time.tz_localize(zone) for each in (span, span + 1)]
        assert [result["window_start"], result["window_end"], result["n"]] == [*bounds, len(own)]
        assert_r2(result["r2"], exact_r2(zip(own["y_true"], own["y_pred"], strict=True)))


@pytest.mark.parametrize("zone", ["UTC", ZONE, "Asia/Kolkata"])
@pytest.mark.parametrize(
    ("window", "period"), [("1w", "W-SUN"), ("1mo", "M"), ("3 months", "Q"), ("7d", "W-WED")]
)
def test_windows_follow_the_calendar(rows, window, period, zone):
    check(windowed_r2(rows, "ts", window, timezone=zone), rows, period, zone)


def test_months_before_1970_and_sliding_by_a_month():
    times = ["1969-12-31T23:59:59Z", "1970-01-01T00:00:00Z", "1970-02-28T23:59:59Z", "1970-03-01T00:00:00Z"]
    found = windowed_r2({"ts": times, "y_true": [1, 2, 3, 4], "y_pred": [1] * 4}, "ts", "2mo", "1mo")
    assert [(row["window_start"].month, row["n"]) for row in found.to_pylist()] == [
        (11, 1),
        (12, 2),
        (1, 2),
        (2, 2),
    ]


def test_hours_are_read_as_days_weeks_and_months(rows):
    with Monitor("ts", "1h", by="city", timezone=ZONE) as monitor:
        monitor.update(rows)
        for view, period in (({"step": "1d"}, "D"), ({"step": "1w"}, "W-SUN"), ({"window": "1mo"}, "M")):
            check(monitor.query(by=[], **view), rows, period)
        check(monitor.query(step="1mo", by=[], where="city!=a"), rows[rows["city"] != "a"], "M")
        spring = rows[rows["ts"] >= "2024-03-01T05:00Z"]
        check(monitor.query("1mo", by=[], since="2024-03-15"), spring, "M")
        sliding = monitor.query("7d", step="1d", where={"city": "b"})
    expected = windowed_r2(rows, "ts", "7d", "1d", "city", timezone=ZONE, where={"city": "b"})
    assert sliding.select(["window_end", "n"]).equals(expected.select(["window_end", "n"]))


def test_the_last_days_by_the_command(rows, state):
    with Monitor("ts", "1d", by="city", state=state) as monitor:
        monitor.update(rows)
    (found,) = r2stream("query", state, "--last", "7d", "--where", "city=a").results
    start = rows["ts"].max().floor("D") - pd.Timedelta(days=6)
    assert found["n"] == ((rows["ts"] >= start) & (rows["city"] == "a")).sum()


def test_a_month_that_is_partly_pruned_is_left_out(rows):
    with Monitor("ts", "1d", retain="50d", timezone=ZONE) as monitor:
        monitor.update(rows)
        check(monitor.query("1mo"), rows[rows["ts"] >= "2024-03-01T05:00Z"], "M")


def test_steps_that_do_not_fit_are_refused(rows):
    with pytest.raises(InputError, match="Months go with months"):
        windowed_r2(rows, "ts", "1mo", "1d")
    with Monitor("ts", "1h", timezone="Asia/Kolkata") as monitor:
        monitor.update(rows)
        for step in ("1d", "90m", "30m", 100):
            with pytest.raises(InputError, match="do not start where"):
                monitor.query(step=step)


@pytest.mark.parametrize("step", [None, "1w"])
def test_a_state_keeps_the_weeks_that_it_was_made_with(rows, state, step):
    """Release 0.1.0 stored 1w as 7d."""
    with Monitor("ts", "7d", timezone=ZONE, state=state) as monitor:
        monitor.update(rows[:500])
    with Monitor("ts", "1w", step, timezone=ZONE, state=state) as monitor:
        monitor.update(rows[500:])
        check(monitor.query("1w"), rows, "W-WED")
