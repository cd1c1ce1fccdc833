"""`windowed_r2` and `Monitor`."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from r2stream import InputError, Monitor, windowed_r2
from tests.support.oracle import (
    START_S,
    assert_r2,
    assert_windows,
    by_window,
    exact_r2,
    exact_windows,
    stream,
    windows_of,
)

RECORDS = stream(600)
TABLE = pa.Table.from_pylist(RECORDS)
EXPECTED = windows_of(RECORDS, 300, 60)
HOPPING = {"time": "ts", "window": "5m", "step": "1m", "by": ["model"]}
YEAR_2099_S = 4_070_908_800


def recast(name, change):
    return TABLE.set_column(TABLE.column_names.index(name), name, change(TABLE[name]))


@pytest.mark.parametrize(
    "data",
    [
        lambda: TABLE,
        lambda: RECORDS,
        lambda: TABLE.to_pydict(),
        lambda: TABLE.to_batches()[0].to_struct_array(),
        lambda: pa.Table.from_batches(TABLE.to_batches(7)).to_reader(),
        lambda: pa.concat_tables([TABLE[:3], TABLE]).combine_chunks()[3:],
        lambda: TABLE.take(np.random.default_rng(0).permutation(600)),
        lambda: TABLE.to_pandas().assign(junk=[1, "x"] * 300).astype({"model": "category"}).set_index("ts"),
        lambda: pl.from_arrow(TABLE).lazy(),
        lambda: pl.from_arrow(TABLE).with_columns(pl.from_epoch("ts")),
        lambda: pl.from_arrow(TABLE).with_columns(pl.col("model").cast(pl.Categorical)),
        lambda: duckdb.from_arrow(TABLE).select(
            "model, to_timestamp(ts) ts, y_true::decimal(18, 3) y_true, y_pred"
        ),
        lambda: recast("model", lambda column: column.cast(pa.string_view())),
        lambda: recast(
            "y_true", lambda column: pa.array([Decimal(str(value)) for value in column.to_pylist()])
        ),
        lambda: recast("y_pred", lambda column: column.cast(pa.string()).dictionary_encode()),
        lambda: recast("ts", lambda column: column.cast(pa.timestamp("s", "Asia/Tokyo"))),
        lambda: recast("ts", lambda column: column.cast(pa.timestamp("s")).cast(pa.timestamp("ns"))),
        lambda: recast("ts", lambda column: column.cast(pa.timestamp("s")).cast(pa.string())),
        lambda: recast("ts", lambda column: pa.array(column.to_numpy() * 1000.0)),
    ],
)
def test_any_arrow_input_gives_the_exact_windows(data):
    results = windowed_r2(data(), **HOPPING).to_pylist()
    assert_windows(results, EXPECTED)
    assert results == sorted(results, key=lambda result: (result["window_end"], result["model"]))


def test_many_rows_on_several_threads_match_duckdb():
    rng = np.random.default_rng(1)
    y = rng.normal(size=700_000)
    names = np.array([f"a segment with a long name, number {number}" for number in range(3000)])
    rows = pl.DataFrame(
        {
            "ts": START_S + rng.integers(0, 600, len(y)),
            "model": rng.choice(names, len(y)),
            "y_true": y,
            "y_pred": y * 0.7,
        }
    )
    query = """SELECT count(*), 1 - avg((y_true - y_pred) ** 2) / var_pop(y_true) FROM rows
        GROUP BY ts // 60, model ORDER BY ts // 60, model"""
    n, r2 = duckdb.sql(query).fetchnumpy().values()
    results = windowed_r2(rows, "ts", "1m", by="model")
    assert results["n"].to_pylist() == n.tolist()
    np.testing.assert_allclose(results["r2"].to_numpy(), r2, rtol=1e-10)


def test_windows_of_rows_count_each_segment_apart_and_bad_rows_take_a_slot():
    records = [
        record | {"y_pred": None} if number % 11 == 0 else record for number, record in enumerate(RECORDS)
    ]
    numbered = [
        (model, number, record["y_true"], record["y_pred"])
        for model in "abc"
        for number, record in enumerate(record for record in records if record["model"] == model)
    ]
    results = windowed_r2(records, window=50, step=10, by="model").to_pylist()
    assert_windows(results, exact_windows(numbered, 50, 10))
    assert results[0]["window_start"] == 0


def test_segments_keep_their_type_and_null_is_one():
    rows = {
        "store": [7, 7, None, None, -1],
        "status": ["", "", None, None, "x"],
        "y_true": [1, 2, 1, 3, 1],
        "y_pred": [1, 2, 1, 2, 1],
    }
    for by, names in [(["store"], [-1, 7, None]), (["store", "status"], [-1, 7, None])]:
        assert windowed_r2(rows, by=by)["store"].to_pylist() == names
    assert windowed_r2(rows, by="status")["by_status"].to_pylist() == ["", "x", None]


def test_days_follow_the_time_zone_through_a_clock_change():
    hours = [datetime(2024, 3, 29, 23, tzinfo=UTC) + timedelta(hours=hour) for hour in range(71)]
    results = windowed_r2(
        {"ts": hours, "y_true": range(71), "y_pred": range(71)}, "ts", "1d", timezone="Europe/Berlin"
    )
    assert results["n"].to_pylist() == [24, 23, 24]
    assert [start.isoformat()[8:] for start in results["window_start"].to_pylist()] == [
        *("30T00:00:00+01:00", "31T00:00:00+01:00", "01T00:00:00+02:00")
    ]


def test_wild_times_cost_one_pane_each():
    wild = [RECORDS[0] | {"ts": time_s} for time_s in (-86_400, 0, YEAR_2099_S)]
    results = windowed_r2(RECORDS + wild, "ts", "3s", "1s", "model", time_format="s").to_pylist()
    assert_windows(results, windows_of(RECORDS + wild, 3, 1))
    with pytest.warns(UserWarning, match="1 rows are in no window"):
        assert_windows(windowed_r2([*RECORDS, RECORDS[0] | {"ts": None}], **HOPPING).to_pylist(), EXPECTED)


def test_no_rows_give_an_empty_table_with_the_columns():
    assert windowed_r2(TABLE[:0], **HOPPING).schema == windowed_r2(TABLE, **HOPPING).schema


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"y_true": "actual"}, 'no field "actual" in the batch; it has: model, ts'),
        ({"window": "1h"}, 'window="1h" needs time= to name'),
        ({"time": "ts", "window": "1h", "step": "7m"}, "not a multiple"),
        ({"time": "ts", "window": "1h", "step": 10}, "not a multiple"),
        ({"time": "ts", "window": "30d", "step": "1s"}, "more than 100,000 steps"),
        ({"time": "ts", "window": "1M"}, "not a length"),
        ({"timezone": "Mars/Olympus"}, "unknown time zone"),
        ({"by": ["model", "y_pred"], "max_segments": 50}, '"y_pred" alone has 600 values'),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        windowed_r2(TABLE, **settings)


@pytest.mark.parametrize("seed", range(8))
def test_monitor_upserts_end_as_the_exact_windows(seed, state):
    rng = np.random.default_rng(seed)
    records = stream(300, seed, seconds=int(rng.choice([600, 20_000])))
    order = np.argsort(np.arange(300) + rng.normal(0, rng.choice([0, 10, 1000]), 300))
    window_m, results = int(rng.choice([1, 5, 75])), []
    for cuts in np.array_split(order, 3):
        with Monitor("ts", f"{window_m}m", "1m", "model", state) as monitor:
            for cut in np.array_split(cuts, rng.integers(1, 30)):
                results += monitor.update([records[row] for row in cut]).to_pylist()
    assert_windows(results, windows_of(records, window_m * 60, 60))


def test_monitor_returns_only_what_changed():
    with Monitor(**HOPPING) as monitor:
        monitor.update(TABLE)
        late = monitor.update([RECORDS[0]]).to_pylist()
        assert sorted(by_window(late)) == [(RECORDS[0]["model"], START_S + 60 * step) for step in range(1, 6)]
        assert len(monitor.update([RECORDS[-1]])) == 1
        assert len(monitor.update([RECORDS[0] | {"ts": YEAR_2099_S}])) == len(monitor.update([])) == 0
        with pytest.raises(InputError):
            monitor.update({"ts": [1]})
        assert monitor.counts["rows.counted"] == sum(monitor.query()["n"].to_pylist()) == 603


def test_a_future_pane_is_emitted_once_it_has_begun():
    with Monitor("ts", "100ms") as monitor:
        monitor.update([RECORDS[0]])
        soon = time.time() + 1
        assert len(monitor.update([RECORDS[0] | {"ts": soon}])) == 0
        time.sleep(1.1)
        assert monitor.update([])["window_end"][0].as_py().timestamp() == pytest.approx(soon, abs=0.11)


def test_monitor_is_safe_across_threads():
    with Monitor(**HOPPING) as monitor, ThreadPoolExecutor(6) as threads:
        list(threads.map(monitor.update, TABLE.to_batches(10)))
        assert_windows(monitor.query("5m").to_pylist(), EXPECTED)


def test_roll_ups_give_r2_within():
    rows = {"city": ["a"] * 3 + ["b"] * 3, "y_true": [1, 2, 3, 11, 12, 13], "y_pred": [2] * 3 + [12] * 3}
    with Monitor(by="city") as monitor:
        monitor.update(rows)
        (pooled,) = monitor.query(by=[]).to_pylist()
    assert_r2(pooled["r2"], exact_r2(zip(rows["y_true"], rows["y_pred"], strict=True)))
    assert pooled["r2_within"] == 0
