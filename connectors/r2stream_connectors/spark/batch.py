"""Every window of a Spark DataFrame."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import BooleanType, DateType, NumericType

from r2stream.errors import InputError, python_errors
from r2stream.io import even_batches
from r2stream.query.results import column_name
from r2stream.rows.counts import Counts
from r2stream.rows.shipping import packed, pane_schema, unpacked
from r2stream.run.job import Job
from r2stream.text.durations import Length
from r2stream_connectors.spark import executor
from r2stream_connectors.spark.unplaced import mapped_with_warnings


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
    from_kafka, types = executor.is_from_kafka(df), {field.name: field.dataType for field in df.schema}
    given = executor.with_default_time(df, {"time": time, "window": window, "step": step, "by": by, **more})
    with Job.opened(given) as driver:
        df, settings = executor.narrowed(df, driver), driver.settings
        state_schema = pane_schema(driver.reducer.segments)
        result_schema = from_arrow_schema(driver.results().whole_table([]).schema)
    keys = state_schema.names[: len(settings.by)]

    def to_states(partition: Iterator[pa.RecordBatch]) -> tuple[Iterator[pa.RecordBatch], Counts]:
        job = Job(settings)
        delta = executor.reduce_partition(partition, job, from_kafka=from_kafka)
        return packed(delta, job.reducer.segments), delta.counts

    def to_windows(partition: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        job = Job(settings)
        for records in even_batches(partition):
            job.engine.apply(unpacked(records, job.reducer.segments))
        for windows in job.engine.every_window():
            yield from job.results().table(windows).to_batches()

    # A hopping window needs its segment's neighbouring panes in the same task.
    together = [*keys, "pane"] if settings.steps_per_window == 1 else keys
    states = mapped_with_warnings(df, to_states, state_schema)
    states = states.repartition(*together) if together else states.repartition(1)
    results = states.mapInArrow(to_windows, result_schema)
    kinds = NumericType | BooleanType | DateType
    typed = {column_name(field): types[field] for field in settings.by if isinstance(types.get(field), kinds)}
    casts = {name: results[executor.quoted(name)].cast(kind) for name, kind in typed.items()}
    return results.withColumns(casts) if casts else results  # Spark Connect wants at least one.
