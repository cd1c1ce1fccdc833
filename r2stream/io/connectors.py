"""The protocols that sources and sinks follow, and how they are found."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Protocol, cast

import pyarrow as pa

from r2stream.errors import ConnectorError, InputError
from r2stream.io.batch import Batch, Wanted


@dataclass(frozen=True)
class Options:
    """Settings that only connectors read."""

    follow: bool = False
    drain: bool = False
    encoding: str = "utf-8"
    start: str = "earliest"
    group: str | None = None
    accept_loss: bool = False
    schema: str | None = None
    registry: str | None = field(default=None, repr=False)
    kafka: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # Files that this run writes, which a source must not pick up from a folder.
    own_files: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Piece:
    """Some records, not yet decoded, and where the source stands after them."""

    decode: Callable[[], Sequence[Batch]] | None = None
    positions: Mapping[str, Any] = field(default_factory=dict)
    # Every lane that is not known to be read to its end, since a lane left out holds no expiry back.
    # The number is what is known to be unread: records of a partition, or bytes of files. It may be 0.
    backlog: Mapping[str, int] = field(default_factory=dict)
    # Later pieces wait for this one, because it settles how its file spells numbers and dates.
    leads: bool = False
    # All that the source cannot read now, by name, each with a sentence that says why. The run logs
    # them, shows them and alerts on them, until a piece comes without them.
    troubles: Mapping[str, str] = field(default_factory=dict)
    # In place of `decode`, from a source that has a `judge`: what that made of the records.
    prepared: Sequence[Any] = ()
    # No unread record is earlier than this, where the source can tell. It holds expiry back, backlog or not.
    floor_us: int | None = None


class Source(Protocol):
    """One that has an attribute `judge` finds an `engine.judge.Judge` there by the time it is read."""

    # Whether its records carry a time, which is then the default for --time.
    is_timed: bool

    @property
    def continuous(self) -> bool:
        """Whether it may never end."""

    @property
    def may_turn_continuous(self) -> bool:
        """A pipe does, once it keeps its reader waiting."""

    def read(
        self, wanted: Wanted, positions: Mapping[str, Any] | None, stop: threading.Event
    ) -> Iterator[Piece]:
        """Go on from `positions`, which is None if no state is kept, until the end or `stop`."""

    def committed(self, positions: Mapping[str, Any]) -> None:
        """Called from another thread once these positions are in the state file."""

    def close(self) -> None: ...


class SinkUnavailable(ConnectorError):
    """Sending failed, and may work later."""


class Sink(Protocol):
    # Whether it still has the results of earlier runs, and so needs only what changed.
    remembers: bool
    # Whether it can take results before the run ends.
    streams: bool

    def start(self, *, continuous: bool) -> None:
        """Called once, before the first write."""

    def write(self, results: pa.Table) -> None: ...

    def publish(self, messages: Sequence[tuple[bytes | None, bytes]]) -> None:
        """Write JSON documents, each with an optional key."""

    def flush(self) -> None:
        """Return once all that was written has arrived."""

    def close(self, *, complete: bool) -> None:
        """A finite run's file appears only if `complete`."""


def scheme_of(url: str) -> str:
    match = re.match(r"([A-Za-z][A-Za-z0-9+]+)://", url)
    return match[1].lower() if match else "file"


def _connector(kind: str, url: str) -> Any:
    found = entry_points(group=f"r2stream.{kind}s")
    if scheme_of(url) not in found.names:
        raise InputError(
            f"no {kind} reads {scheme_of(url)}:// addresses; there are: {', '.join(sorted(found.names))}"
        )
    return found[scheme_of(url)].load()


def load_source(url: str) -> Callable[[Sequence[str], Options], Source]:
    return cast(Callable[[Sequence[str], Options], Source], _connector("source", url))


def open_sources(urls: Sequence[str], options: Options, stack: ExitStack) -> list[Source]:
    """One source for each scheme, given all of its addresses, so that it can spot repeats. `stack` closes them."""
    schemes = dict.fromkeys(map(scheme_of, urls))
    groups = [[url for url in urls if scheme_of(url) == scheme] for scheme in schemes]
    return [stack.enter_context(closing(load_source(group[0])(group, options))) for group in groups]


def open_sides(
    urls: Sequence[str], label_urls: Sequence[str], options: Options, stack: ExitStack
) -> tuple[list[Source], list[Source]]:
    """Beside a topic that goes on, files are watched too."""
    if not options.drain and any(scheme_of(url) != "file" for url in (*urls, *label_urls)):
        options = replace(options, follow=True)
    return open_sources(urls, options, stack), open_sources(label_urls, options, stack)


def load_sink(url: str) -> Callable[[str, Options], Sink]:
    return cast(Callable[[str, Options], Sink], _connector("sink", url))


def open_sink(url: str, options: Options) -> Sink:
    return load_sink(url)(url, options)
