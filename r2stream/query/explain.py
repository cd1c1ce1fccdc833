"""Why R² moved between two periods: the cause, the slice, when it began, and the largest errors."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from r2stream.query.causes import PARTS, Split
from r2stream.query.diagnosis import diagnose
from r2stream.query.history import History
from r2stream.query.onset import Onsets
from r2stream.query.periods import Period, periods, ranges_of, totals_of
from r2stream.query.sampled import largest_errors
from r2stream.rows.notes import read_note
from r2stream.rows.sample import Sample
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


class Explainer:
    """For one commit of a state. It remembers what it has read, since alerts ask of many segments in turn."""

    def __init__(self, history: History) -> None:
        self._history, self._onsets = history, Onsets(history)
        self.totals: Callable[[Period], Panes] = cache(partial(totals_of, history))

    def _of(self, period: Period, chosen: Mask) -> Panes:
        totals = self.totals(period)
        return totals.where(chosen[totals.keys])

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
                "features": {name: value for name, value in features.items() if name != EVERY_OTHER},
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
