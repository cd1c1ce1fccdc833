"""Kernels that bring the rows of some ids into line, when the ids have changed other than by an arrival."""

from typing import Any

from r2stream.jit import BytesOut, CodesOut, Ints, IntsOut, inline, kernel
from r2stream.join.index import (
    END,
    are_twins,
    best_label,
    classify_label,
    first_of_id,
    flags_for,
    is_same,
    next_of_id,
    reaches,
)
from r2stream.join.row import (
    CORRECTS,
    INHERITED,
    LABEL,
    REPEATED,
    UNMATCHED,
    UNTIMED,
    KeptRows,
    is_prediction,
)


@inline
def _is_first_label(rows: KeptRows, index: int) -> bool:
    """Only such a one is counted as waiting, matched or an orphan."""
    row = rows[index]
    return bool(row.tag & (LABEL | REPEATED | CORRECTS) == LABEL and row.value == row.value)


@inline
def _meets_prediction(rows: KeptRows, heads: CodesOut, label: int, delay: int) -> bool:
    index = first_of_id(rows, heads, rows[label])
    while index != END and not (is_prediction(rows[index]) and reaches(rows[label], rows[index].time, delay)):
        index = next_of_id(rows, index)
    return index != END


@kernel
def use_labels(rows: KeptRows, heads: CodesOut, places: Ints, delay: int) -> None:
    """Mark those of these rows that are labels and have come to reach a prediction."""
    for place in places:
        if rows[place].tag & UNMATCHED and _meets_prediction(rows, heads, place, delay):
            rows[place].tag &= ~UNMATCHED


@kernel
def mark_spent(rows: KeptRows, heads: CodesOut, places: Ints, delay: int, spent: BytesOut) -> None:
    """Labels whose predictions have expired."""
    for number, place in enumerate(places):
        was_matched = _is_first_label(rows, place) and not rows[place].tag & UNMATCHED
        spent[number] = was_matched and not _meets_prediction(rows, heads, place, delay)


@inline
def _next_restating(rows: KeptRows, index: int, own: Any, sources: Ints) -> int:
    """From `index` on: a row of one of `sources` with the side and time of `own`, and a prediction's segment."""
    while index != END:
        row = rows[index]
        if own.tag & LABEL:
            restates = row.tag & LABEL != 0 and (row.time == own.time or row.tag & UNTIMED != 0)
        else:
            restates = row.tag & LABEL == 0 and are_twins(row, own)[0]
        for source in sources:
            if restates and row.source == source:
                return index
        index = next_of_id(rows, index)
    return END


@kernel
def mark_restated(rows: KeptRows, heads: CodesOut, places: Ints, sources: Ints, restated: BytesOut) -> None:
    for number, place in enumerate(places):
        own = rows[place]
        restated[number] = _next_restating(rows, first_of_id(rows, heads, own), own, sources) != END


@kernel
def mark_inherited(rows: KeptRows, heads: CodesOut, places: Ints, heirs: Ints, inherited: BytesOut) -> None:
    """Labels that one of `heirs` has too, whose row then stands for both."""
    for number, place in enumerate(places):
        own = rows[place]
        index = _next_restating(rows, first_of_id(rows, heads, own), own, heirs)
        while index != END and not is_same(rows[index].value, own.value):
            index = _next_restating(rows, next_of_id(rows, index), own, heirs)
        inherited[number] = index != END
        if index != END:
            rows[index].tag |= INHERITED


@kernel
def find_only_twins(rows: KeptRows, heads: CodesOut, places: Ints, before: int, twins: IntsOut) -> None:
    for number, place in enumerate(places):
        index, found, count = first_of_id(rows, heads, rows[place]), END, 0
        while index != END:
            if index < before and is_prediction(rows[index]) and are_twins(rows[index], rows[place])[0]:
                found, count = index, count + 1
            index = next_of_id(rows, index)
        twins[number] = found if count == 1 else END


@inline
def _only_label(rows: KeptRows, index: int, sources: Ints) -> int:
    """Of an id's labels, the one from `sources`, or `END` if there are none or several."""
    found, count = END, 0
    while index != END:
        for source in sources:
            if rows[index].tag & LABEL and rows[index].source == source:
                found, count = index, count + 1
        index = next_of_id(rows, index)
    return found if count == 1 else END


@kernel
def keep_unedited(rows: KeptRows, heads: CodesOut, places: Ints, old: Ints, new: Ints) -> None:
    """A label that both versions of a file have keeps its first arrival, so it overrules nothing that came since."""
    for place in places:
        own, first = rows[place], first_of_id(rows, heads, rows[place])
        heir = _only_label(rows, first, new) if _only_label(rows, first, old) == place else END
        if (
            heir > place
            and rows[heir].value == own.value
            and (rows[heir].time == own.time or own.tag & UNTIMED)
        ):
            own.source, rows[heir].source = rows[heir].source, own.source
            own.tag &= ~INHERITED


@kernel
def release_labels(rows: KeptRows, heads: CodesOut, predictions: Ints, delay: int) -> None:
    """These are about to go, so their labels wait again."""
    for place in predictions:
        index = first_of_id(rows, heads, rows[place])
        while index != END:
            if _is_first_label(rows, index) and reaches(rows[index], rows[place].time, delay):
                rows[index].tag |= UNMATCHED
            index = next_of_id(rows, index)


@kernel
def reclassify(rows: KeptRows, _heads: CodesOut, places: Ints, delay: int) -> None:
    """A repeat or a correction may be one no longer, now that earlier rows have gone. `places` rise."""
    for place in places:
        own, index = rows[place], next_of_id(rows, place)
        if own.tag & LABEL and own.tag & (REPEATED | CORRECTS):
            outcome = classify_label(rows, index, own, delay)[0]
            own.tag = own.tag & ~(REPEATED | CORRECTS) | flags_for(outcome)
        elif own.tag & REPEATED:
            while index != END and not (is_prediction(rows[index]) and are_twins(rows[index], own)[1]):
                index = next_of_id(rows, index)
            own.tag &= ~REPEATED if index == END else ~0


@kernel
def find_label_sources(
    rows: KeptRows, heads: CodesOut, predictions: Ints, delay: int, sources: IntsOut
) -> None:
    for number, place in enumerate(predictions):
        best = best_label(rows, first_of_id(rows, heads, rows[place]), rows[place].time, delay)
        sources[number] = 0 if best == END else rows[best].source
