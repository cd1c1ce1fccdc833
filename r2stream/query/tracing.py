"""Tracing a change through the sampled rows: to a time, to a slice, and to features that moved."""

from typing import Any

import numpy as np

from r2stream.query.causes import PARTS, Split
from r2stream.query.columns import MAY_MATTER, Column, Table
from r2stream.query.history import History
from r2stream.query.moves import BREAKS, Move, moved_features
from r2stream.query.periods import Period
from r2stream.query.sampled import Drawn, Draws
from r2stream.query.slice_search import rows_in
from r2stream.query.slice_text import slice_in_words, stretch_in_words
from r2stream.query.slices import MIN_ROWS, Slice, find_slice
from r2stream.rows.sample import Kind
from r2stream.text.buffers import Mask, text_buffers

_NAMED_UNSEARCHED = 5
_NEARLY_ALL = 0.85


def _no_slice_in_words(table: Table) -> str:
    left_out = [f"{name} ({why})" for name, why in table.unsearched.items() if why in MAY_MATTER]
    more = [f"{len(left_out) - _NAMED_UNSEARCHED:,} more"] * (len(left_out) > _NAMED_UNSEARCHED)
    said = " No slice of the features holds it." * bool(table.features)
    return said + f" Not searched: {', '.join(left_out[:_NAMED_UNSEARCHED] + more)}." * bool(left_out)


class Tracer:
    def __init__(self, history: History, draws: Draws) -> None:
        self._history, self._draws = history, draws

    def _drawn(self, kind: Kind, period: Period, chosen: Mask) -> Drawn:
        """Those that have features."""
        found = self._draws.of(kind, period, chosen)
        return found.where(np.diff(text_buffers(found.notes)[0]) > 0)

    def _table(self, now: Drawn, before: Drawn) -> Table | None:
        has_enough = min(len(now.multiples), len(before.multiples)) >= MIN_ROWS
        return Table.of(self._history, now, before) if has_enough else None

    def moved_with_predictions(self, period: Period, reference: Period, chosen: Mask) -> list[Move]:
        if not self._history.checkpoint.has_features:
            return []
        kind = Kind.PREDICTIONS if self._history.join else Kind.PAIRS
        table = self._table(*(self._drawn(kind, each, chosen) for each in (period, reference)))
        return moved_features(table) if table else []

    def _during(self, table: Table) -> tuple[Table, Slice] | None:
        """The stretch of the period that holds a fall. Or a fault of one afternoon would pass for one of heat."""
        times = table.now.sample.rows["time"]
        numbers = np.append(times.astype(float), np.full(len(table.before.multiples), np.nan))
        found = find_slice([Column("", np.isnan(numbers), numbers)], table, fell=True, cause="")
        if not found or found.figures["change_share"] < _NEARLY_ALL:
            return None
        narrowed = self._table(table.now.where(rows_in(found.conditions)[: len(times)]), table.before)
        return (narrowed, found) if narrowed else None

    def trace(
        self, period: Period, reference: Period, chosen: Mask, split: Split, reading: dict[str, Any]
    ) -> dict[str, Any]:
        """What the features add to a `reading` of the panes. `during_us` is there if they narrow its time."""
        drawn = (self._drawn(Kind.PAIRS, each, chosen) for each in (period, reference))
        sentence, cause = reading["sentence"], reading["cause"]
        if not (table := self._table(*(each.where(each.sample.are_scored) for each in drawn))):
            return {"sentence": f"{sentence} Too few rows with features were kept to search them."}
        stretch, found, fell = None, None, split.fell
        if fell and cause in PARTS and self._history.axis.is_time and (during := self._during(table)):
            table, stretch = during
        if cause != "target":
            found = find_slice([*table.segments, *table.features], table, fell=fell, cause=cause)
        moves = moved_features(table)
        more: dict[str, Any] = {
            "moved_features": [each._asdict() for each in moves],
            "unsearched": table.unsearched,
        }
        if stretch:
            (when,), times = stretch.conditions, table.now.sample.rows["time"]
            ends = zip((times.min(), times.max()), (when.low, when.high), strict=True)
            more["during_us"] = [int(time_us) if np.isfinite(bound) else None for time_us, bound in ends]
        if found:
            more |= {"slice": found.spelt, "slice_figures": found.figures}
            said = slice_in_words(found, split, is_the_rest=cause == "outlier")
            more["cause"], sentence = (
                (cause, f"{sentence} {said}") if cause == "outlier" else (found.figures["cause"], said)
            )
            # The slice says as much of a value that is new or missing.
            moves = [each for each in moves if each.change not in ("new_category", "missing")]
        elif stretch:
            more["cause"], sentence = stretch.figures["cause"], stretch_in_words(stretch, split)
        if not found and cause in PARTS and not reading["segment"]:
            sentence += _no_slice_in_words(table)
        if moves and moves[0].change in BREAKS:
            sentence += f" Meanwhile {moves[0].sentence}."
        return more | {"sentence": sentence}
