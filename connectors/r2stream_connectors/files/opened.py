"""One open file, which may be read several times over while its writer goes on."""

import io
import lzma
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import pyarrow as pa

from r2stream.errors import InputError
from r2stream.io import EVERY_FIELD, Batch, Spelling, Wanted, map_in_order
from r2stream.text.buffers import text_array
from r2stream_connectors.files import arrow_stream
from r2stream_connectors.files.detect import read_layout
from r2stream_connectors.files.layouts import BLOCK_BYTES, Block, Blocks, Decode, Part, Read
from r2stream_connectors.files.listing import partition_values
from r2stream_connectors.files.streams import Stream, in_utf8, unpacked
from r2stream_connectors.files.table_reader import is_table, read_table
from r2stream_connectors.files.volumes import Changed, Found

HEAD_BYTES = 512
UNREADABLE = (OSError, EOFError, UnicodeError, lzma.LZMAError, pa.ArrowException)


@contextmanager
def explaining(origin: str) -> Iterator[None]:
    try:
        yield
    except UNREADABLE as error:
        raise InputError(f"cannot read {origin}: {getattr(error, 'strerror', None) or error}") from error


def content_of(raw: Stream, origin: str, encoding: str) -> tuple[Stream, bool]:
    """Unpacked, and in UTF-8 if it is text; and whether it is a table."""
    stream = unpacked(raw, origin)
    if not stream.peek(8).startswith(arrow_stream.MAGIC) and not is_table(stream.peek(HEAD_BYTES)):
        stream = in_utf8(stream, encoding)
    return stream, is_table(stream.peek(HEAD_BYTES))


def parts_of(read: Read, origin: str, wanted: Wanted) -> Iterator[Part]:
    """Every record of a stream that is not a table."""
    layout, head = read_layout(read, origin, wanted)
    for block in Blocks(read, layout, head).to_the_end() if layout else ():
        if block.decode:
            yield Part(block.decode, block.line, 0.0)


def with_partition(decode: Decode, origin: str, wanted: Wanted) -> list[Batch]:
    """With the fields that the file's folders give."""
    with explaining(origin):
        batches = decode()
    for name, value in partition_values(os.path.dirname(origin)).items():
        for batch in batches if name in wanted.names or EVERY_FIELD in wanted.names else ():
            if name not in batch.columns or batch.columns[name].null_count == batch.size:
                batch.columns[name] = pa.repeat(text_array([value])[0], batch.size)
    return batches


def map_after_first[P: (Block, Part), R](work: Callable[[P], R], parts: Iterable[P]) -> Iterator[R]:
    """On the pool, except that a file's first rows go alone, since they settle its spelling."""
    rest = iter(parts)
    for part in rest:
        yield work(part)
        if part.decode is not None:
            break
    yield from map_in_order(work, rest)


class _View(io.RawIOBase):
    """Has a position of its own, and leaves the file open."""

    def __init__(self, file: OpenFile, position: int) -> None:
        self._file, self._position = file, position

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.bytes_at(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class OpenFile:
    """It ends where it did when it was listed, so that one round of reading shows one moment in all files."""

    def __init__(self, found: Found, encoding: str) -> None:
        self.found, self.encoding = found, encoding
        self._raw = found.volume.open(found)
        try:
            self._start, self._head, self.reached = 0, b"", 0
            self._start = self._zeros()
            self._head = self.bytes_at(0, HEAD_BYTES)
            raw = io.BufferedReader(_View(self, 0))
            stream, self.is_table = content_of(raw, found.origin, encoding)
            self.is_plain = stream is raw
        except BaseException:
            self._raw.close()
            raise

    def _zeros(self) -> int:
        """A writer that does not append leaves these at the start of a log that was truncated under it."""
        count, size = 0, 8
        while (data := self.bytes_at(count, size)) and not data.strip(b"\0"):
            count, size = count + len(data), BLOCK_BYTES
        return count and count + len(data) - len(data.lstrip(b"\0"))

    def bytes_at(self, offset: int, size: int) -> bytes:
        """As they are on disk."""
        size = min(size, self.found.signature.size - self._start - offset)
        if size <= 0:
            return b""
        self._raw.seek(self._start + offset)
        data: bytes = self._raw.read(size)
        self._raw.seek(self._start)
        # Between two reads, a log can be truncated and grow back past where we were.
        if len(data) < size or self._raw.read(len(self._head)) != self._head:
            raise Changed
        self.reached = offset + size
        return data

    def stream(self) -> Stream:
        return content_of(io.BufferedReader(_View(self, 0)), self.found.origin, self.encoding)[0]

    def reader(self, offset: int = 0, stop: int = 2**63) -> Read:
        """Of the content, from `offset` up to `stop`."""
        stream, left = None if self.is_plain else self.stream(), offset
        while stream and left and (data := stream.read(min(left, BLOCK_BYTES))):
            left -= len(data)

        def read(size: int) -> bytes:
            nonlocal offset
            size = min(size, stop - offset)
            data = stream.read(size) if stream else self.bytes_at(offset, size)
            offset += len(data)
            return data

        return read

    @property
    def done(self) -> float:
        return self.reached / max(self.found.signature.size, 1)

    def table_parts(self, wanted: Wanted, spelling: Spelling, skip: int = 0) -> Iterator[Part]:
        found = self.found
        with found.volume.for_arrow(found, self._raw) if self.is_plain else nullcontext() as file:
            for part in read_table(self.stream(), file, found.origin, wanted, spelling, skip):
                if found.now() != found.signature:  # Arrow may have opened it again, by name.
                    raise Changed
                yield part

    def parts(self, wanted: Wanted) -> Iterator[Part]:
        """Every record."""
        if self.is_table:
            return self.table_parts(wanted, Spelling())
        return (part._replace(done=self.done) for part in parts_of(self.reader(), self.found.origin, wanted))

    def close(self) -> None:
        self._raw.close()
