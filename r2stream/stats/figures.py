"""Every figure that is read from a state."""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from r2stream.jit import FloatGrid, IntGrid, Ints, inline, kernel
from r2stream.jit.threads import map_ranges
from r2stream.stats.state import CAUSES, MIN_SS_TOT, State, States, core_of, core_r2

STATUSES = ("ok", "too_few_rows", "constant_target")
_MIN_ROWS_FOR_INTERVAL = 5.0
# Below this, fourth powers have started to underflow.
_MIN_FOURTH_MOMENT = 1e-290


@dataclass(frozen=True, slots=True)
class Report:
    """All figures for one set of rows. An undefined figure is NaN. docs/figures.md defines each."""

    n: int
    status: str
    skipped: int
    skipped_null: int
    skipped_nan: int
    skipped_infinite: int
    skipped_too_large: int
    skipped_bad_weight: int
    skipped_zero_weight: int
    r2: float
    r2_low: float
    r2_high: float
    adjusted_r2: float
    ss_res: float
    ss_tot: float
    explained_variance: float
    variance_ratio: float
    pearson_r2: float
    rmse: float
    mae: float
    bias: float
    target_mean: float
    target_std: float
    loss_bias: float
    loss_scale: float
    loss_noise: float


COUNTS = tuple(field.name for field in fields(Report) if field.type is not float)
FIGURES = tuple(field.name for field in fields(Report) if field.type is float)


@inline
def _interval(s: State, loss: float) -> tuple[float, float]:
    """The 95% interval for R², by the delta method on log(1 − R²)."""
    rows = s.weight / s.typical_weight * (1.0 - s.repeats / s.n)
    if not (rows >= _MIN_ROWS_FOR_INTERVAL and s.dy4 >= _MIN_FOURTH_MOMENT and loss == loss):
        return np.nan, np.nan
    if loss < 1e-20:
        return 1.0, 1.0
    if s.e4 < _MIN_FOURTH_MOMENT:
        return np.nan, np.nan
    per_res, per_tot = 1.0 / s.ss_res, 1.0 / s.ss_tot
    error_tails = s.e4 * per_res * (s.weight * per_res)
    target_tails = s.dy4 * per_tot * (s.weight * per_tot)
    shared = s.e2_dy2 * per_res * (s.weight * per_tot)
    variance = max(error_tails + target_tails - 2.0 * shared, 0.0) / (rows - 3.0)
    # A small sample has seldom met its tails, so it understates the variance. The constants bring
    # coverage to 95% in benchmarks/simulations.py.
    reach = (1.96 + 0.9 / math.sqrt(rows)) * math.sqrt(variance)
    lean = 0.8 * (error_tails - target_tails) / rows
    lean = min(max(lean, -0.5 * reach), 0.5 * reach)
    return 1.0 - loss * math.exp(lean + reach), 1.0 - loss * math.exp(lean - reach)


@kernel
def _read(
    states: States, order: Ints, start: int, stop: int, n_features: int, counts: IntGrid, figures: FloatGrid
) -> None:
    for column in range(start, stop):
        s = states[order[column]]
        r2 = core_r2(core_of(s))
        ss_res, ss_tot = s.ss_res + s.ss_res_low, s.ss_tot + s.ss_tot_low
        per_weight = 1.0 / (s.weight + s.weight_low) if s.weight > 0.0 else np.nan
        per_tot = 1.0 / ss_tot if r2 == r2 else np.nan
        low, high = _interval(s, ss_res * per_tot)
        spare_rows = s.n - n_features - 1.0
        varies = s.dp2 >= MIN_SS_TOT
        per_dp2 = 1.0 / s.dp2 if varies else 0.0
        explained = s.dy_dp * per_dp2 * s.dy_dp
        wrong_slope = s.dp_de * per_dp2 * s.dp_de
        # Either difference is what recalibration leaves. The one with the smaller terms cancels less.
        noise = s.de2 - wrong_slope if varies and s.de2 < ss_tot else ss_tot - explained
        values = (
            r2,
            low,
            high,
            1.0 - (1.0 - r2) * (s.n - 1.0) / spare_rows if n_features >= 0 and spare_rows > 0.0 else np.nan,
            ss_res,
            ss_tot,
            1.0 - s.de2 * per_tot,
            s.dp2 * per_tot,
            min(explained * per_tot, 1.0) if varies and r2 == r2 else np.nan,
            math.sqrt(ss_res * per_weight),
            s.abs_e * per_weight,
            0.0 - s.e_mean if s.weight > 0.0 else np.nan,
            s.y_mean if s.weight > 0.0 else np.nan,
            math.sqrt(ss_tot * per_weight),
            s.weight * s.e_mean * s.e_mean * per_tot,
            wrong_slope * per_tot,
            max(noise, 0.0) / ss_tot if r2 == r2 else np.nan,
        )
        for row in range(len(values)):
            figures[row, column] = values[row]
        counts[0, column] = s.n
        counts[1, column] = 0 if r2 == r2 else 1 if s.n < 2.0 else 2
        for cause in range(len(CAUSES)):
            if s.skipped[cause]:  # Untouched zeros cost no memory.
                counts[2, column] += s.skipped[cause]
                counts[3 + cause, column] = s.skipped[cause]


def figure_grids(
    states: States, order: Ints | None = None, n_features: int | None = None
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """A row for each of `COUNTS` and of `FIGURES`, and a column for each state in `order`."""
    picked = np.arange(len(states)) if order is None else order
    counts, figures = np.zeros((len(COUNTS), len(picked)), np.int64), np.empty((len(FIGURES), len(picked)))
    features = -1 if n_features is None else n_features
    map_ranges(
        lambda start, stop: _read(states, picked, start, stop, features, counts, figures), len(picked), 20
    )
    return counts, figures


def figures_of(states: States) -> dict[str, NDArray[Any]]:
    """Each field of `Report` as an array. `status` is an index into `STATUSES`."""
    counts, figures = figure_grids(states)
    return dict(zip(COUNTS + FIGURES, [*counts, *figures], strict=True))


def report_of(state: States, n_features: int | None = None) -> Report:
    counts, figures = figure_grids(state, n_features=n_features)
    values = counts[:, 0].tolist() + figures[:, 0].tolist()
    values[1] = STATUSES[values[1]]
    return Report(*values)
