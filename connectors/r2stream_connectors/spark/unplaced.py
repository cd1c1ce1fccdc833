"""Warning of rows that are in no window. A DataFrame is lazy, so the caller hears of them only as it is computed."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
from pyspark import AccumulatorParam
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema

from r2stream.rows.counts import Counts
from r2stream.rows.rejects import warn_of_unplaced
from r2stream_connectors.spark.executor import is_remote, mapped

type Batches = Iterator[pa.RecordBatch]
type Reduce = Callable[[Batches], tuple[Batches, Counts]]


class _Warner(AccumulatorParam[Counts]):
    def zero(self, value: Counts) -> Counts:
        return Counts()

    def addInPlace(self, value1: Counts, value2: Counts) -> Counts:
        warn_of_unplaced(value2)
        value1.add(value2)
        return value1


def _with_accumulator(df: DataFrame, reduce: Reduce, schema: pa.Schema) -> DataFrame:
    total = df.sparkSession.sparkContext.accumulator(Counts(), _Warner())

    def to_states(partition: Batches) -> Batches:
        states, counts = reduce(partition)
        total.add(counts)
        yield from states

    return mapped(df, to_states, from_arrow_schema(schema))


class _WarningMetrics(dict[str, Any]):
    """An observation has no callback, but the client updates its result after each action."""

    def update(self, metrics: Any) -> None:  # type: ignore[override]
        super().update(metrics)
        total = Counts()
        for line in metrics["counts"].splitlines():
            total.add(Counts(json.loads(line)))
        warn_of_unplaced(total)


def _with_observation(df: DataFrame, reduce: Reduce, schema: pa.Schema) -> DataFrame:
    """Spark Connect has no accumulators. So a task's counts travel as a row with no pane."""
    # These need gRPC. Those of `pyspark.sql` go by the process's mode, and not by the DataFrame.
    from pyspark.sql.connect import functions as F
    from pyspark.sql.connect.observation import Observation

    def to_states(partition: Batches) -> Batches:
        states, counts = reduce(partition)
        yield from states
        if counts.rejected():
            yield pa.RecordBatch.from_pylist([{"state": json.dumps(counts.named()).encode()}], schema)

    observation: Any = Observation()
    is_counts = F.col("pane").isNull()
    lines = F.concat_ws("\n", F.collect_list(F.when(is_counts, F.col("state").cast("string"))))
    states = mapped(df, to_states, from_arrow_schema(schema)).observe(observation, lines.alias("counts"))
    observation._result = _WarningMetrics()
    return states.where(~is_counts)


def mapped_with_warnings(df: DataFrame, reduce: Reduce, schema: pa.Schema) -> DataFrame:
    """Each partition's packed states."""
    return (_with_observation if is_remote(df) else _with_accumulator)(df, reduce, schema)
