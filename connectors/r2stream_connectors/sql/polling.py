"""One poll of a database: the rows that have not been read yet, each once."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.errors import log
from r2stream.io import Positions
from r2stream.text.buffers import to_arrow
from r2stream.text.durations import HOUR_US
from r2stream_connectors.sql.connection import Connection, QueryFailed
from r2stream_connectors.sql.cursors import cursor_values
from r2stream_connectors.sql.position import Head, Position
from r2stream_connectors.sql.query import Query, Request
from r2stream_connectors.sql.settling import Census, Mark, take_census
from r2stream_connectors.sql.tail import Bag

# So many of the highest rows are never settled, so that a few wild cursors cannot hide all that follow.
WILD_ROWS = 100
# Of a backlog, only so many rows wait for the slack. The rest are settled as they are read.
OPEN_BACKLOG_ROWS = 100_000
_BACKLOG_PATIENCE_S = 3.0
# The tail is read again at most at this rate, so a long one is not in every poll.
_REVIEW_ROWS_PER_S = 20_000
_POLLS_PER_CHECK = 10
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
        *,
        takes_changes: bool,
    ) -> None:
        """Unless it `takes_changes`, as a join does, a row that changes under one cursor is not read again."""
        self._connection, self._request, self._slack_us = connection, request, slack_us
        self._resume, self._takes_changes = resume, takes_changes
        self._position: Position | None = None
        self._named: set[str] = set()
        # Once a review has passed it, no row will turn up below this.
        self._proven: int | None = None
        self._review_at_s = 0.0
        self._polls = 0
        self._warned_of: Mark | None = None
        # Why some rows cannot be read, although the polls work.
        self.trouble: str | None = None

    def poll(self, stop: threading.Event) -> Iterator[Step]:
        """After a failure at any point, it may be called again."""
        position = self._position = self._position or self._begin(stop)
        census, mark = take_census(self._connection), position.head.mark
        is_proven = self._judge(mark, census)
        is_review = is_proven or time.monotonic() >= self._review_at_s
        # If this fails among equal cursors, only a review finds the rest.
        review_at_s, self._review_at_s = self._review_at_s, 0.0
        with self._connection.snapshot():
            query = self._describe(position.head)
            present = query.kind.present(census.now_us)
            top = None if is_review else position.tail.highest(present)
            yield from self._read(query, position, position.head.start if top is None else top + 1)
            self._polls += 1
            if self.trouble or self._polls % _POLLS_PER_CHECK == 0:
                self.trouble = self._find_trouble(query, position.head)
        if is_review:
            review_at_s = time.monotonic() + len(position.tail) / _REVIEW_ROWS_PER_S
        self._review_at_s = review_at_s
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
            position = self._resume(Head(self._request.digest, query.cursor_name, kind.name), query)
            if trouble := self._find_trouble(query, position.head):
                if not len(position.tail):
                    raise QueryFailed(trouble)
                self.trouble = trouble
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

    def _find_trouble(self, query: Query, head: Head) -> str | None:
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

    def _read(self, query: Query, position: Position, start: int | None) -> Iterator[Step]:
        tail, top = position.tail, position.tail.highest()
        room = None
        if top is not None and (start is None or start <= top) and not self._takes_changes:
            room = self._room(query, tail.cursors(start), start, top)
            start = int(room.keys[0]) if len(room.keys) else top + 1
        known = tail.hashes(start)
        estimate = 0 if self._polls else query.estimate(start) - len(tail)
        for records, unread in _with_unread(query.rows_from(start), estimate):
            cursors = cursor_values(records)
            if self._proven is not None:
                position.settle_below(min(self._proven, int(cursors[-1])))
            if top is not None and cursors[0] <= top:
                is_new = ~known.take(query.hashes(records))
                if room is not None:  # An edited row has a new hash too, but its cursor has no more rows.
                    doubtful = np.flatnonzero(is_new & (cursors <= top))
                    is_new[doubtful] = room.take(cursors[doubtful])
                records, cursors = records.filter(to_arrow(is_new)), cursors[is_new]
            first_open = 0 if position.head.start is None else int(cursors.searchsorted(position.head.start))
            tail.add(cursors[first_open:], query.hashes(records.slice(first_open)))
            if records.num_rows:
                yield Step(query.with_numbers_marked(records), query.names, position.take_unsaved(), unread)
        if self._takes_changes:  # Or a row that changes back would be taken for known.
            tail.remove(known)

    @staticmethod
    def _room(query: Query, read: Bag, start: int | None, top: int) -> Bag:
        """Each cursor value, as many times as it has more rows than have been read."""
        parts = query.counts(start, top)
        return Bag.of(values.repeat((counts - read.count(values)).clip(0)) for values, counts in parts)
