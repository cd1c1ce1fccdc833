"""What a join remembers of each file that it has read, so that it can tell whether the file may be taken back."""

from collections.abc import Iterable

import msgspec
import numpy as np

from r2stream.jit import Ints
from r2stream.join import index, repairs
from r2stream.join.kept import Kept
from r2stream.join.shelf import Kind
from r2stream.join.table import Arrival
from r2stream.rows.fields import Rows
from r2stream.text.times import MAX_TIME_US


class Summary(msgspec.Struct, array_like=True):
    rows: int = 0
    # Those that met an earlier row of their side, and how many had when it was last compared with an old version.
    restating: int = 0
    judged: int = 0
    # Of the predictions that it holds, or has labelled.
    first_us: int = MAX_TIME_US
    last_us: int = -MAX_TIME_US
    # The ids of its first and last rows.
    ends: list[tuple[int, int]] = []
    # Of its file's versions: whether any added labels, and how many since the last correction left some behind.
    has_grown: bool = False
    moves: int = 0
    # Whether any of its labels changed an earlier one.
    has_edits: bool = False
    # As kept rows: the labels that went with its last corrections, which may yet prove to have been moves.
    dropped: bytes = b""

    def cover(self, times_us: Ints) -> None:
        self.first_us = int(times_us.min(initial=self.first_us))
        self.last_us = int(times_us.max(initial=self.last_us))


class Sources:
    def __init__(self, kept: Kept) -> None:
        self._kept = kept
        self._unsaved: dict[int, Summary] = {}

    def __getitem__(self, source: int) -> Summary:
        """It may be changed until the next commit."""
        if source not in self._unsaved:
            key = Kind.SOURCE.key(0, source)
            stored = dict(self._kept.shelf.blobs(range(key, key + 1))).get(key)
            self._unsaved[source] = msgspec.msgpack.decode(stored, type=Summary) if stored else Summary()
        return self._unsaved[source]

    def total(self, sources: Iterable[int]) -> Summary:
        total = Summary()
        for each in map(self.__getitem__, sources):
            total.rows += each.rows
            total.restating += each.restating
            total.has_edits |= each.has_edits
            total.dropped += each.dropped
            total.has_grown |= each.has_grown
            total.moves = max(total.moves, each.moves)
            total.first_us = min(total.first_us, each.first_us)
            total.last_us = max(total.last_us, each.last_us)
            total.ends = total.ends[:1] + each.ends[len(total.ends[:1]) :] if each.ends else total.ends
        return total

    def see(self, rows: Rows, arrival: Arrival, times_us: Ints) -> None:
        """`times_us` are those of the predictions that these rows are, or have labelled."""
        if rows.batch.source and rows.ids and len(arrival.outcomes):
            summary, (first, last) = self[rows.batch.source], map(tuple, rows.ids.prints[[0, -1]].tolist())
            summary.rows += len(arrival.outcomes)
            restates = (arrival.outcomes == index.DUPLICATE) | (arrival.outcomes == index.CORRECTION)
            restates[arrival.of_kind(index.CLASH)[1]] = True
            summary.restating += int(np.count_nonzero(restates))
            summary.has_edits |= bool((arrival.outcomes == index.CORRECTION).any())
            summary.ends = [summary.ends[0] if summary.ends else first, last]
            summary.cover(times_us)

    def note_labels_of(self, predictions: Ints) -> None:
        """These have taken their labels from rows that were kept already."""
        table, sources = self._kept.table, np.empty(len(predictions), np.int64)
        table.apply(repairs.find_label_sources, predictions, table.delay_us, sources)
        self.cover(sources, table.rows["time"][predictions])

    def cover(self, sources: Ints, times_us: Ints) -> None:
        order = sources.argsort(kind="stable")
        distinct, starts = np.unique(sources[order], return_index=True)
        for source, own in zip(distinct.tolist(), np.split(times_us[order], starts[1:]), strict=False):
            if source:
                self[source].cover(own)

    def save(self) -> None:
        for source, summary in self._unsaved.items():
            self._kept.changes.blobs[Kind.SOURCE.key(0, source)] = msgspec.msgpack.encode(summary)
        self._unsaved = {}
