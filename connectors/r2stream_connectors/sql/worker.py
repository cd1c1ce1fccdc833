"""One database's thread: it polls, waits, and tries again. The driver's calls block, and must not block the run."""

import queue
import threading
import time
from collections.abc import Generator
from contextlib import closing, suppress

from r2stream.errors import ConnectorError, log
from r2stream_connectors.sql.connection import Connection, QueryFailed, Unavailable
from r2stream_connectors.sql.polling import Poller, Step, read_whole
from r2stream_connectors.sql.query import Request

POLL_S = 1.0
# A restart or a failover is no trouble yet.
GRACE_S = 15.0
# A sort without an index can rightly take long.
SILENCE_S = 120.0
# For a run that is meant to end.
GIVE_UP_S = 120.0
_MAX_RETRY_S = 10.0
# A slow query is run less often, so that it takes about a fifth of the time.
_REST_FACTOR, _MAX_REST_S = 4, 60.0

# A worker's last word is its failure, or else StopIteration.
type News = tuple[Worker, Step | BaseException]


class Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection, self.name = connection, connection.name
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._poller: Poller | None = None
        # Why the polls fail, and since when.
        self._failure: tuple[str, float] | None = None
        self._has_polled = False

    def start(
        self, request: Request, poller: Poller | None, news: queue.Queue[News], *, follow: bool
    ) -> None:
        """Without a `poller`, the whole query is read once."""
        self._poller = poller
        steps = self._polled(poller, follow=follow) if poller else read_whole(self._connection, request)
        self._thread = threading.Thread(
            target=self._run, args=(steps, news), name="r2stream-sql", daemon=True
        )
        self._thread.start()

    def _run(self, steps: Generator[Step], news: queue.Queue[News]) -> None:
        def tell(item: Step | BaseException) -> None:
            while not self._stop.is_set():
                with suppress(queue.Full):
                    return news.put((self, item), timeout=0.2)
            return None

        try:
            with closing(self._connection), closing(steps):
                for step in steps:
                    tell(step)
                    if self._stop.is_set():
                        return
            tell(StopIteration())
        except BaseException as error:
            tell(error)

    def _polled(self, poller: Poller, *, follow: bool) -> Generator[Step]:
        last_cost_s = 0.0
        while not self._stop.is_set():
            before_s = self._connection.busy_s
            try:
                for step in poller.poll(self._stop):
                    self._note_success()
                    yield step
            except (Unavailable, QueryFailed) as error:
                self._stop.wait(self._note_failure(error, follow=follow))
                continue
            self._has_polled = True
            if not follow:
                if poller.trouble:
                    raise ConnectorError(poller.trouble)
                return
            # One slow poll is a backlog, and two are a slow query.
            cost_s = self._connection.busy_s - before_s
            self._stop.wait(min(max(POLL_S, _REST_FACTOR * min(cost_s, last_cost_s)), _MAX_REST_S))
            last_cost_s = cost_s

    def _note_success(self) -> None:
        if self._failure and time.monotonic() >= self._failure[1] + GRACE_S:
            log.warning("%s can be read again", self.name)
        self._failure = None

    def _note_failure(self, error: Unavailable | QueryFailed, *, follow: bool) -> float:
        """Returns how long to wait. A query that has never worked is wrong; one that has may be mended."""
        if isinstance(error, QueryFailed) and not self._has_polled:
            raise error
        since_s = self._failure[1] if self._failure else time.monotonic()
        self._failure = f"{error}; trying again", since_s
        if (failing_s := time.monotonic() - since_s) > GIVE_UP_S and not follow:
            raise error
        return min(max(POLL_S, failing_s / 4), _MAX_RETRY_S)

    @property
    def is_in_doubt(self) -> bool:
        """Whether there may be rows that it has not been able to ask for."""
        return bool(self._failure or self.trouble) or self._connection.waited_s > GRACE_S

    @property
    def trouble(self) -> str | None:
        if (failure := self._failure) and time.monotonic() >= failure[1] + GRACE_S:
            return failure[0]
        if self._connection.waited_s > SILENCE_S:
            advice = "If it is up, give the cursor column an index"
            return f"{self.name} has not answered the query for {SILENCE_S:.0f} seconds. {advice}"
        return self._poller.trouble if self._poller else None

    @property
    def notice(self) -> str | None:
        return self._poller.notice if self._poller else None

    def close(self) -> None:
        self._stop.set()
        if self._thread is None:
            self._connection.close()
        elif self._thread.is_alive():
            # The server would go on with the query. Cancelling blocks too, if the network is down.
            threading.Thread(target=self._connection.cancel, daemon=True).start()
            self._thread.join(timeout=2)
