"""Each segment's newest pane."""

import numpy as np

from r2stream.jit import Ints
from r2stream.stats.keys import MAX_PANE, pane_of
from r2stream.stats.windows import newest_panes
from r2stream.store.checkpoint import OutboxNotes


class Frontier:
    def __init__(self, stored: OutboxNotes) -> None:
        # By segment: the newest non-empty pane that has begun by the wall clock.
        self.current: Ints = np.frombuffer(stored.current, "<i8")
        # The keys of non-empty panes that have not.
        self.future: Ints = np.frombuffer(stored.future, "<i8")

    def has_begun(self, now_pane: int) -> bool:
        """Whether the clock has reached a pane that was in the future."""
        return bool(len(self.future)) and pane_of(int(self.future[0])) <= now_pane

    def advance(self, keys: Ints, segment_count: int, now_pane: int) -> None:
        known = np.union1d(self.future, keys) if len(self.future) else keys
        begun = known[pane_of(known) <= now_pane]
        self.future = known[len(begun) :]
        newest = newest_panes(begun, segment_count)
        newest[: len(self.current)] = np.maximum(self.current, newest[: len(self.current)])
        self.current = newest

    def newest(self) -> Ints:
        """By segment: the newest non-empty pane, whether or not it has begun."""
        return np.maximum(self.current, newest_panes(self.future, len(self.current)))

    def segments_from(self, horizon: int) -> Ints:
        """Those that have a pane at or after `horizon`."""
        return np.flatnonzero(self.newest() >= max(horizon, 1 - MAX_PANE))
