"""Conditions, segments and fields as Python and the command line give them."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from click.testing import CliRunner

from r2stream import InputError, Monitor, windowed_r2
from r2stream.cli.commands import app
from r2stream.cli.reading import write_explanation
from r2stream.errors import in_python_terms

VALUES = {"y_true": [10, 20, 30, 40, 50, 60], "y_pred": [12, 18, 33, 37, 52, 55]}
HALVES = pytest.approx([0.915, 0.81])


def halves(first, second):
    return [first] * 3 + [second] * 3


@pytest.mark.parametrize(
    ("column", "wanted"),
    [
        *(
            (halves(1, 2), wanted)
            for wanted in (1.0, "1.0", [1, 3], {1}, np.array([1.0]), np.int8(1), range(2))
        ),
        (halves(1.0, 1.5), 1.0),
        (halves("1.0", "01"), 1),
        (halves("1.10", "1.1"), "1.10"),
        (halves("1", "1.0"), "1"),
        (halves("1.0", "1"), "1.0"),
        *(
            (halves(None, datetime(2026, 3, 1)), missing)
            for missing in (pd.NaT, pd.NA, np.datetime64("NaT", "s"))
        ),
        (pa.array(halves(0.1, 0.2), pa.float32()), 0.1),
        (halves(Decimal("1.50"), Decimal(2)), 1.5),
        (halves(True, False), np.True_),
        (halves(None, "None"), None),
        (halves(datetime(2026, 3, 1), datetime(2026, 3, 2)), date(2026, 3, 1)),
        (halves(timedelta(1), timedelta(2)), timedelta(hours=24)),
        (pd.PeriodIndex(halves("2026-01", "2026-02"), freq="M"), pd.Period("2026-01")),
    ],
)
def test_where_matches_by_value(column, wanted):
    (result,) = windowed_r2(VALUES | {"k": column}, where={"k": wanted}).to_pylist()
    assert (result["n"], result["r2"]) == (3, pytest.approx(0.915))


def test_where_takes_alternatives():
    assert windowed_r2(VALUES | {"k": range(6)}, where={"k": [1, 2]})["n"].to_pylist() == [2]
    with pytest.raises(InputError, match='where= has no value for "k"'):
        windowed_r2(VALUES, where={"k": []})


@pytest.mark.parametrize(
    ("column", "names"),
    [
        (pd.PeriodIndex(halves("2026-01", "2026-02"), freq="M"), ["2026-01", "2026-02"]),
        (pd.to_timedelta(halves(36, 240), unit="h"), ["36 hours", "10 days"]),
        (pd.Categorical(pd.to_timedelta(halves(1, 2), unit="D")), ["1 day", "2 days"]),
        (pd.qcut([2, 3, 4, 20, 30, 40], 2), ["(1.999, 12.0]", "(12.0, 40.0]"]),
        (pd.cut([-5, -5, -5, 1, 1, np.nan], [-np.inf, 0]), ["(-inf, 0.0]", None]),
        (pd.IntervalIndex.from_tuples(halves((2, 10), (10, 20))), ["(2, 10]", "(10, 20]"]),
        (halves(9, 10), [9, 10]),
        (halves("-10", "-9"), ["-10", "-9"]),
        (halves("9", "10 a"), ["9", "10 a"]),
    ],
)
def test_segments_have_readable_names_in_order_of_size(column, names):
    results = windowed_r2(pd.DataFrame(VALUES | {"k": column}), by="k")
    assert results["k"].to_pylist() == names
    assert results["r2"].to_pylist() == HALVES


def test_segments_have_one_type_from_update_and_query(state):
    with Monitor(by=["store", "day"], state=state) as monitor:
        with pytest.raises(InputError):
            monitor.update({"store": ["x"], "day": ["x"], "y_true": [{"a": 1}], "y_pred": [1]})
        changed = monitor.update(VALUES | {"store": halves(10, 9), "day": [date(2026, 3, 1)] * 6})
        assert changed.schema == monitor.query().schema
    with Monitor(by=["store", "day"], state=state) as monitor:
        assert monitor.query().select(["store", "day"]) == changed.select(["store", "day"])
        assert monitor.query(by="store")["store"].to_pylist() == [9, 10]


def test_the_index_of_a_frame_is_a_field():
    frame = pd.DataFrame(VALUES, pd.date_range("2026-03-01", periods=6, freq="8h"))
    assert windowed_r2(frame, "index", "1d")["r2"].to_pylist() == HALVES
    with pytest.raises(InputError, match=r'it has: y_true, y_pred, index. Try time="index"'):
        windowed_r2(frame, "ts", "1d")
    with pytest.raises(InputError, match=r'time= takes the name of a field, not DatetimeIndex.*"index"'):
        windowed_r2(frame, frame.index, "1d")
    two_levels = frame.set_index(pd.Index(halves("a", "b"), name="k"), append=True)
    assert windowed_r2(two_levels, "level_0", "1d", by="k")["r2"].to_pylist() == HALVES
    assert windowed_r2(frame.assign(Index=halves(1, 2)), by="index")["r2"].to_pylist() == HALVES


@pytest.mark.parametrize("make", [pd.DataFrame, pl.LazyFrame])
def test_a_frame_with_none_of_the_fields_is_refused(make):
    with pytest.raises(InputError, match=r'it has: actual.*Try y_true="actual"'):
        windowed_r2(make({"actual": [1], "forecast": [1]}))


def test_a_line_break_in_a_name_matches_a_space():
    rows = {"Actual\r\n(MW)": VALUES["y_true"], "y_pred": VALUES["y_pred"]}
    assert windowed_r2(rows, y_true="Actual (MW)")["r2"][0].as_py() == pytest.approx(1 - 55 / 1750)
    with pytest.raises(InputError, match=r'Try y_true="Actual \(MW\)"'):
        windowed_r2(rows)


@pytest.mark.parametrize(
    ("message", "translated"),
    [
        ("Try --decimal . or --decimal ,", 'Try decimal="." or decimal=","'),
        (
            'no field "--by x". Leave out --by city, or raise --max-segments',
            'no field "--by x". Leave out by="city", or raise max_segments=',
        ),
        ("--step needs --window", "step= needs window="),
        ("Check --y-true, --y-pred and --time.", "Check y_true=, y_pred= and time=."),
        ("made with --by x --by y, not --step 100", 'made with by="x" by="y", not step=100'),
    ],
)
def test_flags_become_arguments(message, translated):
    assert in_python_terms(message) == translated


def test_every_way_into_a_monitor_names_arguments(tmp_path):
    with pytest.raises(InputError, match=r"^step= needs window=$"):
        Monitor(step=10)
    with Monitor(window=10) as monitor:
        with pytest.raises(InputError, match=r"^since=30 is not before until=10$"):
            monitor.query(since=30, until=10)
        (tmp_path / "a.csv").write_text("actual,y_pred\n1,2\n")
        with pytest.raises(InputError, match='y_true="actual"'):
            list(monitor.consume(str(tmp_path / "a.csv")))


@pytest.mark.parametrize(
    "words",
    [
        "run a.csv --y-true a --y-true=b",
        "query s.db --since 1 --pooled --since 2",
        "merge a.db --state b --state c",
        "run a.csv --kafka acks=1 --kafka acks=all",
    ],
)
def test_a_flag_that_takes_one_value_refuses_two(words):
    with pytest.raises(InputError, match="takes one value, and was given 2"):
        CliRunner().invoke(app, words.split(), catch_exceptions=False)


def test_explain_takes_alternatives_for_one_field(state, capsys):
    with Monitor(window=2, by="k", state=state) as monitor:
        monitor.update({"k": list("abc") * 4, "y_true": range(12), "y_pred": range(12)})
    write_explanation(state, ["k=a", "k=b"])
    assert '"n":4' in capsys.readouterr().out


@pytest.mark.parametrize(
    ("where", "n"),
    [(["k!=a"], 4), (["k!=a", "k!=b"], 2), (["k!="], 5), (["k=a", "k=b", "k!=b"], 2), (["k!=a", "j=1"], 1)],
)
def test_where_may_leave_values_out(where, n):
    rows = VALUES | {"k": ["a", "a", "b", "b", "c", None], "j": [1, 2, 1, 2, 3, 4]}
    assert windowed_r2(rows, where=where)["n"].to_pylist() == [n]
