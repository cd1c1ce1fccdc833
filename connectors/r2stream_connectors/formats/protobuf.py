"""A Protobuf schema as nodes. Google's runtime reads the rarer of its well-known types."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from r2stream.errors import InputError
from r2stream.io import pick_columns
from r2stream_connectors.formats import nodes, spellers
from r2stream_connectors.formats import protobuf_walk as walker
from r2stream_connectors.formats.compiled import BadSchema, Schema, transcode
from r2stream_connectors.formats.nodes import (
    ALONE,
    ELEMENT,
    INTEGER,
    KEY,
    PARENT,
    SPELT,
    UNSIGNED,
    Node,
    Place,
)
from r2stream_connectors.formats.protoc import run_protoc
from r2stream_connectors.formats.spellers import Found, Speller

_SCALARS = {
    Field.TYPE_DOUBLE: Node(SPELT, encoding=walker.FIXED64, speller=spellers.doubles),
    Field.TYPE_FLOAT: Node(SPELT, encoding=walker.FIXED32, speller=spellers.short_singles),
    Field.TYPE_INT64: Node(INTEGER, encoding=walker.INT64),
    Field.TYPE_UINT64: Node(UNSIGNED, encoding=walker.INT64),
    Field.TYPE_INT32: Node(INTEGER, encoding=walker.INT32),
    Field.TYPE_UINT32: Node(INTEGER, encoding=walker.UINT32),
    Field.TYPE_SINT64: Node(INTEGER, encoding=walker.SINT64),
    Field.TYPE_SINT32: Node(INTEGER, encoding=walker.SINT32),
    Field.TYPE_FIXED64: Node(UNSIGNED, encoding=walker.FIXED64),
    Field.TYPE_SFIXED64: Node(INTEGER, encoding=walker.FIXED64),
    Field.TYPE_FIXED32: Node(INTEGER, encoding=walker.FIXED32),
    Field.TYPE_SFIXED32: Node(INTEGER, encoding=walker.SFIXED32),
    Field.TYPE_BOOL: Node(nodes.SYMBOL, encoding=walker.BOOL, children=nodes.BOOLEANS),
    Field.TYPE_STRING: Node(nodes.STRING, encoding=walker.BYTES),
    Field.TYPE_BYTES: Node(SPELT, encoding=walker.BYTES, speller=Found.spans),
}
_DECIMAL = "confluent.type.Decimal"


def _as_decimal(message: Any) -> Decimal:
    return Decimal(f"{int.from_bytes(message.value, signed=True)}e{-message.scale}")


def _as_its_json(message: Any) -> Any:
    """An Any may hold a type of the schema's, or a well-known one that the schema does not import."""
    convert = partial(
        json_format.MessageToDict, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    with suppress(json_format.Error, TypeError, ValueError, DecodeError):
        return convert(message, descriptor_pool=message.DESCRIPTOR.file.pool)
    return convert(message)


def _runtime_speller(kind: Any) -> Speller:
    parse, convert = (
        GetMessageClass(kind).FromString,
        _as_decimal if kind.full_name == _DECIMAL else _as_its_json,
    )
    return spellers.each_or_null(Found.joined_children, lambda body: convert(parse(body)))


def _must_be_utf8(field: Any) -> bool:
    """That depends on the file's syntax and features, which descriptors do not show. So the runtime is asked."""
    tag = field.number << 3 | 2
    varint = bytes(tag >> shift & 127 | 128 * (shift < 28) for shift in range(0, 35, 7))
    try:
        GetMessageClass(field.containing_type).FromString(varint + b"\1\xff")
    except DecodeError:
        return True
    return False


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _is_wrapper(kind: Any) -> bool:
    return kind.file.name == "google/protobuf/wrappers.proto" and len(kind.fields) == 1


class _Layout(NamedTuple):
    fields: list[Node]
    slots: list[Node]


class _Builder:
    """Each type is laid out once, however many fields have it."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names
        self._inner = cache(self._lay_out_inner)
        self._speller = cache(_runtime_speller)
        self._symbols = cache(
            lambda kind: nodes.symbols({value.number: nodes.quoted(value.name) for value in kind.values})
        )

    def scope(self, own: Node, kinds: Any) -> Node:
        """As the walker follows a message's indexes."""
        return Node(children=[own, *(self.scope(self._top(kind), kind.nested_types) for kind in kinds)])

    def _top(self, kind: Any) -> Node:
        try:
            picked = pick_columns(self._names, tuple(field.name for field in kind.fields))
        except InputError:  # Two of its fields answer to one name, which costs only this type's messages.
            return Node()
        places = {index: nodes.member(name) for name, index in picked.items()}
        fields, slots = self._lay_out(kind, places, is_top=True)
        return Node(PARENT, Place(b"{", b"}"), walker.MESSAGE, fields, slots=slots)

    def _lay_out_inner(self, kind: Any) -> _Layout:
        places = [nodes.member(field.name) for field in kind.fields]
        if kind.GetOptions().map_entry:
            places = [KEY if kind.fields[0].type == Field.TYPE_STRING else KEY.around(b'"', b'"'), ALONE]
        elif _is_wrapper(kind):
            is_quoted = kind.fields[0].type in (Field.TYPE_INT64, Field.TYPE_UINT64)
            places = [Place(b'"', b'"') if is_quoted else ALONE]
        return self._lay_out(kind, dict(enumerate(places)), is_top=False)

    def _lay_out(self, kind: Any, places: Mapping[int, Place], *, is_top: bool) -> _Layout:
        """Only the fields that have `places` are kept. Those of a oneof share a slot, so the last one stands."""
        is_entry = kind.GetOptions().map_entry and not is_top
        slot_of: dict[Any, int] = {}
        fields: list[Node] = []
        slots: list[Node] = []
        for index in places:
            field = kind.fields[index]
            if slot_of.setdefault(field.containing_oneof or field, len(slots)) == len(slots):
                slots.append(self._unset(field, places[index], is_top=is_top, is_entry=is_entry))
        for index, field in enumerate(kind.fields):
            node = self._value(
                field, ELEMENT if field.is_repeated else places.get(index, ALONE), is_top=is_top
            )
            may_be_null = bool(field.message_type) and node.form != PARENT
            fields.append(
                replace(
                    node,
                    number=field.number,
                    is_kept=index in places,
                    slot=slot_of.get(field.containing_oneof or field, nodes.NO_SLOT),
                    is_repeated=field.is_repeated,
                    omits_null=may_be_null and not (is_top or is_entry or field.is_repeated),
                )
            )
        return _Layout(sorted(fields, key=lambda node: node.number), slots)

    def _unset(self, field: Any, place: Place, *, is_top: bool, is_entry: bool) -> Node:
        """A field left at its default is that default, not missing, unless the field tracks presence."""
        if field.is_repeated:
            return Node(PARENT, place.around(b"{", b"}") if _is_map(field) else place.around(b"[", b"]"))
        if field.has_presence and not is_entry:
            return Node(place=place.around(b"null")) if is_top else Node()
        return self._value(field, place, is_top=is_top)

    def _value(self, field: Any, place: Place, *, is_top: bool) -> Node:
        if field.message_type:
            return self._message(field, place)
        if field.enum_type:
            encoding = walker.CLOSED_ENUM if field.enum_type.is_closed else walker.INT32
            return Node(nodes.SYMBOL, place, encoding, self._symbols(field.enum_type))
        node = replace(_SCALARS[field.type], place=place)
        if field.type == Field.TYPE_STRING and _must_be_utf8(field):
            return replace(node, encoding=walker.UTF8)
        return (
            replace(node, speller=spellers.exact_singles)
            if is_top and field.type == Field.TYPE_FLOAT
            else node
        )

    def _message(self, field: Any, place: Place) -> Node:
        kind = field.message_type
        encoding = walker.GROUP if field.type == Field.TYPE_GROUP else walker.MESSAGE
        node = Node(
            PARENT, place, encoding, lambda: self._inner(kind).fields, slots=lambda: self._inner(kind).slots
        )
        if _is_map(field):
            return replace(node, encoding=walker.MAP_ENTRY)
        if _is_wrapper(kind):
            return node
        if kind.full_name == "google.protobuf.Timestamp" and len(kind.fields) == 2:
            return replace(node, form=nodes.TIMESTAMP)
        if kind.file.package == "google.protobuf" or kind.full_name == _DECIMAL:
            return replace(node, form=SPELT, speller=self._speller(kind), slots=())
        return replace(node, place=place.around(b"{", b"}"))


def compile_schema(text: str, imports: dict[str, str], names: tuple[str, ...], folder: Path | None) -> Schema:
    kinds = list(run_protoc(text, imports, folder).message_types_by_name.values())
    try:
        to_json = partial(transcode, walker.walk, nodes.table_of(_Builder(names).scope(Node(), kinds)))
    except RecursionError:
        raise BadSchema("the Protobuf schema has too long a chain of types") from None
    return Schema(
        to_json, to_json, list(dict.fromkeys(field.name for kind in kinds for field in kind.fields))
    )
