"""Reading a period's samples: its largest errors, and rows that stand for all the rest."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.jit import Floats, Ints
from r2stream.query.history import History
from r2stream.query.periods import Period, ranges_of
from r2stream.rows.sample import LARGEST_ROWS, Kind, Sample
from r2stream.stats.keys import BLOCKS_PER_PANE, SEGMENTS_PER_BLOCK
from r2stream.stats.panes import Panes
from r2stream.stats.priorities import errors_of
from r2stream.store.old_worst import has_old_worst, old_worst
from r2stream.store.sample_table import Heads, SampleTable
from r2stream.text.buffers import Mask

# A longer period is read in part. A view of some segments reads up to so many times as much.
_SEARCHED_ROWS, _FOR_FEW_SEGMENTS = 8000, 16
_REMEMBERED = 6
# Equal errors are no reason to read every block.
_TIED_BLOCKS = 32


class _Wanted:
    def __init__(self, history: History, period: Period, chosen: Mask) -> None:
        self._chosen, (self._lows, self._highs) = chosen, ranges_of(history, period)
        self.span = (
            int(self._lows[chosen].min(initial=period.high)),
            int(self._highs[chosen].max(initial=period.low)),
        )
        self.is_all, self._is_even = period.newest is None and bool(chosen.all()), period.newest is None

    def __call__(self, panes: Ints, segments: Ints) -> Mask:
        """Of panes within the span."""
        found: Mask = self._chosen[segments]
        return (
            found
            if self._is_even
            else found & (self._lows[segments] <= panes) & (panes < self._highs[segments])
        )

    def of(self, sample: Sample) -> Mask:
        return self(sample.rows["pane"], sample.rows["segment"])


def _read(table: SampleTable, kind: Kind, heads: Heads, picks: Ints) -> Iterator[tuple[Sample, Ints]]:
    """And for each row, the place of its block among the heads."""
    for origin in np.unique(heads.origins[picks]).tolist():
        own = picks[heads.origins[picks] == origin]
        sample, counts = table.read(kind, heads.blocks[own], origin)
        yield sample, own.repeat(counts)


def _with_largest(heads: Heads, wanted: _Wanted) -> Ints:
    """The blocks that hold them."""
    panes, groups = np.divmod(heads.blocks, BLOCKS_PER_PANE)
    starts, errors = heads.sizes.cumsum() - heads.sizes, heads.numbers
    if not wanted.is_all:
        segments = (groups * SEGMENTS_PER_BLOCK - starts).repeat(heads.sizes) + np.arange(len(errors))
        errors = errors * wanted(panes.repeat(heads.sizes), segments)
    peaks = np.maximum.reduceat(errors, starts)
    order = np.argsort(-peaks, kind="stable")[:_TIED_BLOCKS]
    least = peaks[order[:LARGEST_ROWS]].min(initial=np.inf)
    return order.compress((peaks[order] >= least) & (peaks[order] > 0))


def largest_errors(history: History, period: Period, chosen: Mask) -> Sample:
    """Largest first."""
    wanted, table = _Wanted(history, period, chosen), SampleTable(history.database)
    if has_old_worst(history.database):
        parts = [sample for _, sample in old_worst(history.database, *wanted.span)]
    else:
        heads = table.heads(Kind.LARGEST, *wanted.span)
        parts = [each for each, _ in _read(table, Kind.LARGEST, heads, _with_largest(heads, wanted))]
    found = Sample.joined([Sample.empty(Kind.LARGEST), *parts])
    found = found.where(wanted.of(found))
    return found.take(np.argsort(-errors_of(found.values), kind="stable")[:LARGEST_ROWS])


class Drawn(NamedTuple):
    sample: Sample
    # How many rows of the stream each stands for.
    multiples: Floats

    def where(self, keep: Mask) -> Drawn:
        return Drawn(self.sample.where(keep), self.multiples[keep])

    @property
    def notes(self) -> pa.Array:
        return self.sample.notes

    @property
    def is_whole(self) -> bool:
        return bool((self.multiples == 1).all())


def _chances(heads: Heads, rows: float) -> Floats:
    """Blocks are drawn as rows were: half fairly, and half by squared error. Zero for one that is not."""
    counts, sizes = heads.numbers.reshape(-1, 2).T.astype(np.float64)
    if counts.sum() <= rows:
        return np.ones(len(counts))
    shares = 1 / len(counts) + sizes**2 / max((sizes**2).sum(), 1e-300)
    priorities = shares / (1 - np.random.default_rng(0).random(len(counts)))
    order = np.argsort(-priorities)
    floor = priorities[order[min(int(counts[order].cumsum().searchsorted(rows)) + 1, len(order) - 1)]]
    return np.where(priorities > floor, np.minimum(shares / floor, 1), 0.0)


class Draws:
    """It remembers what it has read, since alerts ask of many segments in turn."""

    def __init__(self, history: History, totals: Callable[[Period], Panes]) -> None:
        self._history, self._totals = history, totals
        self._of_all = lru_cache(_REMEMBERED)(self._read_all)

    def _read_all(self, kind: Kind, span: tuple[int, int], rows: int) -> Drawn:
        parts, multiples, table = [Sample.empty(kind)], [np.empty(0)], SampleTable(self._history.database)
        heads = table.heads(kind, *span)
        chances = _chances(heads, rows)
        for sample, blocks in _read(table, kind, heads, chances.nonzero()[0]):
            parts.append(sample)
            multiples.append(sample.multiples(blocks) / chances[blocks])
        return Drawn(Sample.joined(parts), np.concatenate(multiples))

    def of(self, kind: Kind, period: Period, chosen: Mask) -> Drawn:
        totals = self._totals(period)
        rows = np.maximum(totals.states["n"], totals.states["predictions"])
        share = rows[chosen[totals.keys]].sum() / max(rows.sum(), 1)
        wanted = _Wanted(self._history, period, chosen)
        times = 2 ** round(-math.log2(max(share, 1 / _FOR_FEW_SEGMENTS)))
        found = self._of_all(kind, wanted.span, times * _SEARCHED_ROWS)
        return found.where((found.multiples > 0) & wanted.of(found.sample))
