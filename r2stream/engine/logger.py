"""Logging predictions and labels from a web service, for one `r2stream run` to read."""

import atexit
import json
import logging
import os
import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from r2stream.engine.connectors import Options, Sink, load_sink, open_sink, scheme_of

log = logging.getLogger("r2stream")

_FLUSH_S = 0.1
_RETRY_S = 1.0
_BATCH_RECORDS = 2000
_CLOSE_S = 10.0


def _plain(value: Any) -> Any:
    """numpy and tensor values as numbers; times, UUIDs and decimals as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


class _Channel:
    """One destination's queue, and its sink in this process."""

    def __init__(self, target: str, kafka: Mapping[str, Any]) -> None:
        self._target, self._kafka = target, kafka
        self.queue: deque[dict[str, Any]] = deque()
        self.unsent: list[tuple[bytes | None, bytes]] = []
        self.unencodable = 0
        self._sink: Sink | None = None
        self._retry_at_s = 0.0

    def _open(self) -> Sink:
        url = self._target
        if scheme_of(url) == "file":
            Path(url).mkdir(parents=True, exist_ok=True)
            url = str(
                Path(url, f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{uuid.uuid4().hex[:8]}.jsonl")
            )
        sink = open_sink(url, Options(kafka=self._kafka))
        sink.start(continuous=True)
        return sink

    def drain(self, *, is_last: bool) -> None:
        while (self.queue or self.unsent) and (is_last or time.monotonic() >= self._retry_at_s):
            while self.queue and len(self.unsent) < _BATCH_RECORDS:
                try:
                    self.unsent.append((None, json.dumps(self.queue.popleft(), default=_plain).encode()))
                except Exception:
                    self.unencodable += 1
            try:
                self._sink = self._sink or self._open()
                self._sink.publish(self.unsent)
                self._sink.flush()
            except Exception as error:
                # The batch is sent again, which is safe: the join counts a repeat once.
                if not self._retry_at_s:
                    log.warning("r2stream cannot log for now, and will keep trying: %s", error)
                self._retry_at_s = time.monotonic() + _RETRY_S
                self.close()
                return
            self.unsent, self._retry_at_s = [], 0.0

    def close(self) -> None:
        sink, self._sink = self._sink, None
        with suppress(Exception):
            if sink:
                sink.close(complete=True)


class Logger:
    """Queues records for a background thread, so logging never blocks or raises. Safe across threads and forks.

    `predictions` and `labels` are each a folder, in which every process writes its own file, or a
    kafka:// address. Records have the fields `id`, `ts`, and `y_pred` or `y_true`, plus any others given.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as logs, Logger(f"{logs}/predictions", f"{logs}/labels") as logger:
    ...     logger.log_prediction("order-1", 21.4, model="champion")
    ...     logger.log_label("order-1", 20.0)
    >>> logger.dropped
    0
    """

    def __init__(
        self,
        predictions: str | os.PathLike[str],
        labels: str | os.PathLike[str],
        *,
        max_queued: int = 100_000,
        kafka: Mapping[str, Any] | None = None,
    ) -> None:
        self._targets = [
            target if "://" in target else os.path.abspath(target)
            for target in (os.fspath(predictions), os.fspath(labels))
        ]
        self._max_queued, self._kafka = max_queued, kafka or {}
        self._is_closed = False
        # Loaded here, because a fork in the middle of the writer's first import would hang the child's.
        for target in self._targets:
            load_sink(target)
        self._start()
        _loggers.add(self)

    def _start(self) -> None:
        """In a forked child this also lets go of the parent's queue and sinks, which the parent still has."""
        self._channels = [_Channel(target, self._kafka) for target in self._targets]
        self._refused, self._counting = 0, threading.Lock()
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._write, name="r2stream-logger", daemon=True)
        self._writer.start()

    def _write(self) -> None:
        is_last, reported = False, 0
        while not is_last:
            is_last = self._closing.wait(_FLUSH_S)
            for channel in self._channels:
                channel.drain(is_last=is_last)
            if self.dropped > 2 * reported:
                reported = self.dropped
                log.warning("r2stream has dropped %d records", reported)
        for channel in self._channels:
            channel.close()

    def _log(self, channel: _Channel, record: dict[str, Any]) -> None:
        if len(channel.queue) < self._max_queued and not self._is_closed:
            channel.queue.append(record)
        else:
            with self._counting:
                self._refused += 1

    def log_prediction(self, id: Any, y_pred: Any, ts: Any = None, **fields: Any) -> None:
        """`ts` defaults to now. `fields` can be used with --by and --weight."""
        self._log(
            self._channels[0], {"id": id, "ts": time.time() if ts is None else ts, "y_pred": y_pred, **fields}
        )

    def log_label(self, id: Any, y_true: Any, ts: Any = None, **fields: Any) -> None:
        self._log(
            self._channels[1], {"id": id, "ts": time.time() if ts is None else ts, "y_true": y_true, **fields}
        )

    @property
    def dropped(self) -> int:
        """This process's records that met a full queue, could not be encoded, or were unsent at `close`."""
        unsent = (
            sum(len(channel.queue) + len(channel.unsent) for channel in self._channels)
            if self._is_closed
            else 0
        )
        return self._refused + unsent + sum(channel.unencodable for channel in self._channels)

    def close(self) -> None:
        """Write what is queued. Also runs when the process exits normally."""
        self._closing.set()
        self._writer.join(_CLOSE_S)
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_loggers: weakref.WeakSet[Logger] = weakref.WeakSet()


def _restart_all() -> None:
    for logger in _loggers:
        if not logger._is_closed:
            logger._start()


@atexit.register
def _close_all() -> None:
    for logger in list(_loggers):
        logger.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
