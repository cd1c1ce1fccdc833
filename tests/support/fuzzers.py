"""Seeded fuzzers for our own parsers: `python -m tests.support.fuzzers NAME ROUNDS SEED`.

Each passes if its input is read or refused with one of our errors. Run them with NUMBA_BOUNDSCHECK=1.
"""

import json
import logging
import random
import shutil
import sqlite3
import struct
import sys
import tempfile
import threading
import warnings
import zlib
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import cramjam
import msgspec
import numpy as np
import pyarrow as pa
from crc32c import crc32c
from google.protobuf.message import DecodeError
from kafka import TopicPartition
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecordBatchBuilder

from r2stream import DecayedR2, InputError, Monitor, OnlineR2, RollingR2, StateError, windowed_r2
from r2stream.io import PlainReader
from r2stream.io.batch import Spelling
from r2stream.rows.counts import ROWS
from r2stream.run.job import Job
from r2stream.settings import Settings
from r2stream.text.durations import parse_span
from r2stream_connectors.files import FileOptions
from r2stream_connectors.files.source import FileSource
from r2stream_connectors.formats.keys import KeyDecoder
from r2stream_connectors.formats.values import ValueDecoder
from r2stream_connectors.kafka import wire
from r2stream_connectors.kafka.batches import _NOTE, Unpacker
from r2stream_connectors.kafka.messages import batches_of
from r2stream_connectors.kafka.seam import Fetched
from tests.support.avro_cases import avro_case
from tests.support.oracle import stream
from tests.support.protobuf_cases import SCHEMAS, protobuf_case

RECORDS = stream(12)
TOKENS = [
    *(bytes([byte]) for byte in b'\0\xff\x7f\x80"\\,;\n\r {}[]:-+.e9'),
    *(b"\xff" * 9, b"\\u", b"\\ud83d", b"9" * 30, b"1e999", b"NaN", b"null", b"[" * 70, b"T08:", b"+01:"),
]


def mutated(rng, data, *, same_length=False):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, new = rng.randrange(len(data) + 1), rng.choice([rng.choice(TOKENS), rng.randbytes(1)])
        if same_length:
            data[at : at + len(new)] = new[: len(data) - at]
        else:
            data[at : at + rng.choice([0, 1, len(new), 8, len(data)])] = rng.choice([new, b""])
    return bytes(data)


def _batch(rng):
    builder = DefaultRecordBatchBuilder(2, rng.choice([0, 0, 0, 0, 1, 2, 3, 4]), False, -1, -1, -1, 1 << 20)
    for offset, record in enumerate(RECORDS[: rng.randrange(1, 5)]):
        builder.append(offset, 1000 + offset, b"key", json.dumps(record).encode(), [("id", b"7")])
    return bytes(builder.build())


def _last_snappy_block(data):
    with suppress(cramjam.DecompressionError):
        return bytes(cramjam.snappy.decompress_raw(data[data.index(b"SNAPPY") + 19 :]))
    return b""


def _unpacked(data):
    """By kafka-python. Where that cannot be done, we must have given only our note that says so."""
    batch = MemoryRecords(bytes(data)).next_batch()
    try:
        batch._maybe_uncompress()
    except Exception:
        # We also read a snappy block whose stated length runs past the end, if the block itself is whole.
        return _NOTE + (_last_snappy_block(data) if b"SNAPPY" in data else b"")
    return batch._buffer


def record_batches(rng):
    """With the checksum put right, so that the damage reaches the walker."""
    job = Job(Settings.of(time="ts", by=["model", "kafka:key", "kafka:header.id"]))
    fields, losses, partition = job.reducer.fields(ROWS), [], TopicPartition("t", 0)
    unpacker = Unpacker(["id"], lambda *loss: losses.append(loss))
    decoder = ValueDecoder(fields.wanted.names)
    while True:
        losses.clear()
        data = bytearray(mutated(rng, _batch(rng), same_length=rng.random() < 0.7))
        if len(data) > wire.CRC_FROM and rng.random() < 0.9:
            data[8:12], data[17:21] = (len(data) - 12).to_bytes(4), crc32c(data[wire.CRC_FROM :]).to_bytes(4)
        buffer, values = np.frombuffer(bytes(data), np.uint8), []
        batches = wire.scan_batches(buffer)
        if batches is None or not len(batches):
            yield "refused"
            continue
        for run in unpacker.runs(partition, Fetched(buffer, batches, 0, [(-1, 0)] * (rng.random() < 0.1))):
            records = unpacker.records([run], [2**63 - 1])
            spans = records.table[wire.VALUE : wire.VALUE + 2].T
            values += [None if start < 0 else records.data[start:stop].tobytes() for start, stop in spans]
            decoded = batches_of(
                records, decoder, KeyDecoder((), None), fields.wanted, "t", Spelling(may_stop=False)
            )
            for batch in decoded if values else ():
                job.count(job.reducer.prepare(fields, batch))
        try:
            stock = [each.value for each in MemoryRecords(bytes(data)).next_batch() if each.offset >= 0]
        except Exception:
            # It also refuses damage that spares the values, such as a header's name that is not UTF-8.
            assert all(value is None or value in _unpacked(data) for value in values), data
        else:
            assert not values or values == stock, data
        yield "refused" if losses else "read"


def field_paths(rng):
    nested = {"a": [{"b": [1.5, 2], "c": {"d": "3"}}], "e.f": 2, "g": '{"h": [[1], [2]]}'}
    columns = {name: [value, None, value] for name, value in nested.items()} | {"y_true": [1, 2, 3]}
    columns["j"] = [json.dumps(nested), "{", None]
    columns["m"] = pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int64()))
    table = pa.table(columns)
    steps = [
        *(f".{name}" for name in "abcdgh"),
        "[0]",
        "[1]",
        "[*]",
        '["e.f"]',
        "|a",
        "+y_true",
        "|j",
        "|y_true",
        "[999999999]",
    ]
    while True:
        path = rng.choice("agjm") + "".join(rng.choices(steps, k=rng.choice([0, 1, 2, 3, 4, 70])))
        path = mutated(rng, path.encode()).decode(errors="replace") if rng.random() < 0.3 else path
        role = rng.choice(["y_pred", "y_pred", "by", "time", "weight", "where"])
        more = rng.choice([{}, {}, {"outputs": "a,b"}, {"decimal": ","}, {"time_format": "%Y%m"}])
        try:
            windowed_r2(table, **{"y_pred": "y_true", role: f"{path}=1" if role == "where" else path}, **more)
            yield "read"
        except InputError:
            yield "refused"


def durations(rng):
    while True:
        text = mutated(rng, rng.choice([b"1h30m", b"1000", b"1.5 days", b"250ms", b"2w"])).decode(
            errors="replace"
        )
        try:
            span = parse_span(text, "window")
        except InputError:
            yield "refused"
        else:
            assert span.amount > 0 and parse_span(str(span), "window") == span, text
            yield "read"


def accumulators(rng):
    """With the checksum put right. Whatever loads must go on working."""
    makers = [
        OnlineR2,
        lambda: RollingR2(5),
        lambda: RollingR2(period="5s"),
        lambda: DecayedR2(3),
        lambda: DecayedR2("5s"),
    ]
    while True:
        original, shape = rng.choice(makers)(), rng.choice([(8,), (8, 2)])
        values = np.arange(np.prod(shape), dtype=float).reshape(shape)
        original.update_many(values, values + 1, t=np.arange(8))
        head, body = original.to_bytes()[:6], original.to_bytes()[10:]
        if rng.random() < 0.5:
            body = mutated(rng, body, same_length=rng.random() < 0.7)
        else:
            kind, settings, dumps, _ = msgspec.msgpack.decode(body)
            floats = np.frombuffer(dumps[0]).copy()
            floats[rng.choices(range(len(floats)), k=3)] = rng.choices(
                [np.nan, np.inf, -np.inf, -1, 1e300], k=3
            )
            body = msgspec.msgpack.encode(
                (kind, settings, [floats.tobytes(), *dumps[1:]][: rng.choice([0, 2, 2, 2])])
            )
        try:
            loaded = type(original).from_bytes(head + struct.pack("<I", zlib.crc32(body)) + body)
            loaded.update(values[0], values[1], t=9)
            loaded.update_many(values, values, t=np.arange(8))
            loaded.get(), loaded.report(), loaded.merge(loaded).get()
            yield "read"
        except InputError:
            yield "refused"


def state_files(rng):
    """One stored value is damaged. That must be noticed, or make no difference."""
    rows = [record | {"id": number} for number, record in enumerate(RECORDS)]

    def resumed(path):
        with Monitor("ts", "5m", "1m", "model", path, id="id", max_delay="1h") as monitor:
            monitor.add_predictions(rows[:8]), monitor.add_labels(rows[4:])
            return str(monitor.query("5m").to_pylist())

    with tempfile.TemporaryDirectory() as folder:
        resumed(whole := Path(folder, "whole.db"))
        expected = resumed(shutil.copy(whole, Path(folder, "copy.db")))
        while True:
            table, column = rng.choice(
                [("notes", "value"), ("segments", "name"), ("panes", "data"), ("kept", "data")]
            )
            with closing(sqlite3.connect(path := shutil.copy(whole, Path(folder, "copy.db")))) as sql, sql:
                (old,) = rng.choice(sql.execute(f"SELECT {column} FROM {table}").fetchall())
                sql.execute(f"UPDATE {table} SET {column} = ? WHERE {column} = ?", (mutated(rng, old), old))
            try:
                assert resumed(path) == expected, (table, old)
                yield "read"
            except StateError:
                yield "refused"


def text_files(rng):
    times = ["2026-03-02T08:00:00.123+01:00", "2 Mar 2026 8:00 PM", "1700000040.5", "13/02/2026 08:00"]
    times += ["2026-03-02 23:00 - 2026-03-02 24:00", "1700000040,5"]
    samples = [
        "".join(
            f"{json.dumps(record | {'ts': time, 'model': 'é😀'})}\n"
            for record, time in zip(RECORDS, times, strict=False)
        ),
        json.dumps(RECORDS[:3]),
        "ts,model,y_true,y_pred\n" + "".join(f'"{time}","a ""b""",1.25e2,"1,234.5"\r\n' for time in times),
        "Title\n\nts;model;y_true;y_pred\n" + "".join(f"{time};a;-1,25;1.234,5\n" for time in times),
    ]
    with tempfile.TemporaryDirectory() as folder:
        while True:
            (path := Path(folder, "rows")).write_bytes(mutated(rng, rng.choice(samples).encode()))
            job = Job(Settings.of(time="ts", by="model", window="1h"))
            fields, outcome = job.reducer.fields(ROWS), "refused"
            with suppress(InputError):
                for piece in FileSource([str(path)], FileOptions()).read(
                    PlainReader(fields.wanted), None, threading.Event()
                ):
                    for batch in piece.decode() if piece.decode else ():
                        job.count(job.reducer.prepare(fields, batch))
                job.results().whole_table(job.engine.every_window())
                outcome = "read"
            yield outcome


def _damaged(rng, case):
    """Each body and our reading of it. The neighbours, which are whole, must not suffer."""
    whole = [case.make() for _ in range(10)]
    bodies = [mutated(rng, body, same_length=rng.random() < 0.7) for body in whole * 4]
    bodies += [body[: rng.randrange(len(body) + 1)] for body in whole]
    found = case.read([each for body in bodies for each in (whole[0], body)])
    assert found[::2] == [case.oracle(whole[0])] * len(bodies)
    return zip(bodies, found[1::2], strict=True)


def avro_messages(rng):
    """fastavro is not asked about what we refuse: it takes a negative index, and a hostile count keeps it for ever."""
    while True:
        for body, record in _damaged(rng, case := avro_case(rng)):
            assert record is None or record == case.oracle(body), body
            yield "refused" if record is None else "read"


def protobuf_messages(rng):
    while True:
        for body, record in _damaged(rng, case := protobuf_case(rng, rng.choice(list(SCHEMAS)))):
            try:
                assert record == case.oracle(body), body
            except DecodeError:
                assert record is None, body
            except (
                UnicodeDecodeError
            ):  # The runtime takes such a key of a proto2 map, but cannot give it back.
                assert record is not None, body
            yield "refused" if record is None else "read"


FUZZERS = {
    each.__name__: each
    for each in (
        record_batches,
        field_paths,
        durations,
        accumulators,
        state_files,
        text_files,
        avro_messages,
        protobuf_messages,
    )
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    name, rounds, seed = sys.argv[1:]
    outcomes = FUZZERS[name](random.Random(int(seed)))
    print(json.dumps(Counter(next(outcomes) for _ in range(int(rounds)))))
