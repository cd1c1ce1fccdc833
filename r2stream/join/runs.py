"""The kept rows that are on disk: which runs there are, finding ids in them, and telling them of changes."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from r2stream.jit import BytesOut, Ints, IntsOut, inline, kernel
from r2stream.jit.threads import map_ranges, pool
from r2stream.join.filters import HASH_BITS, ROW_BITS, Filters, build_filter
from r2stream.join.row import LABEL, SLOT_BITS, KeptRows, split_home
from r2stream.join.run import Answers, Header, Marks, Run
from r2stream.join.shelf import Kind, Shelf, ShelfChanges, number_in
from r2stream.text.fingerprints import Prints, hash_print

# A key for sorting has the hash, above a row's number and its side.
_LOW_BITS = 63 - HASH_BITS
MAX_SORTED = 1 << _LOW_BITS - 1
# In rows of plain work, for sharing it out.
_READ_COST = 200


@inline
def _hash_of(id0: Any, id1: Any) -> Any:
    """Not the one that tables use, or the rows of a slice of a run would crowd into one corner of them."""
    return np.int64(hash_print(id1, id0) >> np.uint64(64 - HASH_BITS))


@kernel
def _keys_of_rows(rows: KeptRows, places: Ints, keys: IntsOut) -> None:
    for number in range(len(places)):
        row = rows[places[number]]
        hashed = _hash_of(row.id0, row.id1)
        keys[number] = (hashed << _LOW_BITS) + 2 * number + (row.tag & LABEL != 0)


@kernel
def _keys_of_ids(ids: Prints, keys: IntsOut) -> None:
    for number in range(len(ids)):
        hashed = _hash_of(ids[number, 0], ids[number, 1])
        keys[number] = (hashed << _LOW_BITS) + 2 * number


@kernel
def _sides_by_hash(keys: Ints, hashes: IntsOut, sides: BytesOut) -> int:
    count = 0
    for key in keys:
        if not count or hashes[count - 1] != key >> _LOW_BITS:
            hashes[count] = key >> _LOW_BITS
            sides[count] = 0
            count += 1
        sides[count - 1] |= 1 << (key & 1)
    return count


@kernel
def _drop_repeats(ids: Prints, keys: IntsOut) -> int:
    count = 0
    for key in keys:
        row, other = (key & 2 * MAX_SORTED - 1) >> 1, count - 1
        while other >= 0 and keys[other] >> _LOW_BITS == key >> _LOW_BITS:
            earlier = (keys[other] & 2 * MAX_SORTED - 1) >> 1
            if ids[earlier, 0] == ids[row, 0] and ids[earlier, 1] == ids[row, 1]:
                break
            other -= 1
        else:
            keys[count] = key
            count += 1
    return count


def _filter_of(keys: Ints, most: int) -> bytes:
    hashes, sides = np.empty(len(keys), np.int64), np.empty(len(keys), np.uint8)
    count = _sides_by_hash(keys, hashes, sides)
    return build_filter(hashes[:count], sides[:count], most)


def _split(keys: Ints) -> tuple[Ints, Ints]:
    """The hashes and the rows' numbers."""
    return keys >> _LOW_BITS, (keys & 2 * MAX_SORTED - 1) >> 1


def _stretches(numbers: Ints) -> Iterator[tuple[int, slice]]:
    edges = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
    for start, stop in zip(edges, edges[1:] if len(numbers) else (), strict=False):
        yield int(numbers[start]), slice(start, stop)


class Runs:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf, self._filters = shelf, Filters()
        # Oldest first.
        self._runs: dict[int, Run] = {}
        self._unsaved: set[int] = set()

    def load(self) -> None:
        shelf, decode = self._shelf, msgspec.msgpack.decode
        marks = {number_in(key): decode(blob, type=Marks) for key, blob in shelf.blobs(Kind.MARKS.keys)}
        headers = {number_in(key): decode(blob, type=Header) for key, blob in shelf.blobs(Kind.HEADER.keys)}
        spills = set()
        for key, blob in shelf.blobs(Kind.FILTER.keys):
            self._filters.add(number_in(key), blob)
            spills.add(number_in(key))
        if marks.keys() != headers.keys() or spills != {number // 2 for number in headers}:
            raise shelf.damaged("a run of kept rows is incomplete")
        self._runs = {number: Run(shelf, number, header, marks[number]) for number, header in headers.items()}

    def __iter__(self) -> Iterator[Run]:
        return iter(list(self._runs.values()))

    def __bool__(self) -> bool:
        return bool(self._runs)

    def __getitem__(self, number: int) -> Run:
        return self._runs[number]

    def find(self, ids: Prints, *, with_labels: bool = True) -> Iterator[tuple[Run, KeptRows]]:
        """The rows of up to `MAX_SORTED` ids, a run at a time, so that each side of an id comes oldest first."""
        keys = np.empty(len(ids), np.int64)
        _keys_of_ids(ids, keys)
        keys.sort()
        hashes, rows = _split(keys[: _drop_repeats(ids, keys)])
        hits = self._filters.hits(hashes)
        wanted = hits & (1 << ROW_BITS) - 1
        hashes, ids = hashes[wanted], ids.take(rows[wanted], axis=0)
        runs = [(self._runs.get(number), own) for number, own in _stretches(hits >> ROW_BITS)]
        asked = [(run, own) for run, own in runs if run and (with_labels or not run.is_of_labels)]

        def read(start: int, stop: int) -> list[tuple[Run, KeptRows]]:
            return [(run, rows) for run, own in asked[start:stop] for rows in run.find(ids[own], hashes[own])]

        return chain.from_iterable(map_ranges(read, len(asked), _READ_COST * len(hits) // max(len(asked), 1)))

    def write(
        self,
        spill: int,
        rows: KeptRows,
        places: Ints,
        arrived: tuple[int, int],
        most: int,
        changes: ShelfChanges,
    ) -> Ints:
        """Make a run of each side among these rows, of which a spill has at `most` so many. Returns their homes."""
        keys, homes = np.empty((2, len(places)), np.int64)
        _keys_of_rows(rows, places, keys)
        keys.sort()
        filtering = pool().submit(_filter_of, keys, most)
        for number in (2 * spill, 2 * spill + 1):
            hashes, own = _split(keys[keys & 1 == number % 2])
            if len(own):
                self._runs[number] = Run.written(
                    self._shelf, number, rows, places[own], hashes, arrived, changes
                )
                self._unsaved.add(number)
                homes[own] = np.arange(len(own)) + (number << SLOT_BITS)
        changes.blobs[Kind.FILTER.key(spill)] = stored = filtering.result()
        self._filters.add(spill, stored)
        return homes

    def _by_run(self, homes: Ints) -> Iterator[tuple[Run, Ints, Ints]]:
        """Each run, its slots, and where they are among `homes`."""
        numbers, slots = split_home(homes)
        # Sixteen bits sort in linear time.
        spread = numbers - numbers.min(initial=2**62)
        order = spread.astype(np.uint16 if spread.max(initial=0) < 2**16 else np.int64).argsort(kind="stable")
        for number, own in _stretches(numbers[order]):
            yield self._runs[number], slots[order[own]], order[own]

    def answer(self, homes: Ints, answers: Answers, spill: int, changes: ShelfChanges) -> None:
        for run, slots, own in self._by_run(homes):
            run.answer(slots, answers[own], spill, changes)

    def mark_used(self, homes: Ints) -> None:
        for run, slots, _ in self._by_run(homes):
            run.mark_used(slots)
            self._unsaved.add(run.number)

    def mark_gone(self, homes: Ints) -> None:
        for run, slots, _ in self._by_run(homes):
            run.mark_gone(slots)
            self._unsaved.add(run.number)

    def mark_swept(self, run: Run, first_us: int, horizon_us: int) -> None:
        run.marks.first_us, run.marks.swept_us = first_us, horizon_us
        self._unsaved.add(run.number)

    def save(self, changes: ShelfChanges) -> None:
        """A run that has no live row goes."""
        for number in sorted(self._unsaved):
            if self._runs[number].marks.live:
                changes.blobs[Kind.MARKS.key(number)] = msgspec.msgpack.encode(self._runs[number].marks)
                continue
            del self._runs[number]
            for kind in (Kind.HEADER, Kind.MARKS, Kind.ANSWERS, Kind.CELLS):
                changes.drop(kind.keys_of(number))
            if number ^ 1 not in self._runs:
                changes.drop(Kind.FILTER.keys_of(number // 2))
                self._filters.remove(number // 2)
        self._unsaved.clear()
