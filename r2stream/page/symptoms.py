"""What the newest window shows to be wrong, in all or in one segment. No alert need be set for it."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np

from r2stream.alerts.absences import version_fields
from r2stream.alerts.row_absences import missed_segments
from r2stream.alerts.rules import MIN_ROWS
from r2stream.alerts.siblings import siblings_of
from r2stream.jit import Floats, Ints
from r2stream.page.choosing import earlier
from r2stream.page.scope import Scope
from r2stream.page.seasons import WEEK, days_before, days_since_like
from r2stream.page.words import shown
from r2stream.query.periods import Period
from r2stream.rows.segments import show_name
from r2stream.stats.keys import MAX_PANE
from r2stream.text.buffers import Mask

_MOSTLY = 0.5
# Rows, or labels, that were to be expected. With so many, having none or under half is no chance.
_MISSED = 30

# A state, and a sentence.
Symptom = tuple[str, str]


class Symptoms:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._history = scope, scope.history
        self._now, self._before = scope.windows(scope.period), scope.windows(scope.reference)
        is_early = scope.period.high > scope.history.provisional_from
        self._so_far = ", on the labels so far" * is_early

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
            if scope.falls.of(partial(scope.figures, chosen=line.chosen), scope.reference):
                yield "fell", f"{subject} fell from {shown('r2', before['r2'])} to {score}{self._so_far}."
            elif now["r2_high"] < 0:
                yield "poor", f"{subject} is {score}{self._so_far}, which is worse than guessing the mean."
            if line is scope.focus and np.isnan(now["r2"]) and not now["invalid"] > _MOSTLY:
                yield "unscored", f"{subject} is undefined in the newest window."

    def _of_scores(self) -> Iterator[Symptom]:
        now, before, scope = self._now, self._before, self._scope
        if (fallen := scope.falls.of_segments(scope.reference)).any():
            number, name = self._worst(fallen, now["loss"] - before["loss"])
            scores = " to ".join(shown("r2", each["r2"][number]) for each in (before, now))
            yield "fell", f"R² of {name} fell from {scores}{self._so_far}."
        if (invalid := (now["invalid"] > _MOSTLY) & (now["rows"] >= min(MIN_ROWS, now["rows"].sum()))).any():
            number, name = self._worst(invalid, now["skipped"])
            yield "unscored", f"For {name}, {now['invalid'][number]:.0%} of the newest rows are invalid."

    def _missed_since(self, then: Period, lately: Period) -> Mask:
        """Those whose rows then say that they should have some now, unless another version has taken them over."""
        segments, windows = self._history.segments, self._scope.windows
        rows = windows(lately)["rows"]
        usual = windows(then)["rows"] * (lately.high - lately.low) / (then.high - then.low)
        expected = usual * rows.sum() / max(usual.sum(), 1)
        is_missed: Mask = (usual >= MIN_ROWS) & (expected >= _MISSED)
        if is_missed.any() and (versions := version_fields(segments.by)):
            is_missed &= ~(siblings_of(segments).most(rows - usual, versions) >= usual / 3)
        return is_missed

    def _usual_times(self, lately: Period, is_silent: Mask, last: Ints) -> Iterator[tuple[Period, Mask]]:
        """The same time of the week. For a younger segment, of its last day; failing that, the reference."""
        history, week_ago = self._history, days_before(self._history, lately, WEEK)
        earlier_week = Period(days_before(history, week_ago, WEEK).low, week_ago.low)
        if (is_old := is_silent & (self._scope.windows(earlier_week)["rows"] > 0)).any():
            yield from ((days_before(history, lately, weeks * WEEK), is_old) for weeks in (1, 2))
        is_left = is_silent & ~is_old
        for days in range(1, WEEK + 1):
            then = days_before(history, lately, days)
            if (had_rows := is_left & (last >= then.high - 1)).any():
                yield then if then.low >= history.first_pane else self._scope.recent, had_rows
                is_left &= ~had_rows

    def _of_silence(self) -> Iterator[Symptom]:
        """For a week, after which it has retired."""
        history, scope = self._history, self._scope
        if not history.axis.is_time:
            return
        # The newest pane may yet get its rows.
        lately, last = (
            Period(scope.period.low - 1, scope.period.high - 1),
            np.full(len(scope.shown), -MAX_PANE),
        )
        last[: len(history.frontier.current)] = history.frontier.current
        is_silent = scope.shown & (last < lately.low) & (last >= days_before(history, lately, WEEK).low)
        is_missed = np.zeros_like(is_silent)
        for then, among in self._usual_times(lately, is_silent, last) if is_silent.any() else ():
            is_missed |= among & self._missed_since(then, lately)
        if is_missed.any():
            number, name = self._worst(is_missed, self._before["rows"])
            yield "warning", f"No rows have come for {name} since {scope.zone.edge(int(last[number]) + 1)}."

    def _of_silence_in_rows(self) -> Iterator[Symptom]:
        if (is_missed := missed_segments(self._history) & self._scope.within).any():
            _, name = self._worst(is_missed, self._history.silences.astype(float))
            yield "warning", f"Rows have stopped for {name}, so it is left out of the score."

    def _labelled_by_now(self) -> Period | None:
        """The newest window whose labels are overdue. The loss of some may itself keep it from settling."""
        history, period = self._history, self._scope.period
        if not (join := history.join):
            return None
        due = history.provisional_from
        if history.axis.is_time and join.late_delay_us is not None:
            due = max(due, history.axis.pane_at(join.clock_us - 2 * join.late_delay_us))
        high = min(period.high, due)
        return period._replace(low=high - history.length, high=high) if high > history.first_pane else None

    def _of_labels(self) -> Iterator[Symptom]:
        """Against ever earlier stretches, or a lasting loss would become usual."""
        history, scope = self._history, self._scope
        if not (period := self._labelled_by_now()):
            return
        now = scope.windows(period)
        is_open = (now["rows"] >= _MISSED) & (now["coverage"] < _MOSTLY)
        for stretch in chain([scope.recent], earlier(history, scope.recent)) if is_open.any() else ():
            before = scope.windows(stretch)
            usual, expected = before["coverage"], now["rows"] * before["coverage"]
            is_lost = (
                is_open & (np.minimum(expected, before["n"]) >= _MISSED) & (now["coverage"] < _MOSTLY * usual)
            )
            is_open &= ~is_lost
            if is_lost.any():
                is_lost &= (
                    days_since_like(history, period, stretch, lambda each: -scope.windows(each)["coverage"])
                    == 0
                )
            if is_lost.any():
                number, name = self._worst(is_lost, expected - now["n"])
                own, then = (f"{shares[number]:.0%}" for shares in (now["coverage"], usual))
                yield "warning", f"For {name}, {own} of predictions get a label, against a usual {then}."
                return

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
