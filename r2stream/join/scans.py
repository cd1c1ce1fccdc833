"""Kernels that pass over many rows of the table."""

from r2stream.jit import BytesOut, CodesOut, FloatsOut, Ints, IntsOut, kernel
from r2stream.join.index import END, best_label, first_of_id, next_of_id, value_of
from r2stream.join.row import CHANGED, LABEL, OWN, UNMATCHED, UNTIMED, KeptRows, is_prediction
from r2stream.stats.keys import SEGMENT_MASK
from r2stream.stats.values import is_usable


@kernel
def mark_expired(
    rows: KeptRows, heads: CodesOut, horizon: int, delay: int, expired: BytesOut
) -> tuple[int, int]:
    """Predictions before `horizon` go, and labels that no later one can use.

    Returns how many of the former never had a label, and how many of the latter never had a prediction.
    """
    unlabelled = orphans = 0
    for slot in range(len(expired)):
        own = rows[slot]
        goes = own.time < (horizon - delay if own.tag & (LABEL | UNTIMED) == LABEL else horizon)
        if goes and own.tag & UNTIMED:
            index = first_of_id(rows, heads, own)
            while index != END:
                goes &= rows[index].tag & LABEL != 0 or rows[index].time < horizon
                index = next_of_id(rows, index)
        if goes and own.tag & LABEL:
            orphans += own.tag & UNMATCHED != 0
        elif goes and is_prediction(own) and is_usable(0.0, own.value, own.weight):
            y = value_of(rows, best_label(rows, first_of_id(rows, heads, own), own.time, delay))
            unlabelled += y != y
        expired[slot] = goes
    return unlabelled, orphans


@kernel
def drop(rows: KeptRows, gone: BytesOut) -> tuple[int, int]:
    """Returns how many rows are left, and how many of them are guests."""
    count = guests = 0
    for slot in range(len(gone)):
        if not gone[slot]:
            rows[count] = rows[slot]
            guests += rows[count].home != OWN
            count += 1
    return count, guests


@kernel
def find_predictions(rows: KeptRows, low: int, high: int, found: IntsOut) -> int:
    """Those with a time from `low` up to `high`."""
    count = 0
    for slot in range(len(rows)):
        if low <= rows[slot].time < high and is_prediction(rows[slot]):
            found[count] = slot
            count += 1
    return count


@kernel
def read_predictions(
    rows: KeptRows, wanted: Ints, times: IntsOut, segments: CodesOut, values: FloatsOut, weights: FloatsOut
) -> None:
    for slot in range(len(wanted)):
        row = rows[wanted[slot]]
        times[slot], segments[slot] = row.time, row.tag & SEGMENT_MASK
        values[slot], weights[slot] = row.value, row.weight


@kernel
def mark_changed(rows: KeptRows, places: Ints, to_store: IntsOut) -> int:
    count = 0
    for slot in places:
        row = rows[slot]
        row.tag |= CHANGED
        to_store[count] = slot
        count += row.home != OWN or row.tag & LABEL != 0
    return count


@kernel
def take_changed(rows: KeptRows, labels: IntsOut, predictions: IntsOut) -> tuple[int, int]:
    matched = answered = 0
    for slot in range(len(rows)):
        row = rows[slot]
        if row.home != OWN:
            labels[matched] = predictions[answered] = slot
            matched += row.tag & (CHANGED | LABEL | UNMATCHED) == CHANGED | LABEL
            answered += row.tag & (CHANGED | LABEL) == CHANGED
            row.tag &= ~CHANGED
    return matched, answered


@kernel
def find_own(rows: KeptRows, places: IntsOut) -> int:
    count = 0
    for slot in range(len(rows)):
        places[count] = slot
        count += rows[slot].home == OWN
    return count


@kernel
def set_homes(rows: KeptRows, places: Ints, homes: Ints) -> int:
    """Returns how many more guests there are. A label that moves into a run takes its flags along."""
    more = 0
    for number in range(len(places)):
        row = rows[places[number]]
        more += int(homes[number] != OWN) - int(row.home != OWN)
        row.home = homes[number]
        if row.tag & LABEL:
            row.tag &= ~CHANGED
        elif homes[number] == OWN:
            row.tag |= CHANGED
    return more


@kernel
def mark_unneeded(rows: KeptRows, heads: CodesOut, own: Ints, leaves: BytesOut) -> None:
    """All but the rows that share an id with one of `own`."""
    leaves[:] = 1
    for slot in own:
        index = first_of_id(rows, heads, rows[slot]) if leaves[slot] else END
        while index != END:
            leaves[index] = 0
            index = next_of_id(rows, index)
