"""A dataclass field that is also a flag, a key of the config file and an argument in Python."""

import enum
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import field, fields
from typing import Any, NamedTuple

from r2stream.errors import InputError


class Is(enum.Flag):
    PLAIN = 0
    # Which commands take it, beside `run`: `peek`, and those that only write results.
    PEEKED = enum.auto()
    FOR_SINKS = enum.auto()
    # Of no use on one finite table; and of none without --id.
    LASTING = enum.auto()
    FOR_LABELS = enum.auto()
    # What a resume may change: nothing, which would mix two meanings in the panes; or only upwards.
    FIXED = enum.auto()
    RISING = enum.auto()
    # A resume that leaves it out takes the state file's.
    INHERITED = enum.auto()


class Option(NamedTuple):
    default: Any
    help: str
    metavar: str
    traits: Is
    # Given a value as a user wrote it, and the flag that an error should blame.
    parse: Callable[[Any, str], Any] | None
    # For `click.Option`, such as `type` and `envvar`.
    more: Mapping[str, Any]


def option(
    default: Any, help: str, metavar: str = "", traits: Is = Is.PLAIN, parse: Any = None, **more: Any
) -> Any:
    """A default of False makes a switch, () a flag that repeats, and {} a table of NAME=VALUE."""
    metadata = {Option: Option(default, help, metavar, traits, parse, more)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def declared(kind: Any) -> dict[str, Option]:
    return {each.name: each.metadata[Option] for each in fields(kind) if Option in each.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parsed(kind: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the given values that `kind` has fields for. None stands for the default."""
    values = {}
    for name, value in given.items():
        if value is not None and (own := kind.__dataclass_fields__.get(name)):
            parse = Option in own.metadata and own.metadata[Option].parse
            values[name] = parse(value, flag(name)) if parse else value
    return values


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f'there is no argument "{name}" here. There are: {", ".join(known)}')
