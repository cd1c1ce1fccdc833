"""Scaling out on Spark. Executors run the same pane code as one process does, and only states move."""

from importlib.util import find_spec

if not find_spec("pyspark"):
    raise ModuleNotFoundError("this needs PySpark. Install the extra: r2stream[spark]", name="pyspark")

from r2stream_connectors.spark.batch import windowed_r2
from r2stream_connectors.spark.streaming import write_state

__all__ = ["windowed_r2", "write_state"]
