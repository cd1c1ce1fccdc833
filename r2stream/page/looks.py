"""Longer spans up to a window's end, for segments that it says little of; and what each is held against."""

from collections.abc import Callable, Iterator
from itertools import chain, takewhile
from typing import Any, NamedTuple

import numpy as np

from r2stream.page.choosing import earlier
from r2stream.page.seasons import WEEK, Badness, days_before, days_since_like
from r2stream.query.history import History
from r2stream.query.periods import REFERENCE_WINDOWS, Period
from r2stream.text.buffers import Mask
from r2stream.text.durations import HOUR_US

_WIDENING, _SPANS_PER_STRETCH = 8, 4
# Longer spans are whole days or weeks, in which the time of day cancels out.
_PART_OF_DAY_US = 8 * HOUR_US
# A stretch that held part of a fault makes it look like a season. It has no say on a move this much larger.
_PLAINER = 1.5


class Look(NamedTuple):
    history: History
    period: Period
    # The stretch just before it.
    recent: Period

    @classmethod
    def at(cls, history: History, period: Period, least: int) -> Look:
        low = period.low - max(least, period.high - period.low)
        low = min(max(low, history.first_pane), period.low - 1)
        return cls(history, period, period._replace(low=low, high=period.low))

    def widened(self) -> Iterator[Look]:
        """Itself first."""
        yield self
        history, period = self.history, self.period
        if not history.axis.is_time:
            return
        last = length = period.high - period.low
        spans = [each for each in (_WIDENING, _WIDENING**2) if each * history.window_us <= _PART_OF_DAY_US]
        days = (period.high - days_before(history, period, each).high for each in (1, WEEK))
        for span in chain((each * length for each in spans), days):
            if span >= 2 * last and period.high - span > history.first_pane:
                last, least = span, max(REFERENCE_WINDOWS * length, _SPANS_PER_STRETCH * span)
                yield Look.at(history, period._replace(low=period.high - span), least)

    def stretches(self) -> Iterator[Period]:
        """Ever further back, or a lasting fault would become the norm."""
        return chain([self.recent], earlier(self.history, self.recent))

    def is_seasonal(self, stretch: Period, badness: Badness, among: Mask | bool = True) -> Any:
        """Whether the time of day or week accounts for the move from it, or from a later one that is about as good.

        The oldest has no earlier season to show that.
        """
        now = badness(self.period)
        least, found = (now - badness(stretch)) / _PLAINER, np.zeros_like(now, np.bool_)
        for other in takewhile(lambda each: each.high >= stretch.high, self.stretches()):
            if np.any(is_open := among & ~found & (now - badness(other) >= least)):
                found |= days_since_like(self.history, self.period, other, badness, is_open) > 0
        return found

    def news(
        self, among: Mask, is_worse: Callable[[Period], Mask], badness: Badness
    ) -> tuple[Period, Mask] | None:
        """The latest stretch than which some segments are worse now, and not by the season; and those."""
        for stretch in self.stretches() if among.any() else ():
            found = among & is_worse(stretch)
            if found.any() and (found := found & ~self.is_seasonal(stretch, badness, found)).any():
                return stretch, found
        return None
