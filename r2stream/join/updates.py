"""The kept rows that a table has updated or deleted."""

import numpy as np

from r2stream.io.batch import Batch
from r2stream.jit import Ints
from r2stream.join import index, repairs
from r2stream.join.table import Arrival, Table
from r2stream.rows.fields import Rows
from r2stream.rows.withdrawals import ERASING
from r2stream.stats.keys import segment_of
from r2stream.stats.values import Values
from r2stream.text.fingerprints import Prints
from r2stream.text.ids import Ids
from r2stream.text.times import MAX_TIME_US


def withdrawals_of(batch: Batch, prints: Prints, *, are_timed: bool) -> Rows:
    """Of single labels, of which only the ids' fingerprints are left."""

    def in_lists(rows: Ints, _positions: Ints) -> Ids:
        return Ids(np.zeros_like(prints[rows]), batch.places, None, in_lists, False)  # No id is empty.

    zeros, times = np.zeros(batch.size), np.full(batch.size, MAX_TIME_US) if are_timed else None
    rows = Rows(batch, Values(zeros, zeros), zeros.astype(np.int32), times, None, [], batch.size)
    rows.ids = Ids(prints, batch.places, None, in_lists, False)
    rows.withdrawals = np.full(batch.size, ERASING, np.uint8)
    rows.are_changes = True
    return rows


def moved(table: Table, by_predictor: list[Rows]) -> Ints:
    """Before rows with unique ids arrive: those that their table gave under another time or segment."""
    first = by_predictor[0]
    assert first.ids
    places, owners = table.find(first.ids.prints)
    kept = table.rows.take(places)
    has_segment = np.any([segment_of(kept["tag"]) == rows.segments[owners] for rows in by_predictor], axis=0)
    stays = has_segment & (kept["time"] == first.times_or_zero[owners])
    return np.sort(table.predictions_among(places[~stays & (kept["source"] == first.batch.source)]))


def outdated(table: Table, rows: Rows, arrival: Arrival, first_place: int) -> tuple[Ints, bool]:
    """After rows have arrived: the only earlier twin of each, and whether those explain every clash."""
    if not rows.batch.are_changes or not len(clashing := arrival.of_kind(index.CLASH)[0]):
        return np.empty(0, np.int64), False
    twins = np.empty(len(clashing), np.int64)
    table.apply(repairs.find_only_twins, clashing, first_place, twins)
    twins = np.unique(twins[twins != index.END])
    return twins, len(twins) == len(clashing)
