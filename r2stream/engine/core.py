"""The engine: batches in, panes and counters committed, windows out. It is handed the time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from r2stream.engine.changes import Changes
from r2stream.engine.outbox import Outbox
from r2stream.errors import InputError, StateError
from r2stream.io.batch import BATCH_ROWS, Batch, Spelling, TableReader
from r2stream.jit.threads import map_in_order
from r2stream.join.pairing import Join
from r2stream.query.history import History
from r2stream.query.results import Results
from r2stream.rows.fields import LABELS, PREDICTIONS, ROWS, Fields, Rows, unusable
from r2stream.rows.progress import WITNESSES, Progress
from r2stream.rows.rejects import TOO_MANY_SEGMENTS, Rejected, Tally
from r2stream.rows.segments import Segments
from r2stream.rows.worst import pick_worst
from r2stream.settings import OUTPUT, Settings
from r2stream.stats.keys import MAX_PANE
from r2stream.stats.panes import NO_PANES, Panes, reduce_rows
from r2stream.stats.windows import all_windows
from r2stream.store.database import Database
from r2stream.store.pane_table import PaneTable
from r2stream.store.worst_rows import WorstRow, add_worst, forget_worst
from r2stream.text.times import MAX_TIME_US, NO_TIME


@dataclass
class Prepared:
    """A batch after all the work that needs no shared state."""

    fields: Fields
    rows: Rows
    # That of the segments' numbers in `rows`.
    epoch: int
    # None where that depends on earlier batches: in a join, and in windows of rows.
    panes: Panes | None = None
    skipped: list[Rejected] = field(default_factory=list)
    worst: list[WorstRow] = field(default_factory=list)
    # Whether results should give segments back in these rows' types, as they do for a table in Python.
    is_typed: bool = False

    @property
    def side(self) -> str:
        return self.fields.side

    @property
    def is_crowded(self) -> bool:
        return any(rejected.cause == TOO_MANY_SEGMENTS for rejected in self.rows.rejected)


class Engine:
    """Without a database it keeps panes in memory, for one finite pass. One thread calls all but `prepare`."""

    def __init__(
        self, settings: Settings, database: Database | None, *, live: bool = False, browsable: bool = False
    ) -> None:
        """`live` gives a topic's default window. Unless `browsable`, nothing is kept just for queries."""
        self.database = database
        self._keep_worst = browsable

        # A file that has counted nothing, as after a run with mistyped fields, binds no settings.
        used = database if database and any(database.load("counts", {}).values()) else None

        def load(name: str, default: Any = None) -> Any:
            return used.load(name, default) if used else default

        self.settings = settings.resolved(load("settings"), database.name if database else "", live=live)
        if load("origins"):
            raise StateError(
                f"{used and used.name} is a merge of other state files, so it takes no rows of its own"
            )
        self.axis, self.length = self.settings.axis, self.settings.steps_per_window
        names = used.load_segments() if used else []
        self.segments = Segments(self.settings.by, self.settings.max_segments, names)
        self.segments.load_types(load("segment_types"))
        self.segments.renames = load("segment_renames", 0)
        self.tally = Tally(load("counts"), load("examples"))
        self.sides = (PREDICTIONS, LABELS) if self.settings.id else (ROWS,)
        held = load("held_sides", self.sides if used else ())
        self.progress = {
            side: Progress(load("progress", {}).get(side), was_held=side in held) for side in self.sides
        }
        self.horizon: int = load("horizon", -MAX_PANE)
        self._row_counts = np.frombuffer(load("row_counts", b""), "<i8").astype(np.int64)
        self._changes = Changes()
        self._outbox = Outbox(load("outbox"), self.length)
        levels = load("levels") or (self.axis.roll_up_levels() if browsable or self.length > 16 else [1])
        self._table = PaneTable(database, levels) if database else None
        self._stored_settings = self.settings.stored()
        self.join: Join | None = None
        if self.settings.id:
            self.join = Join(
                self.settings,
                database if database and database.is_durable else None,
                load("join"),
                self.tally.counts,
                self.progress,
                keep_worst=self._keep_worst,
            )

    def fields(self, side: str, *, is_timed: bool = False) -> Fields:
        return Fields(self.settings, side, self.segments, is_timed=is_timed)

    def unsegmented_fields(self, side: str, *, is_timed: bool = False, with_ids: bool = True) -> Fields:
        """For a look at rows that gives out no segment numbers."""
        by = (OUTPUT,) if self.settings.output_names else ()
        segments = Segments(by, len(self.settings.outputs) + 1)
        settings = self.settings if with_ids else replace(self.settings, id=(), label_id=())
        return Fields(replace(settings, by=by), side, segments, is_timed=is_timed)

    def prepare(
        self, fields: Fields, batch: Batch, *, is_typed: bool = False, may_overflow: bool = False
    ) -> Prepared:
        """With `may_overflow`, or beside another thread, the result must go through `make_room`."""
        epoch = self.segments.epoch
        prepared = Prepared(fields, fields.pick(batch, may_overflow=may_overflow), epoch, is_typed=is_typed)
        if self.join is None and not self.axis.in_rows:
            self._reduce(prepared)
        return prepared

    def prepare_table(
        self, fields: Fields, data: Any, spelling: Spelling, *, may_overflow: bool = False
    ) -> Iterator[Prepared]:
        prepare = partial(self.prepare, fields, is_typed=True, may_overflow=may_overflow)
        try:
            reader = TableReader(data, fields.wanted, spelling)
            # The first rows go alone: they settle how times are spelt, and show how well rows reduce.
            if probe := reader.probe():
                yield (first := prepare(probe))
                # Rows spread thinly over many panes need large batches to share their states.
                is_thin = first.panes is not None and len(first.panes.keys) > probe.size // 16
                yield from map_in_order(prepare, reader.rest(BATCH_ROWS * (10 if is_thin else 1)))
        except pa.ArrowException as error:
            raise InputError(f"the batch cannot be read as Arrow: {error}") from None

    def _again(self, prepared: Prepared, *, may_overflow: bool = True) -> Prepared:
        batch, is_typed = prepared.rows.batch, prepared.is_typed
        return self.prepare(prepared.fields, batch, is_typed=is_typed, may_overflow=may_overflow)

    def refreshed(self, batches: list[Prepared]) -> list[Prepared]:
        """Prepared again, where segments have been freed since."""
        return [each if each.epoch == self.segments.epoch else self._again(each) for each in batches]

    def make_room(self, batches: list[Prepared], *, may_overflow: bool) -> list[Prepared]:
        """The same batches, ready to apply. At the limit on segments, those with no rows left give way."""
        batches = self.refreshed(batches)
        if not any(prepared.is_crowded for prepared in batches):
            return batches
        with self.segments.lock:  # Or later batches could take the room.
            self.free_segments()
            return [
                self._again(each, may_overflow=False) if each.is_crowded and not may_overflow else each
                for each in self.refreshed(batches)
            ]

    def free_segments(self) -> None:
        """Those that have no pane, because `retain` pruned them all or because their rows were refused."""
        pending = self._changes.panes.take()
        self._changes.panes.add(pending)
        stored = self._outbox.segments_from(self.horizon)
        self.segments.free_all_but(np.concatenate((stored, pending.segments)))

    def _reduce(self, prepared: Prepared) -> None:
        rows = prepared.rows
        if self.axis.in_rows:
            self._row_counts = np.pad(
                self._row_counts, (0, max(len(self.segments) - len(self._row_counts), 0))
            )
            panes = self.axis.number_rows(rows.segments, self._row_counts)
        else:
            panes = (
                np.zeros(rows.values.size, np.int64) if rows.times is None else self.axis.panes_of(rows.times)
            )
        prepared.panes = reduce_rows(panes, rows.segments, rows.values)
        prepared.skipped = unusable(rows)[1] if prepared.panes.states["n"].sum() < len(panes) else []
        if self._keep_worst:
            prepared.worst = pick_worst(panes, rows.segments, rows.values, rows.place)

    def apply(self, prepared: Prepared, now_us: int) -> list[Rejected]:
        """Count a batch. Batches of one source must come in order."""
        side, counts = prepared.side, self.tally.counts
        counts[f"{side}.read"] += prepared.rows.selected
        if prepared.is_typed:
            self.segments.note_types(prepared.rows.types)
        self._observe(self._with_crowded(prepared), side, now_us)
        self._drop_too_old(prepared)
        rows = prepared.rows
        if self.join and side == LABELS:
            self.join.add_labels(rows, self._changes, now_us)
        elif self.join:
            self.join.add_predictions(rows, self._changes)
        else:
            if prepared.panes is None:
                self._reduce(prepared)
            self._changes.panes.add(prepared.panes or NO_PANES)
            self._changes.worst += prepared.worst
            counts[f"{side}.counted"] += rows.values.size - sum(
                len(skipped.records) for skipped in prepared.skipped
            )
        for rejected in rows.rejected + prepared.skipped:
            self.tally.reject(rejected, side)
        return rows.rejected + prepared.skipped

    def _with_crowded(self, prepared: Prepared) -> Rows:
        """Rows that found no room still move time on, or no old segment would ever make room for them."""
        if not (self.settings.retain and prepared.is_crowded):
            return prepared.rows
        return self.unsegmented_fields(prepared.side).pick(prepared.rows.batch)

    def reach_start_of(self, batches: list[Prepared], now_us: int) -> None:
        """Move time on to their earliest row, which takes nothing from them if they are refused and sent again."""
        times = [self._with_crowded(prepared).times for prepared in batches]
        earliest = [int(each.min()) for each in times if each is not None and len(each)]
        if earliest:
            self.progress[batches[0].side].observe("", np.full(WITNESSES, min(earliest)), now_us)

    def _observe(self, rows: Rows, side: str, now_us: int) -> None:
        if rows.times is None or not (self.join or self.settings.retain):
            return
        start = 0
        for lane, end in rows.batch.lanes or [("", rows.batch.size)]:
            stop = end if rows.records is None else int(rows.records.searchsorted(end))
            self.progress[side].observe(lane, rows.times[start:stop], now_us)
            start = stop

    def _drop_too_old(self, prepared: Prepared) -> None:
        rows = prepared.rows
        oldest_us = self.axis.start_of(self.horizon) if self.horizon > -MAX_PANE else NO_TIME
        oldest_us = max(oldest_us, self.join.notes.horizon_us) if self.join else oldest_us
        if prepared.side == LABELS or rows.times is None or oldest_us <= -MAX_TIME_US:
            return
        if rows.times.min(initial=oldest_us) < oldest_us:
            too_old = rows.times < oldest_us
            rows.rejected.append(Rejected("too_old", rows.batch, rows.records_of(too_old.nonzero()[0])))
            prepared.rows, prepared.panes = rows.only(~too_old), None

    def add_panes(self, panes: Panes, worst: Sequence[WorstRow] = ()) -> None:
        """Panes that were reduced elsewhere, keyed by this engine's segment numbers."""
        self._changes.panes.add(panes)
        self._changes.worst += worst

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, Changes()
        return changes

    def advance(self, positions: Mapping[str, Any]) -> None:
        """Where the sources stand after everything applied so far."""
        self._changes.positions.update(positions)

    @property
    def pending_states(self) -> int:
        return len(self._changes.panes)

    def has_begun(self, now_us: int) -> bool:
        return self._outbox.has_begun(self.axis.pane_at(now_us))

    def commit(self, now_us: int, **notes: Any) -> None:
        """Everything since the last commit, in one transaction. If that fails, this engine must not be used again.

        The order around it is fixed: commit, send the due windows, and let the next commit record that
        they went. A crash at any point then counts each row once, and at worst sends a window twice.
        """
        assert self.database and self._table
        changes = self.take_changes()
        added, rebuilt = changes.panes.take(), self.join.rebuild_stale() if self.join else NO_PANES
        names, segment_count = self.segments.take_unsaved()
        with self.database.transaction(write=True):
            self._table.add(added)
            self._table.replace(rebuilt.read(self.horizon, MAX_PANE))
            for changed in (added, rebuilt) if len(rebuilt.keys) else (added,):
                self._outbox.mark(changed, segment_count, self.axis.pane_at(now_us))
            if self.join:
                self._settle_join(self.join, self._table)
                notes["join"] = asdict(self.join.notes)
            if self._keep_worst:
                forget_worst(self.database, changes.no_longer_worst)
                add_worst(self.database, changes.worst)
            self.database.save_segments(names, segment_count)
            self.database.save_positions(changes.positions)
            self.database.save(
                settings=self._stored_settings,
                segment_types=self.segments.stored_types(),
                segment_renames=self.segments.renames,
                levels=self._table.levels,
                horizon=self.horizon,
                outbox=self._outbox.stored(),
                row_counts=self._row_counts.astype("<i8").tobytes(),
                progress={side: progress.lanes for side, progress in self.progress.items()},
                held_sides=[side for side, progress in self.progress.items() if progress.is_held],
                counts=dict(self.tally.counts),
                examples=self.tally.examples,
                **notes,
            )

    def _settle_join(self, join: Join, table: PaneTable) -> None:
        matured = join.mature()
        if (
            matured
            and matured.stop < MAX_PANE
            and (extent := table.extent(matured.start - self.length, matured.stop))
        ):
            self._outbox.mark_range(max(matured.start, extent[0]), min(matured.stop, extent[1] + self.length))
        join.expire()
        join.kept.save()

    @property
    def due_horizon(self) -> int:
        """Where `prune` would put the horizon."""
        retain_us, reached_us = self.settings.duration_us("retain"), self.progress[self.sides[0]].reached_us
        if not retain_us or reached_us == NO_TIME:
            return self.horizon
        horizon = self.axis.pane_at(reached_us - retain_us)
        if self.join:
            horizon = min(horizon, self.axis.pane_at(self.join.notes.horizon_us) - self.length)
        return max(horizon, self.horizon)

    def prune(self) -> None:
        """Apply `retain`. Call it after the due windows have gone, so that none is pruned unsent."""
        if self.database and self._table and (horizon := self.due_horizon) > self.horizon:
            with self.database.transaction(write=True):
                self._table.prune(horizon)
                self.database.save(horizon=horizon)
            self.horizon = horizon

    def results(self, *, typed: bool = False) -> Results:
        provisional_from = self.join.notes.provisional_from if self.join else MAX_PANE
        return Results(
            self.segments,
            self.axis,
            self.length,
            self.settings.n_features,
            bool(self.join),
            provisional_from,
            typed,
        )

    def due_windows(self, *, current_only: bool = False, final: bool = False) -> Iterator[Panes]:
        """The committed windows that have changed since they were last taken."""
        assert self.database and self._table
        with self.database.transaction():
            first_end = self.horizon + self.length - 1 if self.horizon > -MAX_PANE else -MAX_PANE
            yield from self._outbox.take(self._table, first_end, current_only=current_only, final=final)

    def forget_due(self) -> None:
        """For when nothing would take the due windows."""
        self._outbox.forget_due()

    def every_window(self) -> Iterator[Panes]:
        """Without a database this settles the join, so call it before `results`."""
        if self.database:
            return self._stored_windows(self.database)
        panes = self._changes.panes.take()
        if self.join:
            panes = panes.replaced(self.join.rebuild_stale())
            self.join.mature()
        return all_windows(panes, self.length)

    def _stored_windows(self, database: Database) -> Iterator[Panes]:
        with database.transaction():
            yield from History(database, self.segments).windows(self.length)
