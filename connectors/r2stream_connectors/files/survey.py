"""Files have no order in time, so only a look ahead can tell how far a backlog of them has been read."""

import threading
from collections.abc import Sequence
from contextlib import closing, nullcontext
from functools import partial
from itertools import accumulate

from r2stream.errors import InputError
from r2stream.io import Reader
from r2stream.text.times import MAX_TIME_US
from r2stream_connectors.files.delimited import SETTLE_S
from r2stream_connectors.files.layouts import Part
from r2stream_connectors.files.opened import OpenFile, explaining, map_after_first, with_partition
from r2stream_connectors.files.volumes import Changed, Found, Unavailable

# A smaller backlog is kept whole, which costs less than reading it twice.
_MIN_BYTES = 2 << 20


def _from_each_on(times: list[int]) -> list[int]:
    """The least of each time and all after it, and then no time at all."""
    return list(accumulate(reversed(times), min, initial=MAX_TIME_US))[::-1]


class Survey:
    def __init__(self, unread_bytes: int, encoding: str) -> None:
        self._unread_bytes, self._encoding = unread_bytes, encoding
        # For each file: where its parts end, and the earliest time in each.
        self._parts: list[list[tuple[int, int]]] = []
        self._later_us: list[int] = []
        self._index = 0

    def look_at(self, files: Sequence[Found], reader: Reader, stop: threading.Event) -> None:
        # A little that is new in large files is not worth reading them for.
        if self._unread_bytes < max(_MIN_BYTES, sum(found.signature.size for found in files) // 8):
            return
        with files[0].volume.reading(files) if files else nullcontext():
            self._look_at_all(files, reader, stop)

    def _look_at_all(self, files: Sequence[Found], reader: Reader, stop: threading.Event) -> None:
        surveyed = []
        for found in files:
            parts: list[tuple[int, int]] = []
            try:
                with explaining(found.origin), closing(OpenFile(found, self._encoding)) as file:
                    look = partial(self._look, reader, found)
                    for looked in map_after_first(look, file.parts(reader.wanted_for_times)):
                        if stop.is_set():
                            return
                        parts.append(looked)
            except Changed, Unavailable:
                return
            except InputError:  # Its turn will stop at the same place, unless it is still being written.
                if found.signature.age_s < SETTLE_S:
                    return
            surveyed.append(parts)
        earliest_us = [min((time_us for _, time_us in parts), default=MAX_TIME_US) for parts in surveyed]
        self._parts, self._later_us = surveyed, _from_each_on(earliest_us)

    def _look(self, reader: Reader, found: Found, part: Part) -> tuple[int, int]:
        times = map(reader.times, with_partition(part.decode, found.origin, reader.wanted_for_times))
        earliest_us = (int(each.min()) for each in times if each is not None and len(each))
        return part.line, min(earliest_us, default=MAX_TIME_US)

    def floor_us(self, line: int) -> int | None:
        """No unread row is earlier than this, once the present file has been read to `line`."""
        if self._index >= len(self._parts):
            return None
        own = (time for end, time in self._parts[self._index] if end > line)
        return min([self._later_us[self._index + 1], *own])

    def next_file(self, count: int = 1) -> None:
        self._index += count
