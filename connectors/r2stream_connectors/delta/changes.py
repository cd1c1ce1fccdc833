"""What a commit changed. A writer copies the untouched rows of a file to a new one, so the two are compared."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from r2stream.io import Ints, Reader, Spelling
from r2stream.text.buffers import Mask
from r2stream.text.times import NO_TIME
from r2stream_connectors.delta import prints
from r2stream_connectors.delta.table import Commit, DataFile, Slice, Step, Table

# What the run would make of a record. One that holds a list gives several.
ROW = np.dtype(
    [("record", "i8"), ("time", "i8"), ("y", "f8"), ("p", "f8")]
    + [(name, "u8") for name in ("id", "segment", "values", "key")]
)
_ROW_BITS = 40


class Records(NamedTuple):
    """Some of these files' records. Each is its file's index above its number there, and they are in order."""

    files: Sequence[DataFile]
    # None for all.
    keys: Ints | None = None

    def only(self, keys: Ints) -> Records:
        return Records(self.files, np.unique(keys))

    def without(self, keys: Ints) -> Records:
        assert self.keys is not None
        return Records(self.files, np.setdiff1d(self.keys, keys))

    def steps(self, *, are_changes: bool = False, are_deleted: bool = False) -> list[Step]:
        """One for each file, so that a step's place in a plan does not depend on the rows."""
        if self.keys is None:
            return [Step(file, None, are_changes, are_deleted) for file in self.files]
        edges = self.keys.searchsorted(np.arange(len(self.files) + 1) << _ROW_BITS)
        numbers = self.keys & (1 << _ROW_BITS) - 1
        each = zip(self.files, edges, edges[1:], strict=False)
        return [Step(file, numbers[start:stop], are_changes, are_deleted) for file, start, stop in each]


def is_usable(rows: np.ndarray) -> Mask:
    usable: Mask = np.isfinite(rows["y"]) & np.isfinite(rows["p"])
    return usable


class Looker:
    """Reads records that are not being counted."""

    def __init__(self, table: Table, reader: Reader, spelling: Spelling) -> None:
        self.table, self._reader, self._spelling = table, reader, spelling

    def _each(self, records: Records) -> Iterator[tuple[DataFile, Slice, Ints]]:
        with self.table.reading(steps := records.steps()) as slices:
            for index, rows in slices:
                yield steps[index].file, rows, rows.numbers + (index << _ROW_BITS)

    def _prints(self, records: Records) -> tuple[Ints, prints.Prints]:
        keys, hashes = [np.empty(0, np.int64)], [np.empty(0, np.uint64)]
        for _, rows, own in self._each(records):
            keys.append(own)
            hashes.append(prints.of_columns(len(own), rows.records.columns))
        return np.concatenate(keys), np.concatenate(hashes)

    def difference(self, commit: Commit) -> tuple[Records, Records]:
        """The records that went and those that came, by the columns that the run reads."""
        old, old_prints = self._prints(Records(commit.removed))
        new, new_prints = self._prints(Records(commit.added))
        has_gone, has_come = np.ones(len(old), np.bool_), np.ones(len(new), np.bool_)
        prints.pair_off(old_prints, new_prints, has_gone, has_come)
        return Records(commit.removed, old[has_gone]), Records(commit.added, new[has_come])

    def rows_in_parts(self, records: Records) -> Iterator[np.ndarray]:
        for file, sliced, keys in self._each(records):
            batch = self.table.batch(file, sliced, self._spelling)
            read = self._reader.rows(batch)
            size, rows = read.values.size, np.zeros(read.values.size, ROW)
            origins = read.records_of(np.arange(size))
            by = [batch.columns[name] for name in self._reader.wanted.repetitive if name in batch.columns]
            rows["record"], rows["segment"] = keys[origins], prints.of_columns(batch.size, by)[origins]
            rows["time"] = NO_TIME if read.times is None else read.times
            rows["id"] = prints.combined(size, list(read.ids.prints.T)) if read.ids else 0
            rows["y"], rows["p"] = read.values.y + 0.0, read.values.p + 0.0
            rows["values"] = prints.of_values(read)
            yield rows

    def rows(self, records: Records, key: tuple[str, ...] = ()) -> np.ndarray:
        """`key` names columns that the run need not read."""
        rows = np.concatenate([np.empty(0, ROW), *self.rows_in_parts(records)], dtype=ROW)
        if key:
            numbers, keys = Looker(self.table.of_columns(key), self._reader, self._spelling)._prints(records)
            rows["key"] = keys[numbers.searchsorted(rows["record"])]
        return rows

    def where(self, files: Sequence[DataFile], test: Callable[[np.ndarray], Mask]) -> Records:
        """The records that give a row that passes."""
        found = (rows["record"][test(rows)] for rows in self.rows_in_parts(Records(files)))
        return Records(files).only(np.concatenate([np.empty(0, np.int64), *found]))
