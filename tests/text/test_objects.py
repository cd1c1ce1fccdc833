"""Python's own objects, mixed as they come out of real programs."""

import json
from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from r2stream import InputError, Logger, Monitor, windowed_r2

TOKYO = ZoneInfo("Asia/Tokyo")
SHAPES = {
    "columns": lambda columns: columns,
    "frame": lambda columns: pd.DataFrame(columns, dtype=object),
    "records": lambda columns: [
        dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    ],
}
shapes = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@shapes
@pytest.mark.filterwarnings("ignore:1 rows are in no window")
@pytest.mark.parametrize(
    ("times", "hours"),
    [
        ([datetime(2026, 3, 2, 8), datetime(2026, 3, 2, 1, tzinfo=UTC)], [8, 10]),
        ([pd.Timestamp("2026-03-02 08:00", tz=TOKYO), pd.Timestamp("2026-03-02 09:00")], [8, 9]),
        ([date(2026, 3, 2), datetime(2026, 3, 2, 8)], [0, 8]),
        ([datetime(2026, 3, 1, 8), 1_772_352_000], [8, 17]),
        ([pd.Timestamp("2026-03-02 08:00"), pd.NaT], [8]),
    ],
)
def test_mixed_times_keep_their_meaning(shape, times, hours):
    rows = {"t": times, "in": [{"t": time} for time in times], "y_true": [1, 2], "y_pred": [1, 2]}
    for path in ("t", "in.t"):
        results = windowed_r2(shape(rows), path, "1h", timezone=TOKYO)
        assert [start.hour for start in results["window_start"].to_pylist()] == hours


@shapes
def test_mixed_values_are_read_as_in_a_file(shape):
    rows = {
        "unused": [object(), 2**70, pd.NaT, 1],
        "g": [2**70, 2**70, 2**70, np.nan],
        "Y true": [1.125, "n/a", "3,125", pd.NA],
        "y_pred": [1.125, 2, 2.125, 4],
    }
    results = windowed_r2(shape(rows), by="g", decimal=",").select(["g", "n", "skipped", "r2"]).to_pylist()
    assert results[0] == {"g": str(2**70), "n": 2, "skipped": 1, "r2": 0.5}
    assert (results[1]["g"], results[1]["skipped"]) == (None, 1)


def test_a_grid_is_a_column_of_lists():
    grid = np.array([[1.0, 10], [3, 30]])
    results = windowed_r2({"y_true": grid, "y_pred": grid + np.array([1, 0])}, outputs="a,b", timezone=UTC)
    assert results["r2"].to_pylist() == [0, 1]


def test_what_is_no_column_is_named():
    with pytest.raises(InputError, match='"y_pred" cannot be read as a column'):
        windowed_r2({"y_true": [1], "y_pred": 1})


def segments_after(state, *columns):
    for column in columns:
        with Monitor(by="g", state=state) as monitor:
            monitor.update({"g": column, "y_true": [1] * len(column), "y_pred": [1] * len(column)})
            results = monitor.query()
    return list(zip(results["g"].to_pylist(), results["n"].to_pylist(), strict=True))


def test_one_time_is_one_segment(state):
    time = datetime(2026, 3, 1, tzinfo=UTC)
    kinds = [pa.timestamp("us", "UTC"), pa.timestamp("s", "Asia/Tokyo"), pa.timestamp("ns", "UTC")]
    assert segments_after(state, *(pa.array([time], kind) for kind in kinds)) == [(time, 3)]


def test_two_segments_never_show_one_value(state):
    assert segments_after(state, [1], ["01"]) == [("01", 1), ("1", 1)]


@pytest.mark.parametrize(
    ("stored", "column", "new"),
    [
        ("3600", pa.array([3600, 7200], pa.duration("s")), "2 hours"),
        ("672", pd.period_range("2026-01", periods=2, freq="M"), "2026-02"),
    ],
)
def test_a_segment_that_was_stored_as_an_integer_goes_on(state, stored, column, new):
    assert dict(segments_after(state, [stored], column)) == {stored: 2, new: 1}


def test_the_logger_writes_values_and_not_their_printed_form(tmp_path):
    times = np.array(["2026-03-01T08:00", "NaT"], "M8[ns]")
    with Logger(tmp_path / "p", tmp_path / "l") as logger:
        logger.log_prediction(
            b"a", pl.Series([1.5]), times[0], gaps=[pd.NA, pd.NaT], times=times, n=pa.array([1])
        )
    (path,) = (tmp_path / "p").iterdir()
    time = "2026-03-01T08:00:00.000000000"
    assert json.loads(path.read_text()) == {
        "id": "a",
        "ts": time,
        "y_pred": [1.5],
        "gaps": [None, None],
        "times": [time, None],
        "n": [1],
    }
