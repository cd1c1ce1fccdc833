"""Every window of a Spark DataFrame."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import AccumulatorParam
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import BooleanType, DateType, NumericType

from r2stream.api.windowed import warn_of_unplaced
from r2stream.engine.core import Engine
from r2stream.errors import InputError, python_errors
from r2stream.io.batch import even_batches
from r2stream.query.results import column_name
from r2stream.settings import Settings
from r2stream.stats.keys import pane_keys
from r2stream.stats.panes import NO_PANES, regroup
from r2stream.stats.state import STATE
from r2stream.text.buffers import text_buffers, to_arrow, to_text, values_of
from r2stream.text.durations import Length
from r2stream_connectors.spark.executor import is_from_kafka, prepare, quoted, reduce_partition

_SLICE_STATES = 100_000


class _Warner(AccumulatorParam[dict[str, int]]):
    """A DataFrame is lazy, so the driver hears of rows with no window only as each task ends."""

    def zero(self, value: dict[str, int]) -> dict[str, int]:
        return {}

    def addInPlace(self, value1: dict[str, int], value2: dict[str, int]) -> dict[str, int]:
        warn_of_unplaced(value2)
        return dict(Counter(value1) + Counter(value2))


@python_errors()
def windowed_r2(
    df: DataFrame,
    time: str | None = None,
    window: Length | None = None,
    step: Length | None = None,
    by: Any = None,
    **more: Any,
) -> DataFrame:
    """The arguments and columns of `r2stream.windowed_r2`. The result's rows are in no order."""
    if df.isStreaming:
        raise InputError("for a streaming DataFrame, use r2stream_connectors.spark.write_state")
    from_kafka, types = is_from_kafka(df), {field.name: field.dataType for field in df.schema}
    df, settings = prepare(df, Settings.of(time=time, window=window, step=step, by=by, **more))
    keys = [f"by{index}" for index in range(len(settings.by))]
    state_schema = pa.schema(
        [*((key, pa.string()) for key in keys), ("pane", pa.int64()), ("state", pa.binary())]
    )
    result_schema = from_arrow_schema(Engine(settings, None).results().table(NO_PANES).schema)
    counts = df.sparkSession.sparkContext.accumulator({}, _Warner())

    def to_states(partition: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        engine = reduce_partition(partition, settings, from_kafka=from_kafka, keep_worst=False)
        counts.add(dict(engine.tally.counts))
        panes = engine.take_changes().panes.take()
        for start in range(0, len(panes.keys), _SLICE_STATES):
            part = panes.where(slice(start, start + _SLICE_STATES))
            states = to_text(np.arange(len(part.keys) + 1) * STATE.itemsize, part.states.view(np.uint8))
            names = [values.take(to_arrow(part.segments)) for values in engine.segments.columns()]
            yield pa.record_batch(
                [*names, to_arrow(part.panes), states.cast(pa.binary())], schema=state_schema
            )

    def to_windows(partition: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        engine = Engine(settings, None)
        for records in even_batches(partition):
            segments = engine.segments.encode([records[key] for key in keys], records.num_rows)
            offsets, data = text_buffers(records["state"])
            states = data[offsets[0] : offsets[-1]].copy().view(STATE)
            engine.add_panes(regroup(pane_keys(values_of(records["pane"], np.int64), segments), states))
        for windows in engine.every_window():
            yield from engine.results().table(windows).to_batches()

    # A hopping window needs its segment's neighbouring panes in the same task.
    together = [*keys, "pane"] if settings.steps_per_window == 1 else keys
    states = df.mapInArrow(to_states, from_arrow_schema(state_schema))
    results = (states.repartition(*together) if together else states.repartition(1)).mapInArrow(
        to_windows, result_schema
    )
    typed = [
        field for field in settings.by if isinstance(types.get(field), NumericType | BooleanType | DateType)
    ]
    return results.withColumns(
        {column_name(field): results[quoted(column_name(field))].cast(types[field]) for field in typed}
    )
