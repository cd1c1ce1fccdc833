"""Scaling out on Spark. Executors run the same pane code as one process does, and only states move."""

from r2stream_connectors.spark.batch import windowed_r2
from r2stream_connectors.spark.streaming import write_state

__all__ = ["windowed_r2", "write_state"]
