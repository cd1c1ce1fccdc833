"""An accumulator's baseline. A second one takes y − b and ŷ − b, whose sums about zero are those of a comparison."""

from typing import Any

import numpy as np

from r2stream.errors import InputError
from r2stream.jit import Floats, kernel
from r2stream.online.inputs import as_array, widened
from r2stream.stats.comparison import BASELINE, STRETCHES, comparison, comparisons_in
from r2stream.stats.parts.moments import moved_moments
from r2stream.stats.state import WIDE_STATE, NarrowStates, States, StatesOut, widened_to
from r2stream.stats.values import MAX_VALUE, Values


def as_baselines(baseline: Any, rows: int, outputs: int) -> Floats:
    """With a row for each output."""
    values = as_array(np.nan if baseline is None else baseline, "baseline")
    if values.shape not in ((), (rows, outputs), (rows,) if outputs == 1 else ()):
        raise InputError(f"baseline must be one number or have the shape of y_pred, not {values.shape}")
    return np.broadcast_to(values.reshape(rows, outputs) if values.shape else values, (rows, outputs)).T


@np.errstate(invalid="ignore", over="ignore")
def differences(columns: Values, baselines: Floats) -> Values:
    y, p, w, *_ = widened(columns)
    is_compared = np.maximum(np.maximum(np.abs(y), np.abs(p)), np.abs(baselines)) <= MAX_VALUE
    return Values(np.where(is_compared, y - baselines, np.nan), p - baselines, w)


@kernel
def _set_comparison(states: StatesOut, differences: NarrowStates) -> None:
    s = differences[0]
    if comparisons_in(states[0]):
        own, mean = comparison(states[0], BASELINE), s.y_mean
        own.n, own.weight, own.e2, own.e4 = s.n, s.weight + s.weight_low, s.ss_res + s.ss_res_low, s.e4
        own.d2 = s.ss_tot + s.ss_tot_low + own.weight * mean * mean
        _, own.d4, _, own.e2_d2 = moved_moments(s, mean)
        for stretch in range(STRETCHES):
            moved = mean * (2.0 * s.stretch_dy[stretch] + mean * s.stretch_weight[stretch])
            own.stretch_e2[stretch], own.stretch_d2[stretch] = (
                s.stretch_e2[stretch],
                s.stretch_dy2[stretch] + moved,
            )


def with_comparison(state: States, differences: States) -> States:
    _set_comparison(wide := widened_to(WIDE_STATE, state), differences)
    return wide
