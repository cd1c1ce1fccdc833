"""On a real Spark Connect server, in another process."""

import subprocess
import sys

import pytest

import r2stream
from r2stream_connectors.spark import windowed_r2, write_state
from tests.support.broker import has_java
from tests.support.needs import need
from tests.support.oracle import assert_windows, stream, windows_of
from tests.support.spark import remote_session

pytestmark = pytest.mark.slow
RECORDS = stream(3000)
HOPPING = {"time": "ts", "by": "model", "window": "5m", "step": "1m"}


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    need(has_java(), "Java and Maven, to run Spark")
    with remote_session(tmp_path_factory.mktemp("connect")) as running:
        yield running


@pytest.mark.filterwarnings("error:.*in no window")
def test_windows_are_exact(spark):
    df, expected = spark.createDataFrame(RECORDS).repartition(3), windows_of(RECORDS, 300, 60)
    assert_windows(windowed_r2(df, **HOPPING).toArrow().to_pylist(), expected)
    assert_windows(r2stream.windowed_r2(df, **HOPPING).to_pylist(), expected)
    typed = windowed_r2(df.withColumn("shard", df["ts"] % 2), by="shard").collect()
    assert {row.shard: row.n for row in typed} == {
        shard: sum(each["ts"] % 2 == shard for each in RECORDS) for shard in (0, 1)
    }


def test_rows_in_no_window_are_warned_of_by_any_action(spark, tmp_path):
    records = [
        each | {"ts": None if number % 100 == 1 else each["ts"]} for number, each in enumerate(RECORDS)
    ]
    results = windowed_r2(spark.createDataFrame(records).repartition(3), "ts", "1d")
    with pytest.warns(UserWarning, match="^30 rows are in no window"):
        assert sum(row.n for row in results.collect()) == 2970
    with pytest.warns(UserWarning, match="^30 rows are in no window"):
        results.write.parquet(str(tmp_path / "results"))


def test_write_state_is_refused_before_it_makes_anything(spark, state, tmp_path):
    df = spark.readStream.format("rate").load().selectExpr("value AS y_true", "value AS y_pred")
    with pytest.raises(r2stream.InputError, match=r"^[^\n]*Spark Connect[^\n]*`r2stream run`$"):
        write_state(df, state, tmp_path / "checkpoint")
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['pyspark'] = None; import r2stream_connectors.spark"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert said.endswith(": this needs PySpark. Install the extra: r2stream[spark]\n")
