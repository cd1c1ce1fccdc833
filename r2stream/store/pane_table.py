"""Panes in the state file: packed blocks, with coarser roll-ups so that long ranges read little.

A block holds one pane of up to 256 segments. A roll-up's `level` is its length in panes.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from crc32c import crc32c

from r2stream.jit import Ints, IntsOut, at, floats_in, floats_of, inline, kernel
from r2stream.stats.keys import (
    BLOCKS_PER_PANE,
    MAX_PANE,
    SEGMENTS_PER_BLOCK,
    block_of,
    first_block,
    pane_keys,
    pane_of_block,
)
from r2stream.stats.panes import NO_PANES, Panes, combine, regroup
from r2stream.stats.state import STATE_FLOATS, States, StatesOut, state_type, widened_to
from r2stream.store.checkpoint import Checkpoint
from r2stream.store.database import Database

OWN_ORIGIN = 0
_RUN_FLOATS = 62
_MORE_RUNS = 1 << _RUN_FLOATS
# Adding makes several copies, which should stay in the processor's cache.
_SLICE_STATES = 4096


@inline
def _pack_floats(floats: Any, start: int, stop: int, words: IntsOut, filled: int) -> int:
    """As runs, each a mask of the fields that are not zero, and those fields."""
    for first in range(start, stop, _RUN_FLOATS):
        head, mask = filled, _MORE_RUNS if first + _RUN_FLOATS < stop else 0
        filled += 1
        for field in range(min(stop - first, _RUN_FLOATS)):
            words[np.uintp(filled)] = value = np.float64(floats[first + field]).view(np.int64)
            mask |= int(value != 0) << field
            filled += int(value != 0)
        words[head] = mask
    return filled


@kernel
def _pack(keys: Ints, states: States, words: IntsOut, ends: IntsOut) -> None:
    """Each state as its key, its own fields, and then any comparisons."""
    filled = 0
    for row in range(len(keys)):
        words[filled], floats = keys[row], floats_of(states[row])
        filled = _pack_floats(floats, 0, STATE_FLOATS, words, filled + 1)
        ends[row] = filled = _pack_floats(floats, STATE_FLOATS, floats_in(states[row]), words, filled)


@inline
def _unpack_floats(words: Ints, position: int, floats: Any, start: int, stop: int) -> int:
    """An older state has fewer fields and maybe fewer runs. The rest are zero."""
    mask = _MORE_RUNS
    for first in range(start, stop, _RUN_FLOATS):
        has_run = int(mask & _MORE_RUNS != 0)
        mask = at(words, min(position, len(words) - 1)) * has_run
        position += has_run
        for field in range(min(stop - first, _RUN_FLOATS)):
            present = mask >> field & 1
            floats[first + field] = np.int64(at(words, min(position, len(words) - 1)) * present).view(
                np.float64
            )
            position += present
    return position


@kernel
def _unpack(words: Ints, keys: IntsOut, states: StatesOut) -> int:
    position = row = 0
    while position + 2 <= len(words) and row < len(keys):
        keys[row], floats = words[position], floats_of(states[row])
        position = _unpack_floats(words, position + 1, floats, 0, STATE_FLOATS)
        position = _unpack_floats(words, position, floats, STATE_FLOATS, floats_in(states[row]))
        row += 1
    return row if position == len(words) else -1


def coarsen(panes: Panes, factor: int) -> Panes:
    return panes if factor == 1 else regroup(pane_keys(panes.panes // factor, panes.segments), panes.states)


class PaneTable:
    def __init__(self, database: Database, checkpoint: Checkpoint) -> None:
        self._database, self._sql, self.levels = database, database.sql, checkpoint.levels
        self._kind = state_type(is_wide=checkpoint.is_wide)

    def _decode(self, rows: Iterable[tuple[int, bytes]]) -> Panes:
        blocks = [self._database.checked(*each, "panes") for each in rows]
        if not blocks:
            return NO_PANES
        words = np.frombuffer(b"".join(blocks), "<i8")
        most = min(len(words) // 2, len(blocks) * SEGMENTS_PER_BLOCK)
        keys, states = np.empty(most, np.int64), np.empty(most, self._kind)
        count = _unpack(words, keys, states)
        if count < 0:
            raise self._database.damaged("a block of panes is cut short")
        panes = Panes(keys[:count], states[:count])
        several_origins = len(blocks) > 1 and (panes.keys[1:] <= panes.keys[:-1]).any()
        return regroup(*panes) if several_origins else panes

    def read(self, low: int, high: int, level: int = 1, groups: Ints | None = None) -> Panes:
        """The panes of `level` from `low` up to, not including, `high`, both counted in that level.

        `groups` has the places, within a pane, of the only blocks that are wanted.
        """
        query = "SELECT checksum, data FROM panes WHERE level = ? AND block >= ? AND block < ?"
        if groups is not None:
            query += f" AND block & {BLOCKS_PER_PANE - 1} IN ({', '.join(map(str, groups.tolist()))})"
        bounds = (level, first_block(low), first_block(high))
        return self._decode(self._sql.execute(f"{query} ORDER BY block", bounds))

    def total(self, low: int, high: int) -> Panes:
        """One state a segment for the panes from `low` up to `high`, from the coarsest blocks that fit."""
        parts = []
        for level, coarser in pairwise([*self.levels, 4 * MAX_PANE]):
            inner_low, inner_high = -(-low // coarser) * coarser, high // coarser * coarser
            ranges = [(low, high)] if inner_low >= inner_high else [(low, inner_low), (inner_high, high)]
            parts += [
                self.read(start // level, stop // level, level) for start, stop in ranges if start < stop
            ]
            if inner_low >= inner_high:
                break
            low, high = inner_low, inner_high
        return combine([regroup(part.segments, part.states) for part in parts])

    def extent(self, low: int = -MAX_PANE, high: int = MAX_PANE) -> tuple[int, int] | None:
        """The first non-empty pane in the range, and the one after the last."""
        query = "SELECT {}(block) FROM panes WHERE level = 1 AND block >= ? AND block < ?"
        bounds = (first_block(low), first_block(high))
        first, last = (self._sql.execute(query.format(end), bounds).fetchone()[0] for end in ("min", "max"))
        return None if first is None else (pane_of_block(first), pane_of_block(last) + 1)

    def even_edges(self, low: int, high: int, parts: int) -> list[int]:
        """They cut the range into up to so many parts, with about equally many panes that are not empty."""
        query = "SELECT DISTINCT block & ? FROM panes WHERE level = ? AND block >= ? AND block < ? ORDER BY 1"
        starts: list[int] = []
        for level in reversed(self.levels):
            bounds = (first_block(-(-low // level)), first_block(-(-high // level)))
            blocks = self._sql.execute(query, (-BLOCKS_PER_PANE, level, *bounds))
            if len(starts := [pane_of_block(block) * level for (block,) in blocks]) >= 2 * parts:
                break
        inner = {starts[len(starts) * part // parts] for part in range(1, parts) if starts}
        return sorted({low, *inner, high}) if low < high else []

    def count_between(self, low: int, high: int) -> int:
        """At most how many panes in the range are not empty."""
        top = self.levels[-1]
        query = "SELECT count(DISTINCT block & ?) FROM panes WHERE level = ? AND block >= ? AND block < ?"
        bounds = (first_block(low // top), first_block(high // top + 1))
        return int(self._sql.execute(query, (-BLOCKS_PER_PANE, top, *bounds)).fetchone()[0]) * top

    def _read_blocks_of(self, keys: Ints, level: int, origin: int) -> Panes:
        query = "SELECT checksum, data FROM panes WHERE level = ? AND block = ? AND origin = ?"
        blocks = dict.fromkeys(block_of(keys).tolist())
        return self._decode(
            row for block in blocks for row in self._sql.execute(query, (level, block, origin))
        )

    def _write(self, panes: Panes, level: int, origin: int) -> None:
        floats = self._kind.itemsize // 8
        words = np.empty(len(panes.keys) * (3 + floats + floats // _RUN_FLOATS), "<i8")
        ends = np.empty(len(panes.keys), np.int64)
        _pack(panes.keys, widened_to(self._kind, panes.states), words, ends)
        ends_by_block = dict(zip(block_of(panes.keys).tolist(), ends.tolist(), strict=True))
        blobs = (words.data[start:stop] for start, stop in pairwise([0, *ends_by_block.values()]))
        rows = (
            (level, block, origin, crc32c(blob), blob)
            for block, blob in zip(ends_by_block, blobs, strict=True)
        )
        upsert = "ON CONFLICT DO UPDATE SET checksum = excluded.checksum, data = excluded.data"
        self._sql.executemany(f"INSERT INTO panes VALUES (?, ?, ?, ?, ?) {upsert}", rows)

    def add(self, panes: Panes, origin: int = OWN_ORIGIN) -> None:
        if not len(panes.keys):
            return
        for finer, level in pairwise([1, *self.levels]):
            panes = coarsen(panes, level // finer)
            for start in range(0, len(panes.keys), _SLICE_STATES):
                part = Panes(panes.keys[start:][:_SLICE_STATES], panes.states[start:][:_SLICE_STATES])
                self._write(combine([self._read_blocks_of(part.keys, level, origin), part]), level, origin)

    def replace(self, panes: Panes) -> None:
        """Overwrite these panes, and rebuild their roll-ups from the level below."""
        if not len(panes.keys):
            return
        for finer, level in pairwise([1, *self.levels]):
            if level > 1:
                factor = level // finer
                parents = np.unique(panes.panes // factor).tolist()
                children = [self.read(parent * factor, (parent + 1) * factor, finer) for parent in parents]
                panes = combine([coarsen(part, factor) for part in children])
            stored = self._read_blocks_of(panes.keys, level, OWN_ORIGIN)
            self._write(stored.replaced(panes), level, OWN_ORIGIN)

    def drop_origin(self, origin: int) -> None:
        self._sql.execute("DELETE FROM panes WHERE origin = ?", (origin,))

    def prune(self, horizon: int) -> None:
        """Drop the panes before `horizon`. A roll-up across it stays, so readers must not start before it."""
        for level in self.levels:
            self._sql.execute(
                "DELETE FROM panes WHERE level = ? AND block < ?", (level, first_block(horizon // level))
            )
