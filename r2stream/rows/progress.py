"""How far one side has been read, in the time of its own rows.

Only rows move it, and never past the clock. Rows that are stamped ahead may be forecasts, or come from a
fast clock, or be wild. They count once they have behaved like the first two: their times move on as the clock does.
So do those of a backlog that is read at the pace at which it grows, so only a lane with none is at the present.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from r2stream.jit import Ints
from r2stream.text.durations import DAY_US, HOUR_US
from r2stream.text.times import MAX_TIME_US, NO_TIME

# A time counts as reached once this many rows, and 1% of a batch, are at or past it.
WITNESSES = 4
_SAMPLE_ROWS = 4096
_UNKNOWN = "unknown"
# Times ahead that keep pace with the clock for this long show that their lane is at the present.
_PROOF_US = HOUR_US
# Times that move this much faster than the clock do not keep pace with it.
_RACING = 4
# A row this far behind the middle of its batch has no real time, and holds nothing back.
_STRAY_US = 366 * DAY_US
# A row this far ahead of the clock says nothing of its lane. A clock that is set to the wrong year ticks too.
_WILD_US = 548 * DAY_US
# Times ahead are followed at this many distances at once: they may jump, or be for several horizons.
_STREAKS = 8


class Inflow(NamedTuple):
    """How the sources stand."""

    continuous: bool = False
    # They are read to their end, or the job was stopped.
    has_ended: bool = False
    # The first of those: no more rows will come.
    is_final: bool = False
    # Records are known to be unread. A lane that is merely in doubt may stay so, and alerts go on.
    is_behind: bool = False
    is_replaying: bool = False
    is_starting: bool = False
    lag_records: int | None = None
    troubles: Mapping[str, str] = {}
    # Why no record of a source has been usable yet.
    doubt: str | None = None
    # By side: when this run last got a record.
    last_row_us: Mapping[str, int] = {}
    notices: Mapping[str, str] = {}


class _Streak(msgspec.Struct):
    """How things stood when a lane began to write so far ahead of the clock."""

    ahead_us: int
    now_us: int
    reached_us: int

    def is_kept_by(self, ahead_us: int, now_us: int) -> bool:
        elapsed_us = now_us - self.now_us
        return elapsed_us >= 0 and 0 <= ahead_us - self.ahead_us <= _RACING * max(elapsed_us, _PROOF_US)

    def paced_us(self, ahead_us: int, now_us: int) -> int:
        """For how long the times have kept pace with the clock."""
        elapsed_us = now_us - self.now_us
        advance_us = ahead_us - self.ahead_us
        return min(elapsed_us, advance_us) if 0 <= advance_us <= _RACING * elapsed_us else 0


class Lane(msgspec.Struct):
    reached_us: int = NO_TIME
    # The early end of its last batch. Forecasts for several horizons put that far behind the late end.
    trailing_us: int = MAX_TIME_US
    # The last few times on each side of the clock, so that small batches add up to witnesses.
    recent: list[int] = []
    recent_ahead: list[int] = []
    streaks: list[_Streak] = []
    # Where its times ahead put it, provided that it has no backlog.
    claim: _Streak | None = None

    @property
    def furthest_us(self) -> int:
        claim = self.claim
        return max(self.reached_us, claim.reached_us) if claim else self.reached_us

    def note_caught_up(self) -> None:
        if self.claim:
            self.reached_us = self.furthest_us
            self.streaks = [self.claim]
            self.claim = None

    def observe(self, times_us: Ints, now_us: int) -> None:
        times_us = times_us[times_us <= now_us + _WILD_US]
        if not len(times_us):
            return
        ordered = np.sort(times_us)
        real = ordered[ordered.searchsorted(ordered[len(ordered) // 2] - _STRAY_US) :]
        self.trailing_us = int(real[len(real) // 100])
        is_ahead = times_us > now_us
        self._see_past(times_us[~is_ahead])
        if is_ahead.any():
            self._see_ahead(times_us[is_ahead], now_us)

    def _see_past(self, times_us: Ints) -> None:
        times = np.concatenate((np.array(self.recent, np.int64), times_us))
        self.recent = times[1 - WITNESSES :].tolist()
        if len(times) < WITNESSES:
            return
        rank = len(times) - max(WITNESSES, len(times) // 100)
        reached_us = int(np.partition(times, rank)[rank])
        if reached_us > self.reached_us:
            self.reached_us = reached_us
            # The lane shows its own progress, so what it wrote ahead is no evidence of more.
            self.recent_ahead = []
            self.streaks = []
            self.claim = None

    def _see_ahead(self, times_us: Ints, now_us: int) -> None:
        times = np.concatenate((np.array(self.recent_ahead, np.int64), times_us))
        self.recent_ahead = times[1 - WITNESSES :].tolist()
        if len(times) < WITNESSES:
            return
        ahead_us = int(np.partition(times, len(times) // 2)[len(times) // 2])
        for streak in self.streaks:
            self._follow(streak, ahead_us, now_us)
        self.streaks = [streak for streak in self.streaks if streak.ahead_us > now_us]
        if not any(streak.is_kept_by(ahead_us, now_us) for streak in self.streaks):
            del self.streaks[1 : 2 - _STREAKS]  # The first stays, so that at worst the clock reaches it.
            self.streaks.append(_Streak(ahead_us, now_us, self.reached_us))

    def _follow(self, streak: _Streak, ahead_us: int, now_us: int) -> None:
        paced_us = streak.paced_us(ahead_us, now_us)
        if paced_us >= min(_PROOF_US, max(streak.ahead_us - streak.now_us, 1)):
            self.claim = _Streak(ahead_us, now_us, min(ahead_us, now_us))
        if streak.ahead_us <= min(ahead_us, now_us):
            self.reached_us = max(self.reached_us, streak.ahead_us)
        elif streak.reached_us != NO_TIME:
            self.reached_us = max(self.reached_us, min(streak.reached_us + paced_us, now_us))


class Progress:
    def __init__(self, lanes: dict[str, Lane], *, was_held: bool = False) -> None:
        """If it `was_held` back when it was stored, it stays so until there is news of its lanes."""
        self.lanes = lanes
        self._behind = {_UNKNOWN} if was_held else set[str]()
        self._floors_us: Mapping[str, int] = {}

    def observe(self, lane: str, times_us: Ints, now_us: int) -> None:
        self._behind.discard(_UNKNOWN)
        if len(times_us):
            sample = times_us[:: -(len(times_us) // _SAMPLE_ROWS + 1)][::-1]
            self.lanes.setdefault(lane, Lane()).observe(sample, now_us)

    def set_behind(self, lanes: Iterable[str], floors_us: Mapping[str, int] | None = None) -> None:
        """`floors_us` has the earliest unread time of each lane whose source has looked ahead."""
        self._behind, self._floors_us = set(lanes), floors_us or {}
        if self._behind <= self.lanes.keys():  # A backlog under another name may be any lane's.
            for name in self.lanes.keys() - self._behind:
                self.lanes[name].note_caught_up()

    @property
    def is_behind(self) -> bool:
        return bool(self._behind)

    @property
    def is_held(self) -> bool:
        return bool(self._behind or self._floors_us)

    @property
    def furthest_us(self) -> int:
        """Safe on any thread."""
        return max((lane.furthest_us for lane in list(self.lanes.values())), default=NO_TIME)

    @property
    def reached_us(self) -> int:
        """The slowest lane with a backlog sets the pace; an idle lane holds nothing back."""
        return min(map(self._reached_in, {*self._behind, *self._floors_us}), default=self.furthest_us)

    def _reached_in(self, name: str) -> int:
        if name in self._floors_us:
            return min(self._floors_us[name], self.furthest_us)
        lane = self.lanes.get(name) or Lane()
        return min(lane.reached_us, lane.trailing_us)
