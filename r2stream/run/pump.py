"""The loop that moves pieces from sources into the engine, and decides when to commit and send."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

from r2stream.engine.core import Engine, Prepared
from r2stream.errors import InputError, TooManySegments
from r2stream.io.connectors import Piece, Source
from r2stream.rows.fields import LABELS, PREDICTIONS
from r2stream.rows.first_look import FirstLook
from r2stream.rows.rejects import Rejected
from r2stream.run.feed import Feed
from r2stream.text.durations import HOUR_US, format_duration
from r2stream.text.times import NO_TIME, now_us

log = logging.getLogger("r2stream")

_PROMPT_S = 0.1
_BACKLOG_S = 1.0
_THOROUGH_S = 2.0
_MAX_PENDING_STATES = 100_000
_MAX_PENDING_RECORDS = 500_000
# Committing and sending may take this share of the time, however many segments there are.
_MAX_BUSY_SHARE = 0.25
_RATE_WINDOW_S = 10.0
# Rejecting new segments stays a trouble this long after the last, so that a slow trickle of them does not flap.
_CROWDED_US = HOUR_US


class Turn(NamedTuple):
    """A moment to commit and send. Only a thorough one sends corrections to older windows."""

    is_thorough: bool
    is_final: bool = False


class Pump:
    def __init__(
        self,
        engine: Engine,
        sources: Mapping[str, Sequence[Source]],
        *,
        resumable: bool = True,
        on_rejects: Callable[[list[Rejected]], None] = lambda _: None,
        guard: Callable[[], AbstractContextManager[Any]] = nullcontext,
        reword: Callable[[str], str] = str,
    ) -> None:
        """`guard` is held while the engine changes. Unless `resumable`, sources need not track positions."""
        self._engine, self.is_resumable, self._on_rejects, self._guard = engine, resumable, on_rejects, guard
        self._wake, self._stopping = threading.Event(), False
        self._feeds = [
            Feed(engine, side, source, self._wake) for side in engine.sides for source in sources[side]
        ]
        counts = engine.tally.counts
        self._looks = {
            feed: FirstLook(feed.fields, resumed=counts[f"{feed.side}.read"] > 0) for feed in self._feeds
        }
        self._positions: dict[Feed, dict[str, Any]] = {feed: {} for feed in self._feeds}
        self._read_counts: deque[tuple[float, int]] = deque()
        self._reword = reword
        self.warned: set[str] = set()
        self._started_s = time.monotonic()
        with guard():
            limit, until_us = engine.database.load("crowded", (0, 0)) if engine.database else (0, 0)
        self._crowded_until_us: int = until_us if limit == engine.settings.max_segments else 0
        # Why results cannot be sent, if they cannot.
        self.output_trouble: str | None = None
        self.last_row_us: dict[str, int] = {}
        self.records = self._committed_records = 0
        for side in engine.sides:  # At once, since a commit may come before any source has spoken.
            self._note_backlog(side)

    @property
    def continuous(self) -> bool:
        return any(feed.source.continuous for feed in self._feeds)

    @property
    def was_stopped(self) -> bool:
        return self._stopping

    @property
    def backlog(self) -> int:
        return sum(sum(feed.backlog.values()) for feed in self._feeds)

    @property
    def is_behind(self) -> bool:
        """Whether there are records to catch up on. A lane that is merely in doubt may stay so, and alerts go on."""
        return any(feed.is_behind for feed in self._feeds)

    @property
    def troubles(self) -> dict[str, str]:
        found = {
            f"{feed.side} from {name}": why for feed in self._feeds for name, why in feed.troubles.items()
        }
        if now_us() < self._crowded_until_us:
            found["rows of new segments"] = (
                f"there are {self._engine.settings.max_segments:,} segments, so rows of new ones are rejected. "
                "Raise --max-segments, free old ones with --retain, or leave a field out of --by"
            )
        return found

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._stopping = True

    def __enter__(self) -> Self:
        database = self._engine.database
        with self._guard():
            stored = database.load_positions() if database and self.is_resumable else None
        for feed in self._feeds:
            prefix = f"{feed.side}:"
            own = stored and {
                name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)
            }
            feed.start(own)
        return self

    def __exit__(self, *_: object) -> None:
        for feed in self._feeds:
            feed.stop()

    def _note_backlog(self, side: str) -> None:
        feeds = list(enumerate(feed for feed in self._feeds if feed.side == side))
        # A floor speaks for all of its source's lanes.
        floors_us = {f"source {number}": feed.floor_us for number, feed in feeds if feed.floor_us is not None}
        behind = (
            lane if feed.floor_us is None else f"source {number}"
            for number, feed in feeds
            for lane in feed.backlog
        )
        self._engine.progress[side].set_behind(behind, floors_us)

    def _must_wait(self, feed: Feed) -> bool:
        """The side that is ahead waits for the other's backlog, so that a replay keeps few rows."""
        if self._engine.join is None:
            return False
        other_side = LABELS if feed.side == PREDICTIONS else PREDICTIONS
        own, other = self._engine.progress[feed.side], self._engine.progress[other_side]
        is_coming = any(each.is_catching_up for each in self._feeds if each.side == other_side)
        return is_coming and (other.reached_us, feed.side == PREDICTIONS) < (own.reached_us, True)

    def _make_room(self, batches: list[Prepared]) -> list[Prepared]:
        with self._guard():
            try:
                batches = self._engine.make_room(batches, may_overflow=self.continuous)
            except TooManySegments as error:
                refusal = error
            else:
                if any(prepared.is_crowded for prepared in batches):
                    self._crowded_until_us = now_us() + _CROWDED_US
                return batches
        raise refusal  # Outside the guard, since nothing is half done.

    def _apply(self, feed: Feed, piece: Piece, batches: list[Prepared]) -> bool:
        batches = self._make_room(batches)
        with self._guard():
            rejects = [self._engine.apply(prepared, now_us()) for prepared in batches]
            self._engine.advance({f"{feed.side}:{name}": value for name, value in piece.positions.items()})
            self._note_backlog(feed.side)
        self._positions[feed].update(piece.positions)
        for prepared, rejected in zip(batches, rejects, strict=True):
            self.records += prepared.rows.batch.size
            self.last_row_us[feed.side] = now_us()
            self._on_rejects(rejected)
            self._looks[feed].see(
                prepared.rows, rejected, continuous=feed.source.continuous or feed.source.is_timed
            )
        return bool(batches or piece.positions)

    @property
    def _is_full(self) -> bool:
        """Only a commit frees pending states and lets kept rows expire, and files come faster than the clock's pace."""
        if self._engine.pending_states > _MAX_PENDING_STATES:
            return True
        join = self._engine.join
        if join is None or self.records - self._committed_records <= _MAX_PENDING_RECORDS:
            return False
        reached_us = min(progress.reached_us for progress in self._engine.progress.values())
        has_rows_due = reached_us > join.notes.first_us + join.notes.delay_us
        return has_rows_due and any(feed.floor_us is not None for feed in self._feeds)

    def turns(self) -> Iterator[Turn]:
        """Read until the sources end or `stop` is called. The last turn is thorough."""
        thorough_at = allowed_at = time.monotonic()
        changed, feeds = False, deque(self._feeds)
        while not self._stopping and not all(feed.is_done for feed in feeds):
            self._wake.clear()
            feeds.rotate()
            feed = next((feed for feed in feeds if feed.is_ready and not self._must_wait(feed)), None)
            if feed:
                piece, batches = feed.take()
                batches = self._engine.refreshed(batches)
                if (
                    any(each.is_crowded for each in batches)
                    and self._engine.due_horizon > self._engine.horizon
                ):
                    yield Turn(is_thorough=True)  # It prunes, which may free segments.
                changed |= self._apply(feed, piece, batches)
            else:
                self._wake.wait(max(allowed_at - time.monotonic(), 0.005) if changed else 0.25)
            started = time.monotonic()
            is_thorough, is_full = started >= thorough_at, self._is_full
            is_due = started >= allowed_at and (changed or is_thorough or self._engine.has_begun(now_us()))
            if (is_due or is_full) and not any(look.is_in_doubt for look in self._looks.values()):
                self._warn(final=False)
                # Not the wall clock: one slow disk write must not cause a pause.
                busy_from = time.thread_time()
                yield Turn(is_thorough)
                ended, busy_s = time.monotonic(), time.thread_time() - busy_from
                pause = _BACKLOG_S if self.backlog > 100_000 else _PROMPT_S if changed else 0.0
                allowed_at = ended + max(pause, busy_s / _MAX_BUSY_SHARE * (not is_full))
                changed, thorough_at = False, ended + _THOROUGH_S if is_thorough else thorough_at
        for look in self._looks.values():
            if look.is_in_doubt:
                raise look.error()
        self._warn(final=True)
        yield Turn(is_thorough=True, is_final=not self._stopping)

    def commit(self, **notes: Any) -> None:
        self._committed_records = self.records
        if self._engine.database:
            crowded = (self._engine.settings.max_segments, self._crowded_until_us)
            self._engine.commit(now_us(), health=self.health(), crowded=crowded, **notes)
            for feed, positions in self._positions.items():
                feed.source.committed(dict(positions))
                positions.clear()

    def health(self) -> dict[str, Any]:
        now_s = time.monotonic()
        self._read_counts.append((now_s, self.records))
        while len(self._read_counts) > 2 and self._read_counts[1][0] < now_s - _RATE_WINDOW_S:
            self._read_counts.popleft()
        then_s, records = self._read_counts[0]
        output = {"output": self.output_trouble} if self.output_trouble else {}
        topics = [feed for feed in self._feeds if feed.source.is_timed]
        lag = sum(sum(feed.backlog.values()) for feed in topics)
        troubles = self.troubles
        is_lag_known = topics and (lag > 0 or not any(feed.troubles or feed.is_starting for feed in topics))
        return {
            "updated_us": now_us(),
            "rows_per_second": (self.records - records) / max(now_s - then_s, 1.0),
            "lag_records": lag if is_lag_known else None,
            "unread_sources": len(troubles),
            "warnings": troubles | output | self._join_warnings(final=False),
        }

    def _join_warnings(self, *, final: bool) -> dict[str, str]:
        join, found = self._engine.join, dict[str, str]()
        if join is None:
            return {}
        counts, progress = self._engine.tally.counts, self._engine.progress
        has_looked = (
            final
            or (not self.is_behind and time.monotonic() > self._started_s + 1)
            or (min(counts[f"{side}.read"] for side in progress) > 100_000)
        )
        if has_looked:
            found |= join.warnings(final=final and not self.continuous)
        if has_looked and self.continuous and (reason := join.why_nothing_settles()):
            found["nothing_settles"] = reason
        delay_us = self._engine.settings.duration_us("max_delay")
        for side, other in ((LABELS, PREDICTIONS), (PREDICTIONS, LABELS)):
            own_us = max(
                progress[side].furthest_us,
                join.notes.clock_us if side == LABELS else NO_TIME,
                join.notes.first_us,
            )
            is_owed = self.continuous and not progress[side].is_behind and counts[f"{other}.waiting"] > 0
            if delay_us and is_owed and progress[other].reached_us > own_us + delay_us:
                found[f"silent_{side}"] = (
                    f"the {side} are silent: the {other} are more than {format_duration(delay_us)} ahead of them. "
                    f"Nothing expires until they resume, and {counts[f'{other}.waiting']:,} {other} are waiting"
                )
        return found

    def _warn(self, *, final: bool) -> None:
        with self._guard():
            warnings = self.troubles | self._join_warnings(final=final)
        for name in warnings.keys() - self.warned:
            log.warning("%s", self._reword(warnings[name]))
        self.warned = set(warnings)


def check_join(urls: Sequence[str], ids: Sequence[str], max_delay: str | None, *, continuous: bool) -> None:
    if bool(urls) != bool(ids):
        raise InputError(
            "--labels and --id go together: --id names the field that a label shares with its prediction"
        )
    if urls and continuous and not max_delay:
        raise InputError("a continuous join needs --max-delay, such as 14d, to know how long to keep rows")
