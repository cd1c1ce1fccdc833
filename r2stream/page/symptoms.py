"""What the newest window shows to be wrong, in all or in one segment. No alert need be set for it."""

from collections.abc import Iterator

import numpy as np

from r2stream.alerts.absences import version_fields
from r2stream.alerts.row_absences import missed_segments
from r2stream.alerts.rules import MIN_ROWS
from r2stream.alerts.windows import Windows
from r2stream.jit import Floats
from r2stream.page.choosing import have_fallen
from r2stream.page.scope import Scope
from r2stream.page.words import shown
from r2stream.query.periods import Period
from r2stream.rows.segments import show_name
from r2stream.text.buffers import Mask
from r2stream.text.durations import DAY_US

_MOSTLY = 0.5
# Rows, or labels, that were to be expected. With so many, having none or under half is no chance.
_MISSED = 30

# A state, and a sentence.
Symptom = tuple[str, str]


class Symptoms:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._history = scope, scope.history
        self._now, self._before = self._windows(scope.period), self._windows(scope.reference)
        is_early = scope.period.high > scope.history.provisional_from
        self._so_far = ", on the labels so far" * is_early

    def _windows(self, period: Period) -> Windows:
        totals, size = self._scope.explainer.totals(period), len(self._history.segments)
        return Windows(totals, size, period.low, period.high).only(self._scope.shown)

    def _worst(self, found: Mask, badness: Floats) -> tuple[int, str]:
        """Its number, and its name with a count of the rest."""
        segments, number = self._history.segments, int(np.where(found, badness, -np.inf).argmax())
        name, more = show_name(segments.by, segments.names[number]) or "all rows", int(found.sum()) - 1
        return number, f"{name} (and {more:,} more)" if more else name

    def _of_lines(self) -> Iterator[Symptom]:
        scope = self._scope
        for line in sorted(scope.lines, key=lambda line: line is not scope.focus):
            now, before = (scope.figures(each, line.chosen) for each in (scope.period, scope.reference))
            subject, score = f"R² of {line.name}" if len(scope.lines) > 1 else "R²", shown("r2", now["r2"])
            if have_fallen(now, before):
                yield "fell", f"{subject} fell from {shown('r2', before['r2'])} to {score}{self._so_far}."
            elif now["r2_high"] < 0:
                yield "poor", f"{subject} is {score}{self._so_far}, which is worse than guessing the mean."
            if line is scope.focus and np.isnan(now["r2"]) and not now["invalid"] > _MOSTLY:
                yield "unscored", f"{subject} is undefined in the newest window."

    def _of_scores(self) -> Iterator[Symptom]:
        now, before = self._now, self._before
        if (fallen := have_fallen(now, before)).any():
            number, name = self._worst(fallen, now["loss"] - before["loss"])
            scores = " to ".join(shown("r2", each["r2"][number]) for each in (before, now))
            yield "fell", f"R² of {name} fell from {scores}{self._so_far}."
        if (invalid := (now["invalid"] > _MOSTLY) & (now["rows"] >= min(MIN_ROWS, now["rows"].sum()))).any():
            number, name = self._worst(invalid, now["skipped"])
            yield "unscored", f"For {name}, {now['invalid'][number]:.0%} of the newest rows are invalid."

    def _a_day_before(self, period: Period) -> Floats:
        """Each segment's rows then, or in the reference if the state is younger."""
        axis = self._history.axis
        back = max(period.high - axis.pane_at(axis.start_of(period.high) - DAY_US), period.high - period.low)
        if period.low - back < self._history.first_pane:
            return self._before["rows"]
        return self._windows(Period(period.low - back, period.high - back))["rows"]

    def _of_silence(self) -> Iterator[Symptom]:
        """Unless it rests at this time of day, or a new version has come."""
        now, before = self._now["rows"], self._before["rows"]
        is_missed = (now == 0) & (before >= _MISSED)
        if not (is_missed.any() and self._history.axis.is_time):
            return
        # The newest pane may yet get its rows.
        whole = Period(self._scope.period.low - 1, self._scope.period.high - 1)
        lately, usual = self._windows(whole)["rows"], self._a_day_before(whole)
        expected = usual * lately.sum() / max(usual.sum(), 1)
        is_missed &= (lately == 0) & (usual >= MIN_ROWS) & (expected >= _MISSED)
        has_versions = version_fields(self._history.segments.by)
        if is_missed.any() and not (has_versions and (now[usual == 0] >= MIN_ROWS).any()):
            _, name = self._worst(is_missed, before)
            yield "warning", f"No rows have come for {name} in the newest window."

    def _of_silence_in_rows(self) -> Iterator[Symptom]:
        if (is_missed := missed_segments(self._history) & self._scope.within).any():
            _, name = self._worst(is_missed, self._history.silences.astype(float))
            yield "warning", f"Rows have stopped for {name}, so it is left out of the score."

    def _of_labels(self) -> Iterator[Symptom]:
        scope = self._scope
        has_settled = scope.settled or scope.period.high <= self._history.provisional_from
        if not (self._history.join and has_settled):
            return
        now, usual = self._windows(scope.settled) if scope.settled else self._now, self._before["coverage"]
        expected = now["rows"] * usual
        if (is_lost := (expected >= _MISSED) & (now["coverage"] < _MOSTLY * usual)).any():
            number, name = self._worst(is_lost, expected - now["n"])
            shares = f"{now['coverage'][number]:.0%} of predictions get a label, against a usual {usual[number]:.0%}"
            yield "warning", f"For {name}, {shares}."

    def __iter__(self) -> Iterator[Symptom]:
        """For each state, the broadest comes first."""
        for look in (
            self._of_lines,
            self._of_scores,
            self._of_silence,
            self._of_silence_in_rows,
            self._of_labels,
        ):
            yield from look()
