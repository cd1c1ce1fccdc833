"""Binary message keys as text or JSON, in which a tombstone's id can be found."""

import threading

import numpy as np

from r2stream.errors import R2StreamError, log
from r2stream.io import Wanted
from r2stream_connectors.formats.frames import Envelope, Values, find_frames
from r2stream_connectors.formats.schemas import Schemas

# Large integer keys look like frames of many schemas, and the registry must not be asked for each.
_MAX_SCHEMAS = 8
_SEEN_KEYS = 8
_INTEGER_BYTES = (4, 8)


class KeyDecoder:
    def __init__(self, paths: tuple[str, ...], registry: str | None) -> None:
        names = (name for path in paths for each in path.split("|") for name in each.split("."))
        self._schemas = Schemas(Wanted(tuple(dict.fromkeys(names))), registry, None)
        self._may_ask = self._schemas.has_registry
        # Topics whose keys have shown that they are no text, since some integers look like it.
        self._of_integers: set[str] = set()

    def look_at(self, keys: Values, envelope: Envelope) -> None:
        """At a few, before any is read."""
        present = np.flatnonzero(keys.stops > keys.starts)
        for record in present[:: len(present) // _SEEN_KEYS + 1].tolist():
            key = keys.data[keys.starts[record] : keys.stops[record]].tobytes()
            topic = envelope.topics[envelope.topic_of[record]]
            is_text = key.decode(errors="surrogateescape").isprintable()
            if len(key) in _INTEGER_BYTES and not is_text:
                self._of_integers.add(topic)
            elif len(key) not in _INTEGER_BYTES and is_text:
                self._of_integers.discard(topic)

    def fetch_schemas(self, keys: Values, envelope: Envelope | None, stop: threading.Event) -> str | None:
        """As `ValueDecoder.fetch_schemas`."""
        if not self._may_ask:
            return None
        frames = find_frames(keys, envelope).kinds
        schemas = [frame.schema for frame in frames if frame.schema.id] if len(frames) <= _MAX_SCHEMAS else []
        try:
            return self._schemas.fetch(schemas, stop)
        except R2StreamError as error:  # A user may have rights only to the values' subjects.
            log.warning("tombstones are rejected, since their keys cannot be read: %s", error)
            self._may_ask = False
            return None

    def plain(self, topic: str, key: bytes) -> bytes:
        """Of Avro, Protobuf and JSON in Confluent's frame, and of Java's `Integer` and `Long`."""
        is_integer = topic in self._of_integers and len(key) in _INTEGER_BYTES
        if not is_integer and not key.startswith(b"\0"):
            return key
        first, none = np.zeros(1, np.int64), np.full(1, -1)
        spans = Values(np.frombuffer(key, np.uint8), first, first + len(key))
        frames = find_frames(spans, Envelope([topic], first, none, none))
        if schema := frames.kinds and self._schemas.get(frames.kinds[0].schema):
            if schema.to_shown_json is None:
                return key[frames.starts[0] :]
            document = schema.to_shown_json(spans._replace(starts=frames.starts))
            if document.sizes[0]:
                return document.parts[0].tobytes()
        return b"%d" % int.from_bytes(key, signed=True) if is_integer else key
