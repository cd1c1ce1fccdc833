"""Combining the state files of several monitors. Each keeps its own origin, so merging again replaces."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from r2stream.engine.outbox import Outbox
from r2stream.errors import StateError
from r2stream.query.history import History, opened_history
from r2stream.rows.segments import Segments
from r2stream.settings import FIXED, Settings
from r2stream.stats.keys import MAX_PANE, pane_keys
from r2stream.stats.panes import regroup
from r2stream.store.database import Database, StatePath
from r2stream.store.pane_table import PaneTable
from r2stream.store.worst_rows import add_worst, read_worst
from r2stream.text.times import now_us

_SLICE_STATES = 200_000


def _copy(
    source: History, target: Database, table: PaneTable, segments: Segments, outbox: Outbox, origin: int
) -> None:
    used = source.outbox.segments_from(source.horizon)
    numbers = np.zeros(len(source.segments), np.int64)
    numbers[used] = segments.number(map(source.segments.names.__getitem__, used.tolist()), limited=False)
    table.drop_origin(origin)
    low, stride = source.horizon, max(_SLICE_STATES // max(len(numbers), 1), 1)
    while extent := source.panes.extent(low):
        low = extent[0] + stride
        panes = source.panes.read(extent[0], low)
        panes = regroup(pane_keys(panes.panes, numbers[panes.segments]), panes.states)
        table.add(panes, origin)
        outbox.mark(panes, len(segments), source.axis.pane_at(now_us()))
    worst = read_worst(source.database, -MAX_PANE, MAX_PANE, -1)
    add_worst(target, [row._replace(segment=int(numbers[row.segment])) for row in worst], origin)


def merge_states(inputs: Sequence[StatePath], state: StatePath) -> None:
    """All inputs land in one transaction, or none does."""
    for path in inputs:
        with opened_history(path) as source:
            if source.database.load("origins"):
                raise StateError(
                    f"{path} is itself a merge, and its rows might count twice. Merge the files that it came from"
                )
            if source.axis.in_rows:
                raise StateError(f"{path} has windows of rows, which have no order across monitors")
    with closing(Database(state, write=True)) as target, target.transaction(write=True):
        origins: dict[str, dict[str, Any]] = target.load("origins", {})
        if not origins and any(target.load("counts", {}).values()):
            raise StateError(f"{target.name} is a monitor's own state. Merge into a new file")
        with opened_history(state if origins else inputs[0]) as first:
            settings: Settings = first.settings
        table = PaneTable(target, settings.axis.roll_up_levels())
        segments = Segments(settings.by, 0, target.load_segments() if origins else ())
        outbox = Outbox(target.load("outbox") if origins else None, settings.steps_per_window)
        segments.renames = target.load("segment_renames", 0)
        if len(segments) >= settings.max_segments:
            pruned = min(origin["horizon"] for origin in origins.values()) if origins else -MAX_PANE
            segments.free_all_but(outbox.segments_from(pruned))
        for path in inputs:
            with opened_history(path) as source:
                source.settings.check_same(settings, f"{path} cannot be merged: the others have", FIXED)
                counts = source.database.load("counts", {})
                known = origins.setdefault(
                    source.database.load("identity"), {"number": len(origins) + 1, "counts": {}}
                )
                if any(
                    counts.get(name, 0) < count
                    for name, count in known["counts"].items()
                    if name.endswith(".read")
                ):
                    raise StateError(f"{path} is an older copy of a state that {target.name} already has")
                known |= {"counts": counts, "horizon": source.horizon, "join": source.join}
                _copy(source, target, table, segments, outbox, known["number"])
        joins = [origin["join"] for origin in origins.values() if origin["join"]]
        target.save_segments(*segments.take_unsaved())
        target.save(
            settings=settings.stored(),
            segment_renames=segments.renames,
            levels=table.levels,
            origins=origins,
            outbox=outbox.stored(),
            counts=dict(sum((Counter(origin["counts"]) for origin in origins.values()), Counter())),
            # A window is whole, or settled, only if it is so in every origin.
            horizon=max(origin["horizon"] for origin in origins.values()),
            join=min(joins, key=lambda join: join["provisional_from"], default=None),
        )
