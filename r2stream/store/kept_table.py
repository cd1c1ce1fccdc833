"""The state file's table of a join's kept rows."""

from collections.abc import Iterator

import msgspec
from crc32c import crc32c

from r2stream.errors import StateError
from r2stream.jit import Ints
from r2stream.join.shelf import ShelfChanges
from r2stream.store.database import Database

# Each is one statement for many cells, so SQLite works on them while other threads run.
_INSERT_CELLS = """WITH RECURSIVE cell(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM cell WHERE n + 1 < :count)
    INSERT INTO kept SELECT :first + n, 0, substr(:data, n * :size + 1, :size) FROM cell"""
_SOME_CELLS = (
    "SELECT CAST(group_concat(data, '') AS BLOB) FROM json_each(?) CROSS JOIN kept ON kept.id = ? + value"
)
_ALL_CELLS = "SELECT CAST(group_concat(data, '') AS BLOB) FROM kept WHERE id BETWEEN ? AND ?"


class KeptTable:
    def __init__(self, database: Database) -> None:
        self._database = database

    def damaged(self, detail: object) -> StateError:
        return self._database.damaged(detail)

    def blobs(self, keys: range) -> Iterator[tuple[int, bytes]]:
        query, start = "SELECT * FROM kept WHERE id >= ? AND id < ? ORDER BY id LIMIT 1", keys.start
        while row := self._database.fetch(query, (start, keys.stop)):
            key, checksum, blob = row
            yield key, self._database.checked(checksum, blob, "kept rows")
            start = key + 1

    def cells(self, keys: Ints) -> bytes:
        first, last = int(keys[0]), int(keys[-1])
        if last - first < len(keys):
            (found,) = self._database.fetch_beside(_ALL_CELLS, (first, last))
        else:
            steps = msgspec.json.encode((keys - first).tolist()).decode()
            (found,) = self._database.fetch_beside(_SOME_CELLS, (steps, first))
        return found or b""

    def change(self, changes: ShelfChanges) -> None:
        sql = self._database.sql
        # Before the rest, which can then use the pages.
        sql.executemany(
            "DELETE FROM kept WHERE id >= ? AND id < ?", [(r.start, r.stop) for r in changes.dropped]
        )
        rows = ((key, crc32c(blob), blob) for key, blob in changes.blobs.items())
        sql.executemany("REPLACE INTO kept VALUES (?, ?, ?)", rows)
        for first, cells in changes.cells.items():
            given = {"first": first, "count": len(cells), "size": cells[0].nbytes, "data": cells.data}
            sql.execute(_INSERT_CELLS, given)
