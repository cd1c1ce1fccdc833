"""What the panes alone say of why R² moved: a cause, a segment and a sentence."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from r2stream.query.causes import PARTS, Split, pooled, split_change
from r2stream.rows.segments import Name, show_name
from r2stream.stats.panes import Panes
from r2stream.text.buffers import Mask

# A segment, or one row, is named when it accounts for this much of the change.
_MOST = 0.6


def _culprit(
    split: Split, by: Sequence[str], names: Sequence[Name]
) -> tuple[dict[str, str | None], Mask] | None:
    """The segment, or value of one field, that holds most of the change in far fewer of the rows."""
    changes = split.parts.sum(axis=0) * math.copysign(1, split.parts.sum())
    whole, best, best_lead = changes.clip(min=0).sum(), None, 0.15
    choices = dict.fromkeys([*((index,) for index in range(len(by))), tuple(range(len(by)))])
    for fields in choices if whole and by else ():
        numbers: dict[Name, int] = {}
        values = (tuple(names[each][index] for index in fields) for each in split.segments.tolist())
        groups = np.array([numbers.setdefault(each, len(numbers)) for each in values])
        held = np.bincount(groups, changes.clip(min=0)) / whole
        top = int(held.argmax())
        lead = held[top] - split.shares[groups == top].sum()
        if held[top] >= _MOST and lead > best_lead:
            segment = {by[index]: value for index, value in zip(fields, list(numbers)[top], strict=True)}
            best = segment, groups == top
            best_lead = lead
    return best


def _r2(value: float) -> str:
    return f"{value:.3f}" if value > -100 else f"{value:.3g}"


def _opening(split: Split) -> str:
    new, old = split.now.r2, split.before.r2
    return f"R² {'fell' if new < old else 'rose'} from {_r2(old)} to {_r2(new)}"


def _error_in_words(split: Split) -> str:
    return f"RMSE went from {split.before.rmse:.3g} to {split.now.rmse:.3g}"


def change_in_words(split: Split) -> str:
    return f"{_opening(split)}: {_error_in_words(split)}."


def fault_in_words(cause: str, bias: float, slope: float) -> str:
    """`slope` is that of ŷ − y on ŷ."""
    if cause == "bias":
        return f"predictions run {abs(bias):.3g} too {'high' if bias > 0 else 'low'} (bias)"
    if cause == "scale":
        return f"predictions swing too {'little' if slope < 0 else 'much'} (scale)"
    if cause == "noise":
        return "the errors are more scattered (noise)"
    return "more rows come from where errors were already large (mix)"


def _cause_in_words(cause: str, now: Panes, before: Panes) -> str:
    shift = -np.average(now.states["e_mean"], weights=now.states["weight"])
    if cause == "bias":
        biases, old = (-totals.states["e_mean"][totals.states["weight"] > 0] for totals in (now, before))
        if abs(shift) < 0.5 * np.abs(biases).mean():
            return "predictions are biased, high in some segments and low in others"
        if len(old) and np.abs(old).mean() > np.abs(biases).mean():
            return "the bias has shrunk"
    return fault_in_words(cause, shift, -now.states["dp_de"].sum())


def _of_newcomers(
    split: Split, now: Panes, before: Panes, by: Sequence[str], names: Sequence[Name]
) -> str | None:
    """Segments with no past are all a change of mix. What is wrong with them shows against the others' past."""
    mix, is_new = (
        split.parts[PARTS.index("mix")].clip(min=0),
        ~np.isin(split.segments, before.keys[before.states["n"] > 0]),
    )
    if not by or mix[is_new].sum() <= _MOST * mix.sum():
        return None
    newcomers = split.segments[is_new & (mix > 0)]
    old, columns = (
        [names[each] for each in before.keys.tolist()],
        zip(*(names[each] for each in newcomers.tolist()), strict=True),
    )
    shared = {index: values[0] for index, values in enumerate(columns) if len(set(values)) == 1}
    novel = {
        index: value for index, value in shared.items() if all(name[index] != value for name in old)
    } or shared
    name = show_name([by[index] for index in novel], list(novel.values())) or f"{len(newcomers):,} segments"
    own = now.where(np.isin(now.keys, newcomers))
    whole = (Panes(np.zeros(1, np.int64), pooled(each, every_segment=False)) for each in (own, before))
    fault = PARTS[int(split_change(*whole).parts[:-1, 0].argmax())]
    verb = "is" if novel else "are"
    return f"Most of the change is in {name}, which {verb} new (mix). There {_cause_in_words(fault, own, before)}."


def diagnose(
    now: Panes,
    before: Panes,
    by: Sequence[str],
    names: Sequence[Name],
    worst_error: float = 0.0,
    *,
    every_segment: bool = False,
) -> tuple[Split, dict[str, Any]]:
    """The split, and its reading: `cause`, the `segment` that it lies in if one stands out, and `sentence`."""
    split = split_change(now, before, every_segment=every_segment)
    new, old = split.now, split.before
    segment: dict[str, str | None] | None = None

    def reading(cause: str | None, sentence: str) -> tuple[Split, dict[str, Any]]:
        return split, {"cause": cause, "segment": segment, "sentence": sentence}

    for report, name in ((new, "this period"), (old, "the reference period")):
        if report.status != "ok":
            why = report.status.replace("_", " ")
            return reading(None, f"There is nothing to compare: R² is undefined in {name} ({why}).")
    if not split.is_significant:
        figures = f"R² is {_r2(new.r2)}, against {_r2(old.r2)} in the reference period"
        return reading(None, f"{figures}, which is within chance.")
    fell = split.fell
    if abs(split.target_narrowing) > abs(split.error_growth):
        spread = f"its standard deviation went from {old.target_std:.3g} to {new.target_std:.3g}"
        because = f"mainly because the target's spread {'narrowed' if fell else 'widened'}"
        return reading("target", f"{_opening(split)}, {because}: {spread}, while {_error_in_words(split)}.")
    segment, within = _culprit(split, by, names) or (None, np.ones(len(split.segments), np.bool_))
    parts = split.parts[:, within].sum(axis=1) * (1 if fell else -1)
    cause = PARTS[int(parts.argmax())]
    name = show_name(list(segment), tuple(segment.values())) if segment else ""
    lead = f"{change_in_words(split)} " + (
        f"Most of the change is in {name}, where" if segment else "Mainly,"
    )
    if not fell:
        return reading(cause, f"{lead} the error from {cause} shrank.")
    if worst_error**2 >= _MOST * (new.rmse**2 - old.rmse**2) * new.n:
        return reading("outlier", f"{lead} a single prediction is off by {worst_error:.3g}.")
    if not split.shares[within].any():
        return reading(cause, f"{lead} rows have stopped coming (mix).")
    if cause == "mix" and (said := _of_newcomers(split, now, before, by, names)):
        return reading(cause, f"{change_in_words(split)} {said}")
    own = (totals.where(np.isin(totals.keys, split.segments[within])) for totals in (now, before))
    return reading(cause, f"{lead} {_cause_in_words(cause, *own)}.")
