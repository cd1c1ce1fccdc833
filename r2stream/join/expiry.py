"""Letting kept rows go. The table's go when the horizon moves, and the runs are swept a few at each commit."""

import numpy as np

from r2stream.jit import Ints
from r2stream.join.kept import Kept
from r2stream.join.notes import JoinNotes
from r2stream.join.row import UNMATCHED, UNTIMED, KeptRows, are_predictions, ids_of
from r2stream.join.run import Run, answered
from r2stream.rows.counts import LABELS, PREDICTIONS, Counts
from r2stream.text.buffers import Mask
from r2stream.text.fingerprints import are_among
from r2stream.text.times import MAX_TIME_US

# A run with fewer than one live row in so many hands them back to the table, unless they are soon to go.
_SPARSE = 8


def _count(counts: Counts, unlabelled: int, orphans: int) -> None:
    counts[PREDICTIONS].waiting -= unlabelled
    counts[PREDICTIONS].expired += unlabelled
    counts[LABELS].waiting -= orphans
    counts[LABELS].orphans += orphans


class Expiry:
    """Predictions before the horizon go, and labels that no later one can use."""

    def __init__(self, kept: Kept, notes: JoinNotes) -> None:
        self._kept, self._notes = kept, notes

    def advance(self, horizon_us: int, counts: Counts) -> None:
        self._notes.horizon_us = horizon_us
        gone, unlabelled, orphans = self._kept.table.expired(horizon_us)
        self._kept.remove(gone)
        _count(counts, unlabelled, orphans)

    def _limit_us(self, run: Run) -> int:
        is_timed_label = run.is_of_labels and not run.header.has_untimed
        return self._notes.horizon_us - is_timed_label * self._notes.delay_us

    def _is_due(self, run: Run) -> bool:
        return run.marks.swept_us < self._notes.horizon_us and run.marks.first_us < self._limit_us(run)

    def _is_sparse(self, run: Run) -> bool:
        left_us = int(run.spans_us[-1, 1]) - self._limit_us(run)
        is_soon_to_go = self._notes.horizon_us > -MAX_TIME_US and 0 <= left_us <= self._notes.delay_us // 4
        return 0 < _SPARSE * run.marks.live <= run.header.size and not is_soon_to_go

    @property
    def has_work(self) -> bool:
        return any(self._is_due(run) or self._is_sparse(run) for run in self._kept.runs)

    def work(self, counts: Counts, budget_rows: int) -> None:
        for run in self._kept.runs:
            if run.header.size <= budget_rows and self._is_due(run):
                self._sweep(run, counts)
                budget_rows -= run.header.size
        # After the sweeps, or rows that are due would be handed back with the rest of their id.
        for run in self._kept.runs:
            if run.header.size <= budget_rows and self._is_sparse(run) and not self._is_due(run):
                budget_rows -= 2 * run.header.size
                self._kept.adopt(np.concatenate([ids_of(run.read(slots)) for slots in run.slices()]))

    def _due_labels(self, rows: KeptRows) -> Mask:
        horizon_us, is_untimed = self._notes.horizon_us, rows["tag"] & UNTIMED != 0
        is_due = rows["time"] < np.where(
            is_untimed, horizon_us, max(horizon_us - self._notes.delay_us, -(2**63))
        )
        doubtful = np.flatnonzero(is_due & is_untimed)
        ids = ids_of(rows)[doubtful]
        for _, found in self._kept.runs.find(ids, with_labels=False):
            is_due[doubtful[are_among(ids, ids_of(found)[found["time"] >= horizon_us])]] = False
        return is_due

    def _sweep(self, run: Run, counts: Counts) -> None:
        """A guest is left to the table."""
        are_guests, first_us, gone = self._kept.guest_finder(), MAX_TIME_US, list[Ints]()
        baselines = self._kept.table.baselines
        answers = None if run.is_of_labels else run.answers(baselines)
        for slots in run.slices():
            rows = run.read(slots)
            is_due = self._due_labels(rows) if answers is None else rows["time"] < self._notes.horizon_us
            is_due &= ~are_guests(rows)
            if answers is None:
                _count(counts, 0, int(np.count_nonzero(rows["tag"][is_due] & UNMATCHED)))
            else:
                found = answered(rows, np.flatnonzero(is_due & are_predictions(rows)), answers, baselines)
                _count(counts, int(np.count_nonzero(found.is_usable & np.isnan(found.values.y))), 0)
            gone.append(rows["home"][is_due])
            first_us = int(rows["time"][~is_due].min(initial=first_us))
        self._kept.runs.mark_gone(np.concatenate(gone))
        self._kept.runs.mark_swept(run, first_us, self._notes.horizon_us)
