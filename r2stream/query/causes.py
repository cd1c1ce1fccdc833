"""Splitting a change in R² into its causes.

1 − R² is the mean squared error over the target's variance, so the change in its logarithm is the
error's growth plus the target's narrowing. The error's change is then split within each segment, because
in pooled figures opposite biases in two segments look like noise.
"""

import math
from typing import NamedTuple

import numpy as np

from r2stream.jit import Floats, Ints
from r2stream.stats.core import MIN_SS_TOT
from r2stream.stats.figures import Report, figures_of, report_of
from r2stream.stats.panes import Panes
from r2stream.stats.state import States, empty_states, merge_into

PARTS = ("bias", "scale", "noise", "mix")


class Split(NamedTuple):
    now: Report
    before: Report
    # These two add up to the change in log(1 − R²).
    error_growth: float
    target_narrowing: float
    is_significant: bool
    segments: Ints
    # A row for each of PARTS and a column for each segment. All add up to the change in mean squared error.
    parts: Floats
    # Each segment's share of the weight now.
    shares: Floats


def _pooled_report(totals: Panes, every_segment: bool) -> Report:
    state = empty_states(1)
    merge_into(state, totals.states)
    if every_segment:
        state["repeats"] = state["pooled_repeats"]
    return report_of(state)


def _errors(totals: Panes, segments: Ints) -> tuple[Floats, Floats]:
    """Each segment's share of the weight, and its mean squared error from bias, scale and noise."""
    states = empty_states(len(segments))
    states[segments.searchsorted(totals.keys)] = totals.states
    weights = states["weight"]
    slopes = states["dp_de"] / np.where(states["dp2"] >= MIN_SS_TOT, states["dp2"], np.inf)
    scale = slopes * states["dp_de"]
    sums = np.array([states["e_mean"] ** 2 * weights, scale, np.maximum(states["de2"] - scale, 0)])
    return weights / (weights.sum() or 1.0), sums / np.where(weights > 0, weights, 1.0)


def log_loss_error(r2_low: Floats | float, r2_high: Floats | float) -> Floats:
    """The standard error of log(1 − R²) that an interval implies."""
    with np.errstate(all="ignore"):
        return np.log(np.divide(1 - r2_low, 1 - r2_high)) / (2 * 1.96)


def _log_ratio(top: float, bottom: float) -> float:
    return 0.0 if top == bottom else math.log(max(top, 1e-150) / max(bottom, 1e-150))


def split_change(now: Panes, before: Panes, *, every_segment: bool = False) -> Split:
    """Both are totals keyed by segment."""
    segments = np.union1d(now.keys, before.keys)
    (shares, errors), (old_shares, old_errors) = _errors(now, segments), _errors(before, segments)
    old_mse = float(old_errors.sum(axis=0) @ old_shares)
    old_errors = np.where(old_shares > 0, old_errors, errors)  # A new segment is all a change of mix.
    mix = (shares - old_shares) * (old_errors.sum(axis=0) - old_mse)
    new, old = (_pooled_report(totals, every_segment) for totals in (now, before))
    growth, narrowing = 2 * _log_ratio(new.rmse, old.rmse), 2 * _log_ratio(old.target_std, new.target_std)
    # One wild row widens the interval as much as it moves the score, so the better period sets the spread.
    better = new if growth + narrowing < 0 else old
    row_spread = log_loss_error(better.r2_low, better.r2_high) * math.sqrt(better.n)
    doubt = row_spread * math.sqrt(1 / max(new.n, 1) + 1 / max(old.n, 1))
    is_significant = bool(abs(growth + narrowing) > (1.96 * doubt if doubt == doubt else 0))
    parts = np.vstack([shares * (errors - old_errors), mix])
    return Split(new, old, growth, narrowing, is_significant, segments, parts, shares)


def log_losses(states: States) -> tuple[Floats, Floats]:
    """log(1 − R²) and its standard error; NaN where either is undefined."""
    figures = figures_of(states)
    with np.errstate(all="ignore"):
        losses = np.log(np.maximum(figures["ss_res"] / figures["ss_tot"], 1e-30))
    errors = np.where(figures["r2_low"] == 1, 0.0, log_loss_error(figures["r2_low"], figures["r2_high"]))
    return np.where(np.isnan(errors), np.nan, losses), errors
