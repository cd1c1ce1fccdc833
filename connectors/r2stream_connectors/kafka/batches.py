"""From fetched bytes to records: checksums, transactions and decompression."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cramjam
import numpy as np
from crc32c import crc32c
from kafka import TopicPartition

from r2stream.io import Bytes, Ints
from r2stream.text.buffers import text_array, text_buffers
from r2stream_connectors.kafka import wire
from r2stream_connectors.kafka.seam import Fetched

MAX_UNPACKED_BYTES = 64 << 20
PIECE_BYTES = 4 << 20
_XERIAL_MAGIC, _XERIAL_HEADER_BYTES = b"\x82SNAPPY\0", 16
_UNPACKABLE = f"corrupt, or unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB"
_NOTE = f"({_UNPACKABLE})".encode()
# A record with that note for its value, and no key or headers. Lengths are zigzag varints, here of one byte.
_STAND_IN = bytes([2 * (len(_NOTE) + 6), 0, 0, 0, 1, 2 * len(_NOTE), *_NOTE, 0])

# Told of a batch that cannot be read: its partition, first and last offset, and why. It may raise.
OnLoss = Callable[[TopicPartition, int, int, str], None]


class Run(NamedTuple):
    """Consecutive uncompressed batches of one partition, and the position after them."""

    partition: TopicPartition
    data: Bytes
    batches: Ints
    from_offset: int
    next_offset: int
    epoch: int


class Records(NamedTuple):
    data: Bytes
    # As `wire.walk` gives it, but with each record's index into `partitions` in place of its batch.
    table: Ints
    partitions: list[TopicPartition]


def _unsnappy(body: memoryview, out: memoryview) -> int:
    if body[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        return int(cramjam.snappy.decompress_raw_into(body, out))
    position, filled = _XERIAL_HEADER_BYTES, 0
    while position < len(body):
        end = position + 4 + int.from_bytes(body[position : position + 4])
        filled += cramjam.snappy.decompress_raw_into(body[position + 4 : end], out[filled:])
        position = end
    return filled


_CODECS: dict[int, Callable[[memoryview, memoryview], int]] = {
    1: cramjam.gzip.decompress_into,
    2: _unsnappy,
    3: cramjam.lz4.decompress_into,
    4: cramjam.zstd.decompress_into,
}


def _is_committed(batches: Ints, aborted: list[tuple[int, int]]) -> np.ndarray:
    keep = batches[:, wire.ATTRIBUTES] & wire.CONTROL == 0
    transactional = batches[:, wire.ATTRIBUTES] & wire.TRANSACTIONAL != 0
    for producer, first_offset in aborted:
        is_own = transactional & (batches[:, wire.PRODUCER] == producer)
        own = np.flatnonzero(is_own & (batches[:, wire.LAST_OFFSET] >= first_offset))
        markers = np.flatnonzero(batches[own, wire.IS_ABORT])
        keep[own[: markers[0] if len(markers) else None]] = False
    return keep  # type: ignore[no-any-return]


class Unpacker:
    def __init__(self, header_names: Sequence[str], on_loss: OnLoss) -> None:
        self._on_loss = on_loss
        self._headers = text_buffers(text_array(header_names))
        # Its pages cost no memory until they are written, and a codec stops at its end.
        self._scratch = np.empty(PIECE_BYTES + MAX_UNPACKED_BYTES, np.uint8)

    def _lose(self, partition: TopicPartition, batch: Ints, why: str) -> None:
        self._on_loss(partition, int(batch[wire.FIRST_OFFSET]), int(batch[wire.LAST_OFFSET]), why)

    def _give_up(self, partition: TopicPartition, batch: Ints, out: memoryview) -> int:
        """A batch that does not unpack is a loss, unless it is one message: that is rejected like any other."""
        if batch[wire.COUNT] == 1 and batch[wire.FIRST_OFFSET] == batch[wire.LAST_OFFSET]:
            out[: len(_STAND_IN)] = _STAND_IN
            return len(_STAND_IN)
        self._lose(partition, batch, f"their batch is {_UNPACKABLE}")
        batch[wire.COUNT] = 0
        return 0

    def runs(self, partition: TopicPartition, fetched: Fetched) -> Iterator[Run]:
        batches, view = fetched.batches, fetched.data.data
        assert batches is not None
        next_offset = max(int(batches[-1, wire.LAST_OFFSET]) + 1, fetched.from_offset)
        epoch = int(batches[-1, wire.EPOCH])
        spans = map(
            slice,
            (batches[:, wire.START] + wire.CRC_FROM).tolist(),
            batches[:, wire.END].tolist(),
            strict=True,
        )
        checksums = np.fromiter(map(crc32c, map(view.__getitem__, spans)), np.int64, len(batches))
        whole = checksums == batches[:, wire.CRC]
        for batch in batches[~whole]:
            self._lose(partition, batch, "their batch fails its checksum")
        batches = batches[whole & _is_committed(batches, fetched.aborted) & (batches[:, wire.COUNT] != 0)]
        if not (batches[:, wire.ATTRIBUTES] & wire.CODEC_MASK).any():
            yield Run(partition, fetched.data, batches, fetched.from_offset, next_offset, epoch)
            return
        first, edges, scratch = 0, [0], self._scratch.data
        bodies = batches[:, [wire.BODY, wire.END, wire.ATTRIBUTES]].tolist()
        for number, (body, end, attributes) in enumerate(bodies):
            out = scratch[edges[-1] : edges[-1] + MAX_UNPACKED_BYTES]
            codec = attributes & wire.CODEC_MASK
            size = end - body
            try:
                if codec:
                    size = _CODECS[codec](view[body:end], out)
                else:
                    out[:size] = view[body:end]
            except cramjam.DecompressionError, KeyError, ValueError:
                size = self._give_up(partition, batches[number], out)
            edges.append(edges[-1] + size)
            is_last = number == len(batches) - 1
            if is_last or edges[-1] >= PIECE_BYTES:
                part = batches[first : number + 1]
                part[:, wire.BODY], part[:, wire.END] = edges[:-1], edges[1:]
                after = (int(part[-1, wire.LAST_OFFSET]) + 1, int(part[-1, wire.EPOCH]))
                position = (next_offset, epoch) if is_last else after
                yield Run(partition, self._scratch[: edges[-1]].copy(), part, fetched.from_offset, *position)
                first, edges = number + 1, [0]

    def records(self, runs: Sequence[Run], ends: Sequence[int]) -> Records:
        """The records of `runs` whose offsets are before each one's entry in `ends`."""
        owners = np.arange(len(runs)).repeat([len(run.batches) for run in runs])
        data = runs[0].data if len(runs) == 1 else np.concatenate([run.data for run in runs])
        batches = np.concatenate([run.batches for run in runs])
        shifts = np.cumsum([0, *(len(run.data) for run in runs)])[owners]
        batches[:, wire.BODY] += shifts
        batches[:, wire.END] += shifts
        lows, highs = np.array([run.from_offset for run in runs])[owners], np.array(ends)[owners]
        partitions = [run.partition for run in runs]
        tables, start = [], 0
        while True:
            table, corrupt = wire.walk(data, batches[start:], lows[start:], highs[start:], *self._headers)
            table[wire.BATCH] = owners[start:][table[wire.BATCH]]
            tables.append(table)
            if corrupt < 0:
                return Records(data, table if len(tables) == 1 else np.hstack(tables), partitions)
            start += corrupt + 1
            self._lose(partitions[owners[start - 1]], batches[start - 1], "their batch has malformed records")
