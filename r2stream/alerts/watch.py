"""Judging the committed state against the alert rules."""

import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from r2stream.alerts import drift
from r2stream.alerts.couriers import Courier, Event
from r2stream.alerts.ledger import WHOLE_RUN, Ledger
from r2stream.alerts.rules import DEFAULT_INVALID_RULE, MIN_ROWS, Figures, Threshold, judged_figures
from r2stream.errors import InputError
from r2stream.jit import Floats, Ints
from r2stream.query.causes import log_losses
from r2stream.query.explain import REFERENCE_WINDOWS, Period, explain_periods, totals_of
from r2stream.query.history import History
from r2stream.rows.counts import LABELS, PREDICTIONS, ROWS, Counts
from r2stream.rows.progress import Inflow
from r2stream.rows.rejects import MEANINGS
from r2stream.rows.segments import show_name
from r2stream.settings import Settings
from r2stream.stats.keys import MAX_PANE
from r2stream.stats.panes import Panes
from r2stream.stats.values import CAUSES
from r2stream.store.checkpoint import AlertNotes
from r2stream.text.durations import DAY_US, MINUTE_US, SECOND_US, format_duration, parse_duration

DRIFT, NO_DATA, OVERDUE_LABELS, UNREADABLE = "drift", "no_data", "overdue_labels", "unreadable"
NOT_READING, NOT_SENDING = "not_reading", "not_sending"
_MIN_SILENCE_US = 5 * MINUTE_US


class Watch:
    def __init__(
        self,
        settings: Settings,
        stored: AlertNotes,
        couriers: Sequence[Courier],
        thresholds: Sequence[str],
        drifts: bool,
        no_data: str | None,
    ) -> None:
        if drifts and settings.axis.step is None:
            raise InputError("--alert-drift compares windows, so it needs --window")
        self._drifts = drifts
        self._thresholds = list(map(Threshold.parse, thresholds))
        if not any(rule.figure == "invalid" for rule in self._thresholds):
            self._thresholds.append(Threshold.parse(DEFAULT_INVALID_RULE))
        self._invalid_line = min(rule.line for rule in self._thresholds if rule.figure == "invalid")
        self._window_us = (settings.duration_us("window") or 0) if settings.axis.is_time else 0
        self._silence_us = (
            parse_duration(no_data, "--alert-no-data") if no_data else max(self._window_us, _MIN_SILENCE_US)
        )
        rules = [*map(str, self._thresholds), NO_DATA, OVERDUE_LABELS, UNREADABLE, NOT_READING, NOT_SENDING]
        rules += [DRIFT] * drifts
        self.ledger = Ledger(stored, couriers, rules)
        self._started_us = 0
        self._met_troubles: set[int] = set()
        # The counters, and each segment's newest pane, when the replay ended.
        self._samples: deque[tuple[int, Counts]] = deque()
        self._replayed_to: Ints | None = None
        self._replayed_rows = self._judged_rows = -1

    def check(self, history: History, now_us: int, inflow: Inflow, output_trouble: str | None) -> AlertNotes:
        self._history, self._now_us = history, now_us
        self._started_us = self._started_us or now_us
        self._totals = cache(partial(totals_of, history))
        self._judge_troubles(inflow)
        self._set_alert(NOT_SENDING, output_trouble, "results are being sent")
        rows = history.checkpoint.counts.read
        self._resolve_renamed()
        if self._replayed_to is None and not inflow.is_behind:
            self._replayed_to, self._replayed_rows = history.frontier.current, rows
        if self._replayed_to is not None or not inflow.is_replaying:
            if rows != self._judged_rows:
                self._judge_windows(has_news=rows > self._replayed_rows >= 0)
            self._judged_rows = rows
        if self._replayed_to is not None:
            self._judge_flow(history, now_us, inflow.last_row_us)
        return self.ledger.settle(now_us)

    def _resolve_renamed(self) -> None:
        """A freed segment's alert must not pass to the one that got its number."""
        for rule in (*map(str, self._thresholds), DRIFT):
            for number, event in self.ledger.firing(rule).items():
                if tuple(event["segment"].values()) != self._history.segments.names[number]:
                    self.ledger.resolve(rule, number, self._now_us, "its rows are older than --retain")

    def _judge_troubles(self, inflow: Inflow) -> None:
        """Each has an alert of its own, or one that lasts would hide the next."""
        now_us, troubles = self._now_us, inflow.troubles
        by_number = {WHOLE_RUN - 1 - zlib.crc32(name.encode()): name for name in troubles}
        self._met_troubles |= by_number.keys()
        # After a restart, a source takes a while to meet its troubles again.
        has_looked = now_us > self._started_us + (_MIN_SILENCE_US if inflow.is_behind else MINUTE_US)
        for number in self.ledger.firing(NOT_READING).keys() - by_number.keys():
            if has_looked or number in self._met_troubles:
                self.ledger.resolve(NOT_READING, number, now_us, "it is no longer in the way")
                self._met_troubles.discard(number)
        for number, name in by_number.items():
            event = {"title": f"not reading {name}", "detail": troubles[name]}
            self.ledger.fire(NOT_READING, number, now_us, event.copy)

    def _live(self, ends: Ints, wait_us: int, *, has_news: bool) -> Ints:
        """`ends`, less those of windows that are only history."""
        history, now_us = self._history, self._now_us
        if not history.axis.is_time:
            return ends if has_news else np.full(len(ends), -MAX_PANE)
        is_live = ends >= history.axis.pane_at(now_us - wait_us - self._window_us) - 1
        if self._replayed_to is not None:
            # A pipeline may run hours late. Its windows are news if they came after the replay.
            before = np.append(self._replayed_to, np.full(len(ends) - len(self._replayed_to), -MAX_PANE))
            has_moved = has_news & ((history.frontier.current > before) | (history.join is not None))
            is_live |= has_moved & (ends >= history.axis.pane_at(now_us - wait_us - self._window_us - DAY_US))
        return np.where(is_live, ends, -MAX_PANE)

    def _judge_windows(self, *, has_news: bool) -> None:
        history = self._history
        wait_us = (history.join.mature_after_us or 0) if history.join else 0
        settled_ends = self._live(history.settled_ends(), wait_us, has_news=has_news)
        settled = history.windows_ending(settled_ends, history.length)
        # Invalid predictions are known at once, so they need not wait for labels.
        newest_ends = self._live(history.frontier.current, 0, has_news=has_news)
        newest = history.windows_ending(newest_ends, history.length) if history.join else settled
        for rule in self._thresholds:
            windows = newest if rule.figure == "invalid" else settled
            figures = judged_figures(windows.states)
            fires, resolves = rule.judge(figures)
            badness = figures[rule.figure] * (1 if rule.comparison[0] == ">" else -1)
            self._update(str(rule), rule.figure, windows, figures, np.where(fires, badness, np.nan), resolves)
        if self._drifts and len(settled.keys):
            self._judge_drift(settled.read(int(settled.panes.max()) + 1 - history.length, MAX_PANE))

    def _judge_drift(self, windows: Panes) -> None:
        history = self._history
        length, end = history.length, int(windows.panes.max()) + 1

        def losses_ending(ends: range) -> tuple[Floats, Floats]:
            found = np.full((2, len(ends), len(history.segments)), np.nan)
            for row, high in enumerate(ends):
                if high - length >= history.horizon:
                    total = history.panes.total(high - length, high)
                    found[:, row, total.keys] = log_losses(total.states)
            return found[0][:, windows.segments], found[1][:, windows.segments]

        recent, errors = losses_ending(range(end, end - drift.RECENT_WINDOWS * length, -length))
        # On multiples of the window, where roll-ups make them cheap to read.
        aligned = (end // length - drift.RECENT_WINDOWS) * length
        found = drift.detect_drift(
            recent,
            errors,
            losses_ending(range(aligned, aligned - drift.REFERENCE_WINDOWS * length, -length))[0],
        )
        # The limit is kept from when the alert fired, or a lasting fault would become the norm.
        limits = {number: event["usual_limit"] for number, event in self.ledger.firing(DRIFT).items()}
        resolves = recent[0] <= np.array([limits.get(number, np.nan) for number in windows.segments.tolist()])
        figures = {**judged_figures(windows.states), "usual_limit": found.usual_limit}
        self._update(DRIFT, "r2", windows, figures, np.where(found.fires, recent[0], np.nan), resolves)

    def _update(
        self, rule: str, figure: str, windows: Panes, figures: Figures, badness: Floats, resolves: Any
    ) -> None:
        """`badness` is NaN where the rule does not fire."""
        history, now_us, totals = self._history, self._now_us, self._totals
        segments, values = windows.segments, figures[figure]
        for row in np.flatnonzero(resolves & np.isin(segments, list(self.ledger.firing(rule)))).tolist():
            self.ledger.resolve(rule, int(segments[row]), now_us, f"{figure} is {values[row]:.4g}")

        def describe(row: int) -> Event:
            by, name = history.segments.by, history.segments.names[segments[row]]
            period = Period(int(windows.panes[row]) + 1 - history.length, int(windows.panes[row]) + 1)
            event: Event = {
                "segment": dict(zip(by, name, strict=True)),
                "title": f"{rule} for {show_name(by, name)}" if by else rule,
            }
            event |= {
                "window_start": history.edge(period.low),
                "window_end": history.edge(period.high),
                "value": float(values[row]),
            }
            event["detail"] = f"{figure} is {values[row]:.4g} over {figures['n'][row]:,} rows."
            if figure == "invalid":
                cause = max(CAUSES[:-1], key=lambda cause: figures[f"skipped_{cause}"][row])
                event["detail"] = f"{values[row]:.1%} of rows are invalid; in most, {MEANINGS[cause]}."
            elif history.axis.step and figure != "coverage":
                # The window before may already hold the start of the fault.
                reference = Period(
                    period.low - (REFERENCE_WINDOWS + 1) * history.length, period.low - history.length
                )
                chosen = np.arange(len(history.segments)) == segments[row]
                event["explanation"] = explain_periods(
                    history, period, reference, chosen, [totals(period), totals(reference)]
                )
                event["detail"] += f" {event['explanation']['sentence']}"
            return event | ({"usual_limit": float(figures["usual_limit"][row])} if rule == DRIFT else {})

        for row in np.argsort(-badness)[: np.count_nonzero(badness == badness)].tolist():
            if not self.ledger.fire(rule, int(segments[row]), now_us, partial(describe, row)):
                break

    def _set_alert(self, rule: str, problem: str | None, recovery: str | None) -> None:
        if problem:
            self.ledger.fire(
                rule, WHOLE_RUN, self._now_us, lambda: {"title": rule.replace("_", " "), "detail": problem}
            )
        elif recovery:
            self.ledger.resolve(rule, WHOLE_RUN, self._now_us, recovery)

    def _judge_flow(self, history: History, now_us: int, last_row_us: Mapping[str, int]) -> None:
        counts, join = history.checkpoint.counts, history.join
        limits = {PREDICTIONS if join else ROWS: (NO_DATA, self._silence_us)}
        if join and join.mature_after_us is not None:
            limits[LABELS] = (OVERDUE_LABELS, max(join.mature_after_us, self._silence_us))
        for side, (rule, limit_us) in limits.items():
            is_silent = now_us - last_row_us.get(side, self._started_us) > limit_us
            is_owed = side != LABELS or counts[PREDICTIONS].waiting > 0
            problem = f"no {side} have arrived for {format_duration(limit_us // SECOND_US * SECOND_US or limit_us)}."
            self._set_alert(
                rule,
                problem if is_silent and is_owed else None,
                f"{side} are arriving" if side in last_row_us and not is_silent else None,
            )
        # Records that reach no window, so that no window's `invalid` can show them.
        self._samples.append((now_us, counts))
        while len(self._samples) > 2 and self._samples[1][0] < now_us - _MIN_SILENCE_US:
            self._samples.popleft()
        new = counts - self._samples[0][1]
        read = new.read
        lost = [
            (cause, count) for side, cause, count in new.rejected() if side == LABELS or cause not in CAUSES
        ]
        share = sum(count for _, count in lost) / max(read, 1)
        if read >= MIN_ROWS and share > self._invalid_line:
            problem = f"{share:.1%} of recent records are rejected; in most, {MEANINGS[lost[0][0]]}."
            self._set_alert(UNREADABLE, problem, None)
        elif read >= MIN_ROWS and share <= self._invalid_line / 2:
            self._set_alert(UNREADABLE, None, "records are readable")
