"""A count and a checksum for each range of the cursor, which show whether its rows are as they were read."""

from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from r2stream.io import Ints
from r2stream_connectors.sql.tail import Prints

# So that no sum of hashes overflows.
CHECKSUM_SHIFT = 32
_MAX_RANGES = 64
_RANGES_AT_ONCE = 16


class Range(NamedTuple):
    # It reaches from the end of the one before to just below this.
    end: int
    rows: int
    checksum: int

    @classmethod
    def of(cls, end: int, hashes: Ints) -> Range:
        return cls(end, len(hashes), int((hashes >> CHECKSUM_SHIFT).sum()))

    def merge(self, later: Range) -> Range:
        return Range(later.end, self.rows + later.rows, self.checksum + later.checksum)


class Ledger(msgspec.Struct):
    ranges: list[Range] = []

    @property
    def end(self) -> int | None:
        return self.ranges[-1].end if self.ranges else None

    def add(self, parts: list[Prints], end: int) -> None:
        """All the rows from the last end to this one."""
        cursors = np.concatenate([rows.cursors for rows in parts])
        order = cursors.argsort(kind="stable")  # They are nearly in order, which this kind is quick for.
        cursors, hashes = cursors[order], np.concatenate([rows.hashes for rows in parts])[order]
        step = len(cursors) // _RANGES_AT_ONCE + 1
        ends = [*np.unique(cursors[step::step]).tolist(), end]
        self.ranges += map(Range.of, ends, np.split(hashes, cursors.searchsorted(ends[:-1])), strict=True)
        while len(self.ranges) > _MAX_RANGES:
            sums = [one.rows + later.rows for one, later in pairwise(self.ranges)]
            least = sums.index(min(sums))
            self.ranges[least] = self.ranges[least].merge(self.ranges.pop(least + 1))
