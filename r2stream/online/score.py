"""A stand-in for scikit-learn's `r2_score`."""

import math
import sys
import warnings
from typing import Any

import numpy as np

from r2stream.errors import InputError
from r2stream.online.accumulator import average_outputs, check_multioutput, check_output_count
from r2stream.online.inputs import as_outputs, state_of, widened
from r2stream.stats.values import BAD_WEIGHT, CAUSES, INFINITE, MAX_WEIGHT, NAN, NULL, TOO_LARGE, Values

# Values in this range have squares that neither overflow nor underflow.
_SAFE_SS = 1e-200


def _signed_sums(values: Values) -> tuple[float, float]:
    """SS_res and SS_tot where some weights are negative, which no mergeable state can hold."""
    y, p, w = values.y, values.p, values.w
    if not (np.abs(w) <= MAX_WEIGHT).all():
        raise InputError("sample_weight must hold numbers from -1e30 to 1e30")
    total = math.fsum(w)
    if not total:
        raise InputError("Weights sum to zero, so y_true has no weighted mean")
    shifted = y - y[np.abs(w).argmax()]  # A constant target becomes exactly 0.
    centred = shifted - (w * shifted).sum() / total
    return float((w * (y - p) ** 2).sum()), float((w * centred**2).sum())


def _sums_of_squares(columns: Values) -> tuple[float, float, int]:
    """SS_res and SS_tot, and the power of two that they were scaled down by."""
    state, exponent = state_of(columns)[0], 0
    skipped = state["skipped"].tolist()
    for cause in (NULL, NAN, INFINITE):
        if skipped[cause]:
            what = "infinity" if cause == INFINITE else "NaN"
            raise InputError(f"Input contains {what} ({CAUSES[cause]}). OnlineR2 skips and counts such rows")
    if skipped[TOO_LARGE] or skipped[BAD_WEIGHT] or state["ss_tot"] < _SAFE_SS:
        y, p, w, *_ = widened(columns)
        exponent = int(np.frexp(max(np.abs(y).max(), np.abs(p).max()))[1])
        columns = Values(np.ldexp(y, -exponent), np.ldexp(p, -exponent), w)
        state = state_of(columns)[0]
    if state["skipped"][BAD_WEIGHT]:
        return *_signed_sums(columns), 2 * exponent
    if not state["n"]:
        raise InputError("Sample weights must contain at least one non-zero number")
    return state["ss_res"] + state["ss_res_low"], state["ss_tot"] + state["ss_tot_low"], 2 * exponent


def r2_score(
    y_true: Any,
    y_pred: Any,
    *,
    sample_weight: Any = None,
    multioutput: Any = "uniform_average",
    force_finite: bool = True,
) -> float | Any:
    """R² with scikit-learn's signature and conventions: NaN is an error, and a constant target gives 0 or 1.

    >>> round(r2_score([3, -0.5, 2, 7], [2.5, 0.0, 2, 8]), 4)
    0.9486
    """
    outputs = as_outputs(y_true, y_pred, sample_weight)
    rows = outputs[0].size
    average = check_multioutput("uniform_average" if multioutput is None else multioutput)
    check_output_count(average, len(outputs))
    if not rows:
        raise InputError("Found array with 0 sample(s), while a minimum of 1 is required")
    sums = [_sums_of_squares(columns) for columns in outputs]
    if rows < 2:
        # Callers who filter scikit-learn's warning have imported it; nobody else needs that import.
        category = getattr(sys.modules.get("sklearn.exceptions"), "UndefinedMetricWarning", UserWarning)
        warnings.warn("R^2 score is not well-defined with less than two samples.", category, stacklevel=2)
        return float("nan")
    ss_res, ss_tot, exponents = np.array(sums).T
    with np.errstate(all="ignore"):
        scores = 1 - ss_res / ss_tot
    if force_finite:
        scores = np.where(ss_tot != 0, scores, ss_res == 0)
    return average_outputs(scores, ss_tot * np.exp2(exponents - exponents.max()), average)
