"""The join's table, mirrored in the state file as consecutive blocks."""

from collections.abc import Iterator

import numpy as np

from r2stream.jit import Bytes, Ints
from r2stream.join.packing import pack_block, unpack_block
from r2stream.join.row import KeptRows
from r2stream.join.shelf import Kind, Shelf, ShelfChanges

# The last block is rewritten until it is this long, so that frequent commits leave no crumbs.
_MIN_BLOCK_ROWS = 1024
_MAX_BLOCK_ROWS = 16_384


class Blocks:
    def __init__(self) -> None:
        self._keys: list[int] = []
        self._ends: list[int] = []
        self._changed: set[int] = set()

    def load(self, shelf: Shelf) -> Iterator[KeptRows]:
        for key, block in shelf.blobs(Kind.TABLE.keys):
            yield (rows := unpack_block(block))
            self._keys.append(key)
            self._ends.append(self._start(len(self._ends)) + len(rows))

    def changed(self, places: Ints) -> None:
        """These rows were modified in place."""
        stored = places[places < self._start(len(self._ends))] if len(places) else places
        if len(stored):
            self._changed.update(np.unique(np.searchsorted(self._ends, stored, "right")).tolist())

    def dropped(self, gone: Bytes) -> None:
        """The rows marked in `gone` were removed, and the rest closed up."""
        lost = start = 0
        for block, end in enumerate(self._ends):
            if count := int(np.count_nonzero(gone[start:end])):
                self._changed.add(block)
            lost, start = lost + count, end
            self._ends[block] = end - lost

    def save(self, rows: KeptRows, changes: ShelfChanges) -> None:
        is_last_short = self._ends and self._ends[-1] - self._start(len(self._ends) - 1) < _MIN_BLOCK_ROWS
        if is_last_short and self._ends[-1] < len(rows):
            self._ends[-1] = min(len(rows), self._ends[-1] + _MAX_BLOCK_ROWS)
            self._changed.add(len(self._ends) - 1)
        while (start := self._start(len(self._ends))) < len(rows):
            self._changed.add(len(self._ends))
            self._keys.append(self._keys[-1] + 1 if self._keys else Kind.TABLE.key(0))
            self._ends.append(min(len(rows), start + _MAX_BLOCK_ROWS))
        for block in self._changed:
            key, own = self._keys[block], rows[self._start(block) : self._ends[block]]
            if len(own):
                changes.blobs[key] = pack_block(own)
            else:
                changes.dropped.append(range(key, key + 1))
        if self._changed:
            left = [block for block, end in enumerate(self._ends) if end > self._start(block)]
            self._keys = [self._keys[block] for block in left]
            self._ends = [self._ends[block] for block in left]
        self._changed.clear()

    def _start(self, block: int) -> int:
        return self._ends[block - 1] if block else 0
