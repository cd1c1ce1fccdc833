"""Whether rows stay unmatched for longer than lateness explains, judged from a sample of those kept."""

from typing import NamedTuple

import numpy as np

from r2stream.jit import Floats, Ints
from r2stream.join import index
from r2stream.join.kept import Kept
from r2stream.join.row import LABEL, OWN, UNMATCHED, UNTIMED
from r2stream.stats.summarize import skipped_rows
from r2stream.stats.values import Values
from r2stream.text.buffers import Mask
from r2stream.text.times import MAX_TIME_US

LARGE_SHARE = 0.2
_SAMPLE_ROWS = 4096
_SAMPLE_RUNS = 16
_ROWS_PER_RUN = 128
_MIN_JUDGED = 100
_MIN_WITNESSES = 10


class Limits(NamedTuple):
    # How far each side has been read.
    predictions_us: int
    labels_us: int
    delay_us: int
    window_us: int
    predictions_are_timed: bool


class Unmatched(NamedTuple):
    share: float
    # The time of the newest row that was judged.
    until_us: int = MAX_TIME_US


def _newest_share(
    times: Ints, weights: Floats, judged: Mask, missing: Mask, window_us: int
) -> Unmatched | None:
    """Among the newest window's worth of judged rows, so that a long healthy past hides nothing."""
    rows = np.flatnonzero(judged)
    if not len(rows):
        return None
    rows = rows[np.argsort(times[rows], kind="stable")]
    until_us = int(times[rows[-1]])
    rows = rows[-max(int((times[rows] > until_us - window_us).sum()), _MIN_JUDGED) :]
    share = float(weights[rows][missing[rows]].sum() / weights[rows].sum())
    is_large = share >= LARGE_SHARE and np.count_nonzero(missing[rows]) >= _MIN_WITNESSES
    return Unmatched(share, until_us) if is_large else None


def _usual_waits(waits: Ints) -> tuple[int, int]:
    """The shortest, and one that is too long. The slowest labels may not have shown themselves yet."""
    ordered = np.sort(waits)
    soonest = int(ordered[len(waits) // 100])
    latest = int(ordered[-1 - len(waits) // 100])
    return soonest, latest + (latest - soonest)


def _spread_by_age(count: int, most: int) -> tuple[Ints, Ints]:
    """Places that are dense among the last, each with how many it stands for: those between it and the next."""
    ages = np.unique(np.geomspace(1, max(count, 1), most).round().astype(np.int64))[:count]
    return (count - ages)[::-1], np.diff(ages, prepend=0)[::-1]


def _sample(kept: Kept) -> tuple[Ints, Floats]:
    """Places in the table, and weights. A run is in no order, so its first rows are a fair sample of it."""
    places, weights = _spread_by_age(kept.table.count, _SAMPLE_ROWS)
    is_own = kept.table.rows["home"][places] == OWN
    parts = [(places[is_own], weights[is_own].astype(np.float64))]
    for is_of_labels in (False, True):
        runs = [run for run in kept.runs if run.is_of_labels == is_of_labels]
        for number, stands_for in zip(*_spread_by_age(len(runs), _SAMPLE_RUNS), strict=True):
            size = runs[number].header.size
            places = kept.fetch_rows(runs[number].read(range(min(size, _ROWS_PER_RUN))))
            parts.append((places, np.full(len(places), stands_for * max(size / _ROWS_PER_RUN, 1))))
    return np.concatenate([places for places, _ in parts]), np.concatenate([weights for _, weights in parts])


def overdue_shares(kept: Kept, limits: Limits) -> tuple[Unmatched, Unmatched] | None:
    """Of predictions and of labels, if both are large.

    Labels that are late or missing leave only predictions unmatched, and a model that scores only some
    ids leaves only labels. Ids that disagree leave both.
    """
    places, weights = _sample(kept)
    rows = kept.table.rows.take(places)
    times = rows["time"]
    is_label = rows["tag"] & LABEL != 0
    is_orphan = rows["tag"] & UNMATCHED != 0
    is_untimed = rows["tag"] & UNTIMED != 0
    is_prediction = ~is_label
    values = rows["value"].copy()
    is_prediction[skipped_rows(Values(values, values, rows["weight"].copy()))[0]] = False
    if min(np.count_nonzero(is_orphan), np.count_nonzero(is_prediction)) < _MIN_WITNESSES:
        return None
    partners, partner_times = kept.partners(rows)
    is_paired = partners != index.END

    is_known = np.count_nonzero(is_paired) >= _MIN_WITNESSES
    sign = np.where(is_label, 1, -1)
    if limits.predictions_are_timed and not is_untimed.any():
        clock = times
        now = limits.labels_us
        waits = (sign * (times - partner_times))[is_paired]
        soonest, patience = _usual_waits(waits) if is_known else (0, limits.delay_us)
        patience = min(patience, limits.delay_us)
        due_labels = is_label & (times <= limits.predictions_us + soonest)
    else:
        # Without times, waits are counted in rows: the wall clock says nothing of a replay.
        clock = places = kept.arrivals(places)
        partners = kept.arrivals(partners)
        now = int(places[is_label].max())
        waits = (sign * (places - partners))[is_paired]
        soonest, patience = (
            _usual_waits(waits) if is_known else (0, 2 * int(places[is_paired].max(initial=0)))
        )
        # Rows that came after it, and after any usual lead, have shown that its prediction is not just next.
        due_labels = is_label & (places - 2 * min(soonest, 0) < places[~is_orphan].max())
    due_predictions = is_prediction & (clock <= now - patience)
    # The first labels may answer predictions from before the run began.
    due_labels &= clock >= int(clock[is_prediction].min()) + patience
    predictions = _newest_share(times, weights, due_predictions, ~is_paired, limits.window_us)
    labels = _newest_share(times, weights, due_labels, is_orphan, limits.window_us)
    return (predictions, labels) if predictions and labels else None
