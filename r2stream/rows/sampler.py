"""From rows to samples."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.jit import Codes, Floats, Ints, kernel
from r2stream.rows import notes
from r2stream.rows.features import Features
from r2stream.rows.fields import Fields, Rows
from r2stream.rows.sample import NO_DRAWS, SAMPLED, Kind, Sample
from r2stream.settings import Settings
from r2stream.stats.values import Values
from r2stream.text.buffers import joined
from r2stream.text.durations import MINUTE_US
from r2stream.text.fingerprints import Words, WordsOut, mix

# A pane has a shard for each minute, and a window has at least the first of these.
_MIN_SHARDS, _MAX_SHARDS = 8, 64
# Without features, one for each minute or so many rows.
_MAX_FAIR_SHARDS, _ROWS_PER_FAIR_SHARD = 32, 32
# With more than this share of ties, rows that are all alike would crowd the others out.
_TIED = 0.1


class Offer(NamedTuple):
    """Rows that may be sampled."""

    panes: Ints
    segments: Codes
    values: Values
    draws: Words = NO_DRAWS
    # In a join: where each one's features wait.
    features: Ints | None = None


@kernel
def _draw(ticks: Ints, y: Floats, p: Floats, draws: WordsOut) -> None:
    for row in range(len(draws)):
        word = mix(np.uint64(ticks[row]) + mix(np.float64(p[row]).view(np.uint64)))
        draws[row] = mix(word ^ np.float64(y[row]).view(np.uint64))


class Sampler:
    """Safe across threads."""

    def __init__(self, settings: Settings, seen_features: list[str]) -> None:
        self.features = Features(settings.explain_by, seen_features) if settings.explain_by else None
        step = settings.axis.step
        minutes = step.amount // MINUTE_US if step and not step.in_rows else 0
        self.draws_features = bool(self.features and step)
        # What it draws from the rows that have both values.
        self.pairs = Kind.PAIRS if self.draws_features else Kind.FAIR
        if self.draws_features:
            self._shards = min(max(minutes, _MIN_SHARDS // settings.steps_per_window, 1), _MAX_SHARDS)
        else:
            wanted = step.amount // _ROWS_PER_FAIR_SHARD if step and step.in_rows else minutes
            self._shards = min(max(wanted, 1), _MAX_FAIR_SHARDS) if step else _MAX_FAIR_SHARDS

    def pick(self, kind: Kind, offer: Offer, describe: Callable[[Ints], pa.Array] | None = None) -> Sample:
        """`describe` gives some of the rows' notes."""
        panes, segments, values, draws, features = offer
        cells = (
            segments
            if kind is Kind.LARGEST
            else (draws.astype(np.uint16) % np.uint16(self._shards)).astype(np.int32)
        )
        chosen = kind.choose(panes, cells, values, draws)
        if not len(chosen):
            return Sample.empty(kind)
        rows = np.zeros(len(chosen), SAMPLED)
        columns: dict[str, Any] = {
            "pane": panes,
            "y": values.y,
            "p": values.p,
            "draw": draws,
            "segment": segments,
            "cell": cells,
        }
        rows["w"] = values.w[chosen] if len(values.w) else 1.0
        for name, column in (columns | {"features": features}).items():
            if column is not None and len(column):
                rows[name] = column[chosen]
        if kind is not Kind.LARGEST:
            rows["time"] = values.t[chosen]
        return Sample(kind, rows, describe(chosen) if describe else notes.blank(len(chosen)))

    def _drawn(self, offer: Offer, ticks: Ints) -> Offer:
        """By a hash of each row's values. Where many rows are the same, by their places too."""
        ticks = ticks if len(ticks) else offer.panes
        draws = np.empty(len(ticks), np.uint64)
        _draw(ticks, offer.values.y, offer.values.p, draws)
        some = draws[draws < np.uint64(2**64 // (len(draws) // 2048 + 1) - 1)]
        if len(np.unique(some)) < (1 - _TIED) * min(len(draws), max(len(some), 256)):
            _draw(np.arange(len(ticks)) + draws.view(np.int64).sum(), offer.values.y, offer.values.p, draws)
        return offer._replace(values=offer.values._replace(t=ticks), draws=draws)

    def of_rows(self, rows: Rows, fields: Fields, panes: Ints, ticks: Ints) -> Iterator[Sample]:
        """Of one predictor, outside a join."""
        offer = Offer(panes, rows.segments, rows.values)
        if not (features := self.features):
            yield self.pick(Kind.LARGEST, offer, rows.places)
            yield self.pick(Kind.FAIR, self._drawn(offer, ticks))
            return

        def describe(chosen: Ints) -> pa.Array:
            return features.notes(rows.batch, rows.records_of(chosen), fields)

        yield self.pick(Kind.LARGEST, offer, lambda chosen: joined(rows.places(chosen), describe(chosen)))
        yield self.pick(self.pairs, self._drawn(offer, ticks), describe if self.draws_features else None)
