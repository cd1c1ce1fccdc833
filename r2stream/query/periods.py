"""The period to explain, its reference, and their totals."""

from typing import Any, NamedTuple

import numpy as np

from r2stream.errors import InputError
from r2stream.jit import Ints
from r2stream.query.history import History
from r2stream.stats.keys import MAX_PANE
from r2stream.stats.panes import Panes, regroup
from r2stream.text.buffers import Mask

REFERENCE_WINDOWS = 24


class Period(NamedTuple):
    """In panes, half-open."""

    low: int
    high: int
    # Segments have their own row numbers. This is then the pane that each one's newest counts as.
    newest: int | None = None


def newest_settled_end(history: History, chosen: Mask) -> int:
    """Where the newest window that is not provisional ends, or failing that, the newest window."""
    extent = history.panes.extent(history.horizon)
    ends = history.frontier.current[chosen[: len(history.frontier.current)]]
    if extent is None or not len(ends):
        raise InputError("there are no rows for these segments")
    newest = int(ends.max()) + 1 if ends.max() > -MAX_PANE else extent[1]
    return min(newest, history.provisional_from) if history.provisional_from > extent[0] else newest


def periods(
    history: History,
    chosen: Mask,
    since: Any = None,
    until: Any = None,
    reference_since: Any = None,
    reference_until: Any = None,
) -> tuple[Period, Period]:
    """The period to explain and its reference, from whichever bounds are given."""
    if history.axis.step is None:
        raise InputError("this state was kept without a window, so it has no periods to compare")

    def bound(value: Any, name: str, default: int) -> int:
        return default if value is None else history.bound(value, name, round_up=name.endswith("until"))

    high = bound(until, "--until", newest_settled_end(history, chosen))
    low = bound(since, "--since", high - history.length)
    reference_high = bound(reference_until, "--reference-until", low)
    reference_length = max(REFERENCE_WINDOWS * history.length, high - low)
    reference_low = bound(reference_since, "--reference-since", reference_high - reference_length)
    for name, start, stop in (("period", low, high), ("reference", reference_low, reference_high)):
        if start >= stop:
            span = f"from {history.edge(start)} to {history.edge(stop)}"
            raise InputError(f"the {name} must start before it ends, not run {span}")
    may_shrink = reference_since is None and history.axis.is_time
    if may_shrink and (extent := history.panes.extent(reference_low, reference_high)):
        reference_low = extent[0]
    is_relative = history.axis.in_rows and (since, until, reference_since, reference_until) == (None,) * 4
    newest = high - 1 if is_relative else None
    return Period(low, high, newest), Period(reference_low, reference_high, newest)


def totals_of(history: History, period: Period) -> Panes:
    if period.newest is None:
        return history.panes.total(max(period.low, history.horizon), period.high)
    ends = history.frontier.current + (period.high - 1 - period.newest)
    windows = history.windows_ending(ends, period.high - period.low)
    return regroup(windows.segments, windows.states)


def shifts_of(history: History, period: Period) -> Ints:
    """By segment: how far its own panes are past the period's."""
    shifts, current = np.zeros(len(history.segments), np.int64), history.frontier.current
    if period.newest is not None:
        shifts[: len(current)] = np.where(current > -MAX_PANE, current - period.newest, 0)
    return shifts


def ranges_of(history: History, period: Period) -> tuple[Ints, Ints]:
    """By segment: its first pane, and the one after its last."""
    shifts = shifts_of(history, period)
    return np.maximum(period.low + shifts, history.horizon), period.high + shifts
