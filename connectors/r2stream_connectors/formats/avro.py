"""Avro values, through fastavro."""

import json
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Any

from fastavro import parse_schema, schemaless_reader
from fastavro.schema import SchemaParseException, UnknownType

from r2stream.errors import InputError


def compile_schema(
    text: str, imports: dict[str, str], _names: tuple[str, ...], _folder: Path | None
) -> tuple[Callable[[bytes], Any], list[str]]:
    named: dict[str, Any] = {}
    try:
        for imported in imports.values():
            parse_schema(json.loads(imported), named)
        schema: Any = parse_schema(json.loads(text), named)
    except (ValueError, KeyError, TypeError, SchemaParseException, UnknownType) as error:
        raise InputError(f"the Avro schema is not valid: {error}") from None

    def read(body: bytes) -> Any:
        stream = BytesIO(body)
        record = schemaless_reader(stream, schema, None)
        if stream.tell() != len(body):
            raise ValueError("written with another schema")
        return record

    return read, [field["name"] for field in schema.get("fields", ())] if isinstance(schema, dict) else []
