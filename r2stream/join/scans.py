"""Kernels that pass over many kept rows, to read them or to expire them."""

from r2stream.jit import BytesOut, CodesOut, FloatsOut, Ints, IntsOut, kernel
from r2stream.join.index import (
    END,
    LABEL,
    UNMATCHED,
    UNTIMED,
    KeptRows,
    best_label,
    first_of_id,
    next_of_id,
    reaches,
)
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
        elif goes and is_usable(0.0, own.value, own.weight):
            unlabelled += best_label(rows, first_of_id(rows, heads, own), own.time, delay) == END
        expired[slot] = goes
    return unlabelled, orphans


@kernel
def drop(rows: KeptRows, expired: BytesOut) -> int:
    count = 0
    for slot in range(len(expired)):
        if not expired[slot]:
            rows[count] = rows[slot]
            count += 1
    return count


@kernel
def find_predictions(rows: KeptRows, start: int, stop: int, low: int, high: int, found: IntsOut) -> int:
    """Those with a time from `low` up to `high`."""
    count = 0
    for slot in range(start, stop):
        if low <= rows[slot].time < high and not rows[slot].tag & LABEL:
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
def use_labels(rows: KeptRows, heads: CodesOut, places: Ints, delay: int) -> int:
    """Mark those of these rows that are labels and have come to reach a prediction, and count them."""
    used = 0
    for slot in places:
        own = rows[slot]
        index = first_of_id(rows, heads, own) if own.tag & UNMATCHED else END
        while index != END and own.tag & UNMATCHED:
            if not rows[index].tag & LABEL and reaches(own, rows[index].time, delay):
                own.tag, used = own.tag & ~UNMATCHED, used + 1
            index = next_of_id(rows, index)
    return used
