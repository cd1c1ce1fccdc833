"""One of a team's monitors, on its own thread. It says so if it hangs or fails, and after a failure is tried again."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path

from r2stream.alerts.failures import FailureAlert
from r2stream.cli.console import speaker
from r2stream.cli.host import Host
from r2stream.cli.request import Request
from r2stream.cli.run import run_monitor
from r2stream.errors import GateFailed, R2StreamError, log, without_secrets
from r2stream.io import load_connector
from r2stream.run.feeds import Feeds
from r2stream.run.job import Job
from r2stream.serve.monitors import Served

_FIRST_PAUSE_S, _MAX_PAUSE_S = 2.0, 300.0
# After a restart: when the page stops saying that it has failed, and at the least when the alert ends.
_RUNNING_S, _MENDED_S = 2.0, 10.0
_FORGIVEN_S = 3600.0
# A running monitor takes a turn every few seconds, however quiet its sources are.
_HUNG_S = 300.0


def _is_meant_to_go_on(request: Request) -> bool:
    with suppress(R2StreamError):
        is_endless = any(load_connector("source", url).is_endless for url in request.sources + request.labels)
        return bool(is_endless or request.options.get("follow")) and not request.options.get("drain")
    return False


class Member(Host):
    def __init__(self, request: Request, peers: int) -> None:
        assert request.settings.name
        self._request, self.name, self._stop = request, request.settings.name, threading.Event()
        self.peers, self.served = peers, Served(request.state or "", self.name, is_starting=True)
        self.error: Exception | None = None
        self._feeds: Feeds | None = None
        self._started_s, self._pause_s = 0.0, 0.0
        # When its run began, or last took a turn. None between runs.
        self._alive_s: float | None = None
        self._is_hung = False
        self._alert = FailureAlert(self.name, request.state, request.alerts, request.options)
        self.thread = threading.Thread(target=self._keep_running, name=f"r2stream-{self.name}", daemon=True)

    def serving(self, job: Job, state: Path) -> AbstractContextManager[object]:
        self.served.is_starting = False
        return nullcontext()

    @contextmanager
    def running(self, job: Job, feeds: Feeds) -> Iterator[Callable[[], None]]:
        self._feeds, self._started_s = feeds, time.monotonic()
        if self._stop.is_set():
            feeds.stop()
        try:
            yield lambda: None
        finally:
            self._feeds = None

    def has_turned(self) -> None:
        self._alive_s = now_s = time.monotonic()
        if self._is_hung:
            self._started_s, self._is_hung = now_s, False
        ran_s = now_s - self._started_s
        if ran_s > _RUNNING_S:
            self.served.failure = None
        # One that keeps failing must not page each time.
        if ran_s > max(_MENDED_S, 2 * self._pause_s):
            self._alert.resolve()
        if ran_s > _FORGIVEN_S:
            self._pause_s = 0.0

    def linger(self) -> None:
        """The team's server outlasts it."""

    def look_for_hang(self) -> None:
        """From another thread. A thread cannot be ended, so it is only told of."""
        alive_s = self._alive_s
        if alive_s and not self._is_hung and time.monotonic() > alive_s + _HUNG_S:
            self._is_hung = True
            self.served.failure = f"it hangs: it has not committed for {_HUNG_S / 60:.0f} minutes"
            self._alert.fire(self.served.failure)

    def join(self) -> None:
        """One that hangs must not keep the process from ending. What it has committed is safe."""
        while self.thread.is_alive() and not self._is_hung:
            self.thread.join(1.0)
            self.look_for_hang()

    def stop(self) -> None:
        self._stop.set()
        if feeds := self._feeds:
            feeds.stop()

    def _keep_running(self) -> None:
        speaker.set(self.name)
        with closing(self._alert):
            while not self._run_once() and not self._stop.wait(self._pause_s):
                pass

    def _run_once(self) -> bool:
        """Returns whether that is the end of it."""
        self._alive_s = time.monotonic()
        try:
            run_monitor(self._request, self)
        except Exception as error:
            return self._fail(error)
        finally:
            self._alive_s, self._is_hung = None, False
        self.error = self.served.failure = None
        if not self._stop.is_set():
            self._alert.resolve()
        return True

    def _fail(self, error: Exception) -> bool:
        request = self._request
        why = without_secrets(str(error) if isinstance(error, R2StreamError | OSError) else repr(error))
        if why != self.served.failure:
            log.error("error: %s", why)
        self.error, self.served.failure = error, why
        self._pause_s = min(max(2 * self._pause_s, _FIRST_PAUSE_S), _MAX_PAUSE_S)
        if not (isinstance(error, GateFailed) or self._stop.is_set()):
            self._alert.fire(why)
        return not _is_meant_to_go_on(request)
