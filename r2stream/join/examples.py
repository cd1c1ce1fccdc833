"""Some unmatched ids as text, since kept rows hold only fingerprints."""

from typing import NamedTuple

import numpy as np

from r2stream.jit import Ints
from r2stream.join import index
from r2stream.join.kept import Kept
from r2stream.join.row import ROW
from r2stream.text.ids import Ids

_PER_BATCH = 64
_PER_AGE = 8
_MAX_HELD = 512
_MAX_STORED = 48


class Example(NamedTuple):
    # How many rows of its side had arrived before it.
    number: int
    id0: int
    id1: int
    time_us: int
    tag: int
    text: str


def _spread(examples: list[Example], most: int) -> list[Example]:
    return examples[:: -(-len(examples) // most) or 1]


class Examples:
    """Of one side, oldest first. Each doubling of age keeps a few, so some are from whenever trouble began."""

    def __init__(self, kept: Kept, stored: list[Example]) -> None:
        self._kept = kept
        self._held = stored
        self._seen = stored[-1].number + 1 if stored else 0
        self._random = np.random.default_rng(0)

    def offer(self, ids: Ids, times_us: Ints, tag: int, waiting: Ints) -> None:
        """`waiting` is the rows of a batch that have no partner yet."""
        if len(waiting) > _PER_BATCH:
            waiting = waiting[np.unique(self._random.integers(len(waiting), size=_PER_BATCH))]
        if len(waiting):
            numbers = (waiting + self._seen).tolist()
            columns = (*ids.prints[waiting].T.tolist(), times_us[waiting].tolist(), [tag] * len(waiting))
            self._held += map(Example._make, zip(numbers, *columns, ids.texts(waiting), strict=True))
        self._seen += len(times_us)
        if len(self._held) > _MAX_HELD:
            by_age: dict[int, list[Example]] = {}
            for example in self.unmatched():
                by_age.setdefault((self._seen - example.number).bit_length(), []).append(example)
            self._held = [example for alike in by_age.values() for example in _spread(alike, _PER_AGE)]

    def unmatched(self) -> list[Example]:
        """Forgets those that have matched. Call it before rows expire, which would hide that."""
        if self._held:
            probes = np.zeros(len(self._held), ROW)
            _, probes["id0"], probes["id1"], probes["time"], probes["tag"], _ = zip(*self._held, strict=True)
            is_alone = self._kept.partners(probes)[0] == index.END
            self._held = [self._held[slot] for slot in np.flatnonzero(is_alone).tolist()]
        return self._held

    def stored(self) -> list[Example]:
        return _spread(self._held, _MAX_STORED)
