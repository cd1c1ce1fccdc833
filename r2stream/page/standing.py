"""How a monitor stands now, in a word: whether it runs, how old its data is, and whether anything is wrong."""

from typing import Any

import numpy as np

from r2stream.alerts.flow import MIN_SILENCE_US
from r2stream.page.choosing import FALL, is_worse
from r2stream.page.health import warnings_of
from r2stream.page.question import Question
from r2stream.page.scope import Scope
from r2stream.page.words import roughly
from r2stream.query.history import History
from r2stream.rows.counts import LABELS
from r2stream.stats.keys import MAX_PANE
from r2stream.text.durations import MINUTE_US, SECOND_US
from r2stream.text.times import now_us

# Worst first.
STATES = ("failed", "stopped", "firing", "stale", "fell", "unscored", "warning", "waiting", "ok")
_RUNNING_US = 30 * SECOND_US
_MIN_SLACK_US = 10 * MINUTE_US
_TREND_POINTS = 40
_MOSTLY_INVALID = 0.5


def max_score_age_us(history: History) -> int:
    """Labels may come in batches as far apart as their delay, so that counts twice."""
    wait_us = (history.join and history.join.mature_after_us) or 0
    step_us = history.settings.duration_us("step") or 0
    return 2 * wait_us + step_us + max(history.length * step_us, _MIN_SLACK_US)


class Freshness:
    """Of a scope's segments, whatever its period."""

    def __init__(self, scope: Scope) -> None:
        history, self.now_us = scope.history, now_us()
        run, arrivals = history.checkpoint.health, history.checkpoint.arrivals
        self.quiet_us = self.now_us - run.updated_us if run else None
        self.is_running = self.quiet_us is not None and self.quiet_us < _RUNNING_US
        self.has_stopped = bool(run and run.is_continuous) and not self.is_running
        rows = [each for side, each in arrivals.items() if side != LABELS]
        # A slow feed is not stale between its usual deliveries.
        self._pause_us = 3 * max((each.usual_pause_us for each in arrivals.values()), default=0) // 2
        patience_us = min(max(history.window_us or MIN_SILENCE_US, MINUTE_US), MIN_SILENCE_US)
        ages_us = [self.now_us - each.last_us for each in rows]
        self.is_stale = any(
            age_us > max(patience_us, 3 * each.usual_pause_us // 2)
            for age_us, each in zip(ages_us, rows, strict=True)
        )
        self._history, end = history, scope.end_of(scope.shown)
        if history.axis.is_time and end > 1 - MAX_PANE:
            ages_us.append(self.age_of(end))
            self.is_stale |= self.is_too_old(end)
        # Since the last record came, or the newest pane ended if that is longer.
        self.age_us = max(ages_us, default=None)

    def age_of(self, end: int) -> int:
        return max(self.now_us - self._history.axis.start_of(end), 0)

    def is_too_old(self, end: int) -> bool:
        history = self._history
        return history.axis.is_time and self.age_of(end) > max_score_age_us(history) + self._pause_us


def _problems(scope: Scope, freshness: Freshness) -> dict[str, str]:
    """A sentence for each state that applies."""
    history, found = scope.history, {}
    if freshness.has_stopped:
        found["stopped"] = f"The monitor stopped {roughly(freshness.quiet_us or 0)} ago, and judges nothing."
    if firing := history.checkpoint.alerts.firing:
        found["firing"] = firing[0]["title"] + f", and {len(firing) - 1} more" * (len(firing) > 1)
    if warnings := warnings_of(history):
        found["warning"] = scope.zone.retold(warnings[0])
    if history.panes.extent(history.horizon) is None:
        return found | {"waiting": "No rows yet."}
    if freshness.is_stale:
        found["stale"] = (
            f"The newest row is {roughly(freshness.age_us or 0)} old, so this score is not current."
        )
    elif freshness.is_too_old(scope.period.high):
        found["stale"] = f"The newest score is {roughly(freshness.age_of(scope.period.high))} old."
    now, before = (scope.figures(each, scope.focus.chosen) for each in (scope.period, scope.reference))
    # A target that narrows each night is no fault of the model's.
    if is_worse(now, before) and now["rmse"] ** 2 > FALL * before["rmse"] ** 2:
        early = ", on the labels so far" * (scope.period.high > history.provisional_from)
        found["fell"] = f"R² fell from {before['r2']:.3f} to {now['r2']:.3f}{early}."
    if now["invalid"] > _MOSTLY_INVALID:
        found["unscored"] = f"{now['invalid']:.0%} of the newest rows are invalid."
    elif np.isnan(now["r2"]):
        found["unscored"] = "R² is undefined in the newest window."
    return found


def standing(newest: Scope) -> dict[str, Any]:
    freshness = Freshness(newest)
    problems = _problems(newest, freshness)
    return {
        "state": next((state for state in STATES if state in problems), "ok"),
        "problems": {state: problems[state] for state in STATES if state in problems},
        "age": None if freshness.age_us is None else freshness.age_us / 1e6,
        "is_running": freshness.is_running,
        "as_of": newest.zone.time(freshness.now_us // SECOND_US * SECOND_US),
    }


def failed(why: str, known: dict[str, Any]) -> dict[str, Any]:
    """`known` is a standing or a glance, as of its last commit."""
    problems = {state: text for state, text in known.get("problems", {}).items() if state != "stopped"}
    return known | {"state": "failed", "problems": {"failed": why} | problems, "is_running": False}


def glance(history: History) -> dict[str, Any]:
    """A monitor's line in the overview, with the score that its page opens on."""
    scope = Scope(history, Question())
    found = standing(scope) | {"alerts": [event["title"] for event in history.checkpoint.alerts.firing]}
    if "waiting" in found["problems"]:
        return found
    chosen, period = scope.focus.chosen, scope.period
    now, before = (scope.figures(each, chosen) for each in (period, scope.reference))
    settled = scope.figures(scope.settled, chosen) if scope.settled else now
    return found | {
        "of": scope.focus.name,
        "score": now["r2"],
        "reference_score": before["r2"],
        "n": now["n"],
        "provisional": period.high > history.provisional_from,
        "coverage": settled["coverage"] if history.join else None,
        "trend": scope.grid(_TREND_POINTS, chosen).line(chosen)["r2"].tolist() if history.axis.step else [],
    }
