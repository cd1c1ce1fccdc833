"""Rounds of reading over a set of files: which have changed, which must wait, and which are set aside."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

from r2stream.errors import InputError, log
from r2stream.io import Piece, Positions, Prepared, Reader, Replaced
from r2stream.text.times import NO_TIME
from r2stream_connectors.files.bundles import Bundle, Bundler, Member
from r2stream_connectors.files.delimited import SETTLE_S
from r2stream_connectors.files.file_reader import Attempt, Counted, FileReader
from r2stream_connectors.files.format1 import Bookmarks
from r2stream_connectors.files.layouts import NEVER, NotYet
from r2stream_connectors.files.ledger import HOME, Ledger
from r2stream_connectors.files.listing import Listing, Neighbours, unrotated
from r2stream_connectors.files.opened import UNREADABLE, OpenFile, explaining
from r2stream_connectors.files.overlaps import Overlaps
from r2stream_connectors.files.survey import Survey
from r2stream_connectors.files.versions import Rewritten
from r2stream_connectors.files.volumes import DISK, Changed, Found, Signature, Unavailable

LANE = "files"
# Listing may take this share of the time, however many files there are.
_MAX_LISTING_SHARE = 0.1
_FINITE_ROUNDS = 3
# Parquet and packed files cannot be read until their writer is done. Once one is known to take its time, a file
# may be still for the first of these, and unreadable for the second, before that is a trouble.
_PAUSE_S, _WRITING_S = 300.0, 7200.0
# Trouble with the disk can pass without the file changing.
_RETRY_S = 30.0
_NAMED_TROUBLES = 20
_MAX_ROTATED = 64


class _Held(NamedTuple):
    """A file that is left alone until it changes, or until `due_s`."""

    signature: Signature
    since_s: float
    tried_s: float
    due_s: float
    why: Exception
    # How far the run had read before it met the file, whose rows may be as early as that.
    floor_us: int
    is_reported: bool = False


class Tracker:
    def __init__(
        self, listing: Listing, reader: Reader, stored: Positions, encoding: str, *, goes_on: bool
    ) -> None:
        self._listing, self._reader, self._encoding = listing, reader, encoding
        self._goes_on, self._ledger = goes_on, Ledger(stored)
        listing.track(self._ledger.has_read, lambda: reader.reached_us)
        if reader.home and listing.volume is DISK:
            self._ledger.follow_home(stored.get(HOME), reader.home, lambda: listing.files(lambda *_: None))
        self._files = FileReader(reader, self._ledger, is_continuous=goes_on)
        self._bookmarks = Bookmarks(stored, self._ledger, self._files, reader.wanted)
        self._held: dict[str, _Held] = {}
        self._faults: dict[str, str] = {}
        self._troubles: dict[str, str] = {}
        # What the patterns gave last time, and the neighbours that rotation has added to that.
        self._named: dict[str, Found] = {}
        self._rotated: dict[str, Found] = {}
        self._first_round_ended_s = NEVER
        self._listing_s = 0.0
        self._reached_us = NO_TIME
        self._has_slow_writer = False
        self._neighbours = Neighbours()

    @property
    def pause_s(self) -> float:
        return max(self._listing.pause_s, self._listing_s / _MAX_LISTING_SHARE)

    def rows_counted(self, path: str) -> int:
        """Of a Parquet file that was read as a plain one, before its folder became a table."""
        self._ledger.recall(path)
        content = self._ledger.content_at(path)
        return content.end.lines if content else 0

    def round(self, stop: threading.Event) -> Iterator[Piece]:
        """A finite run has only one, which goes back to the files that kept it waiting."""
        yield from self._round(stop)
        self._first_round_ended_s = min(self._first_round_ended_s, time.monotonic())
        for _ in range(0 if self._goes_on else _FINITE_ROUNDS - 1):
            if any(held.due_s <= time.monotonic() for held in self._held.values()):
                yield from self._round(stop)
        for path, held in () if self._goes_on else self._held.items():
            what = isinstance(held.why, NotYet) and held.why.what
            log.warning("%s: %s. That is left for the next run", path, what or "it keeps changing")

    def _is_due(self, found: Found) -> bool:
        if held := self._held.get(found.path):
            return held.signature != found.signature or held.due_s <= time.monotonic()
        return not self._ledger.has_read(found)

    def _on_fault(self, name: str, why: str) -> None:
        if not self._goes_on:
            raise InputError(why)
        self._faults[name] = why

    def _list(self) -> list[Found]:
        """The files to read, in order."""
        started_s, places = time.thread_time(), self._ledger.places
        before = self._named.keys() | self._listing.literal_paths
        self._faults = {}
        self._neighbours = Neighbours()
        self._named = self._listing.files(self._on_fault)
        for path in before - self._named.keys():
            self._note_rotation(path)
        links = self._listing.links()
        for link, target in links.items():
            targets = places[link].rotated_to if link in places else ()
            if target not in targets:
                self._ledger.update_place(link, rotated_to=(*targets[-1:], target))
        moved = [places[path].rotated_to for path in {*before, *self._named, *links} if path in places]
        found = (Found.at(path, path) for paths in moved for path in paths if path not in self._named)
        self._rotated = {each.path: each for each in found if each}
        self._held = {
            path: held for path, held in self._held.items() if path in self._named or path in self._rotated
        }
        due = [found for found in (*self._rotated.values(), *self._named.values()) if self._is_due(found)]
        self._listing_s = time.thread_time() - started_s
        return self._listing.ordered(due, by_time=self._reader.wants_written_order)

    def _note_rotation(self, path: str) -> list[Found]:
        """The file at `path` has gone, or is another one. Its last rows may be in a neighbour."""
        place, old = self._ledger.places.get(path), self._bookmarks.by_name.get(path)
        if self._listing.is_in_named_folder(path) or not (place or old):
            return []
        known_ns = place.signature.modified_ns if place else old.modified_ns if old else 0
        others = [other for other in self._neighbours.of(path) if other not in self._named]
        files = filter(None, map(Found.at, filter(os.path.isfile, others)))
        # One that has not been written since cannot hold anything new. A second allows for coarse times.
        found = [each for each in files if each.signature.modified_ns > known_ns - 10**9]
        found = [each for each in found if not self._listing.is_own(each.path)]
        found = sorted(found, key=lambda each: each.signature.modified_ns)[-_MAX_ROTATED:]
        if (paths := tuple(each.path for each in found)) != (place.rotated_to if place else ()):
            self._ledger.update_place(path, rotated_to=paths)
        return found

    def _round(self, stop: threading.Event) -> Iterator[Piece]:
        self._reached_us = self._reader.reached_us
        files = self._list()
        self._bookmarks.adopt_all(files, self._open)
        sizes = [self._files.unread_bytes(found) for found in files]
        survey = Survey(sum(sizes), self._encoding)
        if self._reader.expires_rows or (self._reader.prunes_panes and self._goes_on):
            survey.look_at(files, self._reader, stop)
        with self._listing.volume.reading(files):
            yield from self._read_all(files, sizes, survey, stop)
        self._troubles = self._report()
        yield Piece(
            positions=self._ledger.take_unsaved(),
            backlog={LANE: 0} if stop.is_set() else {},
            troubles=self._troubles,
            floor_us=NO_TIME if stop.is_set() else min(self._floors_us(), default=None),
        )

    def _member(self, file: OpenFile) -> Member | None:
        is_plain = file.found.path in self._named and file.found.path not in self._held
        return self._files.member(file) if is_plain and not self._bookmarks.by_name else None

    def _read_all(
        self, files: list[Found], sizes: list[int], survey: Survey, stop: threading.Event
    ) -> Iterator[Piece]:
        unread, floors_us, each_size = sum(sizes), self._floors_us(), iter(sizes)

        # A join knows the rows that it has met.
        overlaps = Overlaps(self._ledger, () if self._reader.keeps_rows else files, self._reached_us)

        def piece(
            paths: list[str], read_bytes: int, line: int, prepared: list[Prepared], replaced: Replaced | None
        ) -> Piece:
            floor_us = survey.floor_us(line)
            return Piece(
                positions=self._ledger.take_unsaved(),
                backlog={LANE: max(unread - read_bytes, 1)},
                troubles=self._troubles,
                doubts=overlaps.doubts(paths, prepared),
                prepared=prepared,
                replaced=replaced,
                floor_us=floor_us and min([floor_us, *floors_us]),
            )

        # A join marks each file's rows, so that it can be taken back.
        bundler = Bundler(self._reader, self._encoding, None if self._reader.keeps_rows else self._member)
        for found in takewhile(lambda _: not stop.is_set(), bundler.grouped(files)):
            if isinstance(found, Bundle):
                self._files.note_bundle(found)
                unread -= sum(islice(each_size, len(found.members)))
                survey.next_file(len(found.members))
                yield piece([each.found.path for each in found.members], 0, 0, [found.prepared], None)
            else:
                size = next(each_size)
                for counted in self._attempt(found, stop) if self._is_due(found) else ():
                    is_own = counted.path == found.path
                    read_bytes = int(min(counted.done, 1) * size * is_own)
                    yield piece(
                        [counted.path], read_bytes, counted.line * is_own, counted.prepared, counted.replaced
                    )
                if (held := self._held.get(found.path)) and _is_on_its_way(held):
                    floors_us = [min([held.floor_us, *floors_us])]
                survey.next_file()
                unread -= size
            self._ledger.archive_old_objects()

    def _floors_us(self) -> list[int]:
        floors_us = [held.floor_us for held in self._held.values() if _is_on_its_way(held)]
        return sorted(each for each in (*floors_us, self._listing.floor_us) if each is not None)[:1]

    def _open(self, found: Found) -> closing[OpenFile]:
        return closing(OpenFile(found, self._encoding))

    def _is_wanted(self, path: str) -> bool:
        """A log may be rotated twice between two looks, so its numbered neighbours count even if they are new."""
        base = unrotated(path)
        return path in self._named or base in self._named or base in self._listing.literal_paths

    def _read(self, found: Found, waited_s: float, stop: threading.Event) -> Iterator[Counted]:
        def read_rotated() -> Iterator[Counted]:
            for other in self._note_rotation(found.path) if found.path in self._named else ():
                self._rotated[other.path] = other
                if self._is_due(other):
                    yield from self._attempt(other, stop)

        self._ledger.recall(found.path)
        is_named = self._is_wanted(found.path)
        with explaining(found.origin), self._open(found) as file:
            settled = self._bookmarks.adopt(file)
            if settled is None:
                yield from read_rotated()
                if self._bookmarks.is_rewrite(file):
                    raise Rewritten(found.origin)
            yield from self._files.read(file, Attempt(waited_s, read_rotated, not is_named, settled or {}))

    def _attempt(self, found: Found, stop: threading.Event) -> Iterator[Counted]:
        before, now_s = self._held.pop(found.path, None), time.monotonic()
        since_s = before.since_s if before else now_s
        floor_us = before.floor_us if before and _is_on_its_way(before) else self._reached_us
        hold = partial(_Held, found.signature, since_s, now_s, floor_us=floor_us)
        if before and isinstance(before.why, InputError) and before.why.__cause__:
            self._has_slow_writer |= before.signature.size < found.signature.size
        try:
            yield from self._read(found, now_s - since_s, stop)
        except Changed as change:
            self._held[found.path] = hold(now_s, change)
            self._listing.note_changed(found)
        except Unavailable as error:
            # The next label must not overtake this one. Nor is a store that is down asked for every object.
            if self._reader.wants_written_order or not self._goes_on:
                raise
            found.volume.find(found.path.rpartition("/")[0])
            self._held[found.path] = hold(time.monotonic() + _RETRY_S, Unavailable(str(error)))
        except NotYet as wait:
            self._held[found.path] = hold(time.monotonic() + wait.seconds, wait.with_traceback(None))
            # A finite run waits here, so that the file's last row still comes before the next file's first.
            if not (self._goes_on or before) and 0 < wait.seconds <= SETTLE_S and not stop.wait(wait.seconds):
                yield from self._attempt(found, stop)
        except InputError as error:
            if not self._is_wanted(found.path):  # A neighbour that only happens to have a like name.
                self._ledger.update_place(found.path, signature=found.signature)
            elif self._goes_on:
                self._set_aside(found, error, before, floor_us)
            else:
                raise

    def _set_aside(self, found: Found, error: InputError, before: _Held | None, floor_us: int) -> None:
        now_s, cause = time.monotonic(), error.__cause__
        has_failed = before is not None and isinstance(before.why, InputError)
        why = InputError(str(error))  # Without the frames, which hold the file's blocks.
        why.__cause__ = OSError() if isinstance(cause, UNREADABLE) else None
        self._held[found.path] = _Held(
            found.signature,
            before.since_s if before and has_failed else now_s,
            now_s,
            now_s + _RETRY_S if getattr(cause, "errno", None) else NEVER,
            why,
            floor_us,
            is_reported=before is not None and before.is_reported,
        )

    def _is_a_trouble(self, held: _Held, now_s: float) -> bool:
        may_be_unfinished = held.why.__cause__ is not None
        pause_s = _PAUSE_S if may_be_unfinished and self._has_slow_writer else SETTLE_S
        is_still = max(held.signature.age_s, now_s - held.tried_s) > pause_s
        has_lasted = now_s > held.since_s + (_WRITING_S if may_be_unfinished else SETTLE_S)
        return held.is_reported or is_still or has_lasted

    def _report(self) -> dict[str, str]:
        troubles, now_s = dict(self._faults), time.monotonic()
        for path, held in self._held.items():
            if isinstance(held.why, Unavailable) and now_s > held.since_s + SETTLE_S:
                troubles[path] = f"{held.why}. It is tried again, and holds back --max-delay and --retain"
            elif isinstance(held.why, InputError) and self._is_a_trouble(held, now_s):
                # With nothing read so far, the flags are likelier to be wrong than the file.
                is_first = held.since_s <= self._first_round_ended_s and not held.why.__cause__
                if is_first and not (self._ledger.contents or self._bookmarks.by_name):
                    raise held.why
                self._held[path] = held._replace(is_reported=True)
                troubles[path] = f"{held.why}. The file is set aside, and is tried again when it changes"
        if (more := len(troubles) - _NAMED_TROUBLES) > 0:
            return dict(islice(troubles.items(), _NAMED_TROUBLES), more=f"{more:,} more files are set aside")
        return troubles


def _is_on_its_way(held: _Held) -> bool:
    """Such a file holds expiry back. One that is broken, or ends in half a line, may stay so for ever."""
    return held.why.holds_back if isinstance(held.why, NotYet) else not held.is_reported
