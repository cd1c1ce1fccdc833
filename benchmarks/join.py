"""The label join, and Avro and Protobuf, on a real broker."""

import json
import shutil
from functools import partial

import numpy as np
import polars as pl
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from benchmarks.harness import COMMAND, WINDOWS, best_of, header, process, row, selected
from benchmarks.topics import lines, messages, ours, peer, running_broker, send
from tests.support.registry import registry, serializer_for

PAIRS = 2_000_000
JOIN = ["--id", "id", "--label-time", "at", "--max-delay", "14d"]
FIELDS = {"id": "string", "model": "string", "ts": "long", "y_true": "double", "y_pred": "double"}
AVRO = json.dumps(
    {
        "type": "record",
        "name": "Row",
        "fields": [{"name": name, "type": kind} for name, kind in FIELDS.items()],
    }
)
PROTO = """syntax = "proto3";
message Row { string id = 1; string model = 2; int64 ts = 3; double y_true = 4; double y_pred = 5; }"""


def send_pairs(topics, rows, names=(None, None)):
    """Keyed by id, with each label up to ten minutes late."""
    delays = np.random.default_rng(0).integers(1, 600_000, len(rows))
    labels = rows.select("id", "y_true", at=pl.col("ts") + delays).sort("at")
    return [
        send(topics, lines(side), side["id"], name)
        for side, name in zip((rows.drop("y_true"), labels), names, strict=True)
    ]


def beside_quix(topics):
    whole, part = (send_pairs(topics, messages(count)) for count in (PAIRS, 200_000))
    theirs = peer("quix", topics, 200_000, *part, whole=False)
    np.testing.assert_allclose(
        theirs.stdout, ours(topics, part[0], "--labels", topics.url(part[1]), *JOIN).stdout
    )
    done = best_of(3, {"": partial(ours, topics, whole[0], "--labels", topics.url(whole[1]), *JOIN)})[""]
    seconds = {"r2stream": done.seconds, "Quix Streams `join_asof`": theirs.seconds * PAIRS / 200_000}
    row("2M pairs; the peer joins 200k, start-up excluded", PAIRS, seconds, 10)


def with_20m_waiting(topics):
    folder, names = topics.broker.folder, [topics.create(4) for _ in range(2)]
    command = [
        COMMAND,
        "run",
        topics.url(names[0]),
        "--labels",
        topics.url(names[1]),
        *WINDOWS,
        *JOIN,
        "--drain",
    ]
    command += ["--out", topics.url(topics.create()), "--state"]

    def from_copy(name):
        return process(*command, shutil.copy(folder / name, folder / "copy.db"))

    for seed in range(10):
        rows = messages(PAIRS, seed)
        send(topics, lines(rows.drop("y_true")), rows["id"], names[0], compression_type="lz4")
    filling = process(*command, folder / "full.db")
    process(*command, folder / "empty.db", "--start", "latest")
    restarts = best_of(2, {name: partial(from_copy, name) for name in ("full.db", "empty.db")})
    send_pairs(topics, messages(PAIRS, 10), names)
    runs = best_of(2, {name: partial(from_copy, name) for name in restarts})
    busy = [runs[name].seconds - restarts[name].seconds for name in runs]
    note = f"; {filling.megabytes:,.0f} MB on reaching 20M, {runs['full.db'].megabytes:,.0f} MB after"
    note += f"; restart {restarts['full.db'].seconds:.1f} s"
    row(
        "2M pairs with 20M predictions waiting, less the restart",
        PAIRS,
        dict(zip(("r2stream", "r2stream with none waiting"), busy, strict=True)),
        0.5,
        note,
    )


def schemas(topics):
    rows, context = messages(500_000), SerializationContext("topic", MessageField.VALUE)
    with registry(PROTO) as server:
        kind, proto = serializer_for(PROTO, "Row", server.client)
        writers = {
            "Avro": AvroSerializer(server.client, AVRO),
            "Protobuf": lambda each, to: proto(kind(**each), to),
        }
        for name, write in writers.items():
            topic = send(topics, (write(each, context) for each in rows.iter_rows(named=True)), rows["model"])
            theirs = partial(
                peer,
                "confluent_schemas",
                topics,
                len(rows),
                topic,
                "avro" if name == "Avro" else PROTO,
                server.url,
                whole=False,
            )
            runs = best_of(
                2,
                {
                    "r2stream": partial(ours, topics, topic, "--registry", server.url),
                    "confluent-kafka": theirs,
                },
            )
            np.testing.assert_allclose(*(done.stdout for done in runs.values()))
            row(
                f"500k {name} messages; the peer's start-up excluded",
                len(rows),
                {name: done.seconds for name, done in runs.items()},
            )


if __name__ == "__main__":
    with running_broker() as running:
        header()
        for section in (beside_quix, with_20m_waiting, schemas):
            if selected(section.__name__):
                section(running)
