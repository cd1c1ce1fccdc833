"""The answers of the JSON API about one monitor. docs/http.md describes them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from r2stream.errors import InputError
from r2stream.page.health import about, health
from r2stream.page.question import Question
from r2stream.page.scope import Scope
from r2stream.page.segments import Segments
from r2stream.page.series import FOR_A_SERIES, described
from r2stream.page.time_chart import POINTS
from r2stream.page.whole import whole_page
from r2stream.query.history import History


def _scope(history: History, question: Question) -> Scope:
    """Unlike the page, these pool what no `select` tells apart."""
    return Scope(history, replace(question, select=question.select or ({},)))


def _with_rows(history: History, question: Question) -> Scope:
    scope = _scope(history, question)
    if history.axis.step and not scope.shown.any():
        raise InputError("there are no rows for these segments")
    return scope


def _series(history: History, question: Question) -> dict[str, Any]:
    scope = _scope(history, question)
    grid = scope.grid(POINTS, scope.shown, FOR_A_SERIES)
    return described(history, grid, [line[:2] for line in scope.lines]) | {
        "coarsened": grid.length != scope.length
    }


def _explain(history: History, question: Question) -> dict[str, Any]:
    scope = _with_rows(history, question)
    return scope.explainer.explain(scope.period, scope.reference, scope.shown)


def _segments(history: History, question: Question) -> dict[str, Any]:
    scope = _with_rows(history, question)
    listed = np.logical_or.reduce(list(map(history.select, scope.question.select)))
    return Segments(scope, listed & scope.within).described()


VIEWS: dict[str, Callable[[History, Question], dict[str, Any]]] = {
    "about": lambda history, _: about(history),
    "view": whole_page,
    "series": _series,
    "segments": _segments,
    "explain": _explain,
    "health": lambda history, _: health(history),
}
