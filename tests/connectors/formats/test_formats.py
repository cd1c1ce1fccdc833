"""Avro, Protobuf and Arrow messages, and the Schema Registry."""

import json
import random
import sys
import threading
from decimal import Decimal
from functools import partial
from io import BytesIO

import fastavro
import numpy as np
import pyarrow as pa
import pytest
from confluent_kafka.schema_registry import header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.common.protobuf import decimal_to_protobuf
from confluent_kafka.serialization import MessageField, SerializationContext

from r2stream.errors import ConnectorError, InputError
from r2stream.io import EVERY_FIELD
from r2stream.rows.counts import ROWS
from r2stream.run.job import Job
from r2stream.settings import Settings
from r2stream_connectors.formats.frames import Envelope, find_frames
from r2stream_connectors.formats.values import ValueDecoder
from r2stream_connectors.kafka import troubles
from tests.support.binary_cases import values_of
from tests.support.command import r2stream
from tests.support.oracle import assert_windows, by_window, stream, windows_of
from tests.support.reader import Reader
from tests.support.registry import registry, serializer_for

RECORDS = stream(200)
HOPPING = ["--time", "ts", "--by", "model", "--window", "5m", "--step", "1m", "--drain"]


def avro_schema(*more):
    types = {"model": "string", "ts": "long", "y_true": ["null", "double"], "y_pred": "double"}
    fields = [*more, *({"name": name, "type": kind} for name, kind in types.items())]
    return json.dumps({"type": "record", "name": "Row", "fields": fields})


PROTO = """syntax = "proto3";
import "google/protobuf/timestamp.proto";
message Other { int32 unused = 1; }
message Row { string model = 1; google.protobuf.Timestamp ts = 2; optional double y_true = 3; double y_pred = 4; }
"""


def frame(number, body=b""):
    return b"\0" + number.to_bytes(4) + body


def avro(schema, record, number=1):
    fastavro.schemaless_writer(body := BytesIO(), json.loads(schema), record)
    return frame(number, body.getvalue())


def fetched(server, messages, names=("y_pred",), topics=None):
    """The decoder and its arguments, and why the registry is unavailable."""
    decoder, no_header = ValueDecoder(names, server.url), np.full(len(messages), -1)
    envelope = Envelope(topics or ["t"] * len(messages), np.arange(len(messages)), no_header, no_header)
    return decoder, envelope, decoder.fetch_schemas(values_of(messages), envelope, threading.Event())


def decode(server, messages, *options, **more):
    """Each message's record, or the cause of its rejection."""
    decoder, envelope, trouble = fetched(server, messages, *options, **more)
    assert trouble is None
    (decoded,) = decoder.decode(values_of(messages), envelope)
    causes = {record: cause for cause, records in decoded.faults.items() for record in records.tolist()}
    return [causes.get(number) or json.loads(decoded.raw(number)) for number in range(len(messages))]


IN_HEADER = {"schema.id.serializer": header_schema_id_serializer}


def test_confluents_avro_and_protobuf_on_one_topic_with_ids_in_prefixes_and_headers(topics):
    records = [RECORDS[0] | {"y_true": None}, RECORDS[1] | {"y_true": None, "y_pred": 0.0}, *RECORDS]
    records += [RECORDS[2] | {"y_pred": 0.0}] * 5  # Protobuf leaves a zero out.
    with registry(PROTO) as server:
        # With no tags, its body begins with a zero, as a prefix does.
        later = avro_schema({"name": "tags", "type": {"type": "array", "items": "string"}, "default": []})

        def protobuf(**config):
            kind, write = serializer_for(PROTO, "Row", server.client, **config)
            return lambda row, to: write(kind(**row | {"ts": {"seconds": row["ts"]}}), to)

        writers = [
            AvroSerializer(server.client, avro_schema()),
            protobuf(),
            AvroSerializer(server.client, later),
        ]
        writers += [AvroSerializer(server.client, later, conf=IN_HEADER), protobuf(**IN_HEADER)]
        topic, producer = topics.create(), topics.producer()
        for number, record in enumerate(records):
            context = SerializationContext(topic, MessageField.VALUE, [])
            value = writers[number % len(writers)](record, context)
            producer.produce(topic, value, headers=context.headers)
        producer.produce(topic, value[:-3], headers=context.headers)
        for stray in (b"\0\0\0\0\x63unknown", b"\0\xff\xfe\xfdstray"):
            producer.produce(topic, stray)
        producer.flush()
        server.asked.clear()
        done = r2stream("run", topics.url(topic), *HOPPING, env={"R2STREAM_REGISTRY": server.url})
    assert_windows(done.results, windows_of(records, 300, 60))
    assert len([path for path in server.asked if not path.endswith("/99")]) == len(writers)
    assert all(count in done.stderr for count in ("2 null", "1 malformed", "2 unknown_schema"))


def test_a_registry_that_is_down_holds_the_topic_back_and_is_reported(topics, monkeypatch):
    monkeypatch.setattr(troubles, "GRACE_S", 0)
    with registry() as server:
        server.add("rows", avro_schema())
        topic = topics.filled([avro(avro_schema(), record) for record in RECORDS])
        server.override = lambda _: (503, {})
        with Reader(
            topics.url(topic), registry=server.url.replace("//", "//me:s3cret@"), drain=True
        ) as reader:
            last = reader.until(lambda last: "registry" in last.troubles)
            server.override = lambda _: None
            reader.until_read(200)
    assert (last.records, last.backlog, reader.rejected) == (0, {f"{topic}[0]": 200}, 0)
    assert (
        f"from the Schema Registry at {server.url}: it answers with status 503" in last.troubles["registry"]
    )


@pytest.mark.parametrize("name", ["row.avsc", "row.proto"])
def test_a_schema_from_a_file(topics, tmp_path, name):
    def protobuf(record):
        return b"\0\0\0\0\1\2\2" + kind(**record | {"ts": {"seconds": record["ts"]}}).SerializeToString()

    kind = serializer_for(PROTO, "Row", None)[0]
    (tmp_path / name).write_text(avro_schema() if name == "row.avsc" else PROTO, "utf-8-sig")
    topic = topics.filled(
        list(map(partial(avro, avro_schema()) if name == "row.avsc" else protobuf, RECORDS))
    )
    done = r2stream("run", topics.url(topic), *HOPPING, "--schema", tmp_path / name)
    assert_windows(done.results, windows_of(RECORDS, 300, 60))


def test_nested_avro_is_scored_and_a_reject_shows_all_of_it(topics, tmp_path):
    after = json.loads(avro_schema({"name": "note", "type": "string"}))
    (tmp_path / "row.avsc").write_text(schema := json.dumps(record_of("Change", after=["null", after])))
    records = [*RECORDS, RECORDS[0] | {"y_true": None}]
    topic = topics.filled([avro(schema, {"after": record | {"note": "unwanted"}}) for record in records])
    flags = ["--y-true", "after.y_true", "--y-pred", "after.y_pred", "--time", "after.ts", "--window", "5m"]
    flags += ["--schema", tmp_path / "row.avsc", "--rejects", tmp_path / "bad"]
    done = r2stream("run", topics.url(topic), *flags, "--drain")
    assert sum(result["n"] for result in by_window(done.results).values()) == len(RECORDS)
    assert "unwanted" in (tmp_path / "bad").read_text()


@pytest.fixture
def server():
    with registry() as running:
        yield running


def record_of(name, **types):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": key, "type": kind} for key, kind in types.items()],
    }


def reference(name, subject):
    return {"name": name, "subject": subject, "version": 1}


GOOD = avro(avro_schema(), RECORDS[0])


@pytest.mark.parametrize(
    "entry",
    [
        {"schema": "{"},
        {"schema": json.dumps(record_of("Row", y_pred="Missing"))},
        {"schema": json.dumps({"type": "record", "name": "Row", "fields": 7})},
        {"schema": "[" * 5000},
        {"schema": '"Gone"', "references": [reference("Gone", "gone")]},
        {"schema": '"Loop"', "references": [reference("Loop", "bad")]},
        {"schema": "<xs:schema/>", "schemaType": "XML"},
        {"schema": "message {", "schemaType": "PROTOBUF"},
        *(
            {"schema": "", "schemaType": "PROTOBUF", "references": [reference(name, "rows")]}
            for name in ("../up.proto", "x" * 300, "", "a\0")
        ),
    ],
)
def test_a_schema_that_cannot_be_used_costs_only_its_messages(server, entry, caplog):
    server.add("rows", avro_schema())
    server.add("bad", **entry)
    assert decode(server, [frame(2, b"\0"), GOOD, frame(2)]) == [
        "unknown_schema",
        RECORDS[0],
        "unknown_schema",
    ]
    assert caplog.text.count("messages of schema 2 are rejected") == 1


@pytest.mark.parametrize("answer", [(404, {"error_code": 404}), (404, b"<html>"), (400, b""), (403, {})])
def test_however_a_registry_refuses_a_stray_id_it_costs_only_that_message(server, answer):
    server.add("t-value", avro_schema())
    server.override = lambda path: answer if path.endswith("/7") else None
    assert decode(server, [frame(7), frame(2**32 - 1), GOOD]) == [
        "unknown_schema",
        "unknown_schema",
        RECORDS[0],
    ]


@pytest.mark.parametrize(
    "answer",
    [(404, b"<html>"), (404, {"error_code": 404}), (200, b"<html>"), (200, {}), (200, []), (429, {})],
)
def test_what_is_not_a_registry_rejects_nothing(server, answer):
    server.override = lambda _: answer
    assert "Waiting for it" in fetched(server, [GOOD])[-1]


def test_a_proxys_404_just_before_the_registry_is_back_rejects_nothing(server):
    server.add("rows", avro_schema())
    server.override = lambda _: (404, b"no route") if len(server.asked) == 1 else None
    assert decode(server, [GOOD]) == [RECORDS[0]]


def test_an_id_that_was_unknown_is_read_as_soon_as_it_is_registered(server):
    decoder, envelope, _ = fetched(server, [GOOD])
    server.add("rows", avro_schema())
    assert decoder.fetch_schemas(values_of([GOOD]), envelope, threading.Event()) is None
    assert not decoder.decode(values_of([GOOD]), envelope)[0].faults


def test_a_user_with_no_right_to_the_topics_subject_still_gets_schemas_by_id(server):
    server.add("shop.Row", avro_schema())
    server.override = lambda path: (403, {}) if len(server.asked) == 1 or "subjects" in path else None
    assert decode(server, [GOOD]) == [RECORDS[0]]


def test_json_is_read_whatever_schema_its_header_names(server):
    bodies, header = [b'{"y_pred": 1.5}', b"\2avro"], b"\1" + bytes(16)
    whole = values_of([*bodies, header])
    values, headers = whole.only([0, 1]), whole.only([2, 2])
    decoder = ValueDecoder(("y_pred",), server.url)
    envelope = Envelope(["t"], np.zeros(2, np.int64), headers.starts, headers.stops)
    assert decoder.fetch_schemas(values, envelope, threading.Event()) is None
    (decoded,) = decoder.decode(values, envelope)
    assert decoded.columns["y_pred"].to_pylist() == ["1.5", None]
    assert {cause: records.tolist() for cause, records in decoded.faults.items()} == {"unknown_schema": [1]}


def test_faults_of_our_own_set_up_stop_the_run(server, monkeypatch):
    server.add("t-value", avro_schema())
    monkeypatch.setitem(sys.modules, "r2stream_connectors.formats.avro", None)
    with pytest.raises(InputError, match=r"Install the extra: r2stream\[avro\]"):
        fetched(server, [GOOD])
    for status in (401, 403):
        server.override = lambda _, status=status: (status, {})
        with pytest.raises(ConnectorError, match="refuses our user or password"):
            fetched(server, [GOOD])
    with pytest.raises(InputError, match="%2F") as raised:
        ValueDecoder((), "https://me:s3c/ret@127.0.0.1")
    assert "s3c" not in str(raised.value)


def test_one_id_in_two_contexts_and_a_reference_that_was_deleted(server):
    inner, other = record_of("Score", value="double"), record_of("Score", label="string")
    server.add("plain-value", avro_schema())
    server.add("score", json.dumps(other))
    server.add(
        ":.eu:linked-value",
        json.dumps(record_of("Row", y_pred="Score")),
        references=[reference("Score", "score")],
    )
    server.add(":.eu:score", json.dumps(inner), deleted=True)
    linked = {"y_pred": {"value": 2.5}}
    messages = [GOOD, avro(json.dumps(record_of("Row", y_pred=inner)), linked), GOOD]
    assert decode(server, messages, topics=["plain", "linked", "other"]) == [RECORDS[0], linked, RECORDS[0]]


def test_a_union_of_events_at_the_top(server):
    events = {"shop.Prediction": {"y_pred": 1.5}, "shop.Label": {"y_true": 2.5}}
    kinds = [record_of(name, **dict.fromkeys(event, "double")) for name, event in events.items()]
    for kind in kinds:
        server.add(kind["name"], json.dumps(kind))
    server.add("t-value", json.dumps(list(events)), references=[reference(name, name) for name in events])
    messages = [avro(json.dumps(kinds), event, 3) for event in events.items()]
    assert decode(server, messages) == list(events.values())
    decoder, envelope, _ = fetched(server, messages)
    assert decoder.decode(values_of(messages), envelope)[0].names() == ["y_pred", "y_true"]


def test_avro_that_java_writes_and_python_cannot_hold(server):
    def row(time, day, uuid, text):
        meta = record_of("Meta", at=time, expires=time, day=day)
        return record_of("Row", y_pred="double", meta=meta, trace=uuid, note=text)

    logical = [("long", "timestamp-millis"), ("int", "date"), ("string", "uuid")]
    schema = row(*({"type": kind, "logicalType": name} for kind, name in logical), "string")
    schema["fields"][-1]["default"] = None
    server.add("t-value", json.dumps(schema))
    written = {
        "y_pred": 1.5,
        "meta": {"at": 1000, "expires": 2**63 - 1, "day": 2**31 - 1},
        "trace": "-",
        "note": b"\xff",
    }
    (found,) = decode(server, [avro(json.dumps(row("long", "int", "string", "bytes")), written)])
    assert (found["y_pred"], found["meta"]) == (
        1.5,
        {"at": "1970-01-01T00:00:01Z", "expires": None, "day": None},
    )


def test_each_message_gets_its_own_id_among_thousands():
    numbers = random.Random(0).choices(range(3000), k=10_000)
    frames = find_frames(values_of([b"{}", *map(frame, numbers)]), None)
    found = {
        message: kind.schema.id for kind, messages, _ in frames.by_kind() for message in messages.tolist()
    }
    assert (found, len(frames.kinds)) == (dict(enumerate(numbers, 1)), len(set(numbers)))


def test_a_reject_shows_the_fields_that_were_not_wanted_among_any_mix_of_formats(server):
    later = avro_schema({"name": "note", "type": "string"})
    server.add("t-value", avro_schema())
    server.add("t-value", later)
    server.add("t-value", "true", schemaType="JSON")
    records = [record | {"note": "é"} if number % 4 == 1 else record for number, record in enumerate(RECORDS)]
    writers = [
        partial(avro, avro_schema()),
        partial(avro, later, number=2),
        lambda record: frame(3, json.dumps(record).encode()),
        lambda record: json.dumps(record).encode(),
    ]
    messages = [writers[number % 4](record) for number, record in enumerate(records)]
    assert decode(server, [GOOD[:-1], *messages, frame(9)]) == ["malformed", *records, "unknown_schema"]
    decoder, envelope, _ = fetched(server, messages, ("Y-Pred",))
    (decoded,) = decoder.decode(values_of(messages), envelope)
    assert decoded.columns["Y-Pred"].to_pylist() == [str(record["y_pred"]) for record in records]


def test_every_field_is_read_for_explanations_and_endless_nesting_is_named(server):
    server.add(
        "t-value", schema := json.dumps(record_of("Row", y_pred="double", km="int", up=["null", "Row"]))
    )
    messages = [avro(schema, {"y_pred": 1.5, "km": 7, "up": None}), frame(1, (bytes(9) + b"\2") * 500)]
    decoder, envelope, _ = fetched(server, messages, ("y_pred", EVERY_FIELD))
    (decoded,) = decoder.decode(values_of(messages), envelope)
    assert decoded.columns["km"].to_pylist() == ["7", None]
    assert {cause: records.tolist() for cause, records in decoded.faults.items()} == {"too_deep": [1]}


DEEP = """syntax = "proto3";
package deep;
message Row { Out out = 1; Out whole = 2; }
message Out { repeated Item items = 1; Body body = 2; string day = 3; string hour = 4; double km = 5; int32 spare = 6; }
message Item { double Price = 1; string note = 2; }
message Body { string data = 1; string encoding = 2; }
"""


@pytest.mark.parametrize("name", ["row.avsc", "row.proto"])
def test_inside_a_field_only_what_the_paths_reach_is_kept(tmp_path, name):
    reached = {
        "body": {"data": "Mi41", "encoding": "BASE64"},
        "day": "2026-03-02",
        "hour": "08:00",
        "km": 3.5,
    }
    out = reached | {"items": [{"Price": 1.5, "note": "a"}], "spare": 7}
    record = {"out": out, "whole": out}
    items = {"type": "array", "items": record_of("Item", Price="double", note="string")}
    body = record_of("Body", data="string", encoding="string")
    inner = record_of("Out", items=items, body=body, day="string", hour="string", km="double", spare="int")
    schema = json.dumps(record_of("Row", out=["null", inner], whole="Out"))
    if name == "row.avsc":
        message = avro(schema, record)
    else:
        schema = DEEP
        message = frame(1, b"\0" + serializer_for(DEEP, "Row", None)[0](**record).SerializeToString())
    (tmp_path / name).write_text(schema)
    paths = {"y_pred": "out.items[*].price", "y_true": "out.gone|out.body.data", "time": "out.day+out.hour"}
    settings = Settings.of(**paths, by="whole.day", explain_by=["out.km", "whole"])
    wanted = Job(settings, browsable=True).reducer.fields(ROWS).wanted
    decoder = ValueDecoder(wanted.names, None, str(tmp_path / name), wanted.members)
    (decoded,) = decoder.decode(values_of([message]))
    assert json.loads(decoded.columns["out"][0].as_py()) == reached | {"items": [{"Price": 1.5}]}
    assert json.loads(decoded.columns["whole"][0].as_py()) == out
    assert json.loads(decoded.raw(0)) == record


def test_json_schema_messages_need_no_usable_schema(server):
    server.add("t-value", "true", schemaType="JSON")
    assert decode(server, [frame(1, b'{"y_pred": 1.5}'), frame(1, b"{")]) == [{"y_pred": 1.5}, "malformed"]


BUILT_INS = """syntax = "proto3";
package shop;
import "confluent/meta.proto";
import "confluent/type/decimal.proto";
import "google/type/date.proto";
import "google/protobuf/any.proto";
import "google/protobuf/timestamp.proto";
message Sale {
  message Output { float score = 1; google.protobuf.Any extra = 2; google.protobuf.Timestamp expires = 3; }
  confluent.type.Decimal price = 1 [(confluent.field_meta) = { params: [{key: "scale", value: "2"}], tags: "money" }];
  google.type.Date day = 2;
  Output output = 3;
  map<string, double> features = 4;
  google.protobuf.Any context = 5;
}
"""


def test_protobuf_with_built_in_imports_and_an_any_beside_the_value(server):
    server.add("t-value", BUILT_INS, schemaType="PROTOBUF")
    unknown = {"type_url": "type.googleapis.com/elsewhere.Thing", "value": b"\x08\x01"}
    sale = serializer_for(BUILT_INS, "Sale", None)[0](
        price=decimal_to_protobuf(Decimal("-12.34"), 2),
        day={"year": 2026, "month": 3, "day": 2},
        output={"score": 0.1, "extra": unknown, "expires": {"seconds": 2**60}},
        features={"km": 2.5},
        context=unknown,
    )
    assert decode(
        server, [frame(1, b"\0" + sale.SerializeToString())], ("price", "day", "output", "features")
    ) == [
        {
            "price": -12.34,
            "day": {"year": 2026, "month": 3, "day": 2},
            "output": {"score": 0.1},
            "features": {"km": 2.5},
        }
    ]


def test_a_decimal_stays_a_number_so_that_no_decimal_mark_applies_to_it(server):
    price = {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 3}
    server.add("t-value", schema := json.dumps(record_of("Row", y_pred=price)))
    decoder, envelope, _ = fetched(server, messages := [avro(schema, {"y_pred": Decimal("1.230")})])
    (decoded,) = decoder.decode(values_of(messages), envelope)
    assert [column.to_pylist() for column in decoded.columns.values()] == [["1.230"], [True]]


def arrow(*tables):
    with pa.ipc.new_stream(buffer := pa.BufferOutputStream(), tables[0].schema) as writer:
        for table in tables:
            writer.write(table)
    return buffer.getvalue().to_pybytes()


def rows_by_message(messages):
    """How many rows each message gives, or None if it is rejected."""
    found = [0] * len(messages)
    for decoded in ValueDecoder(("y_pred", "model")).decode(values_of(messages)):
        faulty = {record for records in decoded.faults.values() for record in records.tolist()}
        own = range(len(messages)) if decoded.messages is None else decoded.messages.tolist()
        for record, message in enumerate(own):
            found[message] = None if record in faulty else found[message] + 1
        assert isinstance(decoded.raw(0), str)
        assert isinstance(decoded.names(), list)
    return found


def test_an_odd_arrow_message_costs_only_itself():
    def named(first):
        names = pa.array([str(first + number) for number in range(100)])
        return pa.table({"model": pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), names)})

    good, endless = pa.table({"y_pred": [1.0, 2.0]}), pa.Array.from_buffers(pa.null(), 2**31 - 1, [None])
    cases = [
        (arrow(pa.table([[1.0], [2.0]], ["y_pred", "y_pred"])), None),
        (arrow(pa.table([[1.0], [2.0]], ["Y_Pred", "Y_PRED"])), None),
        (arrow(pa.table([[1.0], [2.0], [3.0]], ["y_pred", "other", "other"])), 1),
        (arrow(pa.table({"y_pred": endless})), None),
        (arrow(pa.table({"y_pred": pa.LargeListArray.from_arrays([0, 2**31 - 1], endless)})), None),
        (arrow(pa.table({"y_pred": [1.0], "at": pa.array([1], pa.timestamp("s", "No/Where"))})), 1),
        (arrow(good.slice(0, 0)), 0),
        (arrow(named(0), named(100)), 200),
        (arrow(named(200)), 100),
    ]
    assert rows_by_message([arrow(good), *(message for message, _ in cases), arrow(good)]) == [
        2,
        *(rows for _, rows in cases),
        2,
    ]


def test_damaged_arrow_messages_never_cost_their_neighbours():
    rng = random.Random(0)
    table = pa.table(
        {"y_pred": [[1.0], None], "model": pa.array(["a", "b"]).dictionary_encode(), "x": [{"a": 1}] * 2}
    )
    good = arrow(table)
    for _ in range(600):
        damaged = bytearray(good)
        for _ in range(rng.choice([1, 1, 3])):
            damaged[rng.randrange(4, len(good))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        assert rows_by_message([good, bytes(damaged), good])[::2] == [2, 2]
