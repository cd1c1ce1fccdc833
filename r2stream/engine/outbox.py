"""Which windows have changed and not been sent."""

from collections.abc import Iterator
from enum import Enum, auto

import numpy as np

from r2stream.jit import Ints
from r2stream.stats.keys import MAX_PANE, segment_major
from r2stream.stats.panes import Panes
from r2stream.stats.windows import Marks, PaneReader, marked_windows
from r2stream.store.checkpoint import OutboxNotes
from r2stream.store.frontier import Frontier


class Due(Enum):
    # Each segment's newest window.
    CURRENT = auto()
    # Also those that have ended or settled since the last time.
    FRESH = auto()
    # Also corrections to older ones.
    ALL = auto()


class Outbox(Frontier):
    """A window stays marked until it has been sent; those that end after the current one wait their turn."""

    def __init__(self, stored: OutboxNotes, length: int) -> None:
        super().__init__(stored)
        self._length = length
        starts, stops = np.frombuffer(stored.marks, "<i8").reshape(2, -1)
        self._marks = Marks.of(starts, stops + max(length - stored.length, 0))
        # Since the fresh windows last went: each segment's newest then, and the windows that have settled.
        self._fresh_from: Ints = np.empty(0, np.int64)
        self._settled = range(0)
        # How many corrections have gone.
        self.corrected = 0

    def stored(self) -> OutboxNotes:
        arrays = (self.current, self.future, np.concatenate(self._marks))
        current, future, marks = (array.astype("<i8").tobytes() for array in arrays)
        return OutboxNotes(current, future, marks, self._length)

    def mark(self, keys: Ints, segment_count: int, now_pane: int) -> None:
        self._marks = self._marks.union(Marks.holding(keys, self._length))
        self.advance(keys, segment_count, now_pane)

    def mark_range(self, low: int, high: int) -> None:
        """Every segment's windows whose last pane is from `low` up to `high`."""
        segments = np.arange(len(self.current))
        stops = np.minimum(self.current + self._length, high)
        marks = Marks.of(segment_major(segments, low), segment_major(segments, stops))
        self._marks = self._marks.union(marks)
        before = self._settled or range(low, high)
        self._settled = range(min(before.start, low), max(before.stop, high))

    def forget_due(self) -> None:
        self._marks = self._marks.split(-MAX_PANE, self.newest() + 1)[1]

    def _split_fresh(self, marks: Marks, last: Ints) -> tuple[Marks, Marks]:
        low = np.pad(self._fresh_from, (0, len(last)), constant_values=-MAX_PANE)[: len(last)]
        ended, rest = marks.split(low, last + 1)
        settled, rest = rest.split(self._settled.start, np.minimum(self._settled.stop, last + 1))
        return ended.union(settled), rest

    def take(self, reader: PaneReader, horizon: int, which: Due, *, final: bool) -> Iterator[Panes]:
        """The due windows that are whole. They count as sent once the caller asks for more after the last.

        A `final` call has no later one to wait for, so it also gives windows of panes that have not begun.
        """
        marks = self._marks
        if horizon > -MAX_PANE:
            marks = marks.split(horizon + self._length - 1, np.full_like(self.current, 2 * MAX_PANE - 1))[0]
        last = self.newest() if final else self.current
        due, rest = marks.split(last, last + 1) if which is Due.CURRENT else self._split_fresh(marks, last)
        corrections, rest = rest.split(-MAX_PANE, last + 1) if which is Due.ALL else (Marks(), rest)
        yield from marked_windows(reader, due.union(corrections), self._length)
        self._marks = rest
        self.corrected += int((corrections.stops - corrections.starts).sum())
        if which is not Due.CURRENT:
            self._fresh_from, self._settled = self.current, range(0)
