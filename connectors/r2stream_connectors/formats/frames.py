"""Which schema each message names, in Confluent's wire format: before its value, or in a header."""

from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

import numpy as np

from r2stream.io import Bytes, Ints
from r2stream.text.buffers import Mask

SCHEMA_HEADER = "__value_schema_id"
# A zero byte and an id, or in a header also a one and a GUID.
_ID_BYTES = 5
_GUID_BYTES = 17


class Values(NamedTuple):
    """Spans of a buffer. That of a message with no value is from -1 to -1."""

    data: Bytes
    starts: Ints
    stops: Ints

    def first_bytes(self) -> Bytes:
        return self.data.take(self.starts, mode="clip")

    def only(self, messages: Ints) -> Values:
        return Values(self.data, self.starts[messages], self.stops[messages])


class Envelope(NamedTuple):
    """Each message's index into `topics`, and the span of its `SCHEMA_HEADER` in the values' buffer."""

    topics: Sequence[str]
    topic_of: Ints
    starts: Ints
    stops: Ints

    def only(self, messages: Ints) -> Envelope:
        return Envelope(self.topics, self.topic_of[messages], self.starts[messages], self.stops[messages])


class SchemaId(NamedTuple):
    # Two of a registry's contexts may use one number for different schemas, and the topic tells which.
    topic: str
    id: int | UUID


class Frame(NamedTuple):
    schema: SchemaId
    # What a header holds after the id, and a body would otherwise begin with: Protobuf's message indexes.
    lead: bytes = b""


class Frames(NamedTuple):
    kinds: list[Frame]
    messages: Ints
    # For each of `messages`: its index into `kinds`, and where its body starts.
    kind_of: Ints
    starts: Ints

    def only(self, keep: Mask) -> Frames:
        return Frames(self.kinds, self.messages[keep], self.kind_of[keep], self.starts[keep])


def _header_frame(topic: str, header: bytes) -> Frame:
    if header[0] == 0:
        return Frame(SchemaId(topic, int.from_bytes(header[1:_ID_BYTES], signed=True)), header[_ID_BYTES:])
    return Frame(SchemaId(topic, UUID(bytes=header[1:_GUID_BYTES])), header[_GUID_BYTES:])


def _in_headers(values: Values, envelope: Envelope) -> Frames:
    magic, sizes = values.data.take(envelope.starts, mode="clip"), envelope.stops - envelope.starts
    is_id = ((magic == 0) & (sizes >= _ID_BYTES)) | ((magic == 1) & (sizes >= _GUID_BYTES))
    messages = np.flatnonzero(is_id & (values.starts >= 0))
    own, data = envelope.only(messages), values.data.data
    numbers: dict[tuple[int, bytes], int] = {}
    spans = zip(own.topic_of.tolist(), own.starts.tolist(), own.stops.tolist(), strict=True)
    kind_of = [numbers.setdefault((topic, bytes(data[at:stop])), len(numbers)) for topic, at, stop in spans]
    kinds = [_header_frame(envelope.topics[topic], header) for topic, header in numbers]
    return Frames(kinds, messages, np.array(kind_of, np.int64), values.starts[messages])


def _in_prefixes(values: Values, envelope: Envelope | None, taken: Ints) -> Frames:
    is_framed = (values.first_bytes() == 0) & (values.stops - values.starts >= _ID_BYTES)
    is_framed[taken] = False
    messages = np.flatnonzero(is_framed)
    if not len(messages):
        return Frames([], messages, messages, messages)
    starts, topics = values.starts[messages], envelope.topics if envelope else [""]
    ids = values.data[starts[:, np.newaxis] + np.arange(1, _ID_BYTES)].view(">i4").ravel().astype(np.int64)
    keys = ids * len(topics) + (envelope.topic_of[messages] if envelope else 0)
    distinct, kind_of = np.unique(keys, return_inverse=True)
    kinds = [Frame(SchemaId(topics[key % len(topics)], key // len(topics))) for key in distinct.tolist()]
    return Frames(kinds, messages, kind_of, starts + _ID_BYTES)


def find_frames(values: Values, envelope: Envelope | None) -> Frames:
    """A header wins over a prefix, since a body may begin with a zero."""
    if envelope is None:
        return _in_prefixes(values, None, values.starts[:0])
    headed = _in_headers(values, envelope)
    prefixed = _in_prefixes(values, envelope, headed.messages)
    return Frames(
        headed.kinds + prefixed.kinds,
        np.concatenate((headed.messages, prefixed.messages)),
        np.concatenate((headed.kind_of, prefixed.kind_of + len(headed.kinds))),
        np.concatenate((headed.starts, prefixed.starts)),
    )
