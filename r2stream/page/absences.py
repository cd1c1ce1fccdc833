"""Segments whose rows or labels have stopped, while the others' go on."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from r2stream.alerts.absences import version_fields
from r2stream.alerts.rules import MIN_ROWS
from r2stream.alerts.siblings import siblings_of
from r2stream.jit import Floats, Ints
from r2stream.page.looks import Look
from r2stream.page.scope import Scope
from r2stream.page.seasons import WEEK, days_before
from r2stream.query.periods import REFERENCE_WINDOWS, Period
from r2stream.stats.keys import MAX_PANE
from r2stream.text.buffers import Mask

# Rows, or labels, that were to be expected. With so many, having none or under half is no chance.
_MISSED = 30
_LOST = 0.5


class LostLabels(NamedTuple):
    segments: Mask
    # Each one's coverage.
    now: Floats
    usual: Floats


class Absences:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._history, self._windows = scope, scope.history, scope.windows
        current = scope.history.frontier.current
        self.last_panes: Ints = np.pad(
            current, (0, len(scope.shown) - len(current)), constant_values=-MAX_PANE
        )

    def _look_to(self, high: int) -> Look:
        length = self._history.length
        return Look.at(self._history, Period(high - length, high), REFERENCE_WINDOWS * length)

    def _missed_since(self, then: Period, lately: Period) -> Floats:
        """The rows to be expected now from those then, unless another version has taken them over."""
        segments, rows = self._history.segments, self._windows(lately)["rows"]
        usual = self._windows(then)["rows"] * (lately.high - lately.low) / (then.high - then.low)
        is_missed = usual >= MIN_ROWS
        if versions := version_fields(segments.by):
            is_missed &= ~(siblings_of(segments).most(rows - usual, versions) >= usual / 3)
        return np.where(is_missed, usual * rows.sum() / max(usual.sum(), 1), 0.0)

    def _usual_times(self, look: Look, is_silent: Mask) -> Iterator[tuple[Period, Mask]]:
        """The same time of the week. For a younger segment, of its last day; failing that, the time just before."""
        history, week_ago = self._history, days_before(self._history, self._scope.period, WEEK)
        earlier_week = Period(days_before(history, week_ago, WEEK).low, week_ago.low)
        if (is_old := is_silent & (self._windows(earlier_week)["rows"] > 0)).any():
            yield from ((days_before(history, look.period, weeks * WEEK), is_old) for weeks in (1, 2))
        is_left = is_silent & ~is_old
        for days in range(1, WEEK + 1):
            then = days_before(history, look.period, days)
            if (had_rows := is_left & (self.last_panes >= then.high - 1)).any():
                yield then if then.low >= history.first_pane else look.recent, had_rows
                is_left &= ~had_rows

    def missed_rows(self) -> Floats:
        """By segment, or 0. After a week of silence it has retired."""
        history, missed = self._history, np.zeros(len(self.last_panes))
        if not (
            history.axis.is_time and (self._scope.shown & (self.last_panes < self._scope.period.low)).any()
        ):
            return missed
        newest = self._look_to(self._scope.period.high - 1)  # The last pane may yet get its rows.
        is_open = self._scope.shown & (self.last_panes >= days_before(history, newest.period, WEEK).low)
        for look in newest.widened():
            is_open &= (self.last_panes < look.period.low) & (missed == 0)
            if not is_open.any():
                break
            for then, among in self._usual_times(look, is_open):
                expected = self._missed_since(then, look.period)
                missed = np.where(among & (expected >= _MISSED), expected, missed)
        return missed

    def _labelled_to(self) -> int:
        """Where the windows end whose labels are overdue. The loss of some may itself keep one from settling."""
        history, due = self._history, self._history.provisional_from
        if history.join and history.join.late_delay_us is not None:
            due = max(due, history.axis.pane_at(history.join.clock_us - 2 * history.join.late_delay_us))
        return min(self._scope.period.high, due)

    def _have_lost_labels(self, period: Period, stretch: Period) -> Mask:
        now, before = self._windows(period), self._windows(stretch)
        is_telling = np.minimum(now["rows"] * before["coverage"], before["n"]) >= _MISSED
        have_lost: Mask = is_telling & (now["coverage"] < _LOST * before["coverage"])
        return have_lost

    def lost_labels(self) -> LostLabels | None:
        history, windows, is_open = self._history, self._windows, self._scope.shown.copy()
        high = self._labelled_to()
        is_known = history.join and history.axis.is_time and high > history.first_pane
        for look in self._look_to(high).widened() if is_known else ():
            now, have_lost = windows(look.period), partial(self._have_lost_labels, look.period)
            is_open &= ~(now["coverage"] >= _LOST) & (self.last_panes >= look.recent.low)
            if news := look.news(
                is_open & (now["rows"] >= _MISSED), have_lost, lambda each: -windows(each)["coverage"]
            ):
                each = map(windows, look.stretches())
                usual = np.fmax.reduce(
                    [np.where(own["n"] >= _MISSED, own["coverage"], np.nan) for own in each]
                )
                return LostLabels(news[1], now["coverage"], usual)
            if not (is_open := is_open & (now["rows"] < 10 * _MISSED)).any():
                break
        return None
