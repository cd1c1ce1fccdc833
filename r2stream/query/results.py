"""Windows as flat result rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from r2stream.jit import Floats, Ints
from r2stream.rows.segments import Segments
from r2stream.settings import Settings
from r2stream.stats.core import MIN_SS_TOT
from r2stream.stats.figures import COUNTS, FIGURES, NEEDS, RESULT_NEEDS, STATUSES, figure_grids, wanted
from r2stream.stats.keys import MAX_PANE, pane_keys
from r2stream.stats.panes import NO_PANES, Panes
from r2stream.stats.pooling import pool_segments
from r2stream.text.axis import Axis
from r2stream.text.buffers import text_array, to_arrow
from r2stream.text.fingerprints import as_text

_LEADING = ("n", "r2", "status", "r2_low", "r2_high", "skipped", "r2_within")
_SPECIAL = ("predictions", "coverage", "provisional", "skill", "skill_low", "skill_high", "n_compared")
_ORDER = tuple(dict.fromkeys((*_LEADING, *_SPECIAL, *FIGURES, *COUNTS)))
# Without a baseline, "skill" is free to name a segment field.
_OWN_NAMES = {"window_start", "window_end", *_ORDER} - {"skill"}


def column_names(settings: Settings) -> tuple[str, ...]:
    """Of those after a result's bounds. Only a roll-up has `r2_within`."""
    offered = {needs for needs in ("", "join", "baseline") if settings.offers(needs)}
    names = ("n", "status", *settings.figures, "provisional") if settings.figures else _ORDER
    return tuple(name for name in dict.fromkeys(names) if RESULT_NEEDS[name] in offered)


def column_name(field: str) -> str:
    return f"by_{field}" if field in _OWN_NAMES else field


def pool(windows: Panes, groups: Ints) -> tuple[Panes, Floats]:
    """Merge the segments that `groups` maps to one number. Also gives each result's `r2_within`.

    A segment that has no window here may be mapped to -1.
    """
    keys = pane_keys(windows.panes, groups[windows.segments])
    pooled = pool_segments(keys, windows.states, every_segment=len(groups) > 1 and not groups.any())
    slots = pooled.keys.searchsorted(keys)
    ss_res, ss_tot = (
        np.bincount(slots, windows.states[name] + windows.states[f"{name}_low"], len(pooled.keys))
        for name in ("ss_res", "ss_tot")
    )
    return pooled, 1 - np.divide(ss_res, ss_tot, out=np.full(len(ss_tot), np.nan), where=ss_tot >= MIN_SS_TOT)


@cache
def _statuses() -> pa.Array:
    return text_array(STATUSES).cast(pa.string())


@dataclass
class Results:
    segments: Segments
    axis: Axis
    length: int
    names: tuple[str, ...]
    n_features: int | None = None
    # Windows whose last pane is this or later are provisional.
    provisional_from: int = MAX_PANE
    # Give segment values back in the type that they came in, where that is not text.
    typed: bool = False

    @cached_property
    def _bound_type(self) -> pa.DataType:
        return pa.timestamp("us", self.axis.timezone) if self.axis.is_time else pa.int64()

    def table(self, windows: Panes, r2_within: Floats | None = None) -> pa.Table:
        """In order of time, then of segment name. `windows` is keyed by each window's last pane."""
        segments, panes = windows.segments, windows.panes
        order = pane_keys(panes, self.segments.ranks()[segments]).argsort()
        segments, panes = segments[order], panes[order]
        columns, indices = {}, to_arrow(segments)
        for field, values in zip(self.segments.by, self.segments.columns(), strict=True):
            columns[column_name(field)] = self._retype(values, field).take(indices)
        for name, pane in (("window_start", panes + 1 - self.length), ("window_end", panes + 1)):
            bounds = to_arrow(self.axis.starts_of(pane), kind=self._bound_type)
            columns[name] = bounds if self.axis.step else pa.nulls(len(pane), pa.int64())
        read = wanted(tuple(name for name in self.names if name in NEEDS))
        counts, figures = figure_grids(windows.states, read, order, self.n_features)
        values = _grid_columns(read.counts, counts, pa.int64()) | _grid_columns(
            read.figures, figures, pa.float64()
        )
        values["status"] = _statuses().take(values["status"])
        if r2_within is not None:
            values["r2_within"] = to_arrow(r2_within[order])
        if "provisional" in self.names:
            values["provisional"] = to_arrow(panes >= self.provisional_from)
        columns |= {name: values[name] for name in self.names if name in values}
        return pa.Table.from_arrays(list(columns.values()), names=list(columns))

    def whole_table(self, slices: Iterable[Panes]) -> pa.Table:
        tables = [self.table(windows) for windows in slices] or [self.table(NO_PANES)]
        return tables[0] if len(tables) == 1 else pa.concat_tables(tables)

    def _retype(self, values: pa.Array, field: str) -> pa.Array:
        kind = self.segments.types.get(field) if self.typed else None
        if kind is None or kind == pa.string():
            return values
        try:
            typed = values.cast(kind)
        except pa.ArrowException:  # Other batches gave the field another type.
            return values
        # Two names, such as "1" and "01", must not come back as one value.
        if pa.types.is_timestamp(kind):
            return typed if len(typed.unique()) == len(values.unique()) else values
        return typed if as_text(typed, field).cast(values.type).equals(values) else values


def _grid_columns(names: tuple[str, ...], grid: Any, kind: pa.DataType) -> dict[str, pa.Array]:
    whole, rows = to_arrow(grid.reshape(-1), kind=kind), grid.shape[1]
    return {name: whole.slice(index * rows, rows) for index, name in enumerate(names)}
