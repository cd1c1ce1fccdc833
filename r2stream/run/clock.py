"""Time and threads: all of a job that is not determined by its input. A simulation hands it others."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from r2stream.io import Piece
from r2stream.jit.threads import WORKERS, pool
from r2stream.rows.reducer import Prepared
from r2stream.text.times import now_us

Read = Callable[[threading.Event], Iterator[Piece]]
Prepare = Callable[[Piece], list[Prepared]]


# Where jobs share a process, a source that has caught up rests so long for each other one, up to the most.
_REST_PER_PEER_S, _MAX_REST_S = 0.1, 3.0


class _Stop(threading.Event):
    """Sources pause by waiting on it, so it can make their pauses longer."""

    least_s = 0.0

    def wait(self, timeout: float | None = None) -> bool:
        return super().wait(timeout and max(timeout, self.least_s))


class ReadAhead:
    """One source, read on its own thread and prepared on the pool, with its pieces kept in order."""

    def __init__(self, read: Read, prepare: Prepare, wake: threading.Event, rest_s: float) -> None:
        self._wake, self._stop, self._rest_s = wake, _Stop(), rest_s
        # None ends the source, and an exception ends it badly.
        self._queue: queue.Queue[tuple[Piece, Future[list[Prepared]] | None] | BaseException | None]
        self._queue = queue.Queue(WORKERS)
        self._thread = threading.Thread(
            target=self._read, args=(read, prepare), name="r2stream-feed", daemon=True, context=copy_context()
        )
        self._thread.start()

    def _read(self, read: Read, prepare: Prepare) -> None:
        try:
            # No name here holds the last piece, which may be large and the last for long.
            for _ in map(partial(self._hand_over, prepare), read(self._stop)):
                if self._stop.is_set():
                    return
            self._put(None)
        except BaseException as error:
            self._put(error)

    def _hand_over(self, prepare: Prepare, piece: Piece) -> None:
        work = pool().submit(copy_context().run, prepare, piece) if piece.decode else None
        self._stop.least_s = 0.0 if any(piece.backlog.values()) else self._rest_s
        self._put((piece, work))
        if work and piece.leads and not self._stop.is_set():
            work.result()

    def _put(self, item: Any) -> None:
        while not self._stop.is_set():
            with suppress(queue.Full):
                self._queue.put(item, timeout=0.2)
                self._wake.set()
                return

    @property
    def is_ready(self) -> bool:
        return not self._queue.empty()

    def take(self) -> tuple[Piece, list[Prepared]] | None:
        """None once the source has ended."""
        item = self._queue.get()
        if isinstance(item, BaseException):
            raise item
        return item and (item[0], item[1].result() if item[1] else list(item[0].prepared))

    def stop(self) -> None:
        self._stop.set()
        self._thread.join(timeout=2)  # It may be blocked on a pipe for good.


class Clock:
    now_us = staticmethod(now_us)
    steady_s = staticmethod(time.monotonic)
    # Of the calling thread.
    busy_s = staticmethod(time.thread_time)
    wait = staticmethod(threading.Event.wait)
    # How many jobs share the process. Quiet ones take longer rests, the more of them there are.
    peers = 1

    def __init__(self, peers: int = 1) -> None:
        self.peers = peers

    @property
    def rest_s(self) -> float:
        return min(_REST_PER_PEER_S * (self.peers - 1), _MAX_REST_S)

    def read_ahead(self, read: Read, prepare: Prepare, wake: threading.Event) -> ReadAhead:
        return ReadAhead(read, prepare, wake, self.rest_s)
