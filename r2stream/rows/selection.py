"""The columns of one batch on their way to becoming rows."""

from collections.abc import Container
from typing import NamedTuple

import pyarrow as pa

from r2stream.io.batch import Batch
from r2stream.jit import Ints
from r2stream.rows.rejects import Rejected
from r2stream.text.buffers import Mask, take


class Key(NamedTuple):
    """One field may be read in several ways."""

    path: str
    # "number", "time", or "text"
    kind: str = "text"


class Selection:
    """Columns that are cut down and repeated together."""

    def __init__(self, batch: Batch, columns: dict[Key, pa.Array]) -> None:
        self.batch, self.columns, self.size = batch, columns, batch.size
        self.records: Ints | None = None
        # Each row's place among the rows that share its id.
        self.positions: Ints | None = None
        self.rejected: list[Rejected] = []

    def take(self, rows: Ints, leave: Container[Key] = ()) -> None:
        for key, column in self.columns.items():
            if key not in leave:
                self.columns[key] = take(column, rows)
        self.records = self.records_of(rows)
        self.positions = None if self.positions is None else self.positions[rows]
        self.size = len(rows)

    def records_of(self, rows: Ints) -> Ints:
        return rows if self.records is None else self.records[rows]

    def reject(self, cause: str, bad: Mask) -> Mask:
        """Returns the rows that stay."""
        rows = bad.nonzero()[0]
        if len(rows):
            self.rejected.append(Rejected(cause, self.batch, self.records_of(rows)))
            self.take((~bad).nonzero()[0])
        return ~bad
