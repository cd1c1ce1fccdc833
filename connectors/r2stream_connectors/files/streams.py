"""Opening a file or pipe as plain UTF-8 bytes, whatever it was compressed with."""

import codecs
import io
import os
import select
import time
from typing import Any

import pyarrow as pa

from r2stream.errors import InputError

MAGIC_BYTES = 10
_BUFFER_BYTES = 1 << 20
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4", b"BZh91AY": "bz2"}
_XZ = b"\xfd7zXZ\0"
_OFFICE = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# A pipe that has kept its reader waiting this long in all is a live one.
_LIVE_AFTER_S = 0.3
_BUSY_GAP_S = 0.002
_GATHER_S = 0.05
# So is one that keeps bringing less than this in that time: about 20,000 rows a second.
_TRICKLE_BYTES = 1 << 16


class Pipe(io.RawIOBase):
    """Each read returns what arrives within a moment of its first byte."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._waited_s = 0.0
        self._waiting_since_s: float | None = None
        self._has_spoken = False
        self._short_reads = 0

    @property
    def is_live(self) -> bool:
        since_s = self._waiting_since_s
        waited_s = self._waited_s + (0.0 if since_s is None else time.monotonic() - since_s)
        return waited_s > _LIVE_AFTER_S or self._short_reads > _LIVE_AFTER_S / _GATHER_S

    def readable(self) -> bool:
        return True

    def _wait(self, timeout_s: float | None) -> bool:
        if select.select([self._descriptor], [], [], 0)[0]:
            return True
        started_s = time.monotonic()
        self._waiting_since_s = started_s if self._has_spoken else None
        ready = select.select([self._descriptor], [], [], timeout_s)[0]
        # A writer that is merely busy, like a decompressor, leaves only the shortest of gaps.
        if self._has_spoken and (gap_s := time.monotonic() - started_s) > _BUSY_GAP_S:
            self._waited_s += gap_s
        self._waiting_since_s = None
        return bool(ready)

    def readinto(self, buffer: Any) -> int:
        view, filled, deadline_s = memoryview(buffer), 0, None
        while filled < len(view) and self._wait(deadline_s and max(deadline_s - time.monotonic(), 0)):
            count = os.readv(self._descriptor, [view[filled:]])
            filled, self._has_spoken = filled + count, True
            deadline_s = deadline_s or time.monotonic() + _GATHER_S
            if not count or time.monotonic() > deadline_s:
                break
        self._short_reads += 0 < filled < _TRICKLE_BYTES
        return filled


def unpacked(raw: io.BufferedReader, origin: str) -> io.BufferedReader:
    """`raw` itself if it is not compressed."""
    magic = raw.peek(MAGIC_BYTES)[:MAGIC_BYTES]
    if magic.startswith(_OFFICE):
        raise InputError(f"{origin} is a workbook or a zip archive. Save it as CSV, or unpack it")
    if magic.startswith(_XZ):
        import lzma

        return io.BufferedReader(lzma.LZMAFile(raw), _BUFFER_BYTES)
    magic = b"BZh9" + magic[4:] if magic.startswith(b"BZh") else magic
    codec = next((codec for start, codec in _CODECS.items() if magic.startswith(start)), None)
    return raw if codec is None else io.BufferedReader(pa.CompressedInputStream(raw, codec), _BUFFER_BYTES)


def in_utf8(stream: io.BufferedReader, encoding: str) -> io.BufferedReader:
    try:
        if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
            return stream
    except LookupError:
        raise InputError(f'unknown --encoding "{encoding}"') from None
    return io.BufferedReader(
        pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8"), _BUFFER_BYTES
    )
