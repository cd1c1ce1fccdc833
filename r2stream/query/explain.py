"""Why R² moved between two periods: the cause, the slice, when it began, and the largest errors."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from r2stream.query.causes import PARTS, Split
from r2stream.query.columns import Column, columns_of, typed
from r2stream.query.diagnosis import diagnose, error_in_words, fault_in_words, opening
from r2stream.query.history import History
from r2stream.query.moves import BREAKS, Move, moved_features
from r2stream.query.onset import Onsets
from r2stream.query.periods import Period, periods, ranges_of, totals_of
from r2stream.query.sampled import Drawn, Draws, largest_errors
from r2stream.query.slices import MIN_ROWS, Slice, find_slice
from r2stream.rows.notes import read_note
from r2stream.rows.sample import Kind, Sample
from r2stream.settings import EVERY_OTHER, PREDICTOR
from r2stream.stats.figures import Report
from r2stream.stats.panes import Panes
from r2stream.stats.priorities import errors_of
from r2stream.text.buffers import Mask
from r2stream.text.conditions import Conditions, by_field, read_conditions

_SHOWN_SEGMENTS = 8
_SHOWN_FIGURES = ("n", "r2", "r2_low", "r2_high", "rmse", "bias", "target_std")
# With fewer, noise can pass for bias.
_MIN_ROWS_PER_SEGMENT = 20
_SIGNS = {"=": "={}", ">=": " ≥ {}", "<=": " ≤ {}", "is missing": " is missing"}
_TRENDS = {
    "worse": "It got worse: its RMSE went from {reference_rmse:.3g} to {rmse:.3g}",
    "better": "It got better: its RMSE went from {reference_rmse:.3g} to {rmse:.3g}",
    "grew": "It got no worse, but grew from {reference_row_share}",
    "shrank": "It got no better, but shrank from {reference_row_share}",
    "new": "It is new, and its RMSE is {rmse:.3g}",
    "gone": "It has gone from {reference_row_share}",
}


def _percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"


def _tests_in_words(field: str, tests: list[dict[str, Any]]) -> str:
    op, value = tests[0]["op"], tests[0]["value"]
    if len(tests) == 2:
        return f"{field} from {value} to {tests[1]['value']}"
    return f"{field}={' or '.join(map(str, value))}" if op == "in" else field + _SIGNS[op].format(value)


def _slice_in_words(found: Slice, split: Split) -> str:
    figures = found.figures
    name = " and ".join(
        _tests_in_words(field, list(own)) for field, own in groupby(found.conditions, itemgetter("field"))
    )
    fault = f"the error from {figures['cause']} shrank"
    if split.now.r2 < split.before.r2:
        fault = fault_in_words(figures["cause"], figures["bias"], found.slope)
        fault = "errors were already large (mix)" if figures["cause"] == "mix" else fault
    rows = "an estimated " * figures["estimated"] + _percent(figures["row_share"])
    held = "all" if figures["change_share"] > 0.995 else _percent(figures["change_share"])
    trend = _TRENDS[figures["trend"]].format(
        **figures | {"reference_row_share": _percent(figures["reference_row_share"])}
    )
    where = f"Most of the change is in {name}, where {fault}"
    shares = f"That is {rows} of the rows, and {held} of the change"
    return f"{opening(split)}: {error_in_words(split)}. {where}. {shares}. {trend}."


class _Features(NamedTuple):
    columns: list[Column]
    now: Drawn
    before: Drawn


class Explainer:
    """For one commit of a state."""

    def __init__(self, history: History) -> None:
        self._history, self._onsets, self._draws = history, Onsets(history), Draws(history)
        self.totals: Callable[[Period], Panes] = cache(partial(totals_of, history))

    def _of(self, period: Period, chosen: Mask) -> Panes:
        totals = self.totals(period)
        return totals.where(chosen[totals.keys])

    def _drawn(self, kind: Kind, period: Period, chosen: Mask) -> Drawn:
        totals = self.totals(period)
        rows = np.maximum(totals.states["n"], totals.states["predictions"])
        return self._draws.of(kind, period, chosen, rows[chosen[totals.keys]].sum() / max(rows.sum(), 1))

    def _features(
        self, kind: Kind, spans: tuple[Period, Period], chosen: Mask, *, are_scored: bool
    ) -> _Features | None:
        now, before = (self._drawn(kind, span, chosen) for span in spans)
        if are_scored:
            now, before = (each.where(each.sample.are_scored) for each in (now, before))
        if min(len(now.multiples), len(before.multiples)) < MIN_ROWS:
            return None
        return _Features(columns_of(self._history, now, before, are_scored=are_scored), now, before)

    def moved_with_predictions(self, period: Period, reference: Period, chosen: Mask) -> list[Move]:
        kind = Kind.PREDICTIONS if self._history.join else Kind.PAIRS
        found = self._history.checkpoint.has_features and self._features(
            kind, (period, reference), chosen, are_scored=False
        )
        return moved_features(*found) if found else []

    def _from_features(
        self, spans: tuple[Period, Period], chosen: Mask, split: Split, reading: dict[str, Any]
    ) -> dict[str, Any]:
        if not (features := self._features(Kind.PAIRS, spans, chosen, are_scored=True)):
            return {"sentence": f"{reading['sentence']} Too few rows with features were kept to search them."}
        found, sentence = None, reading["sentence"]
        if reading["cause"] in PARTS:
            found = find_slice(*features, fell=split.now.r2 < split.before.r2, cause=reading["cause"])
        columns = [each for each in features.columns if each.name not in self._history.segments.by]
        moves = moved_features(columns, *features[1:])
        more: dict[str, Any] = {"moved_features": [each.as_dict() for each in moves]}
        if found:
            more |= {
                "slice": found.conditions,
                "slice_figures": found.figures,
                "cause": found.figures["cause"],
            }
            sentence = _slice_in_words(found, split)
        elif moves and moves[0].change in BREAKS:
            sentence += f" Meanwhile {moves[0].sentence}."
        return more | {"sentence": sentence}

    def _since_onset(self, since: Period, before: Panes, chosen: Mask) -> dict[str, Any]:
        """A bias or scale that began part-way through a period looks like noise. Its last part tells them apart."""
        history, last = self._history, self._of(since, chosen)
        assert history.axis.step
        split, reading = diagnose(last, before, history.segments.by, history.segments.names)
        if reading["cause"] not in ("bias", "scale") or split.now.n < _MIN_ROWS_PER_SEGMENT * len(last.keys):
            return {}
        span = f"{history.axis.step.times(since.high - since.low)}{' rows' * history.axis.in_rows}"
        return reading | {
            "sentence": f"The change began part-way through. In the last {span}, {reading['sentence']}"
        }

    def _looked_into(
        self, period: Period, reference: Period, chosen: Mask, split: Split, reading: dict[str, Any]
    ) -> dict[str, Any]:
        """Of a change that is beyond chance."""
        history, of_target = self._history, reading["cause"] == "target"
        # Where segments count their own rows, several have no time in common.
        has_one_clock = period.newest is None or len(split.segments) == 1
        began = (
            self._onsets.find(period, reference, chosen, split.now, split.before, of_target=of_target)
            if has_one_clock
            else None
        )
        since = (
            period
            if began is None or reading["cause"] == "outlier"
            else period._replace(low=max(period.low, began))
        )
        if since != period and reading["cause"] == "noise":
            reading = reading | self._since_onset(since, self._of(reference, chosen), chosen)
        if history.checkpoint.has_features:
            reading = reading | self._from_features((since, reference), chosen, split, reading)
        if began is None:
            return reading
        edge = history.edge(began + int(ranges_of(history, period)[1][split.segments[0]]) - period.high)
        when = f"row {edge:,}" if history.axis.in_rows else edge
        verb = "came" if reading["cause"] == "outlier" else "began"
        return reading | {"began": edge, "sentence": f"{reading['sentence']} It {verb} at about {when}."}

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
        now, before = (self._of(each, chosen) for each in (period, reference))
        largest = largest_errors(history, period, chosen)
        unweighted_error = 0.0 if history.settings.weight else errors_of(largest.values).max(initial=0)
        split, reading = diagnose(now, before, by, names, unweighted_error, every_segment=bool(chosen.all()))
        reading |= {"began": None, "slice": None, "slice_figures": None, "moved_features": []}
        if reading["cause"]:
            reading = self._looked_into(period, reference, chosen, split, reading)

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
    return Explainer(history).explain(*periods(history, chosen, **bounds), chosen)
