"""Random Protobuf messages of schemas that have a bit of everything, and what Google's runtime reads in them."""

from contextlib import suppress
from decimal import Decimal
from functools import cache

import numpy as np
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from r2stream.io import Wanted
from r2stream_connectors.formats.protobuf import compile_schema
from r2stream_connectors.formats.protoc import run_protoc
from tests.support.binary_cases import Case, comparable, random_float, random_integer, random_text

_SCALARS = (
    "double float int64 uint64 int32 uint32 sint64 sint32 fixed64 sfixed64 fixed32 sfixed32 bool string bytes"
)
_KNOWN = (
    "Timestamp Duration DoubleValue FloatValue Int64Value StringValue BoolValue Struct FieldMask Empty Any"
)
_TYPES = [*_SCALARS.split(), "Colour", "Row", "confluent.type.Decimal"]
_TYPES += [f"google.protobuf.{name}" for name in _KNOWN.split()]
_IMPORTS = "timestamp duration wrappers struct field_mask empty any"
_KEYS = ["string", "int32", "uint64", "bool", "sint64"]


def _schema(head, plain, optional, more):
    declared = [f"{label} {kind}" for kind in _TYPES for label in (plain, optional, "repeated")]
    declared += [f"map<{_KEYS[index % len(_KEYS)]}, {kind}>" for index, kind in enumerate(_TYPES)]
    fields = [f"{kind} f{index} = {1 + index + index // 50 * 3000};" for index, kind in enumerate(declared)]
    choices = ["double", "string", "Row", "Colour", "google.protobuf.Duration", "google.protobuf.Timestamp"]
    one_of = [f"{kind} c{index} = {500 - index};" for index, kind in enumerate(choices)]
    imports = [f'import "google/protobuf/{name}.proto";' for name in _IMPORTS.split()]
    return f"""{head} {" ".join(imports)} import "confluent/type/decimal.proto";
        enum Colour {{ option allow_alias = true; NONE = 0; RED = 1; ROUGE = 1; null = 7; COLD = -3; }}
        message Row {{ {" ".join(fields)} oneof choice {{ {" ".join(one_of)} }} {more} }}"""


SCHEMAS = {
    "proto3": _schema('syntax = "proto3";', "", "optional", ""),
    "proto2": _schema(
        'syntax = "proto2";',
        "optional",
        "optional",
        """optional group Once = 600 { required int32 a = 1 [default = 5]; optional Row row = 2; }
        repeated group Many = 601 { repeated Colour colours = 1 [packed = true]; }""",
    ),
    "edition": _schema(
        'edition = "2023"; option features.message_encoding = DELIMITED;',
        "",
        "",
        """string loose = 600 [features.utf8_validation = NONE];
        int32 implicit = 536870911 [features.field_presence = IMPLICIT];""",
    ),
}


def _scalar(rng, field):
    if field.enum_type:
        numbers = [value.number for value in field.enum_type.values]
        return rng.choice(numbers + [99] * (not field.enum_type.is_closed))
    return {
        field.CPPTYPE_INT32: lambda: random_integer(rng, 32),
        field.CPPTYPE_INT64: lambda: random_integer(rng, 64),
        field.CPPTYPE_UINT32: lambda: random_integer(rng, 32, signed=False),
        field.CPPTYPE_UINT64: lambda: random_integer(rng, 64, signed=False),
        field.CPPTYPE_FLOAT: lambda: random_float(rng, 4),
        field.CPPTYPE_DOUBLE: lambda: random_float(rng, 8),
        field.CPPTYPE_BOOL: lambda: rng.random() < 0.5,
        field.CPPTYPE_STRING: lambda: (
            rng.randbytes(3) if field.type == field.TYPE_BYTES else random_text(rng)
        ),
    }[field.cpp_type]()


def _is_map(field):
    return field.message_type and field.message_type.GetOptions().map_entry


def _fill(rng, message, depth=0):
    message.SetInParent()
    fields = list(message.DESCRIPTOR.fields)
    if message.DESCRIPTOR.name == "Any" and rng.random() < 0.5:
        message.type_url, message.value = "type.googleapis.com/google.protobuf.Duration", b"\x08\x03"
        return message
    for field in rng.sample(fields, min(len(fields), rng.choice([0, 2, 8]) if depth < 3 else 0)):
        own = getattr(message, field.name)
        for _ in range(rng.randrange(4) if field.is_repeated else 1):
            if _is_map(field):
                key, value = field.message_type.fields
                if value.message_type:
                    _fill(rng, own[_scalar(rng, key)], depth + 1)
                else:
                    own[_scalar(rng, key)] = _scalar(rng, value)
            elif field.message_type:
                _fill(rng, own.add() if field.is_repeated else own, depth + 1)
            elif field.is_repeated:
                own.append(_scalar(rng, field))
            else:
                setattr(message, field.name, _scalar(rng, field))
    return message


def _plain_message(message):
    kind = message.DESCRIPTOR
    with suppress(json_format.Error, TypeError, ValueError, ArithmeticError, DecodeError):
        if kind.name == "Decimal":
            return Decimal(f"{int.from_bytes(message.value, signed=True)}e{-message.scale}")
        if kind.name == "FloatValue":
            return float(str(np.float32(message.value)))
        if kind.name == "DoubleValue":
            return message.value
        if kind.file.package == "google.protobuf":
            return json_format.MessageToDict(message, descriptor_pool=kind.file.pool)
    if kind.file.package:
        return None
    found = {field.name: _plain_field(message, field) for field in kind.fields}
    return {name: value for name, value in found.items() if value is not None}


def _plain_value(value, field, is_top=False):
    if field.message_type:
        return _plain_message(value)
    if field.enum_type:
        return {each.number: each.name for each in field.enum_type.values}.get(value, value)
    if field.type == field.TYPE_STRING and isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return float(str(np.float32(value))) if field.type == field.TYPE_FLOAT and not is_top else value


def _plain_field(message, field, is_top=False):
    value = getattr(message, field.name)
    if _is_map(field):
        key_field, value_field = field.message_type.fields
        spell = _plain_value if key_field.type == field.TYPE_STRING else lambda key, _: str(key).lower()
        return {spell(key, key_field): _plain_value(inner, value_field) for key, inner in value.items()}
    if field.is_repeated:
        return [_plain_value(each, field, is_top) for each in value]
    return (
        None
        if field.has_presence and not message.HasField(field.name)
        else _plain_value(value, field, is_top)
    )


def _without_nulls(record):
    return {name: value for name, value in record.items() if value is not None}


@cache
def _compiled(syntax):
    """Some fields of each sort are not wanted."""
    kind = run_protoc(SCHEMAS[syntax], {}, None).message_types_by_name["Row"]
    wanted = [field for field in kind.fields if field.index % 7 != 3]
    names = tuple(field.name for field in wanted)
    return GetMessageClass(kind), wanted, compile_schema(SCHEMAS[syntax], {}, Wanted(names), None).to_json


class _Case(Case):
    def read(self, bodies):
        """Which of a oneof's fields stands for all of them as null does not matter."""
        records = super().read([b"\0" + body for body in bodies])
        return [record and _without_nulls(record) for record in records]


def protobuf_case(rng, syntax):
    kind, wanted, to_json = _compiled(syntax)

    def make():
        """Messages that are put end to end merge."""
        return b"".join(_fill(rng, kind()).SerializePartialToString() for _ in range(rng.choice([1, 2, 12])))

    def oracle(body):
        message = kind.FromString(body)
        return comparable(
            _without_nulls({field.name: _plain_field(message, field, True) for field in wanted})
        )

    return _Case(to_json, make, oracle)
