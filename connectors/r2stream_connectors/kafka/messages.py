"""Records as batches: fields from the value, the key, the headers and the record's time."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from r2stream.io import RECORD_KEY, RECORD_TIME, Batch, Ints, Numbered, Spelling, Wanted
from r2stream.text.buffers import gather_text, text_array, to_arrow
from r2stream_connectors.formats.frames import SCHEMA_HEADER, Envelope, Values
from r2stream_connectors.formats.keys import KeyDecoder
from r2stream_connectors.formats.values import Decoded, ValueDecoder
from r2stream_connectors.kafka import wire
from r2stream_connectors.kafka.batches import Records

_TOPIC, _PARTITION, _HEADER = "kafka:topic", "kafka:partition", "kafka:header."


def lane_name(topic: str, partition: int) -> str:
    return f"{topic}[{partition}]"


def _wanted_headers(wanted: Wanted) -> list[str]:
    return [name.removeprefix(_HEADER) for name in wanted.names if name.startswith(_HEADER)]


def header_names(wanted: Wanted, decoder: ValueDecoder) -> list[str]:
    """The one that names a value's schema comes last."""
    return _wanted_headers(wanted) + [SCHEMA_HEADER] * decoder.reads_envelope


def values_of(records: Records, decoder: ValueDecoder) -> tuple[Values, Envelope | None]:
    table, topics = records.table, [partition.topic for partition in records.partitions]
    envelope = Envelope(topics, table[wire.BATCH], table[-2], table[-1]) if decoder.reads_envelope else None
    return Values(records.data, table[wire.VALUE], table[wire.VALUE + 1]), envelope


def keys_of(records: Records) -> tuple[Values, Envelope]:
    table, topics = records.table, [partition.topic for partition in records.partitions]
    none = np.broadcast_to(-1, table.shape[1])
    return Values(records.data, table[wire.KEY], table[wire.KEY + 1]), Envelope(
        topics, table[wire.BATCH], none, none
    )


def _envelope_fields(records: Records, messages: Ints | slice, wanted: Wanted) -> dict[str, pa.Array]:
    def part(row: int) -> Ints:
        return np.ascontiguousarray(records.table[row][messages])

    def text(row: int) -> pa.Array:
        return gather_text(records.data, part(row), part(row + 1))

    partitions = records.partitions
    makers: dict[str, Callable[[], pa.Array]] = {
        RECORD_KEY: lambda: text(wire.KEY),
        RECORD_TIME: lambda: to_arrow(times_ms := part(wire.TIME), times_ms >= 0, pa.timestamp("ms", "UTC")),
        _TOPIC: lambda: text_array([each.topic for each in partitions]).take(to_arrow(part(wire.BATCH))),
        _PARTITION: lambda: to_arrow(np.array([each.partition for each in partitions])[part(wire.BATCH)]),
    }
    columns = {name: make() for name, make in makers.items() if name in wanted.names}
    headers = enumerate(_wanted_headers(wanted))
    return columns | {_HEADER + name: text(wire.HEADERS + 2 * index) for index, name in headers}


def _batch(
    records: Records, decoded: Decoded, keys: KeyDecoder, wanted: Wanted, origin: str, spelling: Spelling
) -> Batch:
    table, messages = records.table, decoded.messages
    lanes = [lane_name(*partition) for partition in records.partitions]
    lane_ends = table[wire.BATCH].searchsorted(np.arange(len(lanes)), "right")
    lane_ends = lane_ends if messages is None else messages.searchsorted(lane_ends)
    envelope = _envelope_fields(records, slice(None) if messages is None else messages, wanted)

    def offsets_of(some: Ints) -> tuple[Ints, Ints]:
        own = some if messages is None else messages[some]
        return table[wire.BATCH, own], table[wire.OFFSET, own]

    place = Numbered([f"{lane} offset " for lane in lanes], offsets_of)

    def plain_key(record: int, key: bytes) -> bytes:
        message = record if messages is None else messages[record]
        return keys.plain(records.partitions[table[wire.BATCH, message]].topic, key)

    batch = decoded.as_batch(int(lane_ends[-1]), envelope, origin, place, spelling)
    present = [name for name, column in envelope.items() if column.null_count < len(column)]
    batch.names = lambda: decoded.names() + present
    batch.plain_key = plain_key
    batch.lanes = list(zip(lanes, lane_ends.tolist(), strict=True))
    return batch


def batches_of(
    records: Records, decoder: ValueDecoder, keys: KeyDecoder, wanted: Wanted, origin: str, spelling: Spelling
) -> list[Batch]:
    parts = decoder.decode(*values_of(records, decoder))
    return [_batch(records, decoded, keys, wanted, origin, spelling) for decoded in parts]
