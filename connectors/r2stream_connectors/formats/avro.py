"""An Avro schema as nodes. fastavro resolves its names, and reads its rarer logical types."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from fastavro import parse_schema
from fastavro.read import LOGICAL_READERS

from r2stream.io import Wanted
from r2stream_connectors.formats import avro_walk, nodes, spellers
from r2stream_connectors.formats.avro_walk import (
    BITS,
    BLOCKS,
    BOOLEAN,
    ENUM,
    FIXED,
    LONG,
    NULL,
    RECORD,
    SIZED,
    UNION,
)
from r2stream_connectors.formats.compiled import BadSchema, Schema, ToJson, transcode
from r2stream_connectors.formats.nodes import ALONE, ELEMENT, KEY, PARENT, SPELT, Node, Place
from r2stream_connectors.formats.picks import WHOLE, Picks, picks_in, picks_of
from r2stream_connectors.formats.spellers import Found, Speller

# Under its own key, fastavro would refuse a whole schema for one decimal's precision.
_LOGICAL = "r2streamLogicalType"
_WRAPPER = "R2streamValue"
_is_plain_uuid = re.compile(rb"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}").fullmatch
_PRIMITIVES = {
    "boolean": Node(nodes.SYMBOL, encoding=BOOLEAN, children=nodes.BOOLEANS),
    "int": Node(nodes.INTEGER, encoding=LONG),
    "long": Node(nodes.INTEGER, encoding=LONG),
    "float": Node(SPELT, encoding=BITS, number=4, speller=spellers.exact_singles),
    "double": Node(SPELT, encoding=BITS, number=8, speller=spellers.doubles),
    "string": Node(nodes.STRING, encoding=SIZED),
    "bytes": Node(SPELT, encoding=SIZED, speller=Found.spans),
}
_TIMES = {
    f"long-{zone}timestamp-{unit}": Node(form, encoding=LONG, number=ticks)
    for zone, form in (("", nodes.UTC_TIME), ("local-", nodes.LOCAL_TIME))
    for unit, ticks in (("millis", 10**3), ("micros", 10**6))
}


def _for_reading(schema: Any) -> Any:
    """Without defaults, which reading never uses, and which Java lets be of the wrong type."""
    if isinstance(schema, list):
        return list(map(_for_reading, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {name: value for name, value in schema.items() if name != "default"}
    kept[_LOGICAL] = kept.pop("logicalType", None)
    inner = kept.keys() & {"type", "fields", "items", "values"}
    return kept | {name: _for_reading(kept[name]) for name in inner}


def _field_names(kind: Any, named: dict[str, Any]) -> list[str]:
    if isinstance(kind, list):
        return list(dict.fromkeys(name for branch in kind for name in _field_names(branch, named)))
    definition = named.get(kind, {}) if isinstance(kind, str) else kind
    return [field["name"] for field in definition.get("fields", ())]


def _logical_speller(kind: dict[str, Any], read: Callable[..., Any]) -> Speller:
    def convert(value: Any) -> Any:
        return read(value, kind, None)

    if kind["type"] in ("int", "long"):
        return spellers.each_or_null(lambda found: found.numbers().tolist(), convert)
    if kind["type"] == "string":  # Most UUIDs are spelt as they will be, and to make the object is slow.
        return spellers.each_or_null(
            Found.spans, lambda span: span.decode() if _is_plain_uuid(span) else convert(span.decode())
        )
    return spellers.each_or_null(Found.spans, convert)


def _scalar(kind: dict[str, Any]) -> Node:
    logical = f"{kind['type']}-{kind.get(_LOGICAL)}"
    if logical in _TIMES:
        return _TIMES[logical]
    if kind["type"] == "fixed":
        node = replace(_PRIMITIVES["bytes"], encoding=FIXED, number=kind["size"])
    else:
        node = _PRIMITIVES[kind["type"]]
    if logical in LOGICAL_READERS and (logical != "fixed-uuid" or kind["size"] == 16):
        return replace(node, form=SPELT, speller=_logical_speller(kind, LOGICAL_READERS[logical]))
    return node


def _root(top: Any, named: dict[str, Any], top_picks: Picks) -> Node:
    @cache
    def fields(name: str, picks: Picks) -> list[Node]:
        return [field_node(field, picks_in(picks, field["name"])) for field in named[name]["fields"]]

    def field_node(field: dict[str, Any], picks: Picks) -> Node:
        return replace(node(field["type"], nodes.member(field["name"]), picks), is_kept=bool(picks))

    @cache
    def symbols(name: str) -> list[Node]:
        return nodes.symbols(dict(enumerate(map(nodes.quoted, named[name]["symbols"]))))

    def node(kind: Any, place: Place, picks: Picks = WHOLE) -> Node:
        if isinstance(kind, list):
            return Node(encoding=UNION, children=[node(branch, place, picks) for branch in kind])
        if isinstance(kind, str):
            kind = {"type": kind} if kind == "null" or kind in _PRIMITIVES else named[kind]
        match kind["type"]:
            case "null":
                return Node(nodes.LITERAL, place.around(b"null"), NULL)
            case "record" | "error":
                return Node(PARENT, place.around(b"{", b"}"), RECORD, partial(fields, kind["name"], picks))
            case "enum":
                return Node(nodes.SYMBOL, place, ENUM, symbols(kind["name"]))
            case "array":
                return Node(PARENT, place.around(b"[", b"]"), BLOCKS, [node(kind["items"], ELEMENT, picks)])
            case "map":
                entry = Node(PARENT, ELEMENT, RECORD, [node("string", KEY), node(kind["values"], ALONE)])
                return Node(PARENT, place.around(b"{", b"}"), BLOCKS, [entry])
        return replace(_scalar(kind), place=place)

    return Node(PARENT, ALONE, RECORD, [node(top, ALONE, top_picks)])


def compile_schema(text: str, imports: dict[str, str], wanted: Wanted, *_: object) -> Schema:
    named: dict[str, Any] = {}

    def reader(picks: Picks) -> ToJson:
        return partial(transcode, avro_walk.walk, nodes.table_of(_root(top, named, picks)))

    try:
        for imported in imports.values():
            parse_schema(_for_reading(json.loads(imported)), named)
        # fastavro keeps named types only for a record. One around the schema changes no byte.
        field = {"name": "value", "type": _for_reading(json.loads(text))}
        parse_schema({"type": "record", "name": _WRAPPER, "fields": [field]}, named)
        top = named[_WRAPPER]["fields"][0]["type"]
        return Schema(reader(picks_of(wanted)), reader(WHOLE), _field_names(top, named))
    except Exception as error:  # fastavro raises all kinds of errors on a bad schema.
        raise BadSchema(f"the Avro schema is not valid: {error}") from None
