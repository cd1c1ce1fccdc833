"""The source for PostgreSQL."""

import queue
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from r2stream.errors import InputError, without_secrets
from r2stream.io import (
    Batch,
    Piece,
    Positions,
    Reader,
    Source,
    Spelling,
    TakenBack,
    batch_of,
    deleted_labels,
)
from r2stream.text.durations import parse_duration
from r2stream_connectors.sql import SqlOptions
from r2stream_connectors.sql.address import parse_address
from r2stream_connectors.sql.connection import Connection
from r2stream_connectors.sql.cursors import places_by_cursor
from r2stream_connectors.sql.polling import Poller, Step
from r2stream_connectors.sql.query import Request
from r2stream_connectors.sql.resuming import resume
from r2stream_connectors.sql.worker import News, Worker

_SPELLING = "postgresql spelling"
_LOOK_S = 0.25


def _request(options: SqlOptions, reader: Reader, *, is_lasting: bool) -> Request:
    if reader.takes_corrections:
        sql, cursor, prefix = options.label_query or options.query, options.label_cursor, "--label-"
    else:
        sql, cursor, prefix = options.query, options.cursor, "--"
    if not sql:
        raise InputError(f'a database needs {prefix}query, such as "SELECT * FROM orders"')
    if is_lasting and not cursor:
        example = "updated_at" if reader.takes_corrections else "created_at"
        advice = f"the column that tells new rows from old, such as {example}"
        raise InputError(f"a database that is followed, or read into a state, needs {prefix}cursor: {advice}")
    are_changes = bool(cursor) and reader.keeps_rows
    return Request(sql, cursor, f"{prefix}cursor", reader, are_changes, is_lasting)


class SqlSource(Source):
    def __init__(self, urls: Sequence[str], options: SqlOptions) -> None:
        self._options = options
        addresses = {address.name: address for address in map(parse_address, urls)}
        self.names = dict.fromkeys(addresses, True)
        self._connections = list(map(Connection, addresses.values()))
        self._workers = list(map(Worker, self._connections))
        try:
            for connection in self._connections:
                connection.open()
        except BaseException:
            self.close()
            raise

    @property
    def continuous(self) -> bool:
        return self._options.follow and not self._options.drain

    @classmethod
    def take_back(cls, url: str, positions: Positions) -> list[TakenBack]:
        return super().take_back(without_secrets(url), positions)

    def read(self, reader: Reader, positions: Positions | None, stop: threading.Event) -> Iterator[Piece]:
        request = _request(self._options, reader, is_lasting=self.continuous or positions is not None)
        slack_us, stored = parse_duration(self._options.cursor_slack, "--cursor-slack"), positions or {}
        news = queue.Queue[News](1)
        for worker, connection in zip(self._workers, self._connections, strict=True):
            find = partial(resume, worker.name, stored=stored, named=self.names, may_repeat=reader.keeps_rows)
            poller = Poller(connection, request, slack_us, find, accepts_changes=self._options.accept_changes)
            worker.start(request, poller if request.cursor else None, news, follow=self.continuous)
        pieces = _Pieces(request, stored.get(_SPELLING, {}))
        # One that has not spoken yet is behind.
        unread = dict.fromkeys(self._workers, 1)
        last = Piece(backlog={worker.name: 1 for worker in unread})
        while unread and not stop.is_set():
            piece = Piece()
            try:
                worker, step = news.get(timeout=_LOOK_S)
            except queue.Empty:
                pass
            else:
                if isinstance(step, StopIteration):
                    del unread[worker]
                elif isinstance(step, BaseException):
                    raise step
                else:
                    piece, unread[worker] = pieces.of(step, worker.name), step.unread
            standing = Piece(
                backlog={worker.name: rows for worker, rows in unread.items() if rows or worker.is_in_doubt},
                troubles={worker.name: trouble for worker in unread if (trouble := worker.trouble)},
                notices={f"{each.name} (gone)": notice for each in self._workers if (notice := each.notice)},
            )
            moved = {} if positions is None else {**piece.positions, **pieces.take_spelling()}
            if piece.decode or moved or standing != last:
                last = standing
                yield replace(standing, decode=piece.decode, positions=moved, leads=piece.leads)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()


class _Pieces:
    """Steps as pieces, which share what their first rows settle about dates in text."""

    def __init__(self, request: Request, settled: dict[str, str]) -> None:
        self._request, self._saved = request, settled
        self._spelling = Spelling(settled=dict(settled))
        self._rows_read = 0

    def of(self, step: Step, origin: str) -> Piece:
        if (ids := step.withdrawn) is not None:
            return Piece(lambda: [deleted_labels(ids, origin)], step.positions)
        if step.records is None:
            return Piece(positions=step.positions)
        first_row, self._rows_read = self._rows_read, self._rows_read + step.records.num_rows
        # The first rows show a wrong field. Later, one odd row must not stop a run that has a position.
        spelling = replace(self._spelling, may_stop=not (first_row and self._request.cursor))
        decode = partial(self._decode, step, origin, first_row, spelling)
        return Piece(decode, step.positions, leads=not first_row)

    def _decode(self, step: Step, origin: str, first_row: int, spelling: Spelling) -> list[Batch]:
        batch = batch_of(step.records, self._request.reader.wanted, origin, first_row, spelling, step.names)
        batch.are_changes, batch.source = self._request.are_changes, step.source
        batch.are_keyed = step.is_keyed
        if self._request.cursor:  # A row's number in this run would not help to find it.
            batch.place = places_by_cursor(step.records, origin)
        return [batch]

    def take_spelling(self) -> dict[str, Any]:
        if (settled := dict(self._spelling.settled)) == self._saved:
            return {}
        self._saved = settled
        return {_SPELLING: settled}
