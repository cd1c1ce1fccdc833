"""Which runs may hold an id, at about 18 bits of memory for each id of a spill.

Each spill has a binary fuse filter (Graf and Lemire, 2022): three slots chosen by an id's hash combine, by
exclusive or, to 14 bits of that hash and a bit for each side that has the id. Filters of one shape lie side by
side, so that three reads of memory ask up to 32 of them.
"""

import math
from functools import cache
from itertools import count
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from r2stream.jit import Bytes, CodesOut, Ints, IntsOut, array_type, at, inline, kernel, prefetch
from r2stream.jit.threads import map_ranges
from r2stream.join.row import aligned
from r2stream.text.fingerprints import Words, mix

SlotsOut = Annotated[NDArray[np.uint16], array_type("u2", writable=True)]

# A hash here has this many bits, which leaves room beside it for sorting.
HASH_BITS = 42
ROW_BITS = 32
_LANES = 32
_ONES = np.uint64(0x0001_0001_0001_0001)
_CHECK_BITS = np.uint64(0xFFFC_FFFC_FFFC_FFFC)
_TOP_BITS = np.uint64(0x8000_8000_8000_8000)
_AHEAD = 12
_FREE = -1


class Shape(NamedTuple):
    # An id's slots are in three consecutive stretches, each this long. The first is among the first `starts` slots.
    stretch: int
    starts: int
    seed: int

    @property
    def slots(self) -> int:
        return self.starts + 2 * self.stretch


@cache
def _shape_for(capacity: int, seed: int) -> Shape:
    stretch = 1 << int(math.log(capacity, 3.33) + 2.25)
    slots = capacity * max(1.135, 0.885 + 0.25 * math.log(1e6, capacity))
    return Shape(stretch, max(math.ceil(slots / stretch) - 2, 1) * stretch, seed)


@inline
def _slots_of(hashed: int, shape: Shape) -> tuple[Any, Any, Any, Any]:
    """And the check bits. With seed 0 the first slot rises with the hash, so sorted hashes walk through memory.

    That fails for hashes that are bunched, as are those of rows taken from part of a run. Other seeds scatter them.
    """
    more = mix(np.uint64(hashed + (shape.seed + 1 << HASH_BITS)))
    spread = np.int64(mix(more) >> np.uint64(33)) if shape.seed else hashed >> HASH_BITS - 31
    first = spread * shape.starts >> 31
    second = (first + shape.stretch) ^ np.int64(more >> np.uint64(16)) & shape.stretch - 1
    third = (first + 2 * shape.stretch) ^ np.int64(more >> np.uint64(40)) & shape.stretch - 1
    return first, second, third, more & np.uint64(0xFFFC)


@kernel
def _solve(
    hashes: Ints, sides: Bytes, shape: Shape, users: IntsOut, order: CodesOut, slots: SlotsOut
) -> bool:
    """Peel off ids that have a slot to themselves, then fill those slots in reverse.

    `users` has, for each slot, how many ids use it, below the sum of their numbers.
    """
    for number in range(len(hashes)):
        for slot in _slots_of(hashes[number], shape)[:3]:
            users[np.uintp(slot)] += (number << 24) + 1
    peeled = queued = 0
    for candidate in range(len(users)):
        order[queued] = candidate
        queued += users[candidate] & 0xFF_FFFF == 1
        # The queue's head is written over with the slots that were peeled.
        waiting = peeled
        while waiting < queued:
            own = order[waiting]
            waiting += 1
            if at(users, own) & 0xFF_FFFF != 1:
                continue
            number = at(users, own) >> 24
            order[peeled] = own
            peeled += 1
            for slot in _slots_of(at(hashes, number), shape)[:3]:
                users[np.uintp(slot)] -= 1 if slot == own else (number << 24) + 1
                order[queued] = slot
                queued += (at(users, slot) & 0xFF_FFFF == 1) & (slot < candidate)
        queued = peeled
    for step in range(peeled - 1, -1, -1):
        number = at(users, order[step]) >> 24
        first, second, third, check = _slots_of(at(hashes, number), shape)
        others = at(slots, first) ^ at(slots, second) ^ at(slots, third)
        slots[np.uintp(order[step])] = others ^ check ^ at(sides, number)
    return peeled == len(hashes)


@inline
def _combined(words: Words, first: int, second: int, third: int, check: Any, word: int) -> Any:
    """Four lanes. One that has the id is left with only its sides."""
    return check * _ONES ^ at(words, first + word) ^ at(words, second + word) ^ at(words, third + word)


@inline
def _matches(lanes: Any) -> Any:
    """Not zero if the check bits of some lane are."""
    checks = lanes & _CHECK_BITS
    return (checks - _ONES) & ~checks & _TOP_BITS


@kernel
def _probe(
    words: Words, shape: Shape, spills: Ints, hashes: Ints, start: int, hits: IntsOut
) -> tuple[int, int]:
    """Returns the next hash, which is early if `hits` filled up, and the count of hits."""
    found, width = 0, len(spills) // 4
    for row in range(start, len(hashes)):
        if found + 2 * _LANES > len(hits):
            return row, found
        for slot in _slots_of(hashes[min(row + _AHEAD, len(hashes) - 1)], shape)[:3]:
            prefetch(words, slot * width)
        first, second, third, check = _slots_of(hashes[row], shape)
        first, second, third = first * width, second * width, third * width
        matches = np.uint64(0)
        for word in range(width):  # With no branch, so that it is vectorised.
            matches |= _matches(_combined(words, first, second, third, check, word))
        for word in range(width if matches else 0):
            lanes = _combined(words, first, second, third, check, word)
            if _matches(lanes):
                for lane in range(4):
                    sides: Any = np.int64(lanes >> np.uint64(16 * lane)) & 0xFFFF
                    spill = spills[4 * word + lane]
                    for side in range(2 if sides < 4 and spill != _FREE else 0):
                        hits[found] = (2 * spill + side << ROW_BITS) + row
                        found += sides >> side & 1
    return len(hashes), found


def build_filter(hashes: Ints, sides: Bytes, most: int) -> bytes:
    """`hashes` are distinct. Sizes fall from `most` by quarters, so that few shapes are in use at once."""
    capacity = most
    while capacity >= 4 * max(len(hashes), 16):
        capacity //= 4
    for seed in count():
        shape = _shape_for(capacity, seed)
        slots, users = np.zeros(shape.slots, "<u2"), np.zeros(shape.slots, np.int64)
        if _solve(hashes, sides, shape, users, np.empty(shape.slots + 3, np.int32), slots):
            break
    return msgspec.msgpack.encode((shape, slots.data))


class _Group:
    def __init__(self, shape: Shape) -> None:
        self.shape, self.spills = shape, np.empty(0, np.int64)
        self.slots = np.empty((shape.slots, 0), "<u2")

    @property
    def has_room(self) -> bool:
        return len(self.spills) < _LANES or _FREE in self.spills

    def add(self, spill: int, slots: memoryview) -> None:
        """It widens as it fills, so that a rare shape costs little."""
        if _FREE not in self.spills:
            narrow, used = self.slots, len(self.spills)
            self.spills = np.append(self.spills, np.full(max(used, 4), _FREE))
            self.slots = aligned(len(narrow) * len(self.spills), narrow.dtype).reshape(len(narrow), -1)
            self.slots[:, :used] = narrow
        lane = self.spills.argmin()
        self.spills[lane] = spill
        self.slots[:, lane] = np.frombuffer(slots, "<u2")


class Filters:
    def __init__(self) -> None:
        self._groups: list[_Group] = []

    def add(self, spill: int, stored: bytes) -> None:
        shape, slots = msgspec.msgpack.decode(stored, type=tuple[Shape, memoryview])
        group = next((each for each in self._groups if each.shape == shape and each.has_room), None)
        if group is None:
            self._groups.append(group := _Group(shape))
        group.add(spill, slots)

    def remove(self, spill: int) -> None:
        for group in self._groups:
            group.spills[group.spills == spill] = _FREE
        self._groups = [group for group in self._groups if group.spills.max() != _FREE]

    def hits(self, hashes: Ints) -> Ints:
        """Sorted: each is the number of a run, which is twice its spill's plus its side, above a row of `hashes`."""

        def ask(first: int, stop: int) -> Ints:
            parts, room = [np.empty(0, np.int64)], np.empty(stop - first + 2 * _LANES, np.int64)
            for group in self._groups:
                words, start = group.slots.reshape(-1).view("<u8"), first
                while start < stop:
                    start, found = _probe(words, group.shape, group.spills, hashes[:stop], start, room)
                    parts.append(room[:found].copy())
            return np.concatenate(parts)

        return np.sort(np.concatenate(map_ranges(ask, len(hashes), 4 * len(self._groups))))
