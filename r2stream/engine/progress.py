"""How far one side has been read, in the time of its own rows. The wall clock never moves it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from r2stream.stats.jit import Ints
from r2stream.text.times import NO_TIME

# A time counts as reached once this many rows, and 1% of a batch, are at or past it.
_WITNESSES = 4
_SAMPLE_ROWS = 4096


class Progress:
    def __init__(self, stored: dict[str, Any] | None = None) -> None:
        # For each lane: the time reached, then the times of its last few rows.
        self.lanes: dict[str, list[int]] = stored or {}
        self._behind: set[str] = set()

    def observe(self, lane: str, times_us: Ints, now_us: int) -> None:
        reached, *recent = self.lanes.get(lane, [NO_TIME])
        sample = times_us[:: -(len(times_us) // _SAMPLE_ROWS + 1)][::-1]
        times = np.concatenate((np.array(recent, np.int64), sample[sample <= now_us]))
        if len(times) >= _WITNESSES:
            rank = len(times) - max(_WITNESSES, len(times) // 100)
            reached = max(reached, int(np.partition(times, rank)[rank]))
        self.lanes[lane] = [reached, *times[1 - _WITNESSES :].tolist()]

    def reach(self, lane: str, time_us: int) -> None:
        self.lanes[lane] = [time_us]

    def set_behind(self, lanes: Iterable[str]) -> None:
        self._behind = set(lanes)

    @property
    def is_behind(self) -> bool:
        return bool(self._behind)

    @property
    def reached_us(self) -> int:
        """The slowest lane with a backlog sets the pace; an idle lane holds nothing back."""
        if self._behind:
            return min(self.lanes.get(lane, [NO_TIME])[0] for lane in self._behind)
        return max((lane[0] for lane in self.lanes.values()), default=NO_TIME)
