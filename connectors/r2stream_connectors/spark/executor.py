"""Reducing one partition of a DataFrame to panes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from r2stream.errors import InputError, python_errors
from r2stream.io import RECORD_TIME, Batch, Spelling, Wanted, batch_of, even_batches, pick_columns
from r2stream.rows.counts import ROWS
from r2stream.rows.delta import Delta
from r2stream.rows.first_look import FirstLook
from r2stream.rows.segments import Name
from r2stream.run.job import Job
from r2stream.text.buffers import text_buffers, to_arrow, valid_of
from r2stream.text.times import TIMES_ONE_BY_ONE
from r2stream_connectors.formats.frames import Values
from r2stream_connectors.formats.values import Decoded, ValueDecoder

# The columns of Spark's Kafka source, under the names that fields have on a topic.
_ENVELOPE = {
    "kafka:key": "key",
    "kafka:topic": "topic",
    "kafka:partition": "partition",
    RECORD_TIME: "timestamp",
}
_PLACE = ("topic", "partition", "offset")
# A partition is no source of its own, and with fewer rows it may hold nothing but strays.
_TELLING_ROWS = 20


def is_remote(df: DataFrame) -> bool:
    """Whether it is Spark Connect's. A process may have sessions of both kinds."""
    return type(df).__module__.startswith("pyspark.sql.connect")


def is_from_kafka(df: DataFrame) -> bool:
    return {"value", "timestamp", *_PLACE} <= set(df.columns)


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def mapped(
    df: DataFrame,
    function: Callable[[Iterator[pa.RecordBatch]], Iterator[pa.RecordBatch]],
    schema: StructType | str,
) -> DataFrame:
    """`mapInArrow` takes a dot in a column's name for a path, so the columns travel under plain names."""
    names = df.columns

    def with_names(partition: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return function(records.rename_columns(names) for records in partition)

    return df.toDF(*(f"c{index}" for index in range(len(names)))).mapInArrow(with_names, schema)


def with_default_time(df: DataFrame, given: dict[str, Any]) -> dict[str, Any]:
    return given | {"time": given.get("time") or (RECORD_TIME if is_from_kafka(df) else None)}


def narrowed(df: DataFrame, job: Job) -> DataFrame:
    """Only the columns that are read, checked on the driver."""
    if job.reducer.axis.in_rows:
        raise InputError("a DataFrame's rows have no order, so the window must be a time, such as 1h")
    if job.settings.id:
        raise InputError("join the labels with Spark first, and leave out --id")
    fields = job.reducer.fields(ROWS)
    if is_from_kafka(df):
        envelope = [own for name, own in _ENVELOPE.items() if name in fields.wanted.names]
        return df.select(*dict.fromkeys(["value", *_PLACE, *envelope]))
    picked = pick_columns(fields.wanted.names, tuple(df.columns))
    for path in fields.settings_by_path:
        if not picked.keys() & set(fields.top_level_names(path)):
            raise fields.missing(path, "the DataFrame", df.columns)
    return df.select(*(quoted(df.columns[index]) for index in sorted(set(picked.values()))))


def _message_batch(records: pa.RecordBatch, decoded: Decoded, spelling: Spelling) -> Batch:
    rows = records.drop_columns("value")
    rows = rows if decoded.messages is None else rows.take(to_arrow(decoded.messages))
    envelope = {name: rows[own] for name, own in _ENVELOPE.items() if own in rows.schema.names}

    def place(row: int) -> str:
        return "{}[{}] offset {}".format(*(rows[name][row] for name in _PLACE))

    return decoded.as_batch(rows.num_rows, envelope, "the topic", place, spelling)


def _batches(
    partition: Iterator[pa.RecordBatch], wanted: Wanted, *, from_kafka: bool, resumed: bool
) -> Iterator[Batch]:
    spelling, first_row = Spelling(may_stop=not from_kafka), 0
    decoder = ValueDecoder(wanted.names)
    for records in even_batches(partition):
        if from_kafka:
            (offsets, data), valid = text_buffers(records["value"]), valid_of(records["value"])
            edges = (np.where(valid, edge, -1) for edge in (offsets[:-1], offsets[1:]))
            values = Values(data if len(data) else np.zeros(1, np.uint8), *edges)
            yield from (_message_batch(records, decoded, spelling) for decoded in decoder.decode(values))
        else:
            if resumed or (first_row == 0 and records.num_rows < _TELLING_ROWS):
                spelling.settled |= TIMES_ONE_BY_ONE
            yield batch_of(records, wanted, "a partition", first_row, spelling)
        first_row += records.num_rows


@python_errors()
def reduce_partition(
    partition: Iterator[pa.RecordBatch],
    job: Job,
    *,
    from_kafka: bool,
    known: Sequence[Name] | None = None,
    resumed: bool = False,
) -> Delta:
    """On one thread: Spark runs a task for each core.

    A stream gives the segments that are `known` to its state, and says if it has `resumed` after counting rows.
    """
    fields = job.reducer.fields(ROWS)
    look = FirstLook(fields, resumed=not from_kafka)
    for batch in _batches(partition, fields.wanted, from_kafka=from_kafka, resumed=resumed):
        prepared = job.reducer.prepare(fields, batch, may_overflow=known is not None)
        if known and prepared.is_crowded:  # New segments must not take the room of the state's own.
            job.reducer.segments.number(known, limited=False)
            prepared = job.reducer.prepare(fields, batch)
        look.see(prepared.rows, job.count(prepared).rejects, continuous=True)
    job.commit()
    return job.engine.total()
