"""Avro values, through fastavro."""

import json
from collections.abc import Callable
from io import BytesIO
from typing import Any

from fastavro import parse_schema, schemaless_reader
from fastavro.read import LOGICAL_READERS

from r2stream_connectors.formats.compiled import BadSchema, Schema, as_json

_LENIENT = "r2stream-"


def _or_null(convert: Callable[..., Any]) -> Callable[..., Any]:
    """A value that Python's type cannot hold, such as the largest long for "never", costs only its own field."""

    def read(value: Any, writer: Any, reader: Any) -> Any:
        try:
            return convert(value, writer, reader)
        except ValueError, ArithmeticError, LookupError, TypeError:
            return None

    return read


# Under names of our own, so that other users of fastavro in this process are left as they were.
LOGICAL_READERS.update(
    {name.replace("-", f"-{_LENIENT}", 1): _or_null(convert) for name, convert in LOGICAL_READERS.items()}
)


def _for_reading(schema: Any) -> Any:
    """Without defaults, which reading never uses, and which Java lets be of the wrong type."""
    if isinstance(schema, list):
        return list(map(_for_reading, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {name: value for name, value in schema.items() if name != "default"}
    if "logicalType" in kept:
        kept["logicalType"] = f"{_LENIENT}{kept['logicalType']}"
    inner = kept.keys() & {"type", "fields", "items", "values"}
    return kept | {name: _for_reading(kept[name]) for name in inner}


def _field_names(kind: Any, named: dict[str, Any]) -> list[str]:
    if isinstance(kind, list):
        return list(dict.fromkeys(name for branch in kind for name in _field_names(branch, named)))
    definition = named.get(kind, {}) if isinstance(kind, str) else kind
    return [field["name"] for field in definition.get("fields", ())]


def compile_schema(text: str, imports: dict[str, str], *_: object) -> Schema:
    named: dict[str, Any] = {}
    try:
        for imported in imports.values():
            parse_schema(_for_reading(json.loads(imported)), named)
        kind = _for_reading(json.loads(text))
        is_record = isinstance(kind, dict) and kind["type"] == "record"
        # fastavro keeps named types only for a record. One around a union changes no byte.
        wrapped = {"type": "record", "name": "R2streamValue", "fields": [{"name": "value", "type": kind}]}
        schema: Any = parse_schema(kind if is_record else wrapped, named)
        field_names = _field_names(schema if is_record else schema["fields"][0]["type"], named)
    except Exception as error:  # It raises all kinds of errors on a bad schema.
        raise BadSchema(f"the Avro schema is not valid: {error}") from None

    def to_json(body: bytes) -> bytes:
        stream = BytesIO(body)
        record: Any = schemaless_reader(stream, schema, None, handle_unicode_errors="surrogateescape")
        if stream.tell() != len(body):
            raise ValueError("written with another schema")
        return as_json(record if is_record else record["value"])

    return Schema(to_json, field_names)
