"""Reading all that a listing names, its files and its Delta tables, in rounds that outlast an outage."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from r2stream.io import Piece, Positions, Reader
from r2stream.text.times import NO_TIME
from r2stream_connectors.delta import need_library
from r2stream_connectors.files import FileOptions
from r2stream_connectors.files.delimited import SETTLE_S
from r2stream_connectors.files.listing import Listing
from r2stream_connectors.files.one_pass import read_once
from r2stream_connectors.files.tracking import LANE, Tracker
from r2stream_connectors.files.volumes import Unavailable

if TYPE_CHECKING:
    from r2stream_connectors.delta.follower import TableFollower

_MAX_BACKOFF_S = 60.0


class _Lanes:
    """The files are one lane, and each table another. A source has one voice, so each piece speaks for all."""

    def __init__(self, listing: Listing, *, goes_on: bool) -> None:
        self._listing, self._goes_on = listing, goes_on
        self._last: dict[str, Piece] = {}
        self._unsent: dict[str, Any] = {}
        self._unsent_doubts: dict[str, str] = {}
        self._failing_since_s: dict[str, float] = {}

    def completed(self, piece: Piece) -> Piece:
        unread = {url: Piece(backlog={url: 1}) for url in self._listing.tables}
        every = (unread | self._last).values()
        floors_us = [each.floor_us for each in every if each.floor_us is not None]
        is_unknown = any(each.backlog and each.floor_us is None for each in every)
        positions, self._unsent = self._unsent, {}
        doubts, self._unsent_doubts = self._unsent_doubts, {}
        return replace(
            piece,
            positions=positions,
            doubts=doubts,
            notices={name: text for each in every for name, text in each.notices.items()},
            backlog={lane: unread for each in every for lane, unread in each.backlog.items()},
            troubles={what: why for each in every for what, why in each.troubles.items()},
            floor_us=NO_TIME if is_unknown and floors_us else min(floors_us, default=None),
        )

    @property
    def backoff_s(self) -> float:
        """A round that fails may have fetched much for nothing."""
        now_s = time.monotonic()
        return min((now_s - min(self._failing_since_s.values(), default=now_s)) / 10, _MAX_BACKOFF_S)

    def through(self, lane: str, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """Those that only say where a lane has ended wait for the next."""
        try:
            for piece in pieces:
                self._unsent |= piece.positions
                self._unsent_doubts |= piece.doubts
                self._last[lane] = Piece(
                    backlog=piece.backlog,
                    troubles=piece.troubles,
                    notices=piece.notices,
                    floor_us=piece.floor_us,
                )
                if any(piece.backlog.values()):
                    yield self.completed(piece)
            self._failing_since_s.pop(lane, None)
        except Unavailable as error:
            if not self._goes_on:
                raise
            since_s = self._failing_since_s.setdefault(lane, time.monotonic())
            troubles = {lane: f"{error}. Reading goes on once that passes"}
            is_lasting = time.monotonic() > since_s + SETTLE_S
            self._last[lane] = Piece(backlog={lane: 0}, troubles=troubles if is_lasting else {})


def _open_table(
    url: str,
    listing: Listing,
    reader: Reader,
    stored: Positions,
    counted: Callable[[str], int],
    options: FileOptions,
    goes_on: bool,
) -> TableFollower:
    need_library(url)
    from r2stream_connectors.delta.follower import TableFollower
    from r2stream_connectors.delta.storage import storage_of
    from r2stream_connectors.delta.table import Table

    table = Table(storage_of(url, listing.volume), reader.wanted)
    return TableFollower(table, reader, stored, counted, goes_on=goes_on, rolls=options.rolling_table)


def read_listed(
    listing: Listing,
    reader: Reader,
    positions: Positions | None,
    options: FileOptions,
    stop: threading.Event,
    *,
    goes_on: bool,
) -> Iterator[Piece]:
    lanes, stored = _Lanes(listing, goes_on=goes_on), positions or {}
    if positions is None and not options.follow:
        yield from lanes.through(LANE, read_once(listing, reader, options.encoding, stop))
        for url in listing.tables:
            yield from lanes.through(
                url, _open_table(url, listing, reader, {}, lambda _: 0, options, False).read_once()
            )
        yield lanes.completed(Piece())
        return
    tracker = Tracker(listing, reader, stored, options.encoding, goes_on=goes_on)
    tables: dict[str, TableFollower] = {}
    while True:
        yield from lanes.through(LANE, tracker.round(stop))
        for url in listing.tables:  # One may have been made since the run began.
            if url not in tables:
                tables[url] = _open_table(
                    url, listing, reader, stored, tracker.rows_counted, options, goes_on
                )
            yield from lanes.through(url, tables[url].round(stop))
        yield lanes.completed(Piece())
        if not goes_on or stop.wait(max(tracker.pause_s, lanes.backoff_s)):
            return
