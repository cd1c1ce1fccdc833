"""Alerts about the run as a whole: rows and labels that do not come, or cannot be read."""

import zlib
from collections import deque
from collections.abc import Mapping

from r2stream.alerts.absences import telling_rows
from r2stream.alerts.ledger import WHOLE_RUN, Ledger
from r2stream.alerts.past import Past
from r2stream.alerts.rules import MIN_ROWS
from r2stream.rows.counts import LABELS, PREDICTIONS, ROWS, Counts
from r2stream.rows.progress import Inflow
from r2stream.rows.rejects import MEANINGS
from r2stream.stats.values import CAUSES
from r2stream.text.durations import DAY_US, HOUR_US, MINUTE_US, SECOND_US, format_duration

NO_DATA, OVERDUE_LABELS, UNREADABLE = "no_data", "overdue_labels", "unreadable"
NOT_READING, NOT_SENDING = "not_reading", "not_sending"
RULES = (NO_DATA, OVERDUE_LABELS, UNREADABLE, NOT_READING, NOT_SENDING)
SEGMENT_SILENT, LOST_LABELS = "segment_silent", "lost_labels"
MIN_SILENCE_US = 5 * MINUTE_US
# A segment has retired once it has had no rows for this many times the shortest silence.
RETIRED_SPELLS = 24
# Until labels have shown their pace, they may be nightly. However slow each is, a stream of them pauses for a weekend.
_NIGHTLY_US = 36 * HOUR_US
_WEEKEND_US = 4 * DAY_US
# A pause in labels is remembered this long, or three times its length.
_RHYTHM_US = 8 * DAY_US


def spoken(duration_us: int) -> str:
    unit_us = MINUTE_US if duration_us > HOUR_US else SECOND_US
    return format_duration(duration_us // unit_us * unit_us or duration_us)


class Flow:
    def __init__(
        self, ledger: Ledger, past: Past, silence_us: int, *, is_given: bool, invalid_line: float
    ) -> None:
        """A silence that `is_given` holds at any time of day."""
        self._ledger, self._past = ledger, past
        self._silence_us, self._is_given, self._invalid_line = silence_us, is_given, invalid_line
        self._met_troubles: set[int] = set()
        self._samples: deque[tuple[int, Counts]] = deque()
        self.started_us = 0

    def judge_troubles(self, inflow: Inflow, output_trouble: str | None) -> None:
        """Each has an alert of its own, or one that lasts would hide the next."""
        ledger = self._ledger
        self.started_us = self.started_us or ledger.now_us
        by_number = {WHOLE_RUN - 1 - zlib.crc32(name.encode()): name for name in inflow.troubles}
        self._met_troubles |= by_number.keys()
        # After a restart, a source takes a while to meet its troubles again.
        has_looked = ledger.now_us > self.started_us + (MIN_SILENCE_US if inflow.is_behind else MINUTE_US)
        for number in ledger.open(NOT_READING).keys() - by_number.keys():
            if number >= WHOLE_RUN - 2**32 and (has_looked or number in self._met_troubles):
                ledger.set(NOT_READING, None, "it is no longer in the way", number)
                self._met_troubles.discard(number)
        for number, name in by_number.items():
            ledger.set(NOT_READING, inflow.troubles[name], None, number, f"not reading {name}")
        ledger.set(NOT_SENDING, output_trouble, "results are being sent")

    def quiet_us(self, last_row_us: Mapping[str, int], side: str) -> int:
        return self._ledger.now_us - last_row_us.get(side, self.started_us)

    def judge_arrivals(self, last_row_us: Mapping[str, int], pauses: list[tuple[int, int]]) -> None:
        """`pauses` has when each recent pause in labels ended, and its length."""
        history = self._past.history
        side = PREDICTIONS if history.join else ROWS
        is_silent = self.quiet_us(last_row_us, side) > self._silence_us
        is_unusual = is_silent and (
            self._is_given or not self._is_usual_rest(self.quiet_us(last_row_us, side))
        )
        problem = f"no {side} have arrived for {spoken(self._silence_us)}." if is_unusual else None
        has_spoken = side in last_row_us and not is_silent
        self._ledger.set(NO_DATA, problem, f"{side} are arriving" if has_spoken else None)
        counts = history.checkpoint.counts
        if history.join and (counts[LABELS].read or history.settings.mature_after):
            limit_us = self.label_patience_us(pauses)
            # Labels follow predictions, so a pause in those explains one in these.
            quiet_us = self.quiet_us(last_row_us, LABELS)
            is_overdue = quiet_us > limit_us and counts[PREDICTIONS].waiting > 0 and self._are_owed(quiet_us)
            problem = f"no labels have arrived for {spoken(limit_us)}." if is_overdue else None
            has_spoken = LABELS in last_row_us and quiet_us <= limit_us
            self._ledger.set(OVERDUE_LABELS, problem, "labels are arriving" if has_spoken else None)

    def label_patience_us(self, pauses: list[tuple[int, int]]) -> int:
        history = self._past.history
        assert history.join
        usual_us = history.settings.duration_us("mature_after")
        if usual_us is None:
            late_us = history.join.late_delay_us
            usual_us = (
                min(_NIGHTLY_US, history.join.delay_us)
                if late_us is None
                else min(late_us * 5 // 4, _WEEKEND_US)
            )
            usual_us = max([usual_us, *(pause_us * 3 // 2 for _, pause_us in pauses)])
        return max(usual_us, self._silence_us)

    def note_pause(self, pauses: list[tuple[int, int]], pause_us: int) -> list[tuple[int, int]]:
        """Only those stay that are longer than all later ones."""
        now_us = self._ledger.now_us
        kept = [(at, own) for at, own in pauses if own > pause_us and now_us < at + max(_RHYTHM_US, 3 * own)]
        return kept + [(now_us, pause_us)] * (pause_us > self._silence_us // 2)

    def _is_usual_rest(self, quiet_us: int) -> bool:
        """Whether the same stretch of earlier days or weeks had next to no rows either, as at night."""
        history = self._past.history
        if not (history.axis.is_time and len(history.frontier.current)):
            return False
        low = history.newest_end
        high = history.axis.pane_at(
            history.axis.start_of(low) + quiet_us - history.window_us // history.length
        )
        usual = self._past.usual_rows(low, max(high, low + 1))
        known = usual[usual == usual]
        return bool(len(known)) and known.sum() < telling_rows() and quiet_us < _WEEKEND_US

    def _are_owed(self, quiet_us: int) -> bool:
        """Whether there were predictions, when they are due, for the labels that have not come."""
        history, now_us = self._past.history, self._ledger.now_us
        if not (history.axis.is_time and history.join) or quiet_us > _WEEKEND_US:
            return True
        due_us = now_us - (history.join.median_delay_us or 0)
        low, high = history.axis.pane_at(due_us - quiet_us), history.axis.pane_at(due_us)
        total = self._past.total(low, max(high, low + 1))
        is_live = history.newest_end > history.axis.pane_at(now_us - _WEEKEND_US)
        return not is_live or bool((total["usable_predictions"] - total["n"]).sum() >= telling_rows())

    def judge_rejects(self) -> None:
        """Records that reach no window, so that no window's `invalid` can show them."""
        now_us, counts = self._ledger.now_us, self._past.history.checkpoint.counts
        self._samples.append((now_us, counts))
        while len(self._samples) > 2 and self._samples[1][0] < now_us - MIN_SILENCE_US:
            self._samples.popleft()
        new = counts - self._samples[0][1]
        lost = [
            (cause, count) for side, cause, count in new.rejected() if side == LABELS or cause not in CAUSES
        ]
        share = sum(count for _, count in lost) / max(new.read, 1)
        if new.read >= MIN_ROWS and share > self._invalid_line:
            problem = f"{share:.1%} of recent records are rejected; in most, {MEANINGS[lost[0][0]]}."
            self._ledger.set(UNREADABLE, problem, None)
        elif new.read >= MIN_ROWS and share <= self._invalid_line / 2:
            self._ledger.set(UNREADABLE, None, "records are readable")
