"""One source, read on its own thread and decoded on the pool, with its pieces kept in order."""

import queue
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from r2stream.engine.core import Engine, Prepared
from r2stream.io.connectors import Piece, Source
from r2stream.jit.threads import WORKERS, pool
from r2stream.run.judge import Judge

_STARTING = {"starting": 0}


class Feed:
    def __init__(self, engine: Engine, side: str, source: Source, wake: threading.Event) -> None:
        self.side, self.source = side, source
        self.fields = engine.fields(side, is_timed=source.is_timed)
        self._reader = Judge(engine, self.fields, is_timed=source.is_timed)
        self.floor_us: int | None = None
        self.backlog: Mapping[str, int] = _STARTING
        self.troubles: Mapping[str, str] = {}
        self.is_done = False
        self._engine, self._wake = engine, wake
        self._stop = threading.Event()
        # None ends the source, and an exception ends it badly.
        self._queue: queue.Queue[tuple[Piece, Future[list[Prepared]] | None] | BaseException | None] = (
            queue.Queue(WORKERS)
        )
        self._thread: threading.Thread | None = None

    def start(self, positions: Mapping[str, Any] | None) -> None:
        self._thread = threading.Thread(
            target=self._read, args=(positions,), name="r2stream-feed", daemon=True
        )
        self._thread.start()

    def _read(self, positions: Mapping[str, Any] | None) -> None:
        try:
            for piece in self.source.read(self._reader, positions, self._stop):
                job = pool().submit(self._prepare, piece) if piece.decode else None
                self._put((piece, job))
                if self._stop.is_set():
                    return
                if job and piece.leads:
                    job.result()
            self._put(None)
        except BaseException as error:
            self._put(error)

    def _prepare(self, piece: Piece) -> list[Prepared]:
        assert piece.decode
        return [self._engine.prepare(self.fields, batch, may_overflow=True) for batch in piece.decode()]

    def _put(self, item: Any) -> None:
        while not self._stop.is_set():
            with suppress(queue.Full):
                self._queue.put(item, timeout=0.2)
                self._wake.set()
                return

    @property
    def is_ready(self) -> bool:
        return not self._queue.empty()

    @property
    def is_starting(self) -> bool:
        return self.backlog is _STARTING

    @property
    def is_behind(self) -> bool:
        return self.is_starting or any(self.backlog.values())

    @property
    def is_catching_up(self) -> bool:
        """Whether records are known to be on their way."""
        return self.is_behind and not self.troubles

    def take(self) -> tuple[Piece, list[Prepared]]:
        item = self._queue.get()
        if isinstance(item, BaseException):
            raise item
        self.is_done = item is None
        piece, job = item or (Piece(), None)
        self.backlog, self.troubles, self.floor_us = piece.backlog, piece.troubles, piece.floor_us
        return piece, job.result() if job else list(piece.prepared)

    def stop(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join(timeout=2)  # It may be blocked on a pipe for good.
