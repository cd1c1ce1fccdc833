"""When each segment last had rows. Windows of rows need it, since their panes have no times."""

import msgspec
import numpy as np

from r2stream.jit import Floats, Ints
from r2stream.text.durations import DAY_US, MINUTE_US

# `first`, `last` and `pause` are in busy time. `pause` is the longest that it has lately come back from.
# `rows` are its own, and the two after it are all segments': before its first, and up to its last.
_FIELDS = ("first", "last", "pause", "rows", "all_before", "all_to_last", "wall_us")
_HEARD = np.dtype([(name, "<i8") for name in _FIELDS])
_LEAST_SILENCE_US, _PAUSES_PER_SILENCE, _FADE_US = 5 * MINUTE_US, 3, 30 * DAY_US


class Activity(msgspec.Struct):
    """Busy time passes only while some segment has rows, so a stop or a quiet night silences none."""

    busy_us: int = 0
    wall_us: int = 0
    rows: int = 0
    heard: bytes = b""

    def of_segments(self, size: int) -> np.ndarray:
        stored, heard = np.frombuffer(self.heard, _HEARD)[:size], np.zeros(size, _HEARD)
        heard[: len(stored)] = stored
        return heard

    def note(self, rows: Ints, wall_us: int) -> None:
        """`rows` has each segment's new ones."""
        self.busy_us += min(max(wall_us - self.wall_us, 0), MINUTE_US)
        self.wall_us = wall_us
        heard, segments = self.of_segments(len(rows)), np.flatnonzero(rows)
        own = heard[segments]
        is_new = own["rows"] == 0
        own["first"][is_new] = own["last"][is_new] = self.busy_us
        own["all_before"][is_new] = self.rows
        self.rows += int(rows.sum())
        pause_us = self.busy_us - own["last"]
        own["pause"] = np.maximum(pause_us, own["pause"] * np.exp(-pause_us / _FADE_US))
        own["last"], own["wall_us"] = self.busy_us, wall_us
        own["rows"] += rows[segments]
        own["all_to_last"] = self.rows
        heard[segments] = own
        self.heard = heard.tobytes()

    def silences(self, size: int) -> np.ndarray:
        """By segment: how many times over it has been quiet for long enough to count as silent."""
        heard = self.of_segments(size)
        limit_us = np.maximum(_PAUSES_PER_SILENCE * heard["pause"], _LEAST_SILENCE_US)
        silences: np.ndarray = (self.busy_us - heard["last"]) // limit_us
        return silences

    def missed_rows(self, size: int) -> Floats:
        """By segment: how many its share of all rows would have brought since its last."""
        heard = self.of_segments(size)
        # Its first row proves no rate.
        share = (heard["rows"] - 1).clip(min=0) / (heard["all_to_last"] - heard["all_before"]).clip(min=1)
        missed: Floats = share * (self.rows - heard["all_to_last"])
        return missed
