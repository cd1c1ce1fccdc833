"""Every way in which a pane's and a segment's numbers are packed into one. Each takes numbers or arrays.

A pane key has the pane above the segment, so keys sort by time. A segment-major key has them the other
way round. A block is one pane of up to 256 consecutive segments.
"""

from typing import Any

import numpy as np

from r2stream.jit import Ints

_SEGMENT_BITS = 21
_PANE_BITS = 42
_BLOCK_BITS = 8
SEGMENT_MASK = (1 << _SEGMENT_BITS) - 1
MAX_PANE = 1 << (_PANE_BITS - 2)
SEGMENTS_PER_BLOCK = 1 << _BLOCK_BITS
BLOCKS_PER_PANE = 1 << (_SEGMENT_BITS - _BLOCK_BITS)


def pane_keys(panes: Any, segments: Any) -> Ints:
    keys: Ints = (panes << _SEGMENT_BITS) | segments
    return keys


def pane_of[Numbers: (int, Ints)](keys: Numbers) -> Numbers:
    return keys >> _SEGMENT_BITS


def segment_of[Numbers: (int, Ints)](keys: Numbers) -> Numbers:
    return keys & SEGMENT_MASK


def segment_major(segments: Any, panes: Any) -> Ints:
    """Keys that sort by segment first, and in which a segment's panes are consecutive numbers."""
    keys: Ints = (np.asarray(segments, np.int64) << _PANE_BITS) + (panes + 2 * MAX_PANE)
    return keys


def split_segment_major(keys: Ints) -> tuple[Ints, Ints]:
    """The segments and the panes."""
    return keys >> _PANE_BITS, (keys & ((1 << _PANE_BITS) - 1)) - 2 * MAX_PANE


def block_of(keys: Ints) -> Ints:
    return keys >> _BLOCK_BITS


def first_block(pane: int) -> int:
    return int(pane) * BLOCKS_PER_PANE


def pane_of_block(block: int) -> int:
    return block // BLOCKS_PER_PANE
