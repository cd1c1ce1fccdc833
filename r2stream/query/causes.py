"""Splitting a change in R² into its causes.

1 − R² is the mean squared error over the target's variance, so the change in its logarithm is the
error's growth plus the target's narrowing. The error's change is then split within each segment, because
in pooled figures opposite biases in two segments look like noise.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from r2stream.jit import Floats, Ints
from r2stream.stats.core import MIN_SS_TOT
from r2stream.stats.figures import Report, figures_of, report_of
from r2stream.stats.panes import Panes
from r2stream.stats.pooling import pool_segments
from r2stream.stats.state import States, empty_states, widened_to, widest_of

# A fault that fills part of a period widens its interval just as dependent errors do, and must not hide behind that.
MAX_WIDENING = 3.0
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

    @property
    def fell(self) -> bool:
        return bool(self.now.r2 < self.before.r2)


def pooled(totals: Panes, *, every_segment: bool) -> States:
    found = pool_segments(np.zeros_like(totals.keys), totals.states, every_segment=every_segment)
    return found.states if len(found.keys) else empty_states(1)


def _errors(totals: Panes, segments: Ints) -> tuple[Floats, Floats]:
    """Each segment's share of the weight, and its mean squared error from bias, scale and noise."""
    states = empty_states(len(segments), totals.states.dtype)
    states[segments.searchsorted(totals.keys)] = totals.states
    weights = states["weight"]
    slopes = states["dp_de"] / np.where(states["dp2"] >= MIN_SS_TOT, states["dp2"], np.inf)
    scale = slopes * states["dp_de"]
    sums = np.array([states["e_mean"] ** 2 * weights, scale, np.maximum(states["de2"] - scale, 0)])
    return weights / (weights.sum() or 1.0), sums / np.where(weights > 0, weights, 1.0)


def _doubt(better: States, worse: States) -> float:
    """The standard error of the change in log(1 − R²), or 0 if the better period is too small to show it."""
    kind = widest_of((better, worse))
    figures = figures_of(np.concatenate([widened_to(kind, each) for each in (better, worse)]))
    with np.errstate(all="ignore"):
        reaches = np.log((1 - figures["r2_low"]) / (1 - figures["r2_high"])) / 2
        # Dependent errors widen both intervals. A change that began within a period widens only that one.
        widening = np.minimum(np.fmin.reduce(reaches / (1.96 * figures["row_error"])), MAX_WIDENING)
        # One wild row widens the interval as much as it moves the score, so the better period sets the spread.
        row_spread = figures["row_error"][0] * np.sqrt(figures["n"][0])
        return float(np.nan_to_num(widening * row_spread * np.sqrt(np.sum(1 / np.maximum(figures["n"], 1)))))


def _log_ratio(top: float, bottom: float) -> float:
    return 0.0 if top == bottom else math.log(max(top, 1e-150) / max(bottom, 1e-150))


def split_change(now: Panes, before: Panes, *, every_segment: bool = False) -> Split:
    """Both are totals keyed by segment."""
    segments = np.union1d(now.keys, before.keys)
    (shares, errors), (old_shares, old_errors) = _errors(now, segments), _errors(before, segments)
    old_mse = float(old_errors.sum(axis=0) @ old_shares)
    old_errors = np.where(old_shares > 0, old_errors, errors)  # A new segment is all a change of mix.
    mix = (shares - old_shares) * (old_errors.sum(axis=0) - old_mse)
    new_state, old_state = (pooled(each, every_segment=every_segment) for each in (now, before))
    new, old = report_of(new_state), report_of(old_state)
    growth, narrowing = 2 * _log_ratio(new.rmse, old.rmse), 2 * _log_ratio(old.target_std, new.target_std)
    doubt = _doubt(new_state, old_state) if growth + narrowing < 0 else _doubt(old_state, new_state)
    is_significant = abs(growth + narrowing) > 1.96 * doubt
    parts = np.vstack([shares * (errors - old_errors), mix])
    return Split(new, old, growth, narrowing, is_significant, segments, parts, shares)


def split_apart(whole: Split, pieces: Sequence[Panes], before: Panes) -> Split:
    """The same change, with each piece of its period split by itself."""
    parts, weights = np.zeros_like(whole.parts), [piece.states["weight"].sum() for piece in pieces]
    for piece, weight in zip(pieces, weights, strict=True):
        if weight:
            own = split_change(piece, before)
            parts[:, whole.segments.searchsorted(own.segments)] += own.parts * weight / sum(weights)
    return whole._replace(parts=parts)


def log_losses(states: States) -> tuple[Floats, Floats]:
    """log(1 − R²) and its standard error if rows are independent; NaN where either is undefined."""
    figures = figures_of(states)
    with np.errstate(all="ignore"):
        losses = np.log(np.maximum(figures["ss_res"] / figures["ss_tot"], 1e-30))
    return np.where(np.isnan(figures["row_error"]), np.nan, losses), figures["row_error"]
