"""Charts of sampled rows, each beside the reference: predicted against actual, and the errors' distribution."""

from typing import Any, NamedTuple

import numpy as np

from r2stream.jit import Floats
from r2stream.page.charts import COLORS, GREY, Chart, chart, faint
from r2stream.page.scope import Scope
from r2stream.query.periods import Period
from r2stream.rows.sample import Kind

_MAX_POINTS = 500
_MIN_BINS, _MAX_BINS = 7, 41
# This share of the rows at each end may be past an axis, and is then drawn at its edge.
_TAIL = 0.005


class _Rows(NamedTuple):
    name: str
    color: str
    y: Floats
    p: Floats
    # How many rows of the stream each stands for.
    multiples: Floats


def _rows_of(scope: Scope, period: Period, name: str, color: str) -> _Rows:
    drawn = (scope.explainer.draws.of(kind, period, scope.focus.chosen) for kind in (Kind.PAIRS, Kind.FAIR))
    scored = [each.where(each.sample.are_scored) for each in drawn]
    y, p = (np.concatenate([each.sample.rows[column] for each in scored]) for column in "yp")
    return _Rows(name, color, y, p, np.concatenate([each.multiples for each in scored]))


def _bounds(columns: list[tuple[Floats, Floats]]) -> tuple[float, float]:
    """Given values and their multiples."""
    ends = [
        np.quantile(values, (_TAIL, 1 - _TAIL), weights=multiples, method="inverted_cdf")
        for values, multiples in columns
        if len(values)
    ]
    low, high = float(np.min(ends)), float(np.max(ends))
    pad = max(0.05 * (high - low), 1e-9 * abs(high)) or 1.0
    return low - pad, high + pad


def _fair_points(rows: _Rows, *, favours_errors: bool) -> Any:
    """Each is kept in step with what it stands for, or large errors would seem common."""
    if not len(rows.y):
        return np.empty(0, np.int64)
    spacing = max(rows.multiples.sum() / _MAX_POINTS, np.quantile(rows.multiples, 0.9 * favours_errors))
    return np.flatnonzero(np.diff((rows.multiples.cumsum() / spacing + 0.5) // 1, prepend=0))


class RowCharts:
    def __init__(self, scope: Scope) -> None:
        self._sides = (
            _rows_of(scope, scope.reference, "reference", GREY),
            _rows_of(
                scope,
                scope.period,
                "explained",
                COLORS[[own is scope.focus for own in scope.lines].index(True)],
            ),
        )
        self._scale = f" ({transform})" if (transform := scope.history.settings.transform) else ""
        self._has_features = scope.history.checkpoint.has_features
        self.sizes = {side.name: len(side.y) for side in self._sides}

    def predicted(self) -> Chart:
        low, high = _bounds([(own, side.multiples) for side in self._sides for own in (side.y, side.p)])
        traces, shapes, axes = [], [], {}
        for side, suffix, domain in zip(self._sides, ("", "2"), ([0, 0.48], [0.52, 1]), strict=True):
            points = _fair_points(side, favours_errors=self._has_features)
            y, p = side.y[points], side.p[points]
            traces.append(
                {
                    "type": "scatter",
                    "name": side.name,
                    "xaxis": f"x{suffix}",
                    "x": y.clip(low, high).tolist(),
                    "y": p.clip(low, high).tolist(),
                    "customdata": np.column_stack((y, p)).tolist(),
                    "hovertemplate": "actual %{customdata[0]:.4~g}<br>predicted %{customdata[1]:.4~g}",
                    "mode": "markers",
                    "marker": {"size": 4.5, "color": faint(side.color, 0.55)},
                    "cliponaxis": False,
                }
            )
            diagonal = {"x0": low, "y0": low, "x1": high, "y1": high, "line": {"color": GREY, "width": 1}}
            shapes.append({"type": "line", "xref": f"x{suffix}"} | diagonal)
            title = {"text": f"actual{self._scale}, {side.name}", "standoff": 4}
            axes[f"xaxis{suffix}"] = {"domain": domain, "range": [low, high], "title": title, "anchor": "y"}
        y_axis = {"range": [low, high], "title": {"text": f"predicted{self._scale}", "standoff": 4}}
        return chart(traces, shapes=shapes, yaxis=y_axis, **axes)

    def errors(self) -> Chart:
        sides = [side for side in self._sides if len(side.y)]
        low, high = _bounds([(side.p - side.y, side.multiples) for side in sides])
        bins = int(np.clip(2 * min(len(side.y) for side in sides) ** 0.5, _MIN_BINS, _MAX_BINS))
        edges, traces = np.linspace(low, high, bins + 1), []
        for side in sides:
            rows = np.histogram((side.p - side.y).clip(low, high), edges, weights=side.multiples)[0]
            traces.append(
                {
                    "type": "bar",
                    "name": side.name,
                    "x": ((edges[:-1] + edges[1:]) / 2).tolist(),
                    "y": (rows / rows.sum()).tolist(),
                    "marker": {"color": faint(side.color, 0.55), "line": {"width": 0}},
                    "hovertemplate": "%{y:.1%} near %{x:.3~g}",
                }
            )
        return chart(
            traces,
            barmode="overlay",
            bargap=0.05,
            showlegend=True,
            legend={"x": 1, "xanchor": "right", "bgcolor": faint(GREY, 0)},
            xaxis={"title": {"text": f"predicted − actual{self._scale}", "standoff": 4}, "zeroline": True},
            yaxis={"tickformat": ".0%"},
        )
