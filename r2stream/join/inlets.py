"""The topics and folders that feed a join. One that a run leaves out may hold rows whose partners are kept."""

import os
from collections.abc import Iterable, Mapping

import msgspec

from r2stream.rows.progress import Progress
from r2stream.text.durations import DAY_US
from r2stream.text.times import MAX_TIME_US, NO_TIME

# One that has been left out for this long is taken to be given up.
PATIENCE_DAYS = 30


class Inlet(msgspec.Struct, array_like=True):
    # Unless its source says so, it must bring rows in a second run, as a file that is named by its date does not.
    is_regular: bool = False
    has_rows: bool = False
    reached_us: int = NO_TIME
    missed_since_us: int | None = None
    # Its name from the state file's folder, which holds when the two move together.
    near: str = ""


class Inlets:
    def __init__(self, stored: dict[str, dict[str, Inlet]]) -> None:
        self._known = stored
        self._missing = {(side, name): inlet for side, own in stored.items() for name, inlet in own.items()}
        self._heard: set[tuple[str, str]] = set()

    def name(self, side: str, names: Mapping[str, bool], home: str | None) -> None:
        """This run reads them."""
        known = self._known.setdefault(side, {})
        by_near = {inlet.near: name for name, inlet in known.items()}
        for name, is_regular in names.items():
            near = os.path.relpath(name, home) if home and os.path.isabs(name) else name
            old = name if name in known else by_near.get(near, name)
            self._missing.pop((side, old), None)
            inlet = known[name] = known.pop(old, Inlet())
            inlet.is_regular |= is_regular
            inlet.missed_since_us, inlet.near = None, near

    def hear(self, side: str, names: Iterable[str]) -> None:
        """They have brought rows."""
        for name in names:
            if (side, name) not in self._heard:
                self._heard.add((side, name))
                inlet = self._known[side][name]
                inlet.is_regular, inlet.has_rows = inlet.is_regular or inlet.has_rows, True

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
