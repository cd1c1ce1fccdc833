"""Judging the committed state against the alert rules. Silence must mean that all is well."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from r2stream.alerts import flow
from r2stream.alerts.absence_rules import AbsenceRules
from r2stream.alerts.cases import Cases
from r2stream.alerts.evidence import Evidence
from r2stream.alerts.ledger import Ledger
from r2stream.alerts.options import AlertOptions
from r2stream.alerts.past import Past
from r2stream.alerts.row_absences import RowAbsenceRules
from r2stream.alerts.rules import DEFAULT_INVALID_RULE, Threshold
from r2stream.alerts.score_rules import NOT_JUDGING, ScoreRules
from r2stream.errors import InputError
from r2stream.jit import Ints
from r2stream.query.history import History
from r2stream.rows.counts import LABELS, PREDICTIONS
from r2stream.rows.progress import Inflow
from r2stream.settings import Settings
from r2stream.stats.keys import MAX_PANE
from r2stream.store.checkpoint import AlertNotes, Checkpoint
from r2stream.text.durations import DAY_US, MINUTE_US, SECOND_US, parse_duration

if TYPE_CHECKING:
    from r2stream.alerts.couriers import Courier

# A stream may open with stray records.
_DOUBT_US = 10 * SECOND_US
_UNJUDGED_WINDOWS = 3
_LEARNING_US = 3 * DAY_US // 2


class Watch:
    def __init__(
        self, settings: Settings, checkpoint: Checkpoint, couriers: Sequence[Courier], options: AlertOptions
    ) -> None:
        stored = checkpoint.alerts
        if options.alert_drift and settings.axis.step is None:
            raise InputError("--alert-drift compares windows, so it needs --window")
        if options.public_url and not re.fullmatch(r"https?://[^\s?#@<>\"]+", options.public_url):
            raise InputError("--public-url takes the dashboard's address, as in https://r2.example.com/")
        thresholds = list(dict.fromkeys(map(Threshold.parse, options.alert)))
        for rule in thresholds:
            rule.check_fields(settings)
        if not any(rule.figure == "invalid" and not rule.conditions for rule in thresholds):
            thresholds.append(Threshold.parse(DEFAULT_INVALID_RULE))
        invalid_line = min(
            rule.line for rule in thresholds if rule.figure == "invalid" and not rule.conditions
        )
        self._window_us = (settings.duration_us("window") or 0) if settings.axis.is_time else 0
        given_us = parse_duration(options.alert_no_data, "--alert-no-data") if options.alert_no_data else None
        self._silence_us = given_us or max(self._window_us, flow.MIN_SILENCE_US)
        self.ledger, self._past = Ledger(stored, couriers, settings.name, options.public_url), Past()
        self._flow = flow.Flow(
            self.ledger, self._past, self._silence_us, is_given=bool(given_us), invalid_line=invalid_line
        )
        self._rules = ScoreRules(
            thresholds, drifts=options.alert_drift, has_windows=settings.axis.step is not None
        )
        of_rows = RowAbsenceRules() if checkpoint.activity else None
        self._absences = AbsenceRules(settings, self._silence_us) if settings.axis.is_time else of_rows
        self._names = [*self._rules.names, *(self._absences.names if self._absences else ())]
        self._judged_to = stored.judged_to
        self._label_pauses, self._forgotten = stored.label_pauses, stored.forgotten
        self._stored_row_us = {side: each.last_us for side, each in checkpoint.arrivals.items()}
        self._last_label_us = 0
        # How many records had been read when the run caught up, and at the last look.
        self._replayed_rows: int | None = None
        self._judged_rows, self._rules.judged = stored.judged_rows, set(stored.judged)
        # Each segment's newest pane at the last look, and when that last changed.
        self._current: Ints = np.empty(0, np.int64)
        self._moved_us: Ints = np.empty(0, np.int64)
        self._absences_due_us = 0
        # Since when records have come, and no score was judged; and since when none has been usable.
        self._unjudged_us = stored.unjudged_us
        self._doubted_us: int | None = None

    @np.errstate(all="ignore")  # NaN stands for "cannot tell" throughout, and compares as false.
    def check(self, history: History, now_us: int, inflow: Inflow, output_trouble: str | None) -> AlertNotes:
        changed = history.checkpoint.alerts.changed
        self.ledger.now_us = now_us
        self._past.move_to(history, now_us)
        self._past.forget(set(changed))
        self._flow.judge_troubles(inflow, output_trouble)
        self._note_moves(history, now_us, inflow)
        rows = history.checkpoint.counts.read
        has_rows = rows != self._judged_rows or bool(changed) or inflow.is_final
        if self._replayed_rows is None and not inflow.is_behind:
            self._replayed_rows, has_rows = rows, True
            self._past.forget()
        if rows != self._judged_rows:
            self._unjudged_us = self._unjudged_us or now_us
        if self._is_news(history, now_us, inflow):
            self._judge_segments(history, inflow, has_rows=has_rows)
            changed = []
        self._judged_rows = rows
        # A restart is no sign of life, nor is each of a series of finite runs.
        last_row_us = {**self._stored_row_us, **inflow.last_row_us}
        has_looked = inflow.is_final or now_us > self._flow.started_us + min(self._silence_us, MINUTE_US)
        if self._replayed_rows is not None:
            self._flow.judge_arrivals(last_row_us if has_looked else inflow.last_row_us, self._label_pauses)
            self._flow.judge_rejects()
        self._judge_judging(history, now_us, inflow)
        notes = self.ledger.settle([*self._names, *flow.RULES])
        notes.judged_to, notes.judged = self._judged_to, sorted(self._rules.judged)
        notes.judged_rows, notes.unjudged_us = rows, self._unjudged_us
        notes.label_pauses = self._label_pauses
        notes.forgotten = self._forgotten
        notes.changed = [] if self._judged_to is None else changed
        return notes

    def _note_moves(self, history: History, now_us: int, inflow: Inflow) -> None:
        current = history.frontier.current
        added = max(len(current) - len(self._current), 0)
        self._moved_us = np.pad(self._moved_us, (0, added))[: len(current)]
        self._gained = np.zeros(len(current), np.int64)
        if self._replayed_rows is not None:
            before = np.pad(self._current, (0, added), constant_values=-MAX_PANE)
            self._moved_us[current > before[: len(current)]] = now_us
            self._gained = current - before[: len(current)].clip(min=0)
        self._current = current
        # The time that a continuous run was down for is no pause in its labels.
        before_us = self._last_label_us or (0 if inflow.continuous else self._stored_row_us.get(LABELS, 0))
        self._last_label_us = inflow.last_row_us.get(LABELS, 0)
        if self._last_label_us > before_us > 0:
            self._label_pauses = self._flow.note_pause(self._label_pauses, self._last_label_us - before_us)

    def _is_news(self, history: History, now_us: int, inflow: Inflow) -> bool:
        """Replaying history pages no one. Whatever arrives after that is judged, however old its times are."""
        has_caught_up = self._replayed_rows is not None
        if history.newest_end <= -MAX_PANE + 1 or not (inflow.continuous or inflow.is_final):
            return False
        if inflow.is_final or (has_caught_up and history.checkpoint.counts.read != self._replayed_rows):
            return True
        if not history.axis.is_time or (inflow.is_replaying and not has_caught_up):
            return False
        oldest_us = now_us - 2 * self._window_us - DAY_US * has_caught_up
        return history.newest_end > history.axis.pane_at(oldest_us) or (
            has_caught_up and self._judged_to is not None
        )

    def _judge_segments(self, history: History, inflow: Inflow, *, has_rows: bool) -> None:
        now_us, is_time, judged = self.ledger.now_us, history.axis.is_time, self._judged_to
        has_moved = self._moved_us > now_us - 2 * self._silence_us if is_time else self._current > -MAX_PANE
        changed = set(history.checkpoint.alerts.changed)
        forgotten = sum(history.checkpoint.counts[side].forgotten for side in (PREDICTIONS, LABELS))
        news = {"is_final": inflow.is_final, "has_lost_rows": forgotten != self._forgotten}
        evidence, self._forgotten = (
            Evidence(self._past, judged, changed, has_moved, self._gained, **news),
            forgotten,
        )
        has_rows |= evidence.has_lost_rows
        cases, end = Cases(self.ledger, evidence, self._names), evidence.complete_end
        has_settled = is_time and end > (-MAX_PANE if judged is None else judged)
        if (has_rows or has_settled) and self._rules.judge(cases):
            self._unjudged_us = None
        # In a replay one partition may be far ahead, so its windows are not yet whole.
        if inflow.is_replaying or self._replayed_rows is None:
            return
        if self._absences and (has_settled or now_us >= self._absences_due_us):
            self._absences_due_us = now_us + min(self._silence_us, MINUTE_US)
            self._absences.judge(cases, self._names, self._moved_us <= now_us - self._silence_us)
        if has_settled:
            self._judged_to = end

    def _judge_judging(self, history: History, now_us: int, inflow: Inflow) -> None:
        self._doubted_us = (self._doubted_us or now_us) if inflow.doubt else None
        if self._doubted_us:
            problem = inflow.doubt if now_us >= self._doubted_us + _DOUBT_US else None
            self.ledger.set(NOT_JUDGING, problem, None)
            return
        is_idle = self._rules.unmatched or (self._unjudged_us and self._rules.has_score_rule)
        if not (inflow.continuous or inflow.is_final):
            return
        if not is_idle:
            is_known = history.checkpoint.counts.read > 0 and self._replayed_rows is not None
            self.ledger.set(NOT_JUDGING, None, "scores are being judged" if is_known else None)
            return
        since_us = self._flow.started_us if self._rules.unmatched else self._unjudged_us or now_us
        # Rows must have kept coming, and one cause is to have one alert.
        has_lasted = max(inflow.last_row_us.values(), default=0) - since_us > self._patience_us(history)
        is_told = any(self.ledger.open(rule) for rule in (flow.NO_DATA, flow.OVERDUE_LABELS, flow.UNREADABLE))
        if (has_lasted or (inflow.is_final and self._judged_to_nothing(history))) and not is_told:
            self.ledger.set(NOT_JUDGING, self._reason(history, now_us, inflow), None)

    def _judged_to_nothing(self, history: History) -> bool:
        """A lone finite run cannot wait to see, unless its labels are plainly on their way."""
        return not (self._rules.judged or (history.join and history.join.is_filling))

    def _patience_us(self, history: History) -> int:
        counts = history.checkpoint.counts
        patience_us = max(_UNJUDGED_WINDOWS * self._window_us, self._silence_us)
        if history.join and (counts[PREDICTIONS].paired or not counts[LABELS].read):
            patience_us += self._flow.label_patience_us(self._label_pauses)
        is_learning = self._rules.is_learning or (history.join and history.join.low_coverage)
        return max(patience_us, _LEARNING_US) if is_learning else patience_us

    def _reason(self, history: History, now_us: int, inflow: Inflow) -> str:
        counts, join, health = history.checkpoint.counts, history.join, history.checkpoint.health
        if self._rules.unmatched:
            return f'the rule "{self._rules.unmatched}" names a segment that has had no rows.'
        if inflow.is_replaying or self._replayed_rows is None:
            return "the run has not caught up with its sources, so its newest windows are history."
        if join and not counts[LABELS].read:
            return "no label has come yet. Until one does, only the predictions are watched."
        if join and health and "nothing_joins" in health.warnings:
            return health.warnings["nothing_joins"]
        if len(history.frontier.future):
            return (
                f"rows are stamped in the future, up to {history.edge(int(history.frontier.newest().max()))}."
            )
        if join and join.low_coverage is not None:
            return (
                f"only {join.low_coverage:.0%} of the older predictions have a label, and the rest may be late or "
                "may never come. If they never will, set --mature-after to how long labels take."
            )
        if join and history.provisional_from < history.newest_end - _UNJUDGED_WINDOWS * history.length:
            return "no window has settled lately, or those that have hold no labels."
        if self._rules.is_learning:
            return "--alert-drift needs 13 windows to learn from. Until then, add a rule such as --alert 'r2<0.8'."
        return "the newest windows have too few usable rows for a score, or new rows fall in older windows."
