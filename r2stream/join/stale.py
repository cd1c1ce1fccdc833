"""Panes that hold a pair which has since changed. Nothing is subtracted: they are built again from the kept rows."""

from collections.abc import Iterator

import numpy as np

from r2stream.jit import Ints
from r2stream.join import index, scans
from r2stream.join.kept import Kept
from r2stream.join.row import KeptRows
from r2stream.join.run import Run, answered
from r2stream.join.samples import Found, KeptSampler
from r2stream.join.table import Predictions
from r2stream.rows.delta import Delta
from r2stream.rows.sample import Kind, SampleBuffer
from r2stream.stats.arrivals import prediction_panes
from r2stream.stats.grouping import reduce_rows
from r2stream.stats.keys import MAX_PANE, pane_keys, pane_of, segment_of
from r2stream.stats.panes import NO_PANES, PaneBuffer, Panes, combine
from r2stream.stats.state import empty_states
from r2stream.text.axis import Axis
from r2stream.text.times import NO_TIME


def _counted(keys: Ints, name: str) -> Panes:
    if not len(keys):
        return NO_PANES
    distinct, counts = np.unique(keys, return_counts=True)
    states = empty_states(len(distinct))
    states[name] = counts
    return Panes(distinct, states)


def pair_panes(panes: Ints, pairs: Predictions) -> Panes:
    parts = [reduce_rows(panes, pairs.segments, pairs.values._replace(t=pairs.times))]
    if pairs.repeats.any():
        keys = pane_keys(panes, pairs.segments)
        for name, flag in (("repeats", index.REPEAT), ("pooled_repeats", index.POOLED_REPEAT)):
            parts.append(_counted(keys[pairs.repeats & flag != 0], name))
    return combine(parts)


class Stale:
    def __init__(self, kept: Kept, axis: Axis, stored: bytes, sampler: KeptSampler | None) -> None:
        self._kept, self._axis, self._sampler = kept, axis, sampler
        # Rows are drawn from all of a pane's segments together.
        self._reads_whole_panes = bool(sampler and sampler.draws_features)
        self._parts: list[Ints] = [np.frombuffer(stored, "<i8")]
        # Panes take turns, so that one which keeps changing does not keep the rest waiting.
        self._next_pane = -MAX_PANE
        self._saved_rows = 0

    def add(self, changed: Predictions) -> None:
        if len(changed.times):
            self._parts.append(np.unique(pane_keys(self._axis.panes_of(changed.times), changed.segments)))

    @property
    def keys(self) -> Ints:
        if len(self._parts) > 1:
            self._parts = [np.unique(np.concatenate(self._parts))]
        return self._parts[0]

    def _first_held(self, run: Run, panes: Ints) -> int:
        """The first of `panes` that it may have rows of, or their count."""
        firsts, lasts = self._axis.panes_of(run.spans_us.ravel()).reshape(-1, 2).T
        places = panes.searchsorted(firsts)
        return int(places[places < panes.searchsorted(lasts, "right")].min(initial=len(panes)))

    def _take_some(self, budget_rows: int) -> tuple[Ints, list[Run]]:
        """As many keys as this commit can afford, and the runs that may hold their rows. A large pane saves up."""
        keys = self.keys
        start = int(keys.searchsorted(pane_keys(self._next_pane, 0))) % len(keys)
        panes = np.unique(pane_of(keys[start:]))
        needs = [(self._first_held(run, panes), run) for run in self._kept.runs if not run.is_of_labels]
        self._saved_rows += budget_rows
        rows, count = 0, len(panes)
        for first, run in sorted(needs, key=lambda need: need[0]):
            rows += run.header.size
            if rows > self._saved_rows:
                count = min(first, count)
                break
        if not count:
            return keys[:0], []
        next_pane = int(panes[count - 1]) + 1
        stop = keys.searchsorted(pane_keys(next_pane, 0))
        self._next_pane = next_pane if count < len(panes) else -MAX_PANE
        self._saved_rows = 0
        self._parts = [np.concatenate((keys[:start], keys[stop:]))]
        return keys[start:stop], [run for first, run in needs if first < count]

    def _among(self, rows: KeptRows, keys: Ints) -> Ints:
        first, last = pane_of(keys[[0, -1]]).tolist()
        span = (self._axis.start_of(first), self._axis.start_of(last + 1))
        places = np.empty(len(rows), np.int64)
        places = places[
            : scans.find_predictions(rows, *(span if self._axis.step else (NO_TIME, ~NO_TIME)), places)
        ]
        own = pane_keys(self._axis.panes_of(rows["time"][places]), segment_of(rows["tag"][places]))
        return places[np.isin(pane_of(own), pane_of(keys)) if self._reads_whole_panes else np.isin(own, keys)]

    def _predictions_of(self, keys: Ints, runs: list[Run]) -> Iterator[Found]:
        table = self._kept.table
        places = self._among(table.rows, keys)
        yield Found(table.predictions(places), table.rows, places)
        are_guests = self._kept.guest_finder() if runs else None
        for run in runs:
            assert are_guests
            answers = run.answers(table.baselines)
            for rows in map(run.read, run.slices()):
                places = self._among(rows, keys)
                places = places[~are_guests(rows)[places]]
                yield Found(answered(rows, places, answers, table.baselines), rows, places)

    def rebuild_some(self, delta: Delta, budget_rows: int) -> None:
        """Their whole new states supersede pending changes."""
        keys, runs = self._take_some(budget_rows) if len(self.keys) else (self.keys, [])
        if not len(keys):
            return
        rebuilt, samples, sampler = PaneBuffer(), SampleBuffer(), self._sampler
        rebuilt.add(Panes(keys, empty_states(len(keys))))
        for kept in self._predictions_of(keys, runs):
            found = kept.predictions
            if sampler and self._reads_whole_panes:
                samples.add(
                    [
                        *sampler.pick(Kind.PREDICTIONS, kept),
                        *sampler.pick(Kind.PAIRS, kept.take(found.is_paired)),
                    ]
                )
                kept = kept.take(np.isin(pane_keys(self._axis.panes_of(found.times), found.segments), keys))
                found = kept.predictions
            elif sampler:
                samples.add(list(sampler.pick(Kind.FAIR, kept.take(found.is_paired))))
            samples.add(list(sampler.pick(Kind.LARGEST, kept)) if sampler else [])
            rebuilt.add(prediction_panes(self._axis.panes_of(found.times), found.segments, found.values))
            pairs = found.take(found.is_paired)
            rebuilt.add(pair_panes(self._axis.panes_of(pairs.times), pairs))
        delta.rebuilt_samples = samples.take()
        delta.rebuilt = rebuilt.take()
