"""What has been counted. A content is a run of bytes; a place is a path, and the content last seen there.

Contents outlive their files, so one counts once under any name, packed or not, and in any number of copies.
"""

import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from struct import Struct
from typing import Any, NamedTuple

import msgspec
import xxhash
from msgspec.structs import replace

from r2stream_connectors.files import archive
from r2stream_connectors.files.delimited import Columns, Delimited
from r2stream_connectors.files.layouts import Block, Layout
from r2stream_connectors.files.listing import partition_values
from r2stream_connectors.files.volumes import Found, Signature, is_url
from r2stream_connectors.files.witnesses import ends_of

MARK = Struct("<QQ")
TAIL_BYTES = 32
# The position that has the folder of the state file.
HOME = "home"
_MAX_STOPS = 16
_BUCKET_CONTENTS = 8
# The ledger keeps so many objects' entries in full, and packs as many older ones at a time.
PACK_OBJECTS = 1000
# The records after which a content's digest is kept: the first eight, and then four in each doubling.
_MARKED = [*range(1, 8), *(top << shift for shift in range(1, 48) for top in range(4, 8))]


class Stop(NamedTuple):
    length: int
    digest: int
    lines: int


class Content(msgspec.Struct, frozen=True, array_like=True, gc=False):
    # Of a table, `lines` is the rows counted so far.
    end: Stop
    # Lengths and digests of ever longer starts of it, as `MARK`s.
    marks: bytes
    # Where it ended when another file was found to hold all of it. Either may go its own way from there.
    stops: tuple[Stop, ...] = ()
    # Its last byte. More might be personal data.
    tail: bytes = b""
    # The path that was last read for it.
    writer: str = ""
    # A sample of its rows, as in witnesses.py.
    witnesses: bytes = b""
    settled: dict[str, str] = {}
    columns: Columns | None = None
    is_finished: bool = False
    # The content whose path it took. Its rows may yet turn up here, if this is a rewrite that is still being written.
    replaces: int | None = None
    # When the file was written that it was last read from.
    written_ns: int = 0
    # Whether half a row was left after it, whose other half would start the log once it is truncated.
    has_half_row: bool = False
    # In a join: the `source` of the batches that each path has added to it. 0 is for rows that were given none.
    sources: tuple[tuple[int, str], ...] = ()
    # Its rows were taken back. The same bytes stay out, and any others are read from their start.
    is_forgotten: bool = False
    # It is, byte for byte, an earlier version of its file.
    is_put_back: bool = False

    @property
    def can_be_taken_back(self) -> bool:
        return bool(self.sources) and all(source for source, _ in self.sources)

    def written_by(self, path: str) -> tuple[Content, int]:
        """Ready for rows from this path, and their source."""
        for source, writer in self.sources:
            if writer == path:
                return self, source
        source = secrets.randbits(55) + 1
        return replace(self, sources=(*self.sources, (source, path))), source

    def digests(self) -> Iterator[int]:
        return (digest for _, digest in MARK.iter_unpack(self.marks))

    def shared_with(self, path: str) -> Content:
        if path == self.writer or self.end in self.stops:
            return self
        return replace(self, stops=(*self.stops[1 - _MAX_STOPS :], self.end))

    def up_to(self, stop: Stop, tail: bytes) -> Content:
        marks = b"".join(MARK.pack(*mark) for mark in MARK.iter_unpack(self.marks) if mark[0] <= stop.length)
        return replace(self, end=stop, marks=marks, stops=(), tail=tail[-1:], sources=(), replaces=None)


class Place(msgspec.Struct, frozen=True, array_like=True, gc=False):
    # The file as it was when nothing in it was left to read.
    signature: Signature
    content: int | None = None
    # How far the content had got when this file last held all of it; 0 if it never did.
    held: int = 0
    # The neighbours that rotation last moved it to, which its writer may not have left yet.
    rotated_to: tuple[str, ...] = ()


NOTHING = Content(Stop(0, 0, 0), b"")
_NOWHERE = Place(Signature(0, 0, 0, 0))


def new_hasher(origin: str) -> xxhash.xxh3_64:
    """The same bytes in another partition's folder are other rows."""
    values = partition_values(os.path.dirname(origin if is_url(origin) else os.path.abspath(origin)))
    return xxhash.xxh3_64(msgspec.json.encode(sorted(values.items())))


class Trail:
    """Hashes a file's blocks as they go by."""

    def __init__(self, hasher: xxhash.xxh3_64, content: Content = NOTHING) -> None:
        """`hasher` has had `content`."""
        self._hasher = hasher
        self.end, self.marks, self.tail = content.end, content.marks, content.tail

    def add(self, block: Block, layout: Layout) -> None:
        data, hashed = block.data.data, 0
        before = max(self.end.lines - layout.header_lines, 0)
        marked = len(self.marks) // MARK.size
        is_header = self.end.length < layout.header_bytes
        if not is_header and _MARKED[marked] <= block.line - layout.header_lines + 1:
            ends = layout.ends(block.data)
            while (record := _MARKED[marked] - before) <= len(ends):
                end = max(int(ends[record - 1]), hashed) if record > 0 else hashed
                self._hasher.update(data[hashed:end])
                self.marks += MARK.pack(self.end.length + end, self._hasher.intdigest())
                hashed, marked = end, marked + 1
        self._hasher.update(data[hashed:])
        self.end = Stop(self.end.length + len(data), self._hasher.intdigest(), block.line)
        self.tail = (self.tail + bytes(data[-TAIL_BYTES:]))[-TAIL_BYTES:]

    def extend(self, content: Content, found: Found, layout: Layout) -> Content:
        """`content`, up to here."""
        columns = layout.columns if isinstance(layout, Delimited) else None
        content = replace(content, end=self.end, marks=self.marks, tail=self.tail[-1:], columns=columns)
        return replace(content, writer=found.path, written_ns=found.signature.modified_ns)


class Ledger:
    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.contents: dict[int, Content] = {}
        self.places: dict[str, Place] = {}
        # By the first digest of a file that was refused as a rewrite, the content that it rewrote.
        self.rewrites: dict[int, int] = {}
        self._paths: defaultdict[int | None, dict[str, None]] = defaultdict(dict)
        # A tree on the contents' marks. A bucket that fills up hands its contents down to their next mark.
        self._buckets: dict[int, list[int]] = {}
        self._full: dict[int, int] = {}
        self._unsaved: dict[str, Any] = {}
        self.last_written_ns = 0
        self._archive, packs = archive.Archive(), []
        self._new_objects = 0
        for key, value in stored.items():
            kind, _, name = key.partition(":")
            if kind == "content":
                self.set_content(int(name), msgspec.convert(value, Content))
            elif kind == "place":
                self.set_place(name, msgspec.convert(value, Place))
            elif kind == "rewrite":
                self.rewrites[int(name)] = value
            elif kind == "pack":
                packs.append(archive.Pack(*value))
        self._archive.add(packs)
        # Another source's ledger may have packed what a copy here still points to.
        for number in self._paths.keys() - {None, *self.contents}:
            for path in self._paths.pop(number):
                del self.places[path]
        self._unsaved.clear()

    def has_read(self, found: Found) -> bool:
        if place := self.places.get(found.path):
            return place.signature == found.signature
        return self._archive.has(archive.BY_VERSION, archive.version_key(found.path, found.signature))

    def recall(self, path: str) -> None:
        """Before a path's place is looked at."""
        if path not in self.places:
            self._unpack(archive.BY_PATH, archive.path_key(path))

    def _unpack(self, by: int, key: int) -> None:
        for entry in self._archive.entries(by, key):
            path, place, content = msgspec.convert(entry, tuple[str, Place, Content])
            if place.content not in self.contents:
                self.set_content(place.content, content)
            if path not in self.places:
                self.set_place(path, place)

    def _may_pack(self, path: str, place: Place, in_use: Container[int | None]) -> bool:
        """If it is an object that was read to its end, and has nothing to do with any other."""
        if not (is_url(path) and place.signature.inode) or place.content is None or place.content in in_use:
            return False
        content = self.contents[place.content]
        is_alone = len(self._paths[place.content]) == 1 and next(content.digests()) not in self._full
        is_plain = content.replaces is None and not (content.stops or content.is_forgotten)
        return is_alone and is_plain and not self._archive.has(archive.BY_PATH, archive.path_key(path))

    def archive_old_objects(self) -> None:
        """They keep what tells a copy, a longer version and a rewrite, but not what tells part of a copy."""
        if self._new_objects < 2 * PACK_OBJECTS:
            return
        self._new_objects = PACK_OBJECTS
        in_use = {
            *self.rewrites.values(),
            *self._full.values(),
            *(each.replaces for each in self.contents.values()),
        }
        paths = [path for path, place in self.places.items() if self._may_pack(path, place, in_use)]
        paths.sort(key=lambda path: self.places[path].signature.modified_ns)
        keys, entries = [], []
        for path in paths[:-PACK_OBJECTS]:
            place = self.places.pop(path)
            assert place.content is not None
            content = self.contents.pop(place.content)
            self._unfile(place.content, content)
            del self._paths[place.content]
            self.drop(f"place:{path}")
            self.drop(f"content:{place.content}")
            sample = ends_of(content.witnesses)
            entries.append(
                (path, place, replace(content, marks=content.marks[: MARK.size], witnesses=sample))
            )
            keys.append(
                (archive.path_key(path), archive.version_key(path, place.signature), next(content.digests()))
            )
        if entries:
            self._unsaved[f"pack:{secrets.randbits(62)}"] = packed = archive.pack(keys, entries)
            self._archive.add([packed])

    def _bucket_of(self, content: Content) -> int:
        for digest in content.digests():
            if digest not in self._full:
                break
        return digest

    def _file(self, number: int) -> None:
        key = self._bucket_of(self.contents[number])
        bucket = self._buckets.setdefault(key, [])
        bucket.append(number)
        if len(bucket) > _BUCKET_CONTENTS and key not in self._full:
            self._full[key] = max(bucket, key=lambda each: self.contents[each].end.length)
            for each in self._buckets.pop(key):
                self._file(each)

    def _unfile(self, number: int, content: Content) -> None:
        bucket = self._buckets[key := self._bucket_of(content)]
        bucket.remove(number)
        if not bucket:
            del self._buckets[key]

    def like(self, marks: bytes) -> list[int]:
        """The contents that a file with these first marks could continue, or be the start of."""
        if marks:
            self._unpack(archive.BY_START, MARK.unpack_from(marks)[1])
        found, longer = list[int](), list[int]()
        for _, digest in MARK.iter_unpack(marks):
            found += self._buckets.get(digest, ())
            if digest not in self._full:
                return found
            longer = [self._full[digest]]
        return found + longer

    def is_told_by(self, marks: bytes) -> bool:
        """Whether more of a file's marks would change nothing in `like`."""
        return any(digest not in self._full for _, digest in MARK.iter_unpack(marks))

    def set_content(self, number: int | None, content: Content) -> int:
        # Not the next number, since several sources may be reading into one state.
        number = secrets.randbits(62) if number is None else number
        old = self.contents.get(number)
        self.contents[number] = self._unsaved[f"content:{number}"] = content
        self.last_written_ns = max(self.last_written_ns, content.written_ns)
        if old is None or old.marks != content.marks:
            if old:
                self._unfile(number, old)
            self._file(number)
        return number

    def set_place(self, path: str, place: Place) -> None:
        if old := self.places.get(path):
            del self._paths[old.content][path]
        else:
            self._new_objects += is_url(path)
        self._paths[place.content][path] = None
        self.places[path] = self._unsaved[f"place:{path}"] = place

    def update_place(self, path: str, **changes: Any) -> None:
        self.set_place(path, replace(self.places.get(path, _NOWHERE), **changes))

    def note_holder(self, path: str, number: int, modified_ns: int) -> None:
        """The file holds all of this content, and may have more to read."""
        unfinished = Signature(0, 0, modified_ns, 0)
        self.update_place(path, signature=unfinished, content=number, held=self.contents[number].end.length)

    def content_at(self, path: str) -> Content | None:
        number = self.places.get(path, _NOWHERE).content
        return None if number is None else self.contents[number]

    def set_rewrite(self, digest: int, number: int) -> None:
        self.rewrites[digest] = self._unsaved[f"rewrite:{digest}"] = number

    def paths_of(self, number: int) -> list[str]:
        """Where the content was last seen, fullest first."""
        return sorted(self._paths[number], key=lambda path: -self.places[path].held)

    def follow_home(self, old: str | None, new: str, listed: Callable[[], Container[str]]) -> None:
        """If the state file has changed folders, files may have been moved or copied with it."""
        if old != new:
            self._unsaved[HOME] = new
        if old in (None, new):
            return
        named, moved = listed(), {}
        for path in self.places:
            there = os.path.normpath(os.path.join(new, os.path.relpath(path, old)))
            has_left = there in named or (os.path.isfile(there) and not os.path.exists(path))
            if has_left and there not in self.places:
                moved[path] = there
        for path, there in moved.items():
            self.set_place(there, place := self.places.pop(path))
            del self._paths[place.content][path]
            self.drop(f"place:{path}")
        for number, content in list(self.contents.items()) if moved else ():
            sources = tuple((source, moved.get(path, path)) for source, path in content.sources)
            self.set_content(
                number, replace(content, sources=sources, writer=moved.get(content.writer, content.writer))
            )

    def version_before(self, content: Content) -> int | None:
        """The newest that has not been forgotten."""
        number = content.replaces
        while number is not None and self.contents[number].is_forgotten:
            number = self.contents[number].replaces
        return number

    def sources_only_in(self, number: int, found: Found) -> tuple[int, ...]:
        """Those of the content's rows that no file but this one still holds."""
        content = self.contents[number]
        others = [each for each in self.paths_of(number) if each != found.path and found.volume.find(each)]
        if any(self.places[each].held == content.end.length for each in others):
            return ()
        return tuple(source for source, writer in content.sources if writer not in others)

    def drop(self, key: str) -> None:
        self._unsaved[key] = None

    def take_unsaved(self) -> dict[str, Any]:
        unsaved, self._unsaved = self._unsaved, {}
        return unsaved
