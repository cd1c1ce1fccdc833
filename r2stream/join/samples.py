"""Sampling a join's rows. Which pairs are wanted shows only with their labels, so all features wait until then."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.jit import Ints, IntsOut, kernel
from r2stream.join.row import KeptRows
from r2stream.join.table import Predictions
from r2stream.rows.sample import Kind, Sample
from r2stream.rows.sampler import Offer, Sampler
from r2stream.text.axis import Axis
from r2stream.text.buffers import Mask
from r2stream.text.fingerprints import WordsOut, mix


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
        self._sampler, self._axis, self.draws_rows = sampler, axis, sampler.draws_rows

    def pick(
        self, kind: Kind, found: Found, describe: Callable[[Ints], pa.Array] | None = None
    ) -> Iterator[Sample]:
        if len(found.places) and (kind is Kind.LARGEST or self.draws_rows):
            draws, features = np.empty(len(found.places), np.uint64), np.empty(len(found.places), np.int64)
            _read(found.rows, found.places, draws, features)
            times, segments, values = found.predictions[:3]
            yield self._sampler.pick(
                kind,
                Offer(self._axis.panes_of(times), segments, values._replace(t=times), draws, features),
                describe,
            )
