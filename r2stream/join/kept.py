"""The kept rows: their array, its index, and its mirror in the state file."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from r2stream.errors import InputError
from r2stream.jit import Bytes, Codes, Floats, Ints
from r2stream.jit.threads import map_ranges
from r2stream.join import index, scans, search
from r2stream.join.blocks import KeptBlocks
from r2stream.stats.keys import segment_of
from r2stream.stats.values import Values
from r2stream.text.buffers import Mask
from r2stream.text.fingerprints import Prints, first_rows

_MAX_ROWS = 2**31 - 2
_SCAN_ROWS = 1 << 20
_SMALL_ROWS = 4_000_000


def _room_for(count: int) -> int:
    """Room costs no memory until it is written, but moving does. So a large array seldom has to."""
    return 4 * count + 1024 if count < 1_000_000 else min(max(2 * count, 32_000_000), _MAX_ROWS)


class Predictions(NamedTuple):
    times: Ints
    segments: Codes
    # `y` is NaN where there is no label.
    values: Values
    waits_us: Ints
    repeats: Bytes

    def take(self, rows: Mask) -> "Predictions":
        values = self.values.take(rows)
        return Predictions(
            self.times[rows], self.segments[rows], values, self.waits_us[rows], self.repeats[rows]
        )


class Arrival(NamedTuple):
    outcomes: Bytes
    # One row an event: its kind, the kept row, and the arriving row that caused it.
    events: Ints

    def of_kind(self, kind: int) -> tuple[Ints, Ints]:
        chosen = self.events[:, 0] == kind
        return self.events[:, 1][chosen], self.events[:, 2][chosen]


class Respelt(NamedTuple):
    """The predictions of ids that were respelt, and so may have met the rows of another spelling."""

    before: Predictions
    after: Predictions
    labels_used: int


class Kept:
    def __init__(
        self, blocks: KeptBlocks | None, delay_us: int, window_us: int, rows_as_written: int
    ) -> None:
        self._delay_us, self._window_us = delay_us, window_us
        self._blocks = blocks
        self.count = blocks.size // index.ROW.itemsize if blocks else 0
        self.rows_as_written = min(self.count, rows_as_written)
        self._rows = np.empty(_room_for(self.count), index.ROW)
        if self._blocks:
            self._blocks.load(self._rows)
        self._relink(self.count)

    def _move_to(self, room: int) -> None:
        rows, self._rows = self._rows[: self.count], np.empty(room, index.ROW)
        self._rows[: self.count].view(np.uint8)[:] = rows.view(np.uint8)

    def _relink(self, room: int) -> None:
        self._heads = np.empty(0, np.int32)  # Free the old table first.
        # Longer chains are the price of memory, once the table is large.
        buckets = 2 * room if room < 4 * _SMALL_ROWS else room * 5 // 4
        self._heads = np.full(min(max(buckets, 1024), _MAX_ROWS), index.END, np.int32)
        index.link_all(self._rows, self.count, self._heads)

    def _insert(self, insert: Callable[..., tuple[int, int, int]], arriving: int, *given: object) -> Arrival:
        needed = self.count + arriving
        if needed > _MAX_ROWS:
            raise InputError(f"the join would keep more than {_MAX_ROWS:,} rows. Use a shorter --max-delay")
        if needed > len(self._rows):
            self._move_to(_room_for(needed))
        if needed > len(self._heads) * (0.5 if needed < _SMALL_ROWS else 1):
            self._relink(needed * (4 if needed < _SMALL_ROWS else 1))
        outcomes, parts, start = np.empty(arriving, np.uint8), [np.empty(0, np.int64)], 0
        while start < arriving:
            events = np.empty(3 * (2 * arriving + 3 * index.MAX_ROWS_PER_ID), np.int64)
            table = (self._rows, self.count, self._heads)
            start, self.count, noted = insert(*table, *given, start, outcomes, events)
            parts.append(events[: 3 * noted])
        return Arrival(outcomes, (parts[1] if len(parts) == 2 else np.concatenate(parts)).reshape(-1, 3))

    def add_predictions(self, ids: Prints, times: Ints, values: Values, segments: Codes) -> Arrival:
        columns = (ids, times, values.p, values.w, segments)
        arrival = self._insert(
            index.insert_predictions, len(times), *columns, self._delay_us, self._window_us
        )
        if self._blocks:
            self._blocks.changed(arrival.of_kind(index.LABEL_USED)[0])
        return arrival

    def add_labels(self, ids: Prints, times: Ints, y: Floats, tag: int) -> Arrival:
        return self._insert(index.insert_labels, len(times), ids, times, y, tag, self._delay_us)

    def rows(self, places: Ints) -> index.KeptRows:
        return self._rows.take(places)

    def partners(self, probes: index.KeptRows) -> tuple[Ints, Ints]:
        """The place, or `END`, and the time of each one's first partner."""
        places, times = np.empty((2, len(probes)), np.int64)
        search.find_partners(self._rows, self._heads, probes, self._delay_us, places, times)
        return places, times

    def is_untimed(self, labels: Ints) -> Mask:
        untimed: Mask = self._rows["tag"][labels] & index.UNTIMED != 0
        return untimed

    def awaited_by_untimed_labels(self, ids: Prints) -> Ints:
        """The first row of `ids` for each id whose untimed label has met no prediction yet."""
        places, owners = self._find(ids)
        is_waiting = self._rows["tag"][places] & index.UNMATCHED != 0
        return np.unique(owners[is_waiting & self.is_untimed(places)])

    def predictions(self, wanted: Ints) -> Predictions:
        count = len(wanted)
        times, waits = np.empty((2, count), np.int64)
        p, w, y = np.empty((3, count))
        segments, repeats = np.empty(count, np.int32), np.empty(count, np.uint8)

        def read(start: int, stop: int) -> None:
            part = slice(start, stop)
            found = (y[part], waits[part], repeats[part])
            index.look_up(self._rows, self._heads, wanted[part], self._delay_us, self._window_us, *found)
            scans.read_predictions(self._rows, wanted[part], times[part], segments[part], p[part], w[part])

        map_ranges(read, count)
        return Predictions(times, segments, Values(y, p, w), waits, repeats)

    def predictions_between(self, low_us: int, high_us: int) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Their places, times and segments, a slice at a time."""
        found = np.empty(min(self.count, _SCAN_ROWS), np.int64)
        for start in range(0, self.count, _SCAN_ROWS):
            stop = min(start + _SCAN_ROWS, self.count)
            count = scans.find_predictions(self._rows, start, stop, low_us, high_us, found)
            places = found[:count].copy()
            yield places, self._rows["time"][places], segment_of(self._rows["tag"][places])

    def expire(self, horizon_us: int) -> tuple[int, int]:
        """Returns how many predictions went without a label, and labels without a prediction."""
        gone = np.empty(self.count, np.uint8)
        counts = scans.mark_expired(self._rows, self._heads, horizon_us, self._delay_us, gone)
        if gone.any():
            self.rows_as_written -= int(np.count_nonzero(gone[: self.rows_as_written]))
            self.count = scans.drop(self._rows, gone)
            if self._blocks:
                self._blocks.dropped(gone)
            if self.count < len(gone) // 2:
                self._move_to(_room_for(self.count))
            self._relink(self.count)
        return counts

    def use_labels_now_in_reach(self, places: Ints | None = None) -> int:
        among = np.arange(self.count) if places is None else places
        used = scans.use_labels(self._rows, self._heads, among, self._delay_us)
        if used and self._blocks:
            self._blocks.changed(places)
        return used

    def _find(self, ids: Prints) -> tuple[Ints, Ints]:
        """The places of these ids' rows, and for each the first row of `ids` that has its id."""
        distinct = first_rows(ids)
        places, owners = np.empty((2, self.count), np.int64)
        count = search.find_ids(self._rows, self._heads, ids[distinct], places, owners)
        return places[:count], distinct[owners[:count]]

    def respell(self, written: Prints, by_value: Prints) -> Respelt | None:
        """Give rows that are still kept under the id as it was `written` the id's value."""
        differ = np.flatnonzero((written != by_value).any(axis=1))
        places, owners = self._find(written[differ])
        wanted = differ[np.unique(owners[places < self.rows_as_written])]
        if not len(wanted):
            return None
        places = self._find(np.concatenate((written[wanted], by_value[wanted])))[0]
        predictions = places[self._rows["tag"][places] & index.LABEL == 0]
        before = self.predictions(predictions)
        search.rename(self._rows, self._heads, written[wanted], by_value[wanted], self.rows_as_written)
        if self._blocks:
            self._blocks.changed(places)
        return Respelt(before, self.predictions(predictions), self.use_labels_now_in_reach(places))

    def take_changed_blocks(self) -> dict[int, memoryview]:
        return self._blocks.take_changed(self._rows[: self.count]) if self._blocks else {}
