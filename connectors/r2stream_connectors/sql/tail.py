"""The newest rows that have been read, as hashes. They tell a late row from a known one, and show which have gone."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from r2stream.io import Ints
from r2stream.text.buffers import Mask

# The lowest bits of a key: the table no longer has the row; it gave nothing to count; it gave a list.
GONE, BLANK, LISTED = 1, 2, 4
FLAGS = GONE | BLANK | LISTED
_LARGE_PART_ROWS = 1 << 15
_NOTHING = np.empty(0, np.int64)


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
    # What each keeps through an update, or zeros if that is not known.
    keys: Ints
    # Two words a row: its id as a join has it, or zeros.
    ids: Ints

    @classmethod
    def joined(cls, parts: Iterable[Prints]) -> Prints:
        return cls(*map(np.concatenate, zip(_NO_ROWS, *parts, strict=True)))

    def where(self, rows: Mask | Ints | slice) -> Prints:
        return Prints(*(each[rows] for each in self))

    @property
    def present(self) -> Prints:
        return self.where(self.keys & GONE == 0) if (self.keys & GONE).any() else self


def zeros(*shape: int) -> Ints:
    return np.broadcast_to(np.int64(0), shape)


_NO_ROWS = Prints(_NOTHING, _NOTHING, _NOTHING, zeros(0, 2))


@dataclass(frozen=True)
class _Part:
    """Rows in the order of their cursors, which are kept once each, since a bulk load gives millions the same."""

    values: Ints
    # For each value: the index past its last row.
    ends: Ints
    hashes: Ints
    # Flat, and empty if all are zero.
    keys: Ints
    ids: Ints

    @classmethod
    def of(cls, rows: Prints) -> _Part:
        order = rows.cursors.argsort(kind="stable")
        starts = _starts_of_runs(cursors := rows.cursors[order]).nonzero()[0]
        keys, ids = (each[order].ravel() if each.any() else _NOTHING for each in (rows.keys, rows.ids))
        return cls(cursors[starts], np.append(starts[1:], len(cursors)), rows.hashes[order], keys, ids)

    @property
    def rows(self) -> Prints:
        keys = self.keys if len(self.keys) else zeros(len(self.hashes))
        ids = self.ids.reshape(-1, 2) if len(self.ids) else zeros(len(self.hashes), 2)
        return Prints(self.values.repeat(np.diff(self.ends, prepend=0)), self.hashes, keys, ids)

    def first_row_from(self, start: int | None) -> int:
        below = 0 if start is None else self.values.searchsorted(start)
        return int(self.ends[below - 1]) if below else 0

    def stored(self) -> list[memoryview]:
        columns = (self.values, self.ends, self.hashes, self.keys, self.ids)
        return [each.astype("<i8", copy=False).view(np.uint8).data for each in columns]


class Tail:
    """It is stored in numbered parts, so that a commit writes only what is new."""

    def __init__(self, stored: Mapping[int, list[bytes]]) -> None:
        self._parts = {
            number: _Part(*(np.frombuffer(each, "<i8") for each in part))
            for number, part in sorted(stored.items())
        }
        self._unsaved: set[int] = set()

    def size(self, start: int | None = None) -> int:
        return sum(len(part.hashes) - part.first_row_from(start) for part in self._parts.values())

    def _put(self, number: int, rows: Prints = _NO_ROWS) -> None:
        self._unsaved.add(number)
        if len(rows.cursors):
            self._parts[number] = _Part.of(rows)
        else:
            del self._parts[number]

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

    def drop_below(self, start: int) -> Prints:
        dropped = []
        for number, part in list(self._parts.items()):
            if first := part.first_row_from(start):
                dropped.append((rows := part.rows).where(slice(first)))
                self._put(number, rows.where(slice(first, None)))
        return Prints.joined(dropped)

    def strike(self, start: int | None, missing: Bag, *, forget: bool) -> Prints:
        """From `start` on, the table has all rows but those with these hashes. Returns those that have newly gone."""
        struck, has_missing = [], missing.counts.any()
        for number, part in list(self._parts.items()):
            if (first := part.first_row_from(start)) == len(part.hashes):
                continue
            if not (has_missing or (part.keys & GONE).any()):
                continue
            rows = part.rows
            is_gone, was_gone = rows.keys & GONE != 0, rows.keys & GONE != 0
            is_gone[first:] = missing.take(rows.hashes[first:])
            if (is_gone != was_gone).any():
                struck.append(rows.where(is_gone & ~was_gone))
                rows = rows._replace(keys=rows.keys & ~GONE | is_gone)
                self._put(number, rows.present if forget else rows)
        return Prints.joined(struck)

    def hashes(self, start: int | None) -> Bag:
        return Bag.of(part.hashes[part.first_row_from(start) :] for part in self._parts.values())

    def keys(self, start: int | None = None) -> Bag:
        return Bag.of(part.keys[part.first_row_from(start) :] & ~FLAGS for part in self._parts.values())

    def present_below(self, end: int) -> Iterator[Prints]:
        return (part.rows.where(slice(part.first_row_from(end))).present for part in self._parts.values())

    def highest(self, end: int | None = None, *, skip: int = 0) -> int | None:
        """The highest cursor up to `end`, but for so many rows."""
        highest = [_NOTHING]
        for part in self._parts.values():
            stop = len(part.hashes) if end is None else part.first_row_from(end + 1)
            rows = np.arange(max(stop - skip - 1, 0), stop)
            highest.append(part.values[part.ends.searchsorted(rows, "right")])
        cursors = np.sort(np.concatenate(highest))
        return int(cursors[-1 - skip]) if len(cursors) > skip else None
