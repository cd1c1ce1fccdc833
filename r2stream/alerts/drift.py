"""A fall in R² that is larger than its own usual variation.

log(1 − R²) is judged by how much it varied across earlier, non-overlapping windows, which takes in all that makes
one hour differ from the next. A segment that is too new for that is held against its siblings.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from r2stream.alerts.evidence import Evidence
from r2stream.alerts.rules import MIN_ROWS, Verdict
from r2stream.alerts.siblings import ages_of, siblings_of
from r2stream.alerts.windows import Windows, least_doubt
from r2stream.jit import Floats, Ints
from r2stream.text.buffers import Mask

RECENT_WINDOWS = 3
REFERENCE_WINDOWS = 40
MIN_REFERENCE_WINDOWS = 10
# For each of the three tests, over all segments. It is this low because hopping windows are judged at every step.
FALSE_ALARM_CHANCE = 2e-5
# A smaller rise is no incident, however sure.
_LEAST_RISE = math.log(1.15)
# Siblings differ by nature, so a new one may be this much worse than the worst of them.
_SIBLING_RISE = math.log(1.5)


class Usual(NamedTuple):
    mean: Floats
    spread: Floats
    windows: Ints

    @classmethod
    def of(cls, reference: Floats) -> Usual:
        """Columns are segments, and rows are windows. An undefined window is NaN."""
        count = (~np.isnan(reference)).sum(axis=0)
        mean = np.nansum(reference, axis=0) / count
        return cls(mean, np.sqrt(np.nansum((reference - mean) ** 2, axis=0) / (count - 1)), count)

    def spreads_for(self, chance: float) -> Floats:
        """How many standard errors a new window passes with that chance."""
        quantiles: Floats = -stdtrit(np.arange(self.windows.max(initial=0) + 1) - 1, chance)
        return quantiles[self.windows]


def detect_drift(recent: Floats, errors: Floats, usual: Usual, chance: float = FALSE_ALARM_CHANCE) -> Mask:
    """The means of the last one, two and three windows, which come newest first, are each tested."""
    taken = np.arange(1, len(recent) + 1)[:, np.newaxis]
    # A window with fewer rows than usual varies more than the reference shows.
    variance = np.cumsum(np.maximum(usual.spread, errors) ** 2, axis=0) / taken**2
    variance += usual.spread**2 / usual.windows
    rise = np.cumsum(recent, axis=0) / taken - usual.mean
    beyond = (rise > usual.spreads_for(chance) * np.sqrt(variance)).any(axis=0)
    is_large = recent[0] > usual.mean + np.maximum(2 * usual.spread, _LEAST_RISE)
    fires: Mask = beyond & is_large & (usual.windows >= MIN_REFERENCE_WINDOWS)
    return fires


def judge_drift(
    evidence: Evidence, windows: Windows, limit: Floats, firing: Collection[int], strict: float
) -> Verdict:
    """`limit` is kept from when an alert fired, or a lasting fault would become the norm."""
    past, length = evidence.past, evidence.history.length
    high = int(windows.high.max())
    # On multiples of the window, where roll-ups make them cheap to read.
    end = min(high - length, evidence.settled_end) // length * length
    losses = past.grid(end, length, RECENT_WINDOWS - 1 + REFERENCE_WINDOWS, "loss")
    usual = Usual.of(losses[RECENT_WINDOWS - 1 :])
    loss = np.where(windows["n"] >= MIN_ROWS, windows.least_loss, np.nan)
    error = np.fmax(least_doubt(1 - np.exp(usual.mean), windows["n"]), windows["row_doubt"])
    earlier = 0 if windows.is_early else RECENT_WINDOWS - 1
    errors = past.grid(end, length, RECENT_WINDOWS - 1, "row_doubt")[:earlier]
    chance = FALSE_ALARM_CHANCE / max(int(np.count_nonzero(windows["n"])), 1)
    fires = detect_drift(np.vstack([loss, losses[:earlier]]), np.vstack([error, errors]), usual, chance)
    if fires.any():  # Not where the time of day or of the week accounts for most of it.
        fires &= ~(past.seasonal(high - length, "loss") > (loss + usual.mean) / 2)
    new_limit = usual.mean + np.maximum(2 * usual.spread, _LEAST_RISE / 2)
    is_judged = usual.windows >= MIN_REFERENCE_WINDOWS
    if (~is_judged & ~np.isnan(loss)).any() and evidence.history.axis.is_time:
        borrowed = _of_siblings(evidence, end, losses, firing)
        is_new = ~is_judged & ~np.isnan(borrowed)
        fires |= is_new & (loss - strict * error > borrowed)
        new_limit = np.where(is_new, borrowed, new_limit)
        is_judged |= is_new
    is_back = windows["loss"] + np.where(windows.is_complete, 1.0, strict) * windows["loss_above"] <= limit
    clears = is_back & (windows.is_complete | (not windows.is_early))
    return Verdict(
        fires, clears, np.where(is_judged | ~np.isnan(limit), loss, np.nan), [new_limit], loss <= limit
    )


def _of_siblings(evidence: Evidence, end: int, losses: Floats, firing: Collection[int]) -> Floats:
    """For each new segment, the most loss that its older siblings make plausible."""
    ages = ages_of(evidence.past, end, evidence.history.length, len(losses))
    usual = Usual.of(losses)
    limits = np.where(
        usual.windows >= RECENT_WINDOWS, usual.mean + np.maximum(2 * usual.spread, _SIBLING_RISE), np.nan
    )
    limits[list(firing)] = np.nan
    is_new = ages < RECENT_WINDOWS + MIN_REFERENCE_WINDOWS
    borrowed = np.full(evidence.size, np.nan)
    for age in np.unique(ages[is_new]).tolist():
        older = np.where(ages >= age + RECENT_WINDOWS, limits, np.nan)
        borrowed = np.where(ages == age, siblings_of(evidence.history.segments).most(older), borrowed)
    return borrowed
