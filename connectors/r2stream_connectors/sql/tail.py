"""The rows that have been read and may be read again, as hashes. They tell a late row from a known one."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from r2stream.io import Ints
from r2stream.text.buffers import Mask
from r2stream.text.fingerprints import cheap_prints

_LARGE_PART_ROWS = 1 << 15
_NOTHING = np.empty(0, np.int64)
_ODD = np.uint64(0x9E37_79B9_7F4A_7C15)


def row_hashes(columns: Iterable[pa.Array]) -> Ints:
    """They are stored. If they change, a join reads its tail again, and other rows are told apart by count."""
    hashes = np.zeros(1, np.uint64)
    for column in columns:
        is_plain = pa.types.is_primitive(column.type) and column.type != pa.bool_()
        as_integers = column.view(f"int{column.type.bit_width}") if is_plain else column
        for words in cheap_prints([as_integers], ["a column"])[1].T:
            hashes = (hashes ^ words) * _ODD
            hashes ^= hashes >> np.uint64(29)
            hashes *= _ODD
            hashes ^= hashes >> np.uint64(32)
    return hashes.view(np.int64)


def _starts_of_runs(ordered: Ints) -> Mask:
    is_start = np.ones(len(ordered), np.bool_)
    np.not_equal(ordered[1:], ordered[:-1], out=is_start[1:])
    return is_start


class Bag:
    """Integers, each of which may be there several times."""

    def __init__(self, keys: Ints, counts: Ints) -> None:
        """`keys` are distinct and in order."""
        self.keys, self.counts = keys, counts

    @classmethod
    def of(cls, parts: Iterable[Ints]) -> Bag:
        keys = np.concatenate([_NOTHING, *parts])
        keys.sort()
        if (is_start := _starts_of_runs(keys)).all():  # As for hashes, of which there may be millions.
            return cls(keys, np.ones(len(keys), np.int32))
        return cls(keys[is_start], np.diff(is_start.nonzero()[0], append=len(keys)))

    def _find(self, keys: Ints) -> tuple[Ints, Ints]:
        """Each one's slot, and its count."""
        if not len(self.keys):
            return np.zeros_like(keys), np.zeros_like(keys)
        slots = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return slots, np.where(self.keys[slots] == keys, self.counts[slots], 0)

    def count(self, keys: Ints) -> Ints:
        return self._find(keys)[1]

    def take(self, keys: Ints) -> Mask:
        """Remove one of each, and say which there was one left for."""
        is_taken = np.zeros(len(keys), np.bool_)
        if len(self.keys):
            order = keys.argsort(kind="stable")
            ordered, places = keys[order], np.arange(len(keys))
            earlier_equals = places - np.maximum.accumulate(places * _starts_of_runs(ordered))
            slots, counts = self._find(ordered)
            is_taken[order] = is_left = earlier_equals < counts
            np.subtract.at(self.counts, slots[is_left], 1)
        return is_taken


@dataclass(frozen=True)
class _Part:
    """Rows in the order of their cursors, which are kept once each, since a bulk load gives millions the same."""

    values: Ints
    # For each value: the index past its last row.
    ends: Ints
    hashes: Ints

    @classmethod
    def of(cls, cursors: Ints, hashes: Ints) -> _Part:
        order = cursors.argsort(kind="stable")
        starts = _starts_of_runs(cursors := cursors[order]).nonzero()[0]
        return cls(cursors[starts], np.append(starts[1:], len(cursors)), hashes[order])

    @property
    def cursors(self) -> Ints:
        return self.values.repeat(np.diff(self.ends, prepend=0))

    def first_row_from(self, start: int | None) -> int:
        below = 0 if start is None else self.values.searchsorted(start)
        return int(self.ends[below - 1]) if below else 0

    def stored(self) -> list[memoryview]:
        columns = (self.values, self.ends, self.hashes)
        return [each.astype("<i8", copy=False).view(np.uint8).data for each in columns]


class Tail:
    """It is stored in numbered parts, so that a commit writes only what is new."""

    def __init__(self, stored: Mapping[int, list[bytes]]) -> None:
        self._parts = {
            number: _Part(*(np.frombuffer(each, "<i8") for each in part))
            for number, part in sorted(stored.items())
        }
        self._unsaved: set[int] = set()

    def __len__(self) -> int:
        return sum(len(part.hashes) for part in self._parts.values())

    def _put(self, number: int, cursors: Ints = _NOTHING, hashes: Ints = _NOTHING) -> None:
        self._unsaved.add(number)
        if len(cursors):
            self._parts[number] = _Part.of(cursors, hashes)
        else:
            del self._parts[number]

    def _reaching(self, start: int | None) -> Iterator[_Part]:
        return (part for part in self._parts.values() if start is None or part.values[-1] >= start)

    def take_unsaved(self) -> dict[int, list[memoryview] | None]:
        """None for a part that has gone."""
        unsaved, self._unsaved = self._unsaved, set()
        return {number: part.stored() if (part := self._parts.get(number)) else None for number in unsaved}

    def mark_unsaved(self) -> None:
        self._unsaved |= self._parts.keys()

    def add(self, cursors: Ints, hashes: Ints) -> None:
        """Small parts of about one size are merged, so a trickle makes few parts and seldom rewrites a row."""
        while self._parts and len(cursors):
            number, last = next(reversed(self._parts.items()))
            if len(last.hashes) > min(2 * len(cursors), _LARGE_PART_ROWS):
                break
            cursors, hashes = np.append(last.cursors, cursors), np.append(last.hashes, hashes)
            self._put(number)
        if len(cursors):
            self._put(next(reversed(self._parts), 0) + 1, cursors, hashes)

    def drop_below(self, start: int) -> None:
        for number, part in list(self._parts.items()):
            if part.values[0] < start:
                first = part.first_row_from(start)
                self._put(number, part.cursors[first:], part.hashes[first:])

    def remove(self, hashes: Bag) -> None:
        if hashes.counts.any():
            for number, part in list(self._parts.items()):
                if not (stays := ~hashes.take(part.hashes)).all():
                    self._put(number, part.cursors[stays], part.hashes[stays])

    def hashes(self, start: int | None) -> Bag:
        return Bag.of(part.hashes[part.first_row_from(start) :] for part in self._reaching(start))

    def cursors(self, start: int | None) -> Bag:
        """It may have some below `start`."""
        parts = list(self._reaching(start))
        values = np.concatenate([_NOTHING, *(part.values for part in parts)])
        counts = np.concatenate([_NOTHING, *(np.diff(part.ends, prepend=0) for part in parts)])
        keys, slots = np.unique(values, return_inverse=True)
        return Bag(keys, np.bincount(slots, counts).astype(np.int64))

    def highest(self, end: int | None = None, *, skip: int = 0) -> int | None:
        """The highest cursor up to `end`, but for so many rows."""
        highest = [_NOTHING]
        for part in self._parts.values():
            stop = len(part.hashes) if end is None else part.first_row_from(end + 1)
            rows = np.arange(max(stop - skip - 1, 0), stop)
            highest.append(part.values[part.ends.searchsorted(rows, "right")])
        cursors = np.sort(np.concatenate(highest))
        return int(cursors[-1 - skip]) if len(cursors) > skip else None
