"""`windowed_r2` on Spark beside Spark SQL and `applyInPandas`, and the bytes that it shuffles."""

import tempfile
from pathlib import Path

import httpx
import pandas as pd
from pyspark.sql import functions as F
from sklearn.metrics import r2_score

from benchmarks.harness import frame, header, race, rate, row
from benchmarks.topics import lines, messages, running_broker, send
from r2stream_connectors.spark import windowed_r2, write_state
from tests.support.command import counts
from tests.support.spark import session

COUNT = 20_000_000
CLUSTER = {"spark.ui.enabled": True, "spark.executor.memory": "4g", "spark.sql.shuffle.partitions": 2}
LARGE_BATCHES = {
    "spark.sql.execution.arrow.maxBytesPerBatch": 2**31 - 1,
    "spark.sql.execution.arrow.maxRecordsPerBatch": 65_536,
}


def total(results):
    return results.agg(F.sum("r2")).first()[0]


def main(spark, folder):
    def stored(count, seconds):
        rows, path = frame(count, seconds=seconds), Path(folder, f"{count}-{seconds}")
        path.mkdir()
        for number, part in enumerate(rows.iter_slices(count // 2)):
            part.write_parquet(path / f"{number}.parquet")
        return spark.read.parquet(str(path))

    def ours(df):
        return total(windowed_r2(df, "ts", "1m", by="model"))

    def shuffled_bytes():
        api = f"{spark.sparkContext.uiWebUrl}/api/v1/applications/{spark.sparkContext.applicationId}/stages"
        spark.sparkContext._jsc.sc().listenerBus().waitUntilEmpty()
        return sum(stage["shuffleWriteBytes"] for stage in httpx.get(api, trust_env=False).json())

    df = stored(COUNT, 6000)
    groups = (
        df.withColumn("minute", F.expr("unix_micros(ts) div 60000000")).drop("ts").groupBy("model", "minute")
    )
    sql = F.expr("1 - avg((y_true - y_pred) * (y_true - y_pred)) / var_pop(y_true) AS r2")
    contenders = {
        "r2stream": lambda: ours(df),
        "Spark SQL": lambda: total(groups.agg(sql)),
        "`applyInPandas` + scikit-learn": lambda: total(
            groups.applyInPandas(
                lambda rows: pd.DataFrame({"r2": [r2_score(rows.y_true, rows.y_pred)]}), "r2 double"
            )
        ),
    }
    header()
    for title, settings in (("Spark's defaults", {}), ("the documented settings", LARGE_BATCHES)):
        for name, value in settings.items():
            spark.conf.set(name, value)
        seconds, results = race(contenders, rounds=3)
        assert max(results.values()) - min(results.values()) < 1e-6, results
        for name, target in zip(list(contenders)[1:], (0.67, 3), strict=True):
            row(f"20M rows, {title}", COUNT, {each: seconds[each] for each in ("r2stream", name)}, target)
    print("\n| Rows | Panes | Shuffled |\n|---|---|---|")
    for count, span_s in ((2_000_000, 6000), (COUNT // 2, 6000), (2_000_000, 60_000)):
        before = shuffled_bytes()
        ours(stored(count, span_s))
        print(f"| {count:,} | {100 * span_s // 60:,} | {(shuffled_bytes() - before) / 1e6:.1f} MB |")


def streaming(spark, folder):
    with running_broker() as topics:
        rows = messages(5_000_000)
        source = {"kafka.bootstrap.servers": topics.broker.address, "startingOffsets": "earliest"}
        topic = send(topics, lines(rows), rows["model"])

        def read():
            state = Path(tempfile.mkdtemp(dir=folder), "state.db")
            df = spark.readStream.format("kafka").options(**source, subscribe=topic).load()
            settings = {"trigger": {"availableNow": True}, "time": "ts", "by": "model", "window": "1m"}
            write_state(df, state, state.with_name("checkpoint"), **settings).awaitTermination()
            assert counts(state)["rows.counted"] == len(rows)

        seconds = race({"": read}, rounds=3)[0][""]
    print(f"\n`write_state` from Kafka, on two executor cores: {rate(len(rows), seconds)}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, session("local-cluster[2,1,4096]", **CLUSTER) as running:
        main(running, scratch)
        streaming(running, scratch)
