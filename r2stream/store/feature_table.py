"""The state file's table of the features that wait for their predictions' labels."""

from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa
from crc32c import crc32c

from r2stream.jit import Ints
from r2stream.rows import notes
from r2stream.rows.waiting import NO_ROWS, Chunk
from r2stream.store.database import Database
from r2stream.text.buffers import to_arrow

_HOLDING = """SELECT id, checksum, data FROM features WHERE id IN
    (SELECT (SELECT max(id) FROM features WHERE id <= value) FROM json_each(?)) ORDER BY id"""
_SLICE_ROWS = 2048


class FeatureTable:
    def __init__(self, database: Database) -> None:
        self._database, self._sql = database, database.sql

    def add(self, chunks: Sequence[Chunk]) -> None:
        rows = [(first, last_us, source, crc32c(data), data) for first, last_us, data, source in chunks]
        if rows:
            self._sql.executemany("INSERT INTO features VALUES (?, ?, ?, ?, ?)", rows)

    def forget(self, sources: Sequence[int]) -> None:
        for source in sources:
            self._sql.execute("DELETE FROM features WHERE source = ?", (source,))

    def expire(self, horizon_us: int) -> None:
        self._sql.execute("DELETE FROM features WHERE last_us < ?", (horizon_us,))

    def _some(self, numbers: Ints) -> pa.Array:
        found = self._sql.execute(_HOLDING, (msgspec.json.encode(numbers.tolist()).decode(),)).fetchall()
        if not found:
            return notes.blank(len(numbers))
        blobs = [self._database.checked(checksum, data, "features") for _, checksum, data in found]
        _, features, counts = notes.unpacked(blobs, NO_ROWS)
        firsts = np.array([first for first, *_ in found])
        chunks = firsts.searchsorted(numbers, "right") - 1
        within = numbers - firsts[chunks]
        is_there = (chunks >= 0) & (within < counts[chunks])
        return features.take(to_arrow((counts.cumsum() - counts)[chunks] + within, is_there))

    def look_up(self, numbers: Ints) -> pa.Array:
        """Null where a number is 0."""
        distinct, places = np.unique(numbers, return_inverse=True)
        parts = [
            self._some(distinct[start : start + _SLICE_ROWS])
            for start in range(0, len(distinct), _SLICE_ROWS)
        ]
        return pa.concat_arrays(parts).take(to_arrow(places))
