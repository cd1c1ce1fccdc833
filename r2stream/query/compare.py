"""`r2stream compare`: each model against what it is compared with, overall and in each segment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from r2stream.errors import InputError
from r2stream.jit import Floats, Ints
from r2stream.query.history import History
from r2stream.query.results import pool
from r2stream.query.views import View, range_of
from r2stream.rows.segments import Name
from r2stream.settings import Settings
from r2stream.stats.comparison import BASELINE, COMPARISON, RIVAL, STRETCHES
from r2stream.stats.panes import NO_PANES, Panes, combine
from r2stream.stats.state import WIDE_STATE, comparisons_of, widened_to
from r2stream.stats.verdicts import Evidence, judge
from r2stream.text.buffers import Mask

# Of ever getting a verdict between equals: overall, and in any one of the segments.
OVERALL_CHANCE, _SEGMENTS_CHANCE = 0.04, 0.01
# The range is read in so many parts, each of which has its stretches.
_PARTS = 16
_VERDICTS = {1: "better", -1: "worse", 0: "undecided"}


@dataclass(frozen=True)
class Comparison:
    # The fields that name the model; and the rest of its segment, or None for all of them.
    model: dict[str, str | None]
    segment: dict[str, str | None] | None
    against: str
    verdict: str
    skill: float
    skill_low: float
    skill_high: float
    n_compared: int
    n: int
    is_lopsided: bool


def evidence_of(history: History, low: int, high: int, groups: Ints, slot: int) -> Evidence:
    """`groups` gives each stored segment's entry, or -1 to leave it out."""
    size, edges = int(groups.max(initial=-1)) + 1, history.panes.even_edges(low, high, _PARTS)
    stretches, whole = np.zeros((2, size, len(edges), STRETCHES)), NO_PANES
    for part, (start, stop) in enumerate(pairwise(edges)):
        totals = history.panes.total(start, stop)
        totals = pool(totals.where(groups[totals.keys] >= 0), groups)[0]
        own = comparisons_of(widened_to(WIDE_STATE, totals.states))[:, slot]
        stretches[:, totals.keys, part] = own["stretch_e2"], own["stretch_d2"]
        whole = combine([whole, totals])
    sums, effective_rows = _sums_of(whole, size, slot)
    e2, d2 = stretches.reshape(2, size, len(edges) * STRETCHES) * is_ordered(history.settings)
    return Evidence(
        sums, effective_rows, e2, d2, np.bincount(whole.keys, whole.states["n"], size).astype(float)
    )


def is_ordered(settings: Settings) -> bool:
    """A join without a time gives all its rows the same one."""
    return bool(settings.time or not settings.id)


@np.errstate(all="ignore")
def _sums_of(whole: Panes, size: int, slot: int) -> tuple[NDArray[np.void], Floats]:
    """And the effective rows."""
    sums, rows, states = np.zeros(size, COMPARISON), np.zeros(size), widened_to(WIDE_STATE, whole.states)
    sums[whole.keys] = own = comparisons_of(states)[:, slot]
    rows[whole.keys] = own["weight"] / states["typical_weight"] * (1 - states["repeats"] / states["n"])
    return sums, rows


class _Rival(NamedTuple):
    slot: int
    name: str
    is_a_model: bool


def _rivals(settings: Settings) -> Iterator[_Rival]:
    if settings.reference:
        yield _Rival(RIVAL if settings.baseline_column else BASELINE, settings.reference[1], is_a_model=True)
    if settings.baseline_column:
        yield _Rival(BASELINE, settings.baseline_column, is_a_model=False)


def _named(by: Sequence[str], name: Name, fields: Sequence[str]) -> dict[str, str | None]:
    return {field: name[by.index(field)] for field in fields}


def _judged(
    history: History, span: tuple[int, int], rival: _Rival, chosen: Mask, fields: Sequence[str]
) -> Iterator[Comparison]:
    """Each model for each value of `fields`, or overall if there are none."""
    models = history.settings.model_fields
    grouping = history.grouping([*models, *fields])
    groups = np.arange(len(chosen)) if grouping.numbers is None else grouping.numbers
    evidence = evidence_of(history, *span, np.where(chosen, groups, -1), rival.slot)
    compared = evidence.sums["n"]
    verdicts = judge(
        evidence, _SEGMENTS_CHANCE / max(int(np.count_nonzero(compared)), 1) if fields else OVERALL_CHANCE
    )
    signs, are_lopsided, segments = verdicts.signs, evidence.are_lopsided, grouping.segments
    found = np.flatnonzero(evidence.rows)
    for number in found[segments.ranks()[found].argsort()].tolist():
        yield Comparison(
            model=_named(segments.by, segments.names[number], models),
            segment=_named(segments.by, segments.names[number], fields) or None,
            against=rival.name,
            verdict=_VERDICTS[signs[number]],
            skill=float(verdicts.skill[number]),
            skill_low=float(verdicts.low[number]),
            skill_high=float(verdicts.high[number]),
            n_compared=int(compared[number]),
            n=int(evidence.rows[number]),
            is_lopsided=bool(are_lopsided[number]),
        )


def judged_range(history: History, view: View) -> tuple[int, int]:
    low, high = range_of(history, view)
    return history.panes.extent(max(low, history.horizon), high) or (0, 0)


def compare(history: History, view: View, span: tuple[int, int], chosen: Mask) -> Iterator[Comparison]:
    """For each rival: the models overall, and then by segment."""
    settings = history.settings
    if not settings.compares:
        raise InputError(
            f"{history.database.name} has nothing to compare. Make it with --baseline, or several --y-pred"
        )
    others = [
        field for field in (settings.by if view.by is None else view.by) if field not in settings.model_fields
    ]
    is_reference = np.array(list(map(settings.is_reference, history.segments.names)), np.bool_)
    for rival in _rivals(settings):
        contenders = chosen & ~is_reference if rival.is_a_model else chosen
        yield from _judged(history, span, rival, contenders, [])
        if others:
            yield from _judged(history, span, rival, contenders, others)
