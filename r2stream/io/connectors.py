"""The protocols that sources and sinks follow."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from r2stream.errors import ConnectorError, InputError
from r2stream.text.options import option

if TYPE_CHECKING:
    import pyarrow as pa

    from r2stream.io.batch import Batch
    from r2stream.io.reader import Reader


# Where a source stands, under names of its own choosing. They are committed with the panes.
Positions = Mapping[str, Any]


@dataclass(frozen=True, repr=False)
class Options:
    """What every connector is told. One with options of its own has a subclass, in its package or its module."""

    follow: bool = option(False, "Keep reading files and folders as they grow.")
    drain: bool = option(False, "Stop at the topics' present ends, or at the end of a pipe.")
    # Where monitors share a process: a source that has caught up is made to pause for at least this long.
    rest_s: float = 0.0
    # The files and URLs that this run writes, which a source must not pick up from a folder.
    own_files: tuple[Path | str, ...] = ()


class Replaced(NamedTuple):
    """A file has been written anew, and read. Both versions are given by their batches' `source`."""

    name: str
    old: tuple[int, ...]
    new: tuple[int, ...]
    # The new one is an earlier version again, so the old one is unwanted.
    is_put_back: bool = False


class TakenBack(NamedTuple):
    # Of its batches.
    sources: tuple[int, ...]
    positions: Positions


@dataclass(frozen=True)
class Piece:
    """Some records, not yet decoded, and where the source stands after them."""

    decode: Callable[[], Sequence[Batch]] | None = None
    positions: Positions = field(default_factory=dict)
    # Every lane that is not known to be read to its end, since a lane left out holds no expiry back.
    # The number is what is known to be unread, in the source's `backlog_unit`. It may be 0.
    backlog: Mapping[str, int] = field(default_factory=dict)
    # Later pieces wait for this one, because it settles how its file spells numbers and dates.
    leads: bool = False
    # All that the source cannot read now, by name, each with a sentence that says why. The run logs
    # them, shows them and alerts on them, until a piece comes without them.
    troubles: Mapping[str, str] = field(default_factory=dict)
    # Why the scores may be wrong after this piece, by name. Each is given once and commits with the positions.
    # The run keeps it as a trouble until an alert or a failure has told someone.
    doubts: Mapping[str, str] = field(default_factory=dict)
    # All that is worth knowing and is no fault, by name. The run logs and stores them, and never alerts.
    notices: Mapping[str, str] = field(default_factory=dict)
    # In place of `decode`, from a source that had to know: what its reader made of the records.
    prepared: Sequence[Any] = ()
    # No unread record is earlier than this, where the source can tell. It holds expiry back, backlog or not.
    floor_us: int | None = None
    replaced: Replaced | None = None


class Source(Protocol):
    """Made with all the addresses of its scheme, and its options. A subclass need only add `read`."""

    # Whether its records carry a time, which is then the default for --time.
    is_timed: bool = False
    # Whether it goes on without --follow, as a topic does. Asked of the class.
    is_endless: bool = False
    # What its pieces' backlog counts: "records" or "bytes".
    backlog_unit: str = "records"
    # What it reads, under lasting names that have no secret, and whether each is sure to be read again.
    # A join waits for one that is left out.
    names: Mapping[str, bool] = {}

    @property
    def continuous(self) -> bool:
        """Whether it may never end."""
        return self.is_endless

    @property
    def may_turn_continuous(self) -> bool:
        """A pipe does, once it keeps its reader waiting."""
        return False

    def read(self, reader: Reader, positions: Positions | None, stop: threading.Event) -> Iterator[Piece]:
        """Go on from `positions`, which is None if no state is kept, until the end or `stop`."""

    @classmethod
    def take_back(cls, url: str, positions: Positions) -> list[TakenBack]:
        """For `r2stream forget`: each version of it that these positions have read, newest first."""
        raise InputError(f"{url} cannot be taken back: only a file can")

    def committed(self, positions: Positions) -> None:
        """Called from another thread once these positions are in the state file."""
        return

    def close(self) -> None:
        return


class SinkUnavailable(ConnectorError):
    """Sending failed, and may work later."""


class Sink(Protocol):
    # Whether it still has the results of earlier runs, and so needs only what changed.
    remembers: bool
    # Whether it can take results before the run ends.
    streams: bool

    def start(self, *, continuous: bool) -> None:
        """Called once, before the first write."""
        return

    def is_ready(self, *, is_thorough: bool) -> bool:
        """Whether a run that goes on should deliver now. If not, its windows wait. A quick turn has only the newest."""
        return True

    def write(self, results: pa.Table) -> None: ...

    def publish(self, messages: Sequence[tuple[bytes | None, bytes]]) -> None:
        """Write JSON documents, each with an optional key."""

    def flush(self) -> None:
        """Return once all that was written has arrived."""

    def close(self, *, complete: bool) -> None:
        """A finite run's file appears only if `complete`."""
        return
