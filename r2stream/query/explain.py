"""Why R² moved between two periods: the cause, the slice, when it began, and the largest errors."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cache, partial
from typing import Any

import numpy as np

from r2stream.query.causes import PARTS, Split, split_apart
from r2stream.query.columns import typed
from r2stream.query.diagnosis import change_in_words, diagnose
from r2stream.query.history import History
from r2stream.query.onset import Onsets
from r2stream.query.periods import Period, periods, ranges_of, totals_of
from r2stream.query.sampled import Draws, largest_errors
from r2stream.query.tracing import Tracer
from r2stream.rows.notes import read_note
from r2stream.rows.sample import Sample
from r2stream.settings import EVERY_OTHER, PREDICTOR
from r2stream.stats.figures import Report
from r2stream.stats.panes import Panes, combine
from r2stream.stats.priorities import errors_of
from r2stream.text.buffers import Mask
from r2stream.text.conditions import Conditions, by_field, read_conditions
from r2stream.text.durations import SECOND_US
from r2stream.text.times import format_time

_SHOWN_SEGMENTS = 8
_SHOWN_FIGURES = ("n", "r2", "r2_low", "r2_high", "rmse", "bias", "target_std")
# With fewer, noise can pass for bias.
_MIN_ROWS_PER_SEGMENT = 20
# One row with this share of the reference's squared error makes it say little.
_WILD_SHARE, _MIN_ROWS_FOR_WILD = 0.1, 500
_UNTRACED: dict[str, Any] = {
    "began": None,
    "ended": None,
    "slice": None,
    "slice_figures": None,
    "moved_features": [],
    "unsearched": {},
}


def _when(cause: str, start: str | int | None, stop: str | int | None) -> str:
    began, ended = (f"row {edge:,}" if isinstance(edge, int) else edge for edge in (start, stop))
    if cause == "outlier":
        return f" It came at about {began}." if began else ""
    said = [f"{verb} at about {edge}" for verb, edge in (("began", began), ("ended", ended)) if edge]
    return f" It {', and '.join(said)}." if said else ""


class Explainer:
    """For one commit of a state."""

    def __init__(self, history: History) -> None:
        self._history, self._onsets = history, Onsets(history)
        self.totals: Callable[[Period], Panes] = cache(partial(totals_of, history))
        self.draws = Draws(history, self.totals)
        self.tracer = Tracer(history, self.draws)

    def _of(self, period: Period, chosen: Mask) -> Panes:
        totals = self.totals(period)
        return totals.where(chosen[totals.keys])

    def _without_wild_rows(self, reference: Period, chosen: Mask, split: Split) -> tuple[Panes, str] | None:
        """The reference without the panes of a few rows that hold much of its error, and a sentence on that."""
        history, old = self._history, split.before
        if reference.newest is not None or old.n < _MIN_ROWS_FOR_WILD:
            return None
        # No error's fourth power exceeds their sum, which saves reading a long reference's rows.
        fourths = self._of(reference, chosen).states["e4"].sum()
        if not history.settings.weight and 0 < fourths < (_WILD_SHARE * old.ss_res) ** 2:
            return None
        largest = largest_errors(history, reference, chosen)
        errors = errors_of(largest.values)
        panes = np.unique(
            largest.rows["pane"][errors**2 * largest.rows["w"] >= _WILD_SHARE * old.ss_res]
        ).tolist()
        if not panes:
            return None
        ranges = zip([reference.low, *(pane + 1 for pane in panes)], [*panes, reference.high], strict=True)
        rest = combine([self._of(Period(low, high), chosen) for low, high in ranges if low < high])
        return rest, f"off by {errors[0]:.3g}, from {history.edge(int(largest.rows['pane'][0]))}"

    def _diagnosed(
        self, period: Period, reference: Period, chosen: Mask, largest: Sample
    ) -> tuple[Panes, Split, dict[str, Any], str]:
        """With the reference's totals as used, and any word on a wild label in it, which must not hide a fall."""
        history, before = self._history, self._of(reference, chosen)
        error = 0.0 if history.settings.weight else errors_of(largest.values).max(initial=0)
        against = partial(
            diagnose,
            self._of(period, chosen),
            by=history.segments.by,
            names=history.segments.names,
            worst_error=error,
            every_segment=bool(chosen.all()),
        )
        split, reading = against(before)
        has_fallen = reading["cause"] and split.fell
        if has_fallen or not (tamed := self._without_wild_rows(reference, chosen, split)):
            return before, split, reading, ""
        rest, wild = tamed
        own_split, own = against(rest)
        if own["cause"] and own_split.fell:
            return rest, own_split, own, f" The reference leaves out a step that has a prediction {wild}."
        return before, split, reading, f" The reference has a single prediction {wild}."

    def _while_it_lasted(
        self, stretch: Period, period: Period, before: Panes, chosen: Mask, whole: Split
    ) -> tuple[Split, dict[str, Any]]:
        """A bias or scale in part of a period looks like noise. That part alone tells them apart."""
        history, own = self._history, self._of(stretch, chosen)
        assert history.axis.step
        split, reading = diagnose(own, before, history.segments.by, history.segments.names)
        if reading["cause"] not in ("bias", "scale") or split.now.n < _MIN_ROWS_PER_SEGMENT * len(own.keys):
            return whole, {}
        span = f"{history.axis.step.times(stretch.high - stretch.low)}{' rows' * history.axis.in_rows}"
        when = f"That is so in {'the last ' * (stretch.high == period.high)}{span} of the period."
        sentence = reading["sentence"].replace(change_in_words(split), change_in_words(whole), 1)
        ends = (period._replace(high=stretch.low), period._replace(low=stretch.high))
        rest = combine([self._of(each, chosen) for each in ends if each.low < each.high])
        return split_apart(whole, (own, rest), before), reading | {"sentence": f"{sentence} {when}"}

    def _looked_into(
        self,
        period: Period,
        reference: Period,
        chosen: Mask,
        before: Panes,
        split: Split,
        reading: dict[str, Any],
    ) -> tuple[Split, dict[str, Any]]:
        """Of a change that is beyond chance."""
        history, cause, began, ended = self._history, reading["cause"], None, None
        # Where segments count their own rows, several have no time in common.
        if period.newest is None or len(split.segments) == 1:
            began, ended = self._onsets.find(
                period, reference, chosen, split.now, split.before, of_target=cause == "target"
            )
        stretch = period
        if cause != "outlier":
            stretch = period._replace(
                low=period.low if began is None else max(period.low, began),
                high=period.high if ended is None else ended,
            )
        if stretch != period and cause == "noise":
            split, more = self._while_it_lasted(stretch, period, before, chosen, split)
            reading = reading | more
        if history.checkpoint.has_features:
            reading = reading | self.tracer.trace(stretch, reference, chosen, split, reading)
        shift = int(ranges_of(history, period)[1][split.segments[0]]) - period.high
        start, stop = (None if pane is None else history.edge(pane + shift) for pane in (began, ended))
        if during_us := reading.pop("during_us", None):
            start, stop = (
                edge if time_us is None else format_time(time_us // SECOND_US * SECOND_US)
                for edge, time_us in zip((start, stop), during_us, strict=True)
            )
        return split, reading | {
            "began": start,
            "ended": stop,
            "sentence": reading["sentence"] + _when(cause, start, stop),
        }

    def _rows(self, largest: Sample) -> Iterator[dict[str, Any]]:
        history = self._history
        for row, note in zip(largest.rows, largest.notes.to_pylist(), strict=True):
            place, features = read_note(note)
            yield {
                "place": place or "a kept row",
                "select": dict(zip(history.segments.by, history.segments.names[row["segment"]], strict=True)),
                "time": history.edge(int(row["pane"])),
                "y_true": float(row["y"]),
                "y_pred": float(row["p"]),
                "features": {name: typed(value) for name, value in features.items() if name != EVERY_OTHER},
            }

    def explain(self, period: Period, reference: Period, chosen: Mask) -> dict[str, Any]:
        history = self._history
        by, names = history.segments.by, history.segments.names
        largest = largest_errors(history, period, chosen)
        before, split, reading, aside = self._diagnosed(period, reference, chosen, largest)
        reading = reading | deepcopy(_UNTRACED)
        if reading["cause"]:
            split, reading = self._looked_into(period, reference, chosen, before, split, reading)
        reading["sentence"] += aside

        def described(span: Period, report: Report) -> dict[str, Any]:
            figures = {name: getattr(report, name) for name in _SHOWN_FIGURES}
            return {"start": history.edge(span.low), "end": history.edge(span.high), **figures}

        shown = np.argsort(-np.abs(split.parts).sum(axis=0))[:_SHOWN_SEGMENTS].tolist()
        return reading | {
            "period": described(period, split.now) | {"provisional": period.high > history.provisional_from},
            "reference": described(reference, split.before),
            "error_growth": split.error_growth,
            "target_narrowing": split.target_narrowing,
            "mse_change": dict(zip(PARTS, split.parts.sum(axis=1).tolist(), strict=True)),
            "segments": [
                {"select": dict(zip(by, names[split.segments[column]], strict=True))}
                | dict(zip(PARTS, split.parts[:, column].tolist(), strict=True))
                for column in shown
            ],
            "worst_rows": list(self._rows(largest)),
        }


def explain(history: History, where: Conditions = None, **bounds: Any) -> dict[str, Any]:
    """As the command does. Of several predictors it takes the first, unless `where` names one."""
    conditions = sum(read_conditions(where, "--where"), ())
    chosen = history.matching(conditions)
    if PREDICTOR not in by_field(conditions):
        chosen &= history.select(history.of_one_predictor({}))
    if all(bound is None for bound in bounds.values()):
        chosen = history.without_silent(chosen)
    return Explainer(history).explain(*periods(history, chosen, **bounds), chosen)
