"""States of the first 40 rows of `stored/1`. Run with release 0.1.0 in an empty folder, this wrote most of them."""

import gzip
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from r2stream import Monitor

FOLDER = Path(__file__).parents[1] / "stored/1"
ROWS = [json.loads(line) for line in (FOLDER / "rows.jsonl").read_text().splitlines()]
HOPPING = {"time": "ts", "by": "model", "window": "5m", "step": "1m"}
FLAGS = [text for name, value in HOPPING.items() for text in (f"--{name}", value)]
CONSUMED_TOPIC, SPARK_TOPIC = "consumed-by-0.1.0", "streamed-by-0.1.0"


def unpack(name, path):
    path.write_bytes(gzip.decompress((FOLDER / f"{name}.db.gz").read_bytes()))
    return path


def lines_of_now(rows):
    """Only windows of the present are judged by alerts."""
    return "".join(json.dumps(row | {"ts": time.time()}) + "\n" for row in rows).encode()


def _command(*arguments, stdin=b""):
    subprocess.run([Path(sys.executable).with_name("r2stream"), *arguments], input=stdin, check=True)


def _write_locally():
    _command(
        "run",
        "-",
        "--drain",
        *FLAGS,
        "--alert",
        "r2<0.9999",
        "--state",
        "firing.db",
        stdin=lines_of_now(ROWS[:40]),
    )
    for name, rows, settings in (
        ("east", ROWS[:20], HOPPING),
        ("west", ROWS[20:40], HOPPING),
        ("counted", ROWS[:40], {"by": "model", "window": 6, "step": 3}),
        ("pruned", ROWS[:40], HOPPING | {"window": "2m", "retain": "2m"}),
    ):
        with Monitor(state=f"{name}.db", **settings) as monitor:
            monitor.update(rows)
    _command("merge", "east.db", "west.db", "--state", "merged.db")
    _command("merge", unpack("state", Path("state.db")), "--state", "merged_join.db")
    for name in ("east.db", "state.db"):
        Path(name).unlink()


def _write_from_topics():
    from r2stream_connectors.spark import write_state
    from tests.support.broker import Broker
    from tests.support.spark import session
    from tests.support.topics import Topics

    with tempfile.TemporaryDirectory() as logs, Broker(Path(logs)) as broker, session("local[1]") as spark:
        for topic in (CONSUMED_TOPIC, SPARK_TOPIC):
            Topics(broker).send(Topics(broker).create(name=topic), ROWS[:40])
        with Monitor(by="model", state="consumed.db") as monitor:
            list(monitor.consume(broker.url(CONSUMED_TOPIC), drain=True))
        source = {"kafka.bootstrap.servers": broker.address, "subscribe": SPARK_TOPIC}
        df = spark.readStream.format("kafka").options(**source, startingOffsets="earliest").load()
        write_state(
            df, "spark.db", "checkpoint", trigger={"availableNow": True}, **HOPPING
        ).awaitTermination()
    shutil.make_archive(str(FOLDER / "spark_checkpoint"), "gztar", base_dir="checkpoint")


if __name__ == "__main__":
    _write_locally()
    _write_from_topics()
    for path in Path().glob("*.db"):
        _command("query", path)  # It fails on a file that is not whole.
        assert not Path(f"{path}-wal").exists() or not Path(f"{path}-wal").stat().st_size
        (FOLDER / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
