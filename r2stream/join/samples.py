"""Sampling a join's rows. Which pairs are wanted shows only with their labels, so all features wait until then."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.io.batch import Batch
from r2stream.jit import Ints, IntsOut, kernel
from r2stream.join.notes import JoinNotes
from r2stream.join.row import KeptRows
from r2stream.join.table import Predictions
from r2stream.rows.delta import Delta
from r2stream.rows.features import Features
from r2stream.rows.fields import Fields, Rows
from r2stream.rows.reducer import Prepared
from r2stream.rows.sample import Kind, Sample
from r2stream.rows.sampler import Offer, Sampler
from r2stream.rows.waiting import Waiting
from r2stream.text.axis import Axis
from r2stream.text.buffers import Mask
from r2stream.text.fingerprints import WordsOut, mix


def pack_features(features: Features, fields: Fields, batch: Batch, rows: Rows) -> Waiting:
    """Once for each record, however many rows it has."""
    records = rows.records_of(np.arange(rows.values.size))
    firsts = np.flatnonzero(np.diff(records, prepend=-1))
    notes = features.notes(batch, None if len(firsts) == batch.size else records[firsts], fields)
    return Waiting.of(records[firsts], notes, np.maximum.reduceat(rows.times_or_zero, firsts))


def keep_features(prepared: Prepared, notes: JoinNotes, delta: Delta) -> Ints:
    """Returns the number that each row's are under."""
    if not (waiting := prepared.waiting):
        return np.empty(0, np.int64)
    first, rows = notes.described + 1, prepared.rows
    notes.described += len(waiting.records)
    delta.features += [
        chunk._replace(first=first + chunk.first, source=rows.batch.source) for chunk in waiting.chunks
    ]
    return first + waiting.records.searchsorted(rows.records_of(np.arange(rows.values.size)))


@kernel
def _read(rows: KeptRows, places: Ints, draws: WordsOut, features: IntsOut) -> None:
    """A draw leaves the label out, so a row that is corrected is still known by it."""
    for number, place in enumerate(places):
        row = rows[place]
        word = mix(np.uint64(row.time) + mix(np.float64(row.value).view(np.uint64)))
        draws[number], features[number] = mix(mix(word ^ row.id0) + row.id1), row.features


class Found(NamedTuple):
    """Predictions, and where they are kept."""

    predictions: Predictions
    rows: KeptRows
    places: Ints

    def take(self, keep: Mask) -> Found:
        return self if keep.all() else Found(self.predictions.take(keep), self.rows, self.places[keep])


class KeptSampler:
    def __init__(self, sampler: Sampler, axis: Axis) -> None:
        self._sampler, self._axis = sampler, axis
        self.pairs, self.draws_features = sampler.pairs, sampler.draws_features

    def pick(
        self, kind: Kind, found: Found, describe: Callable[[Ints], pa.Array] | None = None
    ) -> Iterator[Sample]:
        if len(found.places) and (kind is not Kind.PREDICTIONS or self.draws_features):
            draws, features = np.empty(len(found.places), np.uint64), np.empty(len(found.places), np.int64)
            _read(found.rows, found.places, draws, features)
            features *= kind is not Kind.FAIR
            times, segments, values = found.predictions[:3]
            yield self._sampler.pick(
                kind,
                Offer(self._axis.panes_of(times), segments, values._replace(t=times), draws, features),
                describe,
            )
