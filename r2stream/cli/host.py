"""What a run needs of its process: signals, the terminal and the server."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

from r2stream.cli.reporting import progress_bar
from r2stream.cli.request import Request
from r2stream.run.feeds import Feeds
from r2stream.run.job import Job


@contextmanager
def on_stop_signals(stop: Callable[[], None]) -> Iterator[None]:
    """A second signal ends the process at once, which loses nothing that was committed."""

    def handle(number: int, _frame: Any) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def wait_for_stop_signal(
    within: AbstractContextManager[object] | None = None, goes_on: Callable[[], bool] = lambda: True
) -> bool:
    """Returns whether one came. `within` is entered once it would be caught, and `goes_on` is asked meanwhile."""
    signals: list[bool] = []
    with on_stop_signals(lambda: signals.append(True)), within or nullcontext():
        while not signals and goes_on():
            time.sleep(0.2)
    return bool(signals)


class Host(Protocol):
    # How many monitors the process has.
    peers: int = 1

    def serving(self, job: Job, state: Path) -> AbstractContextManager[object]: ...

    def running(self, job: Job, feeds: Feeds) -> AbstractContextManager[Callable[[], None]]:
        """It stops the feeds when told to. It yields what to call before results are printed."""

    def has_turned(self) -> None:
        return

    def linger(self) -> None:
        """The input has ended, and the page is still wanted."""


class Alone(Host):
    def __init__(self, request: Request) -> None:
        self._request = request

    def serving(self, job: Job, state: Path) -> AbstractContextManager[object]:
        from r2stream.serve.monitors import Served
        from r2stream.serve.server import Server

        request = self._request
        assert request.serve
        return Server(
            [Served(state, job.settings.name)], request.serve, request.token, no_token=request.no_token
        )

    @contextmanager
    def running(self, job: Job, feeds: Feeds) -> Iterator[Callable[[], None]]:
        with on_stop_signals(feeds.stop), progress_bar(job, feeds) as end_progress:
            yield end_progress

    def linger(self) -> None:
        wait_for_stop_signal()
