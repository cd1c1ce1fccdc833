"""Comparisons as flat rows, and in words."""

import math
from collections.abc import Sequence
from typing import Any

from r2stream.query.compare import Comparison, compare, is_ordered, judged_range
from r2stream.query.history import History
from r2stream.query.results import column_name
from r2stream.query.views import View, chosen_by
from r2stream.rows.segments import show_name
from r2stream.settings import Settings
from r2stream.text.buffers import Mask
from r2stream.text.durations import DAY_US, HOUR_US, MINUTE_US, format_duration

_NAMED_SEGMENTS = 5
_NEARLY_ALL = 0.99
_WEEK_US = 7 * DAY_US - HOUR_US
_OWN_NAMES = ("scope", "against", "verdict", "sentence")
_OPPOSITE = {"better": "worse", "worse": "better"}


def _model(found: Comparison, settings: Settings) -> str:
    return (
        " ".join("(none)" if value is None else value for value in found.model.values()) or settings.y_pred[0]
    )


def _size(found: Comparison) -> str:
    rows = f"over {found.n_compared:,} rows"
    if math.isnan(found.skill):
        return f"{found.against} has no error {rows}"
    change = f"{abs(found.skill):.1%} {'lower' if found.skill > 0 else 'higher'}"
    change = (
        f"{1 - found.skill:,.1f} times as large"
        if found.skill < -1
        else change
        if found.skill
        else "the same"
    )
    reach = (
        f", from {found.skill_low:.3g} to {found.skill_high:.3g}" if math.isfinite(found.skill_low) else ""
    )
    return f"its squared error is {change} {rows} (skill {found.skill:.3g}{reach})"


def _listed(segments: Sequence[Comparison]) -> str:
    names = [
        f"{show_name(list(each.segment or ()), list((each.segment or {}).values()))} (skill {each.skill:.3g})"
        for each in sorted(segments, key=lambda each: -abs(each.skill))[:_NAMED_SEGMENTS]
    ]
    return "; ".join(
        names + [f"and {len(segments) - _NAMED_SEGMENTS:,} more"] * (len(segments) > _NAMED_SEGMENTS)
    )


def _rough(span_us: int) -> str:
    unit_us = next(each for each in (DAY_US, HOUR_US, MINUTE_US, 1) if span_us >= 2 * each or each == 1)
    return format_duration(round(span_us / unit_us) * unit_us)


def _sentence(overall: Comparison, segments: Sequence[Comparison], settings: Settings, span_us: int) -> str:
    model = _model(overall, settings)
    if not overall.n_compared:
        return f"{model} has no row in common with {overall.against}."
    if overall.verdict in _OPPOSITE:
        said = f"{model} is {overall.verdict} than {overall.against}: {_size(overall)}."
    else:
        said = f"{model} against {overall.against} is undecided: {_size(overall)}."
        if overall.is_lopsided:
            said += " One short stretch holds most of the error: `r2stream explain` shows its rows."
        elif not math.isfinite(overall.skill_low):
            said += " A verdict takes more rows, from more times."
    for verdict in _OPPOSITE.keys() - {overall.verdict} if overall.verdict in _OPPOSITE else _OPPOSITE:
        if exceptions := [each for each in segments if each.verdict == verdict]:
            said += f" But it is {verdict} for {_listed(exceptions)}."
    if overall.n_compared < _NEARLY_ALL * overall.n:
        said += f" Another {overall.n - overall.n_compared:,} of its rows have nothing to be compared with."
    if overall.verdict not in _OPPOSITE and not is_ordered(settings):
        said += " With --time, a verdict may take far fewer rows."
    if overall.verdict in _OPPOSITE and 0 < span_us < _WEEK_US:
        said += f" That is so far: the range is only {_rough(span_us)}, and other days may differ."
    return said


def comparison_rows(history: History, view: View, among: Mask | bool = True) -> list[dict[str, Any]]:
    """An overall one has null for the segment's fields, and a sentence that names any that go the other way."""
    span, settings, axis = judged_range(history, view), history.settings, history.axis
    found = list(compare(history, view, span, chosen_by(history, view) & among))
    bounds = dict(zip(("window_start", "window_end"), map(history.edge, span), strict=True))
    span_us = axis.start_of(span[1]) - axis.start_of(span[0]) if axis.is_time else 0
    fields = {field: None for each in found for field in each.segment or ()}
    rows = []
    for each in found:
        named = each.model | (each.segment or fields)
        row = {
            f"by_{field}" if field in _OWN_NAMES else column_name(field): value
            for field, value in named.items()
        }
        row |= {
            "scope": "segment" if each.segment else "overall",
            "against": each.against,
            "verdict": each.verdict,
        }
        figures = {"skill": each.skill, "skill_low": each.skill_low, "skill_high": each.skill_high}
        sentence = None
        if not each.segment:
            own = [
                one for one in found if one.segment and (one.model, one.against) == (each.model, each.against)
            ]
            sentence = _sentence(each, own, settings, span_us)
        rows.append(row | bounds | figures | {"n_compared": each.n_compared, "sentence": sentence})
    return rows
