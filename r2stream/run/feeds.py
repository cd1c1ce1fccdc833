"""A job's sources: whose piece comes next, and how far behind they are."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from r2stream.errors import InputError
from r2stream.io import RECORD_TIME, Piece, Source
from r2stream.rows.counts import Counts
from r2stream.rows.first_look import FirstLook
from r2stream.rows.progress import Inflow
from r2stream.rows.reducer import Prepared, Reducer
from r2stream.run.clock import Clock
from r2stream.run.reader import SideReader
from r2stream.settings import Settings

_STARTING = Piece(backlog={"starting": 0})
# With more unread than this, a source is replaying history.
_REPLAY_BACKLOG = {"records": 100_000, "bytes": 1 << 20}
_START_S = 1.0


def with_default_time(settings: Settings, sources: Sequence[Source]) -> Settings:
    if not sources:
        raise InputError("name a SOURCE: a file, folder, glob, - (stdin), or kafka://HOST:PORT/TOPIC")
    is_timed = all(source.is_timed for source in sources)
    return replace(settings, time=RECORD_TIME) if is_timed and not settings.time else settings


def with_labels(
    settings: Settings, sources: Sequence[str], labels: Sequence[str]
) -> tuple[Settings, list[str]]:
    """Two models' records that hold their own true values are joined with themselves."""
    if labels or not (settings.id and settings.is_shadowed):
        return settings, list(labels)
    if "-" in sources:
        raise InputError(f"--baseline {settings.baseline} cannot read a pipe twice. Give --labels, or a file")
    return replace(settings, has_own_labels=True), list(sources)


class Feed:
    def __init__(self, reducer: Reducer, side: str, source: Source, counts: Counts, home: str | None) -> None:
        self.side, self.source = side, source
        self.reader = SideReader(reducer, side, is_timed=source.is_timed, home=home)
        self.look = FirstLook(self.reader.fields, resumed=counts[side].usable > 0)
        self.last = _STARTING
        self.is_done = False
        self.uncommitted: dict[str, Any] = {}

    def start(self, positions: Mapping[str, Any] | None, clock: Clock, wake: threading.Event) -> None:
        prefix = f"{self.side}:"
        own = positions and {
            key[len(prefix) :]: at for key, at in positions.items() if key.startswith(prefix)
        }
        self.ahead = clock.read_ahead(partial(self.source.read, self.reader, own), self._prepare, wake)

    def _prepare(self, piece: Piece) -> list[Prepared]:
        return list(map(self.reader.prepare, piece.decode() if piece.decode else ()))

    def take(self) -> list[Prepared]:
        """The rest of the piece becomes `last`."""
        taken = self.ahead.take()
        self.is_done = taken is None
        # A finite run may take no turn between its last piece and its end, and must still tell the troubles.
        piece, batches = taken or (Piece(troubles=self.last.troubles, notices=self.last.notices), [])
        self.last = replace(piece, decode=None, prepared=())
        return batches

    def advance(self) -> dict[str, Any]:
        """The last piece's positions, under their names in the state file."""
        self.uncommitted |= self.last.positions
        return {f"{self.side}:{name}": position for name, position in self.last.positions.items()}

    def named(self, sentences: Mapping[str, str]) -> dict[str, str]:
        """Apart from those of the other side, which may read the same source."""
        return {f"{self.side} from {name}": sentence for name, sentence in sentences.items()}

    @property
    def unread(self) -> int:
        return sum(self.last.backlog.values())

    @property
    def is_behind(self) -> bool:
        return self.last is _STARTING or self.unread > 0

    @property
    def may_be_refused(self) -> bool:
        """A finite source that has not spoken may yet end the run, which should then leave its state untouched."""
        return self.last is _STARTING and not (self.source.continuous or self.source.may_turn_continuous)

    @property
    def is_catching_up(self) -> bool:
        return self.is_behind and not self.last.troubles

    @property
    def is_stream(self) -> bool:
        return self.source.continuous or self.source.is_timed


class Feeds:
    def __init__(
        self, reducer: Reducer, clock: Clock, feeds: Sequence[Feed], positions: Mapping[str, Any] | None
    ) -> None:
        self._reducer, self._clock, self._feeds = reducer, clock, feeds
        self._in_turn = deque(feeds)
        self._wake = threading.Event()
        self._started_s = clock.steady_s()
        self.was_stopped = False
        for side in reducer.sides:  # At once, since a commit may come before any source has spoken.
            self.note_backlog(side)
        for feed in feeds:
            reducer.expect(feed.side, feed.source, feed.reader.home)
            feed.start(positions, clock, self._wake)

    def __iter__(self) -> Iterator[Feed]:
        return iter(self._feeds)

    def close(self) -> None:
        for feed in self:
            feed.ahead.stop()

    def stop(self) -> None:
        """Safe in a signal handler."""
        self.was_stopped = True

    @property
    def have_ended(self) -> bool:
        return self.was_stopped or all(feed.is_done for feed in self)

    def next_ready(self, patience_s: float) -> Feed | None:
        """If there is none, it waits that long for news before it says so."""
        self._wake.clear()
        self._in_turn.rotate()
        for feed in self._in_turn:
            is_other_coming = any(each.side != feed.side and each.is_catching_up for each in self)
            if feed.ahead.is_ready and not (is_other_coming and self._reducer.is_ahead(feed.side)):
                return feed
        self._clock.wait(self._wake, patience_s)
        return None

    def note_backlog(self, side: str) -> None:
        pieces = {f"source {number}": feed.last for number, feed in enumerate(self) if feed.side == side}
        # A floor speaks for all of its source's lanes.
        floors_us = {name: piece.floor_us for name, piece in pieces.items() if piece.floor_us is not None}
        behind = (
            name if name in floors_us else lane for name, piece in pieces.items() for lane in piece.backlog
        )
        self._reducer.progress[side].set_behind(behind, floors_us)

    def committed(self) -> None:
        for feed in self:
            positions, feed.uncommitted = feed.uncommitted, {}
            feed.source.committed(positions)

    def inflow(self) -> Inflow:
        counted = [feed for feed in self if feed.source.backlog_unit == "records"]
        lag = sum(feed.unread for feed in counted)
        is_lag_known = counted and (lag or not any(feed.last.troubles or feed.is_behind for feed in counted))
        is_behind = any(feed.is_behind for feed in self)
        return Inflow(
            any(feed.source.continuous for feed in self),
            self.have_ended,
            self.have_ended and not self.was_stopped,
            is_behind,
            any(feed.unread > _REPLAY_BACKLOG[feed.source.backlog_unit] for feed in self),
            is_behind or self._clock.steady_s() < self._started_s + _START_S,
            lag if is_lag_known else None,
            {name: why for feed in self for name, why in feed.named(feed.last.troubles).items()},
            next((str(feed.look.error()) for feed in self if feed.look.is_in_doubt), None),
            notices={name: text for feed in self for name, text in feed.named(feed.last.notices).items()},
        )
