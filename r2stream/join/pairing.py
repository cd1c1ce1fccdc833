"""The label join: from arriving rows to changes in panes, counters, expiry and maturity."""

from collections.abc import Iterator, Sequence

import numpy as np

from r2stream.io.batch import Batch
from r2stream.io.connectors import Replaced, Source
from r2stream.jit import Ints
from r2stream.join import index, updates
from r2stream.join.baselines import Baselines
from r2stream.join.expiry import Expiry
from r2stream.join.findings import Findings
from r2stream.join.health import Symptoms
from r2stream.join.inlets import Inlets
from r2stream.join.kept import Kept
from r2stream.join.lists import with_whole_lists
from r2stream.join.maturity import Maturity
from r2stream.join.notes import UNBOUNDED_US, JoinNotes
from r2stream.join.pairs import Pairs, count_matches
from r2stream.join.revisions import Revisions
from r2stream.join.rewrites import Rewrites
from r2stream.join.row import ERASES, LABEL, OTHER_KEY, SAME_TIME, SUPERSEDES, TOMBSTONE, UNTIMED
from r2stream.join.samples import KeptSampler, keep_features, pack_features
from r2stream.join.shelf import Shelf
from r2stream.join.sources import Sources
from r2stream.join.stale import Stale
from r2stream.join.table import Arrival
from r2stream.rows import withdrawals
from r2stream.rows.counts import LABELS, PREDICTIONS, Counts
from r2stream.rows.delta import Delta
from r2stream.rows.fields import Fields, Rows, unusable
from r2stream.rows.progress import WITNESSES, Inflow
from r2stream.rows.reducer import Prepared, Reducer
from r2stream.rows.rejects import Rejected
from r2stream.rows.sample import Kind
from r2stream.rows.segments import Segments
from r2stream.settings import Settings
from r2stream.stats.arrivals import prediction_panes
from r2stream.stats.keys import pane_of
from r2stream.text.ids import Ids
from r2stream.text.times import MAX_TIME_US, NO_TIME

# Rows outlive --max-delay by this share of it, which is how far out of order a source may be.
_DISORDER = 0.1
# What a commit may read of the runs, to rebuild panes and again to sweep, since reading waits for it.
_CHORE_ROWS, _CHORE_ROWS_BESIDE_A_SPILL = 2_000_000, 100_000
# No source has this lane, so any backlog of untimed labels is of unknown age, and holds expiry back.
_UNTIMED_LANE = "(untimed)"
# By kind of withdrawal.
_TAGS = np.zeros(withdrawals.TOMBSTONE + 1, np.int32)
_TAGS[[withdrawals.ERASING, withdrawals.TOMBSTONE]] = ERASES, ERASES | TOMBSTONE


class Join(Reducer):
    sides = (PREDICTIONS, LABELS)
    notes: JoinNotes

    def __init__(
        self,
        settings: Settings,
        segments: Segments,
        notes: JoinNotes | None,
        shelf: Shelf,
        *,
        keeps_samples: bool,
        is_durable: bool,
    ) -> None:
        """Without `notes`, whatever is on the shelf is about to be cleared."""
        self._is_resumed = notes is not None
        self._max_delay_us = settings.duration_us("max_delay")
        self._delay_us = self._max_delay_us or UNBOUNDED_US
        window_us = settings.duration_us("window") or UNBOUNDED_US
        notes = notes or JoinNotes(window_us=window_us, delay_us=self._delay_us, has_labels=False)
        notes.has_own_labels = settings.has_own_labels
        super().__init__(settings, segments, notes, keeps_samples=keeps_samples)
        self.kept = Kept(shelf, notes, self._delay_us, Baselines(settings, segments), is_mirrored=is_durable)
        self._table, self._expiry = self.kept.table, Expiry(self.kept, notes)
        self._findings = Findings(self.kept, notes.findings)
        sampler = KeptSampler(self._sampler, self.axis) if self._sampler else None
        self._stale = Stale(self.kept, self.axis, notes.stale, sampler)
        self._maturity = Maturity(settings, notes)
        self._pairs = Pairs(
            self._table, self.axis, notes, self._stale, self._maturity, sampler, self._note_compared
        )
        self.sources = Sources(self.kept)
        self.revisions = Revisions(self.kept, notes, self._stale, self._maturity, self.sources)
        self._rewrites = Rewrites(self.kept, notes, self.sources, self.revisions, settings.label_rewrites)
        self._inlets = Inlets(notes.inlets)
        self._symptoms = Symptoms(settings, notes, self.progress, self._findings, self._inlets)
        self._untimed_us = NO_TIME
        self._has_new_labels = False
        self._has_refused = False

    def resume(self) -> Iterator[Delta]:
        if self._is_resumed:
            self.kept.load()
            yield from (Delta() for _ in self.kept.load_format_1())
            yield from self.revisions.follow_delay()

    def fields(self, side: str, *, is_timed: bool = False) -> Fields:
        fields = super().fields(side, is_timed=is_timed)
        fields.recall_delete_fields(self.notes.delete_fields)
        return fields

    def prepare(
        self, fields: Fields, batch: Batch, *, is_typed: bool = False, may_overflow: bool = True
    ) -> Prepared:
        if batch.id_prints is not None:
            prints = batch.id_prints.view(np.uint64)
            rows = updates.withdrawals_of(batch, prints, are_timed=bool(self.settings.label_time))
            return Prepared(fields, rows, self.segments.epoch, is_typed, NO_TIME)
        prepared = super().prepare(fields, batch, is_typed=is_typed, may_overflow=may_overflow)
        if self._features and fields.side == PREDICTIONS and prepared.rows.values.size:
            prepared.waiting = pack_features(self._features, fields, batch, prepared.rows)
        return prepared

    def expect(self, side: str, source: Source, home: str | None) -> None:
        self._inlets.name(side, source.names, home)

    def hear(self, side: str, source: Source) -> None:
        self._inlets.hear(side, source.names)

    def replace(self, side: str, replaced: Replaced) -> Iterator[Delta]:
        forgotten = 0
        for delta in self._rewrites.replace(side, replaced):
            forgotten += delta.counts[PREDICTIONS].forgotten
            yield delta
        if forgotten:
            self._findings.forget_clashes()

    def forget(self, sources: Sequence[int], earlier: int = 0) -> Iterator[Delta]:
        self._findings.forget_clashes()
        return self.revisions.forget(sources, earlier)

    def _observe(self, rows: Rows, side: str, now_us: int) -> None:
        """Labels with a wrong field expire nothing, since they will be read again once it is mended."""
        self._inlets.wait(now_us)
        if side == LABELS and not self.notes.has_labels:
            self.notes.has_labels = len(unusable(rows)[0]) < rows.values.size
        if side != LABELS or self.notes.has_labels:
            super()._observe(rows, side, now_us)

    def _fetch(self, ids: Ids, delta: Delta) -> None:
        self.kept.fetch(ids.prints)
        if ids.as_written and self.kept.has_as_written:
            self.revisions.respell(ids.as_written(), ids.prints, delta)

    def _add(self, prepared: Prepared, delta: Delta, now_us: int) -> None:
        if prepared.fields.side == LABELS:
            self._add_labels(prepared.rows, delta, now_us)
        else:
            features = keep_features(prepared, self.notes, delta)
            by_predictor = prepared.rows.by_predictor(self.segments)
            if prepared.rows.batch.are_keyed:
                self._remove_moved(by_predictor, delta)
            for rows in by_predictor:
                rows.values = rows.values._replace(y=rows.values.p)
                self._add_predictions(rows, features, delta)
        self._answer_refused(prepared)

    def _remove_moved(self, by_predictor: list[Rows], delta: Delta) -> None:
        assert by_predictor[0].ids
        self._fetch(by_predictor[0].ids, delta)
        if len(moved := updates.moved(self._table, by_predictor)):
            self.revisions.remove(moved, delta)

    def _answer_refused(self, prepared: Prepared) -> None:
        """Predictions that found no room are not kept to be answered, and room is only made as the labels move on."""
        if prepared.is_crowded:
            self._has_refused = True
            rows = self._with_crowded(prepared)
            if rows.ids and rows.times is not None:
                self.kept.fetch(rows.ids.prints)
                self._note_answered(rows.times[self._table.awaited_by_untimed_labels(rows.ids.prints)])
        elif self._has_refused and prepared.fields.side == LABELS and prepared.rows.times is None:
            self._has_refused = False
            if prepared.fetched_at_us != NO_TIME:
                self._note_answered(np.full(WITNESSES, prepared.fetched_at_us))

    def _tally(self, side: str, rows: Rows, arrival: Arrival, delta: Delta) -> list[int]:
        outcomes: list[int] = np.bincount(arrival.outcomes, minlength=index.STRAY + 1).tolist()
        delta.counts[side].duplicates += outcomes[index.DUPLICATE]
        self.notes.out_of_reach += outcomes[index.OUT_OF_REACH]
        for outcome, cause in ((index.CROWDED, "crowded_id"), (index.STRAY, "tombstone")):
            if outcomes[outcome]:
                records = rows.records_of(np.flatnonzero(arrival.outcomes == outcome))
                delta.rejects.append(Rejected(cause, rows.batch, records))
        if self.notes.first_us == NO_TIME and rows.times is not None:
            times_us = rows.times[rows.times < MAX_TIME_US]
            self.notes.first_us = (
                int(np.quantile(times_us, 0.01, method="higher")) if len(times_us) else NO_TIME
            )
        return outcomes

    def _add_predictions(self, rows: Rows, features: Ints, delta: Delta) -> None:
        times = rows.times_or_zero
        assert rows.ids
        self._fetch(rows.ids, delta)
        first_place, compared = self._table.count, self._pairs.compared(rows.ids.prints, rows.segments)
        arrival = self._table.add_predictions(
            rows.ids.prints, times, rows.values, features, rows.segments, rows.batch.source
        )
        if len(features):
            places = self._table.predictions_among(np.arange(first_place, self._table.count))
            self._pairs.sample(Kind.PREDICTIONS, self._table.predictions(places), places, delta)
        self.sources.see(rows, arrival, times[arrival.outcomes > index.CROWDED])
        self._tally(PREDICTIONS, rows, arrival, delta)
        outdated, are_all_updates = updates.outdated(self._table, rows, arrival, first_place)
        self._findings.see(rows.ids, times, 0, arrival, may_differ=are_all_updates)
        fresh = rows.only(arrival.outcomes > index.CROWDED)
        panes = self.axis.panes_of(fresh.times_or_zero)
        delta.panes.append(prediction_panes(panes, fresh.segments, fresh.values))
        bad, rejected = unusable(fresh)
        delta.rejects += rejected
        delta.counts[PREDICTIONS].waiting += fresh.values.size - len(bad)
        usable_us = np.delete(fresh.times_or_zero, bad) if len(bad) else fresh.times_or_zero
        self._maturity.see(usable_us, are_labelled=False)
        used, users = arrival.of_kind(index.LABEL_USED)
        count_matches(delta, 0, len(used))
        self._note_answered(times[users[self._table.have(used, UNTIMED)]])
        self._pairs.add(rows, arrival, delta, self.progress[PREDICTIONS].furthest_us)
        if self.notes.has_label_files:
            self.sources.note_labels_of(arrival.of_kind(index.PAIRED)[0])
        self._pairs.recount(compared)
        if len(outdated):  # Last, since it moves the rows.
            self.revisions.remove(outdated, delta)

    def _add_labels(self, rows: Rows, delta: Delta, now_us: int) -> None:
        if rows.values.size:
            self.notes.delete_fields += tuple(self._symptoms.unseen_delete_fields - rows.absent_to_delete)
        bad, rejected = unusable(rows)
        delta.rejects += rejected
        if len(bad):
            rows = rows.only(~np.isin(np.arange(rows.values.size), bad))
        assert rows.ids
        self.notes.has_lists |= rows.ids.has_lists
        self.notes.has_label_files |= rows.batch.source != 0
        if rows.withdrawals is not None and self.notes.has_lists:
            count, rows = rows.values.size, with_whole_lists(rows, self.kept)
            delta.counts[LABELS].read += rows.values.size - count
        if rows.times is None and rows.values.size:
            self._untimed_us = max(self._untimed_us, self.notes.clock_us, now_us)
        times = np.full(rows.values.size, self._untimed_us) if rows.times is None else rows.times
        assert rows.ids
        self._fetch(rows.ids, delta)
        self.notes.is_untimed = rows.times is None
        self._has_new_labels |= len(times) > 0
        read_us = self.progress[PREDICTIONS].furthest_us if rows.times is None else now_us
        if self.notes.heard_us == NO_TIME and len(times):
            self.notes.heard_us = min(int(np.quantile(times, 0.01, method="higher")), read_us)
        tag = LABEL | (UNTIMED if rows.times is None else SAME_TIME * self.notes.has_own_labels)
        flags = OTHER_KEY * rows.has_other_keys | SUPERSEDES * rows.are_changes
        y, tags = rows.values.y, np.full(len(times), tag | flags, np.int32)
        if rows.withdrawals is not None:
            y, tags = np.where(rows.withdrawals, np.nan, y), tags | _TAGS[rows.withdrawals]
        compared = self._pairs.compared(rows.ids.prints, None)
        arrival = self._table.add_labels(rows.ids.prints, times, y, tags, rows.batch.source)
        self._pairs.recount(compared)
        if rows.batch.source:
            changed = arrival.events[
                np.isin(arrival.events[:, 0], (index.PAIRED, index.RELABELLED, index.UNPAIRED)), 1
            ]
            self.sources.see(rows, arrival, self._table.rows["time"][changed])
        self._findings.see(rows.ids, times, tag, arrival, may_differ=rows.batch.is_new_version)
        outcomes = self._tally(LABELS, rows, arrival, delta)
        delta.counts[LABELS].matched += outcomes[index.MATCHED]
        delta.counts[LABELS].waiting += outcomes[index.WAITING] + outcomes[index.OUT_OF_REACH]
        delta.counts[LABELS].corrections += outcomes[index.CORRECTION]
        implied = len(arrival.of_kind(index.IMPLIED)[0]) if rows.are_changes else 0
        delta.counts[LABELS].read += implied
        delta.counts[LABELS].withdrawals += outcomes[index.WITHDRAWAL] + implied
        paired = self._pairs.add(rows, arrival, delta, self.progress[PREDICTIONS].furthest_us)
        if rows.times is None:
            self._note_answered(paired.times)

    def _note_answered(self, times_us: Ints) -> None:
        """Untimed labels have been read as far as the oldest prediction that they still answer."""
        furthest_us = self.progress[PREDICTIONS].furthest_us
        if len(times_us) and furthest_us != NO_TIME:
            witnesses = np.full(min(len(times_us), WITNESSES), min(times_us.min(), furthest_us))
            self.progress[LABELS].observe(_UNTIMED_LANE, witnesses, furthest_us)

    def _mature(self) -> range:
        labels = self.progress[LABELS]
        is_untimed = self._untimed_us != NO_TIME and not labels.is_behind
        self.notes.clock_us = max(self.notes.clock_us, self._untimed_us if is_untimed else labels.reached_us)
        notes, predictions = self.notes, self.progress[PREDICTIONS]
        # Labels with no time are as far as the predictions were when they came, which in a replay is not the present.
        if self._has_new_labels and not labels.is_behind:
            notes.answered_us = max(notes.answered_us, min(notes.clock_us, predictions.furthest_us))
            self._has_new_labels = predictions.is_behind
        is_learnt = notes.is_untimed and not self.settings.mature_after
        return self._maturity.advance(notes.answered_us if is_learnt else notes.clock_us, predictions, labels)

    def settle(self) -> Delta:
        delta = super().settle()
        is_busy = self.is_full and not self.has_put_off_chores
        budget_rows = _CHORE_ROWS_BESIDE_A_SPILL if is_busy else _CHORE_ROWS
        self._stale.rebuild_some(delta, budget_rows)
        delta.matured = self._mature()
        self._findings.forget_matched()
        self._expire(delta)
        self._expiry.work(delta.counts, budget_rows)
        delta.expired_us = self.expired_us
        self.has_put_off_chores = is_busy and self.has_chores
        return self._with_kept(delta)

    def spill(self) -> Delta:
        return self._with_kept(super().settle())

    def _with_kept(self, delta: Delta) -> Delta:
        self._pairs.reduce(delta)
        self.sources.save()
        delta.kept = self.kept.save()
        self.notes.stale = self._stale.keys.astype("<i8").tobytes()
        self.notes.findings = self._findings.stored()
        return delta

    @property
    def is_full(self) -> bool:
        return self.kept.is_full

    @property
    def has_chores(self) -> bool:
        return len(self._stale.keys) > 0 or self._expiry.has_work

    @property
    def expired_us(self) -> int:
        return self.notes.horizon_us

    def prunable(self) -> int:
        """A pane stays while any window that holds it may still change."""
        return min(super().prunable(), self.axis.pane_at(self.expired_us) - self.settings.steps_per_window)

    def is_ahead(self, side: str) -> bool:
        """So that a replay keeps few rows. When the two are level, predictions go first."""
        is_labels_turn = self.progress[LABELS].reached_us < self.progress[PREDICTIONS].reached_us
        return is_labels_turn == (side == PREDICTIONS)

    @property
    def has_rows_due(self) -> bool:
        return self._reached_us > self.notes.first_us + self._delay_us

    @property
    def _reached_us(self) -> int:
        return min(progress.reached_us for progress in self.progress.values())

    def _expire(self, delta: Delta) -> None:
        self._inlets.follow(self.progress)
        reached_us = min(self._reached_us, self._inlets.slowest_missing[0])
        # Without a window there is one pane, which must stay whole in case it has to be rebuilt.
        if self._max_delay_us is None or reached_us == NO_TIME or not self.axis.is_time:
            return
        horizon_us = max(reached_us - int(self._max_delay_us * (1 + _DISORDER)), -MAX_TIME_US)
        horizon_us = self.axis.start_of(self.axis.pane_at(horizon_us))
        # Each move reads the whole table, so it waits until a fair share is due.
        if horizon_us <= self.notes.horizon_us + self._max_delay_us // 16:
            return
        if len(stale := self._stale.keys):  # A pane needs all its rows until it has been rebuilt.
            horizon_us = min(horizon_us, self.axis.start_of(pane_of(int(stale[0]))))
        if horizon_us > self.notes.horizon_us:
            self._findings.before_expiry(horizon_us)
            self._expiry.advance(horizon_us, delta.counts)

    def warnings(self, counts: Counts, inflow: Inflow) -> dict[str, str]:
        own = self._symptoms.warnings(counts, inflow, has_untimed_labels=self._untimed_us != NO_TIME)
        return super().warnings(counts, inflow) | own
