"""From the notes of format 1 to those of today. The tables are the same.

Positions are their sources' own, and each source takes its old ones over as it meets their files.
"""

import sys
from typing import Any

from r2stream.rows.counts import OUTCOMES


def upgraded(notes: dict[str, Any]) -> dict[str, Any]:
    """Format 1 spread what is now `reading` over several notes. Names that are left over are ignored."""
    if "firing" in notes.get("alerts", ()):
        notes = notes | {
            "alerts": notes["alerts"] | {"cases": [_case(*each) for each in notes["alerts"]["firing"]]}
        }
    if "reading" in notes or "settings" not in notes:
        return notes
    lanes = {
        side: {name: _lane(lane) for name, lane in own.items()}
        for side, own in notes.get("progress", {}).items()
    }
    # It did not say whether a side had a backlog, and unknown means behind.
    reading: dict[str, Any] = {"type": "Reading", "lanes": lanes, "held_sides": list(OUTCOMES)}
    reading |= {name: notes[name] for name in notes.keys() & {"row_counts", "spellings", "held_sides"}}
    if notes.get("join"):
        # All of its kept rows have the fingerprint of their id's spelling.
        reading |= {"type": "JoinNotes", "rows_as_written": sys.maxsize, **notes["join"]}
    return notes | {"reading": reading}


def _case(rule: str, number: int, event: dict[str, Any]) -> list[Any]:
    limits = [event["usual_limit"]] if "usual_limit" in event else []
    return [rule, number, list(event["segment"].values()), event["title"], event, limits]


def _lane(stored: Any) -> Any:
    return {"reached_us": stored[0], "recent": stored[1:]} if isinstance(stored, list) else stored
