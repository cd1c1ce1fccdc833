"""Telling a file that has moved on, as a rolling export or a nightly forecast does, from one that was corrected."""

import math
from dataclasses import dataclass, field

from r2stream.jit import Ints
from r2stream.join.row import KeptRows
from r2stream.join.sources import Summary

# Fewer missing labels than this are an edit, even beside as many new ones.
_FEW = 10
# A file that has left labels behind so often is a rolling export, whatever its next version looks like.
ROLLING_MOVES = 2


@dataclass
class Ages:
    """Of some rows, by their own times or their predictions', in seconds before their file's newest prediction."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    least: float = math.inf
    greatest: float = -math.inf

    def add(self, ages_us: Ints) -> None:
        ages = ages_us / 1e6
        self.count += len(ages)
        self.least = float(ages.min(initial=self.least))
        self.greatest = float(ages.max(initial=self.greatest))
        self.total += float(ages.sum())
        self.squares += float((ages * ages).sum())

    @property
    def mean(self) -> float:
        return self.total / self.count

    def are_above(self, others: Ages, deviations: float) -> bool:
        """By so many of the others' standard deviations, and by a second."""
        deviation = max(others.squares / others.count - others.mean**2, 0.0) ** 0.5
        return bool(self.mean - others.mean > deviations * deviation + 1)


@dataclass
class Difference:
    """Between a file's old version and its new one."""

    # How many rows both have, whatever their values, and how many only the new one.
    shared: int = 0
    added: int = 0
    # Of the old rows.
    restated: Ages = field(default_factory=Ages)
    missing: Ages = field(default_factory=Ages)
    # The first of the missing rows that had met a partner.
    lost: list[KeptRows] = field(default_factory=list)
    has_lost_first: bool = False
    has_lost_last: bool = False
    has_expired: bool = False

    @property
    def _has_lost_oldest(self) -> bool:
        return self.missing.greatest >= self.restated.greatest

    def have_predictions_moved_on(self) -> bool:
        """A forecast drops the days that have passed, or gains others in place of some."""
        is_mostly_other = self.shared < self.missing.count
        return self.missing.count > 0 and (self.added > 0 or self._has_lost_oldest or is_mostly_other)

    @property
    def have_aged(self) -> bool:
        """The missing are older than the rest by a standard deviation, or by three times what chance would give."""
        return self.missing.are_above(self.restated, min(3 / self.missing.count**0.5, 1))

    @property
    def have_all_aged(self) -> bool:
        return self.have_aged and self.missing.least > self.restated.mean

    @property
    def is_a_swap(self) -> bool:
        """An export that moves on drops about as many as it adds. A file that grows drops a few cancelled rows."""
        return 0 < self.added <= 4 * self.missing.count

    def have_labels_moved_on(self, old: Summary, new: Summary) -> bool:
        """In doubt they have, since a label that is kept can still be taken back."""
        missing, has_added = self.missing, self.added > 0
        if old.moves >= ROLLING_MOVES or (has_added and old.moves) or self.shared < missing.count:
            return True
        if not missing.count:
            return has_added and (old.has_grown or self.has_expired)
        if self.have_aged and (has_added or self._has_lost_oldest):
            return True
        if missing.count >= _FEW:
            return self.has_lost_first or 4 * self.added >= missing.count
        is_older_in_export = (
            self.is_a_swap and (old.has_grown or not new.has_edits) and missing.are_above(self.restated, 0)
        )
        return has_added and (self.has_lost_first or self.has_lost_last or is_older_in_export)
