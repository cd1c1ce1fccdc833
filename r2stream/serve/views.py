"""The answers of the JSON API. docs/http.md describes them."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import numpy as np
from starlette.datastructures import QueryParams

from r2stream.errors import InputError
from r2stream.query.explain import Explainer
from r2stream.query.history import History
from r2stream.query.periods import Period, newest_settled_end, periods, totals_of
from r2stream.query.results import pool
from r2stream.rows.counts import PREDICTIONS, rejected_name
from r2stream.rows.rejects import MEANINGS
from r2stream.rows.segments import show_name
from r2stream.serve.series import lines_of, plan, read_stretches, series, shown_of, windows_on
from r2stream.settings import steps_in
from r2stream.stats.figures import STATUSES, figures_of
from r2stream.stats.keys import MAX_PANE
from r2stream.text.buffers import Mask
from r2stream.text.durations import parse_window
from r2stream.text.times import now_us

MAX_LINES = 8
MAX_SEGMENTS = 500
_DEFAULT_WINDOWS = 24
_POINTS = 720
_SPARK_POINTS = 40


def _selections(query: QueryParams) -> list[dict[str, str | None]]:
    if len(query.getlist("select")) > MAX_LINES:
        raise InputError(f"at most {MAX_LINES} selections can be compared")
    try:
        texts = query.getlist("select") or ["{}"]
        return [msgspec.json.decode(text, type=dict[str, str | None]) for text in texts]
    except msgspec.DecodeError:
        raise InputError('select is a JSON object of segment fields, such as {"model": "a"}') from None


def _chosen(history: History, selections: Iterable[dict[str, str | None]]) -> Mask:
    chosen: Mask = np.logical_or.reduce(list(map(history.select, selections)))
    return chosen


def _length(history: History, query: QueryParams) -> int:
    if "window" not in query:
        return history.length
    return steps_in(parse_window(query["window"], "window"), history.axis.step)


def _span(history: History, query: QueryParams) -> Period:
    """Cut to the stored panes. `last` counts back from the newest pane that has begun."""
    if history.axis.step is None:
        raise InputError("this state was kept without a window, so it has no series")
    first, stop = history.panes.extent(history.horizon) or (0, 0)
    begun = int(history.frontier.current.max(initial=-MAX_PANE)) + 1
    high = begun if begun > first else stop
    if "until" in query:
        high = min(history.bound(query["until"], "until", round_up=True), stop)
    if "since" in query:
        low = history.bound(query["since"], "since", round_up=False)
    elif query.get("last") == "all":
        low = first
    elif "last" in query:
        low = history.start_of_last(query["last"], "last", high)
    else:
        low = high - _DEFAULT_WINDOWS * max(_length(history, query), 2)
    return Period(min(max(low, first), high), high)


def _periods(history: History, query: QueryParams, chosen: Mask) -> tuple[Period, Period]:
    """The window that ends `at`, or else the range's newest settled one, and its reference."""
    if history.axis.step is None:
        return Period(0, 1), Period(0, 0)
    span, length, reference = _span(history, query), _length(history, query), query.get("reference", "start")
    if "at" in query:
        high = history.bound(query["at"], "at", round_up=True)
    else:
        high = min(span.high, newest_settled_end(history, chosen))
    newest = high - 1 if history.axis.in_rows and not query.keys() & {"at", "until"} else None
    period = Period(high - length, high, newest)
    if "reference_since" in query or "reference_until" in query:
        bounds = (query.get("reference_since"), query.get("reference_until"))
        return periods(history, chosen, history.edge(period.low), history.edge(high), *bounds)
    if reference == "start":
        stop = min(span.low + max((span.high - span.low) // 2, length), period.low)
        return period, Period(min(span.low, stop - length), stop, newest)
    back = length
    if reference != "previous":
        back = high - history.start_of_last(reference, "reference", high)
    return period, Period(max(period.low - back, -MAX_PANE), max(period.high - back, -MAX_PANE), newest)


def about(history: History, _query: QueryParams) -> dict[str, Any]:
    extent, settings = history.panes.extent(history.horizon), history.settings
    return {
        "by": settings.by,
        "window": settings.window,
        "step": settings.step,
        "step_length": history.axis.step.amount if history.axis.step else None,
        "in_rows": history.axis.in_rows,
        "timezone": settings.timezone,
        "joined": history.join is not None,
        "segments": len(history.segments),
        "has_rows": extent is not None,
        "start": extent and history.edge(extent[0]),
        "end": extent and history.edge(extent[1]),
    }


def series_view(history: History, query: QueryParams) -> dict[str, Any]:
    selections = list(map(history.of_one_predictor, _selections(query)))
    return series(history, _span(history, query), _length(history, query), selections, _POINTS)


def explain_view(history: History, query: QueryParams) -> dict[str, Any]:
    chosen = _chosen(history, map(history.of_one_predictor, _selections(query)))
    return Explainer(history).explain(*_periods(history, query, chosen), chosen)


def segments_view(history: History, query: QueryParams) -> dict[str, Any]:
    limit = query.get("limit", "50")
    if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= MAX_SEGMENTS):
        raise InputError(f"limit is from 1 to {MAX_SEGMENTS}")
    chosen, grouping = _chosen(history, _selections(query)), history.grouping(query.getlist("by") or None)
    groups = np.arange(len(chosen)) if grouping.numbers is None else grouping.numbers
    period, reference = _periods(history, query, chosen)
    totals = (totals_of(history, each) for each in (period, reference))
    now, before = (pool(each.where(chosen[each.keys]), groups)[0] for each in totals)
    figures, usual = figures_of(now.states), np.full(len(grouping.segments), np.nan)
    usual[before.keys] = figures_of(before.states)["r2"]
    # A segment whose every row is invalid has no R², and is the worst of all.
    scores = np.where(figures["skipped"] > figures["n"], -np.inf, figures["r2"])
    worst = np.argsort(scores, kind="stable")[: int(limit)]
    lines = np.full(len(grouping.segments), -1)
    lines[now.keys[worst]] = range(len(worst))
    sparks = np.empty((len(worst), 0))
    if history.axis.step:
        grid = plan(history, _span(history, query), _length(history, query), _SPARK_POINTS)
        windows = windows_on(grid, read_stretches(history, grid), np.where(chosen, lines[groups], -1))
        sparks = lines_of(grid, windows, len(worst), ("r2",))["r2"]
    coverage, whole_error, by = figures["coverage"], figures["ss_res"].sum(), grouping.segments.by
    rows = [
        {name: figures[name][row].item() for name in shown_of(history)}
        | {
            "select": dict(zip(by, grouping.segments.names[now.keys[row]], strict=True)),
            "name": show_name(by, grouping.segments.names[now.keys[row]]) or "all rows",
            "status": STATUSES[figures["status"][row]],
            "reference_r2": float(usual[now.keys[row]]),
            "error_share": float(figures["ss_res"][row] / whole_error) if whole_error else 0.0,
            "coverage": float(coverage[row]),
            "sparkline": spark,
        }
        for row, spark in zip(worst.tolist(), sparks.tolist(), strict=True)
    ]
    return {
        "start": history.edge(period.low),
        "end": history.edge(period.high),
        "count": len(now.keys),
        "segments": rows,
    }


def health(history: History, _query: QueryParams) -> dict[str, Any]:
    checkpoint, join = history.checkpoint, history.join
    counts, run, alerts = checkpoint.counts, checkpoint.health, checkpoint.alerts
    predictions = counts[PREDICTIONS]
    usable = predictions.paired + predictions.waiting + predictions.expired

    def seconds(duration_us: int | None) -> float | None:
        return None if duration_us is None else duration_us / 1e6

    return {
        "seconds_since_commit": seconds(now_us() - run.updated_us if run else None),
        "rows_per_second": run and run.rows_per_second,
        "lag_records": run and run.lag_records,
        "unread_sources": run and run.unread_sources,
        "warnings": [*alerts.troubles, *(run.warnings.values() if run else ())],
        "failing_couriers": len(alerts.troubles),
        "counts": counts.named(),
        "coverage": predictions.paired / usable if usable else None,
        "label_delay_median_seconds": seconds(join.median_delay_us if join else None),
        "label_delay_p99_seconds": seconds(join.late_delay_us if join else None),
        "rejects": [
            {"side": side, "cause": cause, "meaning": MEANINGS[cause], "count": count}
            | {
                "examples": [
                    {"place": place, "record": record}
                    for place, record in checkpoint.examples.get(rejected_name(side, cause), ())
                ]
            }
            for side, cause, count in counts.rejected()
        ],
        "alerts": {
            "rules": alerts.rules,
            "firing": alerts.firing,
            "recent": [
                {name: event[name] for name in ("time", "state", "title", "detail")}
                for event in reversed(alerts.recent)
            ],
        },
    }


VIEWS: dict[str, Callable[[History, QueryParams], dict[str, Any]]] = {
    "about": about,
    "series": series_view,
    "segments": segments_view,
    "explain": explain_view,
    "health": health,
}
