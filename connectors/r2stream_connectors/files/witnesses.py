"""Whether a file has rows of an earlier one, judged by value on a sample that was kept of the earlier."""

from collections.abc import Iterable, Sequence
from math import comb
from typing import Any

import numpy as np
from numpy.typing import NDArray

from r2stream.io import Ints, Rows
from r2stream.text.buffers import Mask

# From the start, from the end, and from all over.
_EACH = 8
_CANDIDATES = 64
_ODD = np.uint64(0x9E37_79B9_7F4A_7C15)
_LOW_HALF = np.uint64(2**32 - 1)
_COMPARED_ROWS = 1 << 21
_BY_CHANCE = 1e-3

RowPrints = NDArray[np.uint64]


def _mixed(prints: RowPrints, column: Any) -> RowPrints:
    mixed: RowPrints = (prints ^ column.view(np.uint64)) * _ODD
    mixed ^= mixed >> np.uint64(29)
    return mixed


def _all_prints(rows: Rows, picks: slice | Ints) -> tuple[RowPrints, Mask]:
    """The high half of each is of its row without ŷ, and the low half of it without y."""
    y, p = rows.values.y[picks] + 0.0, rows.values.p[picks] + 0.0
    named = np.zeros(len(y), np.uint64)
    for column in (
        *([] if rows.times is None else [rows.times[picks]]),
        *(rows.ids.prints[picks].T if rows.ids else ()),
    ):
        named = _mixed(named, column)
    high, low = _mixed(_mixed(named, y), _ODD), _mixed(_mixed(~named, p), _ODD)
    return high & ~_LOW_HALF | low & _LOW_HALF, np.isfinite(y) & np.isfinite(p)


def _prints(rows: Rows, picks: slice | Ints) -> RowPrints:
    prints, is_usable = _all_prints(rows, picks)
    return prints[is_usable]


def opens_alike(witnesses: bytes, rows: Rows) -> bool:
    """Whether whole rows start with the same times as the earlier file, and the same true values or predictions."""
    old, new = np.frombuffer(witnesses, "<u8")[:_EACH], _prints(rows, slice(_EACH))
    if rows.times is None or rows.ids or not len(old) == len(new) == _EACH:
        return False
    halves = ((~_LOW_HALF, rows.values.y), (_LOW_HALF, rows.values.p))
    return any(
        len(np.unique(values[:_EACH])) > 2 and not ((old ^ new) & half).any() for half, values in halves
    )


def with_sample_of(witnesses: bytes, rows: Rows) -> bytes:
    """The first rows, then those with the least prints, which are a fair sample, then the last."""
    count = rows.values.size
    picks: slice | Ints = slice(None)
    if count > _CANDIDATES:
        middle = np.arange(_EACH, count - _EACH, count // _CANDIDATES)
        picks = np.concatenate((np.arange(_EACH), middle, np.arange(count - _EACH, count)))
    return _sample(np.concatenate((np.frombuffer(witnesses, "<u8"), _prints(rows, picks))))


def samples_between(rows: Rows, edges: Ints) -> list[bytes]:
    """One for each of the small files whose records lie between these edges of a batch."""
    prints, is_usable = _all_prints(rows, slice(None))
    cuts = rows.records_of(is_usable.nonzero()[0]).searchsorted(edges[1:-1])
    return list(map(_sample, np.split(prints[is_usable], cuts)))


def _sample(prints: RowPrints) -> bytes:
    if len(prints) > 4 * _EACH:
        prints = np.concatenate((prints[:_EACH], np.sort(prints[_EACH:-_EACH])[: 2 * _EACH], prints[-_EACH:]))
    return prints.astype("<u8").tobytes()


def ends_of(witnesses: bytes) -> bytes:
    """A smaller sample: the first rows, and the last."""
    sample = np.frombuffer(witnesses, "<u8")
    return sample[:_EACH].tobytes() + sample[_EACH:][-1:].tobytes()


class Samples:
    """Those of many files."""

    def __init__(self, witnesses: Sequence[bytes]) -> None:
        prints = np.frombuffer(b"".join(witnesses), "<u8")
        order = prints.argsort()
        self._prints = prints[order]
        self._owners: Ints = np.arange(len(witnesses)).repeat([len(each) // 8 for each in witnesses])[order]

    def met_by(self, rows: Rows) -> Ints:
        """For each of the rows that is in a sample, the index of one such."""
        prints = _prints(rows, slice(None if len(self._prints) else 0))
        slots = self._prints.searchsorted(prints).clip(max=len(self._prints) - 1)
        owners: Ints = self._owners[slots[self._prints[slots] == prints]]
        return owners


def shares_rows(witnesses: bytes, batches: Iterable[Rows], *, is_one_of_many: bool = False) -> bool:
    """Where values repeat, as ratings do, some rows recur by chance. It takes more than that.

    `is_one_of_many` asks for firmer proof, since a growing file is tested again and again.
    """
    sample = np.frombuffer(witnesses, "<u8")
    distinct = np.unique(sample)
    recurs, firsts, count, is_named = np.zeros(len(distinct), np.bool_), [], 0, True
    for rows in batches:
        prints = _prints(rows, slice(None))
        recurs |= np.isin(distinct, prints)
        firsts.append(prints[: max(_COMPARED_ROWS - count, 0)].copy())
        count += len(prints)
        is_named = rows.times is not None or rows.ids is not None
    if not recurs.any():
        return False
    prints = np.concatenate(firsts)
    if (
        not is_one_of_many
        and np.array_equal(prints[:_EACH], sample[:_EACH])
        and len(np.unique(sample[:_EACH])) > _EACH // 2
    ):
        return True
    repeats = np.unique(prints, return_counts=True)[1]
    # The share of rows that have a twin in their own file is about the chance that a stranger has one there.
    chance = max(
        repeats[repeats > 1].sum() / repeats.sum(),
        1 - len(distinct) / len(sample),
        0.0 if is_named else 0.01 if is_one_of_many else min(count * 1e-4, 0.01),
    )
    size = len(distinct)
    odds = sum(
        comb(size, hits) * chance**hits * (1 - chance) ** (size - hits)
        for hits in range(int(recurs.sum()), size + 1)
    )
    return bool(odds < _BY_CHANCE ** (3 if is_one_of_many else 1))
