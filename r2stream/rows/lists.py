"""Records that hold lists of values: a row for each element, and whether their positions are outputs."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from r2stream.errors import InputError
from r2stream.io.batch import Batch
from r2stream.jit import Floats, Ints
from r2stream.rows.paths import AS_WRITTEN, Use, are_lists, may_hold_lists, unnest
from r2stream.rows.selection import Key, Selection
from r2stream.rows.withdrawals import WITHDRAWAL
from r2stream.text.buffers import Mask, to_arrow, values_of

_MAX_LIST_DEPTH = 2
# The first records of a source settle what its lists are.
_JUDGED_RECORDS = 200
_JUDGED_VALUES = 200_000
# Positions plainly differ when they explain this share of the variance, with this chance of luck.
_PLAIN_SHARE = 0.2
_PLAIN_CHANCE = 1e-5
_INDEPENDENT_POSITIONS = 3
_ADVICE = "Try --outputs a,b,… with a name for each position"


def _sums(values: Ints | Mask, counts: Ints) -> Ints:
    totals = np.concatenate(([0], values.cumsum()))
    return np.diff(totals[np.concatenate(([0], counts.cumsum()))])


class Lists:
    """One row for each element. Lists pair by position, and other fields repeat."""

    def __init__(
        self, values: Sequence[Key], ids: Sequence[Key], outputs: int, peers: Sequence[Key] = ()
    ) -> None:
        """`outputs` is how many positions are named outputs, or 0 if lists hold rows.

        `peers` have the shape of the values, or may be missing.
        """
        self._peers = peers
        self._values, self._ids, self._outputs = list(dict.fromkeys(values)), ids, outputs

    def _elements(self, chosen: Selection, key: Key, use: Use, rows: Mask) -> tuple[Ints, pa.Array, Mask]:
        """Each record's count of elements; the elements; and the records whose shape does not fit."""
        counts, values = unnest(chosen.columns[key], use, rows & are_lists(chosen.columns[key]))
        is_misshapen = np.zeros(len(counts), np.bool_)
        for _ in range(_MAX_LIST_DEPTH):
            if not may_hold_lists(values):
                break
            is_list = are_lists(values) & rows.repeat(counts)
            widths, inner = unnest(values, use, is_list)
            if self._outputs and key in (*self._values, *self._peers):  # Shape (n, k)
                is_misshapen |= _sums(is_list & (widths != 1) & (widths != self._outputs), counts) > 0
                counts, values = _sums(widths, counts), inner
            else:  # Shape (n, 1). Anything wider is no single number.
                if key in self._values:
                    _refuse_tables(chosen.batch, key.path, widths)
                    is_misshapen |= _sums(widths > 1, counts) > 0
                values = inner.take(to_arrow(widths.cumsum() - widths, widths == 1))
        return counts, values, is_misshapen

    def spread(self, chosen: Selection, use: Use) -> Ints | None:
        """Returns each row's place in its record's list, or None if no record has one."""
        nested = [column for key in self._values if may_hold_lists(column := chosen.columns[key])]
        if not (nested or self._outputs):
            return None
        is_list = np.logical_or.reduce([np.zeros(chosen.size, np.bool_), *map(are_lists, nested)])
        width = self._outputs or 1
        parts = {
            key: self._elements(chosen, key, use if key.kind == "number" else AS_WRITTEN, is_list)
            for key, column in chosen.columns.items()
            if key in self._values or may_hold_lists(column)
        }
        counts = parts[self._values[0]][0]
        is_unequal = counts % width != 0
        if WITHDRAWAL in chosen.columns:
            is_unequal &= values_of(chosen.columns[WITHDRAWAL], np.uint8) == 0
        for key, (own, _, is_misshapen) in parts.items():
            fits = own == counts
            if key not in self._values:
                fits |= (own == 1) | (own * width == counts) | ((own == 0) & (key in self._peers))
            is_unequal |= is_misshapen | ~fits
        if is_unequal.any():
            chosen.reject("unequal_lists", is_unequal)
            return self.spread(chosen, use)
        counts = np.where(counts, counts, width)  # An empty list is a missing value.
        parents = np.arange(chosen.size).repeat(counts)
        places: Ints = np.arange(len(parents)) - (counts.cumsum() - counts)[parents]
        chosen.take(parents, leave=parts)
        has_own_id = np.zeros(len(parents), np.bool_)
        for key, (own, values, _) in parts.items():
            if key in self._ids:
                has_own_id |= own[parents] > 1
            if not np.array_equal(own, counts):
                first, own = (own.cumsum() - own)[parents], own[parents]
                values = values.take(to_arrow(first + places * own // counts[parents], own > 0))
            chosen.columns[key] = values
        chosen.positions = np.where(has_own_id, places % width, places) if has_own_id.any() else places
        return places


def _refuse_tables(batch: Batch, path: str, widths: Ints) -> None:
    is_open = batch.spelling.may_stop and "outputs" not in batch.spelling.settled
    if is_open and len(widths) and np.median(widths) > 1:
        width = f"{np.median(widths):.0f}"
        raise InputError(f'"{path}" of {batch.origin} has {width} values for each row. {_ADVICE}')


def _plainly_differ(table: Floats) -> bool:
    """By an analysis of variance between its columns."""
    rows, columns = table.shape
    table = table / (np.abs(table).max() or 1)
    between = rows * table.mean(axis=0).var() * columns
    within = rows * table.var(axis=0).sum()
    if rows < 3 or between <= _PLAIN_SHARE * (between + within):
        return False
    from scipy.special import betainc

    # Neighbours in a long list are often alike, so its positions count as few.
    free = min(columns, _INDEPENDENT_POSITIONS) - 1
    return bool(betainc(free * (rows - 1) / 2, free / 2, within / (between + within)) < _PLAIN_CHANCE)


def _ranks(table: Floats) -> Floats:
    ordered = np.sort(table, axis=None)
    return (ordered.searchsorted(table, "left") + ordered.searchsorted(table, "right")) / 2


def check_lists_are_rows(chosen: Selection, values: Floats, path: str) -> None:
    """Several outputs that are pooled as rows get credit for the gaps between their means."""
    batch, spelling, records = chosen.batch, chosen.batch.spelling, chosen.records
    if "outputs" in spelling.settled or records is None or chosen.positions is None:
        return
    # Elements that each have an id are at position 0, and so are lists of one.
    edges = np.append(np.flatnonzero(chosen.positions == 0), chosen.size)[: _JUDGED_RECORDS + 1]
    edges = edges[edges <= _JUDGED_VALUES]
    # On a topic each message has one say, however many records it holds.
    starts = {batch.place(int(records[start])): number for number, start in enumerate(edges[:-1].tolist())}
    lists = [values[edges[number] : edges[number + 1]] for number in starts.values()]
    spelling.first_lists.extend(tuple(each.tolist()) for each in lists if np.isfinite(each).all())
    seen = spelling.first_lists[:]
    distinct = set(seen)  # A request that is sent again and again proves nothing.
    for length, count in Counter(map(len, distinct)).most_common(1):
        table = np.array([each for each in distinct if len(each) == length])
        # Ranks see past an outlier, and values need fewer records.
        if length > 1 and count >= 0.8 * len(distinct) and any(map(_plainly_differ, (table, _ranks(table)))):
            medians = [f"{value:.4g}" for value in np.median(table, axis=0)[:6]]
            typical = ", ".join(medians) + ", …" * (length > 6)
            raise InputError(
                f'"{path}" of {batch.origin} holds lists of {length} whose positions differ: typically {typical}. '
                f"Pooled as rows, they would flatter R². {_ADVICE}, or --outputs rows if each element is a row"
            )
    if len(seen) >= _JUDGED_RECORDS // 2 or sum(map(len, seen)) >= _JUDGED_VALUES:
        spelling.settled["outputs"] = "rows"
        spelling.first_lists.clear()
