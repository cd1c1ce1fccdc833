"""Which windows are owed, and merging panes into them."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from r2stream.jit import Ints
from r2stream.stats.keys import MAX_PANE, pane_keys, pane_of, segment_major, segment_of, split_segment_major
from r2stream.stats.panes import NO_INTS, Panes, slide

# Windows are made in slices of about this many, since there can be far more of them than panes.
_SLICE_WINDOWS = 50_000
_SCAN_PANES = 4096


class PaneReader(Protocol):
    def read(self, low: int, high: int) -> Panes: ...

    def total(self, low: int, high: int) -> Panes: ...


class StoredPanes(PaneReader, Protocol):
    def extent(self, low: int, high: int) -> tuple[int, int] | None: ...


class Marks(NamedTuple):
    """A set of windows, as sorted, disjoint, half-open ranges of their last panes' `segment_major` keys."""

    starts: Ints = NO_INTS
    stops: Ints = NO_INTS

    @classmethod
    def of(cls, starts: Ints, stops: Ints) -> Marks:
        """From ranges in any order, which may overlap or be empty."""
        keep = starts < stops
        starts, stops = np.sort(starts[keep]), np.sort(stops[keep])
        if len(starts) < 2:
            return cls(starts, stops)
        gaps = starts[1:] > stops[:-1]
        return cls(starts[np.concatenate(([True], gaps))], stops[np.concatenate((gaps, [True]))])

    @classmethod
    def holding(cls, keys: Ints, length: int) -> Marks:
        starts = segment_major(segment_of(keys), pane_of(keys))
        return cls.of(starts, starts + length)

    def union(self, other: Marks) -> Marks:
        if not len(self.starts) or not len(other.starts):
            return self if len(self.starts) else other
        return Marks.of(
            np.concatenate((self.starts, other.starts)), np.concatenate((self.stops, other.stops))
        )

    def split(self, low: Ints | int, high: Ints) -> tuple[Marks, Marks]:
        """Those whose last pane is from `low` up to `high`, each given by segment; and the rest."""
        segments = split_segment_major(self.starts)[0]
        low_keys = segment_major(segments, low if isinstance(low, int) else low[segments])
        high_keys = segment_major(segments, high[segments])
        starts, stops = np.maximum(self.starts, low_keys), np.minimum(self.stops, high_keys)
        rest = Marks.of(
            np.concatenate((self.starts, np.maximum(self.starts, high_keys))),
            np.concatenate((np.minimum(self.stops, low_keys), self.stops)),
        )
        return Marks(starts[starts < stops], stops[starts < stops]), rest


def _ranges(starts: Ints, counts: Ints) -> Ints:
    shifts: Ints = (starts - (counts.cumsum() - counts)).repeat(counts)
    return np.arange(len(shifts)) + shifts


def marked_windows(reader: PaneReader, marks: Marks, length: int) -> Iterator[Panes]:
    """The non-empty marked windows, keyed by their last pane. Slices come in time order, their contents in none."""
    segments, lows = split_segment_major(marks.starts)
    highs = lows + (marks.stops - marks.starts)
    order = lows.argsort(kind="stable")
    segments, lows, highs = segments[order], lows[order], highs[order]
    # A range that starts within a window's length of those before shares panes with them.
    breaks = np.flatnonzero(lows[1:] > np.maximum.accumulate(highs)[:-1] + max(length, 1000)) + 1
    for group in zip(*(np.split(column, breaks) for column in (segments, lows, highs)), strict=True):
        if len(group[0]):
            yield from _windows_of_group(reader, length, *group)


def _windows_of_group(
    reader: PaneReader, length: int, segments: Ints, lows: Ints, highs: Ints
) -> Iterator[Panes]:
    low, stop = int(lows[0]), int(highs.max())
    if stop - low == 1:
        total = reader.total(stop - length, stop)
        total = total if np.array_equal(total.keys, segments) else total.where(np.isin(total.keys, segments))
        yield Panes(pane_keys(np.int64(low), total.keys), total.states)
        return
    # Stored panes of unmarked segments are read too, so the stride allows for all of them.
    stride = max(_SLICE_WINDOWS // (int(segments.max()) + 1), length // 8, 1)
    reach = np.maximum.accumulate(highs)
    while low < stop:
        first = int(reach.searchsorted(low, "right"))
        low = max(low, int(lows[first]))
        high = min(low + stride, stop)
        part = slice(first, int(lows.searchsorted(high)))
        starts = np.maximum(lows[part], low)
        counts = np.maximum(np.minimum(highs[part], high) - starts, 0)
        ends = np.sort(_ranges(segment_major(segments[part], starts), counts))
        yield slide(reader.read(low - length + 1, high), ends, length)
        low = high


def stored_windows(panes: StoredPanes, length: int, low: int, high: int, last: Ints) -> Iterator[Panes]:
    """Those with a last pane from `low` up to `high`, and no later than `last` for its segment."""
    segments = np.arange(len(last))
    while (extent := panes.extent(low - length + 1, high)) and max(low, extent[0]) < high:
        start = max(low, extent[0])  # Past any long silence.
        low = min(start + _SCAN_PANES, extent[1]) + length
        stops = np.minimum(last + 1, min(low, high))
        marks = Marks.of(segment_major(segments, start), segment_major(segments, stops))
        yield from marked_windows(panes, marks, length)


def newest_panes(keys: Ints, segment_count: int) -> Ints:
    newest = np.full(segment_count, -MAX_PANE)
    np.maximum.at(newest, segment_of(keys), pane_of(keys))
    return newest


def all_windows(panes: Panes, length: int) -> Iterator[Panes]:
    """Every non-empty window that ends no later than its segment's newest pane."""
    if length == 1:
        for start in range(0, len(panes.keys), 20 * _SLICE_WINDOWS):
            edges = [*panes.panes[start :: 20 * _SLICE_WINDOWS][:2].tolist(), MAX_PANE]
            yield panes.read(edges[0], edges[1])
    elif len(panes.keys):
        newest = newest_panes(panes.keys, int(panes.segments.max()) + 1)
        yield from marked_windows(
            panes, Marks.holding(panes.keys, length).split(-MAX_PANE, newest + 1)[0], length
        )
