"""Our walkers for Avro and Protobuf, against fastavro and Google's runtime. tests/test_fuzz.py damages the input."""

import json
import random
from datetime import datetime, timedelta

import pytest

from r2stream.io import Wanted
from r2stream_connectors.formats import avro, compiled, protobuf
from tests.support.avro_cases import avro_case, long
from tests.support.binary_cases import Case, values_of
from tests.support.protobuf_cases import protobuf_case

pytestmark = pytest.mark.slow


def assert_agrees(case, count):
    bodies = [case.make() for _ in range(count)]
    assert case.read(bodies) == list(map(case.oracle, bodies))


@pytest.fixture(params=[None, 2], ids=["with room", "short of cells"])
def room(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(compiled, "_USUAL_CELLS", request.param)


def test_avro_of_any_schema_reads_as_in_fastavro(room):
    rng = random.Random(0)
    for _ in range(60):
        assert_agrees(avro_case(rng), 8)


@pytest.mark.parametrize("syntax", ["proto3", "proto2", "edition"])
def test_protobuf_reads_as_in_googles_runtime(room, syntax):
    assert_agrees(protobuf_case(random.Random(0), syntax), 40)


def avro_of(kind, wanted="x"):
    row = {"type": "record", "name": "Row", "fields": [{"name": "x", "type": kind}]}
    return Case(avro.compile_schema(json.dumps(row), {}, Wanted((wanted,))).to_json, None, None)


def array_of(items):
    return {"type": "array", "items": items}


def test_times_from_the_first_day_to_the_last():
    epoch, tick = datetime(1970, 1, 1), timedelta(microseconds=1)
    times = [datetime(year, 3, 1) - tick * step for year in range(1, 10_000, 3) for step in (0, 1)]
    times += [datetime.min, datetime.max, *(datetime(2024, 1, 1) + timedelta(day) for day in range(366))]
    ticks = [(time - epoch) // tick for time in times]
    case = avro_of({"type": "long", "logicalType": "local-timestamp-micros"})
    found = case.read(list(map(long, [*ticks, min(ticks) - 1, max(ticks) + 1])))
    assert [record["x"] for record in found] == [*(time.isoformat() for time in times), None, None]


def doubling(levels):
    """A record of no bytes that holds 2 ** `levels` nulls."""
    if not levels:
        return "null"
    again = f"R{levels - 1}" if levels > 1 else "null"
    fields = [{"name": "a", "type": doubling(levels - 1)}, {"name": "b", "type": again}]
    return {"type": "record", "name": f"R{levels}", "fields": fields}


@pytest.mark.parametrize("wanted", ["x", "other"])
@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (array_of("null"), long(2**62) + long(0)),
        (array_of("null"), long(-(2**63)) + long(0) + long(0)),
        (array_of("double"), long(2**61) + long(0)),
        (array_of("double"), long(2**61 + 1) + bytes(8) + long(0)),
        (doubling(60), b""),
        ("Row", b""),
        ("string", long(2**63 - 1)),
        ("string", long(-1)),
        ("long", b"\xff" * 10 + b"\0"),
        (["null", "long"], long(-1) + long(0)),
        (["null", "long"], long(2)),
        ({"type": "enum", "name": "E", "symbols": ["A"]}, long(1)),
        ({"type": "fixed", "name": "F", "size": 2**63 - 1}, b"abc"),
        ("long", long(1) + b"more"),
    ],
)
def test_hostile_avro_is_refused(kind, body, wanted):
    assert avro_of(kind, wanted).read([body]) == [None]


def test_a_message_with_too_many_wanted_values_costs_only_itself(monkeypatch):
    monkeypatch.setattr(compiled, "MAX_CELLS", compiled._USUAL_CELLS)
    bodies = [long(count) + bytes(count) + long(0) for count in (1, compiled.MAX_CELLS, 1)]
    assert avro_of(array_of("boolean")).read(bodies) == [{"x": [False]}, None, {"x": [False]}]
    assert avro_of(array_of("boolean"), "other").read(bodies) == [{}] * 3


NESTED = """syntax = "proto3";
message First { int32 x = 1; First up = 2; }
message Second { map<int32, First> x = 1; message Inner { string x = 1; } }
message Twins { int32 X_y = 1; int32 x__y = 2; }
"""


@pytest.fixture(scope="module")
def nested():
    return Case(protobuf.compile_schema(NESTED, {}, Wanted(("x", "x_y")), None).to_json, None, None)


def test_the_indexes_choose_a_protobuf_messages_type(nested):
    cases = {
        b"\0\x08\7": {"x": "number 7"},
        b"\2\0": {"x": "number 0"},
        b"\4\2\2\x0a\1a": {"x": "a"},
        # Some writers leave out a map's key or value if it is the default.
        b"\2\2\x0a\0": {"x": {"0": {"x": "number 0"}}},
        **dict.fromkeys([b"", b"\2", b"\2\4", b"\2\6", b"\4\0\0", b"\xfe" * 8 + b"\1\0"]),
    }
    assert nested.read(list(cases)) == list(cases.values())


def test_hostile_protobuf_is_refused(nested):
    def chain(depth):
        body = b""
        for _ in range(depth):
            body = b"\x12" + bytes([len(body) & 127 | 128, len(body) >> 7]) + body
        return body

    too_deep = [chain(101), b"\x1b" * 100_000]
    malformed = [
        b"\x12" + b"\xff" * 8 + b"\x7f",
        b"\x12" + b"\xff" * 9 + b"\1",
        b"\x1b\x24",
        b"\x1c",
        b"\0\0",
    ]
    found = nested.to_json(values_of([b"\0" + body for body in (chain(100), *too_deep, *malformed)]))
    assert found.sizes.nonzero()[0].tolist() == [0]
    assert found.is_too_deep.nonzero()[0].tolist() == [1, 2]
