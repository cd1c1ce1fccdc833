"""Avro and Protobuf schemas, from a Schema Registry or a file."""

import json
import threading
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from r2stream.errors import InputError, log
from r2stream.io import Wanted
from r2stream.text.names import printable
from r2stream_connectors.formats import avro_walk, protobuf_walk  # noqa: F401 - for `r2stream compile`
from r2stream_connectors.formats.compiled import BadSchema, Schema
from r2stream_connectors.formats.frames import SchemaId
from r2stream_connectors.formats.registry import Registry

_MODULES = {"AVRO": "avro", "PROTOBUF": "protobuf"}


def _json_schema(text: str) -> Schema:
    """The messages need no schema to be read. It only names their fields."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return Schema(None, None, list(map(str, json.loads(text)["properties"])))
    return Schema(None, None, [])


def _compile(
    kind: str, text: str, imports: dict[str, str], wanted: Wanted, folder: Path | None = None
) -> Schema:
    """`imports` holds the schemas that `text` refers to, each before those that need it."""
    if kind not in _MODULES:
        raise BadSchema(f"its type is {kind!r:.50}, and not Avro, Protobuf or JSON")
    try:
        module = import_module(f"r2stream_connectors.formats.{_MODULES[kind]}")
    except ImportError:
        advice = f"Install the extra: r2stream[{_MODULES[kind]}]"
        raise InputError(f"these messages are {kind.title()}. {advice}") from None
    schema: Schema = module.compile_schema(text, imports, wanted, folder)
    return schema


class Schemas:
    def __init__(self, wanted: Wanted, registry: str | None, schema: str | None) -> None:
        self._wanted = wanted
        self._registry = Registry(registry) if registry else None
        # None for a schema that cannot be used. An unknown id is not kept: it may be registered at any moment.
        self._known: dict[SchemaId, Schema | None] = {}
        self._from_file: Schema | None = None
        if schema:
            path = Path(schema)
            kind = "PROTOBUF" if path.suffix == ".proto" else "AVRO"
            self._from_file = _compile(kind, path.read_text("utf-8-sig"), {}, wanted, path.parent)
        self.has_registry = self._registry is not None

    def get(self, name: SchemaId) -> Schema | None:
        return self._known.get(name, self._from_file)

    def fetch(self, names: Iterable[SchemaId], stop: threading.Event) -> str | None:
        """Returns why not all could be asked for, if so."""
        assert self._registry
        for name in dict.fromkeys(names):
            if name in self._known:
                continue
            if stop.is_set():
                return "the run is stopping"
            try:
                self._fetch_one(self._registry, name)
            except OSError as error:
                where = f"the Schema Registry at {self._registry.url}"
                return f"cannot get schema {name.id} from {where}: {error}. Waiting for it"
        return None

    def _fetch_one(self, registry: Registry, name: SchemaId) -> None:
        if (entry := registry.schema(name)) is None:
            return
        kind = entry.schema_type or "AVRO"
        try:
            if kind == "JSON":
                self._known[name] = _json_schema(entry.schema)
            else:
                self._known[name] = _compile(kind, entry.schema, registry.imports_of(entry), self._wanted)
        except BadSchema as error:
            log.warning("messages of schema %s are rejected: %s", name.id, printable(str(error))[:500])
            self._known[name] = None
