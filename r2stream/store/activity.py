"""When each segment last had rows. Windows of rows need it, since their panes have no times."""

import msgspec
import numpy as np

from r2stream.jit import Ints
from r2stream.text.buffers import Mask
from r2stream.text.durations import DAY_US, MINUTE_US

# `first`, `last` and `pause` are in busy time. `pause` is the longest that it has lately come back from.
_HEARD = np.dtype([(name, "<i8") for name in ("first", "last", "pause", "commits", "wall_us")])
_LEAST_SILENCE_US, _PAUSES_PER_SILENCE, _FADE_US = 5 * MINUTE_US, 3, 30 * DAY_US
# With so many commits, its pauses are known.
_REGULAR_COMMITS = 30


class Activity(msgspec.Struct):
    """Busy time passes only while some segment has rows, so a stop or a quiet night silences none."""

    busy_us: int = 0
    wall_us: int = 0
    heard: bytes = b""

    def of_segments(self, size: int) -> np.ndarray:
        stored, heard = np.frombuffer(self.heard, _HEARD)[:size], np.zeros(size, _HEARD)
        heard[: len(stored)] = stored
        return heard

    def note(self, segments: Ints, size: int, wall_us: int) -> None:
        self.busy_us += min(max(wall_us - self.wall_us, 0), MINUTE_US)
        self.wall_us = wall_us
        heard, segments = self.of_segments(size), np.unique(segments)
        own = heard[segments]
        is_new = own["commits"] == 0
        own["first"][is_new] = own["last"][is_new] = self.busy_us
        pause_us = self.busy_us - own["last"]
        own["pause"] = np.maximum(pause_us, own["pause"] * np.exp(-pause_us / _FADE_US))
        own["last"], own["wall_us"] = self.busy_us, wall_us
        own["commits"] += 1
        heard[segments] = own
        self.heard = heard.tobytes()

    def silences(self, size: int) -> np.ndarray:
        """By segment: how many times over it has been quiet for long enough to count as silent."""
        heard = self.of_segments(size)
        limit_us = np.maximum(_PAUSES_PER_SILENCE * heard["pause"], _LEAST_SILENCE_US)
        silences: np.ndarray = (self.busy_us - heard["last"]) // limit_us
        return silences

    def are_regular(self, size: int) -> Mask:
        are_regular: Mask = self.of_segments(size)["commits"] >= _REGULAR_COMMITS
        return are_regular
