"""All the kept rows: the newest in a table in memory, and the rest in runs on disk.

Before an id is used, its rows are fetched into the table as guests. When the table is full it spills: its own
rows become runs, and its guests leave, once their runs have been told what changed.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from r2stream.jit import Bytes, Ints
from r2stream.jit.allocator import return_large_blocks
from r2stream.join.baselines import Baselines
from r2stream.join.notes import JoinNotes
from r2stream.join.row import AS_WRITTEN, CHANGED, OWN, ROW, KeptRows, ids_of, split_home
from r2stream.join.run import Run, answers_of
from r2stream.join.runs import MAX_SORTED, Runs
from r2stream.join.shelf import Kind, Shelf, ShelfChanges
from r2stream.join.table import Table
from r2stream.text.buffers import Mask
from r2stream.text.fingerprints import Prints

# Fewer would mean more filters to ask, and more would take more memory.
SPILL_ROWS = 600_000
# From here on, a join is run for its memory rather than for the last tenth of its speed.
_MANY_ROWS = 12_000_000
_FORMAT_1_ROW = np.dtype(ROW.descr[:7])

Choice = Callable[[KeptRows], Mask]


class Kept:
    def __init__(
        self, shelf: Shelf, notes: JoinNotes, delay_us: int, baselines: Baselines, *, is_mirrored: bool
    ) -> None:
        """Unless it `is_mirrored`, the table ends with the process."""
        self.shelf, self._notes, self._is_mirrored = shelf, notes, is_mirrored
        # A record's own label is shared only by records of the same instant.
        window_us = 1 if notes.has_own_labels else notes.window_us
        self.table, self.runs = Table(delay_us, window_us, baselines), Runs(shelf)
        self.changes = ShelfChanges()
        self._has_as_written: bool | None = None

    def load(self) -> None:
        self.runs.load()
        self._mind_memory()
        for rows in self.table.blocks.load(self.shelf):
            self.table.append(rows)
        self.table.rows["tag"][self.table.own()] |= CHANGED

    def _mind_memory(self) -> None:
        if self.count > _MANY_ROWS:
            return_large_blocks()

    def load_format_1(self) -> Iterator[None]:
        """Yields after each block, so that the table can spill."""
        for key, block in self.shelf.blobs(Kind.FORMAT_1.keys):
            old = np.frombuffer(block, _FORMAT_1_ROW)
            rows = np.zeros(len(old), ROW)
            rows[list(old.dtype.names or ())] = old
            rows["tag"][: self._notes.rows_as_written] |= AS_WRITTEN
            self._notes.rows_as_written = max(self._notes.rows_as_written - len(rows), 0)
            self.fetch(ids_of(rows))
            self.table.append(rows)
            self.table.mark_changed(self.table.find(ids_of(rows))[0])
            self.changes.dropped.append(range(key, key + 1))
            yield
        self._notes.rows_as_written, self._has_as_written = 0, None

    @property
    def count(self) -> int:
        return self.table.count - self.table.guests + sum(run.marks.live for run in self.runs)

    @property
    def has_as_written(self) -> bool:
        if self._has_as_written is None:
            in_runs = any(run.header.has_as_written for run in self.runs)
            self._has_as_written = in_runs or bool((self.table.rows["tag"] & AS_WRITTEN).any())
        return self._has_as_written

    def fetch(self, ids: Prints) -> None:
        """A prediction past the horizon stays where it is, to be swept: its pane must not change any more."""
        horizon_us = self._notes.horizon_us
        for start in range(0, len(ids) if self.runs else 0, MAX_SORTED):
            some = ids[start : start + MAX_SORTED]
            for run, rows in self.runs.find(some.take(self.table.absent(some), axis=0)):
                is_due = not run.is_of_labels and run.marks.first_us < horizon_us
                self.table.append(rows.compress(rows["time"] >= horizon_us) if is_due else rows)

    def fetch_rows(self, rows: KeptRows) -> Ints:
        """The places of rows that were read from a run."""
        self.fetch(ids := ids_of(rows))
        places = self.table.find(ids)[0]
        return places[np.isin(self.table.rows["home"][places], rows["home"])]

    def adopt(self, ids: Prints) -> Ints:
        """Make these ids' rows the table's own, so that they may be changed. Returns their places."""
        self.fetch(ids)
        places = self.table.find(ids)[0]
        self._leave_runs(places)
        self.table.set_homes(places, np.full(len(places), OWN))
        return places

    def _leave_runs(self, places: Ints) -> None:
        homes = self.table.rows["home"][places]
        self.runs.mark_gone(homes[homes != OWN])

    def remove(self, gone: Bytes) -> None:
        """For good. `gone` marks rows of the table."""
        self._leave_runs(gone.nonzero()[0])
        self.table.drop(gone)
        self._has_as_written = None

    def partners(self, probes: KeptRows) -> tuple[Ints, Ints]:
        self.fetch(ids_of(probes))
        return self.table.partners(probes)

    def guest_finder(self) -> Callable[[KeptRows], Mask]:
        """For rows that were read from one run: which are guests in the table, as it is now."""
        homes = self.table.rows["home"]
        homes = np.sort(homes[homes != OWN])

        def are_guests(rows: KeptRows) -> Mask:
            own = rows["home"]
            start, stop = homes.searchsorted((own[0], own[-1] + 1)) if len(own) else (0, 0)
            return np.isin(own, homes[start:stop], kind="table")

        return are_guests

    def visit(self, choose: Choice, may_hold: Callable[[Run], bool]) -> Iterator[Ints]:
        """The places of the chosen rows, each once and some at a time. The table may spill between them."""
        runs, rows = list(filter(may_hold, self.runs)), self.table.rows
        yield np.flatnonzero(choose(rows) & (rows["home"] == OWN))
        for run in runs:
            for slots in run.slices():
                rows = run.read(slots) if run.marks.live else np.empty(0, ROW)
                if len(rows := rows.compress(choose(rows))):
                    yield self.fetch_rows(rows)

    def rows_of(self, sources: Sequence[int]) -> Iterator[Ints]:
        return self.visit(
            lambda rows: np.isin(rows["source"], sources),
            lambda run: not set(sources).isdisjoint(run.header.sources),
        )

    def arrivals(self, places: Ints) -> Ints:
        """About how many rows were kept before each. A run does not know the order of its own."""
        table = self.table
        found = self._notes.spilled_rows + places * (table.count - table.guests) // max(table.count, 1)
        numbers, slots = split_home(table.rows["home"][places])
        for number in np.unique(numbers[numbers != OWN]).tolist():
            header, is_there = self.runs[number].header, numbers == number
            first, stop = header.arrived
            found[is_there] = first + slots[is_there] * (stop - first) // header.size
        return found

    @property
    def is_full(self) -> bool:
        """A spill leaves the newest rows, so that a prompt label still meets its prediction in memory."""
        count = self.table.count
        return count - self.table.guests >= 1.25 * SPILL_ROWS or count >= 2.25 * SPILL_ROWS

    def _spill(self) -> None:
        table, notes, homes = self.table, self._notes, self.table.rows["home"]
        spilled, left = np.split(table.own(), [SPILL_ROWS])
        notes.spills += 1
        if len(spilled):
            arrived = (notes.spilled_rows, notes.spilled_rows + len(spilled))
            notes.spilled_rows += len(spilled)
            table.set_homes(
                spilled, self.runs.write(notes.spills, table.rows, spilled, arrived, SPILL_ROWS, self.changes)
            )
            # As in the table, a label that came after its time has until the horizon next moves.
            for run in (run for run in self.runs if run.number // 2 == notes.spills):
                run.marks.swept_us = notes.horizon_us
        matched, answered = table.take_changed()
        self.runs.mark_used(homes[matched])
        self.runs.answer(homes[answered], answers_of(table, answered), notes.spills, self.changes)
        table.drop(table.unneeded(left))
        self._has_as_written = None

    def save(self) -> ShelfChanges:
        """They must be committed before any row is fetched."""
        self._mind_memory()
        while self.is_full:
            self._spill()
        self.runs.save(self.changes)
        if self._is_mirrored:
            self.table.blocks.save(self.table.rows, self.changes)
        changes, self.changes = self.changes, ShelfChanges()
        return changes
