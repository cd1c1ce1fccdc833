"""What became of every row."""

from collections.abc import Mapping
from dataclasses import dataclass, field

ROWS, PREDICTIONS, LABELS = "rows", "predictions", "labels"
# The first is the one hoped for.
OUTCOMES = {
    ROWS: ("counted",),
    PREDICTIONS: ("paired", "waiting", "expired", "duplicates", "forgotten"),
    LABELS: ("matched", "waiting", "orphans", "duplicates", "corrections", "withdrawals", "forgotten"),
}
# Named only once they have happened.
_RARE = ("withdrawals", "forgotten")


@dataclass(slots=True)
class Tally:
    """Each row that was read is rejected, or has one of its side's outcomes."""

    read: int = 0
    counted: int = 0
    paired: int = 0
    matched: int = 0
    waiting: int = 0
    expired: int = 0
    orphans: int = 0
    duplicates: int = 0
    corrections: int = 0
    withdrawals: int = 0
    forgotten: int = 0
    rejected: dict[str, int] = field(default_factory=dict)

    @property
    def usable(self) -> int:
        return self.read - sum(self.rejected.values())

    def reject(self, cause: str, count: int) -> None:
        self.rejected[cause] = self.rejected.get(cause, 0) + count


class Counts:
    """A tally for each side. Users and the state file know them by names, such as "labels.rejected.null"."""

    def __init__(self, named: Mapping[str, int] | None = None) -> None:
        self._tallies: dict[str, Tally] = {}
        for name, count in (named or {}).items():
            side, outcome, *cause = name.split(".")
            if cause:
                self[side].reject(cause[0], count)
            else:
                setattr(self[side], outcome, count)

    def __getitem__(self, side: str) -> Tally:
        return self._tallies.get(side) or self._tallies.setdefault(side, Tally())

    @property
    def read(self) -> int:
        return sum(tally.read for tally in self._tallies.values())

    def add(self, other: Counts, sign: int = 1) -> None:
        for side, tally in other._tallies.items():
            own = self[side]
            for name in ("read", *OUTCOMES[side]):
                setattr(own, name, getattr(own, name) + sign * getattr(tally, name))
            for cause, count in tally.rejected.items():
                own.reject(cause, sign * count)

    def falls(self) -> dict[str, int]:
        """Of a change: by name, the outcomes that were undone. Waiting is no outcome that lasts."""
        named = ((side, name) for side in self._tallies for name in OUTCOMES[side] if name != "waiting")
        return {f"{side}.{name}": -count for side, name in named if (count := getattr(self[side], name)) < 0}

    def __sub__(self, other: Counts) -> Counts:
        difference = Counts(self.named())
        difference.add(other, -1)
        return difference

    def rejected(self) -> list[tuple[str, str, int]]:
        """Side, cause and count, largest first."""
        found = [(side, *entry) for side, tally in self._tallies.items() for entry in tally.rejected.items()]
        return sorted((entry for entry in found if entry[2]), key=lambda entry: -entry[2])

    def named(self) -> dict[str, int]:
        sides = (ROWS,) if self[ROWS].read else (PREDICTIONS, LABELS) if self.read else ()
        names = ((side, name) for side in sides for name in ("read", *OUTCOMES[side]))
        outcomes = {f"{side}.{name}": getattr(self[side], name) for side, name in names}
        outcomes = {name: count for name, count in outcomes.items() if count or not name.endswith(_RARE)}
        return outcomes | {rejected_name(side, cause): count for side, cause, count in self.rejected()}


def rejected_name(side: str, cause: str) -> str:
    return f"{side}.rejected.{cause}"
