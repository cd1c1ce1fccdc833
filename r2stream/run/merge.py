"""Combining the state files of several monitors. Each keeps its own origin, so merging again replaces."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import msgspec
import numpy as np

from r2stream.engine.stored import StoredEngine
from r2stream.errors import StateError
from r2stream.query.history import History, opened_history
from r2stream.rows.counts import OUTCOMES
from r2stream.rows.delta import Delta
from r2stream.rows.segments import Segments
from r2stream.run.opening import stored_segments
from r2stream.settings import FIXED
from r2stream.stats.keys import MAX_PANE
from r2stream.store.checkpoint import AlertNotes, Origin
from r2stream.store.database import Database, StatePath
from r2stream.store.frontier import Frontier
from r2stream.store.old_worst import has_old_worst, old_worst
from r2stream.store.sample_table import SampleTable
from r2stream.text.times import now_us

_SLICE_STATES = 200_000


def _deltas(source: History, known: Origin, segments: Segments) -> Iterator[Delta]:
    """All that `source` holds, a slice at a time."""
    used = source.frontier.segments_from(source.horizon)
    numbers = np.zeros(len(source.segments), np.int32)
    numbers[used] = segments.number(map(source.segments.names.__getitem__, used.tolist()), limited=False)
    yield Delta(counts=source.checkpoint.counts - known.counts)
    database, span = source.database, (source.horizon, MAX_PANE)
    old = (sample for _, sample in old_worst(database, *span))
    for sample in old if has_old_worst(database) else SampleTable(database).every(*span):
        yield Delta(samples=[sample]).renumbered(numbers)
    low, stride = source.horizon, max(_SLICE_STATES // max(len(numbers), 1), 1)
    while extent := source.panes.extent(low):
        low = extent[0] + stride
        yield Delta([source.panes.read(extent[0], low)]).renumbered(numbers)


def _alerts_of(source: History, segments: Segments) -> AlertNotes:
    """What a page shows of them. Sending them is their own monitor's job."""
    own = source.checkpoint.alerts
    cases = [msgspec.structs.replace(case) for case in own.cases if case.is_open]
    of_segments = [case for case in cases if case.number >= 0]
    numbers = segments.number((case.name for case in of_segments), limited=False)
    for case, number in zip(of_segments, numbers.tolist(), strict=True):
        case.number = number
    return AlertNotes(own.rules, cases, own.recent, troubles=own.troubles)


def _together(notes: Iterable[AlertNotes]) -> AlertNotes:
    every = AlertNotes()
    for each in notes:
        every.rules = sorted({*every.rules, *each.rules})
        every.cases += each.cases
        every.recent = sorted(every.recent + each.recent, key=lambda event: event["time"])
        every.troubles += each.troubles
    return every


def merge_states(inputs: Sequence[StatePath], state: StatePath) -> None:
    """All inputs land in one transaction, or none does."""
    for path in inputs:
        with opened_history(path) as source:
            if source.checkpoint.origins:
                raise StateError(
                    f"{path} is itself a merge, and its rows might count twice. Merge the files that it came from"
                )
            if source.axis.in_rows:
                raise StateError(f"{path} has windows of rows, which have no order across monitors")
    with closing(Database(state, write=True)) as target, target.transaction(write=True):
        checkpoint = target.load()
        checkpoint = checkpoint if checkpoint.origins else checkpoint.to_resume()
        origins = checkpoint.origins
        if not origins and checkpoint.counts.read:
            raise StateError(f"{target.name} is a monitor's own state. Merge into a new file")
        with opened_history(state if origins else inputs[0]) as first:
            settings = replace(first.settings, name=None)
        segments = stored_segments(settings, checkpoint, target)
        if len(segments) >= settings.max_segments:
            pruned = min((origin.horizon for origin in origins.values()), default=-MAX_PANE)
            segments.free_all_but(Frontier(checkpoint.outbox).segments_from(pruned))
        checkpoint.settings = settings.stored()
        checkpoint.is_wide = settings.compares
        checkpoint.levels = settings.axis.roll_up_levels()
        engine = StoredEngine(checkpoint, settings.steps_per_window, target)
        for path in inputs:
            with opened_history(path) as source:
                source.settings.check_same(settings, f"{path} cannot be merged: the others have", FIXED)
                identity, counts = source.checkpoint.identity, source.checkpoint.counts
                known = origins.get(identity) or Origin(len(origins) + 1)
                if any(counts[side].read < known.counts[side].read for side in OUTCOMES):
                    raise StateError(f"{path} is an older copy of a state that {target.name} already has")
                origins[identity] = Origin(
                    known.number,
                    counts,
                    source.horizon,
                    source.join,
                    source.newest_end,
                    _alerts_of(source, segments),
                )
                checkpoint.alerts = _together(origin.alerts for origin in origins.values())
                for side, own in source.checkpoint.arrivals.items():
                    checkpoint.arrivals[side] = max(
                        checkpoint.arrivals.get(side, own), own, key=lambda each: each.last_us
                    )
                # A window is whole, or settled, only if it is so in every origin.
                checkpoint.horizon = max(origin.horizon for origin in origins.values())
                joins = [origin.join for origin in origins.values() if origin.join]
                join = min(joins, key=lambda join: join.provisional_from, default=None)
                if source.checkpoint.has_features or checkpoint.has_features:
                    checkpoint.has_features = True
                    target.overwrite_what_is_deleted()
                engine.replace_origin(known.number)
                for delta in _deltas(source, known, segments):
                    delta.naming, delta.reading = segments.take_unsaved(), join
                    engine.commit(delta, settings.axis.pane_at(now_us()))
