"""A fall in R² that is larger than its own usual variation.

Errors are often autocorrelated, which makes the row-level interval too narrow. So log(1 − R²) is judged
by how much it varied across earlier, non-overlapping windows.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from r2stream.jit import Floats
from r2stream.text.buffers import Mask

RECENT_WINDOWS = 3
REFERENCE_WINDOWS = 40
MIN_REFERENCE_WINDOWS = 10
# For each of the three tests. It is this low because hopping windows are judged at every step.
_FALSE_ALARM_CHANCE = 2e-5


class Drift(NamedTuple):
    fires: Mask
    # The log(1 − R²) under which an alert that fires now resolves.
    usual_limit: Floats


def detect_drift(recent: Floats, recent_errors: Floats, reference: Floats) -> Drift:
    """Columns are segments, and rows are windows, newest first. An undefined window is NaN.

    The means of the last one, two and three windows are each tested against the reference.
    """
    known = ~np.isnan(reference)
    count = known.sum(axis=0)
    with np.errstate(all="ignore"):
        mean = np.nansum(reference, axis=0) / count
        spread = np.sqrt(np.nansum((reference - mean) ** 2, axis=0) / (count - 1))
        taken = np.arange(1, len(recent) + 1)[:, np.newaxis]
        # A window with fewer rows than usual varies more than the reference shows.
        variance = np.cumsum(np.maximum(spread, recent_errors) ** 2, axis=0) / taken**2 + spread**2 / count
        rise = np.cumsum(recent, axis=0) / taken - mean
        beyond = rise > -stdtrit(count - 1, _FALSE_ALARM_CHANCE) * np.sqrt(variance)
    usual_limit = mean + 2 * spread
    fires = beyond.any(axis=0) & (count >= MIN_REFERENCE_WINDOWS) & (recent[0] > usual_limit)
    return Drift(fires, usual_limit)
