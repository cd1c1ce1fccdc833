"""The page's charts as Plotly figures."""

from dataclasses import replace

import numpy as np
from plotly.graph_objects import Figure

from r2stream.errors import InputError
from r2stream.page.charts import plain
from r2stream.page.question import MAX_LINES, Question, Selection
from r2stream.page.row_charts import RowCharts
from r2stream.page.scope import Scope
from r2stream.page.time_chart import TimeChart
from r2stream.page.why import period_text
from r2stream.query.history import History
from r2stream.stats.figures import CHARTED

_OF_ROWS = {"predicted": RowCharts.predicted, "errors": RowCharts.errors}


def _lines_by(scope: Scope) -> tuple[Selection, ...]:
    grouping = scope.history.grouping(scope.question.by)
    numbers = np.flatnonzero(scope.within)
    groups = np.unique(numbers if grouping.numbers is None else grouping.numbers[numbers])
    if len(groups) > MAX_LINES:
        raise InputError(
            f"that is {len(groups):,} lines, and a plot takes {MAX_LINES}. Choose some with --where"
        )
    named = grouping.segments
    return tuple(
        dict(zip(named.by, named.names[each], strict=True))
        for each in groups[named.ranks()[groups].argsort()]
    )


def plotted(history: History, question: Question, figure: str) -> Figure:
    if figure not in (*CHARTED, *_OF_ROWS):
        raise InputError(f"figure is one of: {', '.join((*CHARTED, *_OF_ROWS))}")
    scope = Scope(history, replace(question, figure=figure if figure in CHARTED else "r2"))
    if question.by:
        scope = Scope(history, replace(scope.question, select=_lines_by(scope)))
    if not scope.figures(scope.period, scope.shown)["rows"]:
        raise InputError("there are no rows to plot, in that range and for those segments")
    if figure in CHARTED:
        chart, title = TimeChart(scope).drawn(), CHARTED[figure]
    elif (rows := RowCharts(scope)).sizes["explained"]:
        chart, title = _OF_ROWS[figure](rows), f"{scope.focus.name}, {period_text(scope, scope.period)}"
    else:
        raise InputError(
            "no row of that window is in the sample. Try a longer one, or a Monitor with a state"
        )
    drawn, name = Figure(chart), history.settings.name
    drawn.update_layout(
        template="plotly_white", title=plain(f"{name}: {title}" if name else title, 120), margin_t=70
    )
    drawn.update_xaxes(fixedrange=False)
    drawn.update_yaxes(fixedrange=False)
    return drawn
