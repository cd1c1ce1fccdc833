"""What has happened since the last commit."""

from dataclasses import dataclass, field
from typing import Any

from r2stream.stats.panes import PaneBuffer
from r2stream.store.worst_rows import WorstRow


@dataclass
class Changes:
    panes: PaneBuffer = field(default_factory=PaneBuffer)
    positions: dict[str, Any] = field(default_factory=dict)
    worst: list[WorstRow] = field(default_factory=list)
    # Pane and place of rows whose label was corrected.
    no_longer_worst: list[tuple[int, str]] = field(default_factory=list)
