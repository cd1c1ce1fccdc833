"""Reading the state for many clients without slowing the monitor that shares the process."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from r2stream.query.history import History
from r2stream.rows.segments import Segments
from r2stream.store.database import Database, StatePath

# Refreshing answers that are already held may take this share of one core.
_REFRESH_SHARE = 0.04
_BURST_S = 0.1
_MAX_STALE_S = 15.0
_MAX_ANSWERS = 200


class _Answer(NamedTuple):
    body: bytes
    version: int
    made_s: float


class Answers:
    def __init__(self, state: StatePath) -> None:
        self._database = Database(state, write=False)
        self._lock = threading.Lock()
        self._segments: Segments | None = None
        self._held: OrderedDict[str, _Answer] = OrderedDict()
        self._paid_until_s = 0.0

    def get(self, question: str, answer: Callable[[History], bytes]) -> bytes:
        with self._lock, self._database.transaction():
            version = self._database.sql.execute("PRAGMA data_version").fetchone()[0]
            started_s = time.monotonic()
            held = self._held.get(question)
            if held:
                is_over_budget = self._paid_until_s > started_s + _BURST_S / _REFRESH_SHARE
                fresh_s = _MAX_STALE_S if is_over_budget else 1.0 if held.version == version else 0.0
                if started_s - held.made_s < fresh_s:
                    return held.body
            history, cpu_s = History(self._database, self._segments), time.thread_time()
            # Until something is counted, the file's settings may still change.
            self._segments = history.segments if history.panes.extent() else None
            self._held[question] = _Answer(answer(history), version, started_s)
            self._held.move_to_end(question)
            if len(self._held) > _MAX_ANSWERS:
                self._held.popitem(last=False)
            if held:
                cost_s = (time.thread_time() - cpu_s) / _REFRESH_SHARE
                self._paid_until_s = max(self._paid_until_s, started_s) + cost_s
            return self._held[question].body

    def check(self) -> None:
        """Raises if the state cannot be read."""
        with self._lock:
            self._database.load()

    def close(self) -> None:
        with self._lock:
            self._database.close()
