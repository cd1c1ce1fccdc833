"""Why R² moved between two periods, as figures and a sentence."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from r2stream.errors import InputError
from r2stream.query.causes import PARTS, Split, split_change
from r2stream.query.history import History
from r2stream.rows.segments import Name, show_name
from r2stream.stats.figures import Report
from r2stream.stats.keys import MAX_PANE
from r2stream.stats.panes import Panes, regroup
from r2stream.store.worst_rows import read_worst
from r2stream.text.buffers import Mask

REFERENCE_WINDOWS = 24
_SHOWN_SEGMENTS = 8
_SHOWN_FIGURES = ("n", "r2", "r2_low", "r2_high", "rmse", "bias", "target_std")
_SHOWN_ROWS = 5
# A segment, or one row, is named when it accounts for this much of the change.
_MOST = 0.6
# With fewer, noise can pass for bias.
_MIN_ROWS_PER_SEGMENT = 20


class Period(NamedTuple):
    """In panes, half-open."""

    low: int
    high: int
    # Segments have their own row numbers. This is then the pane that each one's newest counts as.
    newest: int | None = None


def newest_settled_end(history: History, chosen: Mask) -> int:
    """Where the newest window that is not provisional ends, or failing that, the newest window."""
    extent = history.panes.extent(history.horizon)
    ends = history.frontier.current[chosen[: len(history.frontier.current)]]
    if extent is None or not len(ends):
        raise InputError("there are no rows for these segments")
    newest = int(ends.max()) + 1 if ends.max() > -MAX_PANE else extent[1]
    return min(newest, history.provisional_from) if history.provisional_from > extent[0] else newest


def periods(
    history: History,
    chosen: Mask,
    since: Any = None,
    until: Any = None,
    reference_since: Any = None,
    reference_until: Any = None,
) -> tuple[Period, Period]:
    """The period to explain and its reference, from whichever bounds are given."""
    if history.axis.step is None:
        raise InputError("this state was kept without a window, so it has no periods to compare")

    def bound(value: Any, name: str, default: int) -> int:
        return default if value is None else history.bound(value, name, round_up=name.endswith("until"))

    high = bound(until, "--until", newest_settled_end(history, chosen))
    low = bound(since, "--since", high - history.length)
    reference_high = bound(reference_until, "--reference-until", low)
    reference_length = max(REFERENCE_WINDOWS * history.length, high - low)
    reference_low = bound(reference_since, "--reference-since", reference_high - reference_length)
    for name, start, stop in (("period", low, high), ("reference", reference_low, reference_high)):
        if start >= stop:
            span = f"from {history.edge(start)} to {history.edge(stop)}"
            raise InputError(f"the {name} must start before it ends, not run {span}")
    may_shrink = reference_since is None and history.axis.is_time
    if may_shrink and (extent := history.panes.extent(reference_low, reference_high)):
        reference_low = extent[0]
    is_relative = history.axis.in_rows and (since, until, reference_since, reference_until) == (None,) * 4
    newest = high - 1 if is_relative else None
    return Period(low, high, newest), Period(reference_low, reference_high, newest)


def totals_of(history: History, period: Period) -> Panes:
    if period.newest is None:
        return history.panes.total(max(period.low, history.horizon), period.high)
    ends = history.frontier.current + (period.high - 1 - period.newest)
    windows = history.windows_ending(ends, period.high - period.low)
    return regroup(windows.segments, windows.states)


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


def _cause_in_words(cause: str, now: Panes, before: Panes) -> str:
    if cause == "bias":
        biases, old = (-totals.states["e_mean"][totals.states["weight"] > 0] for totals in (now, before))
        shift = -np.average(now.states["e_mean"], weights=now.states["weight"])
        if abs(shift) < 0.5 * np.abs(biases).mean():
            return "predictions are biased, high in some segments and low in others"
        if len(old) and np.abs(old).mean() > np.abs(biases).mean():
            return "the bias has shrunk"
        return f"predictions run {abs(shift):.3g} too {'high' if shift > 0 else 'low'} (bias)"
    if cause == "scale":
        return f"predictions swing too {'little' if now.states['dp_de'].sum() > 0 else 'much'} (scale)"
    if cause == "noise":
        return "the errors are more scattered (noise)"
    return "more rows come from where errors were already large (mix)"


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
    fell = new.r2 < old.r2
    opening = f"R² {'fell' if fell else 'rose'} from {_r2(old.r2)} to {_r2(new.r2)}"
    error = f"RMSE went from {old.rmse:.3g} to {new.rmse:.3g}"
    if abs(split.target_narrowing) > abs(split.error_growth):
        spread = f"its standard deviation went from {old.target_std:.3g} to {new.target_std:.3g}"
        because = f"mainly because the target's spread {'narrowed' if fell else 'widened'}"
        return reading("target", f"{opening}, {because}: {spread}, while {error}.")
    segment, within = _culprit(split, by, names) or (None, np.ones(len(split.segments), np.bool_))
    parts = split.parts[:, within].sum(axis=1) * (1 if fell else -1)
    cause = PARTS[int(parts.argmax())]
    name = show_name(list(segment), tuple(segment.values())) if segment else ""
    lead = f"{opening}: {error}. " + (f"Most of the change is in {name}, where" if segment else "Mainly,")
    if not fell:
        return reading(cause, f"{lead} the error from {cause} shrank.")
    if worst_error**2 >= _MOST * (new.rmse**2 - old.rmse**2) * new.n:
        return reading("outlier", f"{lead} a single prediction is off by {worst_error:.3g}.")
    if not split.shares[within].any():
        return reading(cause, f"{lead} rows have stopped coming (mix).")
    own = (totals.where(np.isin(totals.keys, split.segments[within])) for totals in (now, before))
    return reading(cause, f"{lead} {_cause_in_words(cause, *own)}.")


def _late_onset(
    history: History, period: Period, before: Panes, chosen: Mask, whole: Split
) -> dict[str, Any]:
    """A bias or scale that began part-way through a period looks like noise. Its last part tells them apart."""
    assert history.axis.step
    length, rmse = period.high - period.low, whole.now.rmse
    while length > 1:
        length = (length + 1) // 2
        last = totals_of(history, period._replace(low=period.high - length))
        last = last.where(chosen[last.keys])
        split, reading = diagnose(last, before, history.segments.by, history.segments.names)
        if not (split.now.rmse > rmse and split.now.n >= _MIN_ROWS_PER_SEGMENT * len(last.keys)):
            break
        if reading["cause"] in ("bias", "scale"):
            span = f"{history.axis.step.times(length)}{' rows' * history.axis.in_rows}"
            sentence = f"The change began part-way through. In the last {span}, {reading['sentence']}"
            return reading | {"sentence": sentence}
        rmse = split.now.rmse
    return {}


def explain_periods(
    history: History, period: Period, reference: Period, chosen: Mask, totals: Sequence[Panes] | None = None
) -> dict[str, Any]:
    """`totals` are those of the two periods, for a caller that has them already."""
    by, names = history.segments.by, history.segments.names
    totals = totals or (totals_of(history, period), totals_of(history, reference))
    now, before = (each.where(chosen[each.keys]) for each in totals)
    segments = None if chosen.all() else now.keys.tolist()
    worst = read_worst(history.database, period.low, period.high, _SHOWN_ROWS, segments)
    unweighted_error = worst[0].error if worst and not history.settings.weight else 0.0
    split, reading = diagnose(now, before, by, names, unweighted_error, every_segment=bool(chosen.all()))
    if reading["cause"] == "noise":
        reading |= _late_onset(history, period, before, chosen, split)

    def described(span: Period, report: Report) -> dict[str, Any]:
        figures = {name: getattr(report, name) for name in _SHOWN_FIGURES}
        return {"start": history.edge(span.low), "end": history.edge(span.high), **figures}

    largest = np.argsort(-np.abs(split.parts).sum(axis=0))[:_SHOWN_SEGMENTS].tolist()
    return reading | {
        "period": described(period, split.now) | {"provisional": period.high > history.provisional_from},
        "reference": described(reference, split.before),
        "error_growth": split.error_growth,
        "target_narrowing": split.target_narrowing,
        "mse_change": dict(zip(PARTS, split.parts.sum(axis=1).tolist(), strict=True)),
        "segments": [
            {"select": dict(zip(by, names[split.segments[column]], strict=True))}
            | dict(zip(PARTS, split.parts[:, column].tolist(), strict=True))
            for column in largest
        ],
        "worst_rows": [
            {
                "place": row.place,
                "select": dict(zip(by, names[row.segment], strict=True)),
                "time": history.edge(row.pane),
                "y_true": row.y_true,
                "y_pred": row.y_pred,
            }
            for row in worst
        ],
    }
