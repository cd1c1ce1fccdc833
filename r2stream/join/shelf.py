"""What a join asks of the state file's `kept` table: its keys, how it is read, and how it is to change."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from r2stream.errors import StateError
from r2stream.jit import Ints
from r2stream.join.packing import Cells

_KIND_SHIFT = 56
_NUMBER_SHIFT = 24


class Kind(IntEnum):
    """A key is a kind, a number and a piece. Cells are last, since SQLite appends best at the end."""

    FORMAT_1 = 0
    SOURCE = 1
    TABLE = 2
    FILTER = 3
    HEADER = 4
    MARKS = 5
    ANSWERS = 6
    CELLS = 7

    def key(self, number: int, piece: int = 0) -> int:
        return (self << _KIND_SHIFT) + (number << _NUMBER_SHIFT) + piece

    def keys_of(self, number: int) -> range:
        return range(self.key(number), self.key(number + 1))

    @property
    def keys(self) -> range:
        return range(self.key(0), self + 1 << _KIND_SHIFT)


def number_in(key: int) -> int:
    return key % (1 << _KIND_SHIFT) >> _NUMBER_SHIFT


class Shelf(Protocol):
    """As of the last commit."""

    def blobs(self, keys: range) -> Iterator[tuple[int, bytes]]:
        """In order. Commits may be made while they are taken."""

    def cells(self, keys: Ints) -> bytes:
        """End to end, and unchecked. `keys` rise. Safe on several threads at once."""

    def damaged(self, detail: object) -> StateError: ...


@dataclass(slots=True)
class ShelfChanges:
    dropped: list[range] = field(default_factory=list)
    blobs: dict[int, bytes] = field(default_factory=dict)
    # By the key of the first. The rest follow it.
    cells: dict[int, Cells] = field(default_factory=dict)

    def drop(self, keys: range) -> None:
        self.dropped.append(keys)
        self.blobs = {key: blob for key, blob in self.blobs.items() if key not in keys}
