"""Without a join: which unknown rows are new, and which are edits of rows that have been counted.

An edit makes a row of the tail go and a twin of it appear, with some of its traits: its time and its two values.
Traits are evidence only if they tell the tail's rows apart, since otherwise a new row may share them by chance.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from r2stream.io import Ints
from r2stream.text.buffers import Mask
from r2stream_connectors.sql.tail import Bag, Prints, Tail, mixed, row_hashes

# The two lowest bits of the word for the time. A row was missed if it had gone in an earlier review.
_WAS_MISSED, _IS_KNOWN = 1, 2
_CURSOR, _TIME, _FIRST, _SECOND = range(4)
# What a twin may have kept, from the most to the least.
_LIKENESSES = (
    (_TIME, _FIRST, _SECOND),
    (_TIME, _FIRST),
    (_TIME, _SECOND),
    (_CURSOR, _TIME, _FIRST),
    (_CURSOR, _TIME, _SECOND),
    (_TIME,),
    (_FIRST, _SECOND),
)
_TELLING_SHARE = 0.9

type Likeness = tuple[int, ...]


def traits_of(rows: int, times: Sequence[pa.Array], values: Sequence[pa.Array]) -> Ints:
    """A word for the time, and half a word for each value."""
    traits = np.empty((rows, 2), np.int64)
    traits[:, 0] = row_hashes(times) & ~_WAS_MISSED | _IS_KNOWN
    traits[:, 1] = row_hashes(values[:1]) << 32 | row_hashes(values[1:2]) & 0xFFFF_FFFF
    return traits


def _keys(rows: Prints, likeness: Likeness) -> Ints:
    time, values = rows.traits.T
    words = (rows.cursors, time & ~_WAS_MISSED, values >> 32, values & 0xFFFF_FFFF)
    return mixed(words[each].view(np.uint64) for each in likeness)


class Edits:
    """Of one review. `missing` has the hashes of the rows of the tail that the table no longer has."""

    def __init__(self, tail: Tail, missing: Bag, *, has_time: bool, verdict: str | None) -> None:
        self._tail, self._has_time, self._verdict = tail, has_time, verdict
        self._gone = Prints.joined(rows.where(missing.take(rows.hashes)) for rows in tail.rows())
        self._is_all_gone = len(self._gone.hashes) == len(tail)
        self._is_unpaired = np.ones(len(self._gone.hashes), np.bool_)
        self._is_fresh = self._gone.traits[:, 0] & _WAS_MISSED == 0
        self._is_in_doubt = np.zeros_like(self._is_unpaired)
        self._has_reused = False
        # Rows that may be new or edited, and wait; and twins that have another cursor.
        self.held = self.moved = 0

    @property
    def may_hold(self) -> bool:
        return bool(self._is_fresh.any())

    @property
    def is_replaced(self) -> bool:
        """Whether all of the tail has gone without a twin, and new rows have taken its cursors."""
        return self._is_all_gone and self._has_reused and bool(self._is_unpaired.all())

    @cached_property
    def _telling(self) -> list[Likeness]:
        rows = Prints.joined(rows.where(rows.traits[:, 0] & _IS_KNOWN != 0) for rows in self._tail.rows())
        least = max(_TELLING_SHARE * len(rows.hashes), 2)
        return [each for each in _LIKENESSES if len(Bag.of([_keys(rows, each)]).keys) >= least]

    def sort(self, rows: Prints) -> tuple[Mask, Mask]:
        """Of unknown rows: which are new, and which wait. The rest are edits, whose old versions leave the tail."""
        is_new = np.ones(len(rows.hashes), np.bool_)
        for likeness in self._telling:
            if self._has_time and _TIME in likeness:
                self._pair(
                    rows, is_new, self._is_unpaired, _keys(rows, likeness), _keys(self._gone, likeness)
                )
                continue
            # Values alone may agree by chance, but not for most of the rows that have just gone.
            keys, old_keys = _keys(rows, likeness), _keys(self._gone, likeness)
            is_open = self._is_unpaired & self._is_fresh
            if 2 * Bag.of([old_keys[is_open]]).take(keys[is_new]).sum() > is_open.sum():
                self._pair(rows, is_new, is_open, keys, old_keys)
        is_held = np.zeros_like(is_new)
        is_known = self._gone.traits[:, 0] & _IS_KNOWN != 0
        for is_kind, likeness in ((is_known, (_CURSOR, _TIME)), (~is_known, (_CURSOR,))):
            keys, old_keys = _keys(rows, likeness), _keys(self._gone, likeness)
            is_open = is_kind & self._is_unpaired & self._is_fresh
            if self._verdict == "old":
                self._pair(rows, is_new, is_open, keys, old_keys)
            elif self._verdict is None:
                is_held |= is_new & np.isin(keys, old_keys[is_open])
                self._is_in_doubt |= is_open & np.isin(old_keys, keys[is_held])
        is_new &= ~is_held
        self.held += int(is_held.sum())
        self._has_reused |= bool(np.isin(rows.cursors[is_new], self._gone.cursors).any())
        return is_new, is_held

    def _pair(self, rows: Prints, is_new: Mask, is_open: Mask, keys: Ints, old_keys: Ints) -> None:
        new, old = is_new.nonzero()[0], is_open.nonzero()[0]
        new = new[Bag.of([old_keys[old]]).take(keys[new])]
        old = old[Bag.of([keys[new]]).take(old_keys[old])]
        is_new[new] = self._is_unpaired[old] = False
        self.moved += int((~Bag.of([self._gone.cursors[old]]).take(rows.cursors[new])).sum())
        self._tail.remove(Bag.of([self._gone.hashes[old]]))

    def note_deletions(self) -> None:
        """They stay in the tail, since a table may be loaded again, but put no later row in doubt."""
        deleted = self._gone.where(self._is_unpaired & self._is_fresh & ~self._is_in_doubt)
        self._tail.remove(Bag.of([deleted.hashes]))
        deleted.traits[:, 0] |= _WAS_MISSED
        self._tail.add(deleted)
