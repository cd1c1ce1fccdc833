"""Protobuf values, through protoc and Google's runtime."""

import errno
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import google.type
import grpc_tools  # noqa: F401 - run below as a program; this fails early if it is missing
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError

from r2stream.io import pick_columns
from r2stream_connectors.formats.compiled import BadSchema, Schema, as_json

_MAIN = "r2stream_value.proto"
# A registry lists no reference for these. protoc brings google/protobuf itself.
_BUILT_IN = [
    f"-I{Path(__file__).with_name('built_in')}",
    *(f"-Igoogle/type={folder}" for folder in google.type.__path__),
]
_BAD_NAME = (errno.ENAMETOOLONG, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EINVAL)


def _write_sources(work: Path, sources: dict[str, str]) -> None:
    for file, source in sources.items():
        try:
            path = work / (work / file).resolve().relative_to(work)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source, "utf-8", errors="replace")
        except (ValueError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _BAD_NAME:
                raise
            raise BadSchema(
                f"the Protobuf schema imports {file!r:.200}, which is not a relative path"
            ) from None


def _run_protoc(text: str, imports: dict[str, str], folder: Path | None) -> Any:
    """Raises OSError where the fault is this machine's."""
    with tempfile.TemporaryDirectory() as name:
        work = Path(name).resolve()
        _write_sources(work, imports | {_MAIN: text})
        search = [*(f"-I{each.resolve()}" for each in (work, folder) if each), *_BUILT_IN]
        protoc = [sys.executable, "-m", "grpc_tools.protoc"]
        command = [*protoc, *search, "--include_imports", f"-o{work / 'out'}", _MAIN]
        done = subprocess.run(command, capture_output=True, errors="replace", check=False)
        if done.returncode:
            faults = re.findall(r"^\S+\.proto:.*", done.stderr.replace(f"{work}/", ""), re.MULTILINE)
            if not faults:
                raise OSError(f"protoc ended with status {done.returncode}: {done.stderr.strip()[-200:]}")
            raise BadSchema(f"the Protobuf schema is not valid: {' '.join(faults).replace(_MAIN, 'line')}")
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString((work / "out").read_bytes()).file:
            try:
                pool.Add(file)
            except TypeError as error:
                raise BadSchema(f"the Protobuf schema is not valid: {error}") from None
        return pool.FindFileByName(_MAIN)


def _message_path(body: bytes) -> tuple[tuple[int, ...], int]:
    """The indexes that lead to the message's type in its file, as zigzag varints, and where they end."""
    numbers: list[int] = []
    value = shift = 0
    for position, byte in enumerate(body[:64]):
        value, shift = value | (byte & 127) << shift, shift + 7
        if byte < 128:
            numbers.append(value >> 1)
            value = shift = 0
            if len(numbers) > numbers[0]:
                return tuple(numbers[1:]) or (0,), position + 1
    raise ValueError("no message indexes")


def _plain(message: Any) -> Any:
    """Field by field, so that one with no JSON form, such as an Any of an unknown type, costs only itself."""
    kind = message.DESCRIPTOR
    if kind.full_name == "confluent.type.Decimal":
        with suppress(ValueError, ArithmeticError):
            return Decimal(f"{int.from_bytes(message.value, signed=True)}e{-message.scale}")
        return None
    if kind.file.package == "google.protobuf":
        for pool in (kind.file.pool, None):
            with suppress(json_format.Error, TypeError, ValueError, DecodeError):
                return json_format.MessageToDict(
                    message,
                    always_print_fields_with_no_presence=True,
                    preserving_proto_field_name=True,
                    descriptor_pool=pool,
                )
        return None
    return {name: value for name, get in _inner_getters(kind) if (value := get(message)) is not None}


@cache
def _inner_getters(kind: Any) -> list[tuple[str, Callable[[Any], Any]]]:
    return [(field.name, _getter(field, is_inner=True)) for field in kind.fields]


def _converter(field: Any, *, is_inner: bool) -> Callable[[Any], Any] | None:
    if field.message_type:
        return _plain
    if field.enum_type:
        labels = {value.number: value.name for value in field.enum_type.values}
        return lambda number: labels.get(number, number)
    if is_inner and field.type == field.TYPE_FLOAT:  # With the fewest digits, as in Protobuf's own JSON.
        return lambda number: float(str(np.float32(number)))
    return None


def _getter(field: Any, *, is_inner: bool = False) -> Callable[[Any], Any]:
    """A field left at its default is that default, not missing, unless the field tracks presence."""
    name, get = field.name, attrgetter(field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        entry = _converter(field.message_type.fields_by_name["value"], is_inner=True) or (lambda value: value)
        return lambda message: {
            key if isinstance(key, str) else str(key).lower(): entry(value)
            for key, value in get(message).items()
        }
    convert = _converter(field, is_inner=is_inner)
    if field.is_repeated:
        return lambda message: list(map(convert, get(message)) if convert else get(message))
    value: Callable[[Any], Any] = (lambda message: convert(get(message))) if convert else get
    return (
        (lambda message: value(message) if message.HasField(name) else None) if field.has_presence else value
    )


def compile_schema(text: str, imports: dict[str, str], names: tuple[str, ...], folder: Path | None) -> Schema:
    types = list(_run_protoc(text, imports, folder).message_types_by_name.values())

    @cache
    def reader(path: tuple[int, ...]) -> tuple[Any, list[tuple[str, Callable[[Any], Any]]]]:
        kind = types[path[0]]
        for index in path[1:]:
            kind = kind.nested_types[index]
        picked = pick_columns(names, tuple(field.name for field in kind.fields))
        return message_factory.GetMessageClass(kind).FromString, [
            (name, _getter(kind.fields[index])) for name, index in picked.items()
        ]

    def to_json(body: bytes) -> bytes:
        path, start = ((0,), 1) if body[0] == 0 else _message_path(body)
        parse, getters = reader(path)
        message = parse(body[start:])
        return as_json({name: get(message) for name, get in getters})

    return Schema(to_json, list(dict.fromkeys(field.name for kind in types for field in kind.fields)))
