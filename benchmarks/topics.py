"""A broker with filled topics, and runs against them."""

import json
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from benchmarks.harness import COMMAND, WINDOWS, frame, process, uuids
from tests.support.broker import Broker
from tests.support.topics import Topics

PARTITIONS = 4


@contextmanager
def running_broker():
    with tempfile.TemporaryDirectory() as folder, Broker(folder, heap="1g") as broker:
        yield Topics(broker)


def messages(count, seed=0):
    """About 120 bytes each as JSON."""
    rows = frame(count, seed=seed).with_columns(pl.col("ts").dt.epoch("ms") + seed * count)
    return rows.with_columns(uuids(count, seed), pl.col("y_true", "y_pred").round(4))


def lines(rows):
    return rows.write_ndjson().encode().splitlines()


def send(topics, values, keys, topic=None, **config):
    topic = topic or topics.create(PARTITIONS, max_message_bytes=10 << 20)
    producer = topics.producer(**{"linger_ms": 50, "enable.idempotence": False} | config)
    for number, (value, key) in enumerate(zip(values, keys, strict=True)):
        producer.produce(topic, value, key)
        if number % (50_000 if len(value) < 50_000 else 500) == 0:
            producer.flush()
    assert producer.flush(300) == 0
    return topic


def ours(topics, topic, *flags, windows=WINDOWS):
    """A whole `r2stream run --drain` with a new state file. Returns the process and the sum of its R²."""
    with tempfile.TemporaryDirectory() as folder:
        out, state = Path(folder, "out.parquet"), Path(folder, "state.db")
        done = process(
            COMMAND, "run", topics.url(topic), *windows, *flags, "--drain", "--state", state, "--out", out
        )
        return done._replace(stdout=pl.read_parquet(out)["r2"].sum())


def peer(name, topics, count, *arguments, whole=True):
    """Unless `whole`, its start-up and exit are not counted."""
    python = Path(sys.prefix, "quix/bin/python") if name == "quix" else sys.executable
    done = process(python, "-m", "benchmarks.peers", name, topics.broker.address, count, *arguments)
    total, seconds = json.loads(done.stdout)
    return done._replace(stdout=total, seconds=done.seconds if whole else seconds)
