"""Structured Streaming into an ordinary state file."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.streaming.query import StreamingQuery

from r2stream.alerts.watch import Watch, watching
from r2stream.engine.core import Engine
from r2stream.errors import StateError, python_errors
from r2stream.io.batch import RECORD_TIME
from r2stream.rows.fields import ROWS
from r2stream.rows.rejects import Tally
from r2stream.settings import Settings
from r2stream.stats.keys import pane_keys
from r2stream.stats.panes import Panes, regroup
from r2stream.stats.state import STATE
from r2stream.store.database import Database, StatePath
from r2stream.store.worst_rows import WorstRow
from r2stream.text.times import now_us
from r2stream_connectors.spark.executor import is_from_kafka, prepare, reduce_partition

_CHECK_S = 2


class _Summary(msgspec.Struct):
    """All that the driver gets from one partition."""

    names: list[tuple[str | None, ...]]
    keys: bytes
    states: bytes
    worst: list[WorstRow]
    counts: dict[str, int]
    examples: dict[str, list[list[str]]]


def _summarize(df: DataFrame, settings: Settings, *, from_kafka: bool, resumed: bool) -> list[_Summary]:
    def summarize(partition: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        engine = reduce_partition(
            partition, settings, from_kafka=from_kafka, keep_worst=True, resumed=resumed
        )
        changes, tally = engine.take_changes(), engine.tally
        keys, states = (column.tobytes() for column in changes.panes.take())
        summary = _Summary(
            engine.segments.names, keys, states, changes.worst, dict(tally.counts), tally.examples
        )
        yield pa.record_batch({"summary": [msgspec.msgpack.encode(summary)]})

    return [
        msgspec.msgpack.decode(row[0], type=_Summary)
        for row in df.mapInArrow(summarize, "summary binary").collect()
    ]


class _Writer:
    def __init__(self, engine: Engine, database: Database, watch: Watch | None, *, from_kafka: bool) -> None:
        self._engine, self._database, self._watch, self._from_kafka = engine, database, watch, from_kafka
        self._lock = threading.Lock()
        self._query_id, self._batch_id = database.load("spark", (None, -1))
        self._last_row_us: dict[str, int] = {}
        self._batch_us = now_us()
        if self._query_id is None and any(engine.tally.counts.values()):
            raise StateError(
                f"{database.name} was written without Spark. Use a new state file, and `r2stream merge` the two"
            )

    def check_query(self, query_id: str | None) -> None:
        if self._query_id not in (None, query_id):
            raise StateError(
                f"this checkpoint does not belong to {self._database.name}. "
                "Use the one it was written with, or a new state file"
            )

    @python_errors()
    def write(self, df: DataFrame, batch_id: int) -> None:
        query_id = df.sparkSession.sparkContext.getLocalProperty("sql.streaming.queryId")
        self.check_query(query_id)
        if batch_id not in (self._batch_id, self._batch_id + 1):
            raise StateError(
                f"the checkpoint is at micro-batch {batch_id}, but {self._database.name} expects {self._batch_id + 1}. "
                "They do not belong together: restore both from one backup, or start both anew"
            )
        # A replay is computed too, because Spark requires that of a stateful query.
        resumed = self._engine.tally.counts[f"{ROWS}.counted"] > 0
        summaries = _summarize(df, self._engine.settings, from_kafka=self._from_kafka, resumed=resumed)
        if batch_id == self._batch_id:
            return
        with self._lock:
            for summary in summaries:
                self._add(summary)
            rows, now = sum(summary.counts.get(f"{ROWS}.read", 0) for summary in summaries), now_us()
            health = {"updated_us": now, "rows_per_second": rows * 1e6 / max(now - self._batch_us, 1)}
            self._engine.commit(now, spark=(query_id, batch_id), health=health)
            self._engine.forget_due()
            self._query_id, self._batch_id, self._batch_us = query_id, batch_id, now
            self._last_row_us |= {ROWS: now} if rows else {}
        self.check_alerts(is_behind=False)

    def _add(self, summary: _Summary) -> None:
        numbers = self._engine.segments.number(summary.names)
        panes = Panes(np.frombuffer(summary.keys, np.int64), np.frombuffer(summary.states, STATE).copy())
        worst = [row._replace(segment=int(numbers[row.segment])) for row in summary.worst]
        self._engine.add_panes(regroup(pane_keys(panes.panes, numbers[panes.segments]), panes.states), worst)
        self._engine.tally.absorb(Tally(summary.counts, summary.examples))

    def check_alerts(self, *, is_behind: bool) -> None:
        with self._lock:
            if self._watch and self._batch_id >= 0:
                self._watch.check(now_us(), self._last_row_us, 0, is_behind=is_behind)


@python_errors()
def write_state(
    df: DataFrame,
    state: StatePath,
    checkpoint: str,
    *,
    trigger: Mapping[str, Any] | None = None,
    alert: Sequence[str] = (),
    alert_drift: bool = False,
    alert_no_data: str | None = None,
    alert_to: Sequence[str] = (),
    **settings: Any,
) -> StreamingQuery:
    """Start a query that keeps `state`, a file on the driver. `settings` are those of `r2stream.windowed_r2`.

    `df` has the fields as columns, or is Spark's Kafka source as it comes, with JSON or Arrow values.
    """
    from_kafka = is_from_kafka(df)
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(state, write=True)))
        given = Settings.of(
            **settings | {"time": settings.get("time") or (RECORD_TIME if from_kafka else None)}
        )
        engine = Engine(given, database, live=given.time is not None, browsable=True)
        df, _ = prepare(df, engine.settings)
        alerts = watching(
            engine,
            [alert] if isinstance(alert, str) else alert,
            alert_drift,
            alert_no_data,
            alert_to,
            {},
        )
        writer = _Writer(engine, database, stack.enter_context(alerts), from_kafka=from_kafka)
        stream = df.writeStream.foreachBatch(writer.write).option("checkpointLocation", str(checkpoint))
        query = (stream.trigger(**trigger) if trigger else stream).start()
        stack.callback(_stop, query)
        writer.check_query(str(query.id))
        resources = stack.pop_all()

    def attend() -> None:
        """Judge alerts between micro-batches, and let go of the state file once the query ends."""
        with resources, suppress(Exception):  # The query's failure reaches its owner through `query`.
            while not query.awaitTermination(_CHECK_S):
                writer.check_alerts(is_behind=query.status["isDataAvailable"])

    threading.Thread(target=attend, name="r2stream-spark", daemon=True).start()
    return query


def _stop(query: StreamingQuery) -> None:
    with suppress(Exception):  # Spark itself may be gone.
        query.stop()
