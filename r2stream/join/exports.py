"""Telling a rolling export of labels from a file that was corrected."""

from collections.abc import Sequence
from dataclasses import dataclass

from r2stream.jit import Ints

# Fewer missing labels than this are an edit, even beside as many new ones.
_FEW = 10


@dataclass
class Ages:
    """Of some labels' predictions, in seconds."""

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

    def are_above(self, others: "Ages") -> bool:
        """By more than three times what chance would give a sample of the others."""
        mean = others.total / others.count
        variance = max(others.squares / others.count - mean**2, 0.0)
        return bool(self.total / self.count - mean > 3 * (variance / self.count) ** 0.5 + 1)


def has_moved_on(restated: Ages, missing: Ages, same: int, added: int, lost_ends: Sequence[bool]) -> bool:
    """Whether a file's new version may lack labels because it holds others now, as a rolling export does."""
    lost_first, lost_last = lost_ends
    are_older = missing.are_above(restated)
    if same < missing.count:
        return True
    if missing.count < _FEW:
        return added > 0 and (lost_first or lost_last or are_older)
    has_lost_oldest = are_older and (added > 0 or missing.greatest >= restated.greatest)
    return lost_first or has_lost_oldest or 4 * added >= missing.count
