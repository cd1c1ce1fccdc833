"""`r2stream query`: the stored panes as results, in any window, step, range and grouping."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from r2stream.errors import InputError
from r2stream.jit import Ints
from r2stream.query.history import Grouping, History, results_of
from r2stream.query.results import pool
from r2stream.query.steps import LongerSteps
from r2stream.settings import Names, Settings, steps_in
from r2stream.stats.keys import MAX_PANE, pane_keys
from r2stream.stats.panes import NO_PANES, Panes
from r2stream.stats.windows import StoredPanes, stored_windows
from r2stream.text.axis import Axis
from r2stream.text.buffers import Mask
from r2stream.text.conditions import Conditions, read_conditions
from r2stream.text.durations import MONTHS, Length, parse_window


@dataclass(frozen=True)
class View:
    """Without a window or a step, one window covers the range. Its bounds widen to the edges of steps."""

    window: Length | None = None
    step: Length | None = None
    by: Sequence[str] | None = None
    where: Conditions = None
    since: Any = None
    until: Any = None
    last: Length | None = None
    figures: Names = None


def range_of(history: History, view: View) -> tuple[int, int]:
    """In stored panes, before retention."""
    high = MAX_PANE if view.until is None else history.bound(view.until, "--until", round_up=True)
    if view.last is not None:
        if view.since is not None:
            raise InputError("give --since or --last, not both")
        high = history.newest_end if view.until is None else high
        return history.start_of_last(view.last, "--last", high), high
    low = -MAX_PANE if view.since is None else history.bound(view.since, "--since", round_up=False)
    if view.since is not None and view.until is not None and low >= high:
        raise InputError(f"--since {view.since} is not before --until {view.until}")
    return low, high


def chosen_by(history: History, view: View) -> Mask:
    return history.matching(sum(read_conditions(view.where, "--where"), ()))


def _axis_of(history: History, view: View) -> Axis:
    """Months do not slide by days, so they are their own step."""
    if view.step is not None:
        return replace(history.axis, step=parse_window(view.step, "--step"))
    window, step = None if view.window is None else parse_window(view.window, "--window"), history.axis.step
    is_own_step = window and window.calendar == MONTHS and step and step.calendar != MONTHS
    return replace(history.axis, step=window) if is_own_step else history.axis


def _newest_by_group(history: History, grouping: Grouping) -> Ints:
    """A quiet segment still belongs in its group's later windows."""
    last = history.frontier.newest()
    if grouping.numbers is None:
        return last
    newest = np.full(len(grouping.segments), -MAX_PANE)
    np.maximum.at(newest, grouping.numbers[: len(last)], last)
    return newest[grouping.numbers[: len(last)]]


def query(history: History, view: View, *, typed: bool = False) -> Iterator[pa.Table]:
    """At least one table. If `typed`, segments that came from tables in Python have the types that they had there."""
    grouping, axis = history.grouping(view.by), _axis_of(history, view)
    if typed:
        grouping.segments.load_types(history.checkpoint.segment_types)
    chosen = chosen_by(history, view)
    settings = replace(history.settings, figures=Settings.of(figures=view.figures).figures)
    settings.check_figures(settings.figures, "--figures")
    results = results_of(settings, grouping.segments, history.join, typed=typed)
    start, high = range_of(history, view)
    low, last = max(start, history.horizon), _newest_by_group(history, grouping)
    panes: StoredPanes = history.panes
    if axis != history.axis:
        panes = steps = LongerSteps(history.panes, history.axis, axis)
        low = max(steps.pane_holding(start), steps.pane_holding(history.horizon, round_up=True))
        high, last = steps.pane_holding(high, round_up=True), steps.holding(last)
        results.axis, results.provisional_from = axis, steps.pane_holding(history.provisional_from)
    if (window := view.window if view.window is not None else view.step) is not None:
        results.length = steps_in(parse_window(window, "--window"), axis.step)
        slices = stored_windows(panes, results.length, low + results.length - 1, high, last)
    else:
        first, stop = panes.extent(low, high) or (0, 0)
        low, high = first if start == -MAX_PANE else low, stop if high == MAX_PANE else high
        total, results.length = panes.total(low, high) if stop > first else NO_PANES, high - low
        slices = iter([Panes(pane_keys(np.int64(high - 1), total.keys), total.states)])
    for windows in chain([NO_PANES], slices):
        windows = history.checkpoint.without_emptied(windows)
        windows = windows if chosen.all() else windows.where(chosen[windows.segments])
        if grouping.numbers is None:
            yield results.table(windows)
        else:
            yield results.table(*pool(windows, np.where(chosen, grouping.numbers, -1)))
