"""Structured Streaming into an ordinary state file."""

import pickle
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from os import PathLike
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.streaming.query import StreamingQuery

from r2stream.errors import InputError, StateError, log, python_errors
from r2stream.rows.counts import ROWS
from r2stream.rows.delta import Delta
from r2stream.rows.progress import Inflow
from r2stream.run.delivery import Delivery, Turn
from r2stream.run.job import Job
from r2stream_connectors.spark.executor import (
    is_from_kafka,
    is_remote,
    mapped,
    narrowed,
    reduce_partition,
    with_default_time,
)

_CHECK_S = 2


def _deltas(df: DataFrame, driver: Job, *, from_kafka: bool) -> list[Delta]:
    """One for each partition."""
    settings, horizon = driver.settings, driver.checkpoint.horizon
    known = list(driver.reducer.segments.names)
    resumed = driver.checkpoint.counts[ROWS].counted > 0

    def reduce(partition: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        job = Job(settings, browsable=True)
        job.checkpoint.horizon = horizon
        delta = reduce_partition(partition, job, from_kafka=from_kafka, known=known, resumed=resumed)
        yield pa.record_batch({"delta": [pickle.dumps(delta)]})

    return [pickle.loads(row[0]) for row in mapped(df, reduce, "delta binary").collect()]


class _Writer:
    def __init__(self, job: Job, name: object, *, from_kafka: bool) -> None:
        self._job, self._name, self._from_kafka = job, name, from_kafka
        self._lock = threading.Lock()
        self._failure: str | None = None
        if job.checkpoint.spark[0] is None and job.checkpoint.counts.read:
            advice = "Use a new state file, and `r2stream merge` the two"
            raise StateError(f"{name} was written without Spark. {advice}")

    def check_query(self, query_id: str | None) -> None:
        if self._job.checkpoint.spark[0] not in (None, query_id):
            advice = "Use the one it was written with, or a new state file"
            raise StateError(f"this checkpoint does not belong to {self._name}. {advice}")

    @python_errors()
    def write(self, df: DataFrame, batch_id: int) -> None:
        query_id = df.sparkSession.sparkContext.getLocalProperty("sql.streaming.queryId")
        self.check_query(query_id)
        last_id = self._job.checkpoint.spark[1]
        if batch_id not in (last_id, last_id + 1):
            raise StateError(
                f"the checkpoint is at micro-batch {batch_id}, but {self._name} expects {last_id + 1}. "
                "They do not belong together: restore both from one backup, or start both anew"
            )
        # A replay is computed too, because Spark requires that of a stateful query.
        deltas = _deltas(df, self._job, from_kafka=self._from_kafka)
        if batch_id > last_id:
            self.turn(deltas, (query_id, batch_id))

    def turn(self, deltas: Sequence[Delta] = (), at: Any = None, *, is_behind: bool = False) -> None:
        """`at` is the query and micro-batch that the deltas come from."""
        with self._lock:
            if self._failure:  # Half a micro-batch must not be committed.
                raise StateError(self._failure)
            try:
                for delta in deltas:
                    self._job.adopt(delta)
                self._job.checkpoint.spark = at or self._job.checkpoint.spark
                self._job.turn(Turn(inflow=Inflow(continuous=True, is_behind=is_behind)), Delivery())
            except BaseException as error:
                self._failure = f"the query cannot go on, and {self._name} stays at its last commit: {error}"
                log.error("%s", self._failure)
                raise


@python_errors()
def write_state(
    df: DataFrame,
    state: str | PathLike[str],
    checkpoint: str,
    *,
    trigger: Mapping[str, Any] | None = None,
    alert: Sequence[str] = (),
    alert_drift: bool = False,
    alert_no_data: str | None = None,
    alert_to: Sequence[str] = (),
    public_url: str | None = None,
    **settings: Any,
) -> StreamingQuery:
    """Start a query that keeps `state`, a file on the driver. `settings` are those of `r2stream.windowed_r2`.

    `df` has the fields as columns, or is Spark's Kafka source as it comes, with JSON or Arrow values.
    """
    if is_remote(df):  # Its foreachBatch runs on the server, away from the file, its lock and the alerts.
        advice = "Write the stream to a table or a topic, and read that with `r2stream run`"
        raise InputError(f"write_state keeps a file on Spark's driver, which Spark Connect cannot. {advice}")
    with ExitStack() as stack:
        job = stack.enter_context(Job.opened(with_default_time(df, settings), state))
        writer = _Writer(job, state, from_kafka=is_from_kafka(df))
        df = narrowed(df, job)
        alerts = {
            "alert": alert,
            "alert_drift": alert_drift,
            "alert_no_data": alert_no_data,
            "alert_to": alert_to,
        }
        stack.enter_context(job.watching(alerts | {"public_url": public_url}, {}))
        stream = df.writeStream.foreachBatch(writer.write).option("checkpointLocation", str(checkpoint))
        query = (stream.trigger(**trigger) if trigger else stream).start()
        stack.callback(_stop, query)
        writer.check_query(str(query.id))
        resources = stack.pop_all()

    def attend() -> None:
        """Judge alerts between micro-batches, and let go of the state file once the query ends."""
        with suppress(Exception), resources:  # The query's failure reaches its owner through `query`.
            while not query.awaitTermination(_CHECK_S):
                is_behind = query.status["isDataAvailable"]
                # The next micro-batch fails with the cause. Stopping the query would look like success.
                with suppress(Exception):
                    writer.turn(is_behind=is_behind)
            writer.turn()  # It raises after a failure, so that closing commits nothing.

    threading.Thread(target=attend, name="r2stream-spark", daemon=True).start()
    return query


def _stop(query: StreamingQuery) -> None:
    with suppress(Exception):  # Spark itself may be gone.
        query.stop()
