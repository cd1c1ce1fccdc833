"""What a part of the state declares. Its record, codec, decay and result columns all follow from this."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from r2stream.stats.values import Values

# In a kernel, records with a float for each part's every field, and for each part's every figure.
State = Any
Figures = Any


class Field(NamedTuple):
    name: str
    # Whether it grows in proportion to the rows' weights, and so fades with them.
    is_weighted: bool = False
    shape: tuple[int, ...] = ()


def plain(*names: str) -> list[Field]:
    return [Field(name) for name in names]


def weighted(*names: str) -> list[Field]:
    return [Field(name, is_weighted=True) for name in names]


class Part(NamedTuple):
    """Zeros stand for no rows. They take no room on disk, and are what states stored before the part hold.

    So a part that is added later counts the rows that it has seen, and gives no figure unless that is all.
    The functions are `inline`.
    """

    # How many floats come before its first. Stored states rely on this, so a new part goes at the end.
    offset: int
    fields: Sequence[Field]
    # `read(s, out, n_features)` sets these on `out`. A figure starts as NaN, or as 0 if nobody wants it.
    read: Callable[[State, Figures, int], None] | None = None
    figures: Sequence[str] = ()
    counts: Sequence[str] = ()
    # Only `figures_of` gives these.
    unlisted: Sequence[str] = ()
    # `set_block(s, rows, is_plain)` sets its fields, which are zero, after those of earlier parts.
    # `is_plain` says that every weight is 1, and that most likely every row is usable.
    set_block: Callable[[State, Values, bool], None] | None = None
    # `merge(a, b)` adds b to a, before earlier parts do. Without one, each field is a sum.
    merge: Callable[[State, State], None] | None = None
    # "join" or "baseline", without which results leave out its figures. A `Report` has none of a join's.
    needs: str = ""
