"""Which schema each message names, in Confluent's wire format: before its value, or in a header."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from uuid import UUID

import numpy as np

from r2stream.io import Bytes, IntGrid, Ints, IntsOut, at, inline, kernel

SCHEMA_HEADER = "__value_schema_id"
# A zero byte and an id, or in a header also a one and a GUID.
_ID_BYTES = 5
_GUID_BYTES = 17
_RECENT = 1 << 10
# The columns of a table of examples, each of which is a frame that was not seen lately.
_TOPIC, _START, _LENGTH = range(3)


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

    def by_kind(self) -> Iterator[tuple[Frame, Ints, Ints]]:
        """Each kind, its messages, and where their bodies start."""
        if len(self.kinds) == 1:
            yield self.kinds[0], self.messages, self.starts
            return
        # numpy sorts narrow integers in one pass.
        order = self.kind_of.astype(np.min_scalar_type(len(self.kinds))).argsort(kind="stable")
        edges = np.bincount(self.kind_of).cumsum()[:-1]
        for kind, own in zip(self.kinds, np.split(order, edges), strict=False):
            yield kind, self.messages[own], self.starts[own]


def _frame(topic: str, header: bytes) -> Frame:
    """Of a header, or of a prefix, which is spelt alike."""
    if header[0] == 0:
        return Frame(SchemaId(topic, int.from_bytes(header[1:_ID_BYTES], signed=True)), header[_ID_BYTES:])
    return Frame(SchemaId(topic, UUID(bytes=header[1:_GUID_BYTES])), header[_GUID_BYTES:])


@inline
def _is_same(data: Bytes, start: int, other: int, length: int) -> bool:
    is_same = True
    for step in range(length):
        is_same &= at(data, start + step) == at(data, other + step)
    return is_same


@kernel
def _find_frames(
    data: Bytes,
    starts: Ints,
    stops: Ints,
    topic_of: Ints,
    header_starts: Ints,
    header_stops: Ints,
    found: IntGrid,
    examples: IntGrid,
    recent: IntsOut,
) -> tuple[int, int]:
    """`found` gets each framed message, its example and its body's start. Returns their count, and that of examples.

    `recent` has the last example of each hash.
    """
    count = kinds = 0
    for message in range(len(starts)):
        body, topic = starts[message], topic_of[message]
        start, length = header_starts[message], header_stops[message] - header_starts[message]
        if body < 0:
            continue
        # A header wins over a prefix, since a body may begin with a zero.
        if not ((length >= _ID_BYTES and data[start] == 0) or (length >= _GUID_BYTES and data[start] == 1)):
            if stops[message] - body < _ID_BYTES or data[body] != 0:
                continue
            start, length = body, _ID_BYTES
            body += _ID_BYTES
        mixed = topic
        for step in range(length):
            mixed = mixed * 257 + at(data, start + step)
        kind = at(recent, mixed & _RECENT - 1)
        is_alike = kind >= 0 and examples[kind, _TOPIC] == topic and examples[kind, _LENGTH] == length
        if not (is_alike and _is_same(data, start, examples[kind, _START], length)):
            kind = recent[mixed & _RECENT - 1] = kinds
            examples[kind, _TOPIC], examples[kind, _START], examples[kind, _LENGTH] = topic, start, length
            kinds += 1
        found[0, count], found[1, count], found[2, count] = message, kind, body
        count += 1
    return count, kinds


def find_frames(values: Values, envelope: Envelope | None) -> Frames:
    size = len(values.starts)
    if envelope is None:
        zeros = np.zeros(size, np.int64)
        envelope = Envelope([""], zeros, zeros, zeros)
    found, examples = np.empty((3, size), np.int64), np.empty((size, 3), np.int64)
    starts, stops, topic_of, heads, head_stops = map(np.ascontiguousarray, (*values[1:], *envelope[1:]))
    count, kinds = _find_frames(
        values.data, starts, stops, topic_of, heads, head_stops, found, examples, np.full(_RECENT, -1)
    )
    # There may be several examples of one kind.
    numbers: dict[Frame, int] = {}
    kind_of = [
        numbers.setdefault(
            _frame(envelope.topics[topic], values.data[start : start + length].tobytes()), len(numbers)
        )
        for topic, start, length in examples[:kinds].tolist()
    ]
    messages, example_of, starts = found[:, :count]
    return Frames(list(numbers), messages, np.array(kind_of, np.int64)[example_of], starts)
