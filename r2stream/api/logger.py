"""Logging predictions and labels from a web service, for one `r2stream run` to read."""

import atexit
import multiprocessing.util
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self
from weakref import WeakSet

from r2stream.api.log_channel import Channel
from r2stream.errors import log
from r2stream.io import load_connector
from r2stream.text.objects import to_json

_FLUSH_S = 10.0


class Logger:
    """Logs values as they are at the call, which is quick and never raises. Safe across threads and forks.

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
        targets = (os.fspath(predictions), os.fspath(labels))
        self._targets = [target if "://" in target else os.path.abspath(target) for target in targets]
        self._max_queued = max_queued
        self._kafka = kafka or {}
        self._is_closed = False
        # Loaded here, because a fork in the middle of the writer's first import would hang the child's.
        for target in self._targets:
            load_connector("sink", target)
        self._start()
        _loggers.add(self)

    def _start(self) -> None:
        """In a forked child this also lets go of the parent's queue and sinks, which the parent still has."""
        self._channels = [Channel(target, self._kafka) for target in self._targets]
        _channels.update(self._channels)
        self._refused = 0
        # A signal handler may log, too.
        self._counting = threading.RLock()

    def _log(self, channel: Channel, record: dict[str, Any]) -> None:
        if len(channel) < self._max_queued and not self._is_closed:
            with suppress(Exception):
                return channel.put(to_json(record).encode())
        with self._counting:
            self._refused += 1
            refused = self._refused
        if refused.bit_count() == 1:
            log.warning("r2stream has dropped %d records", refused)

    def log_prediction(self, id: Any, y_pred: Any, ts: Any = None, **fields: Any) -> None:
        """`ts` defaults to now. `fields` can be used with --by and --weight."""
        record = {"id": id, "ts": time.time() if ts is None else ts, "y_pred": y_pred}
        self._log(self._channels[0], record | fields)

    def log_label(self, id: Any, y_true: Any, ts: Any = None, **fields: Any) -> None:
        record = {"id": id, "ts": time.time() if ts is None else ts, "y_true": y_true}
        self._log(self._channels[1], record | fields)

    @property
    def dropped(self) -> int:
        """This process's records that met a full queue, could not be encoded or sent, or were left at `close`."""
        return self._refused + sum(channel.dropped for channel in self._channels)

    def close(self) -> None:
        """Write what is queued, as a normal exit of the process does."""
        self._is_closed = True
        _flush(self._channels)
        for channel in self._channels:
            _channels.discard(channel)
            channel.close()

    def __repr__(self) -> str:
        return f"<{'closed ' * self._is_closed}Logger({', '.join(map(repr, self._targets))}): {self.dropped:,} dropped>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_loggers: WeakSet[Logger] = WeakSet()
# A channel with records to write is kept alive by its thread, even if its logger is not.
_channels: WeakSet[Channel] = WeakSet()


def _flush(channels: list[Channel]) -> None:
    deadline_s = time.monotonic() + _FLUSH_S
    for channel in channels:
        channel.flush(deadline_s)
    if unsent := sum(map(len, channels)):
        log.warning("r2stream could not write its last %d records", unsent)


def _restart_all() -> None:
    _channels.clear()
    for logger in _loggers:
        if not logger._is_closed:
            logger._start()


@atexit.register
def _flush_all() -> None:
    _flush(list(_channels))


def _flush_when_a_worker_exits(_: object = None) -> None:
    """A multiprocessing worker skips `atexit`. It runs these, having first dropped those of its parent."""
    multiprocessing.util.Finalize(None, _flush_worker, exitpriority=-100)


def _flush_worker() -> None:
    if multiprocessing.parent_process():
        _flush_all()


_flush_when_a_worker_exits()
multiprocessing.util.register_after_fork(_loggers, _flush_when_a_worker_exits)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)
