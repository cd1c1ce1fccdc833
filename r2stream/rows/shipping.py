"""Panes as Arrow rows, for an engine that moves them between machines."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from r2stream.rows.delta import Delta
from r2stream.rows.segments import Segments
from r2stream.stats.keys import pane_keys
from r2stream.stats.panes import combine, regroup
from r2stream.stats.state import STATE, state_type
from r2stream.text.buffers import text_buffers, to_arrow, to_text, values_of

_SLICE_STATES = 100_000


def pane_schema(segments: Segments) -> pa.Schema:
    """The segment's fields come first."""
    names = [(f"by{index}", pa.string()) for index in range(len(segments.by))]
    return pa.schema([*names, ("pane", pa.int64()), ("state", pa.binary())])


def packed(delta: Delta, segments: Segments) -> Iterator[pa.RecordBatch]:
    panes = combine(delta.panes)
    for start in range(0, len(panes.keys), _SLICE_STATES):
        part = panes.where(slice(start, start + _SLICE_STATES))
        states = to_text(np.arange(len(part.keys) + 1) * part.states.itemsize, part.states.view(np.uint8))
        names = [values.take(to_arrow(part.segments)) for values in segments.columns()]
        columns = [*names, to_arrow(part.panes), states.cast(pa.binary())]
        yield pa.record_batch(columns, schema=pane_schema(segments))


def unpacked(records: pa.RecordBatch, segments: Segments) -> Delta:
    numbers = segments.encode(records.columns[: len(segments.by)], records.num_rows)
    offsets, data = text_buffers(records["state"])
    states = (
        data[offsets[0] : offsets[-1]]
        .copy()
        .view(state_type(is_wide=offsets[1] - offsets[0] > STATE.itemsize))
    )
    return Delta([regroup(pane_keys(values_of(records["pane"], np.int64), numbers), states)])
