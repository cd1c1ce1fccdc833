"""A scope's score, and why it moved."""

from typing import Any

import numpy as np

from r2stream.page.charts import BAD, COLORS, GOOD, Chart, chart, plain
from r2stream.page.choosing import is_worse
from r2stream.page.freshness import period_age_s
from r2stream.page.scope import Line, Scope
from r2stream.page.words import shown
from r2stream.query.causes import PARTS
from r2stream.query.periods import Period
from r2stream.query.slice_text import conditions_in_words
from r2stream.query.verdict_text import comparison_rows
from r2stream.query.views import View

_PART_COLORS = dict(zip(PARTS, (COLORS[1], COLORS[3], COLORS[0], COLORS[2]), strict=True))


def period_text(scope: Scope, period: Period) -> str:
    step = scope.history.axis.step
    if not (step and period.newest is not None and np.count_nonzero(scope.shown) > 1):
        return scope.zone.period(period)
    steps, back = period.high - period.low, period.newest + 1 - period.high
    rows = f"up to {steps * step.amount:,} rows of each segment"
    return (
        f"{rows}, {back:,} step{'s' * (back > 1)} before its newest"
        if back
        else f"the newest window, of {rows}"
    )


def _scored(scope: Scope, line: Line) -> dict[str, Any]:
    figure, period, reference = scope.question.figure, scope.period, scope.reference
    now, before = (scope.figures(each, line.chosen) for each in (period, reference))
    usual = before[figure]
    if figure == "n":
        usual *= (period.high - period.low) / max(reference.high - reference.low, 1)
    return {
        "select": line.select,
        "name": line.name,
        "is_explained": line is scope.focus,
        "value": now[figure],
        "low": now.get(f"{figure}_low"),
        "high": now.get(f"{figure}_high"),
        "reference_value": usual if before["rows"] else None,
        "has_fallen": figure == "r2" and bool(is_worse(now, before)),
        "n": now["n"],
        "skipped": now["skipped"],
    }


def _ranking(scope: Scope) -> str | None:
    figures = {line.name: scope.figures(scope.period, line.chosen) for line in scope.lines}
    ranked = sorted(
        (name for name in figures if figures[name]["r2"] <= 1), key=lambda name: -figures[name]["r2"]
    )
    if len(ranked) < 2:
        return None
    first, second = ranked[:2]
    scores = [shown("r2", figures[name]["r2"]) for name in ranked]
    said = f"In this window {first} has the best R²: {scores[0]}, against {scores[1]} for {second}."
    is_clear = is_worse(figures[second], figures[first], by=1.0)
    return said + " By itself, that gap may be chance." * (not is_clear)


def _provisional(scope: Scope) -> str | None:
    if scope.period.high <= scope.history.provisional_from or not scope.history.axis.step:
        return None
    coverage = np.nan_to_num(scope.figures(scope.period, scope.focus.chosen)["coverage"])
    said = f"Provisional: {coverage:.0%} of its predictions have a label, and the rest may differ."
    if scope.settled and (settled := scope.figures(scope.settled, scope.focus.chosen))["n"]:
        end = scope.zone.edge(scope.settled.high)
        said += f" The newest settled window, up to {end}, has R² {shown('r2', settled['r2'])}."
    return said


def score(scope: Scope) -> dict[str, Any]:
    return {
        "figure": scope.question.figure,
        "is_newest": scope.is_newest,
        "age": period_age_s(scope),
        "lines": [
            _scored(scope, line) | {"color": own} for line, own in zip(scope.lines, COLORS, strict=False)
        ],
        "period": period_text(scope, scope.period),
        "reference": period_text(scope, scope.reference) if scope.history.axis.step else None,
        "ranking": _ranking(scope),
        "provisional": _provisional(scope),
    }


def verdicts(scope: Scope) -> dict[str, Any] | None:
    """Over all that is stored, as `compare` does, unless a range was asked for."""
    history, question = scope.history, scope.question
    if not history.settings.compares:
        return None
    last = None if question.last == "all" or question.since is not None else question.last
    view = View(since=question.since, until=question.until, last=last)
    rows = [row for row in comparison_rows(history, view, scope.within) if row["sentence"]]
    bounds = (scope.zone.retold(str(rows[0][name])) for name in ("window_start", "window_end") if rows)
    return {
        "range": " to ".join(bounds) if history.axis.is_time else "",
        "models": [{name: row[name] for name in ("verdict", "sentence")} for row in rows],
    }


def _beside_alerts(scope: Scope) -> str:
    """Why a calm sentence can stand under a red banner."""
    cases = scope.history.checkpoint.alerts.cases if scope.is_newest or scope.question.at else ()
    chosen = scope.focus.chosen
    if not any(case.event and 0 <= case.number < len(chosen) and chosen[case.number] for case in cases):
        return ""
    if np.count_nonzero(chosen) > 1:
        return " That is of these segments together. Open an alert to see its own."
    return " That does not clear its alert, which rests on its rule and not on this comparison."


def _causes_chart(found: dict[str, Any]) -> Chart:
    """The split by segment cannot see a slice's cause, and then gives only its total."""
    segments, total = found["segments"], found["mse_change"]
    names = [
        plain(" · ".join("(none)" if own is None else own for own in each["select"].values()), 24)
        for each in segments
    ]
    bars = {part: [each[part] for each in segments] for part in PARTS}
    colors: dict[str, Any] = dict(_PART_COLORS)
    if found["cause"] in PARTS and found["cause"] != max(total, key=lambda part: abs(total[part])):
        bars = {"change": np.sum(list(bars.values()), axis=0).tolist()}
        colors = {"change": [BAD if change > 0 else GOOD for change in bars["change"]]}
    rows = list(range(len(segments)))
    shared = {"type": "bar", "orientation": "h", "y": rows, "hovertemplate": "%{x:.3~g}"}
    return chart(
        [shared | {"name": name, "x": own, "marker": {"color": colors[name]}} for name, own in bars.items()],
        barmode="relative",
        height=84 + 24 * len(rows),
        margin={"l": 8, "r": 8, "t": 8, "b": 24},
        showlegend=len(bars) > 1,
        legend={"orientation": "h", "y": 1, "yanchor": "bottom"},
        yaxis={
            "autorange": "reversed",
            "tickvals": rows,
            "ticktext": [f"{name or 'all rows'} " for name in names],
        }
        | {"showgrid": False, "zeroline": False},
    )


def why(scope: Scope) -> dict[str, Any]:
    found = scope.explainer.explain(scope.period, scope.reference, scope.focus.chosen)
    retold = scope.zone.retold
    is_defined = found["period"]["r2"] <= 1 and found["reference"]["r2"] <= 1
    return found | {
        "sentence": retold(found["sentence"]) + ("" if found["cause"] else _beside_alerts(scope)),
        "slice_name": found["slice"] and conditions_in_words(found["slice"]),
        "has_features": scope.history.checkpoint.has_features,
        "worst_rows": [row | {"time": retold(str(row["time"] or ""))} for row in found["worst_rows"]],
        "chart": _causes_chart(found) if is_defined else None,
    }
