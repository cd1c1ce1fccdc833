"""The join's array of kept rows, mirrored in the state file as consecutive blocks."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from r2stream.jit import Ints

# The last block is rewritten until it is this long, so that frequent commits leave no crumbs.
_MIN_BLOCK_ROWS = 1024
_MAX_BLOCK_ROWS = 16_384


class KeptBlocks:
    def __init__(self, size: int, stored: Iterable[tuple[int, bytes]]) -> None:
        """`stored` has the blocks by number, and `size` bytes in all."""
        self.size, self._stored = size, stored
        self._ids: list[int] = []
        self._ends: list[int] = []
        self._changed: set[int] = set()

    def load(self, rows: NDArray[np.void]) -> None:
        flat, filled = rows.view(np.uint8), 0
        for block_id, block in self._stored:
            flat[filled : filled + len(block)] = np.frombuffer(block, np.uint8)
            filled += len(block)
            self._ids.append(block_id)
            self._ends.append(filled // rows.itemsize)

    def changed(self, rows: Ints | None = None) -> None:
        """These rows, or all, were modified in place."""
        if rows is None or len(rows):
            blocks = (
                range(len(self._ids))
                if rows is None
                else np.unique(np.searchsorted(self._ends, rows, "right"))
            )
            self._changed.update(int(block) for block in blocks if block < len(self._ids))

    def dropped(self, gone: NDArray[np.uint8]) -> None:
        """The rows marked in `gone` were removed, and the rest closed up."""
        lost = start = 0
        for block, end in enumerate(self._ends):
            if count := int(np.count_nonzero(gone[start:end])):
                self._changed.add(block)
            lost, start = lost + count, end
            self._ends[block] = end - lost

    def take_changed(self, rows: NDArray[np.void]) -> dict[int, memoryview]:
        """Views of `rows`, by number."""
        is_last_short = self._ends and self._ends[-1] - self._start(len(self._ends) - 1) < _MIN_BLOCK_ROWS
        if is_last_short and self._ends[-1] < len(rows):
            self._ends[-1] = min(len(rows), self._ends[-1] + _MAX_BLOCK_ROWS)
            self._changed.add(len(self._ends) - 1)
        while (start := self._start(len(self._ends))) < len(rows):
            self._changed.add(len(self._ends))
            self._ids.append(self._ids[-1] + 1 if self._ids else 0)
            self._ends.append(min(len(rows), start + _MAX_BLOCK_ROWS))
        changed = {
            self._ids[block]: rows[self._start(block) : self._ends[block]].view(np.uint8).data
            for block in sorted(self._changed)
        }
        self._changed.clear()
        if not all(map(len, changed.values())):
            left = [block for block, end in enumerate(self._ends) if end > self._start(block)]
            self._ids = [self._ids[block] for block in left]
            self._ends = [self._ends[block] for block in left]
        return changed

    def _start(self, block: int) -> int:
        return self._ends[block - 1] if block else 0
