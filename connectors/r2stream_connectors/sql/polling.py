"""One poll of a database: the rows that have not been read yet, each once."""

import math
import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterator
from functools import cache, reduce
from itertools import chain, pairwise
from typing import NamedTuple

import pyarrow as pa

from r2stream.errors import log
from r2stream.io import Ints, Positions
from r2stream.text.buffers import to_arrow
from r2stream.text.durations import HOUR_US
from r2stream_connectors.sql import accounting
from r2stream_connectors.sql.connection import Connection, QueryFailed
from r2stream_connectors.sql.ledger import Range
from r2stream_connectors.sql.position import Head, Position
from r2stream_connectors.sql.query import Query, Request
from r2stream_connectors.sql.settling import Census, Mark, take_census
from r2stream_connectors.sql.tail import Bag, Prints

# So many of the highest rows are never settled, so that a few wild cursors cannot hide all that follow.
WILD_ROWS = 100
# Of a backlog, only so many rows wait for the slack. The rest are settled as they are read.
OPEN_BACKLOG_ROWS = 100_000
_BACKLOG_PATIENCE_S = 3.0
# The tail has so many settled rows, and more in a join, whose rows move. Those below are only in the ledger.
TAIL_ROWS, JOIN_TAIL_ROWS = 1_000_000, 4_000_000
# The open rows are read again at most at this rate, so many of them are not in every poll.
_REVIEW_ROWS_PER_S = 20_000
_POLLS_PER_CHECK = 10
# Audits take at most a hundredth of the time, unless they are next to free.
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
    # For a join's predictions: the table's number, and whether they replace all that it gave under their ids.
    source: int = 0
    is_keyed: bool = False
    # In place of rows: the ids whose labels the table has deleted.
    withdrawn: Ints | None = None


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
        elif (is_unknown := ~known.take(query.prints(records).hashes)).any():
            yield records.filter(to_arrow(is_unknown))


def read_whole(connection: Connection, request: Request) -> Generator[Step]:
    """Without a cursor."""
    with connection.snapshot():
        query = Query(connection, request)
        for records, unread in _with_unread(query.all_rows(), query.estimate()):
            yield Step(query.for_reader(records), query.names, {}, unread)


class Poller:
    """Most polls read past the tail. A review reads its open rows again, and an audit checks the settled ones."""

    def __init__(
        self,
        connection: Connection,
        request: Request,
        slack_us: int,
        resume: Callable[[Head, Query], Position],
        *,
        accepts_changes: bool,
    ) -> None:
        self._connection, self._request, self._slack_us = connection, request, slack_us
        self._reader, self._resume, self._accepts_changes = request.reader, resume, accepts_changes
        self._tail_rows = JOIN_TAIL_ROWS if request.are_changes else TAIL_ROWS
        self._position: Position | None = None
        # Once a review has passed it, no row will turn up below this.
        self._proven: int | None = None
        # Rows of a backlog below this go straight to the ledger.
        self._backlog_end: int | None = None
        self._review_at_s = 0.0
        self._polls = self._estimate = 0
        self._warned_of: Mark | None = None
        self._fault: str | None = None
        # Why some rows cannot be read or may be miscounted, although the polls work.
        self.trouble: str | None = None

    @property
    def notice(self) -> str | None:
        if not (self._position and (count := self._position.head.lost_labels)):
            return None
        advice = "To withdraw one, set its value to null; or for all that go, use --label-rewrites replace"
        return f"{count:,} labels have gone from {self._connection.name}, and still count. {advice}"

    def poll(self, stop: threading.Event) -> Iterator[Step]:
        """After a failure at any point, it may be called again."""
        position = self._position = self._position or self._begin(stop)
        census, head, tail = take_census(self._connection), position.head, position.tail
        is_proven = self._judge(head.mark, census)
        is_audit = self._polls % _POLLS_PER_CHECK == 0 and census.now_us >= head.audit_due_us
        is_review = is_audit or is_proven or time.monotonic() >= self._review_at_s
        # If this fails among equal cursors, only a review finds the rest.
        review_at_s, self._review_at_s = self._review_at_s, 0.0
        with self._connection.snapshot():
            query = self._describe(head)
            present = query.kind.present(census.now_us)
            if not self._polls:
                self._estimate = query.estimate(head.start) - tail.size(head.start)
            if is_audit:
                yield from self._audit(query, position, census.now_us)
            elif is_review or (top := tail.highest(present)) is None:
                yield from self._review(query, position, head.start, census.now_us)
            else:
                yield from self._read(query, position, query.rows_from(top + 1, present))
            self._polls += 1
            self._estimate = 0
            if self._fault or self._polls % _POLLS_PER_CHECK == 0:
                self._fault = self._find_fault(query, head)
        if self._accepts_changes:
            head.doubt, self._accepts_changes = None, False
        advice = "To go on as it is, run once with --accept-changes"
        self.trouble = self._fault or (head.doubt and f"at {self._connection.name}, {head.doubt}. {advice}")
        if self._proven is not None:
            position.settle_below(self._proven)
        if is_audit:
            position.shorten_tail(self._tail_rows)
        if is_review:
            review_at_s = time.monotonic() + tail.size(head.start) / _REVIEW_ROWS_PER_S
        self._review_at_s = review_at_s
        if is_proven or not head.mark:
            head.mark = self._next_mark(query, position, census)
        yield Step(None, query.names, position.take_unsaved(), 0)

    def _begin(self, stop: threading.Event) -> Position:
        now_us = take_census(self._connection).now_us
        with self._connection.snapshot():
            query = Query(self._connection, self._request)
            kind = query.kind
            if self._request.is_lasting and query.is_limited():
                said = f"the query for {self._connection.name} has a LIMIT or an OFFSET, which would hide new rows"
                raise QueryFailed(f"{said}. Take it out: {self._request.cursor_flag} keeps each poll short")
            hashed = sorted(query.named), accounting.key_of(query, self._reader)
            first = Head(
                self._request.digest, query.cursor_name, kind.name, *hashed, secrets.randbits(55) + 1
            )
            position = self._resume(first, query)
            if fault := self._find_fault(query, position.head):
                if not position.tail.size():
                    raise QueryFailed(fault)
                self.trouble = self._fault = fault
            if self._accepts_changes:
                position.head.audit_due_us = 0
            top = position.tail.highest(present := kind.present(now_us))
            unread = None if top is None else top + 1, present
            if (old := query.highest(*unread, skip=OPEN_BACKLOG_ROWS)) is not None:
                self._backlog_end = query.highest(*unread, skip=self._tail_rows)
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
        query, where = Query(self._connection, self._request), self._connection.name
        query.hash_by(head)
        if self._request.are_changes and head.key and not accounting.key_of(query, self._reader):
            raise QueryFailed(
                f"--id no longer has a unique index at {where}. Put that back, or start the run again"
            )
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
        is_counter = not query.kind.step_us and (end := head.ledger.end) is not None
        if is_counter and query.highest(end) is None and (top := query.highest()) is not None:
            return (
                f"{cursor} at {self._connection.name} has gone back to {top}, and rows below {end} are "
                "taken as read. Set its sequence past that, or use a new state"
            )
        return None

    def _audit(self, query: Query, position: Position, now_us: int) -> Iterator[Step]:
        """The server sums up the settled rows, and those of the tail are read again only if their sum differs."""
        head, tail, start = position.head, position.tail, position.head.start
        before_s, cost_s = self._connection.busy_s, 0.0
        if start is not None:
            own = (Range.of(start, rows.hashes) for rows in tail.present_below(start))
            expected = reduce(Range.merge, own, Range(start, 0, 0))
            *below, found = query.ranges([*(each.end for each in head.ledger.ranges), start])
            yield from self._reconcile(query, position, below, now_us)
            cost_s = self._connection.busy_s - before_s
            start = start if found == expected else head.ledger.end
        is_deep = start != head.start
        yield from self._review(query, position, start, now_us)
        cost_s = self._connection.busy_s - before_s if is_deep else cost_s
        if cost_s > _FREE_AUDIT_S:
            head.audit_due_us = now_us + int(cost_s * _AUDIT_REST_FACTOR * 1e6)
        head.audited = tail.highest(query.kind.present(now_us))

    def _reconcile(self, query: Query, position: Position, found: list[Range], now_us: int) -> Iterator[Step]:
        """Of the rows below the tail. A join knows those that it has met, so it can read a range again."""
        head, start, is_join = position.head, None, self._request.are_changes
        old_end = cache(lambda: accounting.retention_end(position, self._reader, now_us, found))
        may_skip_old = self._reader.max_delay_us or not is_join
        for read, now in zip(head.ledger.ranges, found, strict=True):
            is_explained = now == read or (now.rows < read.rows and may_skip_old and now.end <= old_end())
            if is_join and not is_explained:
                for records in query.rows_from(start, now.end - 1):
                    yield self._step(query, position, records, 1)
            elif not is_explained:
                head.doubt = accounting.BACKFILLED if now.rows > read.rows else accounting.CHANGED
            start = now.end
        head.ledger.ranges = found

    def _review(self, query: Query, position: Position, start: int | None, now_us: int) -> Iterator[Step]:
        missing = position.tail.hashes(start)
        yield from self._read(query, position, _unknown_rows(query, start, missing))
        # A join must be told of a row that changes back. Any other run must not count one that is loaded again.
        gone = position.tail.strike(start, missing, forget=self._request.are_changes)
        if len(withdrawn := accounting.account_for(gone, position, self._reader, now_us)):
            yield Step(None, query.names, position.take_unsaved(), 0, withdrawn=withdrawn)

    def _read(self, query: Query, position: Position, unknown: Iterator[pa.RecordBatch]) -> Iterator[Step]:
        head, known_keys = position.head, cache(position.tail.keys)
        for records, unread in _with_unread(unknown, self._estimate):
            rows = query.prints(records)
            if self._request.are_changes:
                rows = (
                    rows if head.key else accounting.with_ids(rows, query.for_reader(records), self._reader)
                )
            elif head.key and (is_edit := known_keys().count(rows.keys) > 0).any():
                head.doubt, records = accounting.CHANGED, records.filter(to_arrow(~is_edit))
            elif not (head.key or query.reads_cursor or rows.cursors[-1] < (self._backlog_end or -math.inf)):
                rows = accounting.with_times(rows, query.for_reader(records), self._reader)
            self._keep(position, rows)
            if records.num_rows:
                yield self._step(query, position, records, unread)

    def _step(self, query: Query, position: Position, records: pa.RecordBatch, unread: int) -> Step:
        # Also with no key, since the table may be given one.
        head, are_predictions = (
            position.head,
            self._request.are_changes and not self._reader.takes_corrections,
        )
        source, is_keyed = head.source * are_predictions, are_predictions and bool(head.key)
        return Step(query.for_reader(records), query.names, position.take_unsaved(), unread, source, is_keyed)

    def _keep(self, position: Position, rows: Prints) -> None:
        """Settle what has been passed, and put in the tail all that is not far below a backlog's end."""
        if self._proven is not None:
            position.settle_below(settled := min(self._proven, int(rows.cursors[-1])))
            if self._backlog_end is not None:
                first = int(rows.cursors.searchsorted(end := min(settled, self._backlog_end)))
                position.sum_up_below(end, rows.where(slice(first)))
                rows = rows.where(slice(first, None))
        position.tail.add(rows)
