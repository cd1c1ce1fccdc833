"""Telling a file that has moved on, as a rolling export or a nightly forecast does, from one that was corrected."""

from dataclasses import dataclass, field

from r2stream.jit import Ints

# Fewer missing labels than this are an edit, even beside as many new ones.
_FEW = 10


@dataclass
class Ages:
    """Of some rows' predictions, in seconds before the newest of their file."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    greatest: float = 0.0

    def add(self, ages_us: Ints) -> None:
        ages = ages_us / 1e6
        self.count += len(ages)
        self.greatest = float(ages.max(initial=self.greatest))
        self.total += float(ages.sum())
        self.squares += float((ages * ages).sum())

    def are_above(self, others: Ages) -> bool:
        """By the others' standard deviation, or by three times what chance would give a sample of them."""
        mean = others.total / others.count
        deviation = max(others.squares / others.count - mean**2, 0.0) ** 0.5
        return bool(self.total / self.count - mean > deviation * min(3 / self.count**0.5, 1) + 1)


@dataclass
class Difference:
    """Between a file's old version and its new one."""

    # How many rows both have, whatever their values, and how many only the new one.
    shared: int = 0
    added: int = 0
    # Of the old rows.
    restated: Ages = field(default_factory=Ages)
    missing: Ages = field(default_factory=Ages)
    has_lost_first: bool = False
    has_lost_last: bool = False

    @property
    def _has_lost_oldest(self) -> bool:
        return self.missing.greatest >= self.restated.greatest

    def have_predictions_moved_on(self) -> bool:
        """A forecast drops the days that have passed, or gains others in place of some."""
        is_mostly_other = self.shared < self.missing.count
        return self.missing.count > 0 and (self.added > 0 or self._has_lost_oldest or is_mostly_other)

    def have_labels_moved_on(self, *, as_before: bool) -> bool:
        """In doubt they have, since a label that is kept can still be taken back."""
        missing, is_moving = self.missing, as_before or self.added > 0
        if not missing.count or self.shared < missing.count:
            return missing.count > 0 or (as_before and self.added > 0)
        if missing.count < _FEW:
            may_have_aged = self.has_lost_first or self.has_lost_last or missing.are_above(self.restated)
            return (is_moving and may_have_aged) or (as_before and self.added > 0)
        have_aged = missing.are_above(self.restated) and (is_moving or self._has_lost_oldest)
        return self.has_lost_first or have_aged or 4 * self.added >= missing.count
