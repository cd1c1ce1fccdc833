"""Several monitors in one process."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from r2stream.cli.console import say
from r2stream.cli.host import wait_for_stop_signal
from r2stream.cli.member import Member
from r2stream.cli.request import Request
from r2stream.errors import GateFailed, InputError, R2StreamError, without_secrets
from r2stream.jit.allocator import return_free_memory, return_large_blocks

_TICKS_PER_TRIM = 50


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


@contextmanager
def _running(members: Sequence[Member], first: Request) -> Iterator[None]:
    with ExitStack() as stack:
        if first.serve:
            from r2stream.serve.server import Server

            served = [member.served for member in members]
            stack.enter_context(Server(served, first.serve, first.token, no_token=first.no_token))
        for member in members:
            member.thread.start()
        yield
        for member in members:
            member.stop()
        for member in members:
            member.join()


def run_team(requests: Sequence[Request]) -> None:
    requests, first, ticks = _checked(requests), requests[0], count()

    def goes_on() -> bool:
        if next(ticks) % _TICKS_PER_TRIM == 0:  # Or each thread would keep what its largest backlog took.
            return_free_memory()
        for member in members:
            member.look_for_hang()
        return bool(first.serve) or any(member.thread.is_alive() for member in members)

    return_large_blocks()
    with ExitStack() as stack:
        if first.serve:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="r2stream-"))
            requests = [_with_state(request, folder, number) for number, request in enumerate(requests)]
        members = [Member(request, len(requests)) for request in requests]
        was_stopped = wait_for_stop_signal(_running(members, first), goes_on)
    _raise_for([member for member in members if member.served.failure], was_stopped=was_stopped)


def _raise_for(failed: Sequence[Member], *, was_stopped: bool) -> None:
    if not failed:
        return
    said = f"these monitors failed: {', '.join(member.name for member in failed)}"
    if all(isinstance(member.error, GateFailed) for member in failed):
        raise GateFailed(said)
    if not was_stopped:
        raise R2StreamError(said)
    say(said)
