"""The few rows of each pane with the largest errors."""

from collections.abc import Sequence

import numpy as np

from r2stream.jit import Ints
from r2stream.rows.worst import ROWS_PER_PANE, WorstRow
from r2stream.stats.keys import pane_keys, pane_of
from r2stream.store.database import Database


def add_worst(database: Database, rows: Sequence[WorstRow], origin: int) -> None:
    database.sql.executemany(
        "INSERT INTO worst VALUES (?, ?, ?, ?, ?, ?, ?)", [(*row, origin) for row in rows]
    )
    database.sql.executemany(
        "DELETE FROM worst WHERE rowid IN (SELECT rowid FROM worst WHERE pane = ? AND origin = ? "
        "ORDER BY error DESC LIMIT -1 OFFSET ?)",
        [(pane, origin, ROWS_PER_PANE) for pane in {row.pane for row in rows}],
    )


def renew_worst(
    database: Database, keys: Ints, rebuilt: Sequence[WorstRow], pending: Sequence[WorstRow]
) -> list[WorstRow]:
    """Drop the rows of these rebuilt panes. Returns all that is to be added, with the places that are known."""
    panes, stale = np.unique(pane_of(keys)).tolist(), set(keys.tolist())
    stored = [row for pane in panes for row in read_worst(database, pane, pane + 1, -1)]
    old = {row[:-1]: row for row in (*stored, *pending) if pane_keys(row.pane, row.segment) in stale}
    gone = {(row.pane, row.segment) for row in old.values()}
    database.sql.executemany("DELETE FROM worst WHERE pane = ? AND segment = ?", sorted(gone))
    return [row for row in pending if row[:-1] not in old] + [old.get(row[:-1], row) for row in rebuilt]


def read_worst(
    database: Database, low: int, high: int, limit: int, segments: Sequence[int] | None = None
) -> list[WorstRow]:
    """Largest first, from the panes `low` up to `high`. A `limit` of -1 reads all."""
    among = (
        "" if segments is None else f"AND segment IN ({','.join(str(int(segment)) for segment in segments)})"
    )
    query = f"""SELECT pane, error, segment, y_true, y_pred, place FROM worst WHERE rowid IN
        (SELECT rowid FROM worst WHERE pane >= ? AND pane < ? {among} ORDER BY error DESC LIMIT ?)
        ORDER BY error DESC"""
    return [WorstRow(*row) for row in database.sql.execute(query, (low, high, limit))]
