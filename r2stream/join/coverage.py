"""The share of predictions that have a label, by their age. It rises and then goes flat, and needs no label times."""

from typing import NamedTuple

import numpy as np

from r2stream.jit import Floats, Ints

# A bin is at most this share of its age wide.
_BINS_PER_AGE = 16
# Enough predictions to tell their coverage.
_BAND_ROWS = 400
_MIN_ROWS = 20
_NEARLY = 0.99


class Plateau(NamedTuple):
    # The coverage of the older predictions, and whether it is still rising among them.
    level: float = 0.0
    is_rising: bool = False
    # The age of the oldest.
    span: int = 0
    # Up to where coverage is complete, and up to where it has reached the level.
    complete_to: int | None = None
    level_to: int | None = None


class Coverage:
    """Places and lengths are in ticks, which are parts of a pane."""

    def __init__(self, stored: bytes) -> None:
        # Each has rows of starts, usable predictions and labelled ones.
        self._parts = [np.frombuffer(stored, "<i8").reshape(3, -1)]

    def stored(self) -> bytes:
        return np.concatenate(self._parts, axis=1).astype("<i8").tobytes()

    def add(self, ticks: Ints, *, are_labelled: bool, sign: int = 1) -> None:
        """A prediction comes once when it arrives, and again when it is labelled. A `sign` of -1 undoes that."""
        if not len(ticks):
            return
        low = int(ticks.min())
        if ticks.max() - low < 4 * len(ticks):
            counts = np.bincount(ticks - low)
            starts, counts = counts.nonzero()[0] + low, counts[counts > 0]
        else:
            starts, counts = np.unique(ticks, return_counts=True)
        counts = sign * counts
        self._parts.append(np.stack((starts, counts * (not are_labelled), counts * are_labelled)))

    def fold(self, now: int, oldest: int) -> None:
        """Merge bins as they age, and those of the future as they are far off, so that they stay few."""
        starts, usable, labelled = np.concatenate(self._parts, axis=1)
        bits = np.log2(np.maximum(np.abs(now - starts) // _BINS_PER_AGE, 1)).astype(np.int64)
        # By the age of a bin's end, so that all of its ticks agree on it.
        bits -= (bits > 0) & (np.abs(now - ((starts >> bits) + 1 << bits)) < _BINS_PER_AGE << bits)
        starts, slots = np.unique(starts >> bits << bits, return_inverse=True)
        bins = np.stack(
            [starts, *(np.bincount(slots, column).astype(np.int64).clip(0) for column in (usable, labelled))]
        )
        self._parts = [bins[:, starts >= oldest]]

    def plateau(self, now: int, window: int, longest_delay: int, rest: int) -> Plateau:
        """Call it after `fold`. A pause in predictions that is shorter than `rest` may only be ones not yet read."""
        starts, usable, labelled = self._parts[0][:, self._parts[0][0] <= now]
        all_usable, all_labelled = (np.concatenate(([0], column.cumsum())) for column in (usable, labelled))
        if all_usable[-1] < _MIN_ROWS:
            return Plateau()

        def share(first: Ints | int, stop: Ints | int, doubt: float = 0.0) -> Floats:
            """Less `doubt` standard errors."""
            rows = np.maximum(all_usable[stop] - all_usable[first], 1)
            found = np.minimum((all_labelled[stop] - all_labelled[first]) / rows, 1.0)
            least: Floats = found - doubt * np.sqrt(found * (1 - found) / rows)
            return least

        def older_than(age: int) -> int:
            return max(int(starts.searchsorted(now - age)), first + 1)

        # A few stray times are no history.
        first = int(all_usable.searchsorted(all_usable[-1] // 100, "right")) - 1
        span = now - int(starts[first])
        stops = np.arange(1, len(starts) + 1)
        bands, last_rows = (
            np.maximum(all_usable.searchsorted(all_usable[1:] - rows, "right") - 1, 0)
            for rows in (_BAND_ROWS, 100)
        )
        ages, near = now - starts[bands], share(bands, stops)
        half, oldest = older_than(span // 2), older_than(span - span // 8)
        level = max(float(share(0, half, 2.0)), float(share(0, oldest, 2.0)))
        levels = np.maximum(share(starts.searchsorted(now - 2 * ages - window), bands, 2.0), level)
        # Flat for as long as it took to rise, unless labels can be no later than the oldest already are.
        is_flat = (bands > 0) & ((2 * ages <= span) | (span >= longest_delay))
        is_known = (labelled > 0) & (all_usable[1:] >= _MIN_ROWS)

        end = now if now - starts[-1] > rest else min(starts[-1] + 1, now)

        def end_of_last(fits: np.ndarray) -> int | None:
            found = np.flatnonzero(fits & is_known)
            return int(np.append(starts, end)[found[-1] + 1]) if len(found) else None

        is_rising = bool(share(0, oldest, 2.0) > 1.1 * share(oldest, half, -2.0)) and oldest < half
        complete_to, level_to = (
            end_of_last(share(last_rows, stops) >= _NEARLY),
            end_of_last(is_flat & (near >= _NEARLY * levels)),
        )
        return Plateau(float(share(0, half)), is_rising, span, complete_to, level_to)
