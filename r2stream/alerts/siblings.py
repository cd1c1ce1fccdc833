"""Segments that differ in one field, such as the versions of a model in one city."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from r2stream.alerts.past import Past
from r2stream.jit import Floats, Ints
from r2stream.rows.segments import Name, Segments


class Siblings:
    def __init__(self, names: list[Name]) -> None:
        # For each field: each segment's family, in which only that field differs.
        self._families: list[Ints] = []
        for field in range(len(names[0]) if names else 0):
            numbers: dict[Name, int] = {}
            others = (name[:field] + name[field + 1 :] for name in names)
            self._families.append(np.array([numbers.setdefault(each, len(numbers)) for each in others]))

    def most(self, values: Floats, fields: Iterable[int] | None = None) -> Floats:
        """For each segment, the largest value among those that differ in one of `fields`, or in any. Else NaN."""
        most = np.full(len(values), np.nan)
        for families in self._families if fields is None else map(self._families.__getitem__, fields):
            largest = np.full(len(families), np.nan)
            np.fmax.at(largest, families[: len(values)], values)
            most = np.fmax(most, largest[families[: len(values)]])
        return most


@lru_cache(16)
def _siblings(segments: Segments, _size: int, _renames: int) -> Siblings:
    return Siblings(segments.names[:])


def siblings_of(segments: Segments) -> Siblings:
    return _siblings(segments, len(segments), segments.renames)


def ages_of(past: Past, end: int, length: int, count: int) -> Ints:
    """How many windows before `end` each segment began, up to `count`."""
    had_rows = past.grid(end, length, count, "rows") > 0
    ages = np.where(had_rows.any(axis=0), count - had_rows[::-1].argmax(axis=0), 0)
    # One that is back from a night's or a weekend's rest is not new.
    start = end - count * length
    week = start - min((panes[0] for panes in past.seasons(start, 1)), default=start)
    return np.where(past.total(start - max(week, count * length), start)["rows"] > 0, count, ages)
