"""From each rule's verdicts on segments to their alerts."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy.special import ndtri

from r2stream.alerts.absences import Coverages, judge_silence
from r2stream.alerts.drift import judge_drift
from r2stream.alerts.evidence import Evidence
from r2stream.alerts.flow import LOST_LABELS, OVERDUE_LABELS, RETIRED_SPELLS, SEGMENT_SILENT, spoken
from r2stream.alerts.ledger import MAX_FIRING_PER_RULE, WHOLE_RUN, Ledger
from r2stream.alerts.messages import Messages
from r2stream.alerts.options import AlertOptions
from r2stream.alerts.rules import Threshold, Verdict
from r2stream.alerts.shifts import judge_predictions
from r2stream.alerts.windows import Windows
from r2stream.jit import Floats, Ints
from r2stream.query.explain import Period
from r2stream.rows.segments import show_name
from r2stream.settings import Settings
from r2stream.store.checkpoint import Event
from r2stream.text.buffers import Mask
from r2stream.text.durations import DAY_US

DRIFT, PREDICTION_DRIFT, NOT_JUDGING = "drift", "prediction_drift", "not_judging"
# That a healthy model's window passes a threshold, over all segments.
_FALSE_ALARM_CHANCE = 2e-5
# For the rules that nobody asked for by name.
_LOW_CAP = 10
_CONSTANT_ROWS = 50
# A segment that rests at such times of day or week keeps its alerts this long.
_RESTING_US = 4 * DAY_US
# After both of these, moved predictions are the norm.
_NORM_WINDOWS = 43
_NORM_US = 7 * DAY_US


class SegmentRules:
    def __init__(
        self,
        ledger: Ledger,
        settings: Settings,
        thresholds: Sequence[Threshold],
        options: AlertOptions,
        silence_us: int,
    ) -> None:
        self._ledger, self._thresholds, self._options = ledger, thresholds, options
        axis = settings.axis
        self._windowed = [*map(str, thresholds), *[DRIFT] * options.alert_drift, NOT_JUDGING]
        self._windowed += [PREDICTION_DRIFT] * axis.is_time
        self.names = self._windowed + [SEGMENT_SILENT] * bool(axis.is_time and settings.by)
        self.names += [LOST_LABELS] * bool(axis.is_time and settings.id)
        window_us = (settings.duration_us("window") or 0) if axis.is_time else silence_us
        # The shortest silence that counts, in panes: a whole number of windows.
        self._spell = settings.steps_per_window * -(-silence_us // window_us)
        scores = [rule for rule in thresholds if rule.is_about_score]
        self.has_score_rule = bool(scores or options.alert_drift)
        self._needs_r2 = options.alert_drift or any(rule.figure == "r2" for rule in scores)
        self._drifts_only = options.alert_drift and not scores
        self.is_learning = self._drifts_only
        # A rule that is limited to segments of which there are none.
        self.unmatched: Threshold | None = None
        self._judged: set[tuple[int, float]] = set()
        self._watched_from: int | None = None
        # Of segments that seem to have lost their labels: where that was seen, and how many they had had by then.
        self._suspects: dict[int, tuple[int, float]] = {}

    def _look_at(self, evidence: Evidence) -> None:
        self._evidence, self._history = evidence, evidence.history
        self._messages = Messages(self._history, self._options.public_url)
        names = self._history.segments.names
        for rule in self.names:  # A freed segment's alert must not pass to the one that got its number.
            for number, case in list(self._ledger.cases(rule).items()):
                if number >= 0 and (number >= evidence.size or case.name != names[number]):
                    self._ledger.resolve(case, "its rows are older than --retain")
                    del self._ledger.cases(rule)[number]

    def judge(self, evidence: Evidence) -> bool:
        """Returns whether any score was judged that had not been."""
        self._look_at(evidence)
        history, judged = evidence.history, set[tuple[int, float]]()
        chosen = {rule: history.matching(rule.conditions)[: evidence.size] for rule in self._thresholds}
        self.unmatched = next((rule for rule, mask in chosen.items() if not mask.any()), None)
        for windows in evidence.of_predictions():
            for rule in (rule for rule in self._thresholds if not rule.needs_labels):
                self._hold(rule, windows, chosen[rule])
            if history.axis.is_time:
                self._judge_predictions(windows)
        for windows in evidence.of_scores():
            told = [
                self._hold(rule, windows, chosen[rule]) and rule.is_about_score
                for rule in self._thresholds
                if rule.needs_labels
            ]
            if not windows.is_pooled:
                told.append(self._options.alert_drift and self._judge_drift(windows))
                told.append(self._needs_r2 and self._judge_constant(windows))
            is_filling = history.join and (history.join.is_filling or np.any(windows.is_complete))
            if any(told) and (is_filling or not windows.is_early):
                judged.add((int(windows.high.max()), float(windows["n"].sum())))
        is_fresh, self._judged = bool(judged - self._judged), judged
        return is_fresh

    @staticmethod
    def _strict(windows: Windows) -> float:
        return float(-ndtri(_FALSE_ALARM_CHANCE / max(int(np.count_nonzero(windows["rows"])), 1)))

    def _hold(self, rule: Threshold, windows: Windows, chosen: Mask) -> bool:
        verdict = rule.judge(windows, self._strict(windows))
        is_bad = (lambda each: rule.crosses(each[rule.figure])) if rule.is_about_score else None
        describe = partial(self._messages.of_figure, windows=windows, figure=rule.figure, is_bad=is_bad)
        verdict = verdict._replace(fires=verdict.fires & chosen)
        self._update(
            str(rule), verdict, windows.low, describe, self._back(windows, rule.figure), title=rule.test
        )
        return not np.isnan(verdict.badness[chosen]).all()

    @staticmethod
    def _back(windows: Windows, figure: str) -> Callable[[int], str]:
        return lambda number: f"{figure} is {windows[figure][number]:.4g}"

    def _limits(self, rule: str, count: int) -> list[Floats]:
        limits = np.full((count, self._evidence.size), np.nan)
        for number, case in self._ledger.open(rule).items():
            if number >= 0:
                limits[:, number] = case.limits
        return list(limits)

    def _judge_drift(self, windows: Windows) -> bool:
        firing = [number for number in self._ledger.open(DRIFT) if number >= 0]
        verdict = judge_drift(
            self._evidence, windows, self._limits(DRIFT, 1)[0], firing, self._strict(windows)
        )

        def describe(number: int) -> Event:
            limit = verdict.limits[0]
            event = self._messages.of_figure(number, windows, "r2", lambda each: each["loss"] > limit)
            return event | {"usual_limit": float(limit[number])}

        self._update(DRIFT, verdict, windows.low, describe, self._back(windows, "r2"))
        is_judged = not np.isnan(verdict.badness).all()
        self.is_learning &= not is_judged
        return is_judged

    def _judge_constant(self, windows: Windows) -> bool:
        """As when a label's feed sticks at zero."""
        has_rows = (windows["n"] >= _CONSTANT_ROWS) & windows.is_complete
        is_constant = has_rows & np.isnan(windows["r2"])
        fires = is_constant
        if fires.any() and self._history.axis.is_time:
            fires = fires & ~(self._evidence.past.seasonal(int(windows.low.max()), "target_std", -1) == 0)

        def describe(number: int) -> Event:
            detail = f"R² is undefined, since every target is {windows['target_mean'][number]:.6g}."
            return self._messages.about(
                number, Period(int(windows.low[number]), int(windows.high[number])), detail
            )

        verdict = Verdict(fires, ~np.isnan(windows["r2"]), windows["n"])
        self._update(
            NOT_JUDGING, verdict, windows.low, describe, self._back(windows, "r2"), _LOW_CAP, "not judging"
        )
        return bool(is_constant.any())

    def _judge_predictions(self, windows: Windows) -> None:
        verdict = judge_predictions(self._evidence, windows, self._limits(PREDICTION_DRIFT, 3))

        def describe(number: int) -> Event:
            mean, std, rows = (
                windows[name][number] for name in ("pred_mean", "pred_std", "usable_predictions")
            )
            detail = (
                f"the mean of {rows:,.0f} predictions is {mean:.4g}, against a usual {verdict.limits[0][number]:.4g}; "
                f"their standard deviation is {std:.3g}, against {verdict.limits[2][number]:.3g}."
            )
            period = Period(int(windows.low[number]), int(windows.high[number]))
            return self._messages.about(number, period, detail) | {"value": float(mean)}

        back = self._back(windows, "pred_mean")
        self._update(PREDICTION_DRIFT, verdict, windows.low, describe, back, _LOW_CAP, "prediction drift")
        norm_us = max(_NORM_WINDOWS * self._history.window_us, _NORM_US)
        for number, case in self._ledger.open(PREDICTION_DRIFT).items():
            if number >= 0 and self._ledger.now_us > case.opened_us + norm_us:
                self._ledger.resolve(
                    case, f"they have been so for {spoken(norm_us)}, and are now taken as usual"
                )

    def _update(
        self,
        rule: str,
        verdict: Verdict,
        low: Ints,
        describe: Callable[[int], Event],
        recovery: Callable[[int], str],
        cap: int = MAX_FIRING_PER_RULE,
        title: str = "",
    ) -> None:
        """A window that starts before the one that last spoke of a segment has no say."""
        ledger, segments = self._ledger, self._history.segments
        fires = verdict.fires.copy()
        for number, case in list(ledger.cases(rule).items()):
            if number < 0:
                continue
            has_say = low[number] >= case.low
            if case.is_open and has_say and (fires[number] or verdict.clears[number]):
                case.low = int(low[number])
                if not fires[number]:
                    ledger.resolve(case, recovery(number))
            fires[number] &= has_say and not case.is_open
        if not fires.any():
            return
        firing = np.flatnonzero(fires)
        self._make_room(rule, len(firing) - ledger.room(rule, cap))
        room = ledger.room(rule, cap)
        for rank, number in enumerate(firing[np.argsort(-verdict.badness[firing], kind="stable")].tolist()):
            name = segments.names[number]
            own_title = (title or rule) + (f" for {show_name(segments.by, name)}" if name else "")
            case = ledger.fire(
                rule, number, own_title, partial(describe, number) if rank < room else None, name
            )
            case.low = int(low[number])
            case.limits = [float(limits[number]) for limits in verdict.limits]

    def _gaps(self) -> Ints:
        """In panes: how long each segment has had no rows, as far as they have settled."""
        return self._evidence.settled_end - 1 - self._history.frontier.current

    def _make_room(self, rule: str, wanted: int) -> None:
        """Alerts of segments that have no rows give way to those that have."""
        gaps = self._gaps()
        stale = [number for number, case in self._ledger.open(rule).items() if case.event and number >= 0]
        stale = [
            number for number in stale if gaps[number] >= 2 * self._history.length and rule != SEGMENT_SILENT
        ]
        for number in sorted(stale, key=lambda number: -gaps[number])[: max(wanted, 0)]:
            self._retire(rule, number, "it has no new rows, and its place is needed")

    def _retire(self, rule: str, number: int, why: str) -> None:
        case = self._ledger.cases(rule)[number]
        self._ledger.resolve(case, f"retired, since {why}")
        case.low = (
            int(self._history.frontier.current[number])
            + 1
            - (self._history.length - 1) * (rule != SEGMENT_SILENT)
        )

    def judge_absences(self, evidence: Evidence, *, is_quiet: Mask) -> None:
        """`is_quiet` marks the segments that have got no new pane lately, and so are not just running late."""
        self._look_at(evidence)
        history, spell = evidence.history, self._spell
        step_us = history.window_us // history.length
        resting = max(_RESTING_US // step_us, 2 * RETIRED_SPELLS * spell)
        has_handed_over = self._judge_silence(is_quiet, resting) if SEGMENT_SILENT in self.names else False
        if history.join and evidence.settled_end - 3 * spell >= history.first_pane:
            self._judge_labels(evidence.settled_end // spell * spell)
        gaps = self._gaps()
        is_gone = has_handed_over & (gaps > 0) | (gaps >= resting)
        stale = [(rule, number) for rule in self.names for number in self._ledger.open(rule) if number >= 0]
        if any(gaps[number] >= RETIRED_SPELLS * spell for _, number in stale):
            usual = evidence.past.usual_rows(history.newest_end - 1 - spell, history.newest_end - 1)
            is_gone |= (gaps >= RETIRED_SPELLS * spell) & (usual != 0)
        for rule, number in stale:
            if is_gone[number] and (rule != SEGMENT_SILENT or gaps[number] >= resting):
                self._retire(rule, number, f"it has had no rows for {spoken(int(gaps[number]) * step_us)}")
        self._ledger.forget_closed(evidence.settled_end - max(2 * resting, 66 * history.length))

    def _judge_silence(self, is_quiet: Mask, resting: int) -> Mask:
        """Returns the segments whose place a new sibling has taken."""
        history, spell, current = self._history, self._spell, self._history.frontier.current
        end = (history.newest_end - 1) // spell * spell
        self._watched_from = self._watched_from or end - RETIRED_SPELLS * spell
        verdict, has_handed_over = judge_silence(self._evidence.past, end, spell)
        is_watched = current >= max(self._watched_from, end - resting)
        for number in np.flatnonzero(has_handed_over & is_watched & (verdict.badness > 0)).tolist():
            if number not in self._ledger.cases(SEGMENT_SILENT):  # A closed case keeps it from firing later.
                self._ledger.fire(SEGMENT_SILENT, number, "", None, history.segments.names[number])
            self._retire(SEGMENT_SILENT, number, "a new segment has taken its place")

        def describe(number: int) -> Event:
            detail = (
                f"it has had no rows since {history.edge(int(current[number]) + 1)}, while other segments have. "
                f"At least {verdict.badness[number]:,.0f} were to be expected."
            )
            return self._messages.about(number, None, detail)

        verdict = verdict._replace(fires=verdict.fires & is_quiet & is_watched)
        self._update(SEGMENT_SILENT, verdict, current, describe, lambda _: "it has rows", _LOW_CAP, "no rows")
        return has_handed_over

    def _judge_labels(self, end: int) -> None:
        ledger, coverages = self._ledger, Coverages(self._evidence.past, end, self._spell)
        verdict = coverages.by_segment(self._limits(LOST_LABELS, 1)[0])
        is_apart = verdict.fires | ~np.isnan(self._limits(LOST_LABELS, 1)[0])
        is_apart &= 2 * np.count_nonzero(is_apart) <= np.count_nonzero(~np.isnan(verdict.badness))
        now, usual, has_fallen = coverages.overall(~is_apart)
        problem = (
            f"{now:.0%} of predictions get a label, against a usual {usual:.0%}. Scores are judged on those."
        )
        is_told = bool(ledger.open(OVERDUE_LABELS))
        recovery = (
            f"{now:.0%} of predictions get a label, which is now usual" if now >= 0.95 * usual > 0 else None
        )
        ledger.set(LOST_LABELS, problem if has_fallen and not is_told else None, recovery)

        def describe(number: int) -> Event:
            usual = verdict.limits[0][number]
            now = usual - verdict.badness[number]
            detail = f"{now:.0%} of its predictions get a label, against a usual {usual:.0%}."
            return self._messages.about(number, Period(end - self._spell, end), detail)

        is_alone = not (is_told or WHOLE_RUN in ledger.open(LOST_LABELS))
        verdict = verdict._replace(
            fires=self._not_just_slow(verdict.fires & is_apart & is_alone, end, coverages)
        )
        low = np.full(self._evidence.size, end)
        self._update(
            LOST_LABELS, verdict, low, describe, lambda _: "it gets labels again", _LOW_CAP, "lost labels"
        )

    def _not_just_slow(self, seems_lost: Mask, end: int, coverages: Coverages) -> Mask:
        """A small segment's labels may take longer than the rest's. Then they still come, for older windows."""
        is_lost, suspects = np.zeros(len(seems_lost), np.bool_), {}
        history = self._history
        if seems_lost.any():
            totals = history.panes.total(history.horizon, history.newest_end)
            labelled = Windows(totals, len(seems_lost), 0, 0)["n"]
        for number in np.flatnonzero(seems_lost).tolist():
            seen_at, had = suspects[number] = self._suspects.get(number, (end, labelled[number]))
            expected = coverages.usual_labels[number] * (end - seen_at) / self._spell
            is_lost[number] = labelled[number] - had < expected / 2 and end > seen_at
            if end > seen_at + RETIRED_SPELLS * self._spell:
                del suspects[number]
        self._suspects = suspects
        return is_lost
