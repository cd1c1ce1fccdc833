"""A Schema Registry's REST API. "There is no such schema" is believed only from what proves to be a registry."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import msgspec

from r2stream import io
from r2stream.errors import ConnectorError, InputError
from r2stream_connectors.formats.compiled import BadSchema
from r2stream_connectors.formats.frames import SchemaId

# No such subject, version or schema.
_NOT_FOUND_CODES = (40401, 40402, 40403)
_DENIED = (401, 403)
_MAX_DEPTH = 32


class _Reference(msgspec.Struct):
    name: str
    subject: str
    version: int


class Entry(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    references: list[_Reference] | None = None
    subject: str | None = None


class _Reply(NamedTuple):
    status: int
    # None unless it is JSON.
    body: Any


def _context(subject: str | None) -> str:
    match = re.match(r":\.[^:]*:", subject or "")
    return match[0] if match else ""


class Registry:
    """Its calls raise OSError where trying again may help."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise InputError("--registry takes an http:// or https:// address")
        # Without the user and password, so that it can go in messages.
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
        if "@" in self.url:
            raise InputError(
                "in the address for --registry, write a password's / as %2F, # as %23 and ? as %3F"
            )
        self._login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None

    def _ask(self, path: str) -> _Reply:
        answer = io.http_request("GET", self.url + path, self._login)
        if answer.status_code >= 500 or answer.status_code in (408, 429):
            raise OSError(f"it answers with status {answer.status_code}")
        try:
            return _Reply(answer.status_code, json.loads(answer.content))
        except ValueError:
            return _Reply(answer.status_code, None)

    def _lists(self, path: str) -> bool:
        reply = self._ask(path)
        return reply.status == 200 and isinstance(reply.body, list)

    def _entry(self, path: str, topic: str | None = None) -> Entry | None:
        """None if the registry has no such schema."""
        reply = self._ask(path)
        if (
            reply.status == 404
            and isinstance(reply.body, dict)
            and reply.body.get("error_code") in _NOT_FOUND_CODES
        ):
            return None
        if reply.status in _DENIED:
            # A user who may read the topic's own schemas is denied only what a stray message names.
            if reply.status == 403 and topic and self._lists(f"/subjects/{topic}-value/versions"):
                return None
            raise ConnectorError(f"the Schema Registry at {self.url} refuses our user or password")
        # A proxy gives a 404 too, for a registry that is away. So ask again once it is seen to be there.
        if reply.status != 200 and (self._lists("/schemas/types") or self._lists("/subjects")):
            first, reply = reply, self._ask(path)
            if reply.status == first.status:
                return None
        try:
            return msgspec.convert(reply.body, Entry)
        except msgspec.ValidationError:
            raise OSError(
                f"its answer, with status {reply.status}, is not a registry's. Check --registry"
            ) from None

    def schema(self, name: SchemaId) -> Entry | None:
        if not isinstance(name.id, int):
            return self._entry(f"/schemas/guids/{name.id}", name.topic)
        if name.id < 0:
            return None
        # With the subject, a registry searches its contexts. Some then find only that subject's schemas.
        path = f"/schemas/ids/{name.id}"
        with suppress(ConnectorError):  # The user's rights may be to subjects with other names.
            if entry := self._entry(f"{path}?subject={name.topic}-value"):
                return entry
        return self._entry(path, name.topic)

    def imports_of(self, entry: Entry) -> dict[str, str]:
        """The schemas that `entry` refers to, by name, each before those that need it."""
        imports: dict[str, str] = {}

        def add(referrer: Entry, context: str, depth: int) -> None:
            if depth > _MAX_DEPTH:
                raise BadSchema(f"its references nest more than {_MAX_DEPTH} deep")
            for reference in referrer.references or ():
                if reference.name in imports:
                    continue
                # A subject with no context of its own is in that of the schema that refers to it.
                subject = reference.subject if _context(reference.subject) else context + reference.subject
                path = f"/subjects/{quote(subject, safe='')}/versions/{reference.version}?deleted=true"
                if not (found := self._entry(path)):
                    raise BadSchema(f"it refers to version {reference.version} of {subject!r}, which is gone")
                add(found, _context(subject) or _context(found.subject), depth + 1)
                imports[reference.name] = found.schema

        add(entry, _context(entry.subject), 0)
        return imports
