"""Predictions that have moved, which shows long before any label does."""

import math

import numpy as np

from r2stream.alerts.drift import FALSE_ALARM_CHANCE, REFERENCE_WINDOWS, Usual
from r2stream.alerts.evidence import Evidence
from r2stream.alerts.rules import Verdict
from r2stream.alerts.windows import Windows
from r2stream.jit import Floats
from r2stream.query.periods import Period

_MIN_ROWS = 20
_MIN_REFERENCE_WINDOWS = 3
_LEAST_SPREAD_RATIO = 2.0
# Until a whole week is known, a weekend is news, so a shift must be this many times as large.
_FIRST_WEEK = 2.0


def usual_period(high: int, length: int) -> Period:
    """For the window that ends at `high`. The one before it is left out, since it may hold the start of a fault."""
    end = (high // length - 2) * length
    return Period(end - REFERENCE_WINDOWS * length, end)


def judge_predictions(evidence: Evidence, windows: Windows, limits: list[Floats]) -> Verdict:
    """`limits` are the usual mean, how far it may move, and the usual spread, from when an alert fired."""
    past, length = evidence.past, evidence.history.length
    low = int(windows.high.max()) - length
    end = usual_period(low + length, length).high
    means, stds = (past.grid(end, length, REFERENCE_WINDOWS, name) for name in ("pred_mean", "pred_std"))
    rows, mean, std = windows["usable_predictions"], windows["pred_mean"], windows["pred_std"]
    can_tell = (rows >= _MIN_ROWS) & (windows.is_complete | (not evidence.is_of_one_daytime))
    chance = FALSE_ALARM_CHANCE / 4 / max(int(np.count_nonzero(can_tell)), 1)
    seasons = past.seasons(low, length)
    knows_week = past.total(seasons[-1][0] - 7 * length, seasons[-1][0])["rows"] > 0 if seasons else True
    caution = np.where(knows_week, 1.0, _FIRST_WEEK)
    usual = Usual.of(means)
    can_tell &= usual.windows >= _MIN_REFERENCE_WINDOWS
    scale = np.hypot(Usual.of(stds).mean, usual.spread)
    floor = 1e-9 * (np.abs(usual.mean) + scale) + 1e-150
    # Skewed predictions vary by more than their mean, and it is still news if that doubles.
    reach = np.where(np.abs(usual.mean) > 5 * usual.spread, np.fmin(scale, np.abs(usual.mean)), scale) + floor
    error = np.maximum(usual.spread, np.fmax(std, scale) / np.sqrt(rows)) * np.sqrt(1 + 1 / usual.windows)
    shift = mean - usual.mean
    moved = np.abs(shift) > np.maximum(caution * reach, usual.spreads_for(chance) * error)

    usual_log = Usual.of(np.log(stds + floor))
    # One wild prediction widens a window, so the one before must agree.
    both = np.log(np.stack([std, past.total(low - length, low)["pred_std"]]) + floor) - usual_log.mean
    stretch = np.where(both[0] * both[1] > 0, np.sign(both[0]) * np.abs(both).min(axis=0), 0.0)
    error = np.maximum(usual_log.spread, 1 / np.sqrt(rows))
    least = math.log(_LEAST_SPREAD_RATIO) * np.sqrt(caution)
    stretched = np.abs(stretch) > np.maximum(least, usual_log.spreads_for(chance) * error / math.sqrt(2))

    # Not where the time of day or of the week accounts for most of it.
    for sign in (1, -1) if (can_tell & (moved | stretched)).any() else ():
        seasonal = past.seasonal(low, "pred_mean", sign) - usual.mean
        moved &= ~((sign * shift > 0) & (seasonal / shift > 0.5))
        seasonal = np.log(past.seasonal(low, "pred_std", sign) + floor) - usual_log.mean
        stretched &= ~((sign * stretch > 0) & (seasonal / both[0] > 0.5))
    old_mean, old_reach, old_std = limits
    is_back = (np.abs(mean - old_mean) <= old_reach / 2) & (
        np.abs(np.log((std + floor) / old_std)) <= least / 2
    )
    size = np.where(can_tell, np.abs(shift) / reach + np.abs(stretch), np.nan)
    clears = is_back & (rows >= _MIN_ROWS) & windows.is_complete
    new_limits = [usual.mean, reach, np.exp(usual_log.mean)]
    return Verdict(can_tell & (moved | stretched), clears, size, new_limits, is_back)
