"""Reading a state for many clients without slowing the monitors that share the process."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, cast

from r2stream.query.history import History
from r2stream.rows.segments import Segments
from r2stream.store.database import Database, StatePath

# Refreshing answers that are already held may take this share of one core.
_REFRESH_SHARE = 0.04
_BURST_S = 0.1
_MAX_STALE_S = 15.0
_MAX_ANSWERS = 200


class Budget:
    """One for each server, however many monitors it has."""

    def __init__(self) -> None:
        self._paid_until_s = 0.0

    @property
    def is_spent(self) -> bool:
        return self._paid_until_s > time.monotonic() + _BURST_S / _REFRESH_SHARE

    def spend(self, cpu_s: float) -> None:
        """The debt is bounded, or answers would stay old long after the load had gone."""
        now_s = time.monotonic()
        self._paid_until_s = min(
            max(self._paid_until_s, now_s) + cpu_s / _REFRESH_SHARE, now_s + 2 * _MAX_STALE_S
        )


class _Answer(NamedTuple):
    body: Any
    version: int
    made_s: float


class Answers:
    """The file is opened when it is first asked for, and again if another takes its place."""

    def __init__(self, state: StatePath, budget: Budget) -> None:
        self._state, self._budget = state, budget
        self._lock = threading.RLock()
        self._database: Database | None = None
        self._inode: int | None = None
        self._segments: Segments | None = None
        self._held: OrderedDict[str, _Answer] = OrderedDict()

    def _opened(self) -> Database:
        inode = None
        with suppress(OSError):  # Opening it says why.
            inode = os.stat(self._state).st_ino
        if self._database is None or inode != self._inode:
            self.close()
            self._database, self._inode = Database(self._state, write=False), inode
            # Each commit empties this cache anyway, and a server may have many states.
            self._database.sql.execute("PRAGMA cache_size = -128")
        return self._database

    def get[T](self, question: str, answer: Callable[[History], T]) -> T:
        with self._lock, (database := self._opened()).transaction():
            version = database.sql.execute("PRAGMA data_version").fetchone()[0]
            started_s = time.monotonic()
            held = self._held.get(question)
            if held:
                fresh_s = _MAX_STALE_S if self._budget.is_spent else 1.0 if held.version == version else 0.0
                if started_s - held.made_s < fresh_s:
                    return cast(T, held.body)
            cpu_s = time.thread_time()
            history = History(database, self._segments)
            # Until something is counted, the file's settings may still change.
            self._segments = history.segments if history.panes.extent() else None
            body = answer(history)
            self._held[question] = _Answer(body, version, started_s)
            self._held.move_to_end(question)
            while len(self._held) > _MAX_ANSWERS or next(iter(self._held.values())).made_s < started_s - 60:
                self._held.popitem(last=False)
            if held:
                self._budget.spend(time.thread_time() - cpu_s)
            return body

    def stored_name(self) -> str | None:
        """Raises if the state cannot be read."""
        with self._lock:
            return cast(str | None, (self._opened().load().settings or {}).get("name"))

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
            self._database = self._segments = None
            self._held.clear()
