"""Avro and Protobuf schemas, from a Schema Registry or a file."""

import base64
import http.client
import json
import logging
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from r2stream.engine.connectors import Options
from r2stream.errors import ConnectorError, InputError

log = logging.getLogger("r2stream")

_TIMEOUT_S = 5.0
_RETRY_S = 1.0
# An id that the registry did not know may be one that has not reached this replica yet.
_UNKNOWN_FOR_S = 10.0
_SCHEMA_NOT_FOUND = 40403
_MODULES = {"AVRO": "avro", "PROTOBUF": "protobuf"}


class Schema(NamedTuple):
    read: Callable[[bytes], Any]
    field_names: list[str]


def _compile(
    kind: str, text: str, imports: dict[str, str], names: tuple[str, ...], folder: Path | None = None
) -> Schema:
    """`imports` holds the schemas that `text` refers to, each before those that need it."""
    if kind == "JSON":
        return Schema(json.loads, list(json.loads(text).get("properties", ())))
    try:
        module = import_module(f"r2stream_connectors.formats.{_MODULES[kind]}")
    except ImportError:
        raise InputError(
            f"these messages are {kind.title()}. Install the extra: r2stream[{_MODULES[kind]}]"
        ) from None
    return Schema(*module.compile_schema(text, imports, names, folder))


class Registry:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise InputError("--registry takes an http:// or https:// address")
        # Without the user and password, so that it can go in messages.
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
        login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        self._login = base64.b64encode(login.encode()).decode() if parts.username else None

    def get(self, path: str) -> dict[str, Any] | None:
        """None if the registry has no such schema. Raises OSError where trying again may help."""
        request = urllib.request.Request(self.url + path)
        if self._login:
            request.add_unredirected_header("Authorization", f"Basic {self._login}")
        try:
            try:
                with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
                    return dict(json.load(response))
            except urllib.error.HTTPError as error:
                if error.code in (401, 403):
                    raise ConnectorError(
                        f"the Schema Registry at {self.url} refuses our user or password"
                    ) from None
                if error.code == 404 and json.load(error).get("error_code") == _SCHEMA_NOT_FOUND:
                    return None
                raise
        except (ValueError, http.client.HTTPException) as error:
            raise OSError(f"its answer is not a schema ({error})") from None

    def imports_of(self, entry: dict[str, Any], imports: dict[str, str], depth: int = 0) -> dict[str, str]:
        for reference in entry.get("references") or () if depth < 32 else ():
            if reference["name"] not in imports:
                found = (
                    self.get(
                        f"/subjects/{quote(reference['subject'], safe='')}/versions/{int(reference['version'])}"
                    )
                    or {}
                )
                self.imports_of(found, imports, depth + 1)[reference["name"]] = found.get("schema", "")
        return imports


class Schemas:
    def __init__(self, names: tuple[str, ...], options: Options) -> None:
        self._names = names
        self._registry = Registry(options.registry) if options.registry else None
        self._known: dict[int, Schema] = {}
        self._unknown_until_s: dict[int, float] = {}
        self._from_file: Schema | None = None
        if options.schema:
            path = Path(options.schema)
            kind = "PROTOBUF" if path.suffix == ".proto" else "AVRO"
            self._from_file = _compile(kind, path.read_text("utf-8-sig"), {}, names, path.parent)
        self.is_configured = self._registry is not None

    def _schema(self, schema_id: int) -> Schema | None:
        return self._known.get(schema_id, self._from_file)

    def reader(self, schema_id: int) -> Callable[[bytes], Any] | None:
        schema = self._schema(schema_id)
        return schema.read if schema else None

    def field_names(self, schema_id: int) -> list[str]:
        schema = self._schema(schema_id)
        return schema.field_names if schema else []

    def fetch(self, ids: Iterable[int], stop: threading.Event) -> bool:
        assert self._registry
        self._unknown_until_s = {
            each: until for each, until in self._unknown_until_s.items() if until > time.monotonic()
        }
        was_down = False
        for schema_id in ids:
            while schema_id not in self._known and schema_id not in self._unknown_until_s:
                try:
                    self._fetch_one(self._registry, schema_id)
                except OSError as error:
                    if not was_down:
                        log.warning(
                            "the Schema Registry at %s is unavailable: %s. Waiting for it",
                            self._registry.url,
                            error,
                        )
                    was_down = True
                    if stop.wait(_RETRY_S):
                        return False
        return True

    def _fetch_one(self, registry: Registry, schema_id: int) -> None:
        entry = registry.get(f"/schemas/ids/{schema_id}")
        if entry is None:
            self._unknown_until_s[schema_id] = time.monotonic() + _UNKNOWN_FOR_S
        else:
            self._known[schema_id] = _compile(
                entry.get("schemaType", "AVRO"), entry["schema"], registry.imports_of(entry, {}), self._names
            )
