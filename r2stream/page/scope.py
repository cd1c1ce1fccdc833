"""A question, resolved: the segments, the range, the period to explain and its reference."""

from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from r2stream.alerts.windows import Windows, judged_figures
from r2stream.errors import InputError
from r2stream.page.choosing import TELLING_ROWS, before_the_change, is_worse, newest_telling_end
from r2stream.page.falls import Fall, Falls
from r2stream.page.looks import Look
from r2stream.page.question import MAX_LINES, Question, Selection
from r2stream.page.seasons import days_before
from r2stream.page.series import FOR_A_GLANCE, Grid
from r2stream.page.zone import Zone
from r2stream.query.causes import pooled
from r2stream.query.explain import Explainer
from r2stream.query.history import History
from r2stream.query.periods import REFERENCE_WINDOWS, Period, periods
from r2stream.rows.segments import show_name
from r2stream.settings import steps_in
from r2stream.stats.figures import CHARTED
from r2stream.stats.keys import MAX_PANE
from r2stream.store.checkpoint import Event
from r2stream.text.buffers import Mask
from r2stream.text.conditions import read_conditions
from r2stream.text.durations import Length, parse_window

_DEFAULT_WINDOWS = 24


class Line(NamedTuple):
    select: Selection
    chosen: Mask
    name: str


def name_of(select: Selection) -> str:
    return show_name(list(select), list(select.values())) or "all rows"


class Scope:
    def __init__(self, history: History, question: Question, explainer: Explainer | None = None) -> None:
        if question.figure not in CHARTED:
            raise InputError(f"figure is one of: {', '.join(CHARTED)}")
        history.settings.check_offered(question.figure, question.figure)
        self.history, self.question = history, question
        self.explainer = explainer or Explainer(history)
        self._figures: dict[tuple[Period, bytes], dict[str, Any]] = {}
        self._windows: dict[Period, Windows] = {}
        self.zone = Zone(history, question.zone)
        self.conditions = sum(read_conditions(question.where, "--where"), ())
        self.within = history.select(question.filter) & history.matching(self.conditions)
        self.length = self._panes_in(question.window, "window") or history.length

    def concerns(self, event: Event) -> bool:
        """A filter on the page hides no alert. But a report of some segments is not to tell of others."""
        return not self.conditions or bool((self.history.select(event["segment"]) & self.within).any())

    def _panes_in(self, length: Length | None, name: str) -> int | None:
        return None if length is None else steps_in(parse_window(length, name), self.history.axis.step)

    def _models(self) -> list[Selection]:
        """Those that are compared have the same rows, and are never pooled. The reference first, then the newest."""
        history, settings = self.history, self.history.settings
        places = [settings.by.index(field) for field in settings.model_fields]
        newest = history.frontier.newest()
        numbers = np.flatnonzero(self.within[: len(newest)]) if places else np.empty(0, np.int64)
        names = [history.segments.names[number] for number in numbers[np.argsort(-newest[numbers])].tolist()]
        ranks = {tuple(name[place] for place in places): not settings.is_reference(name) for name in names}
        models = sorted(list(ranks)[:MAX_LINES], key=lambda model: (ranks[model], str(model)))
        return [dict(zip(settings.model_fields, model, strict=True)) for model in models]

    @cached_property
    def lines(self) -> list[Line]:
        history, question = self.history, self.question
        given = question.select or self._models() or [{}]
        selections = (history.of_one_predictor(question.filter | each) for each in given)
        return [
            Line(each, history.without_silent(self.within & history.select(each)), self._name(each))
            for each in selections
        ]

    def _name(self, select: Selection) -> str:
        named = [name_of({field: value}) for field, value in select.items()]
        return ", ".join(dict.fromkeys((*named, *self.conditions))) or name_of({})

    @cached_property
    def shown(self) -> Mask:
        found: Mask = np.logical_or.reduce([line.chosen for line in self.lines])
        return found

    def end_of(self, chosen: Mask) -> int:
        """The pane after their newest that has begun, or failing that, after their newest."""
        frontier = self.history.frontier
        own = chosen[: len(frontier.current)]
        begun, newest = (
            int(each[own].max(initial=-MAX_PANE)) for each in (frontier.current, frontier.newest())
        )
        return 1 + (begun if begun > -MAX_PANE else newest)

    @cached_property
    def _asked_range(self) -> Period:
        """Cut to the stored panes. Windows of rows are lined up at each segment's newest."""
        history, question = self.history, self.question
        if history.axis.step is None:
            return Period(0, 1)
        first, stop = history.panes.extent(history.horizon) or (0, 0)
        in_rows = history.axis.in_rows
        high = self.end_of(self.shown) if in_rows else history.newest_end
        high = high if high > first else stop
        newest = high - 1 if in_rows else None
        if question.until is not None:
            high = min(history.bound(question.until, "until", round_up=True), high if in_rows else stop)
        if question.since is not None:
            low = history.bound(question.since, "since", round_up=False)
        elif question.last == "all":
            low = first
        elif question.last is not None:
            low = history.start_of_last(question.last, "last", high)
        else:
            low = high - _DEFAULT_WINDOWS * max(self.length, 2)
        return Period(min(max(low, first), high), high, newest)

    @cached_property
    def range(self) -> Period:
        """By default it reaches back to a period that is older."""
        span, question = self._asked_range, self.question
        if (question.since, question.last) != (None, None) or self.period.low >= span.low:
            return span
        low = max(self.period.low - _DEFAULT_WINDOWS * self.length, self.history.first_pane)
        return span._replace(low=min(low, span.low))

    def grid(self, points: int, wanted: Mask, states: int = FOR_A_GLANCE) -> Grid:
        if self.history.axis.step is None:
            raise InputError("this state was kept without a window, so it has no series")
        return Grid(self.history, self.range, self.length, points, wanted, states)

    @property
    def is_newest(self) -> bool:
        """Whether the period is the one that says how things stand."""
        question = self.question
        is_pinned = any(each is not None for each in (question.at, question.until, question.span))
        return not is_pinned and self.length == self.history.length

    @cached_property
    def period(self) -> Period:
        history, span = self.history, self._asked_range
        if history.axis.step is None:
            return span
        length = self._panes_in(self.question.span, "span") or self.length
        if self.question.at is not None:
            high = history.bound(self.question.at, "at", round_up=True)
        else:
            high = self.end_of(self.shown)
            high = min(high, span.high) if high > history.first_pane else span.high
            newest = span._replace(low=high - length, high=high)
            figures = self.figures(newest, self.shown)
            if figures["n"] + figures["skipped"] < TELLING_ROWS * len(self.lines):
                high = newest_telling_end(history, self.shown, newest)
        return span._replace(low=high - length, high=high)

    @cached_property
    def reference(self) -> Period:
        history, question, period, span = self.history, self.question, self.period, self.range
        if history.axis.step is None:
            return Period(0, 0)
        if (question.reference_since, question.reference_until) != (None, None):
            bounds = (*map(history.edge, period[:2]), question.reference_since, question.reference_until)
            return periods(history, self.shown, *bounds)[1]._replace(newest=period.newest)
        if question.reference == "auto":
            return self._reference_of_alert() or self._reference_by_score()
        if question.reference == "start":
            stop = min(span.low + max((span.high - span.low) // 2, self.length), period.low)
            return period._replace(low=min(span.low, stop - self.length), high=stop)
        back = period.high - period.low
        if question.reference != "previous":
            back = period.high - history.start_of_last(question.reference, "reference", period.high)
        return period._replace(low=max(period.low - back, -MAX_PANE), high=max(period.high - back, -MAX_PANE))

    @cached_property
    def settled(self) -> Period | None:
        """Where the period is provisional: the newest window that is not."""
        period, high = self.period, self.history.provisional_from
        is_earlier = self.history.axis.is_time and self.history.first_pane < high < period.high
        return period._replace(low=high - self.length, high=high) if is_earlier else None

    def _before_the_change(self, chosen: Mask) -> Period:
        read = partial(self.figures, chosen=chosen)
        return before_the_change(self.history, read(self.period), self.falls.look.recent, read)

    @cached_property
    def _reference_of_lines(self) -> Period:
        return min((self._before_the_change(line.chosen) for line in self.lines), key=lambda each: each.high)

    @cached_property
    def fall_of_segments(self) -> Fall | None:
        """The search is costly, and is spared while a line has fallen as a whole."""
        readers = (partial(self.figures, chosen=line.chosen) for line in self.lines)
        if not self.history.axis.step or any(
            self.falls.has_fallen(read, self._reference_of_lines) for read in readers
        ):
            return None
        return self.falls.among_segments()

    def _reference_by_score(self) -> Period:
        """From before the earliest fall of a line or a segment. For a seasonal fall, its last like."""
        period, reference, masks = self.period, self._reference_of_lines, [line.chosen for line in self.lines]
        if np.count_nonzero(self.shown) > len(masks) and self.fall_of_segments:
            masks.append(np.arange(len(self.shown)) == self.fall_of_segments.worst)
            reference = min(reference, self._before_the_change(masks[-1]), key=lambda each: each.high)
        readers = (partial(self.figures, chosen=mask) for mask in masks)
        fallen = [read for read in readers if is_worse(read(period), read(reference))]
        days = [self.falls.days_since_like(reference, read) for read in fallen]
        return days_before(self.history, period, max(days)) if days and all(days) else reference

    def _reference_of_alert(self) -> Period | None:
        """The earliest among the scores that are firing here, so that the page and its alerts agree."""
        history, found = self.history, []
        for case in history.checkpoint.alerts.cases:
            event = case.event or {}
            is_here = "explanation" in event and case.number < len(self.shown) and self.shown[case.number]
            if is_here and (history.axis.is_time or np.count_nonzero(self.shown) == 1):
                edges = (event["explanation"]["reference"][name] for name in ("start", "end"))
                low, high = (history.bound(edge, "reference", round_up=False) for edge in edges)
                if history.horizon <= low and high <= self.period.low:
                    found.append(self.period._replace(low=low, high=high))
        return min(found, key=lambda period: period.high, default=None)

    def figures(self, period: Period, chosen: Mask) -> dict[str, Any]:
        if (key := (period, chosen.tobytes())) not in self._figures:
            totals = self.explainer.totals(period)
            state = pooled(
                totals.where(chosen[totals.keys]), every_segment=len(chosen) > 1 and bool(chosen.all())
            )
            self._figures[key] = {name: values.item() for name, values in judged_figures(state).items()}
        return self._figures[key]

    def windows(self, period: Period) -> Windows:
        """Of each segment that is shown."""
        if period not in self._windows:
            every = Windows(
                self.explainer.totals(period), len(self.history.segments), period.low, period.high
            )
            self._windows[period] = every.only(self.shown)
        return self._windows[period]

    @cached_property
    def falls(self) -> Falls:
        look = Look.at(self.history, self.period, REFERENCE_WINDOWS * self.length)
        return Falls(look, self.windows, partial(self.figures, chosen=self.shown))

    @cached_property
    def focus(self) -> Line:
        """The line that is explained: the one that fell furthest, or else the first that has rows."""

        def urgency(line: Line) -> tuple[float, bool]:
            now, before = (self.figures(each, line.chosen) for each in (self.period, self.reference))
            return now["loss"] - before["loss"] if is_worse(now, before) else 0.0, now["n"] > 0

        return max(self.lines, key=urgency) if len(self.lines) > 1 else self.lines[0]
