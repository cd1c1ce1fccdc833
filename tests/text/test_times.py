"""Times and numbers as people export them: the right value, or an error that names the way out."""

import json
from datetime import UTC, date, datetime, time, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from r2stream import InputError, Monitor, RollingR2, windowed_r2
from r2stream.text.times import NO_TIME, TimeReader, format_time, parse_time
from tests.support.command import r2stream, write_lines

EPOCH_S = 1_772_352_000  # 2026-03-01T08:00Z
Y, P = [10, 20, 30, 40, 50, 60], [12, 18, 33, 37, 52, 55]


def read(values, time_format=None, timezone="UTC", **more):
    times = TimeReader(timezone, time_format, **more).read(pa.array(values), "t")
    return [None if each == NO_TIME else format_time(each) for each in times.tolist()]


def hourly(pattern, count=60):
    return [int((datetime(2026, 3, 1, 8) + timedelta(hours=hour)).strftime(pattern)) for hour in range(count)]


def consumed(*sources, **settings):
    with Monitor(**settings) as monitor:
        list(monitor.consume(*map(str, sources)))
        return monitor.query(settings.get("window")).to_pylist()


SPELT = {
    "integers": lambda values: values,
    "floats": lambda values: [value and float(value) for value in values],
    "text": lambda values: [value and str(value) for value in values],
    "pandas text": lambda values: [value and f"{value}.0" for value in values],
}


@pytest.mark.parametrize("spelt", SPELT.values(), ids=SPELT)
@pytest.mark.parametrize(
    ("values", "time_format", "first"),
    [
        ([20513, 20514, 20515], "days", "2026-03-01T00:00:00Z"),
        ([46082, 46083, 46084], "excel", "2026-03-01T00:00:00Z"),
        ([2024, 2025, 2026], "%Y", "2024-01-01T00:00:00Z"),
        ([202601, 202602, 202603], "%Y%m", "2026-01-01T00:00:00Z"),
        (hourly("%Y%m%d"), "%Y%m%d", "2026-03-01T00:00:00Z"),
        *(
            (hourly(pattern), pattern, "2026-03-01T08:00:00Z")
            for pattern in (
                "%Y%m%d%H",
                "%Y%m%d%H%M",
                "%Y%m%d%H%M%S",
                "%y%m%d%H%M",
                "%y%m%d%H%M%S",
                "%d%m%Y%H",
            )
        ),
        ([1, 2, 3], "s", "1970-01-01T00:00:01Z"),
    ],
)
def test_numbers_that_are_no_epoch_times_name_the_format_that_reads_them(values, time_format, first, spelt):
    values = spelt([*values, None, EPOCH_S])
    with pytest.raises(InputError, match=f'--time-format "?{time_format}[" ]'):
        read(values)
    assert read(values, time_format)[0] == first
    assert read(values, time_format)[-2] is None
    assert read(values, may_stop=False)[-2:] == [None, "2026-03-01T08:00:00Z"]
    if time_format != "%d%m%Y%H":  # One of those alone is a fair epoch time.
        assert set(read(values, may_stop=False)[:-1]) == {None}


@pytest.mark.parametrize("spelt", SPELT.values(), ids=SPELT)
@pytest.mark.parametrize("wild", [7, -1, 20260301, 10**18 * 9])
def test_a_wild_number_costs_only_its_row(wild, spelt):
    assert read(spelt([wild, None, None, EPOCH_S])) == [None, None, None, "2026-03-01T08:00:00Z"]
    assert read([str(wild), "2026-03-01 08:00"]) == [None, "2026-03-01T08:00:00Z"]


def test_real_epoch_times_that_spell_a_date_by_chance_are_times():
    seconds = np.arange(1_701_011_200, 1_701_011_260)  # 17-01-01 12:00 and on
    for may_stop in (False, True):
        assert read(seconds, may_stop=may_stop)[0] == "2023-11-26T15:06:40Z"
    assert None not in read(np.arange(2_026_030_000, 2_026_040_000))


@pytest.mark.parametrize(
    ("text", "time_format", "instant"),
    [
        ("2026-02-28 24:00", None, "2026-02-28T23:00:00Z"),
        ("2026-12-31T24:00:00Z", None, "2027-01-01T00:00:00Z"),
        ("13.03.2026 24:00", "%d.%m.%Y %H:%M", "2026-03-13T23:00:00Z"),
        ("13.03.2026 08:00 - 13.03.2026 09:00", None, "2026-03-13T07:00:00Z"),
        ("13.03.2026 08:00 – 09:00", None, "2026-03-13T07:00:00Z"),
        ("12.03.2026 23:00 - 13.03.2026 00:00", "dmy", "2026-03-12T22:00:00Z"),
        ("2026-03-13 to 2026-03-14", None, "2026-03-12T23:00:00Z"),
        ("2026-03-13T08:00Z/2026-03-13T09:00Z", None, "2026-03-13T08:00:00Z"),
        ("2026-03-13 08:00 - 2026-03-13 09:00 UTC", None, None),
        ("3/13/2026 1:00 - 2:00 PM", None, "2026-03-13T12:00:00Z"),
        ("3/13/2026 11:00 - 12:00 PM", None, "2026-03-13T10:00:00Z"),
        ("3/13/2026 11:00 - 12:00 AM", None, "2026-03-13T22:00:00Z"),
        ("3/13/2026 12:00-1:00 am", None, "2026-03-12T23:00:00Z"),
        ("3/13/2026 10:00 AM-11:00 PM", None, "2026-03-13T09:00:00Z"),
        ("13.03.26", None, "2026-03-12T23:00:00Z"),
        ("3/13/26", None, "2026-03-12T23:00:00Z"),
        ("2026022824", "%Y%m%d%H", "2026-02-28T23:00:00Z"),
        ("202602282430", "%Y%m%d%H%M", None),
        ("2026-W10", "%G-W%V", "2026-03-01T23:00:00Z"),
        ("2026-03", "%Y-%m", "2026-02-28T23:00:00Z"),
        ("Mar 2026", "%b %Y", "2026-02-28T23:00:00Z"),
        ("2026-060", "%Y-%j", "2026-02-28T23:00:00Z"),
        ("2026-W10-1", "%G-W%V-%u", "2026-03-01T23:00:00Z"),
        ("2026-01-03", "%Y-%d-%m", "2026-02-28T23:00:00Z"),
        ("2026-03-13", "%Y-%d-%m", None),
        ("01/03/2026 08-15", "%d/%m/%Y %H-%M", "2026-03-01T07:15:00Z"),
        ("01/03/2026 08.15.00,5", "%d/%m/%Y %H.%M.%S,%f", "2026-03-01T07:15:00.500000Z"),
        ("01/03/2026 08:00 +0200", "%d/%m/%Y %H:%M %z", "2026-03-01T06:00:00Z"),
        ("2026-03-01T08:00:00Z", "%Y-%m-%dT%H:%M:%SZ", "2026-03-01T08:00:00Z"),
        ("2026023108", "%Y%m%d%H", None),
        ("20513", "days", "2026-02-28T23:00:00Z"),
        # A pattern's order holds for other separators and clocks, and the other side may have its own spelling.
        ("1.3.26 8:00 PM", "%d/%m/%Y", "2026-03-01T19:00:00Z"),
        ("01/03/2026 08:00:00", "%d/%m/%Y %T", "2026-03-01T07:00:00Z"),
        (str(EPOCH_S), "%d/%m/%Y", "2026-03-01T08:00:00Z"),
        ("2026-03-01T08:00:00Z", "%Y%m", "2026-03-01T08:00:00Z"),
    ],
)
def test_spellings_in_berlin(text, time_format, instant):
    assert read([text, None, ""], time_format, "Europe/Berlin") == [instant, None, None]


@pytest.mark.parametrize("time_format", ["weeks", "%H:%M", "%Y-%W", "%Y%Y", "%Y %Q"])
def test_a_format_that_cannot_give_a_time_is_refused(time_format):
    with pytest.raises(InputError, match="unknown --time-format"):
        TimeReader(time_format=time_format)


@pytest.mark.parametrize("days", [["29.03.2026"] * 3, [date(2026, 3, 29)] * 3, [datetime(2026, 3, 29)] * 3])
@pytest.mark.parametrize(
    "hours",
    [
        [1, 8, None],
        [1.0, 8.0, 25.0],
        ["01", "8.0", ""],
        ["1:00 AM", "08:00 - 09:00", "-1"],
        [time(1), time(8), None],
        [timedelta(hours=1), timedelta(hours=8), None],
    ],
)
def test_date_and_hour_in_two_columns(days, hours):
    """The clocks go forward between the two."""
    rows = {"day": days, "hour": hours, "y_true": Y[:3], "y_pred": P[:3]}
    with pytest.warns(UserWarning, match=r"1 rows are in no window.*time_format="):
        results = windowed_r2(rows, "day+hour", "1h", timezone="Europe/Berlin")
    assert [start.astimezone(UTC).hour for start in results["window_start"].to_pylist()] == [0, 6]


def test_date_and_hour_in_files(tmp_path):
    rows = [{"day": "2026-03-01", "hour": 21 + row, "y_true": Y[row], "y_pred": P[row]} for row in range(4)]
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    for path in (tmp_path / "rows.csv", write_lines(tmp_path / "rows.jsonl", rows)):
        first, second = consumed(path, time="day+hour", window="1d")
        assert (first["r2"], second["n"]) == (pytest.approx(0.915), 1)
    assert (
        len(windowed_r2({"a+b": [EPOCH_S], "a": [1], "b": [1], "y_true": [1], "y_pred": [1]}, "a+b", "1d"))
        == 1
    )


@pytest.mark.parametrize(
    ("frequency", "start"), [("D", "03-18"), ("M", "03-01"), ("Q", "01-01"), ("W", "03-16")]
)
def test_a_period_is_its_start(frequency, start):
    frame = pd.DataFrame({"y_true": Y, "y_pred": P}, pd.PeriodIndex(["2026-03-18"] * 6, freq=frequency))
    assert f"{windowed_r2(frame, 'index', '1d')['window_start'][0].as_py():%m-%d}" == start


def test_periods_in_a_file_are_read_without_pandas_loaded(tmp_path):
    days = pd.PeriodIndex(["2026-03-01"] * 3 + ["2026-04-02"] * 3, freq="D")
    pd.DataFrame({"day": days, "month": days.asfreq("M"), "y_true": Y, "y_pred": P}).to_parquet(
        tmp_path / "a.parquet"
    )
    results = r2stream(
        "run", tmp_path / "a.parquet", "--time", "day", "--by", "month", "--window", "1d"
    ).results
    assert [(each["month"], each["window_start"][:10], each["r2"]) for each in results] == [
        ("2026-03", "2026-03-01", pytest.approx(0.915)),
        ("2026-04", "2026-04-02", pytest.approx(0.81)),
    ]


def test_all_that_is_settled_is_in_the_dict():
    settled = {}
    TimeReader().read(pa.array(["13/03/2026"]), "t", settled)
    later = TimeReader().read(pa.array(["01/04/2026", "5", "6"]), "t", json.loads(json.dumps(settled)))
    assert later.tolist() == [parse_time("2026-04-01", "t"), NO_TIME, NO_TIME]


def test_a_monitor_keeps_the_spelling_of_accepted_calls_only(state):
    def rows(day, y_true=1):
        return {"ts": [day], "y_true": [y_true], "y_pred": [1]}

    with Monitor("ts", "1d", state=state) as monitor:
        with pytest.raises(InputError, match="not numbers"):
            monitor.update(rows("03/13/2026", {"a": 1}))
        with pytest.raises(InputError, match='Try time_format="dmy" or time_format="mdy"'):
            monitor.update(rows("01/04/2026"))
        monitor.update(rows("13/03/2026"))
    with Monitor("ts", "1d", state=state) as monitor:
        assert monitor.update(rows("01/04/2026"))["window_start"][0].as_py() == datetime(
            2026, 4, 1, tzinfo=UTC
        )


def test_bounds_and_accumulators_take_small_numbers():
    assert [parse_time(value, "--since") for value in (0, "60", 1.5)] == [0, 60_000_000, 1_500_000]
    assert parse_time(2026, "--since", time_format="s") == 2026 * 10**6
    for value in (2026, "20260301", "01/02/2026"):
        with pytest.raises(InputError, match="Write it as 2024-01-31"):
            parse_time(value, "--since")
    recent = RollingR2(period="3s")
    recent.update_many(Y, P, t=np.arange(2020, 2026))
    assert recent.get() == pytest.approx(0.81)


def test_a_time_with_a_comma_does_not_spoil_the_others():
    assert read([f"{EPOCH_S},5", f"{EPOCH_S}.25"]) == [
        "2026-03-01T08:00:00.500000Z",
        "2026-03-01T08:00:00.250000Z",
    ]


def test_the_decimal_mark_is_for_strings_and_not_for_json_numbers(tmp_path):
    records = [
        {"y_true": "1,234", "y_pred": 1.234},
        {"y_true": 1234, "y_pred": "1.234"},
        {"y_true": ["2,5", "-3.000,125"], "y_pred": [2.5, -3.000125e3]},
        {"y_true": "0,1234567890123456789012", "y_pred": 0.1234567890123456789012},
    ]
    (result,) = consumed(write_lines(tmp_path / "rows.jsonl", records), decimal=",")
    assert (result["n"], result["ss_res"]) == (5, 0)


@pytest.mark.parametrize("decimal", [None, ","])
def test_json_in_a_csv_cell_has_no_say_in_the_decimal_mark(tmp_path, decimal):
    lines = [f'{whole},25;"{{""p"": {whole}.250}}";{whole}.5' for whole in range(1, 5)]
    (tmp_path / "rows.csv").write_text("\n".join(["y_true;out;model", *lines, ""]))
    (result,) = consumed(tmp_path / "rows.csv", y_pred="out.p", decimal=decimal)
    assert (result["n"], result["ss_res"]) == (4, 0)


def test_a_number_that_is_also_a_segment_keeps_its_text(tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", [{"y_true": 1, "y_pred": 1.5}])
    assert consumed(path, by="y_pred", decimal=",")[0]["y_pred"] == "1.5"


@pytest.mark.parametrize(
    ("clocks", "hours"),
    [
        (["08:00-09:00", "09:00-10:00"], [8, 9]),
        (["8-9", "9-10"], [8, 9]),
        (["06:00-14:00", "22:00-06:00"], [6, 22]),
        (["23:00-00:00"], [23]),
        (["02:00-05:00", "08:00-05:00"], [7, 13]),
        (["01:00-05:00", "02:00-05:00"], [6, 7]),
        (["08:00:00-09:00", "09:00-1000"], [17, 19]),
    ],
)
def test_a_column_tells_spans_from_offsets(clocks, hours):
    expected = [f"2026-03-13T{hour:02}:00:00Z" for hour in hours]
    assert read([f"2026-03-13 {clock}" for clock in clocks]) == expected
    assert read([{"the date": "13.03.2026", "the time of day": clock} for clock in clocks]) == expected


def test_a_lone_span_or_offset_is_not_guessed():
    with pytest.raises(InputError, match="could be a span"):
        read(["2026-03-13 08:00-09:00"])
    texts = ["2026-03-13 08:00-09:00", "2026-03-13T08:00-09:00", "2026-03-13 08:00-05:00"]
    assert read(texts, may_stop=False) == [None, "2026-03-13T17:00:00Z", "2026-03-13T13:00:00Z"]
    assert read(texts[:1], "%Y-%m-%d %H:%M%z") == ["2026-03-13T17:00:00Z"]
    assert read(["13.03.2026 08:00-09:00", "13.03.2026 09:00-10:00"])[0] == "2026-03-13T08:00:00Z"


@pytest.mark.parametrize(
    ("texts", "time_format"),
    [
        (["26-03-01", "26-03-31"], "ymd"),
        (["26.03.01", "26.03.02"], "ymd"),
        (["26/03/01"], "ymd"),
        (["2026-03", "2026-04"], "%Y-%m"),
        (["Mar 2026", None], "%b %Y"),
    ],
)
def test_text_that_needs_a_format_names_it(texts, time_format):
    with pytest.raises(InputError, match=f'Try --time-format "?{time_format}'):
        read(texts)
    assert read(texts, time_format)[0] == "2026-03-01T00:00:00Z"


def test_days_that_change_show_where_a_short_year_is():
    assert read(["13/03/26", "14/03/26"]) == ["2026-03-13T00:00:00Z", "2026-03-14T00:00:00Z"]


@pytest.mark.parametrize("labels", [["1.125", "2.5"], ["1,125", "2,5"]])
def test_the_decimal_flag_does_not_overrule_a_file(tmp_path, labels):
    (tmp_path / "a.csv").write_text("y_true;y_pred\n1,125;1,125\n")
    pd.DataFrame({"y_true": labels, "y_pred": labels}).to_csv(tmp_path / "b.csv", index=False)
    (result,) = consumed(tmp_path, decimal=",")
    assert result["target_mean"] == pytest.approx(4.75 / 3)
