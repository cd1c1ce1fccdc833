"""The same time of day, or of the week, as a measure of what is usual."""

from collections.abc import Callable
from typing import Any

import numpy as np

from r2stream.query.history import History
from r2stream.query.periods import Period
from r2stream.text.buffers import Mask
from r2stream.text.durations import DAY_US
from r2stream.text.times import from_local, to_local

WEEK = 7
# Of a period: a number that rises as things get worse, for one set of rows or each of many. NaN if unknown.
Badness = Callable[[Period], Any]


def days_before(history: History, period: Period, days: int) -> Period:
    """By the wall clock. A longer period goes back by its own length."""
    axis, zone = history.axis, history.settings.timezone
    local_us = to_local(np.array([axis.start_of(period.high)]), zone) - days * DAY_US
    back = max(period.high - axis.pane_at(int(from_local(local_us, zone)[0])), period.high - period.low)
    return Period(period.low - back, period.high - back)


def _days_between(history: History, start: int, end: int) -> float:
    return (history.axis.start_of(end) - history.axis.start_of(start)) / DAY_US


@np.errstate(invalid="ignore")
def days_since_like(
    history: History, period: Period, reference: Period, badness: Badness, among: Mask | bool = True
) -> Any:
    """How many days ago the time of day or week brought over half of this move from the reference, or else 0.

    That must be before the reference ended, so a lasting fault cannot explain itself.
    """
    move = badness(period) - badness(reference)
    found = np.zeros_like(move, np.int64)
    if not history.axis.is_time:
        return found
    for season in (1, WEEK):
        if 2 * _days_between(history, period.low, period.high) > season:
            continue
        seasons = max(int(np.ceil(_days_between(history, reference.high, period.high) / season)), 1)
        then, before_that = (days_before(history, period, count * season) for count in (seasons, seasons + 1))
        # Each test reads more panes, so it is made only while some are left.
        is_like = among & (badness(then) - badness(reference) > move / 4)
        if np.any(is_like):
            is_like &= np.logical_not(badness(before_that) - badness(reference) <= move / 2)
        if np.any(is_like):
            back = period.high - then.high
            is_like &= badness(then) - badness(Period(reference.low - back, reference.high - back)) > move / 2
        found = np.where(is_like, seasons * season, found)
    return found
