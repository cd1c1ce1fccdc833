"""The label join: from arriving rows to changes in panes, counters, expiry and maturity."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from r2stream.engine.changes import Changes
from r2stream.jit import Ints
from r2stream.join import index
from r2stream.join.findings import Findings
from r2stream.join.kept import Arrival, Kept, Predictions
from r2stream.join.maturity import learn_delays
from r2stream.join.overdue import Limits
from r2stream.rows.fields import LABELS, PREDICTIONS, Rows, unusable
from r2stream.rows.progress import WITNESSES, Progress
from r2stream.rows.rejects import Rejected
from r2stream.rows.worst import pick_worst
from r2stream.settings import Settings
from r2stream.stats.keys import MAX_PANE, pane_keys, pane_of
from r2stream.stats.panes import NO_PANES, PaneBuffer, Panes, combine, reduce_rows
from r2stream.stats.state import empty_states
from r2stream.stats.summarize import skipped_rows
from r2stream.store.database import Database
from r2stream.text.durations import format_duration
from r2stream.text.ids import Ids
from r2stream.text.times import MAX_TIME_US, NO_TIME

_UNBOUNDED_US = 2 * MAX_TIME_US
# Rows outlive --max-delay by this share of it, which is how far out of order a source may be.
_DISORDER = 0.1
_SAMPLE_ROWS = 20_000
# No source has this lane, so any backlog of untimed labels is of unknown age, and holds expiry back.
_UNTIMED_LANE = "(untimed)"


@dataclass
class JoinNotes:
    """What the state file remembers of a join, beside its rows."""

    # Shared labels are counted once in each tumbling window of this length.
    window_us: int
    delay_us: int
    horizon_us: int = -MAX_TIME_US
    # How far the labels have been read. For untimed labels, when the last ones arrived.
    clock_us: int = NO_TIME
    # Where the first side to speak began, which is as far as a side that never has can be said to be.
    first_us: int = NO_TIME
    median_delay_us: int | None = None
    late_delay_us: int | None = None
    provisional_from: int = -MAX_PANE
    # Rows that met their id on the other side, but at too distant a time.
    out_of_reach: int = 0
    # How many of the oldest rows have the fingerprint of their id's spelling, not of its value.
    rows_as_written: int | None = None
    findings: bytes = b""


def _counted(keys: Ints, name: str) -> Panes:
    if not len(keys):
        return NO_PANES
    distinct, counts = np.unique(keys, return_counts=True)
    states = empty_states(len(distinct))
    states[name] = counts
    return Panes(distinct, states)


class Join:
    def __init__(
        self,
        settings: Settings,
        database: Database | None,
        stored: dict[str, Any] | None,
        counts: Counter[str],
        progress: dict[str, Progress],
        *,
        keep_worst: bool,
    ) -> None:
        self._axis, self._counts, self._progress, self._keep_worst = (
            settings.axis,
            counts,
            progress,
            keep_worst,
        )
        self._max_delay_us = settings.duration_us("max_delay")
        self._mature_after_us = settings.duration_us("mature_after")
        delay_us = self._max_delay_us or _UNBOUNDED_US
        self.notes = (
            msgspec.convert(stored, JoinNotes)
            if stored
            else JoinNotes(settings.duration_us("window") or _UNBOUNDED_US, delay_us)
        )
        self.kept = Kept(database, delay_us, self.notes.window_us, self.notes.rows_as_written)
        self._findings = Findings(self.kept, counts, self.notes.findings)
        self._is_timed = settings.time is not None
        self._stale: list[Ints] = []
        self._learnt_at_us = NO_TIME
        self._untimed_us = NO_TIME
        if delay_us > self.notes.delay_us:
            self._reach_further(delay_us)

    def _reach_further(self, delay_us: int) -> None:
        self.notes.delay_us = delay_us
        self._move(LABELS, "waiting", "matched", self.kept.use_labels_now_in_reach())
        waiting = 0
        for places, times, segments in self.kept.predictions_between(-_UNBOUNDED_US, _UNBOUNDED_US):
            self._stale.append(np.unique(pane_keys(self._axis.panes_of(times), segments)))
            found = self.kept.predictions(places)
            found.values.y[skipped_rows(found.values.unlabelled())[0]] = 0.0
            waiting += int(np.isnan(found.values.y).sum())
        self._move(PREDICTIONS, "waiting", "paired", self._counts[f"{PREDICTIONS}.waiting"] - waiting)

    def _respell(self, ids: Ids) -> None:
        """A fingerprint cannot be respelt by itself, so a kept row is when its id turns up again."""
        if not (self.kept.rows_as_written and ids.as_written):
            return
        if respelt := self.kept.respell(ids.as_written(), ids.prints):
            before, after, labels_used = respelt
            is_labelled = ~np.isnan(after.values.y)
            is_labelled[skipped_rows(after.values.unlabelled())[0]] = False
            changed = is_labelled & ((before.values.y != after.values.y) | (before.repeats != after.repeats))
            self._stale.append(pane_keys(self._axis.panes_of(after.times[changed]), after.segments[changed]))
            self._move(PREDICTIONS, "waiting", "paired", int((is_labelled & np.isnan(before.values.y)).sum()))
            self._move(LABELS, "waiting", "matched", labels_used)

    def _move(self, side: str, source: str, target: str, count: int) -> None:
        self._counts[f"{side}.{source}"] -= count
        self._counts[f"{side}.{target}"] += count

    def _tally(self, side: str, rows: Rows, arrival: Arrival) -> list[int]:
        outcomes: list[int] = np.bincount(arrival.outcomes, minlength=index.OUT_OF_REACH + 1).tolist()
        self._counts[f"{side}.duplicates"] += outcomes[index.DUPLICATE]
        self.notes.out_of_reach += outcomes[index.OUT_OF_REACH]
        if outcomes[index.CROWDED]:
            crowded = np.flatnonzero(arrival.outcomes == index.CROWDED)
            rows.rejected.append(Rejected("crowded_id", rows.batch, rows.records_of(crowded)))
        if self.notes.first_us == NO_TIME and rows.times is not None and len(rows.times):
            self.notes.first_us = int(np.quantile(rows.times, 0.01, method="higher"))
        return outcomes

    def add_predictions(self, rows: Rows, changes: Changes) -> None:
        times = np.zeros(rows.values.size, np.int64) if rows.times is None else rows.times
        assert rows.ids
        self._respell(rows.ids)
        arrival = self.kept.add_predictions(rows.ids.prints, times, rows.values, rows.segments)
        self._tally(PREDICTIONS, rows, arrival)
        self._findings.see(rows.ids, times, 0, arrival)
        fresh = rows.only(arrival.outcomes > index.CROWDED)
        panes = self._axis.panes_of(times[: fresh.values.size] if fresh.times is None else fresh.times)
        changes.panes.add(_counted(pane_keys(panes, fresh.segments), "predictions"))
        bad, rejected = unusable(fresh)
        rows.rejected.extend(rejected)
        if len(bad):  # At once, not when a label comes: a model that emits NaN must not look healthy.
            changes.panes.add(reduce_rows(panes[bad], fresh.segments[bad], fresh.values.take(bad)))
        self._counts[f"{PREDICTIONS}.waiting"] += fresh.values.size - len(bad)
        used, users = arrival.of_kind(index.LABEL_USED)
        self._move(LABELS, "waiting", "matched", len(used))
        self._note_answered(times[users[self.kept.is_untimed(used)]])
        self._pair(rows, arrival, changes)

    def add_labels(self, rows: Rows, changes: Changes, now_us: int) -> None:
        bad, rejected = unusable(rows)
        rows.rejected.extend(rejected)
        if len(bad):
            rows = rows.only(~np.isin(np.arange(rows.values.size), bad))
        if rows.times is None and rows.values.size:
            self._untimed_us = max(self._untimed_us, self.notes.clock_us, now_us)
        times = np.full(rows.values.size, self._untimed_us) if rows.times is None else rows.times
        assert rows.ids
        self._respell(rows.ids)
        tag = index.LABEL | (index.UNTIMED if rows.times is None else 0)
        arrival = self.kept.add_labels(rows.ids.prints, times, rows.values.y, tag)
        self._findings.see(rows.ids, times, tag, arrival)
        outcomes = self._tally(LABELS, rows, arrival)
        self._counts[f"{LABELS}.matched"] += outcomes[index.MATCHED]
        self._counts[f"{LABELS}.waiting"] += outcomes[index.WAITING] + outcomes[index.OUT_OF_REACH]
        self._counts[f"{LABELS}.corrections"] += outcomes[index.CORRECTION]
        paired = self._pair(rows, arrival, changes)
        if rows.times is None:
            self._note_answered(paired.times)

    def _note_answered(self, times_us: Ints) -> None:
        """Untimed labels have been read as far as the oldest prediction that they still answer."""
        furthest_us = self._progress[PREDICTIONS].furthest_us
        if len(times_us) and furthest_us != NO_TIME:
            witnesses = np.full(min(len(times_us), WITNESSES), min(times_us.min(), furthest_us))
            self._progress[LABELS].observe(_UNTIMED_LANE, witnesses, furthest_us)

    def _pair(self, rows: Rows, arrival: Arrival, changes: Changes) -> Predictions:
        places, causes = arrival.of_kind(index.PAIRED)
        paired = self.kept.predictions(places)
        self._move(PREDICTIONS, "waiting", "paired", len(places))
        panes = self._axis.panes_of(paired.times)
        changes.panes.add(self._pair_panes(panes, paired))
        self._note_worst(rows, panes, paired, causes, changes)
        for kind in (index.RELABELLED, index.RECOUNT) if len(places) < len(arrival.events) else ():
            places, causes = arrival.of_kind(kind)
            changed = self.kept.predictions(places)
            panes = self._axis.panes_of(changed.times)
            self._stale.append(np.unique(pane_keys(panes, changed.segments)))
            if kind == index.RELABELLED and self._keep_worst and len(places):
                gone = set(zip(panes.tolist(), map(rows.place, causes.tolist()), strict=True))
                changes.no_longer_worst += gone
                changes.worst = [row for row in changes.worst if (row.pane, row.place) not in gone]
                self._note_worst(rows, panes, changed, causes, changes)
        return paired

    def _note_worst(
        self, rows: Rows, panes: Ints, pairs: Predictions, causes: Ints, changes: Changes
    ) -> None:
        if self._keep_worst:
            changes.worst += pick_worst(
                panes, pairs.segments, pairs.values, lambda row: rows.place(causes[row])
            )

    @staticmethod
    def _pair_panes(panes: Ints, pairs: Predictions) -> Panes:
        parts = [reduce_rows(panes, pairs.segments, pairs.values)]
        if pairs.repeats.any():
            keys = pane_keys(panes, pairs.segments)
            for name, flag in (("repeats", index.REPEAT), ("pooled_repeats", index.POOLED_REPEAT)):
                parts.append(_counted(keys[pairs.repeats & flag != 0], name))
        return combine(parts)

    def rebuild_stale(self) -> Panes:
        """Whole new states for the panes in which a label was corrected. They supersede pending changes."""
        stale = np.unique(np.concatenate([NO_PANES.keys, *self._stale]))
        self._stale, rebuilt = [], PaneBuffer()
        if len(stale):
            first, last = pane_of(stale[[0, -1]]).tolist()
            span = (self._axis.start_of(first), self._axis.start_of(last + 1))
            for places, times, segments in self.kept.predictions_between(
                *span if self._axis.step else (NO_TIME, -NO_TIME - 1)
            ):
                keys = pane_keys(self._axis.panes_of(times), segments)
                wanted = np.isin(keys, stale)
                rebuilt.add(_counted(keys[wanted], "predictions"))
                found = self.kept.predictions(places[wanted])
                bad = skipped_rows(found.values.unlabelled())[0]
                found.values.y[bad], found.repeats[bad] = found.values.p[bad], 0
                counts = ~np.isnan(found.values.y)
                counts[bad] = True
                found = found.take(counts)
                rebuilt.add(self._pair_panes(self._axis.panes_of(found.times), found))
        return rebuilt.take()

    @property
    def mature_after_us(self) -> int | None:
        """None while nothing is known that would make a window provisional."""
        if self._mature_after_us is not None or self._max_delay_us is None:
            return self._mature_after_us
        return self._max_delay_us if self.notes.late_delay_us is None else self.notes.late_delay_us

    def mature(self) -> range:
        """Move the labels' clock on. Returns the last panes of the windows that stop being provisional."""
        notes, labels = self.notes, self._progress[LABELS]
        untimed = self._untimed_us != NO_TIME
        notes.clock_us = max(
            notes.clock_us, self._untimed_us if untimed and not labels.is_behind else labels.reached_us
        )
        predictions = self._progress[PREDICTIONS]
        if self._max_delay_us and notes.clock_us > self._learnt_at_us + min(
            self._max_delay_us // 200, notes.window_us
        ):
            self._learnt_at_us = notes.clock_us
            learnt = learn_delays(self.kept.sample(_SAMPLE_ROWS), notes.clock_us, self._max_delay_us)
            notes.median_delay_us, notes.late_delay_us = learnt or (
                notes.median_delay_us,
                notes.late_delay_us,
            )
        before, wait_us = notes.provisional_from, self.mature_after_us
        if wait_us is None or not self._axis.is_time:
            notes.provisional_from = MAX_PANE
        elif notes.clock_us != NO_TIME:
            due_us = min(
                notes.clock_us - wait_us, predictions.reached_us if predictions.is_behind else MAX_TIME_US
            )
            notes.provisional_from = max(
                before if before < MAX_PANE else -MAX_PANE, self._axis.pane_at(due_us)
            )
        return range(before, notes.provisional_from)

    def expire(self) -> None:
        """Call after `rebuild_stale`, which needs the rows that this drops. It brings `notes` up to date."""
        self._drop_due()
        self.notes.rows_as_written = self.kept.rows_as_written
        self.notes.findings = self._findings.stored()

    def _drop_due(self) -> None:
        reached_us = min(progress.reached_us for progress in self._progress.values())
        # Without a window there is one pane, which must stay whole in case it has to be rebuilt.
        if self._max_delay_us is None or reached_us == NO_TIME or not self._axis.is_time:
            return
        horizon_us = max(reached_us - int(self._max_delay_us * (1 + _DISORDER)), -MAX_TIME_US)
        horizon_us = self._axis.start_of(self._axis.pane_at(horizon_us))
        # Each expiry reads every kept row, so it waits until a fair share is due.
        if horizon_us > self.notes.horizon_us + self._max_delay_us // 16:
            self.notes.horizon_us = horizon_us
            self._findings.before_expiry(horizon_us)
            unlabelled, orphans = self.kept.expire(horizon_us)
            self._move(PREDICTIONS, "waiting", "expired", unlabelled)
            self._move(LABELS, "waiting", "orphans", orphans)

    def why_nothing_settles(self) -> str | None:
        notes = self.notes
        is_unknown = self._mature_after_us is None and notes.late_delay_us is None and self._axis.is_time
        if not (is_unknown and self._max_delay_us and self._counts[f"{PREDICTIONS}.paired"]):
            return None
        # Until a window's length has passed, it is too early to expect a settled one.
        if not notes.first_us + notes.window_us < notes.clock_us < notes.first_us + self._max_delay_us:
            return None
        return (
            "every window is still provisional, so gauges and score alerts are waiting. Too many labels are missing "
            f"to learn their delay before {format_duration(self._max_delay_us)} of data. Set --mature-after"
        )

    def warnings(self, *, final: bool) -> dict[str, str]:
        """What is amiss with the input now, by name. With `final`, no more rows are expected."""
        predictions, labels = self._progress[PREDICTIONS], self._progress[LABELS]
        is_behind = predictions.is_behind or labels.is_behind
        # A backlog may hold any row's partner, unless both sides have times and --max-delay bounds their order.
        is_ordered = self._max_delay_us is not None and self._is_timed and self._untimed_us == NO_TIME
        limits = Limits(
            max(predictions.reached_us, -_UNBOUNDED_US) if self._is_timed else _UNBOUNDED_US,
            max(labels.reached_us, -_UNBOUNDED_US),
            self.notes.delay_us,
            self.notes.window_us,
            self._is_timed,
        )
        can_judge = not is_behind or (
            is_ordered and NO_TIME not in (predictions.reached_us, labels.reached_us)
        )
        return self._findings.clashes() | self._findings.unmatched(
            limits if can_judge else None, self.notes.out_of_reach, final=final, is_behind=is_behind
        )
