"""From batches to deltas. It is handed the time, and changes nothing but itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from r2stream.errors import InputError
from r2stream.io.batch import BATCH_ROWS, Batch, Spelling, TableReader
from r2stream.io.connectors import Replaced, Source
from r2stream.jit import Ints
from r2stream.jit.threads import map_in_order
from r2stream.rows.counts import LABELS, ROWS, Counts, rejected_name
from r2stream.rows.delta import Delta, Reading
from r2stream.rows.fields import Fields, Rows, unusable
from r2stream.rows.progress import WITNESSES, Inflow, Progress
from r2stream.rows.rejects import TOO_MANY_SEGMENTS, Rejected
from r2stream.rows.sample import Sample
from r2stream.rows.sampler import Sampler
from r2stream.rows.segments import NO_ROOM, Segments
from r2stream.rows.waiting import Waiting
from r2stream.settings import EVERY_OTHER, OUTPUT, Settings
from r2stream.stats.grouping import reduce_predictors
from r2stream.stats.keys import MAX_PANE
from r2stream.stats.panes import Panes, combine
from r2stream.stats.state import comparisons_of
from r2stream.stats.values import NO_TICKS, Values
from r2stream.text.durations import HOUR_US
from r2stream.text.times import MAX_TIME_US, NO_TIME

# Rejecting new segments stays a trouble this long after the last, so that a slow trickle of them does not flap.
_CROWDED_US = HOUR_US
_SAMPLE_ROWS = 4096


@dataclass
class Prepared:
    """A batch after all the work that needs no shared state."""

    fields: Fields
    rows: Rows
    # That of the segments' numbers in `rows`.
    epoch: int
    # Whether results should give segments back in these rows' types, as they do for a table in Python.
    is_typed: bool
    # Of labels: how far the predictions had been read when they were fetched, which may be long before they count.
    fetched_at_us: int
    # None where that depends on earlier batches: in a join, and in windows of rows.
    panes: Panes | None = None
    skipped: list[Rejected] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    # Of a join's predictions.
    waiting: Waiting | None = None

    @property
    def is_crowded(self) -> bool:
        return any(rejected.cause == TOO_MANY_SEGMENTS for rejected in self.rows.rejected)


class Reducer:
    """For rows that hold both values. `Join` adds what two sides need. One thread calls all but `prepare`."""

    sides: tuple[str, ...] = (ROWS,)
    # Whether the last commit left work that the next should follow up at once.
    has_put_off_chores = False
    # Whether states note when their rows came, which only an interval needs.
    keeps_order = True

    def __init__(
        self, settings: Settings, segments: Segments, notes: Reading | None, *, keeps_samples: bool
    ) -> None:
        self.settings, self.segments, self.axis = settings, segments, settings.axis
        self.notes = notes or Reading()
        self._sampler = Sampler(settings, self.notes.seen_features) if keeps_samples else None
        self._features = self._sampler.features if self._sampler else None
        self.progress = {
            side: Progress(self.notes.lanes.setdefault(side, {}), was_held=side in self.notes.held_sides)
            for side in self.sides
        }
        self._row_counts = np.frombuffer(self.notes.row_counts, "<i8").astype(np.int64)
        self._causes_met: set[str] = set()
        self._has_described = False
        # A verdict must know which rows are neighbours, and with no time only their order tells.
        self._numbers_rows = self.axis.in_rows or (settings.compares and not settings.time)

    def fields(self, side: str, *, is_timed: bool = False) -> Fields:
        fields = Fields(self.settings, side, self.segments, is_timed=is_timed)
        if self._features and side != LABELS:
            names = dict.fromkeys((*fields.wanted.names, *self._features.names))
            members = fields.wanted.members + self._features.members
            fields.wanted = fields.wanted._replace(names=tuple(names), members=members)
        return fields

    def unsegmented_fields(self, side: str, *, is_timed: bool = False, with_ids: bool = True) -> Fields:
        """For a look at rows that gives out no segment numbers."""
        by = (OUTPUT,) if self.settings.output_names else ()
        segments = Segments(by, len(self.settings.outputs) + 1)
        settings = self.settings if with_ids else replace(self.settings, id=(), label_id=())
        return Fields(
            replace(settings, by=by, y_pred=settings.y_pred[:1], baseline=None),
            side,
            segments,
            is_timed=is_timed,
        )

    def prepare(
        self, fields: Fields, batch: Batch, *, is_typed: bool = False, may_overflow: bool = True
    ) -> Prepared:
        """With `may_overflow`, or beside another thread, the result must go through `make_room`."""
        epoch = self.segments.epoch
        fetched_at_us = self.progress[self.sides[0]].furthest_us if fields.side == LABELS else NO_TIME
        rows = fields.pick(batch, may_overflow=may_overflow)
        prepared = Prepared(fields, rows, epoch, is_typed, fetched_at_us)
        if fields.side == ROWS and not self._numbers_rows:
            self._reduce(prepared)
        return prepared

    def prepare_table(
        self, fields: Fields, data: Any, spelling: Spelling, *, may_overflow: bool = True
    ) -> Iterator[Prepared]:
        prepare = partial(self.prepare, fields, is_typed=True, may_overflow=may_overflow)
        try:
            reader = TableReader(data, fields.wanted, spelling)
            # The first rows go alone: they settle how times are spelt, and show how well rows reduce.
            if probe := reader.probe():
                yield (first := prepare(probe))
                # Rows spread thinly over many panes need large batches to share their states.
                is_thin = first.panes is not None and len(first.panes.keys) > probe.size // 16
                yield from map_in_order(prepare, reader.rest(BATCH_ROWS * (10 if is_thin else 1)))
        except pa.ArrowException as error:
            raise InputError(f"the batch cannot be read as Arrow: {error}") from None

    def _again(self, prepared: Prepared, *, may_overflow: bool = True) -> Prepared:
        batch, is_typed = prepared.rows.batch, prepared.is_typed
        again = self.prepare(prepared.fields, batch, is_typed=is_typed, may_overflow=may_overflow)
        return replace(again, fetched_at_us=prepared.fetched_at_us)

    def refreshed(self, batches: list[Prepared]) -> list[Prepared]:
        """Prepared again, where segments have been freed since."""
        return [each if each.epoch == self.segments.epoch else self._again(each) for each in batches]

    def make_room(
        self, batches: list[Prepared], used: Callable[[], Ints], *, may_overflow: bool
    ) -> list[Prepared]:
        """The same batches, ready to count. At the limit on segments, all but those `used` give way."""
        batches = self.refreshed(batches)
        if not any(prepared.is_crowded for prepared in batches):
            return batches
        with self.segments.lock:  # Or later batches could take the room.
            self.segments.free_all_but(used())
            return [
                self._again(each, may_overflow=False) if each.is_crowded and not may_overflow else each
                for each in self.refreshed(batches)
            ]

    def _reduce(self, prepared: Prepared) -> Panes:
        rows = prepared.rows
        if self._numbers_rows:
            new_segments = max(len(self.segments) - len(self._row_counts), 0)
            self._row_counts = np.pad(self._row_counts, (0, new_segments))
            counters = rows.segments if self.axis.in_rows else np.zeros_like(rows.segments)
            ticks = self.axis.number_rows(counters, self._row_counts)
            panes = self.axis.panes_of(ticks)
        else:
            ticks = NO_TICKS if rows.times is None else rows.times
            panes = self.axis.panes_of(rows.times_or_zero)
        values = rows.values._replace(t=ticks) if self.keeps_order else rows.values
        prepared.panes = reduce_predictors(
            panes, rows.segments, values, rows.later, self.segments.of_later_predictors
        )
        has_skipped = prepared.panes.states["n"].sum() < len(panes) * (1 + len(rows.later))
        each = rows.by_predictor(self.segments) if has_skipped or self._sampler else []
        prepared.skipped = [rejected for own in each for rejected in unusable(own)[1]] if has_skipped else []
        if self._sampler:
            prepared.samples = [
                sample for own in each for sample in self._sampler.of_rows(own, prepared.fields, panes, ticks)
            ]
        return prepared.panes

    def _note_compared(self, values: Values) -> None:
        if len(values.b) and not self.notes.has_compared:
            self.notes.has_compared = bool((np.isfinite(values.b + values.p) & (values.b != values.p)).any())

    def count(self, prepared: Prepared, horizon: int, now_us: int) -> Delta:
        """Batches of one source must come in order. Panes before `horizon` were pruned, and take no more rows."""
        side, delta = prepared.fields.side, Delta(rejects=prepared.rows.rejected)
        delta.counts[side].read = prepared.rows.selected
        self._has_described |= side != LABELS and prepared.rows.values.size > 0
        if prepared.is_typed:
            self.segments.note_types(prepared.rows.types)
        if self.settings.id or self.settings.retain:
            self._observe(self._with_crowded(prepared), side, now_us)
        pruned_us = self.axis.start_of(horizon) if horizon > -MAX_PANE else NO_TIME
        self._drop_before(max(pruned_us, self.expired_us), prepared)
        self._add(prepared, delta, now_us)
        for rejected in delta.rejects:
            name = rejected_name(side, rejected.cause)
            delta.counts[side].reject(rejected.cause, len(rejected.records))
            examples = rejected.examples(is_first=name not in self._causes_met)
            delta.examples.setdefault(name, []).extend(examples)
            self._causes_met.add(name)
        if TOO_MANY_SEGMENTS in delta.counts[side].rejected:
            self.notes.crowded = (self.settings.max_segments, now_us + _CROWDED_US)
        return delta

    def _add(self, prepared: Prepared, delta: Delta, _now_us: int) -> None:
        delta.panes.append(prepared.panes or self._reduce(prepared))
        values, later = prepared.rows.values, prepared.rows.later
        for p in (values.p, *later) if self.settings.compares and not self.notes.has_compared else ():
            self._note_compared(Values(values.y, p, b=values.b if len(values.b) else values.p))
        delta.samples += prepared.samples
        delta.rejects += prepared.skipped
        skipped = sum(len(each.records) for each in prepared.skipped)
        delta.counts[ROWS].counted = (1 + len(later)) * values.size - skipped

    def _with_crowded(self, prepared: Prepared) -> Rows:
        """Rows that found no room still move time on, or nothing would ever expire or make room for them."""
        if not prepared.is_crowded:
            return prepared.rows
        return self.unsegmented_fields(prepared.fields.side).pick(prepared.rows.batch)

    def reach_start_of(self, batches: list[Prepared], now_us: int) -> None:
        """Move time on to their earliest row, which takes nothing from them if they are refused and sent again."""
        times = [self._with_crowded(prepared).times for prepared in batches]
        earliest = [int(each.min()) for each in times if each is not None and len(each)]
        if earliest:
            self.progress[batches[0].fields.side].observe("", np.full(WITNESSES, min(earliest)), now_us)

    def _observe(self, rows: Rows, side: str, now_us: int) -> None:
        if rows.times is None:
            return
        start = 0
        for lane, end in rows.batch.lanes or [("", rows.batch.size)]:
            stop = end if rows.records is None else int(rows.records.searchsorted(end))
            self.progress[side].observe(lane, rows.times[start:stop], now_us)
            start = stop

    @staticmethod
    def _drop_before(oldest_us: int, prepared: Prepared) -> None:
        rows = prepared.rows
        if prepared.fields.side == LABELS or rows.times is None or oldest_us <= -MAX_TIME_US:
            return
        if rows.times.min(initial=oldest_us) < oldest_us:
            too_old = rows.times < oldest_us
            records = rows.records_of(too_old.nonzero()[0]).repeat(1 + len(rows.later))
            rows.rejected.append(Rejected("too_old", rows.batch, records))
            prepared.rows, prepared.panes = rows.only(~too_old), None

    def adopt(self, delta: Delta, used: Callable[[], Ints], now_us: int) -> Delta:
        """Another reducer's whole work, under this one's segment numbers."""
        assert delta.naming
        names, panes = list(delta.naming.names.values()), combine(delta.panes)
        numbers = self.segments.number(names, may_overflow=True)
        if NO_ROOM in numbers and self.segments.free_all_but(used()):
            numbers = self.segments.number(names, may_overflow=True)
        if rows := int(panes.states["n"].sum()):  # The rows are gone, and their panes stand for their times.
            sample = panes.states["n"].cumsum().searchsorted(np.linspace(1, rows, min(rows, _SAMPLE_ROWS)))
            self.progress[ROWS].observe("", self.axis.starts_of(panes.panes[sample]), now_us)
        if self.settings.compares and len(panes.keys):
            self.notes.has_compared |= bool(comparisons_of(panes.states)["n"].any())
        adopted = delta.renumbered(numbers)
        crowded = int(panes.states["n"][numbers[panes.segments] == NO_ROOM].sum())
        adopted.counts[ROWS].counted -= crowded
        adopted.counts[ROWS].reject(TOO_MANY_SEGMENTS, crowded)
        if adopted.counts[ROWS].rejected[TOO_MANY_SEGMENTS]:
            self.notes.crowded = (self.settings.max_segments, now_us + _CROWDED_US)
        return adopted

    def resume(self) -> Iterator[Delta]:
        """What settings that have changed since the last run do to the stored rows, a step at a time."""
        return iter(())

    def expect(self, _side: str, _source: Source, _home: str | None) -> None:
        """It is about to be read, into a state file in the folder `home`."""

    def hear(self, _side: str, _source: Source) -> None:
        """It has brought records."""

    def replace(self, _side: str, _replaced: Replaced) -> Iterator[Delta]:
        """What a new version of a file takes back of the old one, a step at a time."""
        return iter(())

    def settle(self) -> Delta:
        """The delta that closes a commit."""
        self.notes.held_sides = [side for side, progress in self.progress.items() if progress.is_held]
        self.notes.row_counts = self._row_counts.astype("<i8").tobytes()
        return Delta(naming=self.segments.take_unsaved(), reading=self.notes)

    def spill(self) -> Delta:
        """The delta that closes a commit in the midst of some steps, which only frees memory."""
        return self.settle()

    @property
    def is_full(self) -> bool:
        """Whether it holds rows in memory that a commit would put on disk."""
        return False

    @property
    def has_chores(self) -> bool:
        """Whether further commits would change anything, with no more rows."""
        return False

    @property
    def expired_us(self) -> int:
        """Rows before this can no longer be counted."""
        return NO_TIME

    def prunable(self) -> int:
        """The pane before which `retain` wants nothing kept."""
        retain_us, reached_us = self.settings.duration_us("retain"), self.progress[self.sides[0]].reached_us
        return self.axis.pane_at(reached_us - retain_us) if retain_us and reached_us != NO_TIME else -MAX_PANE

    def is_ahead(self, _side: str) -> bool:
        """Whether it should let another side's backlog go first."""
        return False

    @property
    def has_rows_due(self) -> bool:
        """Whether a commit may free kept rows."""
        return False

    def troubles(self, now_us: int) -> dict[str, str]:
        limit, until_us = self.notes.crowded
        if limit != self.settings.max_segments or now_us >= until_us:
            return {}
        return {
            "rows of new segments": f"there are {limit:,} segments, so rows of new ones are rejected. "
            "Raise --max-segments, free old ones with --retain, or leave a field out of --by"
        }

    def warnings(self, counts: Counts, inflow: Inflow) -> dict[str, str]:
        """What is amiss with the input now, by name."""
        scored, found = counts[self.sides[0]].counted + counts[self.sides[0]].paired, {}
        if self.settings.compares and scored and not self.notes.has_compared:
            found["nothing_compared"] = self._nothing_compared()
        if self._features and self._has_described and (unseen := self._features.unseen):
            which = "another plain field" if unseen == [EVERY_OTHER] else f'a plain value for "{unseen[0]}"'
            found["no_feature"] = f"no row has had {which}. Check --explain-by, which takes no lists"
        return found

    def _nothing_compared(self) -> str:
        given = f"--baseline {self.settings.baseline}" if self.settings.baseline else "each --y-pred"
        given += ", and that the two models' records agree in --by" * self.settings.is_shadowed
        return f"no row has had a baseline that differs from its prediction. Check {given}"
