"""The label join, on a real broker."""

import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import WINDOWS, best_of, header, process, row, selected
from benchmarks.topics import lines, messages, ours, peer, running_broker, send

PAIRS = 2_000_000
FLINK = Path(__file__).parents[2] / "shared/peers/flink"
JOIN = ["--id", "id", "--label-time", "at", "--max-delay", "14d"]


def send_pairs(topics, rows, label_time="at"):
    """Keyed by id, with each label up to ten minutes late."""
    delays = np.random.default_rng(0).integers(1, 600_000, len(rows))
    labels = rows.select("id", "y_true", at=pl.col("ts") + delays).sort("at")
    labels = labels.rename({"at": label_time})
    return [send(topics, lines(side), side["id"]) for side in (rows.drop("y_true"), labels)]


def beside_quix(topics):
    whole, part = (send_pairs(topics, messages(count)) for count in (PAIRS, 200_000))
    theirs = peer("quix", topics, 200_000, *part, whole=False)
    np.testing.assert_allclose(
        theirs.stdout, ours(topics, part[0], "--labels", topics.url(part[1]), *JOIN).stdout
    )
    done = best_of(3, {"": partial(ours, topics, whole[0], "--labels", topics.url(whole[1]), *JOIN)})[""]
    seconds = {"r2stream": done.seconds, "Quix Streams `join_asof`": theirs.seconds * PAIRS / 200_000}
    row("2M pairs; the peer joins 200k, start-up excluded", PAIRS, seconds, 10)


def beside_flink(topics):
    """The peer's job is outside the project. It makes hourly windows twice in one JVM, and the second is timed."""
    if not FLINK.is_dir():
        return
    folder, hourly = Path(shutil.copytree(FLINK, topics.broker.folder / "flink")), [*WINDOWS[:-1], "1h"]
    for command in ("mvn -q dependency:copy-dependencies -DoutputDirectory=lib", "javac -cp lib/* Job.java"):
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    names = send_pairs(topics, messages(PAIRS), label_time="ts")
    java = ["java", "-Xmx6g", "-XX:+UseParallelGC", "-cp", f"{folder}:{folder}/lib/*", "Job"]
    *_, pairs, seconds = process(*java, "join", topics.broker.address, *names, "hashmap").stdout.split()
    assert int(pairs) == PAIRS
    flags = ["--labels", topics.url(names[1]), "--id", "id", "--label-time", "ts", "--max-delay", "14d"]
    done = best_of(3, {"": partial(ours, topics, names[0], *flags, windows=hourly)})[""]
    times = {"r2stream": done.seconds, "Flink SQL's interval join": float(seconds)}
    row("2M pairs; the peer is warm, on its heap and keeps no checkpoint", PAIRS, times, 15)


if __name__ == "__main__":
    with running_broker() as running:
        header()
        for section in (beside_quix, beside_flink):
            if selected(section.__name__):
                section(running)
