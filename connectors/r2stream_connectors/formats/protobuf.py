"""A Protobuf schema as nodes. Google's runtime reads the rarer of its well-known types."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from r2stream.errors import InputError
from r2stream.io import Wanted, pick_columns
from r2stream_connectors.formats import nodes, spellers
from r2stream_connectors.formats import protobuf_walk as walker
from r2stream_connectors.formats.compiled import BadSchema, Schema, ToJson, transcode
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
from r2stream_connectors.formats.picks import WHOLE, Picks, picks_in, picks_of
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
    return (kind.file.package, kind.file.name, len(kind.fields)) == (
        "google.protobuf",
        "google/protobuf/wrappers.proto",
        1,
    )


class _Layout(NamedTuple):
    fields: list[Node]
    slots: list[Node]


class _Builder:
    """Each type is laid out once for each choice of its fields, however many fields have it."""

    def __init__(self, wanted: Wanted) -> None:
        self._names, self._picks = wanted.names, picks_of(wanted)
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
        places = {kind.fields[index]: nodes.member(name) for name, index in picked.items()}
        fields, slots = self._lay_out(kind, places, self._picks, is_top=True)
        return Node(PARENT, Place(b"{", b"}"), walker.MESSAGE, fields, slots=slots)

    def _lay_out_inner(self, kind: Any, picks: Picks) -> _Layout:
        if kind.GetOptions().map_entry:
            key, value = kind.fields
            places = {key: KEY if key.type == Field.TYPE_STRING else KEY.around(b'"', b'"'), value: ALONE}
        elif _is_wrapper(kind):
            (value,) = kind.fields
            places = {
                value: Place(b'"', b'"') if value.type in (Field.TYPE_INT64, Field.TYPE_UINT64) else ALONE
            }
        else:
            places = {field: nodes.member(field.name) for field in kind.fields if picks_in(picks, field.name)}
        return self._lay_out(kind, places, picks, is_top=False)

    def _lay_out(self, kind: Any, places: Mapping[Any, Place], picks: Picks, *, is_top: bool) -> _Layout:
        """Only the fields that have `places` are kept. Those of a oneof share a slot, so the last one stands."""
        is_entry = kind.GetOptions().map_entry and not is_top
        slot_of: dict[Any, int] = {}
        layout = _Layout([], [])
        for field, place in places.items():
            if (group := field.containing_oneof or field) not in slot_of:
                slot_of[group] = len(layout.slots)
                layout.slots.append(self._unset(field, place, is_top=is_top, is_entry=is_entry))
        for field in sorted(kind.fields, key=attrgetter("number")):
            place = ELEMENT if field.is_repeated else places.get(field, ALONE)
            node = self._value(field, place, picks_in(picks, field.name), is_top=is_top)
            may_be_null = bool(field.message_type) and node.form != PARENT
            layout.fields.append(
                replace(
                    node,
                    number=field.number,
                    is_kept=field in places,
                    slot=slot_of.get(field.containing_oneof or field, nodes.NO_SLOT),
                    is_repeated=field.is_repeated,
                    omits_null=may_be_null and not (is_top or is_entry or field.is_repeated),
                )
            )
        return layout

    def _unset(self, field: Any, place: Place, *, is_top: bool, is_entry: bool) -> Node:
        """A field left at its default is that default, not missing, unless the field tracks presence."""
        if field.is_repeated:
            return Node(PARENT, place.around(b"{", b"}") if _is_map(field) else place.around(b"[", b"]"))
        if field.has_presence and not is_entry:
            return Node(place=place.around(b"null")) if is_top else Node()
        return self._value(field, place, WHOLE, is_top=is_top)

    def _value(self, field: Any, place: Place, picks: Picks, *, is_top: bool) -> Node:
        if field.message_type:
            return self._message(field, place, picks)
        if field.enum_type:
            encoding = walker.CLOSED_ENUM if field.enum_type.is_closed else walker.INT32
            return Node(nodes.SYMBOL, place, encoding, self._symbols(field.enum_type))
        node = replace(_SCALARS[field.type], place=place)
        if field.type == Field.TYPE_STRING and _must_be_utf8(field):
            return replace(node, encoding=walker.UTF8)
        if field.type == Field.TYPE_FLOAT and is_top:
            return replace(node, speller=spellers.exact_singles)
        return node

    def _message(self, field: Any, place: Place, picks: Picks) -> Node:
        kind = field.message_type
        is_special = kind.file.package == "google.protobuf" or kind.full_name == _DECIMAL
        layout = partial(self._inner, kind, WHOLE if is_special or _is_map(field) else picks)
        encoding = walker.GROUP if field.type == Field.TYPE_GROUP else walker.MESSAGE
        node = Node(PARENT, place, encoding, lambda: layout().fields, slots=lambda: layout().slots)
        if _is_map(field):
            return replace(node, encoding=walker.MAP_ENTRY)
        if not is_special:
            return replace(node, place=place.around(b"{", b"}"))
        if _is_wrapper(kind):
            return node
        if kind.name == "Timestamp" and len(kind.fields) == 2:
            return replace(node, form=nodes.TIMESTAMP)
        return replace(node, form=SPELT, speller=self._speller(kind), slots=())


def compile_schema(text: str, imports: dict[str, str], wanted: Wanted, folder: Path | None) -> Schema:
    kinds = list(run_protoc(text, imports, folder).message_types_by_name.values())

    def reader(own: Wanted) -> ToJson:
        return partial(transcode, walker.walk, nodes.table_of(_Builder(own).scope(Node(), kinds)))

    field_names = list(dict.fromkeys(field.name for kind in kinds for field in kind.fields))
    try:
        return Schema(reader(wanted), reader(Wanted(wanted.names)), field_names)
    except RecursionError:
        raise BadSchema("the Protobuf schema has too long a chain of types") from None
