"""Which windows have changed and not been sent, and which is each segment's current one."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from r2stream.jit import Ints
from r2stream.stats.keys import MAX_PANE, pane_of, segment_major
from r2stream.stats.panes import NO_INTS, Panes
from r2stream.stats.windows import Marks, PaneReader, marked_windows, newest_panes


def _ints(data: bytes) -> Ints:
    return np.frombuffer(data, "<i8").astype(np.int64)


class Outbox:
    """A window stays marked until it has been sent; those that end after the current one wait their turn."""

    def __init__(self, stored: dict[str, Any] | None, length: int) -> None:
        self._length = length
        self._marks = Marks.decode(stored["marks"]) if stored else Marks()
        # By segment: the newest non-empty pane that has begun by the wall clock.
        self.current = _ints(stored["current"]) if stored else NO_INTS
        # The keys of non-empty panes that have not.
        self._future = _ints(stored["future"]) if stored else NO_INTS
        if stored and length > stored["length"]:
            self._marks = Marks.of(self._marks.starts, self._marks.stops + length - stored["length"])

    def stored(self) -> dict[str, Any]:
        arrays = {"current": self.current, "future": self._future}
        packed = {name: array.astype("<i8").tobytes() for name, array in arrays.items()}
        return {"marks": self._marks.encode(), "length": self._length, **packed}

    def has_begun(self, now_pane: int) -> bool:
        """Whether the clock has reached a pane that was in the future."""
        return bool(len(self._future)) and pane_of(int(self._future[0])) <= now_pane

    def mark(self, changed: Panes, segment_count: int, now_pane: int) -> None:
        self._marks = self._marks.union(Marks.holding(changed.keys, self._length))
        known = np.union1d(self._future, changed.keys) if len(self._future) else changed.keys
        begun = known[pane_of(known) <= now_pane]
        self._future = known[len(begun) :]
        newest = newest_panes(begun, segment_count)
        newest[: len(self.current)] = np.maximum(self.current, newest[: len(self.current)])
        self.current = newest

    def mark_range(self, low: int, high: int) -> None:
        """Every segment's windows whose last pane is from `low` up to `high`."""
        segments = np.arange(len(self.current))
        stops = np.minimum(self.current + self._length, high)
        self._marks = self._marks.union(
            Marks.of(segment_major(segments, low), segment_major(segments, stops))
        )

    def newest(self) -> Ints:
        """By segment: the newest non-empty pane, whether or not it has begun."""
        return np.maximum(self.current, newest_panes(self._future, len(self.current)))

    def segments_from(self, horizon: int) -> Ints:
        """Those that have a pane at or after `horizon`."""
        return np.flatnonzero(self.newest() >= max(horizon, 1 - MAX_PANE))

    def forget_due(self) -> None:
        self._marks = self._marks.split(-MAX_PANE, self.newest() + 1)[1]

    def take(self, reader: PaneReader, first_end: int, *, current_only: bool, final: bool) -> Iterator[Panes]:
        """The due windows. They count as sent once the caller asks for more after the last.

        A `final` call has no later one to wait for, so it also gives windows of panes that have not begun.
        """
        marks = (
            self._marks.split(first_end, self.current * 0 + 2 * MAX_PANE - 1)[0]
            if first_end > -MAX_PANE
            else self._marks
        )
        last = self.newest() if final else self.current
        due, rest = marks.split(last if current_only else -MAX_PANE, last + 1)
        yield from marked_windows(reader, due, self._length)
        self._marks = rest
