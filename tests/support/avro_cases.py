"""Random Avro schemas and messages, and what fastavro reads in them."""

import json
from io import BytesIO
from uuid import UUID

import fastavro
from fastavro.read import LOGICAL_READERS

from r2stream.io import Wanted
from r2stream_connectors.formats.avro import compile_schema
from tests.support.binary_cases import Case, comparable, random_float, random_integer, random_text

_PLAIN = ["null", "boolean", "int", "long", "float", "double", "string", "bytes"]
_TIMES = ["timestamp-millis", "timestamp-micros", "local-timestamp-millis", "local-timestamp-micros"]
_LOGICAL = [
    *({"type": "long", "logicalType": name} for name in (*_TIMES, "time-micros", "timestamp-nanos", "odd")),
    *({"type": "int", "logicalType": name} for name in ("date", "time-millis")),
    {"type": "string", "logicalType": "uuid"},
    {"type": "bytes", "logicalType": "decimal", "precision": 20, "scale": 3},
]
_FIXED = [
    {"size": 3},
    {"size": 16, "logicalType": "uuid"},
    {"size": 12, "logicalType": "duration"},
    {"size": 8, "logicalType": "decimal", "precision": 18, "scale": 9},
]


def _schema(rng, named, depth, shape=None):
    """`named` gains each type that is defined, and later fields may refer to it."""
    shapes = ["plain", "plain", "logical", "enum", "fixed", "again"]
    shape = shape or rng.choice(shapes + ["record", "array", "map", "union"] * (depth < 4))
    name = f"shop.T{len(named)}"
    match shape:
        case "plain":
            return rng.choice(_PLAIN)
        case "logical":
            return rng.choice(_LOGICAL)
        case "again":
            return ["null", rng.choice(list(named))]
        case "array" | "map":
            return {"type": shape, "items" if shape == "array" else "values": _schema(rng, named, depth + 1)}
        case "union":
            other = _schema(rng, named, depth + 1, rng.choice(["record", "array", "map", "enum"]))
            return rng.sample([*rng.sample(_PLAIN, 2), other], 3)
    kind = named[name] = {"type": shape, "name": name}
    if shape == "record":
        kind["fields"] = [
            {"name": f"f{number}", "type": _schema(rng, named, depth + 1)}
            for number in range(rng.randrange(5) if depth else 8)
        ]
    else:
        kind |= rng.choice(_FIXED) if shape == "fixed" else {"symbols": ["A", "null", "Third"]}
    return kind


def long(number):
    fastavro.schemaless_writer(out := BytesIO(), "long", number)
    return out.getvalue()


def _written(rng, kind, named, depth=0):
    """Piece by piece, since fastavro's writer makes neither several blocks nor sized ones."""
    kind = named.get(kind, {"type": kind}) if isinstance(kind, str) else kind
    if isinstance(kind, list):
        branch = rng.randrange(len(kind)) if depth < 5 or kind[0] != "null" else 0
        return long(branch) + _written(rng, kind[branch], named, depth + 1)
    match kind["type"]:
        case "record":
            return b"".join(_written(rng, field["type"], named, depth + 1) for field in kind["fields"])
        case "array" | "map":
            item = [kind["items"]] if kind["type"] == "array" else ["string", kind["values"]]
            blocks = b""
            for count in rng.choices([1, 2, 3], k=rng.randrange(3)):
                items = b"".join(_written(rng, part, named, depth + 1) for part in item * count)
                blocks += rng.choice([long(count), long(-count) + long(len(items))]) + items
            return blocks + long(0)
        case "enum":
            return long(rng.randrange(3))
        case "fixed":
            return rng.randbytes(kind["size"])
    value = {
        "null": lambda: None,
        "boolean": lambda: rng.random() < 0.5,
        "int": lambda: random_integer(rng, 32),
        "long": lambda: random_integer(rng, 64),
        "float": lambda: random_float(rng, 4),
        "double": lambda: random_float(rng, 8),
        "string": lambda: rng.choice(
            [random_text(rng), rng.randbytes(16).hex().upper(), str(UUID(bytes=rng.randbytes(16)))]
        ),
        "bytes": lambda: rng.randbytes(rng.randrange(9)),
    }[kind["type"]]()
    fastavro.schemaless_writer(out := BytesIO(), kind["type"], value)
    return out.getvalue()


def _or_null(read):
    def lenient(*arguments):
        try:
            return read(*arguments)
        except ValueError, ArithmeticError:
            return None

    return lenient


# Under other names, so that fastavro stays as it is for other tests.
LOGICAL_READERS.update(
    {name.replace("-", "-lenient-", 1): _or_null(read) for name, read in LOGICAL_READERS.items()}
)


class _Body(BytesIO):
    """fastavro would take a negative length for all the rest."""

    def read(self, size=-1):
        if size < 0:
            raise EOFError
        return super().read(size)


def avro_case(rng):
    schema = _schema(rng, named := {}, 0, "record")
    text = json.dumps(schema)
    parsed = fastavro.parse_schema(json.loads(text.replace('"logicalType": "', '"logicalType": "lenient-')))
    names = tuple(f"f{number}" for number in rng.sample(range(8), rng.choice([1, 4, 8])))

    def oracle(body):
        stream = _Body(body)
        record = fastavro.schemaless_reader(stream, parsed, None, handle_unicode_errors="surrogateescape")
        if stream.tell() != len(body):
            raise ValueError("bytes are left over")
        return comparable({name: record[name] for name in names})

    return Case(compile_schema(text, {}, Wanted(names)).to_json, lambda: _written(rng, schema, named), oracle)
