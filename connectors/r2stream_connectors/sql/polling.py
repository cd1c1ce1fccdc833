"""One poll of a database: the rows that have not been read yet, each once."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import pyarrow as pa

from r2stream.errors import log
from r2stream.io import Positions
from r2stream.text.buffers import to_arrow
from r2stream.text.durations import HOUR_US
from r2stream_connectors.sql.connection import Connection, QueryFailed
from r2stream_connectors.sql.cursors import cursor_values
from r2stream_connectors.sql.edits import Edits
from r2stream_connectors.sql.position import Head, Position
from r2stream_connectors.sql.query import Query, Request
from r2stream_connectors.sql.settling import Census, Mark, take_census
from r2stream_connectors.sql.tail import Bag, Prints, no_traits

# So many of the highest rows are never settled, so that a few wild cursors cannot hide all that follow.
WILD_ROWS = 100
# Of a backlog, only so many rows wait for the slack. The rest are settled as they are read.
OPEN_BACKLOG_ROWS = 100_000
_BACKLOG_PATIENCE_S = 3.0
# The tail is read again at most at this rate, so a long one is not in every poll.
_REVIEW_ROWS_PER_S = 20_000
# So many unknown rows are held in memory while a review finds out which known ones have gone.
_WAITING_ROWS = 200_000
_POLLS_PER_CHECK = 10
# The rows below the tail are counted for at most a hundredth of the time, unless that is next to free.
_AUDIT_REST_FACTOR, _FREE_AUDIT_S = 100, 0.1
_STUCK_US = HOUR_US


class Step(NamedTuple):
    """Some new rows, or none, and the position after them."""

    records: pa.RecordBatch | None
    # All the columns of the query.
    names: list[str]
    positions: Positions
    # An estimate, which is 0 only at the end.
    unread: int


def _with_unread(batches: Iterator[pa.RecordBatch], estimate: int) -> Iterator[tuple[pa.RecordBatch, int]]:
    for records, following in pairwise(chain(batches, [None])):
        assert records is not None
        estimate -= records.num_rows
        yield records, 0 if following is None else max(estimate, following.num_rows)


def _unknown_rows(query: Query, start: int | None, known: Bag) -> Iterator[pa.RecordBatch]:
    """The others are taken from `known`, which is left with those that have gone."""
    for records in query.rows_from(start):
        if not known.counts.any():
            yield records
        elif (is_unknown := ~known.take(query.hashes(records))).any():
            yield records.filter(to_arrow(is_unknown))


def read_whole(connection: Connection, request: Request) -> Generator[Step]:
    """Without a cursor."""
    with connection.snapshot():
        query = Query(connection, request)
        for records, unread in _with_unread(query.all_rows(), query.estimate()):
            yield Step(query.with_numbers_marked(records), query.names, {}, unread)


class Poller:
    """A review reads the tail again, for rows that came late or changed. Other polls read only past it."""

    def __init__(
        self,
        connection: Connection,
        request: Request,
        slack_us: int,
        resume: Callable[[Head, Query], Position],
        verdict: str | None,
    ) -> None:
        """`verdict` is what the user says that doubtful rows are."""
        self._connection, self._request, self._slack_us = connection, request, slack_us
        self._resume, self._verdict = resume, verdict
        self._position: Position | None = None
        self._named: set[str] = set()
        # Once a review has passed it, no row will turn up below this.
        self._proven: int | None = None
        self._review_at_s = 0.0
        self._polls = self._estimate = 0
        self._warned_of: Mark | None = None
        self._fault: str | None = None
        self._held = 0
        # Why some rows cannot be read, although the polls work.
        self.trouble: str | None = None

    def poll(self, stop: threading.Event) -> Iterator[Step]:
        """After a failure at any point, it may be called again."""
        position = self._position = self._position or self._begin(stop)
        census, mark = take_census(self._connection), position.head.mark
        is_proven = self._judge(mark, census)
        is_check = self._polls % _POLLS_PER_CHECK == 0
        is_review = is_proven or time.monotonic() >= self._review_at_s
        # If this fails among equal cursors, only a review finds the rest.
        review_at_s, self._review_at_s = self._review_at_s, 0.0
        with self._connection.snapshot():
            query = self._describe(position.head)
            present = query.kind.present(census.now_us)
            if is_check and census.now_us >= position.head.ledger.due_us:
                self._audit(query, position, census.now_us)
                is_review |= position.head.start is None
            top = None if is_review else position.tail.highest(present)
            if not self._polls:
                self._estimate = query.estimate(position.head.start) - len(position.tail)
            if top is not None:
                yield from self._read(query, position, query.rows_from(top + 1, present))
            elif self._request.are_changes:
                yield from self._review_changes(query, position)
            else:
                yield from self._review(query, position)
            self._polls += 1
            self._estimate = 0
            if self._fault or self._polls % _POLLS_PER_CHECK == 0:
                self._fault = self._find_fault(query, position.head)
        self.trouble = self._fault or self._doubt(position.head)
        if is_review:
            review_at_s = time.monotonic() + len(position.tail) / _REVIEW_ROWS_PER_S
        self._review_at_s = review_at_s
        if self._held:  # They must stay within reach.
            self._proven = None
        if self._proven is not None:
            position.settle_below(self._proven)
        if is_proven or not mark:
            position.head.mark = self._next_mark(query, position, census)
        yield Step(None, query.names, position.take_unsaved(), 0)

    def _begin(self, stop: threading.Event) -> Position:
        now_us = take_census(self._connection).now_us
        with self._connection.snapshot():
            query = Query(self._connection, self._request)
            self._named, kind = query.named, query.kind
            if self._request.is_lasting and query.is_limited():
                said = f"the query for {self._connection.name} has a LIMIT or an OFFSET, which would hide new rows"
                raise QueryFailed(f"{said}. Take it out: {self._request.cursor_flag} keeps each poll short")
            position = self._resume(Head(self._request.digest, query.cursor_name, kind.name), query)
            if fault := self._find_fault(query, position.head):
                if not len(position.tail):
                    raise QueryFailed(fault)
                self.trouble = self._fault = fault
            if self._verdict == "old":
                position.head.ledger.due_us = 0
            top = position.tail.highest(present := kind.present(now_us))
            old = query.highest(None if top is None else top + 1, present, skip=OPEN_BACKLOG_ROWS)
        if old is not None and self._outlasts_open_transactions(Mark(old, now_us), stop):
            recent = (now_us - self._slack_us) // kind.step_us if kind.step_us else old
            self._proven = kind.put_back(min(old, recent))
        return position

    def _outlasts_open_transactions(self, mark: Mark, stop: threading.Event) -> bool:
        """If not, the backlog is read all the same, and all of it goes into the tail."""
        give_up_s = time.monotonic() + _BACKLOG_PATIENCE_S
        while not mark.is_proven(take_census(self._connection), 0):
            if time.monotonic() > give_up_s or stop.wait(0.05):
                return False
        return True

    def _judge(self, mark: Mark | None, census: Census) -> bool:
        if mark is None:
            return False
        if mark.is_proven(census, self._slack_us):
            self._proven = mark.value if self._proven is None else max(self._proven, mark.value)
            return True
        is_stuck = mark.awaited is not None and census.now_us > mark.awaited_since_us + _STUCK_US
        if is_stuck and mark is not self._warned_of:
            self._warned_of = mark
            which = f" of process {mark.awaited[0].split()[0]}" if mark.awaited else ""
            said = (
                "a transaction%s at %s has been open for an hour. Until it ends, the polls and the state grow"
            )
            log.warning(said, which, self._connection.name)
        return False

    def _next_mark(self, query: Query, position: Position, census: Census) -> Mark | None:
        top = position.tail.highest(query.kind.present(census.now_us), skip=WILD_ROWS)
        if top is None:
            return None
        value, start = query.kind.put_back(top), position.head.start
        return Mark(value, census.now_us) if start is None or value > start else None

    def _describe(self, head: Head) -> Query:
        """Rows that lack a field would be rejected for good, so they wait for it."""
        query, where = Query(self._connection, self._request), self._connection.name
        for name in self._named - query.named:
            raise QueryFailed(f'the query at {where} no longer has the column "{name}"')
        if query.kind.name != head.kind:
            raise QueryFailed(f'"{head.cursor}" at {where} was {head.kind}, and is now {query.kind.name}')
        return query

    def _find_fault(self, query: Query, head: Head) -> str | None:
        cursor = f'{self._request.cursor_flag} "{head.cursor}"'
        if query.has_rows_without_cursor():
            return (
                f"some rows at {self._connection.name} cannot be read, since {cursor} is null or infinite. Give "
                "them one, as with coalesce(updated_at, created_at), or leave them out in the query"
            )
        is_counter = not query.kind.step_us and head.start is not None
        if is_counter and query.highest(head.start) is None and (top := query.highest()) is not None:
            return (
                f"{cursor} at {self._connection.name} has gone back to {top}, and rows below {head.start} are "
                "taken as read. Set its sequence past that, or use a new state"
            )
        return None

    def _doubt(self, head: Head) -> str | None:
        where, cursor = self._connection.name, f'{self._request.cursor_flag} "{head.cursor}"'
        accept = "To go on as it is, run once with --doubtful-rows old"
        if self._verdict == "old":
            head.is_replaced = head.has_moved = False
        if self._held:
            return (
                f"{self._held:,} rows at {where} wait, since they may be new, or edits of counted rows that have "
                f"gone from the same {cursor}. Run once with --doubtful-rows new to count them, or with "
                "--doubtful-rows old if they are edits"
            )
        if head.ledger.surplus:
            return (
                f"{head.ledger.surplus:,} rows at {where} are not counted, since they appeared below where {cursor} "
                "had been read to, as from a backfill, a late match in a JOIN or a wider WHERE. To count them, use "
                f"a new state, with a cursor that rises as rows appear. {accept}"
            )
        if head.is_replaced:
            return (
                f"new rows at {where} have taken the last values of {cursor}, as after TRUNCATE or a restore, so "
                f"those below them may be new too, and are not counted. To count them, use a new state. {accept}"
            )
        if head.has_moved:
            return (
                f"rows at {where} have moved to another {cursor}. Recent ones count once, but older ones would "
                f"count again. Use a new state, and also give the address to --labels, with --id. {accept}"
            )
        return None

    def _audit(self, query: Query, position: Position, now_us: int) -> None:
        ledger, before_s = position.head.ledger, self._connection.busy_s
        if not ledger.ends:
            return
        is_accepted = self._verdict == "old" and not self._request.are_changes
        ledger.audit(query.counts_below(ledger.ends), accept=is_accepted)
        if (cost_s := self._connection.busy_s - before_s) > _FREE_AUDIT_S:
            ledger.due_us = now_us + int(cost_s * _AUDIT_REST_FACTOR * 1e6)
        if ledger.surplus and self._request.are_changes:
            self._go_back(position)

    def _go_back(self, position: Position) -> None:
        """A join knows the rows that it has met, so it can read them all again."""
        log.warning("rows have appeared at %s below its cursor, so it is read again", self._connection.name)
        if self._proven is None:
            self._proven = position.head.start
        position.unsettle()

    def _review_changes(self, query: Query, position: Position) -> Iterator[Step]:
        start, top = position.head.start, position.tail.highest()
        known, size = position.tail.hashes(start), len(position.tail)
        yield from self._read(query, position, _unknown_rows(query, start, known))
        is_all_gone = known.counts.sum() == size
        position.tail.remove(known)  # Or a row that changes back would be taken for known.
        may_be_reused = is_all_gone and not query.kind.step_us and start is not None and top is not None
        if may_be_reused and query.highest(start, top) is not None:
            self._go_back(position)
            yield from self._read(query, position, _unknown_rows(query, None, position.tail.hashes(None)))

    def _review(self, query: Query, position: Position) -> Iterator[Step]:
        """An unknown row can be judged only when it is clear which known ones have gone."""
        tail, start, top = position.tail, position.head.start, position.tail.highest()
        missing = tail.hashes(start)
        unknown, waiting = _unknown_rows(query, start, missing), list[pa.RecordBatch]()
        for records in unknown:
            waiting.append(records)
            if top is None or not missing.counts.any() or cursor_values(records)[-1] > top:
                break
            if sum(map(len, waiting)) > _WAITING_ROWS:
                deque(unknown, maxlen=0)
                unknown, waiting = _unknown_rows(query, start, tail.hashes(start)), []
                break
        edits = None
        if missing.counts.any():
            edits = Edits(tail, missing, has_time=query.has_time, verdict=self._verdict)
        yield from self._read(query, position, chain(waiting, unknown), edits)
        if edits:
            edits.note_deletions()
        self._held = edits.held if edits else 0

    def _read(
        self, query: Query, position: Position, unknown: Iterator[pa.RecordBatch], edits: Edits | None = None
    ) -> Iterator[Step]:
        head = position.head
        for records, unread in _with_unread(unknown, self._estimate):
            if edits:
                rows = Prints(cursor_values(records), query.hashes(records), query.traits(records))
                is_new, is_held = edits.sort(rows)
                position.tail.add(rows.where(~is_new & ~is_held))
                records = records.filter(to_arrow(is_new))
                head.has_moved |= bool(edits.moved)
                head.is_replaced |= edits.is_replaced and not query.kind.step_us and head.start is not None
            if records.num_rows:
                self._keep(query, position, records, may_settle=not (edits and edits.may_hold))
                yield Step(query.with_numbers_marked(records), query.names, position.take_unsaved(), unread)

    def _keep(self, query: Query, position: Position, records: pa.RecordBatch, *, may_settle: bool) -> None:
        """Settle what has been passed, and put the rest in the tail."""
        cursors = cursor_values(records)
        if self._proven is not None and may_settle:
            settled = min(self._proven, int(cursors[-1]))
            first_open = int(cursors.searchsorted(settled))
            position.settle_below(settled, cursors[:first_open])
            records, cursors = records.slice(first_open), cursors[first_open:]
        if records.num_rows:
            has_traits = position.tail.keeps_traits and not self._request.are_changes
            traits = query.traits(records) if has_traits else no_traits(len(cursors))
            position.tail.add(Prints(cursors, query.hashes(records), traits))
