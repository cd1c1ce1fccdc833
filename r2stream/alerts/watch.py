"""Judging the committed state against the alert rules. Silence must mean that all is well."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from r2stream.alerts import flow
from r2stream.alerts.evidence import Evidence
from r2stream.alerts.ledger import Ledger
from r2stream.alerts.options import AlertOptions
from r2stream.alerts.past import Past
from r2stream.alerts.rules import DEFAULT_INVALID_RULE, Threshold
from r2stream.alerts.segment_rules import NOT_JUDGING, SegmentRules
from r2stream.errors import InputError
from r2stream.jit import Ints
from r2stream.query.history import History
from r2stream.rows.counts import LABELS, PREDICTIONS
from r2stream.rows.progress import Inflow
from r2stream.settings import Settings
from r2stream.stats.keys import MAX_PANE
from r2stream.store.checkpoint import AlertNotes
from r2stream.text.durations import DAY_US, MINUTE_US, SECOND_US, parse_duration

if TYPE_CHECKING:
    from r2stream.alerts.couriers import Courier

# A stream may open with stray records.
_DOUBT_US = 10 * SECOND_US
_UNJUDGED_WINDOWS = 3
_LEARNING_US = 3 * DAY_US // 2


class Watch:
    def __init__(
        self, settings: Settings, stored: AlertNotes, couriers: Sequence["Courier"], options: AlertOptions
    ) -> None:
        if options.alert_drift and settings.axis.step is None:
            raise InputError("--alert-drift compares windows, so it needs --window")
        if options.public_url and not re.fullmatch(r"https?://[^\s?#@<>\"]+", options.public_url):
            raise InputError("--public-url takes the dashboard's address, as in https://r2.example.com/")
        thresholds = list(dict.fromkeys(map(Threshold.parse, options.alert)))
        for rule in thresholds:
            rule.check_fields(settings.by, has_labels=bool(settings.id))
        if not any(rule.figure == "invalid" and not rule.conditions for rule in thresholds):
            thresholds.append(Threshold.parse(DEFAULT_INVALID_RULE))
        invalid_line = min(
            rule.line for rule in thresholds if rule.figure == "invalid" and not rule.conditions
        )
        self._window_us = (settings.duration_us("window") or 0) if settings.axis.is_time else 0
        given_us = parse_duration(options.alert_no_data, "--alert-no-data") if options.alert_no_data else None
        self._silence_us = given_us or max(self._window_us, flow.MIN_SILENCE_US)
        self.ledger, self._past = Ledger(stored, couriers, options.public_url), Past()
        self._flow = flow.Flow(
            self.ledger, self._past, self._silence_us, is_given=bool(given_us), invalid_line=invalid_line
        )
        self._rules = SegmentRules(self.ledger, settings, thresholds, options, self._silence_us)
        self._judged_to, self._label_pauses = stored.judged_to, stored.label_pauses
        self._last_label_us = 0
        # How many records had been read when the run caught up, and at the last look.
        self._replayed_rows: int | None = None
        self._judged_rows = -1
        # Each segment's newest pane at the last look, and when that last changed.
        self._current: Ints = np.empty(0, np.int64)
        self._moved_us: Ints = np.empty(0, np.int64)
        self._absences_due_us = 0
        # Since when records have come, and no score was judged; and since when none has been usable.
        self._unjudged_us: int | None = None
        self._doubted_us: int | None = None

    @np.errstate(all="ignore")  # NaN stands for "cannot tell" throughout, and compares as false.
    def check(self, history: History, now_us: int, inflow: Inflow, output_trouble: str | None) -> AlertNotes:
        self.ledger.now_us = now_us
        self._past.move_to(history, now_us)
        self._flow.judge_troubles(inflow, output_trouble)
        self._note_moves(history, now_us, inflow)
        rows = history.checkpoint.counts.read
        if self._replayed_rows is None and not inflow.is_behind:
            self._replayed_rows, self._judged_rows = rows, -1
            self._past.forget()
        if rows != self._judged_rows and rows:
            self._unjudged_us = self._unjudged_us or now_us
        if self._is_news(history, now_us, inflow):
            self._judge_segments(
                history, now_us, inflow, has_rows=rows != self._judged_rows or inflow.is_final
            )
        self._judged_rows = rows
        if self._replayed_rows is not None and not inflow.is_final:
            self._flow.judge_arrivals(inflow, self._label_pauses)
            self._flow.judge_rejects()
        self._judge_judging(history, now_us, inflow)
        notes = self.ledger.settle([*self._rules.names, *flow.RULES])
        notes.judged_to, notes.label_pauses = self._judged_to, self._label_pauses
        return notes

    def _note_moves(self, history: History, now_us: int, inflow: Inflow) -> None:
        current, known = history.frontier.current, len(self._current)
        self._moved_us = np.append(self._moved_us, np.zeros(max(len(current) - known, 0), np.int64))[
            : len(current)
        ]
        if self._replayed_rows is not None:
            before = np.append(self._current, np.full(max(len(current) - known, 0), -MAX_PANE))[
                : len(current)
            ]
            self._moved_us[current > before] = now_us
        self._current = current
        label_us = inflow.last_row_us.get(LABELS, 0)
        if label_us > self._last_label_us > 0:
            self._label_pauses = self._flow.note_pause(self._label_pauses, label_us - self._last_label_us)
        self._last_label_us = label_us

    def _is_news(self, history: History, now_us: int, inflow: Inflow) -> bool:
        """Replaying history pages no one. Whatever arrives after that is judged, however old its times are."""
        has_caught_up = self._replayed_rows is not None
        if history.newest_end <= -MAX_PANE + 1:
            return False
        if inflow.is_final or (has_caught_up and history.checkpoint.counts.read != self._replayed_rows):
            return True
        if not history.axis.is_time or (inflow.is_replaying and not has_caught_up):
            return False
        is_recent = history.newest_end > history.axis.pane_at(
            now_us - 2 * self._window_us - DAY_US * has_caught_up
        )
        return is_recent or (has_caught_up and self._judged_to is not None)

    def _judge_segments(self, history: History, now_us: int, inflow: Inflow, *, has_rows: bool) -> None:
        has_moved = (
            self._moved_us > now_us - 2 * self._silence_us
            if history.axis.is_time
            else self._current > -MAX_PANE
        )
        evidence = Evidence(self._past, self._judged_to, has_moved, is_final=inflow.is_final)
        has_settled = history.axis.is_time and evidence.complete_end > (self._judged_to or -MAX_PANE)
        if (has_rows or has_settled) and self._rules.judge(evidence):
            self._unjudged_us = None
        is_due = has_settled or now_us >= self._absences_due_us
        if is_due and history.axis.is_time and self._replayed_rows is not None and not inflow.is_replaying:
            self._absences_due_us = now_us + min(self._silence_us, MINUTE_US)
            self._rules.judge_absences(evidence, is_quiet=self._moved_us <= now_us - self._silence_us)
        # In a replay one partition may be far ahead, so its windows are not yet whole.
        if has_settled and not inflow.is_replaying:
            self._judged_to = evidence.complete_end

    def _judge_judging(self, history: History, now_us: int, inflow: Inflow) -> None:
        self._doubted_us = (self._doubted_us or now_us) if inflow.doubt else None
        if self._doubted_us:
            problem = inflow.doubt if now_us >= self._doubted_us + _DOUBT_US else None
            self.ledger.set(NOT_JUDGING, problem, None)
            return
        is_idle = self._rules.unmatched or (self._unjudged_us and self._rules.has_score_rule)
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
        """A finite run cannot wait to see. Its labels may simply not be due yet."""
        return not (history.join and history.join.is_filling)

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
            return f'no segment with rows matches the rule "{self._rules.unmatched}".'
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
