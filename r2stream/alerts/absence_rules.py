"""The rules about what a segment lacks, and retiring the alerts of those that have gone."""

from collections.abc import Iterable

import numpy as np

from r2stream.alerts.absences import Coverages, judge_silence
from r2stream.alerts.cases import Cases
from r2stream.alerts.flow import LOST_LABELS, OVERDUE_LABELS, RETIRED_SPELLS, SEGMENT_SILENT, spoken
from r2stream.alerts.ledger import WHOLE_RUN
from r2stream.alerts.windows import Windows
from r2stream.settings import Settings
from r2stream.stats.panes import NO_PANES
from r2stream.store.checkpoint import Event
from r2stream.text.buffers import Mask
from r2stream.text.durations import DAY_US

# A segment that rests at such times of day or week keeps its alerts this long.
_RESTING_US = 4 * DAY_US


class AbsenceRules:
    """For windows of time."""

    def __init__(self, settings: Settings, silence_us: int) -> None:
        self.names = [SEGMENT_SILENT] * bool(settings.by) + [LOST_LABELS] * bool(settings.id)
        self._step_us, length = settings.duration_us("step") or 1, settings.steps_per_window
        # In panes: the shortest silence that counts, which is a whole number of windows, and the longest rest.
        self._spell = length * -(-silence_us // (length * self._step_us))
        self._rest = max(_RESTING_US // self._step_us, 2 * RETIRED_SPELLS * self._spell)
        self._memory = max(
            2 * self._rest, 66 * length, (settings.duration_us("max_delay") or 0) // self._step_us
        )
        self._watched_from: int | None = None
        # Of segments that seem to have lost their labels: where that was seen, and how many they had had by then.
        self._suspects: dict[int, tuple[int, float]] = {}

    def judge(self, cases: Cases, rules: Iterable[str], is_quiet: Mask) -> None:
        """`is_quiet` marks the segments that have got no new pane lately, and so are not just running late."""
        evidence, history, spell = cases.evidence, cases.history, self._spell
        has_handed_over = self._judge_silence(cases, is_quiet) if SEGMENT_SILENT in self.names else False
        if history.join and evidence.settled_end - 3 * spell >= history.first_pane:
            self._judge_labels(cases, evidence.settled_end // spell * spell)
        gaps = cases.gaps
        is_gone = has_handed_over & (gaps > 0) | (gaps >= self._rest)
        firing = [case for rule in rules for case in cases.open(rule).values()]
        if any(gaps[case.number] >= RETIRED_SPELLS * spell for case in firing):
            usual = evidence.past.usual_rows(history.newest_end - 1 - spell, history.newest_end - 1)
            is_gone |= (gaps >= RETIRED_SPELLS * spell) & (usual != 0)
        is_gone &= is_quiet | has_handed_over
        for case in firing:
            gap = int(gaps[case.number])
            if is_gone[case.number] and (case.rule != SEGMENT_SILENT or gap >= self._rest):
                cases.retire(case, f"it has had no rows for {spoken(gap * self._step_us)}")
        cases.ledger.forget_closed(evidence.settled_end - self._memory)

    def _judge_silence(self, cases: Cases, is_quiet: Mask) -> Mask:
        """Returns the segments whose place a new sibling has taken."""
        history, spell, current = cases.history, self._spell, cases.history.frontier.current
        end = (history.newest_end - 1) // spell * spell
        self._watched_from = self._watched_from or end - RETIRED_SPELLS * spell
        verdict, has_handed_over = judge_silence(cases.evidence.past, end, spell)
        is_watched = current >= max(self._watched_from, end - self._rest)
        for number in np.flatnonzero(has_handed_over & is_watched & (verdict.badness > 0)).tolist():
            case = cases.ledger.cases(SEGMENT_SILENT).get(number)  # A closed one keeps it from firing later.
            case = case or cases.ledger.fire(SEGMENT_SILENT, number, "", None, history.segments.names[number])
            cases.retire(case, "a new segment has taken its place")

        def describe(number: int) -> Event:
            detail = (
                f"it has had no rows since {history.edge(int(current[number]) + 1)}, while other segments have. "
                f"At least {verdict.badness[number]:,.0f} were to be expected."
            )
            return cases.messages.about(number, None, detail)

        verdict = verdict._replace(fires=verdict.fires & is_quiet & is_watched)
        newest = Windows(NO_PANES, len(current), current, current + 1)
        cases.update(SEGMENT_SILENT, verdict, newest, describe, lambda _: "it has rows", "no rows")
        return has_handed_over

    def _judge_labels(self, cases: Cases, end: int) -> None:
        ledger, coverages = cases.ledger, Coverages(cases.evidence.past, end, self._spell)
        (usual_then,) = cases.limits(LOST_LABELS, 1)
        verdict = coverages.by_segment(usual_then)
        # A few segments are named. If it is most of them, it is one alert for the whole run.
        is_apart = verdict.fires | ~np.isnan(usual_then)
        is_apart &= 2 * np.count_nonzero(is_apart) <= np.count_nonzero(~np.isnan(verdict.badness))
        now, usual, has_fallen = coverages.overall(~is_apart)
        is_told = bool(ledger.open(OVERDUE_LABELS))
        if has_fallen and not is_told:
            problem = f"{now:.0%} of predictions get a label, against a usual {usual:.0%}. Scores are judged on those."
            ledger.set(LOST_LABELS, problem, None)
        elif now >= 0.95 * usual > 0:
            ledger.set(
                LOST_LABELS, None, f"{now:.0%} of predictions get a label, against a recent {usual:.0%}"
            )
        windows = Windows(NO_PANES, cases.evidence.size, end - self._spell, end)

        def describe(number: int) -> Event:
            usual = verdict.limits[0][number]
            now = usual - verdict.badness[number]
            detail = f"{now:.0%} of its predictions get a label, against a usual {usual:.0%}."
            return cases.messages.about(number, windows.period(number), detail)

        is_alone = not (is_told or WHOLE_RUN in ledger.open(LOST_LABELS))
        fires = self._not_just_slow(cases, verdict.fires & is_apart & is_alone, end, coverages)
        cases.update(
            LOST_LABELS, verdict._replace(fires=fires), windows, describe, lambda _: "it gets labels again"
        )

    def _not_just_slow(self, cases: Cases, seems_lost: Mask, end: int, coverages: Coverages) -> Mask:
        """A small segment's labels may take longer than the rest's. Then they still come, for older windows."""
        history, is_lost, suspects = cases.history, np.zeros(len(seems_lost), np.bool_), {}
        totals = history.panes.total(history.horizon, history.newest_end) if seems_lost.any() else NO_PANES
        labelled = Windows(totals, len(seems_lost), 0, 0)["n"]
        for number in np.flatnonzero(seems_lost).tolist():
            seen_at, had = self._suspects.get(number, (end, labelled[number]))
            expected = coverages.usual_labels[number] * (end - seen_at) / self._spell
            is_lost[number] = labelled[number] - had < expected / 2 and end > seen_at
            if end <= seen_at + RETIRED_SPELLS * self._spell:
                suspects[number] = (seen_at, had)
        self._suspects = suspects
        return is_lost
