"""The features of a join's predictions, packed to wait for their labels. Each record's have a number."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.jit import Ints
from r2stream.rows import notes

# Few, since one lookup unpacks them all.
_CHUNK_RECORDS = 32
NO_ROWS = np.dtype(np.uint8)


class Chunk(NamedTuple):
    # The number of its first record.
    first: int
    last_us: int
    data: bytes
    # The file that they came from, or 0.
    source: int = 0


class Waiting(NamedTuple):
    """Of one batch, numbered from zero."""

    records: Ints
    chunks: list[Chunk]

    @classmethod
    def of(cls, records: Ints, features: pa.Array, last_times_us: Ints) -> Waiting:
        edges = np.append(np.arange(0, len(records), _CHUNK_RECORDS), len(records))
        blobs = notes.packed(np.zeros(len(records), NO_ROWS), features, edges)
        lasts_us = np.maximum.reduceat(last_times_us, edges[:-1]).tolist()
        return cls(records, list(map(Chunk, edges[:-1].tolist(), lasts_us, blobs, strict=True)))
