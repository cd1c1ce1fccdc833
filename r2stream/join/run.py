"""A run: rows of one side that left the table together, sorted by the hash of their id, and never rewritten.

What befalls a row later is stored beside it. A bit says that it has gone, or that a label has been matched. Each
prediction's label is appended as an answer, so that a pane is rebuilt from its own runs with no lookup by id.
"""

from collections.abc import Iterator
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from r2stream.jit import Ints, IntsOut, array_type, kernel
from r2stream.join import packing
from r2stream.join.baselines import Baselines
from r2stream.join.filters import HASH_BITS
from r2stream.join.row import AS_WRITTEN, CHANGED, SLOT_BITS, UNMATCHED, UNTIMED, KeptRows
from r2stream.join.shelf import Kind, Shelf, ShelfChanges
from r2stream.join.table import Predictions, Table, read_predictions
from r2stream.stats.values import NO_VALUES
from r2stream.text.buffers import Mask
from r2stream.text.fingerprints import Prints
from r2stream.text.times import NO_TIME

Fences = Annotated[NDArray[np.uint32], array_type("u4")]

# The slot has the flags of a repeat above it.
_ANSWER = [("slot", "<u4"), ("y", "<f8")]
Answers = NDArray[np.void]
_REPEATS_SHIFT = 30
_FENCE_SHIFT = HASH_BITS - 32
_MAX_SPANS = 16
_SPAN_ROWS = 4096
_SLICE_CELLS = 2048


class Header(msgspec.Struct, array_like=True):
    size: int
    layout: packing.Layout
    # The first hash of each cell.
    fences: bytes
    # Pairs of a first and a last time, between which all of its rows lie.
    spans: bytes
    # The numbers of arrival that its rows lie between.
    arrived: tuple[int, int]
    has_untimed: bool
    has_as_written: bool
    sources: list[int]


class Marks(msgspec.Struct, array_like=True):
    live: int
    # No live row is earlier.
    first_us: int
    # The horizon at its last sweep.
    swept_us: int = NO_TIME
    # A bit for each row; empty until one is set.
    gone: bytes = b""
    used: bytes = b""


def _bits_at(bits: bytes, slots: Ints) -> Mask:
    found: Mask = np.frombuffer(bits, np.uint8)[slots >> 3] >> (slots & 7).astype(np.uint8) & 1 != 0
    return found


def _with_bits(bits: bytes, size: int, slots: Ints) -> bytes:
    flags = np.zeros(size, np.uint8)
    flags[slots] = 1
    fresh = np.packbits(flags, bitorder="little")
    return (fresh | np.frombuffer(bits, np.uint8) if bits else fresh).tobytes()


@kernel
def _cover(times: Ints, edges: Ints, spans: IntsOut) -> None:
    """Widen the span that starts at the last edge at or before each time, or the first."""
    span = 0
    for time in times:
        if not spans[2 * span] <= time <= spans[2 * span + 1]:
            span = 0
            while span + 1 < len(edges) and edges[span + 1] <= time:
                span += 1
            spans[2 * span] = min(spans[2 * span], time)
            spans[2 * span + 1] = max(spans[2 * span + 1], time)


def _spans_of(times: Ints) -> Ints:
    """Cut at the widest gaps, so that a few wild times do not put a run in every pane's way."""
    ends = np.partition(times, [_SPAN_ROWS, -_SPAN_ROWS]) if len(times) > 4 * _SPAN_ROWS else times
    sample = np.sort(
        np.concatenate((ends[:_SPAN_ROWS], ends[-_SPAN_ROWS:], times[:: len(times) // _SPAN_ROWS + 1]))
    )
    widest = np.sort(np.argsort(np.diff(sample.view(np.uint64)))[1 - _MAX_SPANS :])
    edges = np.unique(np.concatenate((sample[:1], sample[widest + 1])))
    spans = edges.repeat(2)
    _cover(times, edges, spans)
    return spans


@kernel
def _cells_for(fences: Fences, hashes: Ints, cells: IntsOut, firsts: IntsOut, stops: IntsOut) -> int:
    """The distinct cells that may hold these rising hashes, and each one's range among those."""
    count = first = 0
    for row in range(len(hashes)):
        fence = hashes[row] >> _FENCE_SHIFT
        step = 1
        while step:  # Gallop on to the last cell that starts below it.
            is_below = first + step < len(fences) and fences[first + step] < fence
            first += step * is_below
            step = 2 * step if is_below else step // 2
        stop = first + 1
        while stop < len(fences) and fences[stop] <= fence:
            stop += 1
        for cell in range(max(first, cells[count - 1] + 1) if count else first, stop):
            cells[count] = cell
            count += 1
        firsts[row] = count - (stop - first)
        stops[row] = count
    return count


class Run:
    def __init__(self, shelf: Shelf, number: int, header: Header, marks: Marks) -> None:
        """`number` is twice its spill's, plus one for labels."""
        self._shelf, self.number, self.header, self.marks = shelf, number, header, marks
        self.is_of_labels = bool(number % 2)
        self.spans_us = np.frombuffer(header.spans, "<i8").reshape(-1, 2)

    @classmethod
    def written(
        cls,
        shelf: Shelf,
        number: int,
        rows: KeptRows,
        places: Ints,
        hashes: Ints,
        arrived: tuple[int, int],
        changes: ShelfChanges,
    ) -> Run:
        """`places` are in the order of their `hashes`. It can be read once `changes` are committed."""
        in_order = np.sort(places)
        layout, spans = (
            packing.layout_of(rows, in_order, keeps_homes=False),
            _spans_of(rows["time"][in_order]),
        )
        fences = (hashes[:: layout.cell_rows] >> _FENCE_SHIFT).astype("<u4")
        flags, sources = int(np.bitwise_or.reduce(rows["tag"][in_order])), rows["source"][in_order]
        header = Header(
            *(len(places), layout, fences.tobytes(), spans.astype("<i8").tobytes(), arrived),
            has_untimed=bool(flags & UNTIMED),
            has_as_written=bool(flags & AS_WRITTEN),
            sources=np.unique(sources[np.append(True, sources[1:] != sources[:-1])]).tolist(),
        )
        first_key = Kind.CELLS.key(number)
        changes.cells[first_key] = packing.pack_cells(rows, places, layout, first_key)
        changes.blobs[Kind.HEADER.key(number)] = msgspec.msgpack.encode(header)
        return cls(shelf, number, header, Marks(len(places), int(spans[0])))

    def _cells(self, cells: Ints) -> packing.Words:
        keys = cells + Kind.CELLS.key(self.number)
        found = packing.checked_cells(self._shelf.cells(keys), self.header.layout, keys)
        if found is None:
            raise self._shelf.damaged("some kept rows fail their checksum")
        return found

    def _as_they_stand(self, rows: KeptRows, slots: Ints) -> KeptRows:
        """Without those that have gone."""
        rows["home"] = slots + (self.number << SLOT_BITS)
        rows["tag"] &= ~CHANGED
        if self.marks.used:
            rows["tag"][_bits_at(self.marks.used, slots)] &= ~UNMATCHED
        return rows.compress(~_bits_at(self.marks.gone, slots)) if self.marks.gone else rows

    def find(self, ids: Prints, hashes: Ints) -> Iterator[KeptRows]:
        """The rows of these distinct ids, whose `hashes` rise."""
        for start in range(0, len(ids), _SLICE_CELLS):
            yield self._find(ids[start : start + _SLICE_CELLS], hashes[start : start + _SLICE_CELLS])

    def _find(self, ids: Prints, hashes: Ints) -> KeptRows:
        layout, fences = self.header.layout, np.frombuffer(self.header.fences, "<u4")
        cells, (firsts, stops) = np.empty(len(fences), np.int64), np.empty((2, len(ids)), np.int64)
        cells = cells[: _cells_for(fences, hashes, cells, firsts, stops)]
        rows, found = packing.find_in_cells(self._cells(cells), layout, ids, firsts, stops)
        cell, within = np.divmod(found, layout.cell_rows)
        return self._as_they_stand(rows, cells[cell] * layout.cell_rows + within)

    def slices(self) -> list[range]:
        """Of slots, each small enough to stay in the processor's cache."""
        size, step = self.header.size, _SLICE_CELLS * self.header.layout.cell_rows
        return [range(start, min(start + step, size)) for start in range(0, size, step)]

    def read(self, slots: range) -> KeptRows:
        """`slots` starts at a cell's edge."""
        layout = self.header.layout
        cells = self._cells(np.arange(slots.start // layout.cell_rows, -(-slots.stop // layout.cell_rows)))
        return self._as_they_stand(
            packing.unpack_cells(cells, layout, len(slots)), np.arange(slots.start, slots.stop)
        )

    def answers(self, baselines: Baselines) -> Answers:
        """By slot. They are right for every prediction that is no guest in the table."""
        answers = _no_answers(self.header.size, baselines)
        answers["y"] = np.nan
        for _, piece in self._shelf.blobs(Kind.ANSWERS.keys_of(self.number)):
            fresh = np.frombuffer(piece, answers.dtype)
            answers.put(fresh["slot"] & (1 << _REPEATS_SHIFT) - 1, fresh)
        return answers

    def answer(self, slots: Ints, fresh: Answers, spill: int, changes: ShelfChanges) -> None:
        fresh["slot"] += slots.astype(np.uint32)
        changes.blobs[Kind.ANSWERS.key(self.number, spill - self.number // 2)] = fresh.tobytes()

    def mark_gone(self, slots: Ints) -> None:
        self.marks.gone = _with_bits(self.marks.gone, self.header.size, slots)
        self.marks.live -= len(slots)

    def mark_used(self, slots: Ints) -> None:
        self.marks.used = _with_bits(self.marks.used, self.header.size, slots)


def _no_answers(count: int, baselines: Baselines) -> Answers:
    return np.zeros(count, _ANSWER + [("peer", "<f8")] * baselines.has_peers)


def answers_of(table: Table, places: Ints) -> Answers:
    """Of predictions in the table. Their slots are yet to be added."""
    answers = _no_answers(len(places), table.baselines)
    answers["y"], _, repeats = table.labels_of(places)
    answers["slot"] = repeats.astype(np.uint32) << _REPEATS_SHIFT
    if table.baselines.has_peers:
        answers["peer"] = table.peers_of(places)
    return answers


def answered(rows: KeptRows, places: Ints, answers: Answers, baselines: Baselines) -> Predictions:
    """Of predictions that were read from a run. Their waits are not kept."""
    own = answers.take(rows["home"][places] & (1 << SLOT_BITS) - 1)
    repeats = (own["slot"] >> _REPEATS_SHIFT).astype(np.uint8)
    found = read_predictions(rows, places, own["y"].copy(), np.zeros(len(places), np.int64), repeats)
    peers = own["peer"].copy() if baselines.has_peers else NO_VALUES
    return found._replace(values=baselines.added_to(found.values, rows, places, peers))
