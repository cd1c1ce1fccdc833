"""Sets of states, keyed by segment and pane, and the merges that turn them into windows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from r2stream.jit import (
    Ints,
    IntsOut,
    at,
    inline,
    kernel,
)
from r2stream.jit.threads import map_ranges
from r2stream.stats.keys import pane_keys, pane_of, segment_major, segment_of, split_segment_major
from r2stream.stats.state import (
    States,
    StatesOut,
    as_floats,
    as_states,
    clear,
    empty_states,
    merge,
    widened_to,
    widest_of,
)

NO_INTS: Ints = np.empty(0, np.int64)

# So few are quicker to copy and sort than to share out.
_FEW_STATES = 64


class Panes(NamedTuple):
    """States with distinct keys, in key order."""

    keys: Ints
    states: States

    @property
    def panes(self) -> Ints:
        return pane_of(self.keys)

    @property
    def segments(self) -> Ints:
        return segment_of(self.keys)

    def read(self, low: int, high: int) -> Panes:
        """The panes from `low` up to, not including, `high`."""
        start, stop = self.keys.searchsorted((pane_keys(low, 0), pane_keys(high, 0)))
        return Panes(self.keys[start:stop], self.states[start:stop])

    def total(self, low: int, high: int) -> Panes:
        """One state a segment for those panes."""
        part = self.read(low, high)
        return regroup(part.segments, part.states)

    def where(self, keep: Any) -> Panes:
        return Panes(self.keys[keep], as_states(as_floats(self.states)[keep]))

    def replaced(self, fresh: Panes) -> Panes:
        return combine([self.where(~np.isin(self.keys, fresh.keys)), fresh])


NO_PANES = Panes(NO_INTS, empty_states(0))


@kernel
def _merge_runs(keys: Ints, order: Ints, states: States, out_keys: IntsOut, out: StatesOut) -> int:
    count = 0
    for index in order:
        if count and keys[index] == out_keys[count - 1]:
            merge(out[count - 1], states[index])
        else:
            out_keys[count], out[count] = keys[index], states[index]
            count += 1
    return count


def regroup(keys: Ints, states: States) -> Panes:
    """Merge the states that share a key."""
    out_keys, out = np.empty(len(keys), np.int64), np.empty(len(keys), states.dtype)
    count = _merge_runs(keys, keys.argsort(kind="stable"), states, out_keys, out)
    return Panes(out_keys[:count], out[:count])


@kernel
def _merge_at(keys: Ints, states: States, slots: Ints, taken: IntsOut, out: StatesOut) -> None:
    for index in range(len(keys)):
        slot = slots[index]
        if taken[slot]:
            merge(out[slot], states[index])
        else:
            out[slot], taken[slot] = states[index], 1


def combine(parts: Sequence[Panes]) -> Panes:
    parts = [part for part in parts if len(part.keys)]
    if len(parts) < 2:
        return parts[0] if parts else NO_PANES
    kind = widest_of(part.states for part in parts)
    parts = [Panes(part.keys, widened_to(kind, part.states)) for part in parts]
    keys = np.concatenate([part.keys for part in parts])
    if len(keys) <= _FEW_STATES:
        return regroup(keys, as_states(np.concatenate([as_floats(part.states) for part in parts])))
    keys.sort()
    keys = keys[np.concatenate(([True], keys[1:] != keys[:-1]))]
    out, taken = np.empty(len(keys), kind), np.zeros(len(keys), np.int64)

    def fill(start: int, stop: int) -> None:
        for part in parts:
            low, high = part.keys.searchsorted((keys[start], keys[stop - 1] + 1))
            own = part.keys[low:high]
            _merge_at(own, part.states[low:high], keys.searchsorted(own), taken, out)

    map_ranges(fill, len(keys), 20)
    return Panes(keys, out)


@inline
def _is_at_most(keys: Ints, index: int, limit: int) -> bool:
    return bool(index < len(keys) and at(keys, index) <= limit)


@kernel
def _slide(
    keys: Ints,
    order: Ints,
    states: States,
    ends: Ints,
    length: int,
    stack: StatesOut,
    kept: IntsOut,
    out: StatesOut,
) -> int:
    """Two stacks over each segment's panes. `stack[0]` is the newer one's total."""
    first = split = end = count = 0
    for window in range(len(ends)):
        while _is_at_most(keys, first, ends[window] - length):
            first += 1
        stop = max(end, first)
        while _is_at_most(keys, stop, ends[window]):
            stop += 1
        if first >= split:
            split = end = stop
            clear(stack[0])
            for depth in range(1, split - first + 1):
                stack[depth] = stack[depth - 1]  # Adding the short to the long leaves its stretches in place.
                merge(stack[depth], states[order[split - depth]])
        while end < stop:
            merge(stack[0], states[order[end]])
            end += 1
        if first < end:
            out[count], kept[count] = stack[split - first], ends[window]
            merge(out[count], stack[0])
            count += 1
    return count


def slide(panes: Panes, ends: Ints, length: int) -> Panes:
    """The non-empty windows of `length` panes whose last panes are `ends`, sorted `segment_major` keys.

    The result's keys are in that same order. The cost is O(panes + windows).
    """
    keys = segment_major(panes.segments, panes.panes)
    order = keys.argsort()
    kept, out = np.empty(len(ends), np.int64), np.empty(len(ends), panes.states.dtype)
    keys = keys[order]

    def fill(start: int, stop: int) -> slice:
        stack = np.empty(min(length, len(keys)) + 1, out.dtype)
        count = _slide(keys, order, panes.states, ends[start:stop], length, stack, kept[start:], out[start:])
        return slice(start, start + count)

    count = 0
    for part in map_ranges(fill, len(ends), 20):
        if part.start > count:  # An earlier share had empty windows.
            kept[count:][: part.stop - part.start] = kept[part]
            as_floats(out)[count:][: part.stop - part.start] = as_floats(out)[part]
        count += part.stop - part.start
    segments, last_panes = split_segment_major(kept[:count])
    return Panes(pane_keys(last_panes, segments), out[:count])


class PaneBuffer:
    """Collects partial panes, merging them often enough that memory follows the distinct keys."""

    _MIN_STATES = 200_000

    def __init__(self) -> None:
        self._parts: list[Panes] = []
        self._merged = self._added = 0

    def __len__(self) -> int:
        return self._merged + self._added

    def add(self, panes: Panes) -> None:
        if not len(panes.keys):
            return
        self._parts.append(panes)
        self._added += len(panes.keys)
        if self._added > max(self._merged, self._MIN_STATES) or len(self._parts) > 1000 + self._merged // 100:
            self.merged()

    def merged(self) -> Panes:
        self._parts = [combine(self._parts)]
        self._merged, self._added = len(self._parts[0].keys), 0
        return self._parts[0]

    def take(self) -> Panes:
        parts, self._parts = self._parts, []
        self._merged = self._added = 0
        return combine(parts)
