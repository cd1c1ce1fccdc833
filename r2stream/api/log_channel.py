"""One destination of a `Logger`: the records that wait for it, and the writing of them."""

import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

from r2stream.errors import log
from r2stream.io import Sink, open_sink, scheme_of

_SEND_S = 0.1
_RETRY_S = 1.0
# After a write this slow, callers leave the writing to a thread until one is quick again.
_SLOW_S = 0.5
_BATCH_RECORDS = 2000


class _Folder:
    """A file of this process's own, which only ever ends in a whole line."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder.removeprefix("file://"))
        self._file: FileIO | None = None

    def _open(self) -> FileIO:
        with suppress(OSError):  # The file may have been cleared away as an old log.
            if self._file and os.fstat(self._file.fileno()).st_nlink:
                return self._file
        self.close()
        self._folder.mkdir(parents=True, exist_ok=True)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{uuid.uuid4().hex[:8]}.jsonl"
        self._file = FileIO(self._folder / name, "a")
        return self._file

    def send(self, records: list[bytes]) -> None:
        """Removes from `records` those that were written, also if it raises."""
        file = self._open()
        data = b"\n".join(records) + b"\n"
        written = 0
        try:
            while written < len(data):
                written += file.write(data[written:])
        except OSError:
            del records[: data.count(b"\n", 0, written)]
            # The file stays in use unless it is left torn, so that a full disk gains no empty ones.
            self._file = None
            file.truncate(os.fstat(file.fileno()).st_size - (written - data.rfind(b"\n", 0, written) - 1))
            self._file = file
            raise
        records.clear()

    def close(self) -> None:
        file = self._file
        self._file = None
        if file:
            with suppress(OSError):
                file.close()

    __del__ = close


class _Remote:
    def __init__(self, url: str, kafka: Mapping[str, Any]) -> None:
        self._url = url
        self._options = {"kafka": kafka}
        self._sink: Sink | None = None
        # Records that the sink will never take, such as those too large for a topic.
        self.dropped = 0

    def send(self, records: list[bytes]) -> None:
        """After a failure all are sent again, which is safe: the join counts a repeat once."""
        try:
            if not self._sink:
                self._sink = open_sink(self._url, self._options)
                self._sink.start(continuous=True)
            before = getattr(self._sink, "dropped", 0)
            self._sink.publish([(None, record) for record in records])
            self._sink.flush()
            self.dropped += getattr(self._sink, "dropped", 0) - before
        except Exception:
            self.close()
            raise
        records.clear()

    def close(self) -> None:
        sink = self._sink
        self._sink = None
        if sink:
            with suppress(Exception):
                sink.close(complete=True)


class Channel:
    """The caller itself writes to a healthy folder, since a process may end with no chance to flush.

    A thread, started when first needed, writes to anything else. No caller waits for another.
    """

    def __init__(self, target: str, kafka: Mapping[str, Any]) -> None:
        self._is_local = scheme_of(target) == "file"
        self._outlet = _Folder(target) if self._is_local else _Remote(target, kafka)
        self._is_direct = self._is_local
        self._queue: deque[bytes] = deque()
        self._unsent: list[bytes] = []
        self._sending = threading.Lock()
        self._has_writer = threading.Lock()
        # Attempts in a row that failed.
        self._failures = 0
        self._retry_at_s = 0.0
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._queue) + len(self._unsent)

    @property
    def dropped(self) -> int:
        refused = self._outlet.dropped if isinstance(self._outlet, _Remote) else 0
        return refused + (len(self) if self._is_closed else 0)

    def put(self, record: bytes) -> None:
        self._queue.append(record)
        while self._is_direct and self._queue and self._send():
            pass
        if not self._is_direct and self._has_writer.acquire(blocking=False):
            try:
                threading.Thread(target=self._write, name="r2stream-logger", daemon=True).start()
            except RuntimeError:  # No thread can start now. The next call tries again.
                self._has_writer.release()

    def _send(self) -> bool:
        """One batch. Returns whether it went, which it does not while another thread is sending."""
        if not self._sending.acquire(blocking=False):
            return False
        try:
            while self._queue and len(self._unsent) < _BATCH_RECORDS:
                self._unsent.append(self._queue.popleft())
            began_s = time.monotonic()
            if self._unsent:
                self._outlet.send(self._unsent)
            self._is_direct = self._is_local and time.monotonic() - began_s < _SLOW_S
            self._failures = 0
        except Exception as error:
            self._is_direct = False
            self._retry_at_s = time.monotonic() + _RETRY_S
            self._failures += 1
            if self._failures == 1:
                log.warning("r2stream cannot log for now, and will keep trying: %s", error)
            return False
        finally:
            self._sending.release()
        return True

    def _write(self) -> None:
        while not self._is_closed:
            time.sleep(_SEND_S)
            if not self._is_direct and time.monotonic() >= self._retry_at_s:
                while len(self) and not self._is_closed and self._send():
                    pass

    def flush(self, deadline_s: float) -> None:
        """Wait until all is written, or that has failed twice: the first time may be a stale connection."""
        give_up_at = self._failures + 2
        while len(self) and self._failures < give_up_at and time.monotonic() < deadline_s:
            self._retry_at_s = 0.0
            if self._is_direct or not self._has_writer.locked():
                self._send()
            time.sleep(0.005)

    def close(self) -> None:
        self._is_closed = True
        if self._sending.acquire(timeout=1.0):
            self._outlet.close()
            self._sending.release()
