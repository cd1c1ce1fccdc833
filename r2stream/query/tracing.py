"""Tracing a change through the sampled rows: to a time, to a slice, and to features that moved."""

from collections.abc import Callable
from typing import Any

import numpy as np

from r2stream.query.causes import PARTS, Split
from r2stream.query.columns import Column, Table
from r2stream.query.history import History
from r2stream.query.moves import BREAKS, Move, moved_features
from r2stream.query.periods import Period
from r2stream.query.sampled import Drawn, Draws
from r2stream.query.slice_search import rows_in
from r2stream.query.slice_text import slice_in_words, stretch_in_words
from r2stream.query.slices import MIN_ROWS, Slice, find_slice
from r2stream.rows.sample import Kind
from r2stream.stats.panes import Panes
from r2stream.text.buffers import Mask

_NAMED_UNSEARCHED = 5
_OF_THE_CLOCK = -0.1


def _no_slice_in_words(table: Table) -> str:
    left_out = [f"{name} ({why})" for name, why in table.unsearched.items()]
    more = [f"{len(left_out) - _NAMED_UNSEARCHED:,} more"] * (len(left_out) > _NAMED_UNSEARCHED)
    said = " No slice of the features holds it." * bool(table.features)
    return said + f" Not searched: {', '.join(left_out[:_NAMED_UNSEARCHED] + more)}." * bool(left_out)


class Tracer:
    def __init__(self, history: History, totals: Callable[[Period], Panes]) -> None:
        self._history, self._totals, self._draws = history, totals, Draws(history)

    def _drawn(self, kind: Kind, period: Period, chosen: Mask) -> Drawn:
        totals = self._totals(period)
        rows = np.maximum(totals.states["n"], totals.states["predictions"])
        return self._draws.of(kind, period, chosen, rows[chosen[totals.keys]].sum() / max(rows.sum(), 1))

    def _table(self, now: Drawn, before: Drawn) -> Table | None:
        has_enough = min(len(now.multiples), len(before.multiples)) >= MIN_ROWS
        return Table.of(self._history, now, before) if has_enough else None

    def moved_with_predictions(self, period: Period, reference: Period, chosen: Mask) -> list[Move]:
        if not self._history.checkpoint.has_features:
            return []
        kind = Kind.PREDICTIONS if self._history.join else Kind.PAIRS
        table = self._table(*(self._drawn(kind, each, chosen) for each in (period, reference)))
        return moved_features(table) if table else []

    def _search(self, table: Table, cause: str, *, fell: bool) -> tuple[Table, Slice | None, Slice | None]:
        """The rows that were searched last; the stretch of time that they are of, if it is shorter; and the slice.

        Time goes first, or a fault in every row of an afternoon would pass for one of warm weather.
        """
        size, columns = len(table.now.multiples), [*table.segments, *table.features]
        times = np.concatenate([each.sample.rows["time"] for each in (table.now, table.before)])
        clock = Column(
            "", np.arange(len(times)) >= size, np.where(np.arange(len(times)) < size, times, np.nan)
        )
        clock.handicap = _OF_THE_CLOCK
        has_clock = fell and self._history.axis.is_time
        found = find_slice([clock] * has_clock + columns, table, fell=fell, cause=cause)
        when = tuple(each for each in found.conditions if each.column is clock) if found else ()
        if not when:
            return table, None, found
        table = self._table(table.now.where(rows_in(when)[:size]), table.before) or table
        return table, found, find_slice([*table.segments, *table.features], table, fell=fell, cause=cause)

    def trace(
        self, period: Period, reference: Period, chosen: Mask, split: Split, reading: dict[str, Any]
    ) -> dict[str, Any]:
        """What the features add to a `reading` of the panes. `during_us` is there if they narrow its time."""
        drawn = (self._drawn(Kind.PAIRS, each, chosen) for each in (period, reference))
        sentence, cause = reading["sentence"], reading["cause"]
        if not (table := self._table(*(each.where(each.sample.are_scored) for each in drawn))):
            return {"sentence": f"{sentence} Too few rows with features were kept to search them."}
        stretch = found = None
        if cause != "target":
            table, stretch, found = self._search(table, cause, fell=split.now.r2 < split.before.r2)
        moves = moved_features(table)
        more: dict[str, Any] = {
            "moved_features": [each._asdict() for each in moves],
            "unsearched": table.unsearched,
        }
        if stretch:
            (when,) = (each for each in stretch.conditions if not each.column.name)
            more["during_us"] = [
                int(bound) if np.isfinite(bound) else None for bound in (when.low, when.high)
            ]
        if found:
            more |= {"slice": found.spelt, "slice_figures": found.figures}
            if cause == "outlier":
                return more | {"sentence": f"{sentence} {slice_in_words(found, split, is_the_rest=True)}"}
            return more | {"cause": found.figures["cause"], "sentence": slice_in_words(found, split)}
        if stretch and cause in PARTS:
            more["cause"], sentence = stretch.figures["cause"], stretch_in_words(stretch, split)
        if cause in PARTS and not reading["segment"]:
            sentence += _no_slice_in_words(table)
        if moves and moves[0].change in BREAKS:
            sentence += f" Meanwhile {moves[0].sentence}."
        return more | {"sentence": sentence}
