"""On real Spark, with executors in their own processes."""

import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pytest
from pyspark.errors import StreamingQueryException

import r2stream
from r2stream.store.database import Database
from r2stream_connectors.spark import windowed_r2, write_state
from tests.support import command
from tests.support import released_states as released
from tests.support.broker import has_java
from tests.support.command import ROOT, checkpoint, counts, eventually, write_lines
from tests.support.needs import need
from tests.support.oracle import (
    START_S,
    assert_r2,
    assert_windows,
    awkward_rows,
    case_columns,
    numeric_cases,
    stream,
    windows_of,
)
from tests.support.spark import session

pytestmark = pytest.mark.slow
RECORDS = stream(6000)
HOPPING = {"time": "ts", "by": "model", "window": "5m", "step": "1m"}


@pytest.fixture(scope="module")
def spark():
    need(has_java(), "Java and Maven, to run Spark")
    with session() as running:
        yield running


def assert_same(spark, table, partitions, **settings):
    local = r2stream.windowed_r2(table, **settings)
    found = windowed_r2(spark.createDataFrame(table).repartition(partitions), **settings).toArrow()
    assert found.column_names == local.column_names
    keys = [(name, "ascending") for name in local.column_names[: local.column_names.index("n")]]
    for ours, theirs in zip(*(each.sort_by(keys).to_pylist() for each in (found, local)), strict=True):
        assert_r2(ours["r2"], None if theirs["status"] != "ok" else theirs["r2"], theirs)
        assert_r2(ours.get("skill"), theirs.get("skill"))
        for name, value in theirs.items():
            if name.startswith("window") and value:
                assert ours[name].timestamp() == value.timestamp()
            elif not isinstance(value, float):
                assert ours[name] == value


@pytest.mark.parametrize(("zone", "partitions"), [("UTC", 1), ("Asia/Kathmandu", 7)])
def test_results_equal_the_local_ones(spark, zone, partitions):
    spark.conf.set("spark.sql.session.timeZone", zone)
    table = pa.Table.from_pylist([each | {"shard": None if each["ts"] % 5 else 7} for each in RECORDS])
    times = pa.array(table["ts"].to_numpy() * 10**6)
    assert_same(spark, table, partitions, **HOPPING)
    assert_same(spark, table, partitions)
    zoned = table.set_column(1, "ts", times.cast(pa.timestamp("us", "UTC")))
    assert_same(spark, zoned, partitions, time="ts", window="1m", by=["model", "shard"])
    assert_same(spark, zoned, partitions, time="ts", window="1d", timezone="Europe/Berlin")


def test_a_dot_in_a_columns_name_is_no_path(spark):
    rows = [{"my.city": n % 3, "y.true": n, "y_pred": n + n % 5} for n in range(60)]
    assert_same(spark, pa.Table.from_pylist(rows), 2, by="my.city", y_true="y.true")


def test_hard_numbers_survive_any_partitioning(spark):
    rng = np.random.default_rng(0)
    sets = [awkward_rows(rng, 60) for _ in range(100)]
    for case in numeric_cases():
        y, p, w = case_columns(case)
        sets.append(list(zip(y, p, np.ones(len(y)) if w is None else w, strict=True)))
    rows = [(number, *map(float, row)) for number, each in enumerate(sets) for row in each]
    table = pa.table(list(zip(*rows, strict=True)), names=["case", "y_true", "y_pred", "w"])
    assert_same(spark, table, 11, by="case", weight="w")


def test_what_cannot_work_is_refused_on_the_driver(spark):
    df = spark.createDataFrame(RECORDS[:5])
    with pytest.raises(r2stream.InputError, match="no order"):
        windowed_r2(df, window=100)
    with pytest.raises(r2stream.InputError, match='no field "when"'):
        windowed_r2(df, "when", "1h")


def test_outputs_and_times_in_two_columns(spark):
    rows = [
        {
            "day": "2026-03-01",
            "hour": row % 25,
            "y_true": [row, 500 - row],
            "y_pred": [row + row % 3, 501 - row],
        }
        for row in range(120)
    ]
    assert_same(spark, pa.Table.from_pylist(rows), 3, time="day+hour", window="1d", outputs="a,b")
    with pytest.raises(Exception, match=r'positions differ.*outputs="rows"'):
        windowed_r2(spark.createDataFrame(rows).repartition(2)).collect()


def test_day_counts_name_the_argument_but_a_stray_in_its_own_partition_does_not(spark):
    days = spark.createDataFrame([each | {"ts": 20513} for each in RECORDS[:50]]).repartition(1)
    with pytest.raises(Exception, match='time_format="days"'):
        windowed_r2(days, "ts", "1d").collect()
    assert (
        str(windowed_r2(days, "ts", "1d", time_format="days").toArrow()["window_start"][0])[:10]
        == "2026-03-01"
    )
    mixed = days.limit(1).union(spark.createDataFrame(RECORDS[:50]))
    with pytest.warns(UserWarning, match="1 rows are in no window"):
        assert sum(row.n for row in windowed_r2(mixed, "ts", "1d").collect()) == 50


def from_topic(spark, address, topic, **options):
    source = {"kafka.bootstrap.servers": address, "subscribe": topic, "startingOffsets": "earliest"}
    return spark.readStream.format("kafka").options(**source, **options).load()


def test_a_replayed_batch_counts_once_and_a_foreign_checkpoint_is_refused(spark, topics, state, tmp_path):
    topic = topics.filled([b"broken", *RECORDS], 3)

    def run(checkpoint):
        df = from_topic(spark, topics.broker.address, topic, maxOffsetsPerTrigger=2500)
        write_state(
            df, state, tmp_path / checkpoint, trigger={"availableNow": True}, explain_by="y_pred", **HOPPING
        ).awaitTermination()

    run("own")
    for commit in (tmp_path / "own/commits").glob(f"*{checkpoint(state).spark[1]}*"):
        commit.unlink()  # As after a crash between our commit and Spark's.
    run("own")
    with pytest.raises(r2stream.StateError, match="does not belong"):
        run("foreign")
    assert counts(state) == {"rows.read": 6001, "rows.counted": 6000, "rows.rejected.malformed": 1}
    assert_windows(command.r2stream("query", state, "--window", "5m").results, windows_of(RECORDS, 300, 60))
    largest = command.r2stream("explain", state).results[0]["worst_rows"][0]
    assert largest["place"].startswith(topic) and float(largest["features"]["y_pred"]) == largest["y_pred"]


def test_predictors_and_a_baseline(spark, topics, state, tmp_path):
    records = [
        each | {"new": each["y_true"] + 1, "naive": 100.0 if each["ts"] % 9 else None} for each in RECORDS
    ]
    settings = HOPPING | {"y_pred": ["y_pred", "new"], "baseline": "naive"}
    assert_same(spark, pa.Table.from_pylist(records), 3, **settings)
    df = from_topic(spark, topics.broker.address, topics.filled(records, 3))
    write_state(df, state, tmp_path / "own", trigger={"availableNow": True}, **settings).awaitTermination()
    found = command.r2stream("query", state, "--window", "5m").results
    local = r2stream.windowed_r2(records, **settings)
    for name in ("n_compared", "skill", "skill_low"):
        assert [each[name] for each in found] == pytest.approx(local[name].to_pylist(), rel=1e-10)
    assert command.r2stream("compare", state).results[0]["verdict"] == "better"


def test_the_documented_label_join(spark, topics, state, tmp_path):
    records = [each | {"id": str(number)} for number, each in enumerate(RECORDS[::10])]
    predictions = topics.filled([{name: each[name] for name in each if name != "y_true"} for each in records])
    outcomes = topics.filled(
        [{"id": each["id"], "ts": each["ts"] + 3600, "y_true": each["y_true"]} for each in records * 2]
    )
    recipe = re.search(r"```python recipe\n([^`]*)", (ROOT / "docs/spark.md").read_text())[1]
    for old, new in {
        "127.0.0.1:19092": topics.broker.address,
        "predictions": predictions,
        "outcomes": outcomes,
        "joined.db": state,
        "joined-checkpoint": tmp_path / "checkpoint",
    }.items():
        recipe = recipe.replace(f'"{old}"', f'"{new}"')
    exec(recipe, names := {"spark": spark})
    names["query"].processAllAvailable()
    names["query"].stop()
    assert_windows(command.r2stream("query", state, "--window", "5m").results, windows_of(records, 300, 60))


DRIVER = """
import sys
from tests.connectors.spark.test_spark import HOPPING, from_topic, session, write_state
address, topic, state, checkpoint = sys.argv[1:]
df = from_topic(session(), address, topic, maxOffsetsPerTrigger=300)
write_state(df, state, checkpoint, trigger={"availableNow": True}, **HOPPING).awaitTermination()
"""


def test_killing_the_driver_loses_and_repeats_nothing(topics, state, tmp_path):
    need(has_java(), "Java and Maven, to run Spark")
    arguments = [
        sys.executable,
        "-c",
        DRIVER,
        topics.broker.address,
        topics.filled(RECORDS, 3),
        state,
        tmp_path / "at",
    ]
    for rows in (600, 2500):
        with subprocess.Popen(arguments, cwd=ROOT, start_new_session=True) as driver:
            try:
                eventually(lambda rows=rows: counts(state).get("rows.read", 0) >= rows, 150)
            finally:
                os.killpg(driver.pid, signal.SIGKILL)
        assert counts(state)["rows.read"] < len(RECORDS)
    subprocess.run(arguments, cwd=ROOT, check=True)
    assert counts(state) == {"rows.read": 6000, "rows.counted": 6000}
    assert_windows(command.r2stream("query", state, "--window", "5m").results, windows_of(RECORDS, 300, 60))


@pytest.mark.parametrize("argument", [{"retain": "30d"}, {"max_delay": "1d"}, {"id": "id"}, {"widnow": "1h"}])
def test_arguments_that_do_not_apply_to_a_table_are_refused(spark, argument):
    with pytest.raises(r2stream.InputError, match=f'no argument "{next(iter(argument))}"'):
        windowed_r2(spark.createDataFrame(RECORDS[:5]), "ts", "1h", **argument)


def rows_at(minute, *models):
    values = ({"y_true": float(row), "y_pred": row + 0.5} for row in range(5))
    return [each | {"ts": START_S + 60 * minute, "model": model} for each in values for model in models]


@contextmanager
def fed(spark, tmp_path, state, **settings):
    """Yields a function that sends one micro-batch, and returns each model's rows in the state."""
    (tmp_path / "in").mkdir()
    df = spark.readStream.schema("ts long, model string, y_true double, y_pred double").json(
        str(tmp_path / "in")
    )
    query = write_state(df, state, tmp_path / "checkpoint", time="ts", by="model", window="1m", **settings)

    def feed(records):
        write_lines(tmp_path / "next", records).rename(tmp_path / f"in/{uuid.uuid4()}.jsonl")
        query.processAllAvailable()
        return {each["model"]: each["n"] for each in command.r2stream("query", state).results}

    try:
        yield feed
    finally:
        query.stop()


def test_retain_prunes_rejects_what_is_behind_and_frees_segments(spark, state, tmp_path):
    with fed(spark, tmp_path, state, retain="10m", max_segments=2) as feed:
        assert feed(rows_at(0, "a", "b")) == {"a": 5, "b": 5}
        assert feed(rows_at(30, "b")) == {"b": 5}
        assert feed(rows_at(1, "b") + rows_at(31, "c")) == {"b": 5, "c": 5}
    assert counts(state) == {"rows.read": 25, "rows.counted": 20, "rows.rejected.too_old": 5}


def test_past_max_segments_only_new_segments_are_rejected(spark, state, tmp_path, caplog):
    with fed(spark, tmp_path, state, max_segments=2) as feed:
        assert feed(rows_at(0, "a", "b")) == {"a": 5, "b": 5}
        assert feed(rows_at(1, "c")) == {"a": 5, "b": 5}
        # The new ones come first, and would fill a partition's own room.
        assert feed(rows_at(2, "x", "y", "z") + rows_at(2, "a")) == {"a": 10, "b": 5}
        assert "rows of new segments" in checkpoint(state).health.warnings
    assert counts(state) == {"rows.read": 35, "rows.counted": 15, "rows.rejected.too_many_segments": 20}
    assert "Raise max_segments=" in caplog.text


def test_a_failed_commit_between_micro_batches_fails_the_query(spark, state, tmp_path, monkeypatch, caplog):
    def full_disk(*_):
        raise r2stream.StateError("the disk is full")

    with fed(spark, tmp_path, state) as feed:
        feed(rows_at(0, "a"))
        with monkeypatch.context() as patch:
            patch.setattr(Database, "save_segments", full_disk)
            eventually(lambda: "the disk is full" in caplog.text, 20)
        with pytest.raises(StreamingQueryException, match="the disk is full"):
            feed(rows_at(1, "a"))
    assert counts(state) == {"rows.read": 5, "rows.counted": 5}


def test_a_released_state_goes_on_from_its_checkpoint(spark, topics, state, tmp_path):
    shutil.unpack_archive(released.FOLDER / "spark_checkpoint.tar.gz", tmp_path)
    topics.send(topics.create(name=released.SPARK_TOPIC), released.ROWS)
    df = from_topic(spark, topics.broker.address, released.SPARK_TOPIC)
    released.unpack("spark", state)
    write_state(
        df, state, tmp_path / "checkpoint", trigger={"availableNow": True}, **HOPPING
    ).awaitTermination()
    assert counts(state) == {"rows.read": 60, "rows.counted": 60}
    results = command.r2stream("query", state, "--window", "5m").results
    assert_windows(results, windows_of(released.ROWS, 300, 60))
