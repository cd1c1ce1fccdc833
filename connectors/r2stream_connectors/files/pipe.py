"""Standard input and named pipes."""

import io
import queue
import threading
import time
from contextlib import suppress
from typing import Any

# A pipe that has kept its reader waiting this long in all is a live one.
_LIVE_AFTER_S = 0.3
_BUSY_GAP_S = 0.002
_GATHER_S = 0.05
# So is one that keeps bringing less than this in that time: about 20,000 rows a second.
_TRICKLE_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 18


class Pipe(io.RawIOBase):
    """Each read returns what arrives within a moment of its first byte.

    A thread does the reading, since only POSIX can wait on a pipe with a timeout.
    """

    def __init__(self, path: str) -> None:
        self._chunks: queue.Queue[bytes | OSError] = queue.Queue(32)
        self._left = memoryview(b"")
        self._waited_s = 0.0
        self._waiting_since_s: float | None = None
        self._has_spoken = self._has_ended = False
        self._short_reads = 0
        threading.Thread(target=self._pull, args=(path,), name="r2stream-pipe", daemon=True).start()

    def _pull(self, path: str) -> None:
        try:
            with open(0 if path == "-" else path, "rb", 0, closefd=path != "-") as file:
                while not self.closed and (chunk := self._wait_for(file)):
                    self._put(chunk)
            self._put(b"")
        except OSError as error:
            self._put(error)

    def _wait_for(self, file: io.FileIO) -> bytes:
        started_s = time.monotonic()
        chunk = file.read(_CHUNK_BYTES)
        while chunk is None:  # Another process has made the pipe non-blocking.
            time.sleep(_GATHER_S if time.monotonic() > started_s + _GATHER_S else _BUSY_GAP_S)
            chunk = file.read(_CHUNK_BYTES)
        return chunk

    def _put(self, item: bytes | OSError) -> None:
        while not self.closed:
            with suppress(queue.Full):
                return self._chunks.put(item, timeout=1)

    @property
    def is_live(self) -> bool:
        since_s = self._waiting_since_s
        waited_s = self._waited_s + (0.0 if since_s is None else time.monotonic() - since_s)
        return waited_s > _LIVE_AFTER_S or self._short_reads > _LIVE_AFTER_S / _GATHER_S

    def readable(self) -> bool:
        return True

    def _refill(self, timeout_s: float | None) -> bool:
        started_s = time.monotonic()
        self._waiting_since_s = started_s if self._has_spoken else None
        try:
            chunk = self._chunks.get(timeout=timeout_s)
        except queue.Empty:
            chunk = None
        gap_s = time.monotonic() - started_s
        # A writer that is merely busy, like a decompressor, leaves short gaps and then a full pipe.
        is_full = isinstance(chunk, bytes) and len(chunk) >= 1 << 15
        is_busy = gap_s < (_GATHER_S if is_full else _BUSY_GAP_S)
        self._waited_s += gap_s if self._has_spoken and not is_busy else 0.0
        self._waiting_since_s = None
        if isinstance(chunk, OSError):
            raise chunk
        self._left, self._has_ended = memoryview(chunk or b""), chunk == b""
        return bool(chunk)

    def readinto(self, buffer: Any) -> int:
        view, filled, deadline_s = memoryview(buffer), 0, None
        while filled < len(view) and not self._has_ended:
            if not (self._left or self._refill(deadline_s and max(deadline_s - time.monotonic(), 0))):
                break
            count = min(len(self._left), len(view) - filled)
            view[filled : filled + count], self._left = self._left[:count], self._left[count:]
            filled, self._has_spoken = filled + count, True
            deadline_s = deadline_s or time.monotonic() + _GATHER_S
            if time.monotonic() > deadline_s:
                break
        self._short_reads += 0 < filled < _TRICKLE_BYTES
        return filled
