"""How a monitor stands now, in a word: whether it runs, how old its data is, and whether anything is wrong."""

from collections.abc import Iterator
from typing import Any

from r2stream.page.freshness import Freshness, period_age_s
from r2stream.page.health import warnings_of
from r2stream.page.question import Question
from r2stream.page.scope import Scope
from r2stream.page.symptoms import Symptom, Symptoms
from r2stream.page.words import roughly
from r2stream.query.history import History
from r2stream.text.durations import SECOND_US

# Worst first.
STATES = ("failed", "stopped", "firing", "stale", "fell", "poor", "unscored", "warning", "waiting", "ok")
_TREND_POINTS = 40
_MANY_REJECTS = 0.05


def _problems(scope: Scope, freshness: Freshness) -> Iterator[Symptom]:
    history = scope.history
    if freshness.has_stopped:
        yield "stopped", f"The monitor stopped {roughly(freshness.quiet_us or 0)} ago, and judges nothing."
    if firing := [event for event in history.checkpoint.alerts.firing if scope.concerns(event)]:
        yield "firing", firing[0]["title"] + f", and {len(firing) - 1} more" * (len(firing) > 1)
    for side, arrivals in history.checkpoint.arrivals.items():
        if arrivals.rejected_share > _MANY_REJECTS:
            yield "warning", f"About {arrivals.rejected_share:.0%} of the latest {side} were rejected."
    yield from (("warning", scope.zone.retold(text)) for text in warnings_of(history))
    if history.panes.extent(history.horizon) is None:
        yield "waiting", "No rows yet."
        return
    yield from (("stale", text) for text in freshness.doubts())
    yield from Symptoms(scope)
    if history.axis.is_time and history.axis.start_of(scope.period.low) > freshness.now_us:
        yield "warning", "All of its rows are stamped in the future."


def standing(newest: Scope) -> dict[str, Any]:
    freshness = Freshness(newest)
    problems = dict(reversed(list(_problems(newest, freshness))))  # The first of each state stands.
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
        "score_age": period_age_s(scope),
        "provisional": period.high > history.provisional_from,
        "coverage": settled["coverage"] if history.join else None,
        "trend": scope.grid(_TREND_POINTS, chosen).line(chosen)["r2"].tolist() if history.axis.step else [],
    }
