"""The rows that have been read and may be read again, as hashes. They tell a late row from a known one."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.io import Ints
from r2stream.text.buffers import Mask
from r2stream.text.fingerprints import cheap_prints

_LARGE_PART_ROWS = 1 << 15
_NOTHING = np.empty(0, np.int64)
# Past so many rows, as in a bulk load under one cursor, only hashes are kept.
_ROWS_WITH_TRAITS = 500_000
_ODD = np.uint64(0x9E37_79B9_7F4A_7C15)


def mixed(columns: Iterable[np.ndarray]) -> Ints:
    """One hash for each row of these unsigned words."""
    hashes = np.zeros(1, np.uint64)
    for words in columns:
        hashes = (hashes ^ words) * _ODD
        hashes ^= hashes >> np.uint64(29)
        hashes *= _ODD
        hashes ^= hashes >> np.uint64(32)
    return hashes.view(np.int64)


def _words_of(column: pa.Array) -> Iterator[np.ndarray]:
    is_plain = pa.types.is_primitive(column.type) and column.type != pa.bool_()
    as_integers = column.view(f"int{column.type.bit_width}") if is_plain else column
    yield from cheap_prints([as_integers], ["a column"])[1].T


def row_hashes(columns: Iterable[pa.Array]) -> Ints:
    """They are stored. If they change, a join reads its tail again, and any other run takes it for edited."""
    return mixed(words for column in columns for words in _words_of(column))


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


class Prints(NamedTuple):
    """What is kept of some rows."""

    cursors: Ints
    hashes: Ints
    # Two words a row, by which `edits` knows it after a change. Zeros if they are not known.
    traits: Ints

    @classmethod
    def joined(cls, parts: Iterable[Prints]) -> Prints:
        return cls(*map(np.concatenate, zip(_NO_ROWS, *parts, strict=True)))

    def where(self, rows: Mask | Ints | slice) -> Prints:
        return Prints(self.cursors[rows], self.hashes[rows], self.traits[rows])


def no_traits(rows: int) -> Ints:
    return np.broadcast_to(np.int64(0), (rows, 2))


_NO_ROWS = Prints(_NOTHING, _NOTHING, no_traits(0))


@dataclass(frozen=True)
class _Part:
    """Rows in the order of their cursors, which are kept once each, since a bulk load gives millions the same."""

    values: Ints
    # For each value: the index past its last row.
    ends: Ints
    hashes: Ints
    # Flat, and empty if none is known.
    traits: Ints = field(default_factory=_NOTHING.copy)

    @classmethod
    def of(cls, rows: Prints) -> _Part:
        order = rows.cursors.argsort(kind="stable")
        starts = _starts_of_runs(cursors := rows.cursors[order]).nonzero()[0]
        traits = rows.traits[order].ravel() if rows.traits.any() else _NOTHING
        return cls(cursors[starts], np.append(starts[1:], len(cursors)), rows.hashes[order], traits)

    @property
    def rows(self) -> Prints:
        traits = self.traits.reshape(-1, 2) if len(self.traits) else no_traits(len(self.hashes))
        return Prints(self.values.repeat(np.diff(self.ends, prepend=0)), self.hashes, traits)

    def first_row_from(self, start: int | None) -> int:
        below = 0 if start is None else self.values.searchsorted(start)
        return int(self.ends[below - 1]) if below else 0

    def stored(self) -> list[memoryview]:
        columns = (self.values, self.ends, self.hashes, self.traits)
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

    @property
    def keeps_traits(self) -> bool:
        return len(self) < _ROWS_WITH_TRAITS

    def _put(self, number: int, rows: Prints = _NO_ROWS) -> None:
        self._unsaved.add(number)
        if len(rows.cursors):
            self._parts[number] = _Part.of(rows)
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

    def add(self, rows: Prints) -> None:
        """Small parts of about one size are merged, so a trickle makes few parts and seldom rewrites a row."""
        while self._parts and len(rows.cursors):
            number, last = next(reversed(self._parts.items()))
            if len(last.hashes) > min(2 * len(rows.cursors), _LARGE_PART_ROWS):
                break
            rows = Prints.joined([last.rows, rows])
            self._put(number)
        if len(rows.cursors):
            self._put(next(reversed(self._parts), 0) + 1, rows)

    def drop_below(self, start: int) -> Ints:
        """Returns their cursors."""
        dropped = [_NOTHING]
        for number, part in list(self._parts.items()):
            if part.values[0] < start:
                first, rows = part.first_row_from(start), part.rows
                dropped.append(rows.cursors[:first])
                self._put(number, rows.where(slice(first, None)))
        return np.concatenate(dropped)

    def remove(self, hashes: Bag) -> None:
        if hashes.counts.any():
            for number, part in list(self._parts.items()):
                if not (stays := ~hashes.take(part.hashes)).all():
                    self._put(number, part.rows.where(stays))

    def hashes(self, start: int | None) -> Bag:
        return Bag.of(part.hashes[part.first_row_from(start) :] for part in self._reaching(start))

    def rows(self) -> Iterator[Prints]:
        return (part.rows for part in self._parts.values())

    def highest(self, end: int | None = None, *, skip: int = 0) -> int | None:
        """The highest cursor up to `end`, but for so many rows."""
        highest = [_NOTHING]
        for part in self._parts.values():
            stop = len(part.hashes) if end is None else part.first_row_from(end + 1)
            rows = np.arange(max(stop - skip - 1, 0), stop)
            highest.append(part.values[part.ends.searchsorted(rows, "right")])
        cursors = np.sort(np.concatenate(highest))
        return int(cursors[-1 - skip]) if len(cursors) > skip else None
