"""Whether rows stay unmatched for longer than lateness explains, judged from a sample of those kept."""

from typing import NamedTuple

import numpy as np

from r2stream.jit import Ints
from r2stream.join import index
from r2stream.join.kept import Kept
from r2stream.stats.summarize import skipped_rows
from r2stream.stats.values import Values
from r2stream.text.buffers import Mask
from r2stream.text.times import MAX_TIME_US

LARGE_SHARE = 0.2
_SAMPLE_ROWS = 4096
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
    times: Ints, weights: Ints, judged: Mask, missing: Mask, window_us: int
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


def overdue_shares(kept: Kept, limits: Limits) -> tuple[Unmatched, Unmatched] | None:
    """Of predictions and of labels, if both are large.

    Labels that are late or missing leave only predictions unmatched, and a model that scores only some
    ids leaves only labels. Ids that disagree leave both.
    """
    # Dense among the newest rows; each stands for those between it and the next.
    ages = np.unique(np.geomspace(1, kept.count, _SAMPLE_ROWS).round().astype(np.int64))
    weights = np.diff(ages, prepend=0)[::-1]
    places = (kept.count - ages)[::-1]
    rows = kept.rows(places)
    times = rows["time"]
    is_label = rows["tag"] & index.LABEL != 0
    is_orphan = rows["tag"] & index.UNMATCHED != 0
    is_untimed = rows["tag"] & index.UNTIMED != 0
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
        clock = places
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
