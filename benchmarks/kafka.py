"""`r2stream run` on a real broker, which shares the machine, beside other consumers."""

import json
import os
import subprocess
import threading
import time
from functools import partial
from itertools import repeat

import numpy as np
import polars as pl
import psutil
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from benchmarks.harness import COMMAND, WINDOWS, best_of, header, rate, row, selected
from benchmarks.topics import lines, messages, ours, peer, running_broker, send
from tests.support.command import Running, counts
from tests.support.registry import registry, serializer_for

COUNT = 5_000_000
TUNED = {"confluent-kafka + msgspec": "confluent_msgspec", "confluent-kafka + polars": "confluent_polars"}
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


def contest(name, topics, topic, count, peers=TUNED, target=1, flags=(), rows=None):
    runs = {"r2stream": partial(ours, topics, topic, *flags)}
    runs = best_of(
        3, runs | {title: partial(peer, own, topics, count, topic) for title, own in peers.items()}
    )
    for done in runs.values():
        np.testing.assert_allclose(done.stdout, runs["r2stream"].stdout, rtol=1e-6)
    seconds = {title: done.seconds for title, done in runs.items()}
    row(name, rows or count, seconds, target, f", {runs['r2stream'].megabytes:.0f} MB")
    return seconds


def throughput(topics):
    rows = messages(COUNT)
    values, keys = lines(rows), rows["model"].to_list()
    if selected("JSON"):
        clean = contest("5M JSON messages", topics, topic := send(topics, values, keys), COUNT, target=2)
        row("the same, beside msgspec", COUNT, {name: clean[name] for name in list(clean)[:2]}, 2)
        part = send(topics, values[:300_000], keys[:300_000])
        for title, name in (("kafka-python + json + River", "kafka_python_river"), ("Quix Streams", "quix")):
            theirs = peer(name, topics, 300_000, part, whole=False)
            np.testing.assert_allclose(theirs.stdout, ours(topics, part).stdout, rtol=1e-6)
            seconds = {"r2stream": ours(topics, topic).seconds, title: theirs.seconds * COUNT / 300_000}
            row("the same; the peer reads 300k, start-up excluded", COUNT, seconds, 10)
        for name, spoil in (
            ("broken", lambda value: value[:70]),
            ("`NaN`", lambda value: value.replace(b'"y_pred":', b'"y_pred":NaN,"was":')),
        ):
            spoilt = send(
                topics, (value if number % 100 else spoil(value) for number, value in enumerate(values)), keys
            )
            seconds = {
                "r2stream": best_of(3, {"": partial(ours, topics, spoilt)})[""].seconds,
                "r2stream on clean messages": clean["r2stream"],
            }
            row(f"1% {name}", COUNT, seconds, 0.5)
    if selected(name := "5M messages, zstd"):
        contest(name, topics, send(topics, values, keys, compression_type="zstd"), COUNT)
    if selected(name := "1M batches of one record"):
        contest(
            name,
            topics,
            send(topics, values[:1_000_000], keys[:1_000_000], batch_num_messages=1),
            1_000_000,
            target=1.5,
        )
    if selected(name := "100k nested messages of 10 kB"):
        nested = rows[:100_000].select(
            "ts",
            "model",
            features=pl.lit(np.random.default_rng(0).normal(size=1300).round(4).tolist()),
            out=pl.struct("y_true", "y_pred"),
        )
        topic, flags = (
            send(topics, lines(nested), keys[:100_000]),
            ["--y-true", "out.y_true", "--y-pred", "out.y_pred"],
        )
        contest(name, topics, topic, 100_000, {"confluent-kafka + polars": "confluent_nested"}, flags=flags)
    if selected(name := "50M rows as Arrow IPC, 10k a message"):
        parts = (part for seed in range(10) for part in messages(COUNT, seed).drop("id").iter_slices(10_000))
        topic = None
        for chunk in range(10):
            bodies = [
                next(parts).write_ipc_stream(None, compat_level=pl.CompatLevel.oldest()).getvalue()
                for _ in range(500)
            ]
            topic = send(topics, bodies, [str(chunk + number) for number in range(500)], topic)
        contest(
            name, topics, topic, 5000, {"confluent-kafka + polars": "confluent_arrow"}, 1.2, rows=10 * COUNT
        )


def send_with_schema(topics, server, name):
    """With Confluent's serializer. Returns a topic of `COUNT` messages, and one of the first tenth."""
    rows, context = messages(COUNT), SerializationContext("topic", MessageField.VALUE)
    if name == "Avro":
        values = list(map(AvroSerializer(server.client, AVRO), rows.iter_rows(named=True), repeat(context)))
    else:
        kind, write = serializer_for(PROTO, "Row", server.client)
        values = [write(kind(**each), context) for each in rows.iter_rows(named=True)]
    return [send(topics, values[:count], rows["model"][:count]) for count in (COUNT, COUNT // 10)]


def schema_contest(topics, url, name, whole, part, as_json):
    schema, library = (AVRO, "pyruhvro") if name == "Avro" else (PROTO, "ptars")
    stock, to_arrow, own = (
        "confluent-kafka's deserializer",
        f"confluent-kafka + {library}",
        "r2stream on JSON",
    )
    runs = {
        "whole": partial(ours, topics, whole, "--registry", url),
        "part": partial(ours, topics, part, "--registry", url),
        stock: partial(
            peer, f"confluent_{name.lower()}", topics, COUNT // 10, part, schema, url, whole=False
        ),
        to_arrow: partial(peer, f"confluent_{library}", topics, COUNT, whole, schema),
        own: partial(ours, topics, as_json),
    }
    runs = best_of(3, runs)
    for title, alike in ((stock, "part"), (to_arrow, "whole"), (own, "whole")):
        np.testing.assert_allclose(runs[title].stdout, runs[alike].stdout, rtol=1e-6)
    seconds = {title: done.seconds for title, done in runs.items()}
    work = f"5M {name} messages; the peer reads 500k, start-up excluded"
    memory_note = f", {runs['whole'].megabytes:.0f} MB"
    row(work, COUNT, {"r2stream": seconds["whole"], stock: 10 * seconds[stock]}, 8, memory_note)
    for title, target in ((own, 0.5), (to_arrow, 1)):
        row(
            "the same, as whole processes",
            COUNT,
            {"r2stream": seconds["whole"], title: seconds[title]},
            target,
        )
    work = f"500k {name} messages; only the peer's start-up excluded"
    row(work, COUNT // 10, {"r2stream": seconds["part"], stock: seconds[stock]}, 8)


def schemas(topics):
    if names := list(filter(selected, ("Avro", "Protobuf"))):
        rows = messages(COUNT)
        as_json = send(topics, lines(rows), rows["model"])
        with registry(PROTO) as server:
            for name in names:
                schema_contest(topics, server.url, name, *send_with_schema(topics, server, name), as_json)


def latency(topics, state):
    """From handing a message to the producer until a result that counts it is on standard output."""
    os.sync()  # What the earlier benchmarks wrote is no part of this one.
    topic, producer, per_tick = topics.create(4), topics.producer(linger_ms=2), 250
    values = lines(
        messages(per_tick).drop("ts").with_columns(model=pl.format("model-{}", pl.int_range(pl.len()) % 100))
    )
    probes_per_tick = len(range(0, per_tick, 100))
    command = [
        COMMAND,
        "run",
        topics.url(topic),
        "--by",
        "model",
        "--window",
        "1h",
        "--step",
        "1m",
        "--state",
        state,
    ]
    sent_s, seen = [], []

    def listen():
        for line in run.stdout:
            if b'"model-0"' in line:
                seen.append((json.loads(line)["n"], time.monotonic()))

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        threading.Thread(target=listen, daemon=True).start()
        time.sleep(3)
        started_s = time.monotonic()
        for tick in range(200 * 35):
            time.sleep(max(started_s + tick / 200 - time.monotonic(), 0))
            sent_s.append(time.monotonic())
            for number, value in enumerate(values):
                producer.produce(topic, value, partition=number % 4)
            producer.poll(0)
        producer.flush()
        time.sleep(5)
        before = sum(psutil.Process(run.pid).cpu_times()[:2])
        time.sleep(20)
        idle = (sum(psutil.Process(run.pid).cpu_times()[:2]) - before) / 20
        run.terminate()
    totals, seen_s = np.array(seen).T
    first = np.maximum.accumulate(totals).searchsorted(probes_per_tick * (1 + np.arange(len(sent_s))))
    delays_ms = 1000 * (seen_s[first] - sent_s)[200 * 5 :]
    speed = rate(len(sent_s) * per_tick, sent_s[-1] - sent_s[0])
    print(
        f"\nAt {speed}: median {np.median(delays_ms):.0f} ms, p99 {np.quantile(delays_ms, 0.99):.0f} ms."
        f" Idle: {idle:.1%} of a core."
    )


def memory(topics, state):
    topic = None
    for seed in range(10):
        rows = messages(COUNT, seed)
        topic = send(topics, lines(rows), rows["model"], topic, compression_type="lz4")
    peaks = [0] * 5
    with Running(
        "run", topics.url(topic), *WINDOWS, "--state", state, "--out", state.with_suffix(".jsonl")
    ) as run:
        while (read := counts(state).get("rows.read", 0)) < 10 * COUNT:
            fifth = read // (2 * COUNT)
            peaks[fifth] = max(peaks[fifth], psutil.Process(run.process.pid).memory_info().rss // 10**6)
            time.sleep(0.1)
    print(f"\nPeak memory in each 10M of 50M messages: {', '.join(map(str, peaks))} MB.")


if __name__ == "__main__":
    with running_broker() as running:
        header()
        throughput(running)
        schemas(running)
        for section in (latency, memory):
            if selected(section.__name__):
                section(running, running.broker.folder / f"{section.__name__}.db")
