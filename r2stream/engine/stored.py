"""The engine that commits to a state file."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from r2stream.engine.memory import Engine
from r2stream.engine.outbox import Due, Outbox
from r2stream.jit import Ints
from r2stream.rows.delta import Delta
from r2stream.stats.keys import MAX_PANE, pane_of
from r2stream.stats.panes import Panes
from r2stream.stats.windows import stored_windows
from r2stream.store.checkpoint import Checkpoint
from r2stream.store.database import Database
from r2stream.store.feature_table import FeatureTable
from r2stream.store.kept_table import KeptTable
from r2stream.store.old_worst import has_old_worst, upgrade_worst
from r2stream.store.pane_table import OWN_ORIGIN, PaneTable
from r2stream.store.sample_table import SampleTable


class StoredEngine(Engine):
    def __init__(self, checkpoint: Checkpoint, length: int, database: Database) -> None:
        super().__init__(checkpoint, length)
        self._database = database
        self._table = PaneTable(database, checkpoint)
        self._outbox = Outbox(checkpoint.outbox, length)
        self._origin = OWN_ORIGIN
        self._clears_rows = False
        self._sample_table, self._features = SampleTable(database), FeatureTable(database)
        self._is_upgraded = False
        self._expired_us: int | None = None

    def _upgrade(self) -> None:
        if not self._is_upgraded and has_old_worst(self._database):
            upgrade_worst(self._database, -MAX_PANE, MAX_PANE)
        self._is_upgraded = True

    def positions(self) -> dict[str, Any]:
        """Where the sources stand."""
        stored = self._database.load_positions() | self._pending.positions
        return {name: position for name, position in stored.items() if position is not None}

    def start_again(self, sides: Sequence[str], *, clears_rows: bool) -> None:
        """From the next commit on, these sides were never read."""
        self._pending.positions = {name: None for name in self.positions() if name.partition(":")[0] in sides}
        self._clears_rows = clears_rows

    def replace_origin(self, origin: int) -> None:
        """For a merge: what is committed from now on takes the place of all that `origin` gave."""
        self._upgrade()
        self._table.drop_origin(origin)
        self._sample_table.drop_origin(origin)
        self._origin = origin

    def commit(self, closing: Delta, now_pane: int) -> None:
        """Everything since the last commit, in one transaction. If that fails, this engine must not be used again."""
        self.apply(closing)
        pending, self._pending = self._pending, Delta()
        checkpoint, naming, added = self.checkpoint, closing.naming, self.panes.take()
        assert naming
        if checkpoint.alerts.rules:
            numbers = np.unique(pane_of(np.concatenate((added.keys, closing.rebuilt.keys))) // self.length)
            checkpoint.alerts.changed = sorted({*checkpoint.alerts.changed, *numbers.tolist()})
        if checkpoint.activity and len(added.keys):
            wall_us = max((each.last_us for each in checkpoint.arrivals.values()), default=0)
            seen = added.states["n"] + added.states["skipped"].sum(axis=1)
            rows = np.bincount(added.segments, seen, naming.size)
            checkpoint.activity.note(rows.astype(np.int64), wall_us)
        with self._database.transaction(write=True):
            self._upgrade()
            if self._clears_rows:
                self._database.clear_rows()
                self._clears_rows = False
            self._table.add(added, self._origin)
            self._outbox.mark(added.keys, naming.size, now_pane)
            rebuilt = closing.rebuilt.read(checkpoint.horizon, MAX_PANE)
            if len(closing.rebuilt.keys):
                self._table.replace(rebuilt)
                self._outbox.mark(closing.rebuilt.keys, naming.size, now_pane)
            self._mark_matured(closing.matured)
            self._commit_samples(pending, closing, rebuilt.keys)
            if closing.kept:
                KeptTable(self._database).change(closing.kept)
            self._database.save_segments(naming.names, naming.size)
            if pending.positions:
                self._database.save_positions(pending.positions)
            checkpoint.segment_types = naming.types
            checkpoint.segment_renames = naming.renames
            checkpoint.reading = closing.reading
            checkpoint.outbox = self._outbox.stored()
            self._database.save(checkpoint)

    def _commit_samples(self, pending: Delta, closing: Delta, rebuilt: Ints) -> None:
        self._features.add(pending.features)
        self._features.forget(pending.forgotten)
        for sample in self._samples.take():
            self._sample_table.add(sample, self._origin)
        if len(rebuilt):
            self._sample_table.replace(rebuilt, closing.rebuilt_samples)
        if (
            closing.expired_us is not None
            and closing.expired_us != self._expired_us
            and self.checkpoint.has_features
        ):
            self._features.expire(closing.expired_us)
            self._expired_us = closing.expired_us

    def _mark_matured(self, last_panes: range) -> None:
        low, high = last_panes.start, last_panes.stop
        if low < high < MAX_PANE and (extent := self._table.extent(low - self.length, high)):
            self._outbox.mark_range(max(low, extent[0]), min(high, extent[1] + self.length))

    def used_segments(self) -> Ints:
        return np.concatenate((super().used_segments(), self._outbox.segments_from(self.checkpoint.horizon)))

    def every_window(self) -> Iterator[Panes]:
        with self._database.transaction():
            low = self.checkpoint.horizon + self.length - 1
            slices = stored_windows(self._table, self.length, low, MAX_PANE, self._outbox.newest())
            yield from map(self.checkpoint.without_emptied, slices)

    def due_windows(self, which: Due, *, final: bool) -> Iterator[Panes]:
        with self._database.transaction():
            horizon = self.checkpoint.horizon
            yield from self._outbox.take(self._table, horizon, which, final=final)

    @property
    def corrected(self) -> int:
        return self._outbox.corrected

    def forget_due(self) -> None:
        self._outbox.forget_due()

    def has_begun(self, now_pane: int) -> bool:
        return self._outbox.has_begun(now_pane)

    def prune(self, horizon: int) -> None:
        with self._database.transaction(write=True):
            self._table.prune(horizon)
            self._sample_table.prune(horizon)
            self.checkpoint.horizon = horizon
            self.save()

    def save(self) -> None:
        with self._database.transaction(write=True):
            self._database.save(self.checkpoint)
