"""Reducing one partition of a DataFrame to panes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from r2stream.engine.core import Engine
from r2stream.errors import InputError, python_errors
from r2stream.io.batch import RECORD_TIME, Batch, Spelling, Wanted, batch_of, even_batches, pick_columns
from r2stream.rows.fields import ROWS
from r2stream.rows.first_look import FirstLook
from r2stream.settings import Settings
from r2stream.text.buffers import text_buffers, to_arrow, valid_of
from r2stream.text.times import TIMES_ONE_BY_ONE
from r2stream_connectors.formats.values import Decoded, ValueDecoder, Values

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


def is_from_kafka(df: DataFrame) -> bool:
    return {"value", "timestamp", *_PLACE} <= set(df.columns)


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def prepare(df: DataFrame, settings: Settings) -> tuple[DataFrame, Settings]:
    """Only the columns that are read, and the settings with their defaults, checked on the driver."""
    if is_from_kafka(df):
        settings = replace(settings, time=settings.time or RECORD_TIME)
    engine = Engine(settings, None)
    if engine.axis.in_rows:
        raise InputError("a DataFrame's rows have no order, so the window must be a time, such as 1h")
    fields = engine.fields(ROWS)
    if is_from_kafka(df):
        return df.select(
            *dict.fromkeys(
                ["value", *_PLACE, *(own for name, own in _ENVELOPE.items() if name in fields.wanted.names)]
            )
        ), engine.settings
    picked = pick_columns(fields.wanted.names, tuple(df.columns))
    for path in fields.settings_by_path:
        if not picked.keys() & set(fields.top_level_names(path)):
            raise fields.missing(path, "the DataFrame", df.columns)
    return df.select(*(quoted(df.columns[index]) for index in sorted(set(picked.values())))), engine.settings


def _message_batch(records: pa.RecordBatch, decoded: Decoded, spelling: Spelling) -> Batch:
    rows = records.drop_columns("value")
    rows = rows if decoded.messages is None else rows.take(to_arrow(decoded.messages))
    envelope = {name: rows[own] for name, own in _ENVELOPE.items() if own in rows.schema.names}
    return Batch(
        size=rows.num_rows,
        columns=decoded.columns | envelope,
        origin="the topic",
        place=lambda row: "{}[{}] offset {}".format(*(rows[name][row] for name in _PLACE)),
        raw=decoded.raw,
        names=decoded.names,
        has_schema=False,
        faults=decoded.faults,
        spelling=spelling,
    )


def _batches(
    partition: Iterator[pa.RecordBatch], wanted: Wanted, *, from_kafka: bool, resumed: bool
) -> Iterator[Batch]:
    spelling, first_row = Spelling(may_stop=not from_kafka), 0
    decoder = ValueDecoder(wanted.names)
    for records in even_batches(partition):
        if from_kafka:
            (offsets, data), valid = text_buffers(records["value"]), valid_of(records["value"])
            values = Values(
                data if len(data) else np.zeros(1, np.uint8),
                *(np.where(valid, edge, -1) for edge in (offsets[:-1], offsets[1:])),
            )
            yield from (_message_batch(records, decoded, spelling) for decoded in decoder.decode(values))
        else:
            if resumed or (first_row == 0 and records.num_rows < _TELLING_ROWS):
                spelling.settled |= TIMES_ONE_BY_ONE
            yield batch_of(records, wanted, "a partition", first_row, spelling)
        first_row += records.num_rows


@python_errors()
def reduce_partition(
    partition: Iterator[pa.RecordBatch],
    settings: Settings,
    *,
    from_kafka: bool,
    keep_worst: bool,
    resumed: bool = False,
) -> Engine:
    """On one thread: Spark runs a task for each core. `resumed` says that a stream has counted rows."""
    engine = Engine(settings, None, browsable=keep_worst)
    fields = engine.fields(ROWS)
    look = FirstLook(fields, resumed=not from_kafka)
    for batch in _batches(partition, fields.wanted, from_kafka=from_kafka, resumed=resumed):
        prepared = engine.prepare(fields, batch)
        look.see(prepared.rows, engine.apply(prepared, now_us=0), continuous=True)
    return engine
