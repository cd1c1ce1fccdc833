"""Kernels that find kept rows by id, or give them another, apart from any arrival."""

from typing import Any

from r2stream.jit import BytesOut, CodesOut, IntsOut, inline, kernel
from r2stream.join.index import END, MAX_ROWS_PER_ID, bucket_of, look_ahead, next_of_id, reaches, same_id
from r2stream.join.row import AS_WRITTEN, LABEL, KeptRows
from r2stream.text.fingerprints import Prints


@inline
def _newest(rows: KeptRows, heads: CodesOut, id0: Any, id1: Any) -> int:
    return same_id(rows, heads[bucket_of(heads, id0, id1)], id0, id1)


@kernel
def mark_absent(rows: KeptRows, heads: CodesOut, ids: Prints, absent: BytesOut) -> None:
    for slot in range(len(ids)):
        look_ahead(rows, heads, ids, slot)
        absent[slot] = _newest(rows, heads, ids[slot, 0], ids[slot, 1]) == END


@kernel
def find_ids(rows: KeptRows, heads: CodesOut, ids: Prints, places: IntsOut, owners: IntsOut) -> int:
    """Every row of these distinct ids, and which of them it has."""
    count = 0
    for owner in range(len(ids)):
        look_ahead(rows, heads, ids, owner)
        index = _newest(rows, heads, ids[owner, 0], ids[owner, 1])
        while index != END:
            places[count] = index
            owners[count] = owner
            count += 1
            index = next_of_id(rows, index)
    return count


@inline
def _count(rows: KeptRows, index: int) -> int:
    count = 0
    while index != END:
        count += 1
        index = next_of_id(rows, index)
    return count


@inline
def _move(rows: KeptRows, heads: CodesOut, index: int, id0: Any, id1: Any) -> None:
    row = rows[index]
    bucket = bucket_of(heads, row.id0, row.id1)
    _point(rows, heads, bucket, _newer(rows, heads[bucket], index), row.next)
    row.id0 = id0
    row.id1 = id1
    bucket = bucket_of(heads, id0, id1)
    newer = _newer(rows, heads[bucket], index)
    row.next = heads[bucket] if newer == END else rows[newer].next
    _point(rows, heads, bucket, newer, index)


@inline
def _newer(rows: KeptRows, head: int, index: int) -> int:
    """The row of this chain that comes just before `index`, or would."""
    newer = END
    while head > index:
        newer = head
        head = rows[head].next
    return newer


@inline
def _point(rows: KeptRows, heads: CodesOut, bucket: int, newer: int, index: int) -> None:
    if newer == END:
        heads[bucket] = index
    else:
        rows[newer].next = index


@kernel
def rename(rows: KeptRows, heads: CodesOut, old: Prints, new: Prints) -> None:
    """Give the rows that have an `old` id as it was written the `new` one, unless that would crowd it."""
    for pair in range(len(old)):
        index = _newest(rows, heads, old[pair, 0], old[pair, 1])
        there = _count(rows, _newest(rows, heads, new[pair, 0], new[pair, 1]))
        if there and there + _count(rows, index) > MAX_ROWS_PER_ID:
            continue
        while index != END:
            older = next_of_id(rows, index)
            if rows[index].tag & AS_WRITTEN:
                _move(rows, heads, index, new[pair, 0], new[pair, 1])
            index = older


@kernel
def find_partners(
    rows: KeptRows, heads: CodesOut, probes: KeptRows, delay: int, places: IntsOut, times: IntsOut
) -> None:
    """For each probe, the first kept row of the other side that has its id and is in reach, or `END`."""
    for slot in range(len(probes)):
        own = probes[slot]
        places[slot] = END
        times[slot] = own.time
        index = _newest(rows, heads, own.id0, own.id1)
        while index != END:
            row = rows[index]
            is_near = reaches(own, row.time, delay) or reaches(row, own.time, delay)
            if (row.tag ^ own.tag) & LABEL and is_near:
                places[slot] = index
                times[slot] = row.time
            index = next_of_id(rows, index)
