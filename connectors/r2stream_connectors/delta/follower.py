"""Reading a table's snapshot and then its commits, from a position that commits with the state."""

import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from r2stream.errors import InputError, log
from r2stream.io import Batch, Ints, Piece, Positions, Prepared, Reader, Replaced, Spelling, map_in_order
from r2stream.text.times import NO_TIME
from r2stream_connectors.delta.account import Account, Change, enter
from r2stream_connectors.delta.changes import Looker, Records, is_usable
from r2stream_connectors.delta.labels import has_rival_labels, label_steps
from r2stream_connectors.delta.prints import Prints, combined, of_values, total
from r2stream_connectors.delta.storage import Missing, Unborn
from r2stream_connectors.delta.table import Commit, Slice, Step, Table

_POSITION, _ACCOUNT = "delta:", "delta-account:"
# Deleted rows have so long to be written again.
RERUN_S = 3600.0
_START_AGAIN = "To score the table as it is now, start a new state file"
# A table that cannot be read is tried again ever more rarely, since that may take a scan of it.
_RETRY_S, _MAX_RETRY_S = 1.0, 900.0


class Tally(NamedTuple):
    """Of the table's rows that were read, and are still in it. It can show that none changed during a gap."""

    rows: int = 0
    prints: int = 0
    latest_us: int = NO_TIME

    @classmethod
    def of(cls, times_us: Ints | None, values: Prints) -> Tally:
        if times_us is None:
            return cls(len(values))
        prints = combined(len(values), [values ^ times_us.view(np.uint64)])
        return cls(len(values), total(prints), int(times_us.max(initial=NO_TIME)))

    def plus(self, other: Tally, sign: int = 1) -> Tally:
        prints = (self.prints + sign * other.prints) % 2**64
        return Tally(self.rows + sign * other.rows, prints, max(self.latest_us, other.latest_us))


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
    read: Tally = Tally()
    settled: dict[str, str] = {}
    # Of labels: the `source` of their batches since the last snapshot, and those that this one is to replace.
    source: int = 0
    old_sources: tuple[int, ...] = ()
    # Since when the account has been short.
    lost_s: float = 0.0

    @property
    def has_begun(self) -> bool:
        return self.read.rows > 0 or (self.version >= 0 and self.next != (0, 0)) or not self.is_snapshot


class _Plan(NamedTuple):
    steps: list[Step]
    # What it adds to the tally, beside the rows that it hands over.
    read: Tally = Tally()
    account: Account | None = None
    written_s: float = 0.0
    doubts: Mapping[str, str] = {}


class _Part(NamedTuple):
    decode: Callable[[], list[Batch]]
    # The position's `next` after it, and the plan's bytes that are then left.
    next: tuple[int, int]
    unread: int


class TableFollower:
    def __init__(
        self,
        table: Table,
        reader: Reader,
        stored: Positions,
        counted: Callable[[str], int],
        *,
        goes_on: bool,
        rolls: bool,
    ) -> None:
        """`counted` gives the first rows of a file that were counted before it was in a table."""
        self._table, self._reader, self._counted, self._goes_on = table, reader, counted, goes_on
        self._stored, self._root, self._rolls = stored, table.storage.root, rolls
        self._unsaved: dict[str, Any] = {}
        self._load(self._root)
        # Of the last version's file in the log, when it was last found to be the one that was read.
        self._stamp: object = None
        self._doubts: dict[str, str] = {}
        self._troubles: dict[str, str] = {}
        self._retry_s = self._retry_at_s = 0.0

    def _load(self, root: str) -> None:
        self._at = msgspec.convert(self._stored.get(_POSITION + root, {}), Position)
        self._account = msgspec.convert(self._stored.get(_ACCOUNT + root, {}), Account)
        self._spelling = Spelling(settled=dict(self._at.settled))
        self._looker = Looker(self._table, self._reader, self._spelling)

    def _follow_move(self) -> None:
        """A table is known by its id, at any address."""
        for key, value in self._stored.items():
            if key.startswith(_POSITION) and value["table_id"] == self._table.id:
                self._load(root := key.removeprefix(_POSITION))
                self._unsaved = {key: None, _ACCOUNT + root: None, _ACCOUNT + self._root: self._account}
                self._move()
                return

    def _move(self, **changes: Any) -> None:
        self._at = replace(self._at, settled=dict(self._spelling.settled), **changes)
        self._unsaved[_POSITION + self._root] = self._at

    def _piece(self, unread: int | None, **more: Any) -> Piece:
        positions, self._unsaved = self._unsaved, {}
        backlog = {} if unread is None else {self._table.name: unread}
        doubts, self._doubts = self._doubts, {}
        troubles, notices = {} if unread else self._troubles, self._notices()
        return Piece(
            positions=positions, backlog=backlog, troubles=troubles, doubts=doubts, notices=notices, **more
        )

    def _notices(self) -> dict[str, str]:
        name, counts = self._table.name, {"old": self._account.retired_rows, "recent": self._account.missing}
        return {
            f"{name} ({age} rows)": f"{name} has had {count:,} {age} rows deleted, which still count"
            for age, count in counts.items()
            if count > 0
        }

    def _doubt(self, name: str, why: str) -> None:
        table = self._table.name
        self._doubts[f"{table} ({name})"] = f"{table}, up to version {self._at.version}: {why}"

    def _keep(self, account: Account) -> None:
        if account != self._account:
            self._account = self._unsaved[_ACCOUNT + self._root] = account

    def _settle_account(self) -> None:
        """Between commits, since a plan that is taken up again must find the account as it was."""
        account = self._account
        is_early = time.time() < self._at.lost_s + RERUN_S
        if self._at.next:
            return
        if account.dropped_ids and not is_early:
            self._doubt(
                "dropped labels",
                f"{len(account.dropped_ids) // 8:,} labels were dropped, as from a table that holds only the latest, "
                "so they still count. If that is right, use --label-rewrites add. If not, use --label-rewrites "
                "replace and a new state file",
            )
            self._keep(replace(account, dropped_ids=b""))
        if account.balance and not (account.may_be_made_good and is_early):
            self._doubt(
                "changed rows",
                "rows that were counted have been changed, deleted or written again, and only labels can be taken "
                f"back. {_START_AGAIN}. If its true values get corrected, give it as --labels too, with --id. "
                "If it holds only its latest rows, use --rolling-table",
            )
            self._keep(account.written_off())

    def _batches(self, step: Step, rows: Slice) -> list[Batch]:
        batch = self._table.batch(step.file, rows, self._spelling)
        batch.are_changes, batch.are_deleted = step.are_changes, step.are_deleted
        batch.source, batch.is_new_version = self._at.source, bool(self._at.old_sources)
        return [batch]

    def _parts(self, steps: list[Step], first: int = 0) -> Generator[_Part]:
        sizes = [step.file.size for step in steps]
        unread = np.cumsum(sizes[::-1])[::-1]
        with self._table.reading(steps[first:]) as slices:
            for offset, rows in slices:
                index = first + offset
                left = int(unread[index] - sizes[index] * rows.end / rows.total)
                yield _Part(partial(self._batches, steps[index], rows), (index, rows.end), max(left, 1))

    def read_once(self) -> Iterator[Piece]:
        """The present snapshot, for a run that keeps no positions."""
        self._table.refresh()
        steps = Records(self._table.files_at(self._table.version)).steps()
        for number, part in enumerate(self._parts(steps)):
            yield self._piece(part.unread, decode=part.decode, leads=number == 0)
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
        if not stop.is_set():
            self._settle_account()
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
            if self._reader.last_row_wins and has_rival_labels(self._looker, table.version):
                why = f"{missing.what} has gone, and with it the order of an id's several labels"
                self._doubt("lost history", f"{why}. Give --label-time, and a new state file")
        elif at.read.rows:
            earlier = Tally()
            for rows in self._looker.rows_in_parts(Records(table.files_at(table.version))):
                earlier = earlier.plus(_tally(rows[rows["time"] <= at.read.latest_us]))
            if at.read.latest_us == NO_TIME or earlier.rows not in (0, at.read.rows):
                raise InputError(
                    f"{lost}, so new rows cannot be told from counted ones. Start a new state file"
                )
            if earlier.prints != at.read.prints and not (self._rolls and not earlier.rows):
                why = f"{missing.what} has gone, and the rows that were counted have changed or gone too"
                self._doubt("lost history", f"{why}. Later rows count. {_START_AGAIN}")
            self._move(read=earlier._replace(latest_us=at.read.latest_us))
        is_bridged = at.read.rows and not self._reader.takes_corrections
        self._start_snapshot(at.read.latest_us if is_bridged else None)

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

    @property
    def _awaits_rows(self) -> bool:
        """Whether those that are appended may be deleted ones again."""
        account = self._account
        return bool(account.dropped_ids) if self._reader.takes_corrections else account != Account()

    def _plan_commit(self, commit: Commit, version: int) -> _Plan:
        if not (commit.removed or (commit.added and self._awaits_rows)):
            return _Plan(Records(commit.added).steps())
        if self._reader.takes_corrections:
            steps, account = label_steps(self._looker, commit, version, self._reader, self._account)
            return _Plan(steps, account=account, written_s=commit.written_s)
        try:
            gone, come = self._looker.difference(commit)
        except Missing:
            if not commit.only_deletes:
                raise
            why = f"deleted rows were vacuumed unseen. They still count, and twice if written again. {_START_AGAIN}"
            return _Plan([], doubts={"lost history": why})
        change = self._change(commit, version, gone, come)
        account, left_out = enter(self._account, change, rolls=self._rolls)
        if commit.restores and account.balance:  # It is no half of a rerun.
            account = replace(account, has_moved_on=True)
        read = _tally(change.come[np.isin(change.come["record"], left_out)]).plus(_tally(change.gone), -1)
        return _Plan(come.without(left_out).steps(), read, account, commit.written_s)

    def _change(self, commit: Commit, version: int, gone: Records, come: Records) -> Change:
        def scan() -> Iterator[np.ndarray]:
            return self._looker.rows_in_parts(Records(self._table.files_at(version)))

        old, new = (self._looker.rows(records, commit.key) for records in (gone, come))
        if commit.inserted is None:
            return Change(old, new, scan, None, deletes=not commit.restores, is_retention=False)
        assert gone.keys is not None and come.keys is not None
        uncounted = len(gone.keys) - len(np.unique(old["record"][is_usable(old)]))
        deletes = len(gone.keys) + commit.inserted > len(come.keys)
        return Change(old, new, scan, commit.inserted + uncounted, deletes, commit.is_retention)

    def _prepared(self, part: _Part) -> tuple[_Part, Prepared, Tally]:
        (prepared,) = map(self._reader.prepare, part.decode())
        return part, prepared, Tally.of(prepared.rows.times, of_values(prepared.rows))

    def _carry_out(self, plan: _Plan) -> Iterator[Piece]:
        assert self._at.next
        first, start = self._at.next
        steps = [
            step._replace(
                start=max(start * (index == first), self._counted(step.file.place) * self._at.is_snapshot)
            )
            for index, step in enumerate(plan.steps)
        ]
        with closing(self._parts(steps, first)) as parts:
            # The first rows go alone, since they settle the table's spelling.
            work = self._prepared
            for part, prepared, read in chain(map(work, islice(parts, 1)), map_in_order(work, parts)):
                self._move(read=self._at.read.plus(read), next=part.next)
                yield self._piece(part.unread, prepared=[prepared])
        self._move(read=self._at.read.plus(plan.read), next=None)
        if plan.account is not None:
            if plan.account.is_short and not self._account.is_short:
                self._move(lost_s=min(plan.written_s, time.time()))
            self._keep(plan.account)
        for name, why in plan.doubts.items():
            self._doubt(name, why)
        self._table.storage.release()
        if old := self._at.old_sources:
            self._move(old_sources=())
            is_whole = not self._reader.keeps_dropped_labels
            yield self._piece(1, replaced=Replaced(self._table.name, old, (self._at.source,), is_whole))


def _tally(rows: np.ndarray) -> Tally:
    return Tally.of(rows["time"], rows["values"])
