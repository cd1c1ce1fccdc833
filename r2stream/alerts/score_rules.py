"""The rules that judge windows: thresholds, drift, moved predictions and undefined scores."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy.special import ndtri

from r2stream.alerts.cases import Cases
from r2stream.alerts.drift import FALSE_ALARM_CHANCE, judge_drift
from r2stream.alerts.flow import spoken
from r2stream.alerts.rules import MIN_ROWS, Threshold, Verdict
from r2stream.alerts.shifts import judge_predictions, usual_period
from r2stream.alerts.windows import Windows
from r2stream.store.checkpoint import Event
from r2stream.text.buffers import Mask
from r2stream.text.durations import DAY_US

DRIFT, PREDICTION_DRIFT, NOT_JUDGING = "drift", "prediction_drift", "not_judging"
_CONSTANT_ROWS = 50
# Skill and its standard error are both near 1 where one row has all of the baseline's error.
_SWAMPED = 0.9
# After both of these, moved predictions are the norm.
_NORM_WINDOWS = 43
_NORM_US = 7 * DAY_US


def _strict(windows: Windows) -> float:
    """The standard errors that a healthy model's window passes too seldom to matter, over all segments."""
    return float(-ndtri(FALSE_ALARM_CHANCE / max(int(np.count_nonzero(windows["rows"])), 1)))


def _back(windows: Windows, figure: str) -> Callable[[int], str]:
    return lambda number: f"{figure} is {windows[figure][number]:.4g}"


class ScoreRules:
    def __init__(self, thresholds: Sequence[Threshold], *, drifts: bool, has_windows: bool) -> None:
        self._thresholds, self._drifts, self._has_windows = thresholds, drifts, has_windows
        self.names = [
            *map(str, thresholds),
            *[DRIFT] * drifts,
            *[PREDICTION_DRIFT] * has_windows,
            NOT_JUDGING,
        ]
        scores = [rule for rule in thresholds if rule.is_about_score]
        self.has_score_rule = bool(scores or drifts)
        self._needs_r2 = drifts or any(rule.figure == "r2" for rule in scores)
        self._skill_rules = [rule for rule in scores if rule.needs_baseline]
        self.is_learning = drifts and not scores
        # A rule that is limited to segments of which there are none.
        self.unmatched: Threshold | None = None
        # The end and the rows of each window that gave a verdict at the last look.
        self.judged: set[tuple[int, int]] = set()

    def judge(self, cases: Cases) -> bool:
        """Returns whether any score was judged that had not been."""
        evidence, join = cases.evidence, cases.history.join
        chosen = {
            rule: cases.history.matching(rule.conditions_in(cases.history.settings))[: evidence.size]
            for rule in self._thresholds
        }
        self.unmatched = next((rule for rule in chosen if not _has_segments(cases, rule, chosen[rule])), None)
        aged = cases.aged(self.names)
        for windows in (*evidence.of_predictions(), *aged):
            for rule in (rule for rule in self._thresholds if not rule.needs_labels):
                _hold(cases, rule, windows, chosen[rule])
            if self._has_windows and not windows.is_revised:
                _judge_predictions(cases, windows)
        judged = set()
        for windows in (*evidence.of_scores(), *aged):
            is_told = False
            for rule in (rule for rule in self._thresholds if rule.needs_labels):
                is_told |= _hold(cases, rule, windows, chosen[rule]) and rule.is_about_score
            if self._drifts and not windows.is_pooled and _judge_drift(cases, windows):
                is_told, self.is_learning = True, False
            if (self._needs_r2 or self._skill_rules) and not windows.is_pooled:
                needs_skill = np.logical_or.reduce([chosen[rule] for rule in self._skill_rules])
                is_told |= _judge_undefined(cases, windows, self._needs_r2, needs_skill)
            # While labels are late, an early verdict is all that there can be.
            if (
                is_told
                and not windows.is_revised
                and (not windows.is_early or np.any(windows.is_complete) or (join and join.is_filling))
            ):
                judged.add((int(windows.high.max()), int(windows["n"].sum())))
        is_fresh = not judged <= self.judged
        self.judged = judged
        return is_fresh


def _has_segments(cases: Cases, rule: Threshold, chosen: Mask) -> bool:
    """For each of its conditions, since one of two alternatives may be mistyped."""
    return all((cases.history.matching([each])[: len(chosen)] & chosen).any() for each in rule.conditions)


def _hold(cases: Cases, rule: Threshold, windows: Windows, chosen: Mask) -> bool:
    """Returns whether it could tell of any segment."""
    verdict = rule.judge(windows, _strict(windows))
    fires = verdict.fires & chosen
    if windows.last:  # Not for an incident that is over.
        last = windows.last[rule.figure]
        fires &= rule.crosses(last) | np.isnan(last)
    is_bad = (lambda each: rule.crosses(each[rule.figure])) if rule.is_about_score else None
    describe = partial(cases.messages.of_figure, windows=windows, figure=rule.figure, is_bad=is_bad)
    cases.update(
        str(rule), verdict._replace(fires=fires), windows, describe, _back(windows, rule.figure), rule.test
    )
    return not np.isnan(verdict.badness[chosen]).all()


def _judge_drift(cases: Cases, windows: Windows) -> bool:
    verdict = judge_drift(
        cases.evidence, windows, cases.limits(DRIFT, 1)[0], cases.open(DRIFT), _strict(windows)
    )

    def describe(number: int) -> Event:
        limit = verdict.limits[0]
        event = cases.messages.of_figure(number, windows, "r2", lambda each: each["loss"] > limit)
        return event | {"usual_limit": float(limit[number])}

    cases.update(DRIFT, verdict, windows, describe, _back(windows, "r2"))
    return not np.isnan(verdict.badness).all()


def _judge_undefined(cases: Cases, windows: Windows, needs_r2: bool, needs_skill: Mask) -> bool:
    """As when a label's feed sticks at zero, or the baseline stops coming."""
    is_telling = (windows["n"] >= _CONSTANT_ROWS) & windows.is_complete
    lacks_r2, lacks_skill = (
        np.isnan(windows["r2"]) & needs_r2,
        (windows["n_compared"] < MIN_ROWS) & needs_skill,
    )
    is_swamped = (windows["skill"] > _SWAMPED) & (windows["skill_row_error"] > _SWAMPED) & needs_skill
    is_perfect = np.isnan(windows["skill"]) & ~lacks_skill & needs_skill
    lacks_skill |= is_swamped | is_perfect
    is_constant = is_telling & lacks_r2
    if is_constant.any():
        is_constant = is_constant & ~(
            cases.evidence.past.seasonal(int(windows.low.max()), "target_std", -1) == 0
        )

    def describe(number: int) -> Event:
        detail = f"R² is undefined, since every target is {windows['target_mean'][number]:.6g}."
        if not is_constant[number]:
            compared, rows = windows["n_compared"][number], windows["n"][number]
            why = f"{compared:.0f} of {rows:,.0f} rows have a baseline"
            why = "one wild value holds nearly all of the baseline's error" if is_swamped[number] else why
            detail = f"Skill cannot be judged: {'the baseline has no error' if is_perfect[number] else why}."
        return cases.messages.about(number, windows.period(number), detail)

    verdict = Verdict(is_constant | (is_telling & lacks_skill), ~(lacks_r2 | lacks_skill), windows["n"])
    cases.update(NOT_JUDGING, verdict, windows, describe, _back(windows, "r2" if needs_r2 else "skill"))
    return bool((is_telling & (lacks_r2 | lacks_skill)).any())


def _judge_predictions(cases: Cases, windows: Windows) -> None:
    verdict = judge_predictions(cases.evidence, windows, cases.limits(PREDICTION_DRIFT, 3))

    def describe(number: int) -> Event:
        mean, std, rows = (windows[name][number] for name in ("pred_mean", "pred_std", "usable_predictions"))
        detail = (
            f"the mean of {rows:,.0f} predictions is {mean:.4g}, against a usual {verdict.limits[0][number]:.4g}; "
            f"their standard deviation is {std:.3g}, against {verdict.limits[2][number]:.3g}."
        )
        period = windows.period(number)
        reference = usual_period(period.high, cases.history.length)
        return cases.messages.of_predictions(number, period, reference, detail) | {"value": float(mean)}

    cases.update(PREDICTION_DRIFT, verdict, windows, describe, _back(windows, "pred_mean"))
    norm_us = max(_NORM_WINDOWS * cases.history.window_us, _NORM_US)
    for case in cases.open(PREDICTION_DRIFT).values():
        if cases.ledger.now_us > case.opened_us + norm_us:
            cases.ledger.resolve(case, f"they have been so for {spoken(norm_us)}, and are now taken as usual")
