"""The bookmarks of format 1 state files. Each becomes a content once a file that it fits turns up."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from itertools import islice
from typing import Any

import msgspec
from crc32c import crc32c
from msgspec.structs import replace

from r2stream.errors import InputError
from r2stream.io import Spelling, Wanted
from r2stream_connectors.files.arrow_stream import COUNTED_ROWS
from r2stream_connectors.files.file_reader import FileReader
from r2stream_connectors.files.layouts import BLOCK_BYTES, Block, Blocks, NotYet
from r2stream_connectors.files.ledger import MARK, NOTHING, Content, Ledger, Trail, new_hasher
from r2stream_connectors.files.listing import partition_values
from r2stream_connectors.files.matching import table_end
from r2stream_connectors.files.opened import HEAD_BYTES, UNREADABLE, OpenFile
from r2stream_connectors.files.volumes import Changed, Found
from r2stream_connectors.files.witnesses import with_sample_of

PREFIX = "file:"
_TABLE_END_BYTES = 1 << 16


class Bookmark(msgspec.Struct):
    # Bytes counted, after unpacking, and their CRC-32C. For a table: its size on disk, and a CRC of its ends.
    offset: int
    checksum: int
    head: bytes
    # Empty for a table, as which an Arrow stream counted too.
    tail: bytes
    # Lines of text, or rows of a table.
    count: int
    # Inode, size and time, once the file was read to its end.
    seen: tuple[int, ...]

    @property
    def modified_ns(self) -> int:
        return self.seen[2] if self.seen else 0

    def fits_table(self, file: OpenFile) -> bool:
        size = file.found.signature.size
        if self.tail or size < self.offset or (file.is_table and size > self.offset):
            return False
        size = min(self.offset, _TABLE_END_BYTES)
        return crc32c(file.bytes_at(0, size) + file.bytes_at(self.offset - size, size)) == self.checksum

    def is_rewritten_as(self, file: OpenFile) -> bool:
        """For a file at this one's path that it does not fit. Only a text's last line is known of its rows."""
        last_line = self.tail.strip().rpartition(b"\n")[2]
        if not last_line or self.count < 2:
            return not self.tail
        read, carried = file.reader(), b""
        while data := read(BLOCK_BYTES):
            starts_alike = not carried and self.head.count(b"\n") > 2 and data.startswith(self.head)
            if starts_alike or last_line in carried + data:
                return True
            carried = data[-len(last_line) :]
        return False


class Bookmarks:
    def __init__(self, stored: Mapping[str, Any], ledger: Ledger, reader: FileReader, wanted: Wanted) -> None:
        """They are by path. One whose path passed to a new file has its checksum after the path."""
        self._ledger, self._reader, self._wanted = ledger, reader, wanted
        self.by_name: dict[str, Bookmark] = {}
        self._by_head: defaultdict[bytes, dict[str, None]] = defaultdict(dict)
        for key, value in stored.items():
            if key.startswith(PREFIX) and value["offset"]:
                name = key.removeprefix(PREFIX)
                self.by_name[name] = msgspec.convert(value, Bookmark)
                self._by_head[value["head"]][name] = None
        self._head_sizes = set(map(len, self._by_head))

    def adopt_all(
        self, files: list[Found], open_: Callable[[Found], AbstractContextManager[OpenFile]]
    ) -> None:
        """Before any file is read, since it may be a copy of part of another."""
        for found in sorted(files, key=lambda found: found.path not in self.by_name) if self.by_name else ():
            with suppress(Changed, InputError, NotYet, *UNREADABLE), open_(found) as file:
                self.adopt(file)

    def adopt(self, file: OpenFile) -> dict[str, str] | None:
        """Returns what to read the file with, or None if its path has a bookmark that does not fit it."""
        path = file.found.path
        name = self._find(file) if self.by_name and not self._reader.is_following(path) else None
        if name is None:
            return None if self._is_stale(path) else {}
        mark = self.by_name[name]
        if not (mark.tail or file.is_table):  # An Arrow stream, whose count may fall inside a batch.
            return {COUNTED_ROWS: str(mark.count)}
        content = self._table(file, mark) if file.is_table else self._text(file, mark)
        del self.by_name[name], self._by_head[mark.head][name]
        self._ledger.drop(PREFIX + name)
        if content.marks:
            number = self._ledger.set_content(None, replace(content, sources=((0, ""),)))
            for each in {path, name} if _is_path(name) else {path}:
                if self._ledger.content_at(each) is None:
                    self._ledger.note_holder(each, number, mark.modified_ns)
        return {}

    def _is_stale(self, path: str) -> bool:
        return path in self.by_name and self._ledger.content_at(path) is None

    def is_rewrite(self, file: OpenFile) -> bool:
        return self._is_stale(file.found.path) and self.by_name[file.found.path].is_rewritten_as(file)

    def _sample(self, file: OpenFile, parts: Iterable[Any]) -> bytes:
        witnesses = b""
        with suppress(InputError):  # They were counted, whatever is made of them today.
            for rows in self._reader.rows(file.found, parts):
                witnesses = with_sample_of(witnesses, rows)
        return witnesses

    def _table(self, file: OpenFile, mark: Bookmark) -> Content:
        end, spelling = table_end(file), Spelling()
        witnesses = self._sample(file, islice(file.table_parts(self._wanted, spelling), 1))
        content = Content(end._replace(lines=mark.count), MARK.pack(end.length, end.digest))
        return replace(content, witnesses=witnesses, settled=spelling.settled, is_finished=bool(mark.seen))

    def _text(self, file: OpenFile, mark: Bookmark) -> Content:
        layout, trail = self._reader.layout(file), Trail(new_hasher(file.found.origin))
        if layout is None:
            return NOTHING
        ends: list[Block] = []
        for block in Blocks(file.reader(0, mark.offset), layout).to_the_end():
            trail.add(block, layout)
            ends = [*ends[:1], block] if block.decode else ends
        content = replace(NOTHING, witnesses=self._sample(file, ends), settled=layout.spelling.settled)
        return trail.extend(content, file.found, layout)

    def _find(self, file: OpenFile) -> str | None:
        """The name of the file's own bookmark if that fits it, or else of the longest that does."""
        path = file.found.path
        if path in self.by_name and self._longest_fit(file, [path]):
            return path
        partition = partition_values(os.path.dirname(path))
        heads = {file.bytes_at(0, HEAD_BYTES), file.reader()(HEAD_BYTES)}
        starts = {head[:size] for head in heads for size in self._head_sizes}
        names = [name for start in starts for name in self._by_head.get(start, ())]
        alike = [name for name in names if partition_values(os.path.dirname(name)) == partition]
        return self._longest_fit(file, alike)

    def _longest_fit(self, file: OpenFile, names: list[str]) -> str | None:
        read, length, checksum, found = file.reader(), 0, 0, None
        for name in sorted(names, key=lambda name: self.by_name[name].offset):
            mark = self.by_name[name]
            end = mark.offset if mark.tail else 0
            while length < end and (data := read(min(end - length, BLOCK_BYTES))):
                length, checksum = length + len(data), crc32c(data, checksum)
            if (length, checksum) == (mark.offset, mark.checksum) if mark.tail else mark.fits_table(file):
                found = name
        return found


def _is_path(name: str) -> bool:
    return not re.search(r"#[0-9a-f]{8}$", name)
