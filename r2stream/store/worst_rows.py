"""The few rows of each pane with the largest errors."""

from collections.abc import Iterable, Sequence

from r2stream.rows.worst import ROWS_PER_PANE, WorstRow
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


def forget_worst(database: Database, rows: Iterable[tuple[int, str]]) -> None:
    """Drop rows, given by pane and place, whose label was corrected."""
    database.sql.executemany("DELETE FROM worst WHERE pane = ? AND place = ?", rows)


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
