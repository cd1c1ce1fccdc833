"""64-bit hashes of records and rows, by which two versions of a table are compared."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from r2stream.io import Rows
from r2stream.text.buffers import Mask, is_text, valid_of, values_of
from r2stream.text.fingerprints import fingerprints

Prints = NDArray[np.uint64]

_ODD_A, _ODD_B = np.uint64(0x9E37_79B9_7F4A_7C15), np.uint64(0xD6E8_FEB8_6659_FD93)


def combined(size: int, columns: Sequence[NDArray[Any]]) -> Prints:
    """Of columns with 64-bit values."""
    prints = np.full(size, _ODD_A)
    for column in columns:
        prints ^= column.view(np.uint64)
        for odd in (_ODD_A, _ODD_B):
            prints ^= prints >> np.uint64(32)
            prints *= odd
    return prints


def total(prints: Prints) -> int:
    """The same for the same rows in any order. It wraps at 64 bits."""
    return int(prints.sum())


def of_values(rows: Rows) -> Prints:
    """Of each row's numbers: its true value, predictions, weight and baseline."""
    columns = [each for each in (*rows.values, *rows.later) if len(each) and each.dtype == np.float64]
    return combined(rows.values.size, [each + 0.0 for each in columns])


def _of_lists(column: pa.Array) -> Prints:
    edges, elements = np.array(column.offsets, np.int64), of_column(column.values)
    counts = np.diff(edges)
    positions = np.arange(edges[0], edges[-1]) - edges[:-1].repeat(counts)
    sums = np.zeros(len(positions) + 1, np.uint64)
    combined(len(positions), [elements[edges[0] : edges[-1]], positions]).cumsum(out=sums[1:])
    return combined(len(column), [np.diff(sums[edges - edges[0]]), counts])


def of_column(column: pa.Array) -> Prints:
    """By value, since a rewritten file may have a wider type. A null is 0, whatever its type."""
    kind, size = column.type, len(column)
    if column.null_count == size:
        return np.zeros(size, np.uint64)
    if pa.types.is_dictionary(kind):
        return of_column(column.dictionary_decode())
    if pa.types.is_struct(kind):
        prints = combined(size, list(map(of_column, column.flatten())))
    elif hasattr(column, "offsets"):
        prints = _of_lists(column)
    elif pa.types.is_floating(kind):
        prints = combined(size, [values_of(column.cast(pa.float64()), np.uint64)])
    elif pa.types.is_integer(kind) or pa.types.is_timestamp(kind):
        prints = combined(size, [values_of(column.cast(pa.int64()), np.uint64)])
    else:
        prints = combined(size, list(fingerprints(column if is_text(kind) else column.cast(pa.string())).T))
    prints[~valid_of(column)] = 0
    return prints


def of_columns(size: int, columns: Sequence[pa.Array]) -> Prints:
    return combined(size, list(map(of_column, columns)))


def _numbered(prints: Prints) -> Prints:
    """Equal ones are told apart as the first, the second, and so on."""
    order = prints.argsort(kind="stable")
    repeats = np.empty(len(prints), np.int64)
    repeats[order] = np.arange(len(prints)) - prints[order].searchsorted(prints[order])
    return combined(len(prints), [prints, repeats])


def pair_off(ones: Prints, others: Prints, are_free: Mask, others_are_free: Mask) -> None:
    """Pairs equal prints that are still free, one to one, and marks them as taken."""
    own, theirs = are_free.nonzero()[0], others_are_free.nonzero()[0]
    theirs = theirs[np.isin(others[theirs], ones[own])]
    _, mine, found = np.intersect1d(_numbered(ones[own]), _numbered(others[theirs]), return_indices=True)
    are_free[own[mine]] = others_are_free[theirs[found]] = False
