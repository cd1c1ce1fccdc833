"""Several monitors in one process, each on its own thread. One that fails says so, and is tried again."""

import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from r2stream.alerts.failures import FailureAlert
from r2stream.cli.console import say, speaker
from r2stream.cli.host import Host, on_stop_signals
from r2stream.cli.request import Request
from r2stream.cli.run import run_monitor
from r2stream.errors import GateFailed, InputError, R2StreamError, log, without_passwords
from r2stream.io import load_connector, without_secrets
from r2stream.jit.allocator import return_free_memory, return_large_blocks
from r2stream.run.feeds import Feeds
from r2stream.run.job import Job
from r2stream.serve.monitors import Served

_FIRST_PAUSE_S, _MAX_PAUSE_S = 2.0, 300.0
# After a restart: when the page stops saying that it has failed, and at the least when the alert ends.
_RUNNING_S, _MENDED_S = 2.0, 10.0
_FORGIVEN_S = 3600.0
_TICK_S, _TICKS_PER_TRIM = 0.2, 50


def _is_meant_to_go_on(request: Request) -> bool:
    with suppress(R2StreamError):
        is_endless = any(load_connector("source", url).is_endless for url in request.sources + request.labels)
        return bool(is_endless or request.options.get("follow")) and not request.options.get("drain")
    return False


class _Member(Host):
    def __init__(self, request: Request, peers: int, stop: threading.Event) -> None:
        assert request.settings.name
        self._request, self.name, self._stop = request, request.settings.name, stop
        self.peers, self.served = peers, Served(request.state or "", self.name, is_starting=True)
        self.error: Exception | None = None
        self._feeds: Feeds | None = None
        self._started_s, self._pause_s = 0.0, 0.0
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
        ran_s = time.monotonic() - self._started_s
        if ran_s > _RUNNING_S:
            self.served.failure = None
        # One that keeps failing must not page each time.
        if ran_s > max(_MENDED_S, 2 * self._pause_s):
            self._alert.resolve()
        if ran_s > _FORGIVEN_S:
            self._pause_s = 0.0

    def linger(self) -> None:
        """The team's server outlasts it."""

    def stop(self) -> None:
        if feeds := self._feeds:
            feeds.stop()

    def _keep_running(self) -> None:
        speaker.set(self.name)
        with closing(self._alert):
            while not self._run_once() and not self._stop.wait(self._pause_s):
                pass

    def _run_once(self) -> bool:
        """Returns whether that is the end of it."""
        try:
            run_monitor(self._request, self)
        except Exception as error:
            return self._fail(error)
        self.error = self.served.failure = None
        if not self._stop.is_set():
            self._alert.resolve()
        return True

    def _fail(self, error: Exception) -> bool:
        request = self._request
        why = without_passwords(str(error) if isinstance(error, R2StreamError | OSError) else repr(error))
        if why != self.served.failure:
            log.error("error: %s", why)
        self.error, self.served.failure = error, why
        self._pause_s = min(max(2 * self._pause_s, _FIRST_PAUSE_S), _MAX_PAUSE_S)
        if not (isinstance(error, GateFailed) or self._stop.is_set()):
            self._alert.fire(why)
        return not _is_meant_to_go_on(request)


def _checked(requests: Sequence[Request]) -> list[Request]:
    """No two may share a name or a file, and none reads what another writes."""
    files = [path for request in requests for path in request.options["own_files"]]
    claims = Counter(f'the name "{request.settings.name}"' for request in requests)
    claims.update(str(path.resolve()) for path in files if isinstance(path, Path))
    claims.update(f"the output {without_secrets(url)}" for request in requests for url in request.out)
    claims.update("standard input" for request in requests if "-" in request.sources + request.labels)
    for claim, times in claims.items():
        if times > 1:
            raise InputError(f"{times} monitors have {claim}. Give each its own, in its [[monitor]] table")
    for request in requests:
        if not (request.out or request.state or request.serve or request.alerts.are_on or request.fail_if):
            raise InputError(
                f'monitor "{request.settings.name}" would keep nothing. Give it a state or an out'
            )
    return [replace(request, options={**request.options, "own_files": tuple(files)}) for request in requests]


def _with_state(request: Request, folder: str, number: int) -> Request:
    """The server reads each from a file."""
    return replace(request, state=request.state or Path(folder, f"{number}.db"))


def run_team(requests: Sequence[Request]) -> None:
    requests, first, stop = _checked(requests), requests[0], threading.Event()
    return_large_blocks()
    with ExitStack() as stack:
        if first.serve:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="r2stream-"))
            requests = [_with_state(request, folder, number) for number, request in enumerate(requests)]
        signals: list[bool] = []
        stack.enter_context(on_stop_signals(lambda: signals.append(True)))
        members = [_Member(request, len(requests), stop) for request in requests]
        if first.serve:
            from r2stream.serve.server import Server

            served = [member.served for member in members]
            stack.enter_context(Server(served, first.serve, first.token, no_token=first.no_token))
        for member in members:
            member.thread.start()
        for tick in count():
            if signals or not (first.serve or any(member.thread.is_alive() for member in members)):
                break
            if tick % _TICKS_PER_TRIM == 0:  # Or each thread would keep what its largest backlog took.
                return_free_memory()
            time.sleep(_TICK_S)
        stop.set()
        for member in members:
            member.stop()
        for member in members:
            member.thread.join()
    _raise_for([member for member in members if member.served.failure], was_stopped=bool(signals))


def _raise_for(failed: Sequence[_Member], *, was_stopped: bool) -> None:
    if not failed:
        return
    said = f"these monitors failed: {', '.join(member.name for member in failed)}"
    if all(isinstance(member.error, GateFailed) for member in failed):
        raise GateFailed(said)
    if not was_stopped:
        raise R2StreamError(said)
    say(said)
