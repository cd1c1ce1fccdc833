"""A figure over time, with the period that is explained and its reference."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from r2stream.jit import Floats
from r2stream.page.charts import BAD, COLORS, GREY, Chart, chart, faint, plain
from r2stream.page.freshness import Freshness
from r2stream.page.scope import Line, Scope
from r2stream.page.series import FOR_A_CHART
from r2stream.page.words import roughly, shown
from r2stream.stats.figures import CHARTED, STATUSES

POINTS = 720
_SCORES = ("r2", "skill")
_REASONS = {"too_few_rows": "fewer than two usable rows", "constant_target": "the target is constant"}
# A silence takes up to so many times the room of the data, and at least this share of it.
_MAX_SILENCE, _MIN_SILENCE = 1.0, 0.25
# Rows that are so many times older than they are long were never live, unless a run says so.
_HISTORIC = 10

Figures = dict[str, Floats]


def axis_range(figure: str, values: Floats) -> tuple[float, float]:
    """A score's stops at −1 unless most are lower, so that one wild window cannot flatten the rest."""
    values = values[np.isfinite(values)]
    if not len(values):
        return 0.0, 1.0
    if figure not in _SCORES:
        low, high = values.min() if figure in ("bias", "pred_mean") else 0.0, values.max()
        pad = 0.08 * (high - low) or 0.08 * abs(high) or 1.0
        return float(low - pad), float(high + pad)
    floor = min(-1, 3 * np.median(values))
    low, high = values[values >= floor].min(), values.max()
    pad = max(0.12 * (high - low), 0.02)
    return float(low - pad * (2 if values.min() < floor else 1)), float(min(high + pad, 1 + pad / 4))


def _listed(values: Floats) -> list[float | None]:
    return [value if value - value == 0 else None for value in values.tolist()]


class TimeChart:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._figure, self._axis = scope, scope.question.figure, scope.history.axis
        self.grid = grid = scope.grid(POINTS, scope.shown, FOR_A_CHART)
        self._ends = self._axis.starts_of(grid.ends)
        self._x = scope.zone.positions(self._ends)
        self._is_provisional = grid.ends > scope.history.provisional_from
        self._lines = [self._until_its_last_row(line) for line in scope.lines]
        self._explained = [scope.figures(scope.period, line.chosen)[self._figure] for line in scope.lines]
        values = np.concatenate([self._explained, *(line[self._figure] for line in self._lines)])
        self._low, self._high = axis_range(self._figure, values)
        # Where undefined and off-scale windows are marked.
        self._foot = self._low + 0.025 * (self._high - self._low)

    def _until_its_last_row(self, line: Line) -> Figures:
        """Windows that slide on over old rows would hide that no new ones come."""
        is_after = self.grid.ends - self.grid.stride >= self._scope.end_of(line.chosen)
        figures = self.grid.line(line.chosen)
        return {name: np.where(is_after & self._axis.is_time, np.nan, own) for name, own in figures.items()}

    def _band(self, figures: Figures, color: str) -> dict[str, Any]:
        lows, highs = (np.maximum(figures[f"{self._figure}_{end}"], self._low) for end in ("low", "high"))
        points = np.flatnonzero(~np.isnan(lows + highs))
        x: list[Any] = []
        y: list[float | None] = []
        for run in np.split(points, np.flatnonzero(np.diff(points) > 1) + 1):
            x += [*(self._x[point] for point in (*run, *run[::-1])), None]
            y += [*highs[run].tolist(), *lows[run[::-1]].tolist(), None]
        fill = {"fill": "toself", "fillcolor": faint(color, 0.17)}
        return {"x": x, "y": y, "mode": "none", "hoverinfo": "skip", "showlegend": False} | fill

    def _tooltips(self, name: str, figures: Figures) -> Iterator[str]:
        figure, own = self._figure, {name: values.tolist() for name, values in figures.items()}
        for point, rows in enumerate(own["n"]):
            said = f"<b>{CHARTED[figure]} {shown(figure, own[figure][point])}</b>"
            if rows != rows:
                yield f"{name}undefined: no rows"
                continue
            if reason := figure == "r2" and _REASONS.get(STATUSES[int(own["status"][point])]):
                said = f"undefined: {reason}"
            elif figure in _SCORES and own[f"{figure}_low"][point] == own[f"{figure}_low"][point]:
                said += f" ({' to '.join(shown(figure, own[f'{figure}_{end}'][point]) for end in ('low', 'high'))})"
            said += f"<br>{rows:,.0f} rows" + f", {own['skipped'][point]:,.0f} skipped" * bool(
                own["skipped"][point]
            )
            if self._is_provisional[point]:
                said += f", provisional: {own['coverage'][point]:.0%} labelled"
            yield name + said

    def _traces(self, line: Line, figures: Figures, color: str) -> Iterator[dict[str, Any]]:
        values, name = figures[self._figure], plain(line.name)
        y, is_undefined = np.maximum(values, self._foot), np.isnan(values)
        if self._figure in _SCORES:
            yield self._band(figures, color)
        stroke = {"x": self._x, "mode": "lines", "hoverinfo": "skip", "name": name}
        is_dotted = self._is_provisional | np.append(self._is_provisional[1:], False)
        yield stroke | {"y": _listed(np.where(self._is_provisional, np.nan, y)), "line": {"color": color}}
        dotted = {"line": {"color": color, "dash": "dot"}, "showlegend": False}
        yield stroke | {"y": _listed(np.where(is_dotted, y, np.nan))} | dotted
        is_alone = np.append(True, is_undefined[:-1]) & np.append(is_undefined[1:], True)
        kinds = [is_undefined, values < self._foot, is_alone]
        yield {  # It carries the tooltips, and marks undefined, off-scale and lone windows.
            "x": self._x,
            "y": np.where(is_undefined, self._foot, y).tolist(),
            "mode": "markers",
            "showlegend": False,
            "hoverinfo": "text",
            "text": list(self._tooltips(f"{name}<br>" * (len(self._lines) > 1), figures)),
            "marker": {
                "color": color,
                "line": {"width": 0.8, "color": color},
                "symbol": np.select(kinds[:2], ["x-thin-open", "triangle-down"], "circle").tolist(),
                "size": np.select(kinds, [4, 11, 6], 0.1).tolist(),
            },
        }

    def _dates(self) -> dict[str, Any]:
        """An unseen trace, so that each tooltip opens with its window's bounds."""
        starts = self._axis.starts_of(self.grid.ends - self.grid.length).tolist()
        texts = list(map(self._scope.zone.between, starts, self._ends.tolist(), strict=True))
        unseen = {"mode": "markers", "marker": {"size": 0.1, "color": faint(GREY, 0)}, "showlegend": False}
        return {"x": self._x, "y": [self._foot] * len(texts), "text": texts, "hoverinfo": "text"} | unseen

    def _position(self, start: int) -> Any:
        return self._scope.zone.positions(np.array([start]))[0]

    def _shade(self, start: int, end: int, text: str, color: str, place: str) -> dict[str, Any]:
        label = {"text": text, "textposition": place, "font": {"size": 11, "color": GREY}}
        bounds = {"x0": self._position(start), "x1": self._position(end), "y0": 0, "y1": 1, "yref": "paper"}
        return {
            "type": "rect",
            "layer": "below",
            "fillcolor": color,
            "line": {"width": 0},
            "label": label,
        } | bounds

    def _silence(self, first: int, last: int) -> tuple[int, list[dict[str, Any]]]:
        """Where the axis ends, and a shade for the time since the newest row."""
        scope, freshness = self._scope, Freshness(self._scope)
        if not (self._axis.is_time and freshness.is_stale and scope.question.until is None):
            return last, []
        age_us, width = freshness.age_us or 0, last - first + self._axis.step.amount if self._axis.step else 0
        if age_us > _HISTORIC * width and not (freshness.is_running or freshness.has_stopped):
            return last, []
        since_us = min(self._axis.start_of(scope.end_of(scope.shown)), max(freshness.now_us - age_us, last))
        end = freshness.now_us if age_us <= _MAX_SILENCE * width else last + int(_MIN_SILENCE * width)
        text = f"no rows for {roughly(age_us)}"
        return max(end, last), [self._shade(since_us, max(end, last), text, faint(BAD, 0.12), "middle right")]

    def drawn(self) -> Chart:
        scope, axis = self._scope, self._axis
        period, reference = (
            [axis.start_of(pane) for pane in each[:2]] for each in (scope.period, scope.reference)
        )
        first, last = self._ends[[0, -1]].tolist() if len(self._ends) else period
        first = min(first, period[0]) if first == last else first
        last, silence = self._silence(first, last)
        traces = [self._dates()]
        for line, figures, color in zip(scope.lines, self._lines, COLORS, strict=False):
            traces += self._traces(line, figures, color)
        traces.append(
            {  # On a long range the period is none of the points, and its own value must show.
                "x": [self._position(period[1])] * len(self._explained),
                "y": _listed(np.maximum(self._explained, self._foot)),
                "mode": "markers",
                "marker": {"symbol": "diamond", "size": 9, "color": COLORS[: len(self._explained)]},
                "cliponaxis": not first <= period[1] <= last,
                "hoverinfo": "skip",
                "showlegend": False,
            }
        )
        shapes = [
            self._shade(period[0], period[1], "explained", faint(COLORS[1], 0.15), "top right"),
            *silence,
        ]
        if reference[1] > first:
            start = max(reference[0], first)
            shapes.append(self._shade(start, reference[1], "reference", faint(GREY, 0.12), "bottom left"))
        title = scope.zone.name if axis.is_time else "row"
        if axis.in_rows and np.count_nonzero(scope.shown) > 1:
            title = "row of the longest segment; all are lined up at their newest"
        x_axis: dict[str, Any] = {
            "type": "date" if axis.is_time else "linear",
            "showgrid": False,
            "fixedrange": False,
        }
        x_axis |= {"range": [self._position(first), self._position(last)], "spikethickness": 1}
        return chart(
            [{"type": "scatter"} | trace for trace in traces],
            shapes=shapes,
            hovermode="x unified",
            showlegend=len(self._lines) > 1,
            legend={
                "orientation": "h",
                "y": 1,
                "yanchor": "bottom",
                "itemclick": False,
                "itemdoubleclick": False,
            },
            xaxis=x_axis | {"title": {"text": title, "standoff": 4}, "unifiedhovertitle": {"text": " "}},
            yaxis={"range": [self._low, self._high], "tickformat": ".0%" * (self._figure == "wape")},
        )
