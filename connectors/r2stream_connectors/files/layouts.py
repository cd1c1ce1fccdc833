"""How a stream of records is cut into blocks, and its blocks into batches."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from r2stream.errors import InputError
from r2stream.io import Batch, Bytes, Ints, Spelling

BOM = b"\xef\xbb\xbf"
BLOCK_BYTES = 1 << 22
MAX_LINE_BYTES = 16 << 20
NEVER = float("inf")

Read = Callable[[int], bytes]
Decode = Callable[[], list[Batch]]


class Layout:
    """By default a record is a line. Elsewhere "line" stands for whatever the format counts in."""

    # The bytes and lines before the first record.
    header_bytes = header_lines = 0
    newline = ord("\n")
    max_record_bytes: float = MAX_LINE_BYTES
    # Whether a block can only be decoded after those before it.
    has_memory = False

    def __init__(self, origin: str, spelling: Spelling) -> None:
        self.origin, self.spelling = origin, spelling

    def cut(self, pending: bytes) -> int:
        """Where the last whole record ends."""
        return pending.rfind(self.newline) + 1

    def count(self, data: Bytes) -> int:
        return int(np.count_nonzero(data == self.newline))

    def ends(self, data: Bytes) -> Ints:
        """Where each line's own bytes end, which is the same before its line break is written and after."""
        breaks = np.flatnonzero(data == self.newline)
        if len(data) and data[-1] != self.newline:
            breaks = np.append(breaks, len(data))
        ends: Ints = breaks - (data.take(breaks - 1, mode="clip") == ord("\r"))
        return ends

    def decoder(self, data: Bytes, first_line: int, lines: int, *, is_rest: bool) -> Decode:
        """Called in order. `data` is a view of the start of a `bytes`.

        `is_rest` says that it is what `cut` left at the end of the file.
        """
        raise NotImplementedError

    def patience_s(self, rest: bytes) -> float:
        """How long a file that may grow must be still before what `cut` left at its end is taken as it is."""
        return NEVER

    def describe_rest(self, rest: bytes) -> str | None:
        """None if leaving `rest` unread leaves no record out."""
        return "its last record is unfinished" if rest.strip() else None


class Block(NamedTuple):
    # None for the lines down to the header.
    decode: Decode | None
    data: Bytes
    # The lines up to its end.
    line: int


class Part(NamedTuple):
    decode: Decode
    # The lines, or rows of a table, up to its end; and about what share of the file that is.
    line: int
    done: float


def too_long(origin: str, line: int) -> InputError:
    limit = f"{MAX_LINE_BYTES >> 20} MiB"
    return InputError(f"{origin} line {line + 1} is longer than {limit}. Is it CSV or JSON Lines?")


class Blocks:
    """The whole records of a stream that stands at `line`. Those read so far are followed by `rest`."""

    def __init__(
        self, read: Read, layout: Layout, rest: bytes = b"", line: int | None = None, *, decodes: bool = True
    ) -> None:
        """Without `line`, the stream stands at its start."""
        self._read, self._layout, self._line, self._decodes = read, layout, line, decodes
        self.rest = rest

    def _take(self, stop: int, *, is_rest: bool) -> Block:
        data, first_line = np.frombuffer(self.rest, np.uint8, stop), self._line or 0
        lines = self._layout.count(data)
        self._line = first_line + lines
        self.rest = self.rest[stop:]
        decode = self._layout.decoder(data, first_line, lines, is_rest=is_rest) if self._decodes else None
        return Block(decode, data, self._line)

    def __iter__(self) -> Iterator[Block]:
        layout = self._layout
        if self._line is None:
            while len(self.rest) < layout.header_bytes and (more := self._read(BLOCK_BYTES)):
                self.rest += more
            header, self.rest = self.rest[: layout.header_bytes], self.rest[layout.header_bytes :]
            self._line = layout.header_lines
            yield Block(None, np.frombuffer(header, np.uint8), self._line)
        while True:
            if stop := layout.cut(self.rest):
                yield self._take(stop, is_rest=False)
            # Doubling keeps one huge record from being copied again for each block of it.
            more = self._read(BLOCK_BYTES + (len(self.rest) if layout.max_record_bytes == NEVER else 0))
            if not more:
                return
            self.rest += more
            if len(self.rest) > layout.max_record_bytes and not layout.cut(self.rest[:MAX_LINE_BYTES]):
                raise too_long(layout.origin, self._line)

    def take_rest(self) -> Iterator[Block]:
        if self.rest:
            yield self._take(len(self.rest), is_rest=True)

    def to_the_end(self) -> Iterator[Block]:
        yield from self
        yield from self.take_rest()


class NotYet(Exception):
    """It takes time to tell what the rest of the file is."""

    def __init__(self, seconds: float, what: str | None = None, *, holds_back: bool = False) -> None:
        self.seconds, self.what, self.holds_back = seconds, what, holds_back
