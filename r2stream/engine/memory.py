"""Adding deltas up. By itself this serves one finite pass, whose panes never leave memory."""

from collections.abc import Iterator
from typing import Any

from r2stream.engine.outbox import Due
from r2stream.jit import Ints
from r2stream.rows.delta import Delta
from r2stream.rows.rejects import keep_newest
from r2stream.rows.sample import SampleBuffer
from r2stream.stats.panes import PaneBuffer, Panes
from r2stream.stats.windows import all_windows
from r2stream.store.checkpoint import Checkpoint


class Engine:
    def __init__(self, checkpoint: Checkpoint, length: int) -> None:
        """A window has `length` panes."""
        self.checkpoint, self.length = checkpoint, length
        # What has been applied since the last commit.
        self.panes = PaneBuffer()
        self._samples = SampleBuffer()
        self._pending = Delta()

    def apply(self, delta: Delta) -> None:
        pending = self._pending
        self.checkpoint.counts.add(delta.counts)
        for name, count in delta.counts.falls().items():
            self.checkpoint.undone[name] = self.checkpoint.undone.get(name, 0) + count
        keep_newest(self.checkpoint.examples, delta.examples)
        for panes in delta.panes:
            self.panes.add(panes)
        self._samples.add(delta.samples)
        pending.features += delta.features
        pending.forgotten += delta.forgotten
        pending.positions.update(delta.positions)

    def commit(self, closing: Delta, _now_pane: int) -> None:
        self.apply(closing)
        self._pending.naming = closing.naming

    def total(self) -> Delta:
        """All of a pass that has been committed, for another engine."""
        counts, examples, pending = self.checkpoint.counts, self.checkpoint.examples, self._pending
        return Delta(
            [self.panes.merged()],
            counts,
            examples=examples,
            samples=self._samples.take(),
            naming=pending.naming,
        )

    def positions(self) -> dict[str, Any]:
        return self._pending.positions

    def used_segments(self) -> Ints:
        return self.panes.merged().segments

    def every_window(self) -> Iterator[Panes]:
        return all_windows(self.panes.merged(), self.length)

    def due_windows(self, which: Due, *, final: bool) -> Iterator[Panes]:
        """The committed windows that have changed since they were last taken."""
        return self.every_window()

    @property
    def corrected(self) -> int:
        """How many of those were older ones, taken again."""
        return 0

    def forget_due(self) -> None:
        """For when nothing would take the due windows."""

    def has_begun(self, now_pane: int) -> bool:
        """Whether the clock alone has made a window due."""
        return False

    def prune(self, horizon: int) -> None:
        """Drop the panes before it. Call it straight after a commit."""

    def save(self) -> None:
        """Store the checkpoint again. Call it straight after a commit."""
