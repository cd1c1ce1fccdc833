"""Whether a monitor runs, and how old its data is."""

from collections.abc import Iterator

from r2stream.alerts.flow import MIN_SILENCE_US
from r2stream.page.scope import Scope
from r2stream.page.words import roughly
from r2stream.query.history import History
from r2stream.rows.counts import LABELS, PREDICTIONS
from r2stream.stats.keys import MAX_PANE
from r2stream.store.checkpoint import Arrivals
from r2stream.text.durations import MINUTE_US, SECOND_US
from r2stream.text.times import now_us

_RUNNING_US = 30 * SECOND_US
_MIN_SLACK_US = 10 * MINUTE_US


def max_score_age_us(history: History) -> int:
    """Labels may come in batches as far apart as their delay, so that counts twice."""
    wait_us = 2 * ((history.join and history.join.mature_after_us) or 0)
    step_us = history.settings.duration_us("step") or 0
    return wait_us + step_us + max(history.length * step_us, _MIN_SLACK_US)


def _age_us(history: History, end: int, at_us: int) -> int:
    return max(at_us - history.axis.start_of(end), 0)


def period_age_s(scope: Scope) -> float | None:
    history = scope.history
    return _age_us(history, scope.period.high, now_us()) / 1e6 if history.axis.is_time else None


class Freshness:
    """Of a scope's segments, whatever its period."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._history, self.now_us = scope, scope.history, now_us()
        history, run = self._history, self._history.checkpoint.health
        self.quiet_us = self.now_us - run.updated_us if run else None
        self.is_running = self.quiet_us is not None and self.quiet_us < _RUNNING_US
        self.has_stopped = bool(run and run.is_continuous) and not self.is_running
        self._arrivals = history.checkpoint.arrivals
        rows = [each for side, each in self._arrivals.items() if side != LABELS]
        ages_us, end = [self.now_us - each.last_us for each in rows], scope.end_of(scope.shown)
        self.is_stale = any(map(self._is_late, rows))
        if history.axis.is_time and end > 1 - MAX_PANE:
            ages_us.append(self._age_of_rows(end))
            self.is_stale |= self._is_too_old(end)
        if (
            (activity := history.checkpoint.activity)
            and history.silences[scope.shown].all()
            and scope.shown.any()
        ):
            heard_us = int(activity.of_segments(len(scope.shown))["wall_us"][scope.shown].max())
            ages_us.append(self.now_us - heard_us if heard_us else activity.busy_us)
            self.is_stale = True
        # Since a usable record last came, or since the newest row's time if that is longer.
        self.age_us = max(ages_us, default=None)

    def _is_late(self, arrivals: Arrivals) -> bool:
        """A slow feed is not, between its usual deliveries."""
        patience_us = min(max(self._history.window_us or MIN_SILENCE_US, MINUTE_US), MIN_SILENCE_US)
        return self.now_us - arrivals.last_us > max(patience_us, 3 * arrivals.usual_pause_us // 2)

    def _age_of(self, end: int) -> int:
        return _age_us(self._history, end, self.now_us)

    def _age_of_rows(self, end: int) -> int:
        """A long pane may not have ended yet. How far the rows were read is then nearer the truth."""
        reading, start_us = self._history.checkpoint.reading, self._history.axis.start_of(end - 1)
        sides = (own for side, own in (reading.lanes if reading else {}).items() if side != LABELS)
        reached_us = max((lane.furthest_us for own in sides for lane in own.values()), default=start_us - 1)
        return max(self._age_of(end), self.now_us - reached_us if reached_us >= start_us else 0)

    def _is_too_old(self, end: int) -> bool:
        history = self._history
        pause_us = 3 * max((each.usual_pause_us for each in self._arrivals.values()), default=0) // 2
        limit_us = max_score_age_us(history)
        # No label comes later than the one, and next to none has come later than half of the other.
        late_us = history.join and history.join.late_delay_us
        for delay_us in filter(None, (history.settings.duration_us("max_delay"), 2 * (late_us or 0))):
            limit_us = min(limit_us, delay_us + max(2 * history.window_us, _MIN_SLACK_US))
        return history.axis.is_time and self._age_of(end) > limit_us + pause_us

    def doubts(self) -> Iterator[str]:
        """Why the score is not current."""
        checkpoint, end = self._history.checkpoint, self._scope.period.high
        if self.is_stale:
            yield f"The newest row is {roughly(self.age_us or 0)} old, so this score is not current."
        if self._is_too_old(end):
            yield f"The newest score is {roughly(self._age_of(end))} old."
        labels = self._arrivals.get(LABELS)
        if labels and checkpoint.counts[PREDICTIONS].waiting and self._is_late(labels):
            yield f"No label has come for {roughly(self.now_us - labels.last_us)}."
        for origin in checkpoint.origins.values():
            if origin.end is not None and self._is_too_old(origin.end):
                yield f"One of the states in this merge has had no row for {roughly(self._age_of(origin.end))}."
