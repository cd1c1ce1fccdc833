"""Protobuf values, through protoc and Google's runtime."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import grpc_tools  # noqa: F401 - run below as a program; this fails early if it is missing
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from r2stream.engine.batch import pick_columns
from r2stream.errors import InputError

_MAIN = "r2stream_value.proto"


def _run_protoc(text: str, imports: dict[str, str], folder: Path | None) -> Any:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name).resolve()
        for file, source in (imports | {_MAIN: text}).items():
            path = (work / file).resolve()
            if not path.is_relative_to(work):
                raise InputError(f'the Protobuf schema imports "{file}", which is not a relative path')
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source, "utf-8")
        search = [f"-I{each.resolve()}" for each in (work, folder) if each]
        command = [
            sys.executable,
            "-m",
            "grpc_tools.protoc",
            *search,
            "--include_imports",
            f"-o{work / 'out'}",
            _MAIN,
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            faults = re.findall(r"^\S+\.proto:.*", done.stderr.replace(f"{work}/", ""), re.MULTILINE)
            raise InputError(f"the Protobuf schema is not valid: {' '.join(faults).replace(_MAIN, 'line')}")
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString((work / "out").read_bytes()).file:
            pool.Add(file)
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
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _getter(field: Any) -> Callable[[Any], Any]:
    """A field left at its default is that default, not missing, unless the field tracks presence."""
    name, get = field.name, attrgetter(field.name)
    convert: Callable[[Any], Any] | None = None
    if field.message_type and field.message_type.GetOptions().map_entry:
        return lambda message: _plain(message)[name]
    if field.message_type:
        convert = _plain
    elif field.enum_type:
        labels = {value.number: value.name for value in field.enum_type.values}
        convert = lambda number: labels.get(number, number)  # noqa: E731
    if field.is_repeated:
        return lambda message: list(map(convert, get(message)) if convert else get(message))
    value: Callable[[Any], Any] = (lambda message: convert(get(message))) if convert else get
    return (
        (lambda message: value(message) if message.HasField(name) else None) if field.has_presence else value
    )


def compile_schema(
    text: str, imports: dict[str, str], names: tuple[str, ...], folder: Path | None
) -> tuple[Callable[[bytes], Any], list[str]]:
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

    def read(body: bytes) -> Any:
        path, start = ((0,), 1) if body[0] == 0 else _message_path(body)
        parse, getters = reader(path)
        message = parse(body[start:])
        return {name: get(message) for name, get in getters}

    return read, list(dict.fromkeys(field.name for kind in types for field in kind.fields))
