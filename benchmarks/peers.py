"""Other ways to score a topic, each in its best form: `python -m benchmarks.peers NAME ADDRESS COUNT TOPIC...`.

Each prints the sum of its one-minute windows' R², and the seconds from its first message to its last.
"""

import json
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from operator import attrgetter, itemgetter
from pathlib import Path

LIBRDKAFKA = {"fetch.queue.backoff.ms": 5, "queued.min.messages": 500_000, "fetch.wait.max.ms": 10}
started = []


def batches(address, count, topic, most=10_000):
    from confluent_kafka import Consumer, Message, TopicPartition

    consumer = Consumer(
        {"bootstrap.servers": address, "group.id": "peer", "enable.auto.commit": False} | LIBRDKAFKA
    )
    partitions = consumer.list_topics(topic).topics[topic].partitions
    consumer.assign([TopicPartition(topic, number, 0) for number in partitions])
    while count:
        values = list(map(Message.value, consumer.consume(min(count, most), 1)))
        started.append(time.perf_counter())
        count -= len(values)
        yield values


def vectorised(frames):
    """Sums by pane, in polars."""
    import polars as pl

    y, p = pl.col("y_true"), pl.col("y_pred")
    sums = {"n": pl.len(), "y": y.sum(), "yy": (y * y).sum(), "ee": ((y - p) ** 2).sum()}
    parts = [frame.lazy().group_by("model", pl.col("ts") // 60_000).agg(**sums).collect() for frame in frames]
    n, y, yy, ee = map(pl.col, sums)
    return pl.concat(parts).group_by("model", "ts").sum().select((1 - ee / (yy - y * y / n)).sum()).item()


def frame_of(rows, getter=attrgetter):
    import polars as pl

    return pl.DataFrame({name: list(map(getter(name), rows)) for name in ("model", "ts", "y_true", "y_pred")})


def confluent_msgspec(*source):
    import msgspec

    fields = [("model", str), ("ts", int), ("y_true", float), ("y_pred", float)]
    decoder = msgspec.json.Decoder(msgspec.defstruct("Row", fields, gc=False))
    return vectorised(frame_of(decoder.decode_lines(b"\n".join(values))) for values in batches(*source))


def confluent_polars(*source):
    import polars as pl

    schema = {"model": pl.String, "ts": pl.Int64, "y_true": pl.Float64, "y_pred": pl.Float64}
    return vectorised(pl.read_ndjson(b"\n".join(values), schema=schema) for values in batches(*source))


def confluent_nested(*source):
    import polars as pl

    inner = pl.Struct({"y_true": pl.Float64, "y_pred": pl.Float64})
    schema = {"model": pl.String, "ts": pl.Int64, "out": inner}
    return vectorised(
        pl.read_ndjson(b"\n".join(values), schema=schema).unnest("out") for values in batches(*source)
    )


def confluent_arrow(*source):
    import polars as pl

    return vectorised(
        pl.concat(map(pl.read_ipc_stream, values)) for values in batches(*source, most=20) if values
    )


def deserialized(read, getter, address, count, topic):
    from confluent_kafka.serialization import MessageField, SerializationContext

    context = SerializationContext(topic, MessageField.VALUE)
    return vectorised(
        frame_of([read(value, context) for value in values], getter)
        for values in batches(address, count, topic)
    )


def confluent_avro(address, count, topic, _schema, url):
    from confluent_kafka.schema_registry import SchemaRegistryClient, avro

    read = avro.AvroDeserializer(SchemaRegistryClient({"url": url}))
    return deserialized(read, itemgetter, address, count, topic)


def confluent_protobuf(address, count, topic, schema, _url):
    from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer

    from tests.support.registry import serializer_for

    read = ProtobufDeserializer(serializer_for(schema, "Row", None)[0])
    return deserialized(read, attrgetter, address, count, topic)


def confluent_pyruhvro(address, count, topic, schema):
    """This and the next are handed the schema, and skip each frame unread."""
    import polars as pl
    from pyruhvro import deserialize_array

    return vectorised(
        pl.from_arrow(deserialize_array([value[5:] for value in values], schema))
        for values in batches(address, count, topic)
        if values
    )


def confluent_ptars(address, count, topic, schema):
    import polars as pl
    from google.protobuf import descriptor_pb2, descriptor_pool
    from grpc_tools import protoc
    from ptars import HandlerPool

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "row.proto").write_text(schema)
        protoc.main(["protoc", f"-I{folder}", f"-o{folder}/out", "row.proto"])
        (file,) = descriptor_pb2.FileDescriptorSet.FromString(Path(folder, "out").read_bytes()).file
    file = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    handler = HandlerPool([file]).get_for_message(file.message_types_by_name["Row"])
    return vectorised(
        pl.from_arrow(handler.list_to_record_batch([value[6:] for value in values]))
        for values in batches(address, count, topic)
        if values
    )


def kafka_python_river(address, count, topic):
    from kafka import KafkaConsumer
    from river.metrics import R2

    windows = defaultdict(R2)
    consumer = KafkaConsumer(topic, bootstrap_servers=address, auto_offset_reset="earliest", check_crcs=False)
    while count:
        for records in consumer.poll(1000, max_records=10_000).values():
            started.append(time.perf_counter())
            count -= len(records)
            for record in records:
                row = json.loads(record.value)
                windows[row["model"], row["ts"] // 60_000].update(row["y_true"], row["y_pred"])
    return sum(metric.get() for metric in windows.values())


def quix(address, count, topic, labels=None):
    """Without changelog topics. Messages are keyed by model, or in a join by id, so nothing is repartitioned."""
    from quixstreams import Application

    seen, windows = [0], defaultdict(lambda: (0, 0.0, 0.0, 0.0))

    def add(sums, row):
        y, error = row["y_true"], row["y_true"] - row["y_pred"]
        return sums[0] + 1, sums[1] + y, sums[2] + y * y, sums[3] + error * error

    def keep(key, sums):
        windows[key] = sums
        seen[0] += 1
        if seen[0] in (1, count):
            started.append(time.perf_counter())
        if seen[0] == count:
            app.stop()

    with tempfile.TemporaryDirectory() as folder:
        options = {"auto_offset_reset": "earliest", "use_changelog_topics": False, "loglevel": "ERROR"}
        app = Application(address, consumer_group=uuid.uuid4().hex, state_dir=folder, **options)
        rows = app.dataframe(app.topic(topic, timestamp_extractor=lambda row, *_: row["ts"]))
        if labels:
            outcomes = app.dataframe(app.topic(labels, timestamp_extractor=lambda row, *_: row["at"]))
            pairs = outcomes.join_asof(rows, on_merge="keep-left")
            pairs.update(lambda row: keep(key := (row["model"], row["ts"] // 60_000), add(windows[key], row)))
        else:
            sums = (
                rows.tumbling_window(60_000).reduce(add, lambda row: add((0, 0.0, 0.0, 0.0), row)).current()
            )
            sums.update(lambda window, key, *_: keep((key, window["start"]), window["value"]), metadata=True)
        app.run(collect=False)
    total = sum(1 - ee / (yy - y * y / n) for n, y, yy, ee in windows.values())
    return total, started[-1] - started[0]


if __name__ == "__main__":
    name, address, count, *more = sys.argv[1:]
    found = globals()[name](address, int(count), *more)
    print(json.dumps(found if isinstance(found, tuple) else (found, time.perf_counter() - started[0])))
