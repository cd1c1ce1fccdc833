"""How many rows were read below the tail, by ranges of the cursor, so that rows which turn up there are noticed.

Each range is checked apart, so that deleting old rows does not hide a backfill of others.
"""

from itertools import pairwise

import msgspec
import numpy as np

from r2stream.io import Ints

_MAX_RANGES = 64
_RANGES_AT_ONCE = 16


class Ledger(msgspec.Struct):
    # Each range reaches from the end of the one before to just below its own.
    ends: list[int] = []
    counts: list[int] = []
    # What the last audit found beyond those, and when the next is due by the server's clock.
    surplus: int = 0
    due_us: int = 0

    def add(self, cursors: Ints, end: int) -> None:
        """All the rows from the last end to this one."""
        cursors = np.sort(cursors, kind="stable")  # They are nearly in order, which this kind is quick for.
        step = len(cursors) // _RANGES_AT_ONCE + 1
        ends = [*np.unique(cursors[step::step]).tolist(), end]
        self.ends += ends
        self.counts += np.diff(cursors.searchsorted(ends), prepend=0).tolist()
        while len(self.ends) > _MAX_RANGES:
            sums = list(map(sum, pairwise(self.counts)))
            least = sums.index(min(sums))
            self.counts[least : least + 2] = [sums[least]]
            del self.ends[least]

    def audit(self, found: list[int], *, accept: bool) -> None:
        """Deleted rows are written off, so that they leave no room for others to hide in."""
        self.counts = found if accept else list(map(min, self.counts, found, strict=True))
        self.surplus = sum(found) - sum(self.counts)
