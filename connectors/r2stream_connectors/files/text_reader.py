"""Cutting a text stream into blocks of whole records."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from r2stream.engine.batch import Batch, Wanted
from r2stream.errors import InputError
from r2stream_connectors.files.layouts import Layout, find_layout

BLOCK_BYTES = 1 << 22
MAX_LINE_BYTES = 16 << 20


class Block(NamedTuple):
    # None for the lines down to the header.
    decode: Callable[[], Batch] | None
    data: memoryview
    lines: int


def _too_long(origin: str, line: int) -> InputError:
    return InputError(
        f"{origin} line {line + 1} is longer than {MAX_LINE_BYTES >> 20} MiB. Is it CSV or JSON Lines?"
    )


def read_layout(
    read: Callable[[int], bytes], origin: str, wanted: Wanted, *, may_grow: bool
) -> tuple[Layout | None, bytes]:
    """Also returns the bytes that it took to tell. There is no layout while the stream has no header."""
    head = b""
    while True:
        more = read(BLOCK_BYTES)
        head += more
        layout = find_layout(head, origin, wanted, is_whole=not (more or may_grow))
        if layout or not more:
            return layout, head
        if len(head) > MAX_LINE_BYTES:
            raise _too_long(origin, head.count(b"\n"))


def read_blocks(
    read: Callable[[int], bytes],
    layout: Layout,
    origin: str,
    pending: bytes,
    line: int,
    is_finished: Callable[[bytes], bool],
) -> Iterator[Block]:
    """From `line`, where `pending` starts. `is_finished` judges a last line that has no line break."""
    newline, at_end = bytes([layout.newline]), False
    if line == 0 and layout.header_bytes:
        yield Block(None, memoryview(pending)[: layout.header_bytes], layout.header_lines)
        pending, line = pending[layout.header_bytes :], layout.header_lines
    while True:
        stop = pending.rfind(newline) + 1
        if pending.find(newline, 0, MAX_LINE_BYTES + 1) < 0 and len(pending) > MAX_LINE_BYTES:
            raise _too_long(origin, line)
        if not at_end:
            stop = layout.whole_records(pending, stop) if stop else 0
        else:
            stop = len(pending) if is_finished(pending) else layout.whole_records(pending, stop)
        if stop:
            data = np.frombuffer(pending, np.uint8, stop)
            lines = int(np.count_nonzero(data == layout.newline))
            yield Block(partial(layout.decode, data, line, lines), memoryview(pending)[:stop], lines)
            line += lines
        if at_end:
            return
        more = read(BLOCK_BYTES)
        pending, at_end = pending[stop:] + more, not more
