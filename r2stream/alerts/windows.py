"""One window for each segment, as rules read it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from r2stream.jit import Floats, Ints
from r2stream.query.causes import MAX_WIDENING
from r2stream.query.periods import Period
from r2stream.stats.figures import figures_of
from r2stream.stats.panes import Panes
from r2stream.stats.state import States
from r2stream.text.buffers import Mask

Figures = dict[str, NDArray[Any]]
_COUNTED = ("n", "n_compared", "rows", "usable_predictions")


def log_loss(r2: Floats | float) -> Floats:
    """log(1 − R²), on which errors are nearly symmetric."""
    return np.log(np.maximum(1 - r2, 1e-16))


def least_doubt(r2: Floats | float, rows: Floats) -> Floats:
    """The standard error of `log_loss` for normal errors. A few rows often show less."""
    return 2 * np.sqrt(np.maximum(r2, 0) / np.maximum(rows - 3, 1e-9))


@np.errstate(all="ignore")
def judged_figures(states: States) -> Figures:
    figures = figures_of(states)
    rows = np.maximum(figures["n"] + figures["skipped"], figures["predictions"])
    invalid = (figures["skipped"] - figures["skipped_zero_weight"]) / np.where(rows > 0, rows, np.nan)
    loss = log_loss(figures["r2"])
    # The standard errors that the two halves of the interval imply.
    below, above = (np.abs(log_loss(figures[end]) - loss) / 1.96 for end in ("r2_high", "r2_low"))
    # One wild target swells both sums, so the interval stays narrow though it all rests on that row.
    concentration = states["e4"] / states["ss_res"] * (states["typical_weight"] / states["ss_res"])
    row_doubt = np.maximum(figures["row_error"], np.sqrt(np.nan_to_num(concentration)))
    doubt = np.maximum(np.minimum(below, MAX_WIDENING * row_doubt), row_doubt)
    losses = {
        "loss": loss,
        "row_doubt": row_doubt,
        "loss_doubt": doubt,
        "loss_above": np.minimum(above, MAX_WIDENING * row_doubt),
    }
    skill_reach = (log_loss(figures["skill_low"]) - log_loss(figures["skill_high"])) / (2 * 1.96)
    losses["skill_doubt"] = np.minimum(skill_reach, MAX_WIDENING * figures["skill_row_error"])
    return figures | losses | {"rows": rows, "invalid": invalid, "weight": states["weight"].copy()}


class Windows:
    """Each figure has a place for every segment. Where one has no rows, counts are 0 and the rest NaN."""

    def __init__(self, totals: Panes, size: int, low: Ints | int, high: Ints | int) -> None:
        self._segments, self._figures, self.size = totals.segments, judged_figures(totals.states), size
        # In panes.
        self.low, self.high = np.broadcast_to(low, size), np.broadcast_to(high, size)
        # Where no more rows or labels are due.
        self.is_complete: Mask | bool = True
        # Where some are: the least that the target's sum of squares will come to.
        self.least_ss_tot: Floats | float = 0.0
        # Whether labels are still due.
        self.is_early = False
        # Where it spans several windows, for segments that one says little about: the last of them.
        self.last: Windows | None = None
        # Whether late rows or corrections have changed it since its turn.
        self.is_revised = False
        self.may_clear = True

    @property
    def is_pooled(self) -> bool:
        return self.last is not None

    def period(self, number: int) -> Period:
        return Period(int(self.low[number]), int(self.high[number]))

    def __getitem__(self, name: str) -> Floats:
        values = np.full(self.size, 0.0 if name in _COUNTED else np.nan)
        values[self._segments] = self._figures[name]
        return values

    def only(self, chosen: Mask) -> Windows:
        keep = chosen[self._segments]
        self._segments = self._segments[keep]
        self._figures = {name: values[keep] for name, values in self._figures.items()}
        return self

    def with_only(self, names: Iterable[str]) -> Windows:
        self._figures = {name: self._figures[name].copy() for name in names}
        return self

    @property
    def least_loss(self) -> Floats:
        """What `loss` would come to if every row that is still due were predicted perfectly."""
        return self["loss"] + np.log(np.fmin(self["ss_tot"] / self.least_ss_tot, 1.0))
