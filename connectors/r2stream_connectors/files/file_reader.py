"""Reading what is new in one file or pipe."""

import io
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from crc32c import crc32c

from r2stream.engine.batch import Batch, Wanted
from r2stream.engine.connectors import Options
from r2stream.errors import InputError
from r2stream_connectors.files.bookmarks import HEAD_BYTES, Bookmark, Bookmarks, signature
from r2stream_connectors.files.layouts import JsonLines, Layout
from r2stream_connectors.files.listing import rotated_from
from r2stream_connectors.files.streams import Pipe, in_utf8, unpacked
from r2stream_connectors.files.table_reader import is_table, needs_seeking, read_table
from r2stream_connectors.files.text_reader import BLOCK_BYTES, read_blocks, read_layout

log = logging.getLogger("r2stream")

# A followed CSV whose last line has no line break is taken as finished once it has been still this long.
_SETTLE_S = 5.0
# A buffered writer can pause mid-line for much longer, but only at a multiple of this.
_WRITE_BUFFER_BYTES = 4096
_TABLE_END_BYTES = 1 << 16


class Part(NamedTuple):
    decode: Callable[[], Batch] | None
    # The share of the file read so far.
    done: float


def _decoded(batch: Batch, done: float) -> Part:
    return Part(lambda: batch, done)


def _table_parts(
    stream: io.BufferedReader, path: str | None, origin: str, wanted: Wanted, skip: int
) -> Iterator[tuple[Batch, float]]:
    """`path` is None where the stream is not the file itself."""
    if path or not needs_seeking(stream.peek(8)):
        yield from read_table(stream, path, origin, wanted, skip)
        return
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        with open(copy.name, "rb") as unpacked_copy:
            yield from read_table(unpacked_copy, copy.name, origin, wanted, skip)


def read_pipe(pipe: Pipe, origin: str, wanted: Wanted, options: Options) -> Iterator[Part]:
    stream = unpacked(io.BufferedReader(pipe, BLOCK_BYTES), origin)
    if is_table(stream.peek(HEAD_BYTES)):
        yield from (_decoded(batch, 0.0) for batch, _ in _table_parts(stream, None, origin, wanted, 0))
        return
    stream = in_utf8(stream, options.encoding)
    layout, head = read_layout(stream.read1, origin, wanted, may_grow=False)
    if layout:
        yield from (
            Part(block.decode, 0.0)
            for block in read_blocks(stream.read1, layout, origin, head, 0, lambda _: True)
        )


class FileReader:
    """With `by_content`, a file that was counted under any name is not counted again."""

    def __init__(self, wanted: Wanted, options: Options, bookmarks: Bookmarks, *, by_content: bool) -> None:
        self._wanted, self._options, self._bookmarks, self._by_content = (
            wanted,
            options,
            bookmarks,
            by_content,
        )
        # Files that this run has checked and read, and those among them that it has seen grow.
        self._layouts: dict[str, Layout] = {}
        self._growing: set[str] = set()

    @contextmanager
    def _open(self, path: str, origin: str) -> Iterator[tuple[io.BufferedReader, io.BufferedReader]]:
        """The file, and its content."""
        with open(path, "rb") as raw:
            stream = unpacked(raw, origin)
            yield (
                raw,
                stream if is_table(stream.peek(HEAD_BYTES)) else in_utf8(stream, self._options.encoding),
            )

    def _continues(self, path: str, bookmark: Bookmark) -> bool:
        with self._open(path, path) as (_, stream):
            return bookmark.is_start_of(stream)

    def read(self, path: str, origin: str) -> Iterator[Part]:
        with self._open(path, origin) as (raw, stream):
            status = os.fstat(raw.fileno())
            if is_table(stream.peek(HEAD_BYTES)):
                yield from self._read_table(path, origin, raw, stream, status)
            else:
                yield from self._read_text(path, origin, raw, stream, status)

    def _rewritten(self, origin: str) -> InputError:
        return InputError(
            f"{origin} was rewritten after its rows were counted, and they cannot be taken back. "
            "Put new rows in a file of another name, or start a new state file"
        )

    def _read_table(
        self,
        path: str,
        origin: str,
        raw: io.BufferedReader,
        stream: io.BufferedReader,
        status: os.stat_result,
    ) -> Iterator[Part]:
        start, end = (
            os.pread(raw.fileno(), _TABLE_END_BYTES, max(offset, 0))
            for offset in (0, status.st_size - _TABLE_END_BYTES)
        )
        mark = Bookmark(status.st_size, crc32c(start + end), start[:HEAD_BYTES], inode=status.st_ino)
        own = self._bookmarks.get(path)
        known = [own] if own and own.offset else list(self._bookmarks.like(start)) if self._by_content else []
        same = [
            other.count for other in known if (other.offset, other.checksum) == (mark.offset, mark.checksum)
        ]
        if own and own.offset and not same:
            raise self._rewritten(origin)
        mark = replace(mark, count=max(same, default=0))
        for batch, done in _table_parts(
            stream, path if stream is raw else None, origin, self._wanted, mark.count
        ):
            mark = replace(mark, count=mark.count + batch.size)
            self._bookmarks.set(path, mark)
            yield _decoded(batch, done)
        self._bookmarks.set(path, replace(mark, seen=signature(status)))

    def _is_just_longer(self, path: str, raw: io.BufferedReader, status: os.stat_result) -> bool:
        """The quick check, for a file that this run has already checked in full."""
        own = self._bookmarks.get(path)
        if not own or path not in self._layouts or own.inode != status.st_ino:
            return False
        ends = ((own.head, 0), (own.tail, own.offset - len(own.tail)))
        return all(os.pread(raw.fileno(), len(text), offset) == text for text, offset in ends)

    def _find_bookmark(self, path: str, origin: str, head: bytes, status: os.stat_result) -> Iterator[Part]:
        """Leave the right bookmark under `path`, first finishing the file that it was rotated to, if it was."""
        own = self._bookmarks.get(path)
        if own and own.offset and not self._continues(path, own):
            moved = next((other for other in rotated_from(path) if self._continues(other, own)), None)
            if moved:
                yield from self.read(moved, moved)
            elif own.count > 1:  # More than a header.
                with self._open(path, origin) as (_, stream):
                    if own.inode == status.st_ino or own.head == head[:HEAD_BYTES] or own.ends_within(stream):
                        raise self._rewritten(origin)
            self._bookmarks.retire(path)
            self._layouts.pop(path, None)
            own = None
        if not (own and own.offset):
            known = self._bookmarks.like(head) if self._by_content else iter(())
            own = next(
                (other for other in known if other.count > 1 and self._continues(path, other)), Bookmark()
            )
        self._bookmarks.set(path, replace(own, inode=status.st_ino, seen=()))

    def _read_text(
        self,
        path: str,
        origin: str,
        raw: io.BufferedReader,
        stream: io.BufferedReader,
        status: os.stat_result,
    ) -> Iterator[Part]:
        follow, head = self._options.follow, b""
        if stream is raw and self._is_just_longer(path, raw, status):
            layout: Layout | None = self._layouts[path]
        else:
            layout, head = read_layout(stream.read, origin, self._wanted, may_grow=follow)
            yield from self._find_bookmark(path, origin, head, status)
        mark = self._bookmarks.get(path) or Bookmark()
        if layout is None:
            self._bookmarks.set(path, replace(mark, seen=signature(status)))
            return
        if (
            path in self._layouts
            and mark.offset < status.st_size
            and time.time() - status.st_mtime < _SETTLE_S
            and mark.seen
        ):
            self._growing.add(path)
        layout = self._layouts.setdefault(path, layout)
        pending, left = self._skip(stream, raw, head, mark.offset), [b""]
        pending = pending or stream.read(1)
        if (
            mark.offset > layout.header_bytes
            and mark.tail[-1] != layout.newline
            and pending[:1] not in b"\r\n"
        ):
            raise InputError(
                f"{origin} line {mark.count + 1} grew after it was counted. Start a new state file, and use --follow"
            )

        def is_finished(rest: bytes) -> bool:
            if isinstance(layout, JsonLines):
                finished = not (follow or self._by_content) or _is_json(rest)
            else:
                is_still = path not in self._growing and time.time() - status.st_mtime > _SETTLE_S
                finished = not follow or (is_still and status.st_size % _WRITE_BUFFER_BYTES > 0)
            left[0] = b"" if finished else rest
            return finished

        for block in read_blocks(
            stream.read, layout, origin, pending, mark.count if mark.offset else 0, is_finished
        ):
            if self._by_content:
                mark = mark.after(block.data, block.lines)
                self._bookmarks.set(path, mark)
            yield Part(block.decode, raw.tell() / max(status.st_size, 1))
        waits_to_settle = (
            left[0] and follow and not isinstance(layout, JsonLines) and path not in self._growing
        )
        if left[0].strip() and not follow:
            log.warning("the last line of %s is unfinished, and is left for the next run", origin)
        if not waits_to_settle:
            self._bookmarks.set(path, replace(mark, seen=signature(status)))

    @staticmethod
    def _skip(stream: io.BufferedReader, raw: io.BufferedReader, head: bytes, offset: int) -> bytes:
        """Move past `offset` bytes, of which `head` was already read. Returns what was read beyond them."""
        if offset and stream is raw:
            raw.seek(offset)
            return raw.read(BLOCK_BYTES)
        left = offset - len(head)
        while left > 0 and (data := stream.read(min(left, BLOCK_BYTES))):
            left -= len(data)
        return head[offset:]


def _is_json(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
