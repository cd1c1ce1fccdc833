"""The topics and folders that feed a join. One that a run leaves out may hold rows whose partners are kept."""

from collections.abc import Iterable, Mapping

import msgspec

from r2stream.rows.progress import Progress
from r2stream.text.durations import DAY_US
from r2stream.text.times import MAX_TIME_US, NO_TIME

# One that has been left out for this long is taken to be given up.
PATIENCE_DAYS = 30


class Inlet(msgspec.Struct, array_like=True):
    # A stream is at once. Anything else must bring rows in two runs in a row, as a file named by its date does not.
    is_regular: bool = False
    reached_us: int = NO_TIME
    missed_since_us: int | None = None


class Inlets:
    def __init__(self, stored: dict[str, dict[str, Inlet]]) -> None:
        self._known = stored
        self._missing = {(side, name): inlet for side, own in stored.items() for name, inlet in own.items()}
        self._heard: set[tuple[str, tuple[str, ...]]] = set()

    def name(self, side: str, names: Iterable[str], *, is_stream: bool) -> None:
        """This run reads them."""
        for name in names:
            if inlet := self._missing.pop((side, name), None):
                inlet.missed_since_us = None
            if is_stream:
                self._known.setdefault(side, {}).setdefault(name, Inlet()).is_regular = True

    def hear(self, side: str, names: tuple[str, ...]) -> None:
        """They have brought rows."""
        if (side, names) not in self._heard:
            self._heard.add((side, names))
            known = self._known.setdefault(side, {})
            for name in names:
                is_known = name in known
                known.setdefault(name, Inlet()).is_regular = is_known

    def wait(self, now_us: int) -> None:
        """Rows are coming from the others."""
        for (side, name), inlet in list(self._missing.items()):
            inlet.missed_since_us = inlet.missed_since_us or now_us
            if not inlet.is_regular or now_us > inlet.missed_since_us + PATIENCE_DAYS * DAY_US:
                del self._missing[side, name], self._known[side][name]

    def follow(self, progress: Mapping[str, Progress]) -> None:
        for side, known in self._known.items():
            reached_us = progress[side].reached_us
            for name, inlet in known.items():
                if (side, name) not in self._missing and reached_us != NO_TIME:
                    inlet.reached_us = reached_us

    @property
    def slowest_missing(self) -> tuple[int, str]:
        """How far it had been read, and its name."""
        regular = ((inlet.reached_us, name) for (_, name), inlet in self._missing.items() if inlet.is_regular)
        return min(regular, default=(MAX_TIME_US, ""))
