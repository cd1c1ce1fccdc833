"""What some rows add to a state, as a value. Only the engine applies one."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import msgspec

from r2stream.jit import Codes
from r2stream.rows.counts import Counts
from r2stream.rows.progress import Lane
from r2stream.rows.rejects import Examples, Rejected
from r2stream.rows.sample import Sample
from r2stream.rows.segments import Naming
from r2stream.rows.waiting import Chunk
from r2stream.stats.keys import pane_keys
from r2stream.stats.panes import NO_PANES, Panes, regroup

if TYPE_CHECKING:
    from r2stream.join.shelf import ShelfChanges


class Reading(msgspec.Struct, tag=True):
    """What a reducer needs, to go on after a restart."""

    # By side: how far each lane has been read, and the spelling that tables have proved.
    lanes: dict[str, dict[str, Lane]] = {}
    spellings: dict[str, dict[str, str]] = {}
    # Those that were not known to be read to their end.
    held_sides: list[str] = []
    # Where rows are numbered: how many each segment has had, or without a window all of them.
    row_counts: bytes = b""
    # Whether any row has had a baseline that differs from its prediction.
    has_compared: bool = False
    # The fields of --explain-by that have had a value.
    seen_features: list[str] = []
    # The limit on segments that last rejected rows, and until when that stays a trouble.
    crowded: tuple[int, int] = (0, 0)


@dataclass(slots=True)
class Delta:
    # To be added. They may share keys.
    panes: list[Panes] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    rejects: list[Rejected] = field(default_factory=list)
    examples: Examples = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    # Of the predictions that a join keeps.
    features: list[Chunk] = field(default_factory=list)
    # The files whose predictions have all been taken back.
    forgotten: list[int] = field(default_factory=list)
    # Where the sources stand after these rows.
    positions: dict[str, Any] = field(default_factory=dict)

    # The rest is only in the delta that closes a commit.
    naming: Naming | None = None
    reading: Reading | None = None
    # Whole new states, which replace all that was added under their keys.
    rebuilt: Panes = NO_PANES
    # The samples of those, with no notes: kept rows do not know their ids' text.
    rebuilt_samples: list[Sample] = field(default_factory=list)
    # No prediction before this is kept any more.
    expired_us: int | None = None
    # The last panes of the windows that stop being provisional.
    matured: range = range(0)
    kept: ShelfChanges | None = None

    def renumbered(self, numbers: Codes) -> Delta:
        """For a delta that was made elsewhere. Segments whose new number is negative are left out."""
        parts = [part.where(numbers[part.segments] >= 0) for part in self.panes]
        panes = [regroup(pane_keys(part.panes, numbers[part.segments]), part.states) for part in parts]
        return replace(self, panes=panes, samples=[each.renumbered(numbers) for each in self.samples])
