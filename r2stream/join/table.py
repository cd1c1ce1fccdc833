"""The kept rows that are in memory. An id that has one row here has them all, so pairing needs nothing else."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from r2stream.jit import Bytes, Codes, Floats, Ints
from r2stream.jit.threads import map_ranges
from r2stream.join import index, scans, search
from r2stream.join.baselines import Baselines, find_peers
from r2stream.join.blocks import Blocks
from r2stream.join.row import LABEL, REPEATED, SUPERSEDES, UNMATCHED, UNTIMED, KeptRows, empty_rows
from r2stream.stats.summarize import skipped_rows
from r2stream.stats.values import NO_VALUES, Values
from r2stream.text.buffers import Mask
from r2stream.text.fingerprints import Prints, first_rows

# Room costs no memory until it is written, but moving does. So a table that is this large gets it all at once.
_LARGE_ROWS = 100_000
_AMPLE_ROWS = 4_000_000


class Predictions(NamedTuple):
    times: Ints
    segments: Codes
    # `y` is NaN where there is no label.
    values: Values
    waits_us: Ints
    repeats: Bytes

    def take(self, rows: Mask) -> Predictions:
        values = self.values.take(rows)
        return Predictions(
            self.times[rows], self.segments[rows], values, self.waits_us[rows], self.repeats[rows]
        )

    @classmethod
    def joined(cls, parts: Sequence[Predictions]) -> Predictions:
        if len(parts) == 1:
            return parts[0]
        times, segments, values, waits_us, repeats = zip(*parts, strict=True)
        columns = Values._make(map(np.concatenate, zip(*values, strict=True)))
        join = np.concatenate
        return cls(join(times), join(segments), columns, join(waits_us), join(repeats))

    @property
    def is_usable(self) -> Mask:
        is_usable = np.ones(len(self.times), np.bool_)
        is_usable[skipped_rows(self.values.unlabelled())[0]] = False
        return is_usable

    @property
    def is_paired(self) -> Mask:
        return self.is_usable & ~np.isnan(self.values.y)


class Arrival(NamedTuple):
    outcomes: Bytes
    # One row an event: its kind, the kept row, and the arriving row that caused it.
    events: Ints

    def of_kind(self, kind: int) -> tuple[Ints, Ints]:
        chosen = self.events[:, 0] == kind
        return self.events[:, 1][chosen], self.events[:, 2][chosen]


def read_predictions(rows: KeptRows, places: Ints, y: Floats, waits_us: Ints, repeats: Bytes) -> Predictions:
    times, segments = np.empty(len(places), np.int64), np.empty(len(places), np.int32)
    p, w = np.empty((2, len(places)))
    scans.read_predictions(rows, places, times, segments, p, w)
    return Predictions(times, segments, Values(y, p, w), waits_us, repeats)


class Table:
    """A row's place holds until rows are dropped. A guest is a copy of a row that is in a run."""

    def __init__(self, delay_us: int, window_us: int, baselines: Baselines) -> None:
        self.delay_us, self._window_us, self.baselines = delay_us, window_us, baselines
        self.blocks = Blocks()
        self.count = self.guests = 0
        self._rows = empty_rows(1024)
        self._heads = np.full(1024, index.END, np.int32)

    @property
    def rows(self) -> KeptRows:
        return self._rows[: self.count]

    def _relink(self, buckets: int) -> None:
        self._heads = np.empty(0, np.int32)  # Free the old one first.
        self._heads = np.full(buckets, index.END, np.int32)
        index.link_from(self._rows, 0, self.count, self._heads)

    def _make_room(self, arriving: int) -> None:
        needed = self.count + arriving
        if needed > len(self._rows):
            rows = self.rows
            self._rows = empty_rows(4 * needed if needed < _LARGE_ROWS else max(2 * needed, _AMPLE_ROWS))
            self.rows.view(np.uint8)[:] = rows.view(np.uint8)
        if 3 * needed > 2 * len(self._heads):
            self._relink(needed * (8 if needed < _LARGE_ROWS else 3))

    def append(self, rows: KeptRows) -> None:
        """Rows that have been counted before, oldest first."""
        self._make_room(len(rows))
        start, self.count = self.count, self.count + len(rows)
        self.rows[start:].view(np.uint8)[:] = rows.view(np.uint8)
        index.link_from(self._rows, start, self.count, self._heads)
        self.guests += int(np.count_nonzero(rows["home"]))

    def _insert(self, insert: Callable[..., tuple[int, int, int]], arriving: int, *given: object) -> Arrival:
        self._make_room(arriving)
        outcomes, parts, start = np.empty(arriving, np.uint8), [np.empty(0, np.int64)], 0
        while start < arriving:
            events = np.empty(3 * (2 * arriving + 3 * index.MAX_ROWS_PER_ID), np.int64)
            table = (self._rows, self.count, self._heads)
            start, self.count, noted = insert(*table, *given, start, outcomes, events)
            parts.append(events[: 3 * noted])
        arrival = Arrival(outcomes, (parts[1] if len(parts) == 2 else np.concatenate(parts)).reshape(-1, 3))
        self.mark_changed(arrival.events[:, 1].copy())
        return arrival

    def add_predictions(
        self, ids: Prints, times: Ints, values: Values, features: Ints, segments: Codes, source: int
    ) -> Arrival:
        columns = (ids, times, values.p, values.w, values.b, features, segments, source)
        return self._insert(index.insert_predictions, len(times), *columns, self.delay_us, self._window_us)

    def add_labels(self, ids: Prints, times: Ints, y: Floats, tags: Codes, source: int) -> Arrival:
        self._make_room(len(times) + int(np.count_nonzero(tags & SUPERSEDES)))
        return self._insert(index.insert_labels, len(times), ids, times, y, tags, source, self.delay_us)

    def mark_changed(self, places: Ints) -> None:
        """These rows may have been matched, or labelled anew. An own prediction's mark need not be stored."""
        marked = np.empty(len(places), np.int64)
        self.blocks.changed(marked[: scans.mark_changed(self._rows, places, marked)])

    def absent(self, ids: Prints) -> Ints:
        absent = np.empty(len(ids), np.uint8)
        search.mark_absent(self._rows, self._heads, ids, absent)
        return absent.nonzero()[0]

    def find(self, ids: Prints) -> tuple[Ints, Ints]:
        """The places of these ids' rows, and for each the first row of `ids` that has its id."""
        distinct = first_rows(ids)
        places, owners = (np.empty(self.count, np.int64) for _ in range(2))
        count = search.find_ids(self._rows, self._heads, ids[distinct], places, owners)
        return places[:count], distinct[owners[:count]]

    def partners(self, probes: KeptRows) -> tuple[Ints, Ints]:
        """The place, or `END`, and the time of each one's first partner."""
        places, times = np.empty((2, len(probes)), np.int64)
        search.find_partners(self._rows, self._heads, probes, self.delay_us, places, times)
        return places, times

    def have(self, places: Ints, flags: int) -> Mask:
        """Whether each has all of `flags`."""
        have: Mask = self._rows["tag"][places] & flags == flags
        return have

    def predictions_among(self, places: Ints) -> Ints:
        return places.compress(self._rows["tag"][places] & (LABEL | REPEATED) == 0)

    def awaited_by_untimed_labels(self, ids: Prints) -> Ints:
        """The first row of `ids` for each id whose untimed label has met no prediction yet."""
        places, owners = self.find(ids)
        return np.unique(owners[self.have(places, UNMATCHED | UNTIMED)])

    def labels_of(self, wanted: Ints, delay_us: int | None = None) -> tuple[Floats, Ints, Bytes]:
        """As `index.look_up` gives them."""
        count = len(wanted)
        y, waits, repeats = np.empty(count), np.empty(count, np.int64), np.empty(count, np.uint8)
        limits = (delay_us or self.delay_us, self._window_us)

        def look_up(start: int, stop: int) -> None:
            part = slice(start, stop)
            index.look_up(self._rows, self._heads, wanted[part], *limits, y[part], waits[part], repeats[part])

        map_ranges(look_up, count, 4)
        return y, waits, repeats

    def peers_of(self, wanted: Ints) -> Floats:
        """Their values, or nothing in a join that has no peers."""
        if not self.baselines.has_peers:
            return NO_VALUES
        values = np.empty(len(wanted))
        self.apply(
            find_peers, wanted, self.baselines.roles, self.delay_us, self.baselines.has_own_labels, values
        )
        return values

    def predictions(self, wanted: Ints, delay_us: int | None = None) -> Predictions:
        found = read_predictions(self._rows, wanted, *self.labels_of(wanted, delay_us))
        return found._replace(
            values=self.baselines.added_to(found.values, self._rows, wanted, self.peers_of(wanted))
        )

    def expired(self, horizon_us: int) -> tuple[Bytes, int, int]:
        """Which rows are; how many of them are predictions without a label, and labels without a prediction."""
        gone = np.empty(self.count, np.uint8)
        return gone, *scans.mark_expired(self._rows, self._heads, horizon_us, self.delay_us, gone)

    def own(self) -> Ints:
        places = np.empty(self.count - self.guests + 1, np.int64)
        return places[: scans.find_own(self.rows, places)]

    def take_changed(self) -> tuple[Ints, Ints]:
        """Of the guests: the labels that have been matched, and the predictions whose label may be new."""
        labels, predictions = (np.empty(self.guests + 1, np.int64) for _ in range(2))
        counts = scans.take_changed(self.rows, labels, predictions)
        return labels[: counts[0]], predictions[: counts[1]]

    def unneeded(self, own: Ints) -> Bytes:
        """All but the rows that share an id with one of `own`."""
        leaves = np.empty(self.count, np.uint8)
        scans.mark_unneeded(self._rows, self._heads, own, leaves)
        return leaves

    def drop(self, gone: Bytes) -> None:
        if gone.any():
            self.count, self.guests = scans.drop(self._rows, gone)
            self.blocks.dropped(gone)
            if len(gone) > _AMPLE_ROWS > 2 * self.count:  # One huge batch must not hold its memory for ever.
                rows, self._rows = self.rows, empty_rows(_AMPLE_ROWS)
                self.rows[:] = rows
            self._relink(min(len(self._heads), max(2 * self.count, _AMPLE_ROWS)))

    def set_homes(self, places: Ints, homes: Ints) -> None:
        self.guests += scans.set_homes(self._rows, places, homes)
        self.blocks.changed(places)

    def apply[R](self, revise: Callable[..., R], *given: object) -> R:
        """Call a kernel that takes the rows and their chains first."""
        return revise(self._rows, self._heads, *given)

    def marked(self, mark: Callable[..., None], places: Ints, *given: object) -> Mask:
        """Call such a kernel that gives a mark for each place."""
        marks = np.empty(len(places), np.uint8)
        self.apply(mark, places, *given, marks)
        return marks.view(np.bool_)
