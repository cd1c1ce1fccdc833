"""Predictions and labels in one array, chained by the hash of their id, newest first.

A prediction's label is a function of its chain, so the result does not depend on the order of arrival.
"""

from typing import Any

import numpy as np

from r2stream.jit import BytesOut, Codes, CodesOut, Floats, FloatsOut, Ints, IntsOut, inline, kernel, prefetch
from r2stream.join.row import (
    CORRECTS,
    ERASES,
    FULL,
    LABEL,
    OTHER_KEY,
    OWN,
    REPEATED,
    SAME_TIME,
    SUPERSEDES,
    TOMBSTONE,
    UNMATCHED,
    UNTIMED,
    KeptRows,
    is_prediction,
)
from r2stream.stats.keys import SEGMENT_MASK
from r2stream.stats.values import is_usable
from r2stream.text.fingerprints import Prints, hash_print

MAX_ROWS_PER_ID = 10_000

# What became of an arriving row.
DUPLICATE, CROWDED, WAITING, MATCHED, CORRECTION, OUT_OF_REACH, WITHDRAWAL, STRAY = range(8)
# What happened to a kept row. One that clashes differs from another, and no time tells them apart.
# One that is implied is a withdrawal that makes way for a label with an earlier time.
PAIRED, RELABELLED, RECOUNT, LABEL_USED, CLASH, UNPAIRED, IMPLIED = range(7)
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
    return bool(label.tag & UNTIMED or abs(label.time - time) <= (0 if label.tag & SAME_TIME else delay))


@inline
def best_label(rows: KeptRows, index: int, time: int, delay: int) -> int:
    """The newest label in reach of `time`; of equally new ones, the last to arrive. It may be a withdrawal."""
    best = END
    while index != END and not rows[index].tag & ERASES:
        row = rows[index]
        if row.tag & LABEL and reaches(row, time, delay) and (best == END or row.time > rows[best].time):
            best = index
        index = next_of_id(rows, index)
    return best


@inline
def value_of(rows: KeptRows, label: int) -> float:
    return np.nan if label == END else float(rows[label].value)


@inline
def is_same(one: float, other: float) -> bool:
    return one == other or (one != one and other != other)


@inline
def are_twins(one: Any, other: Any) -> tuple[bool, bool]:
    """Of two predictions with one id: whether they share a time and a segment, and whether they share all."""
    is_twin = one.time == other.time and (one.tag ^ other.tag) & SEGMENT_MASK == 0
    return is_twin, is_twin and is_same(one.value, other.value) and is_same(one.weight, other.weight)


@inline
def _stands_for(kept: Any, repeat: Any) -> bool:
    """Whether it lasts as long as the repeat would, which then need not be kept."""
    return bool(kept.source == repeat.source or not kept.source)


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


@inline
def _classify_prediction(rows: KeptRows, index: int, new: Any) -> tuple[int, bool, bool]:
    """Its outcome if no label is in reach, whether to keep it, and whether it clashes."""
    siblings = 1
    has_label = clashes = is_repeat = False
    while index != END:
        row = rows[index]
        if row.tag & LABEL:
            has_label = True
        else:
            is_twin, is_equal = are_twins(row, new)
            if is_equal and _stands_for(row, new):
                return DUPLICATE, False, False
            if row.tag & FULL:
                return DUPLICATE if is_equal else CROWDED, False, False
            siblings += 1
            clashes |= is_twin
            is_repeat |= is_equal
        index = next_of_id(rows, index)
    new.tag |= (FULL if siblings >= MAX_ROWS_PER_ID else 0) | (REPEATED if is_repeat else 0)
    if is_repeat:
        return DUPLICATE, True, False
    return OUT_OF_REACH if has_label else WAITING, True, clashes


@kernel
def insert_predictions(
    rows: KeptRows,
    count: int,
    heads: CodesOut,
    ids: Prints,
    times: Ints,
    values: Floats,
    weights: Floats,
    baselines: Floats,
    features: Ints,
    segments: Codes,
    source: int,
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
        new.source, new.home = source, OWN
        new.value, new.weight = values[arriving], weights[arriving] if len(weights) else 1.0
        new.baseline = baselines[arriving] if len(baselines) else 0.0
        new.features = features[arriving] if len(features) else 0
        first = first_of_id(rows, heads, new)
        outcome, keep, clashes = _classify_prediction(rows, first, new)
        if clashes:
            noted = _note(events, noted, CLASH, count, arriving)
        index = first if outcome == OUT_OF_REACH else END
        while index != END:
            row = rows[index]
            if is_prediction(row) and _repeats(rows, index, count, delay, window):
                noted = _note(events, noted, RECOUNT, index, arriving)
            elif row.tag & LABEL and reaches(row, new.time, delay):
                outcome = MATCHED
                if row.tag & UNMATCHED:
                    row.tag &= ~UNMATCHED
                    noted = _note(events, noted, LABEL_USED, index, arriving)
            index = next_of_id(rows, index)
        if outcome == MATCHED:
            y = value_of(rows, best_label(rows, first, new.time, delay))
            if is_usable(y, new.value, new.weight):
                noted = _note(events, noted, PAIRED, count, arriving)
        if keep:
            _link(rows, heads, count)
            count += 1
        outcomes[arriving] = outcome
    return len(times), count, noted


@inline
def classify_label(rows: KeptRows, index: int, new: Any, delay: int) -> tuple[int, bool, bool]:
    """Its outcome if it meets no prediction, whether to keep it, and whether it clashes."""
    best = twin = END
    labels = 1
    is_erased = is_full = False
    while index != END and not is_full:
        row = rows[index]
        if row.tag & LABEL:
            is_erased |= row.tag & ERASES != 0
            is_full |= row.tag & FULL != 0
            labels += 1
            if twin == END and not is_erased and (row.time == new.time or row.tag & new.tag & UNTIMED):
                twin = index
                if is_same(row.value, new.value) and _stands_for(row, new):
                    return DUPLICATE, False, False
            is_near = new.tag & UNTIMED != 0 or reaches(row, new.time, delay)
            if is_near and not is_erased and (best == END or row.time > rows[best].time):
                best = index
        index = next_of_id(rows, index)
    new.tag |= FULL if labels >= MAX_ROWS_PER_ID else 0
    if twin != END and is_same(rows[twin].value, new.value):
        return DUPLICATE, not is_full, False
    if is_full:
        return CROWDED, False, False
    if best != END and is_same(rows[best].value, new.value):
        return DUPLICATE, True, False
    if new.value != new.value:
        return WITHDRAWAL, True, False
    clashes = twin != END and rows[twin].value == rows[twin].value
    return WAITING if best == END else CORRECTION, True, clashes


@inline
def _has_newer_label(rows: KeptRows, index: int, time: int) -> bool:
    while index != END and not rows[index].tag & (ERASES | FULL):
        if rows[index].tag & LABEL and rows[index].time > time:
            return True
        index = next_of_id(rows, index)
    return False


@inline
def _classify_eraser(rows: KeptRows, index: int, new: Any, supersedes: bool) -> tuple[int, bool]:
    """Its outcome, and whether to keep it. It takes the time of the labels that it undoes, so as to outlast them."""
    newest, labels = END, 0
    new.tag &= ~UNTIMED
    while index != END:
        row = rows[index]
        if row.tag & LABEL:
            if not labels and row.tag & ERASES and _stands_for(row, new):
                return DUPLICATE, False
            new.time = max(new.time, row.time) if labels else row.time
            new.tag |= row.tag & UNTIMED
            newest = newest if labels else index
            labels += 1
        index = next_of_id(rows, index)
    if new.tag & TOMBSTONE and (not supersedes if newest == END else rows[newest].tag & OTHER_KEY != 0):
        return STRAY, False
    new.tag &= ~TOMBSTONE
    if newest == END:
        return WITHDRAWAL, False
    last = rows[newest]
    if labels > MAX_ROWS_PER_ID:
        return CROWDED, False
    return WITHDRAWAL if last.value == last.value else DUPLICATE, True


@inline
def flags_for(outcome: int) -> int:
    """What a kept label remembers of how it was counted."""
    if outcome == WAITING or outcome == OUT_OF_REACH:
        return UNMATCHED
    return REPEATED if outcome == DUPLICATE else CORRECTS if outcome == CORRECTION else 0


@kernel
def insert_labels(
    rows: KeptRows,
    count: int,
    heads: CodesOut,
    ids: Prints,
    times: Ints,
    values: Floats,
    tags: Codes,
    source: int,
    delay: int,
    start: int,
    outcomes: BytesOut,
    events: IntsOut,
) -> tuple[int, int, int]:
    """Returns as `insert_predictions` does. A label that supersedes may need room for two rows."""
    noted, arriving = 0, start
    while arriving < len(times):
        if 3 * (noted + 2 * MAX_ROWS_PER_ID) > len(events):
            return arriving, count, noted
        look_ahead(rows, heads, ids, arriving)
        new = rows[count]
        new.id0, new.id1 = ids[arriving, 0], ids[arriving, 1]
        new.time, new.tag = times[arriving], tags[arriving] & ~SUPERSEDES
        new.value, new.weight, new.baseline = values[arriving], 0.0, 0.0
        new.source, new.home, new.features = source, OWN, 0
        index = first = first_of_id(rows, heads, new)
        supersedes = tags[arriving] & SUPERSEDES != 0
        makes_way = supersedes and not new.tag & ERASES and _has_newer_label(rows, first, new.time)
        if makes_way:
            new.tag, new.value = new.tag | ERASES, np.nan
        erases = new.tag & ERASES != 0
        if erases:
            outcome, keep = _classify_eraser(rows, first, new, supersedes)
        else:
            outcome, keep, clashes = classify_label(rows, first, new, delay)
            if clashes and not supersedes:
                noted = _note(events, noted, CLASH, count, arriving)
        while keep and index != END:
            row = rows[index]
            if is_prediction(row) and not (erases or reaches(new, row.time, delay)):
                outcome = OUT_OF_REACH if outcome == WAITING else outcome
            elif is_prediction(row):
                outcome = MATCHED if outcome == WAITING or outcome == OUT_OF_REACH else outcome
                old = best_label(rows, first, row.time, delay)
                wins, y = erases or old == END or rows[old].time <= new.time, value_of(rows, old)
                if wins and not is_same(y, new.value) and is_usable(0.0, row.value, row.weight):
                    kind = PAIRED if y != y else RELABELLED if new.value == new.value else UNPAIRED
                    noted = _note(events, noted, kind, index, arriving)
            index = next_of_id(rows, index)
        if makes_way and keep:
            outcome, noted = WITHDRAWAL, _note(events, noted, IMPLIED, count, arriving)
        else:
            outcomes[arriving] = outcome
            arriving += 1
        if keep:
            new.tag |= flags_for(outcome)
            _link(rows, heads, count)
            count += 1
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
            elif is_prediction(row) and _repeats(rows, wanted[slot], index, delay, window):
                flags |= POOLED_REPEAT | (REPEAT if (row.tag ^ own.tag) & SEGMENT_MASK == 0 else 0)
            index = next_of_id(rows, index)
        y[slot], waits[slot], repeats[slot] = value_of(rows, best), wait, flags
