"""What follows when kept predictions gain, change or lose a partner: panes, counters, samples and maturity."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from r2stream.jit import Codes, Floats, Ints
from r2stream.join import index
from r2stream.join.maturity import Maturity
from r2stream.join.notes import JoinNotes
from r2stream.join.samples import Found, KeptSampler
from r2stream.join.stale import Stale, pair_panes
from r2stream.join.table import Arrival, Predictions, Table
from r2stream.rows.counts import LABELS, PREDICTIONS
from r2stream.rows.delta import Delta
from r2stream.rows.fields import Rows
from r2stream.rows.sample import Kind
from r2stream.stats.keys import segment_of
from r2stream.stats.values import NO_VALUES, Values
from r2stream.text.axis import Axis
from r2stream.text.fingerprints import Prints

# Late labels are spread thinly over many panes, and it takes many to share their states.
_PAIRS_AT_ONCE, _BATCHES_AT_ONCE = 250_000, 64


def _places(rows: Rows, causes: Ints) -> Callable[[Ints], pa.Array]:
    return lambda chosen: rows.places(causes[chosen])


def count_matches(delta: Delta, predictions: int, labels: int) -> None:
    """Of rows that were waiting."""
    delta.counts[PREDICTIONS].waiting -= predictions
    delta.counts[PREDICTIONS].paired += predictions
    delta.counts[LABELS].waiting -= labels
    delta.counts[LABELS].matched += labels


class Pairs:
    def __init__(
        self,
        table: Table,
        axis: Axis,
        notes: JoinNotes,
        stale: Stale,
        maturity: Maturity,
        sampler: KeptSampler | None,
        note_compared: Callable[[Values], None],
    ) -> None:
        self._table, self._axis, self._notes, self._stale = table, axis, notes, stale
        self._maturity, self._sampler, self._note_compared = maturity, sampler, note_compared
        self._unreduced: list[Predictions] = []

    def compared(self, ids: Prints, segments: Codes | None) -> tuple[Ints, Floats]:
        """The pairs whose baselines may change as rows of these ids arrive, and those baselines."""
        table, baselines = self._table, self._table.baselines
        if not baselines.has_own_labels:
            ids = ids[
                baselines.are_references(segments)
                if segments is not None and baselines.has_peers
                else slice(0)
            ]
        if not len(ids):
            return np.empty(0, np.int64), NO_VALUES
        places = table.predictions_among(table.find(ids)[0])
        places = places[~baselines.are_references(segment_of(table.rows["tag"][places]))]
        places = places[~np.isnan(table.labels_of(places)[0])]
        return places, table.peers_of(places)

    def recount(self, compared: tuple[Ints, Floats]) -> None:
        places, before = compared
        if len(places):
            now = self._table.peers_of(places)
            self._table.mark_changed(places := places[(now != before) & ~(np.isnan(now) & np.isnan(before))])
            self._stale.add(found := self._table.predictions(places))
            self._note_compared(found.values)

    def add(self, rows: Rows, arrival: Arrival, delta: Delta, reached_us: int) -> Predictions:
        """Returns the new pairs. `reached_us` is how far the predictions have been read."""
        places, causes = arrival.of_kind(index.PAIRED)
        paired = self._table.predictions(places)
        count_matches(delta, len(places), 0)
        self._note_compared(paired.values)
        self._maturity.see(paired.times, are_labelled=True)
        since_us = reached_us - paired.times
        self._maturity.hear(
            paired.times, np.minimum(paired.waits_us, since_us) if self._notes.is_untimed else paired.waits_us
        )
        is_withdrawn = np.isnan(paired.values.y)  # Later in the same batch.
        self._unreduced.append(paired.take(~is_withdrawn) if is_withdrawn.any() else paired)
        if (
            sum(len(each.times) for each in self._unreduced) >= _PAIRS_AT_ONCE
            or len(self._unreduced) > _BATCHES_AT_ONCE
        ):
            self.reduce(delta)
        self.sample(Kind.LARGEST, paired, places, delta, _places(rows, causes))
        if self._sampler:
            self.sample(self._sampler.pairs, paired, places, delta)
        for kind in (
            (index.RELABELLED, index.RECOUNT, index.UNPAIRED) if len(places) < len(arrival.events) else ()
        ):
            places, causes = arrival.of_kind(kind)
            changed = self._table.predictions(places)
            self._stale.add(changed)
            if kind == index.RELABELLED:
                self.sample(Kind.LARGEST, changed, places, delta, _places(rows, causes))
            if kind == index.UNPAIRED:
                count_matches(delta, -len(places), 0)
                self._maturity.see(changed.times, are_labelled=True, sign=-1)
        return paired

    def reduce(self, delta: Delta) -> None:
        if self._unreduced:
            pairs, self._unreduced = Predictions.joined(self._unreduced), []
            delta.panes.append(pair_panes(self._axis.panes_of(pairs.times), pairs))

    def sample(
        self,
        kind: Kind,
        found: Predictions,
        places: Ints,
        delta: Delta,
        describe: Callable[[Ints], pa.Array] | None = None,
    ) -> None:
        if self._sampler:
            delta.samples += self._sampler.pick(kind, Found(found, self._table.rows, places), describe)
