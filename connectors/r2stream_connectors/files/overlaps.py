"""New files that hold counted rows, as after a compaction, or a rerun that writes parts under new names."""

import heapq
import os
from collections.abc import Sequence

import numpy as np

from r2stream.io import Prepared, Rows
from r2stream.text.times import MAX_TIME_US, NO_TIME
from r2stream_connectors.files.ledger import Ledger
from r2stream_connectors.files.volumes import Found
from r2stream_connectors.files.witnesses import Samples, shares_rows

# Of the files that were counted in or below the new ones' folders, so many of the newest are compared.
_MAX_EARLIER = 2000
_MAX_TRIED = 8


def _folders_of(paths: set[str]) -> tuple[str, ...]:
    return tuple(sorted({f"{os.path.dirname(path)}/" for path in paths}))


class Overlaps:
    """For one round. Only rows with times are compared, since others may be equal by chance."""

    def __init__(self, ledger: Ledger, due: Sequence[Found], reached_us: int) -> None:
        self._new = {found.path for found in due if found.path not in ledger.places}
        self._reached_us = MAX_TIME_US if reached_us == NO_TIME else reached_us
        folders = _folders_of(self._new)
        near = [path for path in ledger.places if path.startswith(folders)] if folders else []
        contents = zip(near, map(ledger.content_at, near), strict=True)
        counted = ((content.written_ns, path, content.witnesses) for path, content in contents if content)
        self._earlier = [each[1:] for each in heapq.nlargest(_MAX_EARLIER, counted)]
        self._samples = Samples([witnesses for _, witnesses in self._earlier])

    def _repeated_file(self, rows: Rows, folders: tuple[str, ...]) -> str | None:
        if rows.times is None or rows.times.min(initial=MAX_TIME_US) > self._reached_us:
            return None
        met = map(self._earlier.__getitem__, np.unique(self._samples.met_by(rows)).tolist())
        rivals = [(path, witnesses) for path, witnesses in met if path.startswith(folders)][:_MAX_TRIED]
        return next((path for path, own in rivals if shares_rows(own, [rows], is_one_of_many=True)), None)

    def doubts(self, paths: Sequence[str], prepared: Sequence[Prepared]) -> dict[str, str]:
        """`prepared` has rows of these files, which are being counted."""
        folders = _folders_of(self._new.intersection(paths)) if self._earlier else ()
        for each in prepared if folders else ():
            if old := self._repeated_file(each.rows, folders):
                advice = (
                    "If files get compacted or written again, read them as a Delta table, or with a new state"
                )
                return {
                    "files (repeated rows)": f"a new file has rows of {old}, which now count twice. {advice}"
                }
        return {}
