"""How times, or row numbers, are cut into panes."""

from dataclasses import dataclass

import numpy as np

from r2stream.errors import InputError
from r2stream.jit import Codes, Ints, IntsOut, kernel
from r2stream.stats.keys import MAX_PANE
from r2stream.text.durations import DAY_US, HOUR_US, MINUTE_US, MONTH_US, MONTHS, SECOND_US, WEEKS, Span
from r2stream.text.times import MAX_TIME_US, from_local, to_local

MIN_STEP_US = 10_000
_RUN_ROWS = 256
_FIRST_MONDAY_US = 4 * DAY_US
_ROLL_UPS_US = (10 * SECOND_US, MINUTE_US, 10 * MINUTE_US, HOUR_US, 6 * HOUR_US, DAY_US)


@kernel
def _floor_divide(times: Ints, step: int, out: IntsOut) -> None:
    pane = start = 0
    for first in range(0, len(times), _RUN_ROWS):
        own, own_out, is_same = times[first : first + _RUN_ROWS], out[first:], True
        for row in range(len(own)):  # Rows in time order are mostly in the pane of those before.
            own_out[row], is_same = pane, is_same & bool(np.uint64(own[row] - start) < np.uint64(step))
        if not is_same:
            for row in range(len(own)):
                # A float quotient is off by at most one, and unlike an integer one is vectorised.
                guess = np.int64(np.floor(own[row] / step))
                rest = own[row] - guess * step
                own_out[row] = guess + (rest >= step) - (rest < 0)
            pane = own_out[len(own) - 1]
            start = pane * step


@kernel
def _number_rows(segments: Codes, counts: IntsOut, out: IntsOut) -> None:
    for row in range(len(segments)):
        out[row] = counts[segments[row]]
        counts[segments[row]] += 1


def _month_starts(months: Ints) -> Ints:
    return months.astype("M8[M]").astype("M8[us]").view(np.int64)


def _in_even_months(times_us: Ints) -> Ints:
    """As if every month had the mean length. A longer one's last hours all fall at its end."""
    if not len(times_us):
        return times_us
    months = np.arange(times_us.min() // MONTH_US - 1, times_us.max() // MONTH_US + 2)
    starts = _month_starts(months)
    places = starts.searchsorted(times_us, "right") - 1
    even: Ints = months[places] * MONTH_US + np.minimum(times_us - starts[places], MONTH_US - 1)
    return even


@dataclass(frozen=True)
class Axis:
    """Without a step, everything is in pane 0."""

    step: Span | None
    timezone: str

    def __post_init__(self) -> None:
        if self.is_time and self._length < MIN_STEP_US:
            raise InputError(f"the step must be 10ms or longer, not {self.step}")

    @property
    def in_rows(self) -> bool:
        return self.step is not None and self.step.in_rows

    @property
    def is_time(self) -> bool:
        return self.step is not None and not self.step.in_rows

    @property
    def _length(self) -> int:
        return self.step.amount if self.step else 1

    @property
    def _calendar(self) -> str:
        return self.step.calendar if self.step else ""

    @property
    def _in_local_days(self) -> bool:
        is_days = self._length % DAY_US == 0 or self._calendar == MONTHS
        return self.is_time and is_days and self.timezone != "UTC"

    def panes_of(self, times_us: Ints, parts: int = 1) -> Ints:
        """Or the numbers of their equal `parts`. In windows of rows, it takes their numbers."""
        if self.step is None:
            return np.zeros(len(times_us), np.int64)
        times_us = to_local(times_us, self.timezone) if self._in_local_days else times_us
        if self._calendar:
            times_us = times_us - _FIRST_MONDAY_US if self._calendar == WEEKS else _in_even_months(times_us)
        panes = np.empty(len(times_us), np.int64)
        _floor_divide(times_us, self._length // parts, panes)
        return panes

    def pane_at(self, time_us: int) -> int:
        """The newest pane that has begun by then. Panes of rows have all begun."""
        if not self.is_time:
            return MAX_PANE
        time_us = min(max(time_us, -MAX_TIME_US), MAX_TIME_US)
        if self._in_local_days or self._calendar:
            return int(self.panes_of(np.array([time_us]))[0])
        return time_us // self._length

    @staticmethod
    def number_rows(segments: Codes, counts: Ints) -> Ints:
        """The numbers of rows that arrive after `counts` rows of each segment. Advances `counts`."""
        numbers = np.empty(len(segments), np.int64)
        _number_rows(segments, counts, numbers)
        return numbers

    def starts_of(self, panes: Ints) -> Ints:
        """In microseconds, or as row numbers."""
        starts = panes * self._length
        if self._calendar:
            starts = (
                starts + _FIRST_MONDAY_US if self._calendar == WEEKS else _month_starts(starts // MONTH_US)
            )
        if self._in_local_days:
            return from_local(starts, self.timezone)
        return np.maximum(starts, 0) if self.in_rows else starts

    def start_of(self, pane: int) -> int:
        return int(self.starts_of(np.array([pane]))[0])

    def roll_up_levels(self) -> list[int]:
        """Lengths, in panes, that people's windows tend to be multiples of."""
        if self.step is None:
            return [1]
        levels = [1]
        for length_us in _ROLL_UPS_US if self.is_time else ():
            finer_us = levels[-1] * self._length
            if length_us % finer_us == 0 and length_us >= 4 * finer_us:
                levels.append(length_us // self._length)
        while len(levels) < 3:
            levels.append(levels[-1] * 16)
        return levels
