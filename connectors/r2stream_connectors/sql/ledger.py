"""A count and a checksum for each range of the cursor, which show whether its rows are as they were read."""

from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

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
    def of(cls, end: int, rows: Prints) -> Range:
        return cls(end, len(rows.hashes), int((rows.hashes >> CHECKSUM_SHIFT).sum()))

    def merge(self, later: Range) -> Range:
        return Range(later.end, self.rows + later.rows, self.checksum + later.checksum)


class Ledger(msgspec.Struct):
    ranges: list[Range] = []

    @property
    def end(self) -> int | None:
        return self.ranges[-1].end if self.ranges else None

    def add(self, rows: Prints, end: int) -> None:
        """All the rows from the last end to this one."""
        rows = rows.where(rows.cursors.argsort(kind="stable"))  # This kind is quick for rows nearly in order.
        step = len(rows.cursors) // _RANGES_AT_ONCE + 1
        ends = [*np.unique(rows.cursors[step::step]).tolist(), end]
        spans = pairwise([0, *rows.cursors.searchsorted(ends)])
        self.ranges += [
            Range.of(end, rows.where(slice(*span))) for end, span in zip(ends, spans, strict=True)
        ]
        while len(self.ranges) > _MAX_RANGES:
            merged = [one.merge(later) for one, later in pairwise(self.ranges)]
            least = min(range(len(merged)), key=lambda index: merged[index].rows)
            self.ranges[least : least + 2] = [merged[least]]
