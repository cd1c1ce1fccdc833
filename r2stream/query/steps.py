"""Stored panes, read as the longer steps of another axis: hours as days, or days as calendar months."""

from collections.abc import Iterator

import numpy as np

from r2stream.errors import InputError
from r2stream.jit import Ints
from r2stream.stats.keys import MAX_PANE, pane_keys
from r2stream.stats.panes import Panes, combine
from r2stream.store.pane_table import PaneTable
from r2stream.text.axis import Axis


class LongerSteps:
    """Its panes are those of `axis`. It reads like a `PaneTable`."""

    def __init__(self, table: PaneTable, stored: Axis, axis: Axis) -> None:
        self._table, self._stored, self._axis = table, stored, axis
        if not (stored.step and axis.step):
            raise InputError("these panes were kept without a window, so they have no steps to make one from")
        if stored.in_rows != axis.in_rows or axis.step.amount < stored.step.amount:
            raise self._misfit()

    def _misfit(self) -> InputError:
        return InputError(
            f"steps of {self._axis.step} do not start where the stored ones of {self._stored.step} do"
        )

    def holding(self, stored_panes: Ints) -> Ints:
        """The ends of the axis stay the ends."""
        is_real = np.abs(stored_panes) < MAX_PANE - 1
        starts = self._stored.starts_of(stored_panes * is_real)
        return np.where(is_real, self._axis.panes_of(starts), np.sign(stored_panes) * MAX_PANE)

    def pane_holding(self, stored_pane: int, *, round_up: bool = False) -> int:
        pane = int(self.holding(np.array([stored_pane - round_up]))[0])
        return pane if abs(pane) == MAX_PANE else pane + round_up

    def _edge(self, pane: int) -> int:
        if abs(pane) >= MAX_PANE // 2:
            return MAX_PANE if pane > 0 else -MAX_PANE
        start = self._axis.starts_of(np.array([pane]))
        edge = self._stored.panes_of(start)
        if self._stored.starts_of(edge)[0] != start[0]:
            raise self._misfit()
        return int(edge[0])

    def extent(self, low: int = -MAX_PANE, high: int = MAX_PANE) -> tuple[int, int] | None:
        found = self._table.extent(self._edge(low), self._edge(high))
        return found and (self.pane_holding(found[0]), self.pane_holding(found[1], round_up=True))

    def total(self, low: int, high: int) -> Panes:
        return self._table.total(self._edge(low), self._edge(high))

    def _each(self, low: int, high: int) -> Iterator[Panes]:
        while low < high and (extent := self.extent(low, high)):
            total, low = self.total(extent[0], extent[0] + 1), extent[0] + 1
            yield Panes(pane_keys(np.int64(extent[0]), total.keys), total.states)

    def read(self, low: int, high: int) -> Panes:
        return combine(list(self._each(low, high)))
