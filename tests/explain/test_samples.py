"""What is kept of rows: the largest errors, features from each format, and through joins, merges and pruning."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import polars as pl
import pytest

from r2stream import InputError, Monitor
from r2stream.query.explain import Explainer
from r2stream.query.history import opened_history
from r2stream.query.periods import Period
from r2stream.rows.sample import Kind
from r2stream.run.merge import merge_states
from tests.simulation.slices import HOUR_S
from tests.support.command import r2stream, write_lines
from tests.support.deliveries import BIKE, IS_NOW, deliveries, explained
from tests.support.released_states import unpack

FEATURES = ["city", "vehicle", "km", "zone", "rating"]
ERROR = (pl.col("y_true") - pl.col("y_pred")).abs()
HOURLY = ["--time", "ts", "--window", "1h"]


def check_largest(found, rows, features=()):
    expected = rows.filter(ERROR > 0).top_k(5, by=ERROR).sort(ERROR, descending=True)
    assert [(each["y_true"], each["y_pred"]) for each in found["worst_rows"]] == expected.select(
        "y_true", "y_pred"
    ).rows()
    for row, own in zip(found["worst_rows"], expected.to_dicts(), strict=True):
        assert {name: row["features"].get(name) for name in features} == {
            name: own[name] for name in features
        }


def stored(state, table="samples"):
    with closing(sqlite3.connect(state)) as sql:
        return sql.execute(f"SELECT count(*), coalesce(sum(length(data)), 0) FROM {table}").fetchone()


def drawn(state, kind=Kind.PAIRS):
    with opened_history(state) as history:
        found = Explainer(history).draws.of(
            kind, Period(history.newest_end - 1, history.newest_end), history.select({})
        )
    return sorted(
        zip(found.sample.rows["p"].tolist(), found.notes.to_pylist(), found.multiples.tolist(), strict=True)
    )


@pytest.mark.parametrize("step", ["1h", "1m"])
def test_the_largest_errors_of_every_filter_and_range_are_complete(state, step):
    rows = (
        deliveries(4000).with_columns(store=pl.col("id") * 7 % 300).with_columns(pl.col("y_pred") + 50 * BIKE)
    )
    with Monitor("ts", "1h", step, ["vehicle", "store"], state) as monitor:
        for part in rows.sample(fraction=1, shuffle=True, seed=0).iter_slices(7000):
            monitor.update(part)
        check_largest(monitor.explain(where="vehicle=van"), rows.filter(IS_NOW, vehicle="van"))
        found = monitor.explain(
            where=["vehicle!=bike", "store=299"], since=HOUR_S + 3600, until=HOUR_S + 4 * 3600
        )
    check_largest(found, rows.filter(~BIKE, ~IS_NOW, pl.col("ts") >= HOUR_S + 3600, store=299))
    assert found["slice"] is None and not found["worst_rows"][0]["features"]


def test_in_windows_of_rows_they_are_of_each_segments_newest(state):
    rows = deliveries(400)
    with Monitor(window=100, by="vehicle", state=state, explain_by="km") as monitor:
        monitor.update(rows)
        found = monitor.explain()
    number = pl.int_range(pl.len()) // 100
    check_largest(found, rows.filter((number == number.max()).over("vehicle")), ["km"])


def test_a_released_state_keeps_its_largest_errors_through_the_upgrade(state):
    before = r2stream("explain", unpack("west", state)).results[0]["worst_rows"]
    merge_states([state], merged := state.with_name("merged.db"))
    with opened_history(state) as history:
        settings = {name: value for name, value in history.settings.stored().items() if value}
    with Monitor(state=state, **settings) as monitor:
        assert (
            monitor.explain()["worst_rows"] == before == r2stream("explain", merged).results[0]["worst_rows"]
        )
    assert before and stored(state)[0]


@pytest.mark.parametrize("kind", ["csv", "parquet", "ndjson", "ipc_stream", "semicolons", "nested"])
@pytest.mark.slow
def test_every_format_gives_the_same_features(tmp_path, state, kind):
    rows, path = deliveries(600, shift=5 * (pl.col("km") >= 7.5)), tmp_path / "rows"
    if kind == "semicolons":
        rows.write_csv(path, separator=";", decimal_comma=True)
    elif kind == "nested":
        rows.select("ts", "y_true", "y_pred", pl.struct(FEATURES).alias("in"), tags=[1, 2]).write_ndjson(path)
    else:
        getattr(rows.with_columns(tags=[1, 2]) if kind != "csv" else rows, f"write_{kind}")(path)
    r2stream("run", path, *HOURLY, "--explain-by", "*", "--state", state)
    (found,) = r2stream("explain", state).results
    prefix = "in." * (kind == "nested")
    assert found["slice"] == [{"field": f"{prefix}km", "op": ">=", "value": 7.5}]
    check_largest(
        found,
        rows.filter(IS_NOW).rename({name: prefix + name for name in FEATURES}),
        [prefix + name for name in FEATURES],
    )
    assert not {"tags", "ts", "y_true"} & found["worst_rows"][0]["features"].keys()


def test_a_rare_member_of_json_is_found_and_any_text_survives(tmp_path, state):
    records = deliveries(600).select("ts", "y_true", "y_pred").to_dicts()
    records[-77] |= {
        "y_pred": 1000,
        "näme\n": 'a "b"\x1b',
        "long": "é" * 500,
        "code": "007",
        "span": "[0, 5)",
    }
    path = write_lines(tmp_path / "rows.jsonl", records)
    path.write_bytes(path.read_bytes().replace(b'007"', b'007","raw":"\xff"'))
    r2stream("run", path, *HOURLY, "--explain-by", "*", "--state", state)
    features = r2stream("explain", state).results[0]["worst_rows"][0]["features"]
    assert features == {"näme\n": 'a "b"\x1b', "long": "é" * 60, "code": "007", "raw": "?", "span": "[0, 5)"}


def test_odd_columns_of_pandas_cost_nothing():
    frame = pd.DataFrame(deliveries(600, shift=6 * BIKE).to_dict(as_series=False))
    frame = frame.assign(
        model=[object()] * len(frame), vehicle=frame.vehicle.astype("category"), band=pd.qcut(frame.km, 3)
    )
    assert explained(frame)["slice"][0]["value"] == "bike"


def test_a_mistyped_field_is_named(tmp_path, state):
    rows = deliveries(50)
    with (
        pytest.raises(InputError, match=r'no field "vehicel".*vehicle'),
        Monitor("ts", "1h", explain_by="vehicel") as monitor,
    ):
        monitor.update(rows)
    path = write_lines(tmp_path / "rows.jsonl", rows.to_dicts())
    done = r2stream("run", path, *HOURLY, "--explain-by", "vehicel", "--state", state)
    assert 'plain value for "vehicel"' in done.stderr and len(done.results) == 5
    assert "keeps nothing without --state" in r2stream("run", path, *HOURLY, "--explain-by", "km").stderr


def test_a_sample_is_the_same_in_any_order_and_stands_for_all_rows(tmp_path):
    rows = deliveries(20_000, hours=1)
    for name, parts in (
        ("a", [rows]),
        ("b", rows.sample(fraction=1, shuffle=True, seed=0).iter_slices(3000)),
    ):
        with Monitor("ts", "1h", state=tmp_path / name, explain_by=FEATURES) as monitor:
            for part in parts:
                monitor.update(part)
    assert (found := drawn(tmp_path / "a")) == drawn(tmp_path / "b")
    assert len(found) < 8000 and sum(each[2] for each in found) == pytest.approx(20_000, rel=0.05)


def test_rows_that_are_all_alike_do_not_crowd_out_the_rest():
    rows = deliveries(30_000).with_columns(
        pl.col("ts") // 3600 * 3600, y_true=pl.col("zone") % 3, y_pred=pl.col("zone") % 3 + 0.2
    )
    found = explained(rows.with_columns(pl.col("y_pred") + (IS_NOW & BIKE)))
    assert found["slice"][0]["value"] == "bike"
    assert found["slice_figures"]["row_share"] == pytest.approx(0.15, rel=0.15)


def test_size_is_bounded_whatever_the_traffic(tmp_path):
    for count in (30_000, 300_000):
        with Monitor("ts", "1h", state=tmp_path / str(count), explain_by=FEATURES) as monitor:
            monitor.update(deliveries(count, hours=1))
    assert stored(tmp_path / "300000")[1] < 1.2 * stored(tmp_path / "30000")[1]


def test_monitors_of_unequal_traffic_merge(tmp_path):
    sides = {
        "busy": deliveries(60_000, seed=1),
        "quiet": deliveries(3000, shift=20 * BIKE).with_columns(city=pl.lit("Riga")),
    }
    for name, rows in sides.items():
        with Monitor("ts", "1h", by="city", state=tmp_path / name, explain_by="vehicle") as monitor:
            monitor.update(rows)
    for _ in range(2):
        merge_states([tmp_path / name for name in sides], tmp_path / "all")
    (found,) = r2stream("explain", tmp_path / "all").results
    assert [each["value"] for each in found["slice"]] == ["Riga", "bike"]
    assert found["slice_figures"]["row_share"] == pytest.approx(0.15 * 3 / 63, rel=0.25)
    check_largest(found, sides["quiet"].filter(IS_NOW), ["vehicle"])


@pytest.mark.parametrize("labels_first", [False, True])
def test_features_wait_for_labels_and_follow_their_corrections(tmp_path, state, spill_at, labels_first):
    spill_at(1500)
    rows = deliveries(1000, shift=6 * BIKE)
    wrong = rows.select("id", y_true=pl.col("y_true") + 100 * (IS_NOW & (pl.col("zone") == 4)))
    calls = [("add_predictions", rows.drop("y_true")), ("add_labels", wrong)][:: -1 if labels_first else 1]
    settings = {"id": "id", "by": "city", "explain_by": "*"}
    for name, table in calls:
        with Monitor("ts", "1h", state=state, **settings) as monitor:
            for part in table.sample(fraction=1, shuffle=True, seed=0).iter_slices(900):
                getattr(monitor, name)(part)
    with Monitor("ts", "1h", state=state, **settings) as monitor:
        assert monitor.explain()["slice"] == [{"field": "zone", "op": "=", "value": 4}]
        monitor.add_labels(rows.filter(IS_NOW, zone=4).select("id", "y_true"))
        found = monitor.explain()
    assert found["slice"][0]["value"] == "bike"
    check_largest(found, rows.filter(IS_NOW), FEATURES[1:])
    with Monitor("ts", "1h", state=tmp_path / "clean.db", **settings) as monitor:
        monitor.add_predictions(rows.drop("y_true"))
        monitor.add_labels(rows.select("id", "y_true"))
    for kind in (Kind.PAIRS, Kind.PREDICTIONS):
        assert drawn(state, kind) == drawn(tmp_path / "clean.db", kind) != []


@pytest.mark.parametrize("is_join", [False, True])
def test_only_named_features_are_stored_and_retain_wipes_them(state, is_join):
    rows = deliveries(200, hours=30).with_columns(
        email=pl.lit("secret"), who=pl.when(pl.col("id") < 400).then(pl.lit("QZXJKVW"))
    )
    settings = {"id": "id", "max_delay": "1h", "label_time": "ts"} if is_join else {}
    for part, is_there in ((rows[:600], True), (rows[600:], False)):
        with Monitor("ts", "1h", state=state, explain_by="who", retain="6h", **settings) as monitor:
            for hour in part.iter_slices(200):
                for add in (monitor.add_predictions, monitor.add_labels) if is_join else (monitor.update,):
                    add(hour)
        assert (b"QZXJKVW" in state.read_bytes(), b"secret" in state.read_bytes()) == (is_there, False)
    assert stored(state, "features")[0] <= 4 * 7 * is_join


def test_forgetting_a_file_wipes_its_features(tmp_path, state):
    rows = deliveries(200).with_columns(who=pl.when(IS_NOW).then(pl.lit("QZXJKVW")))
    for name, part in (
        ("a", rows.filter(~IS_NOW)),
        ("b", rows.filter(IS_NOW)),
        ("labels", rows.select("id", "y_true")),
    ):
        part.write_csv(tmp_path / f"{name}.csv")
    files = [tmp_path / "a.csv", tmp_path / "b.csv", "--labels", tmp_path / "labels.csv"]
    r2stream("run", *files, "--id", "id", *HOURLY, "--explain-by", "who", "--state", state)
    assert b"QZXJKVW" in state.read_bytes()
    r2stream("forget", state, files[1])
    assert b"QZXJKVW" not in state.read_bytes()


def test_features_come_from_a_topic(topics, state):
    records = json.loads(deliveries(600, shift=6 * BIKE).write_json())
    r2stream(
        "run",
        topics.url(topics.filled(records, 2)),
        *HOURLY,
        "--explain-by",
        "*",
        "--drain",
        "--state",
        state,
    )
    (found,) = r2stream("explain", state).results
    assert found["slice"][0]["value"] == "bike" and " offset " in found["worst_rows"][0]["place"]


@pytest.mark.parametrize(
    ("minutes_ago", "fault"),
    [(10, "bias"), (40, "bias"), (60, "bias"), (207, "bias"), (40, "target"), (207, "target")],
)
def test_it_says_when_the_change_began(state, minutes_ago, fault):
    rows, began_s = deliveries(3000, hours=30), HOUR_S + 30 * 3600 - 60 * minutes_ago
    is_bad, signal = pl.col("ts") >= began_s, pl.col("y_pred")
    earlier_incident = 20 * pl.col("ts").is_between(HOUR_S + 36_000, HOUR_S + 36_060)
    narrowing = is_bad * (signal - 30) * 0.9 * (fault == "target")
    rows = rows.with_columns(
        pl.col("y_true") - narrowing,
        y_pred=signal - narrowing + earlier_incident + 4 * is_bad * (fault == "bias"),
    )
    with Monitor("ts", "1h", "1m", state=state) as monitor:
        monitor.update(rows)
        found = monitor.explain()
    assert found["began"] == f"{np.datetime64(began_s, 's')}Z" and found["began"] in found["sentence"], found[
        "sentence"
    ]
    assert found["cause"] == fault
