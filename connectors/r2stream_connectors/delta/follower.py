"""Reading a table's snapshot and then its commits, from a position that commits with the state."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from r2stream.errors import InputError, log
from r2stream.io import Batch, Piece, Positions, Prepared, Reader, Replaced, Spelling
from r2stream.text.times import NO_TIME
from r2stream_connectors.delta.changes import Looker, Records, Step, is_usable, label_steps
from r2stream_connectors.delta.doubts import Doubt, Raised, as_troubles, with_more
from r2stream_connectors.delta.restatements import Removed, Verdict, judge, judge_merge
from r2stream_connectors.delta.storage import Missing, Unborn
from r2stream_connectors.delta.table import Commit, Slice, Table
from r2stream_connectors.files.layouts import Part
from r2stream_connectors.files.opened import map_after_first

_POSITION, _REMOVED = "delta:", "delta-removed:"
_REPEAT_S = 3600.0
# A table that cannot be read is tried again ever more rarely, since that may take a scan of it.
_RETRY_S, _MAX_RETRY_S = 1.0, 900.0


class Position(msgspec.Struct, frozen=True):
    table_id: str = ""
    # The version that is being read, as a snapshot or as a commit; and the digest of its file in the log.
    version: int = -1
    digest: int | None = None
    is_snapshot: bool = True
    # Of a snapshot that bridges a gap in the history: only rows after this are new.
    after_us: int | None = None
    # The next step of that version's plan, and the next row of its file. None once all are done.
    next: tuple[int, int] | None = None
    # Of the table's rows that were read, and are still in it: how many, and the latest time.
    rows: int = 0
    latest_us: int = NO_TIME
    settled: dict[str, str] = {}
    # Of labels: the `source` of their batches since the last snapshot, and those that this one is to replace.
    source: int = 0
    old_sources: tuple[int, ...] = ()
    # Stored, since their commits are not read again after a crash.
    doubts: dict[Doubt, Raised] = {}

    @property
    def has_begun(self) -> bool:
        return self.rows > 0 or (self.version >= 0 and self.next != (0, 0)) or not self.is_snapshot


class _Plan(NamedTuple):
    steps: list[Step]
    # What it does to the position's `rows` and `latest_us`, beside the rows that it hands over.
    rows: int = 0
    latest_us: int = NO_TIME
    removed: Removed | None = None
    deleted: int = 0
    doubts: Mapping[Doubt, int] = {}


class TableFollower:
    def __init__(
        self, table: Table, reader: Reader, stored: Positions, counted: Callable[[str], int], *, goes_on: bool
    ) -> None:
        """`counted` gives the first rows of a file that were counted before it was in a table."""
        self._table, self._reader, self._counted, self._goes_on = table, reader, counted, goes_on
        self._stored, self._root = stored, table.storage.root
        self._unsaved: dict[str, Any] = {}
        self._load(self._root)
        # Of the last version's file in the log, when it was last found to be the one that was read.
        self._stamp: object = None
        self._deleted = 0
        self._said_s = -_REPEAT_S
        self._troubles: dict[str, str] = {}
        self._retry_s = self._retry_at_s = 0.0

    def _load(self, root: str) -> None:
        self._at = msgspec.convert(self._stored.get(_POSITION + root, {}), Position)
        self._removed = msgspec.convert(self._stored.get(_REMOVED + root, []), Removed)
        self._spelling = Spelling(settled=dict(self._at.settled))
        self._looker = Looker(self._table, self._reader, self._spelling)

    def _follow_move(self) -> None:
        """A table is known by its id, at any address."""
        for key, value in self._stored.items():
            if key.startswith(_POSITION) and value["table_id"] == self._table.id:
                self._load(root := key.removeprefix(_POSITION))
                self._unsaved = {key: None, _REMOVED + root: None, _REMOVED + self._root: self._removed}
                self._move()
                return

    def _move(self, **changes: Any) -> None:
        self._at = replace(self._at, settled=dict(self._spelling.settled), **changes)
        self._unsaved[_POSITION + self._root] = self._at

    def _piece(self, unread: int | None, **more: Any) -> Piece:
        positions, self._unsaved = self._unsaved, {}
        backlog = {} if unread is None else {self._table.name: unread}
        troubles = as_troubles(self._at.doubts, self._table.name, time.time())
        if not unread:
            troubles |= self._troubles
        return Piece(positions=positions, backlog=backlog, troubles=troubles, **more)

    def _batches(self, step: Step, rows: Slice) -> list[Batch]:
        batch = self._table.batch(step.file, rows, self._spelling)
        batch.are_changes, batch.are_deleted = step.are_changes, step.are_deleted
        batch.source, batch.is_new_version = self._at.source, bool(self._at.old_sources)
        return [batch]

    def _parts(self, step: Step, start: int = 0) -> Iterator[Part]:
        for rows in self._table.slices(step.file, step.chosen, start):
            yield Part(partial(self._batches, step, rows), rows.end, rows.end / rows.total)

    def read_once(self) -> Iterator[Piece]:
        """The present snapshot, for a run that keeps no positions."""
        self._table.refresh()
        files = self._table.files_at(self._table.version)
        unread, leads = sum(file.size for file in files), True
        with self._table.reading(files):
            for file in files:
                for part in self._parts(Step(file)):
                    yield self._piece(max(unread, 1), decode=part.decode, leads=leads)
                    leads = False
                unread -= file.size
                self._table.storage.release()
        yield Piece()

    def round(self, stop: threading.Event) -> Iterator[Piece]:
        if self._troubles and time.monotonic() < self._retry_at_s:
            yield self._piece(0)
            return
        try:
            yield from self._catch_up(stop)
        except InputError as error:
            # With nothing read so far, the flags are likelier to be wrong than the table.
            if not (self._goes_on and (self._at.has_begun or isinstance(error, Unborn))):
                raise
            self._retry_s = min(2 * self._retry_s, _MAX_RETRY_S) if self._troubles else _RETRY_S
            self._troubles = {self._table.name: f"{error}. The table is tried again now and then"}
            self._retry_at_s = time.monotonic() + self._retry_s
        else:
            self._troubles = {}
        self._say_what_stays(is_last=stop.is_set() or not self._goes_on)
        yield self._piece(0 if self._troubles or stop.is_set() else None)

    def _catch_up(self, stop: threading.Event) -> Iterator[Piece]:
        if self._table.version < 0:
            self._table.refresh()
            if self._at.version < 0:
                self._follow_move()
        if self._at.version < 0:
            self._start_snapshot(None)
        try:
            self._check_history()
            yield from self._read_on(stop)
        except Missing as missing:
            self._bridge_gap(missing)
            yield from self._read_on(stop)

    def _start_snapshot(self, after_us: int | None) -> None:
        table = self._table
        digest = table.digest_of(table.version)
        self._move(table_id=table.id, version=table.version, digest=digest, is_snapshot=True)
        self._move(
            after_us=after_us, next=(0, 0), source=(secrets.randbits(55) + 1) * self._reader.takes_corrections
        )

    def _check_history(self) -> None:
        """It must be the log that was read. Cleaning may have reached our last version, but no further."""
        table, at = self._table, self._at
        if (stamp := table.storage.stamp(table.log_place(at.version))) and stamp == self._stamp:
            return
        if (digest := table.digest_of(at.version)) != at.digest or digest is None:
            table.refresh()
            goes_on = table.version == at.version or table.digest_of(at.version + 1) is not None
            if digest is not None or table.id != at.table_id or at.next or not goes_on:
                raise Missing(f"version {at.version} of its log")
        self._stamp = stamp

    def _bridge_gap(self, missing: Missing) -> None:
        """Labels can be read twice. Other rows go on if it has all that were read, or none, and later ones."""
        table, at = self._table, self._at
        table.refresh()
        if at.is_snapshot and at.next and (table.id, table.version) == (at.table_id, at.version):
            raise missing
        lost = f"{table.name} was replaced, or cleaned past where it had been read: {missing.what} has gone"
        if self._reader.takes_corrections:
            log.warning("%s. So all its labels are read again", lost)
            self._move(old_sources=(*at.old_sources, at.source))
        elif at.rows:
            parts = self._looker.rows_in_parts(Records(table.files_at(table.version)))
            earlier = sum(int(np.count_nonzero(rows["time"] <= at.latest_us)) for rows in parts)
            if at.latest_us == NO_TIME or earlier not in (0, at.rows):
                raise InputError(
                    f"{lost}, so new rows cannot be told from counted ones. Start a new state file"
                )
            self._move(rows=earlier)
        self._start_snapshot(at.latest_us if at.rows and not self._reader.takes_corrections else None)

    def _read_on(self, stop: threading.Event) -> Iterator[Piece]:
        table = self._table
        while not stop.is_set() and (self._at.next or self._goes_on or self._at.version < table.version):
            if self._at.next and self._at.is_snapshot:
                plan = self._plan_snapshot()
            elif commit := table.commit(version := self._at.version + (self._at.next is None)):
                plan = self._plan_commit(commit, version)
                if self._at.next is None:
                    self._move(version=version, digest=commit.digest, is_snapshot=False, next=(0, 0))
                    self._move(table_id=table.id)
            elif version <= table.version:
                raise Missing(f"version {version} of its log")
            else:
                return
            yield from self._carry_out(plan)

    def _plan_snapshot(self) -> _Plan:
        files, after_us = self._table.files_at(self._at.version), self._at.after_us
        if after_us is None:
            return _Plan(Records(files).steps())
        return _Plan(self._looker.where(files, lambda rows: rows["time"] > after_us).steps())

    def _plan_commit(self, commit: Commit, version: int) -> _Plan:
        looker, reader = self._looker, self._reader
        if not (commit.removed or (commit.added and self._removed != Removed())):
            return _Plan(Records(commit.added).steps())
        if reader.takes_corrections:
            steps, dropped = label_steps(looker, commit, version, reader)
            return _Plan(steps, doubts={Doubt.DROPPED: dropped})
        try:
            gone, come = looker.difference(commit)
        except Missing:
            if not commit.only_deletes:
                raise
            return _Plan([], doubts={Doubt.VACUUMED: len(commit.removed)})
        old, new = looker.rows(gone), looker.rows(come)
        verdict = self._judge(commit, gone, come, old, new)
        times_us = new["time"][np.isin(new["record"], verdict.restated)]
        return _Plan(
            come.without(verdict.restated).steps(),
            len(times_us) - len(old),
            int(times_us.max(initial=NO_TIME)),
            verdict.removed,
            verdict.deleted,
            verdict.doubts,
        )

    def _judge(
        self, commit: Commit, gone: Records, come: Records, old: np.ndarray, new: np.ndarray
    ) -> Verdict:
        counted = old[is_usable(old)]
        if commit.inserted is None:
            return judge(self._removed, counted, new, None)
        assert gone.keys is not None
        if commit.key and len(counted) and len(new):
            keys = self._looker.keys_of(gone, old, commit.key), self._looker.keys_of(come, new, commit.key)
            # A record that gave no row has no key here, so its update looks like an insert.
            unseen = len(gone.keys) - len(np.unique(old["record"]))
            if verdict := judge_merge(self._removed, old, new, keys, commit.inserted + unseen):
                return verdict
        # An update may complete a row that could not be counted before.
        uncounted = len(gone.keys) - len(np.unique(counted["record"]))
        return judge(self._removed, counted, new, commit.inserted + uncounted)

    def _prepared(self, part: Part) -> tuple[Part, list[Prepared]]:
        return part, list(map(self._reader.prepare, part.decode()))

    def _carry_out(self, plan: _Plan) -> Iterator[Piece]:
        assert self._at.next
        first, start = self._at.next
        steps = [(index, step) for index, step in enumerate(plan.steps) if index >= first and step.has_rows]
        unread = sum(step.file.size for _, step in steps)
        with self._table.reading([step.file for _, step in steps]):
            for index, step in steps:
                skip = max(
                    start if index == first else 0, self._counted(step.file.place) * self._at.is_snapshot
                )
                for part, prepared in map_after_first(self._prepared, self._parts(step, skip)):
                    (rows,) = (each.rows for each in prepared)
                    latest_us = int(rows.times.max(initial=NO_TIME)) if rows.times is not None else NO_TIME
                    self._note_read(rows.values.size, latest_us, (index, part.line))
                    yield self._piece(max(unread - int(part.done * step.file.size), 1), prepared=prepared)
                unread -= step.file.size
        self._note_read(plan.rows, plan.latest_us, None)
        if plan.removed is not None and plan.removed != self._removed:
            self._removed = self._unsaved[_REMOVED + self._root] = plan.removed
        self._move(doubts=with_more(self._at.doubts, plan.doubts, self._at.version, time.time()))
        self._deleted += plan.deleted
        self._table.storage.release()
        if old := self._at.old_sources:
            self._move(old_sources=())
            is_whole = not self._reader.keeps_dropped_labels
            yield self._piece(1, replaced=Replaced(self._table.name, old, (self._at.source,), is_whole))

    def _note_read(self, rows: int, latest_us: int, next_: tuple[int, int] | None) -> None:
        self._move(rows=self._at.rows + rows, latest_us=max(self._at.latest_us, latest_us), next=next_)

    def _say_what_stays(self, *, is_last: bool) -> None:
        if self._deleted and (is_last or time.monotonic() > self._said_s + _REPEAT_S):
            log.warning(
                "%s no longer has %s rows that were counted. Only labels can be taken back, so these still count. "
                "To score the table as it is now, start a new state file",
                *(self._table.name, f"{self._deleted:,}"),
            )
            self._deleted = 0
            self._said_s = time.monotonic()
