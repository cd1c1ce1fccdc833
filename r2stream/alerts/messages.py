"""What an alert about a segment's window says, and where it links."""

from collections.abc import Callable
from functools import cache

import msgspec
import numpy as np

from r2stream.alerts.windows import Windows
from r2stream.query.explain import Explainer
from r2stream.query.history import History
from r2stream.query.periods import REFERENCE_WINDOWS, Period
from r2stream.rows.rejects import MEANINGS
from r2stream.stats.figures import CHARTED
from r2stream.stats.values import CAUSES
from r2stream.store.checkpoint import Event
from r2stream.text.buffers import Mask

# How many windows back to look for the time before an incident.
_STEPS_BACK = np.unique(np.geomspace(1, 10_000, 28).round().astype(int)).tolist()


class Messages:
    """For one look at a state."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._explainer = Explainer(history)
        self._windows = cache(self._read_windows)

    def _read_windows(self, period: Period) -> Windows:
        return Windows(
            self._explainer.totals(period), len(self._history.frontier.current), period.low, period.high
        )

    def about(
        self,
        number: int,
        period: Period | None,
        detail: str,
        reference: Period | None = None,
        figure: str = "r2",
    ) -> Event:
        """Its `view` has the parameters with which the page shows what it speaks of."""
        history = self._history
        segment = dict(zip(history.segments.by, history.segments.names[number], strict=True))
        event: Event = {"segment": segment, "detail": detail}
        view = {"filter": msgspec.json.encode(segment).decode()} if segment else {}
        if figure != "r2" and figure in CHARTED:
            view["figure"] = figure
        if period:
            event |= {"window_start": history.edge(period.low), "window_end": history.edge(period.high)}
        if period and history.axis.step:
            start = reference.low if reference else period.low - REFERENCE_WINDOWS * history.length
            view |= {"since": str(history.edge(start)), "at": str(event["window_end"])}
            if period.high - period.low != history.length:
                view["window"] = str(history.axis.step.times(period.high - period.low))
        if reference:
            view["reference_since"], view["reference_until"] = (
                str(history.edge(pane)) for pane in reference[:2]
            )
        return event | {"view": view}

    def of_figure(
        self, number: int, windows: Windows, figure: str, is_bad: Callable[[Windows], Mask] | None
    ) -> Event:
        """`is_bad` tells the windows of the incident from those before it, where a score is to be explained."""
        history, value, rows = self._history, float(windows[figure][number]), int(windows["n"][number])
        period = windows.period(number)
        more: Event = {"figure": figure, "value": value}
        if figure == "invalid":
            cause = max(CAUSES[:-1], key=lambda cause: windows[f"skipped_{cause}"][number])
            return (
                self.about(number, period, f"{value:.1%} of rows are invalid; in most, {MEANINGS[cause]}.")
                | more
            )
        rows = rows if is_bad else int(windows["rows"][number])
        rows = int(windows["n_compared"][number]) if figure.startswith("skill") else rows
        detail = f"{figure} is {value:.4g} over {rows:,} rows"
        detail += (
            f" of the last {(period.high - period.low) // history.length} windows."
            if windows.is_pooled
            else "."
        )
        more["early"] = windows.is_early and bool(windows["coverage"][number] < 0.99)
        if more["early"]:
            coverage = windows["coverage"][number]
            detail = f"Early: {detail} Only {coverage:.0%} have a label yet, but the rest cannot mend it."
        reference = self._before_incident(number, period, is_bad) if is_bad and history.axis.step else None
        if reference:
            found = self._explainer.explain(period, reference, self._only(number))
            if figure.startswith("skill"):
                detail += f" Before, skill was {self._windows(reference)['skill'][number]:.3g}."
            if found["cause"]:
                more["explanation"] = found
                detail += f" {found['sentence']}"
            else:
                detail += f" Before, R² was {found['reference']['r2']:.3g}."
        elif is_bad and history.axis.step:
            detail += " No good stretch was found before it."
        return self.about(number, period, detail, reference, figure) | more

    def of_predictions(self, number: int, period: Period, reference: Period, detail: str) -> Event:
        moves = self._explainer.tracer.moved_with_predictions(period, reference, self._only(number))
        if moves:
            detail += f" With them, {'; '.join(each.sentence for each in moves)}."
        more = {"figure": "pred_mean", "moved_features": [each._asdict() for each in moves]}
        return self.about(number, period, detail, reference, "pred_mean") | more

    def _only(self, number: int) -> Mask:
        return np.isin(np.arange(len(self._history.segments)), number)

    def _before_incident(
        self, number: int, period: Period, is_bad: Callable[[Windows], Mask]
    ) -> Period | None:
        length, first = self._history.length, self._history.first_pane
        for back in _STEPS_BACK:
            # The window before the first bad one may already hold the start of the fault.
            for skipped in (1, 0):
                high = period.high - (back + skipped) * length
                reference = Period(max(high - REFERENCE_WINDOWS * length, first), high)
                if high > first and self._is_good(number, reference, is_bad):
                    return reference
            if high <= first:
                break
        return None

    def _is_good(self, number: int, reference: Period, is_bad: Callable[[Windows], Mask]) -> bool:
        """As a whole and at its end, where that has the rows to tell."""
        last = self._windows(reference._replace(low=reference.high - self._history.length))
        whole = self._windows(reference)
        is_end_bad = is_bad(last)[number] and last["n"][number] >= REFERENCE_WINDOWS
        return bool(whole["n"][number] > 1 and not is_bad(whole)[number] and not is_end_bad)
