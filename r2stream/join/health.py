"""What is amiss with a join's input now, by name. docs/labels.md lists them."""

from collections.abc import Mapping

from r2stream.join.findings import Findings
from r2stream.join.inlets import PATIENCE_DAYS, Inlets
from r2stream.join.notes import UNBOUNDED_US, JoinNotes
from r2stream.join.overdue import Limits
from r2stream.rows.counts import LABELS, PREDICTIONS, Counts
from r2stream.rows.progress import Inflow, Progress
from r2stream.settings import Settings
from r2stream.text.conditions import by_field
from r2stream.text.times import NO_TIME

NOTHING_TO_DELETE, IDS_RECUR = "nothing_to_delete", "ids_recur"
# With this many rows on each side, a run need not catch up before it warns.
_TELLING_ROWS = 100_000


class Symptoms:
    def __init__(
        self,
        settings: Settings,
        notes: JoinNotes,
        progress: Mapping[str, Progress],
        findings: Findings,
        inlets: Inlets,
    ) -> None:
        self._settings, self._notes, self._progress = settings, notes, progress
        self._findings, self._inlets = findings, inlets

    @property
    def unseen_delete_fields(self) -> set[str]:
        return by_field(self._settings.label_delete).keys() - self._notes.delete_fields

    def warnings(self, counts: Counts, inflow: Inflow, *, has_untimed_labels: bool) -> dict[str, str]:
        found = self._of_sources(counts) | (self._silences(counts) if inflow.continuous else {})
        has_many = min(counts[side].read for side in self._progress) > _TELLING_ROWS
        if inflow.has_ended or has_many or not inflow.is_starting:
            for path in self.unseen_delete_fields if counts[LABELS].usable else ():
                found[NOTHING_TO_DELETE] = f'no label has had the field "{path}". Check --label-delete'
            final = inflow.has_ended and not inflow.continuous
            found |= self._findings.clashes()
            found |= self._unmatched(counts, final=final, has_untimed_labels=has_untimed_labels)
        return found

    def _of_sources(self, counts: Counts) -> dict[str, str]:
        found = {}
        if self._notes.has_own_labels and counts[LABELS].corrections:
            found[IDS_RECUR] = (
                "records with one id and time have different true values, so all are scored against the last. "
                "Add the field that tells them apart to --id"
            )
        missed_us, name = self._inlets.slowest_missing
        if (
            name
            and self._settings.max_delay
            and min(each.reached_us for each in self._progress.values()) > missed_us + self._notes.delay_us
        ):
            found["source_left_out"] = (
                f"earlier runs read {name}, and this one does not. Its unread rows may need their partners, "
                f"so those are kept until it is read again, or for {PATIENCE_DAYS} days"
            )
        return found

    def _silences(self, counts: Counts) -> dict[str, str]:
        found = {}
        for side, other in ((LABELS, PREDICTIONS), (PREDICTIONS, LABELS)):
            own, waiting = self._progress[side], counts[other].waiting
            clock_us = self._notes.clock_us if side == LABELS else NO_TIME
            own_us = max(own.furthest_us, clock_us, self._notes.first_us)
            if (
                waiting
                and not own.is_behind
                and self._progress[other].reached_us > own_us + self._notes.delay_us
            ):
                found[f"silent_{side}"] = (
                    f"the {side} are silent: the {other} are more than {self._settings.max_delay} ahead of them. "
                    f"Nothing expires until they resume, and {waiting:,} {other} are waiting"
                )
        return found

    def _unmatched(self, counts: Counts, *, final: bool, has_untimed_labels: bool) -> dict[str, str]:
        """With `final`, no more rows are expected."""
        is_timed = self._settings.time is not None
        predictions, labels = self._progress[PREDICTIONS], self._progress[LABELS]
        is_behind = predictions.is_behind or labels.is_behind
        # A backlog may hold any row's partner, unless both sides have times and --max-delay bounds their order.
        is_ordered = self._settings.max_delay and is_timed and not has_untimed_labels
        reached_us = (predictions.reached_us if is_timed else UNBOUNDED_US, labels.reached_us)
        limits = None
        if not is_behind or (is_ordered and NO_TIME not in reached_us):
            predictions_us, labels_us = (max(each, -UNBOUNDED_US) for each in reached_us)
            limits = Limits(predictions_us, labels_us, self._notes.delay_us, self._notes.window_us, is_timed)
        out_of_reach = self._notes.out_of_reach
        return self._findings.unmatched(counts, limits, out_of_reach, final=final, is_behind=is_behind)
