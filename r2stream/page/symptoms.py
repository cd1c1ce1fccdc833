"""What the newest window shows to be wrong, in all or in one segment. No alert need be set for it."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from r2stream.alerts.row_absences import missed_segments
from r2stream.alerts.rules import MIN_ROWS
from r2stream.jit import Floats
from r2stream.page.absences import Absences
from r2stream.page.choosing import have_fallen
from r2stream.page.scope import Scope
from r2stream.page.words import shown
from r2stream.rows.segments import show_name
from r2stream.text.buffers import Mask

_MOSTLY = 0.5

# A state, and a sentence.
Symptom = tuple[str, str]


class Symptoms:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._history = scope, scope.history
        is_early = scope.period.high > scope.history.provisional_from
        self._so_far = ", on the labels so far" * is_early

    def _name(self, number: int, found: Mask) -> str:
        """With a count of the rest."""
        segments = self._history.segments
        name, more = show_name(segments.by, segments.names[number]) or "all rows", int(found.sum()) - 1
        return f"{name} (and {more:,} more)" if more else name

    def _worst(self, found: Mask, badness: Floats) -> tuple[int, str]:
        number = int(np.where(found, badness, -np.inf).argmax())
        return number, self._name(number, found)

    def _of_lines(self) -> Iterator[Symptom]:
        scope = self._scope
        for line in sorted(scope.lines, key=lambda line: line is not scope.focus):
            now, before = (scope.figures(each, line.chosen) for each in (scope.period, scope.reference))
            subject, score = f"R² of {line.name}" if len(scope.lines) > 1 else "R²", shown("r2", now["r2"])
            if scope.falls.has_fallen(partial(scope.figures, chosen=line.chosen), scope.reference):
                yield "fell", f"{subject} fell from {shown('r2', before['r2'])} to {score}{self._so_far}."
            elif now["r2_high"] < 0:
                yield "poor", f"{subject} is {score}{self._so_far}, which is worse than guessing the mean."
            if line is scope.focus and np.isnan(now["r2"]) and not now["invalid"] > _MOSTLY:
                yield "unscored", f"{subject} is undefined in the newest window."

    def _of_falls(self) -> Iterator[Symptom]:
        scope = self._scope
        if not (fall := scope.fall_of_segments):
            return
        number = fall.worst
        now, before = scope.windows(fall.period), scope.windows(scope.reference)
        then = before["r2"][number] if have_fallen(now, before)[number] else fall.r2_before
        old, new = shown("r2", then), shown("r2", now["r2"][number])
        name = self._name(number, fall.segments)
        span = "" if fall.period == scope.period else f" since {scope.zone.edge(fall.period.low)}"
        if scope.windows(fall.stretch)["n"][number] < MIN_ROWS:
            yield "fell", f"R² of {name} is {new}{span}, against {old} for earlier versions{self._so_far}."
        else:
            yield (
                "fell",
                f"R² of {name} fell from {old} to {new}{span and ', over the rows' + span}{self._so_far}.",
            )

    def _of_invalid_rows(self) -> Iterator[Symptom]:
        now = self._scope.windows(self._scope.period)
        if (invalid := (now["invalid"] > _MOSTLY) & (now["rows"] >= min(MIN_ROWS, now["rows"].sum()))).any():
            number, name = self._worst(invalid, now["skipped"])
            yield "unscored", f"For {name}, {now['invalid'][number]:.0%} of the newest rows are invalid."

    def _of_absences(self) -> Iterator[Symptom]:
        scope, absences = self._scope, Absences(self._scope)
        if (missed := absences.missed_rows()).any():
            number, name = self._worst(missed > 0, missed)
            since = scope.zone.edge(int(absences.last_panes[number]) + 1)
            yield "warning", f"No rows have come for {name} since {since}."
        if (is_missed := missed_segments(self._history) & scope.within).any():
            _, name = self._worst(is_missed, self._history.silences.astype(float))
            yield "warning", f"Rows have stopped for {name}, so it is left out of the score."
        if lost := absences.lost_labels():
            segments, now, usual = lost
            number, name = self._worst(segments, usual - now)
            shares = f"{now[number]:.0%} of predictions get a label, against a usual {usual[number]:.0%}"
            yield "warning", f"For {name}, {shares}."

    def __iter__(self) -> Iterator[Symptom]:
        """For each state, the broadest comes first."""
        for look in (self._of_lines, self._of_falls, self._of_invalid_rows, self._of_absences):
            yield from look()
