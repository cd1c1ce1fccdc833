"""Which of two predictors has the smaller squared error, by a test that holds however often it is looked at.

The evidence is a mixture of likelihood ratios over the sizes that the difference may have, as in Choe and Ramdas,
"Comparing Sequential Forecasters". It has the form of Lai's t-test, on long batches of rows, so that dependent errors
count for no more than they say. By Ville's inequality it reaches 1/α with a chance of at most α, as far as the batches'
sums are normal and independent. docs/simulations.md has what that comes to.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from r2stream.jit import Floats, Ints
from r2stream.stats.core import MIN_SS_TOT

MIN_ROWS = 100
_MAX_BATCHES, _BATCH_ROWS = 64, 40
# The mixture: standard deviations of the log of the ratio of squared errors, and their weights.
_SCALES, _WEIGHTS = np.array([[0.05], [0.3], [2.0]]), np.array([[0.65], [0.25], [0.1]])
_MAX_SHARED_ROWS = 14
# Rows with no order are taken to depend on each other as at an autocorrelation of 0.8.
_UNORDERED_ROWS = 9
_MAX_T = 1e6
# Below this it is rounding.
_LEAST_VARIANCE = 1e-24


class Evidence(NamedTuple):
    """One entry, or row, for each comparison."""

    sums: NDArray[np.void]
    effective_rows: Floats
    # The same sums of e² and d², by consecutive stretches. All zero where rows have no order.
    e2: Floats
    d2: Floats
    # The model's own rows, compared or not.
    rows: Floats

    @property
    def are_lopsided(self) -> NDArray[np.bool_]:
        """Whether one of many stretches has most of the error."""
        errors = self.e2 + self.d2
        found: NDArray[np.bool_] = (2 * errors.max(axis=1, initial=0) > errors.sum(axis=1)) & (
            (errors > 0).sum(axis=1) > 3
        )
        return found


class Verdicts(NamedTuple):
    skill: Floats
    # An interval that holds at every look at once. It leaves out 0 exactly where there is a verdict.
    low: Floats
    high: Floats

    @property
    def signs(self) -> Ints:
        return (self.low > 0).astype(np.int64) - (self.high < 0)


def _between_batches(evidence: Evidence, independent: Floats) -> tuple[Floats, Floats]:
    """The variance of Σ(e² − d²) / Σ(e² + d²), and its degrees of freedom. Batches get equal shares of the latter.

    `independent` is what it would be if rows were.
    """
    total = (evidence.e2 + evidence.d2).sum(axis=1, keepdims=True)
    shares, gaps = (
        np.nan_to_num((evidence.e2 + evidence.d2) / total),
        np.nan_to_num((evidence.e2 - evidence.d2) / total),
    )
    count = np.clip(np.nan_to_num(evidence.effective_rows) // _BATCH_ROWS, 4, _MAX_BATCHES)[:, np.newaxis]
    batches = np.minimum((shares.cumsum(axis=1) - shares / 2) * count, count - 1).astype(np.int64)
    slots = (batches + _MAX_BATCHES * np.arange(len(batches))[:, np.newaxis]).ravel()
    shares, gaps = (
        np.bincount(slots, each.ravel(), _MAX_BATCHES * len(batches)).reshape(-1, _MAX_BATCHES)
        for each in (shares, gaps)
    )
    rests = gaps - shares * gaps.sum(axis=1, keepdims=True)
    variance, freedom = (rests**2 / np.maximum(1 - shares, 0.01)).sum(axis=1), 1 / (shares**2).sum(axis=1) - 1
    # Empty batches go last, so that neighbours stand side by side.
    rests = np.take_along_axis(rests, (shares == 0).argsort(axis=1, kind="stable"), axis=1)
    # Neighbours are alike where errors outlast a batch, as those of one day do. They then count as fewer.
    likeness = 1 - (np.diff(rests, axis=1) ** 2 * (rests[:, 1:] != 0)).sum(axis=1) / (
        2 * (rests**2).sum(axis=1)
    )
    likeness = np.where(variance > _LEAST_VARIANCE, np.clip(likeness, 0, 0.99), 0.0)
    stretch = 1 + 2 * likeness / (1 - likeness) * np.minimum(
        likeness * np.sqrt(np.minimum(freedom, _MAX_BATCHES)) / 2, 1
    )
    # A short batch shares its first and last rows' errors with its neighbours, and so shows too little.
    shared_rows = np.fmin(2 * variance / independent, _MAX_SHARED_ROWS)
    variance *= 1 + shared_rows * count[:, 0] / np.fmax(evidence.effective_rows, 1)
    return variance * stretch, np.where(freedom >= 1, np.maximum((freedom + 1) / stretch - 1, 1), freedom)


def _needed_t(error: Floats, freedom: Floats, chance: Floats | float) -> Floats:
    """At which the evidence is 1 / `chance`. It is infinite where no t would do."""
    widening = 1 + (_SCALES / error) ** 2
    low, high = np.zeros(len(error)), np.full(len(error), np.log(_MAX_T))
    for _ in range(30):
        middle = (low + high) / 2
        spread = np.exp(2 * middle) / freedom
        logs = (freedom + 1) / 2 * (np.log1p(spread) - np.log1p(spread / widening)) - np.log(widening) / 2
        is_enough = (_WEIGHTS * np.exp(logs)).sum(axis=0) * chance >= 1
        low, high = np.where(is_enough, low, middle), np.where(is_enough, middle, high)
    return np.where(high < np.log(_MAX_T), np.exp(high), np.inf)


@np.errstate(all="ignore")
def judge(evidence: Evidence, chance: Floats | float) -> Verdicts:
    """`chance` is that of ever getting a verdict between equals."""
    sums, rows = evidence.sums, evidence.effective_rows
    e2, d2 = sums["e2"] + sums["e2_low"], sums["d2"] + sums["d2_low"]
    total, gap = e2 + d2, np.clip((e2 - d2) / (e2 + d2), -1 + 1e-12, 1 - 1e-12)
    squares = (sums["e4"] - 2 * sums["e2_d2"] + sums["d4"]) / total * (sums["weight"] / total)
    independent = np.maximum((squares - gap**2) / (rows - 1), _LEAST_VARIANCE)
    between, freedom = _between_batches(evidence, independent)
    freedom = np.minimum(freedom, rows - 1)
    is_ordered = (evidence.e2 + evidence.d2).any(axis=1)
    deviation = np.sqrt(np.where(is_ordered, np.maximum(independent, between), _UNORDERED_ROWS * independent))
    # The difference is tested, since one wild row cannot move it by more than its own error. It is shown as a ratio.
    log_ratio = 2 * np.arctanh(gap)
    error = deviation * np.where(np.abs(gap) > 1e-8, log_ratio / gap, 2.0)
    reach = np.where((rows >= MIN_ROWS) & (freedom > 0.5), error * _needed_t(error, freedom, chance), np.inf)
    skill = np.where(d2 >= MIN_SS_TOT, 1 - e2 / d2, np.nan)
    reach = np.where((gap == 0) & (reach < 1e-9), 0.0, reach)
    return Verdicts(skill, 0.0 - np.expm1(log_ratio + reach), 0.0 - np.expm1(log_ratio - reach))
