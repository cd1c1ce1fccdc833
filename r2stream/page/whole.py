"""All of a monitor's page, from one commit of its state."""

from typing import Any

from r2stream.page.alerts import alerts
from r2stream.page.health import about, health
from r2stream.page.question import Question
from r2stream.page.row_charts import RowCharts
from r2stream.page.scope import Scope
from r2stream.page.segments import Segments
from r2stream.page.standing import standing
from r2stream.page.time_chart import TimeChart
from r2stream.page.why import score, verdicts, why
from r2stream.query.history import History


def _over_time(scope: Scope) -> dict[str, Any] | None:
    if not (step := scope.history.axis.step):
        return None
    chart = TimeChart(scope)
    return {
        "chart": chart.drawn(),
        "window": str(step.times(chart.grid.length)),
        "coarsened": chart.grid.length != scope.length,
        "window_end": [scope.history.edge(end) for end in chart.grid.ends.tolist()],
    }


def _rows(scope: Scope) -> dict[str, Any]:
    charts = RowCharts(scope)
    drawn = {"predicted": charts.predicted(), "errors": charts.errors()} if charts.sizes["explained"] else {}
    return {"sampled": charts.sizes} | drawn


def whole_page(history: History, question: Question) -> dict[str, Any]:
    scope = Scope(history, question)
    # How things stand does not depend on the period that is being looked at.
    newest = (
        scope
        if scope.is_newest
        else Scope(history, Question(question.filter, question.where, zone=question.zone), scope.explainer)
    )
    of_all = newest if newest.shown.all() else Scope(history, Question(zone=question.zone), scope.explainer)
    found = {
        "about": about(history) | {"zone": scope.zone.name},
        "standing": standing(newest),
        "alerts": alerts(newest, of_all),
        "health": health(history) | {"alerts": None},
    }
    found["health"]["warnings"] = list(map(scope.zone.retold, found["health"]["warnings"]))
    if not found["about"]["has_rows"]:
        return found
    segments = Segments(scope, scope.within).described()
    for row in segments["silent"]:
        row["last_row"] = row["last_row"] and scope.zone.retold(row["last_row"])
    return found | {
        "score": score(scope),
        "over_time": _over_time(scope),
        "why": why(scope),
        "verdicts": verdicts(scope),
        "segments": segments,
        "rows": _rows(scope),
    }
