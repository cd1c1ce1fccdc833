"""The few rows that are kept whole, so that a change in the score can be traced.

Each kind keeps the rows of highest priority in each cell of a pane. Those come from the rows themselves, so samples
merge. With a draw u between 0 and 1, those by 1/u are a fair sample, and those by e²/u a priority sample (Duffield,
Lund and Thorup, 2007), which sees the few rows that hold most of the error.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from r2stream.jit import Codes, Floats, Ints
from r2stream.rows import notes
from r2stream.stats.keys import BLOCKS_PER_PANE, block_of, pane_keys
from r2stream.stats.priorities import errors_of, top_rows
from r2stream.stats.values import MAX_VALUE, MAX_WEIGHT, Values
from r2stream.text.buffers import Mask, take
from r2stream.text.fingerprints import Words

LARGEST_ROWS = 5
# Of each priority. The last row only marks where the others end.
DRAWN_ROWS, FAIR_ROWS = 65, 9
# The order is part of the state file's format.
SAMPLED = np.dtype(
    [
        ("pane", "<i8"),
        # Of a drawn row: its time, or its number.
        ("time", "<i8"),
        ("y", "<f8"),
        ("p", "<f8"),
        ("w", "<f8"),
        # A hash of the row.
        ("draw", "<u8"),
        # In a join: where its features wait, until its note has them. Otherwise 0.
        ("features", "<i8"),
        ("segment", "<i4"),
        # The segment again, or for the drawn kinds a shard of the pane.
        ("cell", "<i4"),
    ]
)
Sampled = NDArray[np.void]
_AMPLE_BYTES, _MAX_PARTS = 4 << 20, 1000
NO_DRAWS: Words = np.empty(0, np.uint64)


class Kind(IntEnum):
    # The largest errors of each pane and segment.
    LARGEST = 0
    # Drawn fairly, and by squared error. Outside a join, the fair part has rows with no true value too.
    PAIRS = 1
    # Drawn fairly from a join's predictions, with or without a label.
    PREDICTIONS = 2
    # In place of those two where there are no features: a few drawn fairly, for charts.
    FAIR = 3

    @property
    def cell_rows(self) -> int:
        return {Kind.LARGEST: LARGEST_ROWS, Kind.FAIR: FAIR_ROWS}.get(self, DRAWN_ROWS)

    @property
    def shares_blocks(self) -> bool:
        """Whether its cells are small enough to be stored together."""
        return self in (Kind.LARGEST, Kind.FAIR)

    def priorities(self, values: Values, draws: Words) -> list[Floats]:
        if self is Kind.LARGEST:
            return [errors_of(values)]
        luck = 2.0**53 / ((draws >> np.uint64(11)).view(np.int64) + 1)
        is_usable = (np.abs(values.p) <= MAX_VALUE) & (
            (values.w > 0) & (values.w <= MAX_WEIGHT) if len(values.w) else True
        )
        fair = [luck * is_usable]
        return [*fair, luck * _losses(values)] if self is Kind.PAIRS else fair

    def choose(self, panes: Ints, cells: Codes, values: Values, draws: Words) -> Ints:
        priorities = self.priorities(values, draws)
        first, *others = (top_rows(panes, cells, each, self.cell_rows).rows for each in priorities)
        return np.union1d(first, *others) if others else first


def _losses(values: Values) -> Floats:
    return errors_of(values) ** 2 * (values.w if len(values.w) else 1.0)


class Sample(NamedTuple):
    kind: Kind
    rows: Sampled
    # Each row's place in its source, and then any features, as `rows/notes.py` spells them.
    notes: pa.Array

    @classmethod
    def empty(cls, kind: Kind) -> Sample:
        return cls(kind, np.empty(0, SAMPLED), notes.blank(0))

    @classmethod
    def joined(cls, parts: Sequence[Sample]) -> Sample:
        if len(parts) == 1:
            return parts[0]
        rows = np.concatenate([part.rows.view(np.uint8) for part in parts]).view(SAMPLED)
        return cls(parts[0].kind, rows, pa.concat_arrays([part.notes for part in parts]))

    def take(self, rows: Ints) -> Sample:
        return Sample(self.kind, self.rows.take(rows), take(self.notes, rows))

    def where(self, keep: Mask) -> Sample:
        return self if keep.all() else self.take(keep.nonzero()[0])

    @property
    def values(self) -> Values:
        return Values(*(self.rows[name].copy() for name in "ypw"))

    @property
    def are_scored(self) -> Mask:
        found: Mask = np.abs(self.rows["y"]) <= MAX_VALUE
        return found

    @property
    def blocks(self) -> Ints:
        """Those that it is stored in. None divides a cell."""
        panes, cells = self.rows["pane"], self.rows["cell"]
        if self.kind.shares_blocks:
            return block_of(pane_keys(panes, cells))
        own: Ints = panes * BLOCKS_PER_PANE + cells
        return own

    def chosen(self) -> Ints:
        panes, cells, draws = (self.rows[name].copy() for name in ("pane", "cell", "draw"))
        return self.kind.choose(panes, cells, self.values, draws)

    @np.errstate(all="ignore")
    def multiples(self, blocks: Ints) -> Floats:
        """Of a drawn kind, given its rows' blocks: how many rows of the stream each stands for. It may be none."""
        values, draws, cells = self.values, self.rows["draw"].copy(), self.rows["cell"].copy()
        chances, is_drawn = np.zeros(len(cells)), np.zeros(len(cells), np.bool_)
        priorities = self.kind.priorities(values, draws)
        for priority in priorities:
            top = top_rows(blocks, cells, priority, self.kind.cell_rows)
            floors = top.floors[top.cells]
            is_drawn |= priority > floors
            chances = np.fmax(chances, priority / priorities[0] / floors)
        return np.where(is_drawn, 1 / np.minimum(chances, 1), 0.0)

    def renumbered(self, numbers: Codes) -> Sample:
        """Segments whose new number is negative are left out."""
        rows = self.rows.copy()
        rows["segment"] = numbers[rows["segment"]]
        if self.kind is Kind.LARGEST:
            rows["cell"] = rows["segment"]
        return self._replace(rows=rows).where(rows["segment"] >= 0)


def of_each_kind(samples: Sequence[Sample]) -> list[Sample]:
    by_kind = ([each for each in samples if each.kind is kind and len(each.rows)] for kind in Kind)
    return [Sample.joined(parts) for parts in by_kind if parts]


def _size(samples: Sequence[Sample]) -> int:
    return sum(each.rows.nbytes + each.notes.get_total_buffer_size() for each in samples)


class SampleBuffer:
    """It drops the rows that have been outdone, once they may be half of all."""

    def __init__(self) -> None:
        self._parts: list[Sample] = []
        self._bytes = self._trimmed_bytes = 0

    def add(self, samples: Sequence[Sample]) -> None:
        self._parts += samples
        self._bytes += _size(samples)
        if self._bytes > 2 * self._trimmed_bytes + _AMPLE_BYTES or len(self._parts) > _MAX_PARTS:
            self._parts = [each.take(each.chosen()) for each in of_each_kind(self._parts)]
            self._bytes = self._trimmed_bytes = _size(self._parts)

    def take(self) -> list[Sample]:
        parts, self._parts, self._bytes, self._trimmed_bytes = self._parts, [], 0, 0
        return of_each_kind(parts)
