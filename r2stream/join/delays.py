"""How long labels take: histograms that fade, one over days and one over the last windows."""

import numpy as np

from r2stream.jit import Ints

_BINS_PER_DOUBLING = 16
# From a millisecond to some thirty years.
_SHORTEST_US = 1000
_BINS = 40 * _BINS_PER_DOUBLING
_SAMPLE_ROWS = 4096
_SHARE = 0.99
_MIN_WITNESSES = 20


class Delays:
    def __init__(self, stored: bytes) -> None:
        self._weights = np.frombuffer(stored or bytes(8 * _BINS), "<f4").reshape(2, _BINS).astype(np.float64)

    def stored(self) -> bytes:
        return self._weights.astype("<f4").tobytes()

    def add(self, waits_us: Ints) -> None:
        if len(waits_us):
            sample = waits_us[:: len(waits_us) // _SAMPLE_ROWS + 1]
            bins = np.ceil(_BINS_PER_DOUBLING * np.log2(np.maximum(sample / _SHORTEST_US, 1))).astype(
                np.int64
            )
            self._weights += np.bincount(bins.clip(max=_BINS - 1), minlength=_BINS) * (
                len(waits_us) / len(sample)
            )

    def fade(self, half_lives: tuple[float, float]) -> None:
        """A pause in labels must not wipe out what is known, so it fades only while there is plenty."""
        for weights, count in zip(self._weights, half_lives, strict=True):
            weights *= min(max(0.5**count, 10 * _MIN_WITNESSES / max(weights.sum(), 1.0)), 1.0)

    def quantiles(self) -> tuple[int, int] | None:
        """The median and the 99th percentile. The second is that of recent labels, if they have slowed down."""
        totals = self._weights.cumsum(axis=1)
        if totals[0, -1] < _MIN_WITNESSES:
            return None
        median = totals[0].searchsorted(totals[0, -1] / 2)
        late = max(own.searchsorted(_SHARE * own[-1]) for own in totals)
        median_us, late_us = (
            round(_SHORTEST_US * 2 ** (each / _BINS_PER_DOUBLING)) for each in (median, late)
        )
        return median_us, late_us
