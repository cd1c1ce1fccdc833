"""Samples in the state file, in small blocks. Each has a head in a table of its own, by which readers choose blocks.

The head of largest errors has the largest of each of its segments. Any other has its rows, and their errors' norm.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from r2stream.jit import Ints
from r2stream.rows import notes
from r2stream.rows.sample import SAMPLED, Kind, Sample, of_each_kind
from r2stream.stats.keys import SEGMENTS_PER_BLOCK, first_block, pane_keys, pane_of
from r2stream.stats.priorities import errors_of
from r2stream.store.database import Database
from r2stream.store.feature_table import FeatureTable
from r2stream.store.pane_table import OWN_ORIGIN
from r2stream.text.buffers import joined

_HEAD = np.dtype("<f4")
_TABLES = ("samples", "sample_heads")
# Merging makes several copies, which should stay small.
_SLICE_BLOCKS, _SLICE_ROWS = 512, 8192
_BLOCKS = """SELECT checksum, data FROM json_each(?) CROSS JOIN samples
    ON kind = ? AND origin = ? AND block = value"""
_ODD = np.uint64(0x9E37_79B9_7F4A_7C15)


class Heads(NamedTuple):
    blocks: Ints
    origins: Ints
    sizes: Ints
    # Those of each block in turn.
    numbers: NDArray[np.float32]


@np.errstate(over="ignore")
def _heads(sample: Sample, edges: Ints) -> Iterator[memoryview]:
    errors, starts, counts = errors_of(sample.values), edges[:-1], np.diff(edges)
    if sample.kind is Kind.LARGEST:
        places = sample.rows["segment"] % SEGMENTS_PER_BLOCK
        sizes = np.maximum.reduceat(places, starts) + 1
        numbers = np.zeros(sizes.sum())
        np.maximum.at(numbers, (sizes.cumsum() - sizes).repeat(counts) + places, errors)
    else:
        sizes = np.full(len(starts), 2)
        numbers = np.column_stack(
            (counts, np.add.reduceat(errors**2 * sample.rows["w"], starts) ** 0.5)
        ).ravel()
    # An error that is too small for these floats must not pass for none.
    data = np.where(numbers > 0, numbers.clip(1e-37, 1e38), 0).astype(_HEAD).data
    return (data[start:stop] for start, stop in pairwise([0, *sizes.cumsum().tolist()]))


def _with_notes_of(old: Sample, new: Sample) -> Sample:
    """A kept row does not know its id's text, but may have been sampled before."""
    own, theirs = (each.rows["draw"] + each.rows["segment"].astype(np.uint64) * _ODD for each in (new, old))
    if not (len(own) and len(theirs)):
        return new
    order = theirs.argsort()
    twins = order[theirs.searchsorted(own, sorter=order).clip(max=len(order) - 1)]
    has_twin, rows = theirs[twins] == own, new.rows.copy()
    rows["features"][has_twin] = 0
    places = np.where(has_twin, twins, len(theirs) + np.arange(len(own)))
    return Sample.joined([old, new]).take(places)._replace(rows=rows)


class SampleTable:
    def __init__(self, database: Database) -> None:
        self._database, self._sql, self._features = database, database.sql, FeatureTable(database)

    def heads(self, kind: Kind, low: int, high: int) -> Heads:
        query = "SELECT block, origin, head FROM sample_heads WHERE kind = ? AND block >= ? AND block < ?"
        found = self._sql.execute(query, (kind, first_block(low), first_block(high))).fetchall()
        blocks, origins, heads = zip(*found, strict=True) if found else ((), (), ())
        sizes = np.fromiter(map(len, heads), np.int64, len(heads)) // _HEAD.itemsize
        numbers = np.frombuffer(b"".join(heads), _HEAD)
        return Heads(np.array(blocks, np.int64), np.array(origins, np.int64), sizes, numbers)

    def read(self, kind: Kind, blocks: Ints, origin: int) -> tuple[Sample, Ints]:
        """Those of them that are stored, in turn; and how many rows each has."""
        found = self._sql.execute(_BLOCKS, (msgspec.json.encode(blocks.tolist()).decode(), kind, origin))
        rows, texts, counts = notes.unpacked(
            [self._database.checked(checksum, data, "samples") for checksum, data in found], SAMPLED
        )
        return Sample(kind, rows, texts), counts

    def every(self, low: int, high: int) -> Iterator[Sample]:
        """A slice at a time, of a file that is no merge."""
        for kind in Kind:
            blocks = self.heads(kind, low, high).blocks
            for start in range(0, len(blocks), _SLICE_BLOCKS):
                yield self.read(kind, blocks[start : start + _SLICE_BLOCKS], OWN_ORIGIN)[0]

    def _write(self, sample: Sample, chosen: Ints, origin: int) -> None:
        """Those rows, which are whole blocks."""
        blocks = sample.blocks[chosen]
        order = blocks.argsort(kind="stable")
        sample, blocks = sample.take(chosen[order]), blocks[order]
        if sample.rows["features"].any():
            features = self._features.look_up(sample.rows["features"])
            sample = sample._replace(notes=joined(sample.notes, features))
            sample.rows["features"] = 0
        starts = np.flatnonzero(np.append(True, blocks[1:] != blocks[:-1]))
        edges, kind = np.append(starts, len(blocks)), int(sample.kind)
        keys = [(kind, block, origin) for block in blocks[starts].tolist()]
        blobs = zip(keys, notes.packed(sample.rows, sample.notes, edges), strict=True)
        upsert = "ON CONFLICT DO UPDATE SET checksum = excluded.checksum, data = excluded.data"
        self._sql.executemany(
            f"INSERT INTO samples VALUES (?, ?, ?, ?, ?) {upsert}",
            ((*key, crc32c(blob), blob) for key, blob in blobs),
        )
        heads = zip(keys, _heads(sample, edges), strict=True)
        self._sql.executemany(
            "REPLACE INTO sample_heads VALUES (?, ?, ?, ?)", ((*key, head) for key, head in heads)
        )

    @staticmethod
    def _sliced(sample: Sample, blocks: Ints) -> Iterator[tuple[Ints, Sample]]:
        """`blocks` rise, and include all of its own."""
        cells = min(int(sample.rows["cell"].max(initial=0)) + 1, SEGMENTS_PER_BLOCK)
        size = _SLICE_ROWS // (sample.kind.cell_rows * (cells if sample.kind.shares_blocks else 2))
        if len(blocks) <= size:
            yield blocks, sample
            return
        order = (own := sample.blocks).argsort(kind="stable")
        edges = [*own[order].searchsorted(blocks[::size]).tolist(), len(order)]
        for number, (start, stop) in enumerate(pairwise(edges)):
            yield blocks[number * size :][:size], sample.take(order[start:stop])

    def add(self, sample: Sample, origin: int) -> None:
        for blocks, fresh in self._sliced(sample, np.unique(sample.blocks)):
            stored = self.read(sample.kind, blocks, origin)[0]
            both = Sample.joined([stored, fresh]) if len(stored.rows) else fresh
            chosen = both.chosen()
            if len(stored.rows):  # A block that keeps none of its new rows stays as it is.
                own = both.blocks[chosen]
                chosen = chosen[np.isin(own, own[chosen >= len(stored.rows)])]
            if len(chosen):
                self._write(both, chosen, origin)

    def replace(self, keys: Ints, rebuilt: Sequence[Sample]) -> None:
        """The rows of these panes and segments, and all that was drawn with features from those panes."""
        panes, given = np.unique(pane_of(keys)), {each.kind: each for each in of_each_kind(rebuilt)}
        for kind in Kind:
            sample, stored = (
                given.get(kind) or Sample.empty(kind),
                self.heads(kind, int(panes[0]), int(panes[-1]) + 1).blocks,
            )
            stored = stored[np.isin(stored // first_block(1), panes)]
            for blocks, fresh in self._sliced(sample, np.union1d(stored, sample.blocks)):
                if len(blocks):
                    self._replace_blocks(blocks, keys, fresh.take(fresh.chosen()))

    def _replace_blocks(self, blocks: Ints, keys: Ints, fresh: Sample) -> None:
        kind, old = fresh.kind, self.read(fresh.kind, blocks, OWN_ORIGIN)[0]
        stays = ~np.isin(pane_keys(old.rows["pane"], old.rows["segment"]), keys) & kind.shares_blocks
        new = Sample.joined([old.where(stays), _with_notes_of(old, fresh)])
        emptied = [(kind, block, OWN_ORIGIN) for block in np.setdiff1d(blocks, new.blocks).tolist()]
        for table in _TABLES if emptied else ():
            self._sql.executemany(f"DELETE FROM {table} WHERE kind = ? AND block = ? AND origin = ?", emptied)
        if len(new.rows):
            self._write(new, new.chosen(), OWN_ORIGIN)

    def drop_origin(self, origin: int) -> None:
        for table in _TABLES:
            self._sql.execute(f"DELETE FROM {table} WHERE origin = ?", (origin,))

    def prune(self, horizon: int) -> None:
        for table in _TABLES:
            self._sql.execute(
                f"DELETE FROM {table} WHERE kind IN ({', '.join(map(str, Kind))}) AND block < ?",
                (first_block(horizon),),
            )
