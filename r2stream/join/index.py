"""Predictions and labels in one array, chained by the hash of their id, newest first.

A prediction's label is a function of its chain, so the result does not depend on the order of arrival.
"""

from typing import Any

import numpy as np

from r2stream.jit import BytesOut, Codes, CodesOut, Floats, FloatsOut, Ints, IntsOut, inline, kernel, prefetch
from r2stream.join.row import FULL, LABEL, OWN, UNMATCHED, UNTIMED, KeptRows
from r2stream.stats.keys import SEGMENT_MASK
from r2stream.stats.values import is_usable
from r2stream.text.fingerprints import Prints, hash_print

MAX_ROWS_PER_ID = 10_000

# What became of an arriving row.
DUPLICATE, CROWDED, WAITING, MATCHED, CORRECTION, OUT_OF_REACH = range(6)
# What happened to a kept row. One that clashes differs from another, and no time tells them apart.
PAIRED, RELABELLED, RECOUNT, LABEL_USED, CLASH = range(5)
REPEAT, POOLED_REPEAT = 1, 2
END = -1
_AHEAD = 8


@inline
def bucket_of(heads: CodesOut, id0: Any, id1: Any) -> int:
    return int((hash_print(id0, id1) >> np.uint64(32)) * np.uint64(len(heads)) >> np.uint64(32))


@inline
def same_id(rows: KeptRows, index: int, id0: Any, id1: Any) -> int:
    """The first row of the chain from `index` on that has this id."""
    while index != END and (rows[index].id0 != id0 or rows[index].id1 != id1):
        index = rows[index].next
    return index


@inline
def first_of_id(rows: KeptRows, heads: CodesOut, row: Any) -> int:
    return same_id(rows, heads[bucket_of(heads, row.id0, row.id1)], row.id0, row.id1)


@inline
def next_of_id(rows: KeptRows, index: int) -> int:
    return same_id(rows, rows[index].next, rows[index].id0, rows[index].id1)


@inline
def _link(rows: KeptRows, heads: CodesOut, index: int) -> None:
    bucket = bucket_of(heads, rows[index].id0, rows[index].id1)
    rows[index].next, heads[bucket] = heads[bucket], index


@inline
def look_ahead(rows: KeptRows, heads: CodesOut, ids: Prints, row: int) -> None:
    """Fetch the head, first row and second row of later ids' chains, each in time for the next."""
    if row + 3 * _AHEAD < len(ids):
        prefetch(heads, bucket_of(heads, ids[row + 3 * _AHEAD, 0], ids[row + 3 * _AHEAD, 1]))
        prefetch(rows, heads[bucket_of(heads, ids[row + 2 * _AHEAD, 0], ids[row + 2 * _AHEAD, 1])])
        head = heads[bucket_of(heads, ids[row + _AHEAD, 0], ids[row + _AHEAD, 1])]
        prefetch(rows, rows[max(head, 0)].next)


@inline
def reaches(label: Any, time: int, delay: int) -> bool:
    return bool(label.tag & UNTIMED or abs(label.time - time) <= delay)


@inline
def best_label(rows: KeptRows, index: int, time: int, delay: int) -> int:
    """The newest label in reach of `time`; of equally new ones, the last to arrive."""
    best = END
    while index != END:
        row = rows[index]
        if row.tag & LABEL and reaches(row, time, delay) and (best == END or row.time > rows[best].time):
            best = index
        index = next_of_id(rows, index)
    return best


@inline
def _is_same(one: float, other: float) -> bool:
    return one == other or (one != one and other != other)


@inline
def _repeats(rows: KeptRows, index: int, other: int, delay: int, window: int) -> bool:
    """Whether a prediction shares its label, and its tumbling window, with an earlier `other`.

    Arrival breaks ties. Tied rows share a pane, so the counts do not depend on it.
    """
    row = rows[index]
    earlier = rows[other]
    return bool(
        (earlier.time, earlier.tag & SEGMENT_MASK, other) < (row.time, row.tag & SEGMENT_MASK, index)
        and is_usable(0.0, earlier.value, earlier.weight)
        and (row.time - earlier.time) // 2 <= delay
        and row.time // window == earlier.time // window
    )


@inline
def _note(events: IntsOut, count: int, kind: int, kept: int, arriving: int) -> int:
    events[3 * count], events[3 * count + 1], events[3 * count + 2] = kind, kept, arriving
    return count + 1


@kernel
def link_from(rows: KeptRows, start: int, count: int, heads: CodesOut) -> None:
    for index in range(start, count):
        if index + 3 * _AHEAD < count:
            prefetch(heads, bucket_of(heads, rows[index + 3 * _AHEAD].id0, rows[index + 3 * _AHEAD].id1))
        _link(rows, heads, index)


@kernel
def insert_predictions(
    rows: KeptRows,
    count: int,
    heads: CodesOut,
    ids: Prints,
    times: Ints,
    values: Floats,
    weights: Floats,
    segments: Codes,
    delay: int,
    window: int,
    start: int,
    outcomes: BytesOut,
    events: IntsOut,
) -> tuple[int, int, int]:
    """Returns the next arriving row, which is early if `events` filled up; the kept count; the event count."""
    noted = 0
    for arriving in range(start, len(times)):
        if 3 * (noted + 2 * MAX_ROWS_PER_ID + 2) > len(events):
            return arriving, count, noted
        look_ahead(rows, heads, ids, arriving)
        new = rows[count]
        new.id0, new.id1 = ids[arriving, 0], ids[arriving, 1]
        new.time, new.tag = times[arriving], segments[arriving]
        new.source, new.home = 0, OWN
        new.value, new.weight = values[arriving], weights[arriving] if len(weights) else 1.0
        outcome, siblings, has_label = WAITING, 1, False
        clashes = False
        index = first = first_of_id(rows, heads, new)
        while index != END and outcome == WAITING:
            row = rows[index]
            is_twin = row.time == new.time and row.tag & SEGMENT_MASK == new.tag
            if row.tag & LABEL:
                has_label = True
            elif is_twin and _is_same(row.value, new.value) and _is_same(row.weight, new.weight):
                outcome = DUPLICATE
            else:
                outcome, siblings = CROWDED if row.tag & FULL else WAITING, siblings + 1
                clashes |= is_twin
            index = next_of_id(rows, index)
        if outcome == WAITING:
            if clashes:
                noted = _note(events, noted, CLASH, count, arriving)
            index, outcome = (first, OUT_OF_REACH) if has_label else (END, WAITING)
            while index != END:
                row = rows[index]
                if not row.tag & LABEL:
                    if _repeats(rows, index, count, delay, window):
                        noted = _note(events, noted, RECOUNT, index, arriving)
                elif reaches(row, new.time, delay):
                    outcome = MATCHED
                    if row.tag & UNMATCHED:
                        row.tag &= ~UNMATCHED
                        noted = _note(events, noted, LABEL_USED, index, arriving)
                index = next_of_id(rows, index)
            if outcome == MATCHED and is_usable(0.0, new.value, new.weight):
                noted = _note(events, noted, PAIRED, count, arriving)
            new.tag |= FULL if siblings >= MAX_ROWS_PER_ID else 0
            _link(rows, heads, count)
            count += 1
        outcomes[arriving] = outcome
    return len(times), count, noted


@inline
def _classify_label(rows: KeptRows, index: int, new: Any, delay: int) -> tuple[int, bool, bool]:
    """Its outcome if it meets no prediction, whether to keep it, and whether it clashes."""
    best, labels, time_is_new = END, 1, True
    while index != END:
        row = rows[index]
        if row.tag & LABEL:
            if time_is_new and (row.time == new.time or row.tag & new.tag & UNTIMED):
                if row.value == new.value:
                    return DUPLICATE, False, False
                time_is_new = False
            if row.tag & FULL:
                return CROWDED, False, False
            is_near = new.tag & UNTIMED != 0 or reaches(row, new.time, delay)
            if is_near and (best == END or row.time > rows[best].time):
                best = index
            labels += 1
        index = next_of_id(rows, index)
    new.tag |= FULL if labels >= MAX_ROWS_PER_ID else 0
    outcome = WAITING if best == END else DUPLICATE if rows[best].value == new.value else CORRECTION
    return outcome, True, not time_is_new


@kernel
def insert_labels(
    rows: KeptRows,
    count: int,
    heads: CodesOut,
    ids: Prints,
    times: Ints,
    values: Floats,
    tag: int,
    delay: int,
    start: int,
    outcomes: BytesOut,
    events: IntsOut,
) -> tuple[int, int, int]:
    """Returns as `insert_predictions` does."""
    noted = 0
    for arriving in range(start, len(times)):
        if 3 * (noted + 2 * MAX_ROWS_PER_ID) > len(events):
            return arriving, count, noted
        look_ahead(rows, heads, ids, arriving)
        new = rows[count]
        new.id0, new.id1, new.time, new.tag = ids[arriving, 0], ids[arriving, 1], times[arriving], tag
        new.value, new.weight = values[arriving], 0.0
        new.source, new.home = 0, OWN
        index = first = first_of_id(rows, heads, new)
        outcome, keep, clashes = _classify_label(rows, first, new, delay)
        if clashes:
            noted = _note(events, noted, CLASH, count, arriving)
        while keep and index != END:
            row = rows[index]
            if not row.tag & LABEL and not reaches(new, row.time, delay):
                outcome = OUT_OF_REACH if outcome == WAITING else outcome
            elif not row.tag & LABEL:
                outcome = MATCHED if outcome == WAITING or outcome == OUT_OF_REACH else outcome
                old = best_label(rows, first, row.time, delay)
                changes = old == END or (rows[old].time <= new.time and rows[old].value != new.value)
                if changes and is_usable(0.0, row.value, row.weight):
                    noted = _note(events, noted, PAIRED if old == END else RELABELLED, index, arriving)
            index = next_of_id(rows, index)
        if keep:
            new.tag |= UNMATCHED if outcome == WAITING or outcome == OUT_OF_REACH else 0
            _link(rows, heads, count)
            count += 1
        outcomes[arriving] = outcome
    return len(times), count, noted


@kernel
def look_up(
    rows: KeptRows,
    heads: CodesOut,
    wanted: Ints,
    delay: int,
    window: int,
    y: FloatsOut,
    waits: IntsOut,
    repeats: BytesOut,
) -> None:
    """For these predictions: the label or NaN, how long the first label took, and the `REPEAT` flags."""
    for slot in range(len(wanted)):
        if slot + 3 * _AHEAD < len(wanted):
            prefetch(rows, wanted[slot + 3 * _AHEAD])
            later, next_up = rows[wanted[slot + 2 * _AHEAD]], rows[wanted[slot + _AHEAD]]
            prefetch(heads, bucket_of(heads, later.id0, later.id1))
            prefetch(rows, later.next)
            prefetch(rows, heads[bucket_of(heads, next_up.id0, next_up.id1)])
        own = rows[wanted[slot]]
        index = first_of_id(rows, heads, own)
        best = best_label(rows, index, own.time, delay)
        wait, flags = delay, 0
        while best != END and index != END:
            row = rows[index]
            if row.tag & LABEL:
                wait = min(wait, max(row.time - own.time, 0)) if reaches(row, own.time, delay) else wait
            elif _repeats(rows, wanted[slot], index, delay, window):
                flags |= POOLED_REPEAT | (REPEAT if (row.tag ^ own.tag) & SEGMENT_MASK == 0 else 0)
            index = next_of_id(rows, index)
        y[slot], waits[slot], repeats[slot] = np.nan if best == END else rows[best].value, wait, flags
