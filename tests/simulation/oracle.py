"""What docs/labels.md and docs/figures.md say that some records come to, a record at a time, in exact integers.

It shares no code with the product. It is told three things that the docs leave to the job: when rows expire, when panes
go, and which new segments find no room. promises.py holds those to their bounds.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tests.simulation.world import GRAIN, UNPLACED, Record

LONG_AGO = -(2**62)


@dataclass
class Scored:
    """A row or a prediction that has a place in a window."""

    record: Record
    pane: int
    # A row is its own.
    label: Record | None = None


@dataclass
class Label:
    record: Record
    # For one with no time, when it was read.
    time_us: int
    counter: str


class Sums(NamedTuple):
    predictions: int = 0
    skipped: int = 0
    n: int = 0
    w: int = 0
    wy: int = 0
    wyy: int = 0
    wee: int = 0

    @classmethod
    def of(cls, scored):
        if scored.record.flaw or not scored.label:
            return cls(1, int(bool(scored.record.flaw)))
        w, y, p = (int(value / GRAIN) for value in (scored.record.w, scored.label.y, scored.record.p))
        return cls(1, 0, 1, w, w * y, w * y * y, w * (y - p) ** 2)

    @classmethod
    def total(cls, parts):
        return cls(*map(sum, zip(*parts, strict=True)))

    def figures(self):
        """Each is one division of integers, which Python rounds correctly. None is undefined."""
        spread = self.w * self.wyy - self.wy**2
        usable = self.predictions - self.skipped
        return {
            "n": self.n,
            "skipped": self.skipped,
            "predictions": self.predictions,
            "coverage": self.n / usable if usable else None,
            "r2": (spread - self.w * self.wee) / spread if spread else None,
            "ss_res": self.wee * GRAIN**3,
            "target_mean": self.wy / self.w * GRAIN if self.w else None,
        }


class Oracle:
    def __init__(self, world):
        self.world, self.delay_us = world, world.delay_us
        self.expired_us = self.first_pane = LONG_AGO
        # By side: each record that was read, by index, with the cause if it was rejected.
        self.read = {side: {} for side in world.sides}
        self.scored, self.labels = [], []
        # By id.
        self.kept_predictions, self.kept_labels = defaultdict(list), defaultdict(list)
        # By segment.
        self.newest_panes, self._row_counts = {}, Counter()
        self._duplicates = Counter()
        self._latest_us = LONG_AGO

    def count(self, side, indices, crowded, now_us):
        records = self.world.sides[side].records
        for index in indices:
            record = records[index]
            if record.flaw in UNPLACED:
                cause = record.flaw
            elif side == "labels":
                cause = record.flaw or self._add_label(record, now_us)
            elif index in crowded:
                cause = "too_many_segments"
            elif record.time_us < max(self.expired_us, self.first_pane * self.world.step_us):
                cause = "too_old"
            else:
                cause = self._add_scored(record)
            self.read[side][index] = cause

    def _pane_of(self, record):
        if self.world.axis == "rows":
            self._row_counts[record.segment] += 1
            return (self._row_counts[record.segment] - 1) // self.world.step_rows
        return record.time_us // self.world.step_us if self.world.axis == "time" else 0

    def _add_scored(self, record):
        def identity(each):
            return each.segment, each.time_us, "NaN" if each.flaw in ("null", "nan") else each.p, each.w

        if any(
            identity(other.record) == identity(record) for other in self.kept_predictions.get(record.id, ())
        ):
            self._duplicates["predictions.duplicates"] += 1
            return None
        scored = Scored(record, self._pane_of(record), None if self.world.is_join else record)
        self.scored.append(scored)
        self.newest_panes[record.segment] = max(self.newest_panes.get(record.segment, LONG_AGO), scored.pane)
        if self.world.is_join:
            self.kept_predictions[record.id].append(scored)
            self._match(record.id)
        return record.flaw

    def _in_reach(self, id_, time_us):
        """The id's labels, with the one that wins last."""
        labels = self.kept_labels[id_]
        if self.world.has_untimed_labels:
            return labels
        near = [label for label in labels if abs(label.time_us - time_us) <= self.delay_us]
        return sorted(near, key=lambda label: label.time_us)

    def _add_label(self, record, now_us):
        self._latest_us = max(self._latest_us, now_us)
        rivals = self._in_reach(record.id, record.time_us)
        twins = [label for label in rivals if label.record.time_us == record.time_us]
        if twins and twins[-1].record.y == record.y:
            self._duplicates["labels.duplicates"] += 1
            return
        counter = (
            "waiting" if not rivals else "duplicates" if rivals[-1].record.y == record.y else "corrections"
        )
        label = Label(record, record.time_us or self._latest_us, counter)
        self.labels.append(label)
        self.kept_labels[record.id].append(label)
        self._match(record.id)

    def _match(self, id_):
        for prediction in self.kept_predictions[id_]:
            for label in self._in_reach(id_, prediction.record.time_us):
                prediction.label = label.record
                label.counter = "matched" if label.counter == "waiting" else label.counter

    def raise_delay(self, delay_us):
        self.delay_us = delay_us
        for id_ in self.kept_predictions:
            self._match(id_)

    def expire(self, horizon_us):
        """Predictions before it go, and labels that no later one could use."""
        self.expired_us = horizon_us
        for predictions in self.kept_predictions.values():
            predictions[:] = [each for each in predictions if each.record.time_us >= horizon_us]
        is_untimed = self.world.has_untimed_labels
        oldest_us = horizon_us if is_untimed else horizon_us - self.delay_us
        for id_, labels in self.kept_labels.items():
            if not (is_untimed and self.kept_predictions[id_]):
                for label in labels:
                    if label.time_us < oldest_us and label.counter == "waiting":
                        label.counter = "orphans"
                labels[:] = [label for label in labels if label.time_us >= oldest_us]

    def prune(self, first_pane):
        self.first_pane = first_pane

    @property
    def kept_rows(self):
        return sum(map(len, [*self.kept_predictions.values(), *self.kept_labels.values()]))

    @property
    def live_segments(self):
        return {segment for segment, pane in self.newest_panes.items() if pane >= self.first_pane}

    def counters(self):
        """Those that are not zero."""
        found = self._duplicates + Counter(f"labels.{label.counter}" for label in self.labels)
        for side, causes in self.read.items():
            found[f"{side}.read"] = len(causes)
            found.update(f"{side}.rejected.{cause}" for cause in causes.values() if cause)
        for scored in self.scored:
            if not scored.record.flaw:
                unpaired = "expired" if scored.record.time_us < self.expired_us else "waiting"
                outcome = "paired" if scored.label else unpaired
                found[f"predictions.{outcome}" if self.world.is_join else "rows.counted"] += 1
        return dict(+found)

    def windows(self, *, begun_by_us=None, starting_before=-LONG_AGO):
        """Those that are whole, and end no later than their segment's newest pane, by segment and last pane."""
        length = self.world.length
        is_timed = begun_by_us is not None and self.world.axis == "time"
        now_pane = begun_by_us // self.world.step_us if is_timed else -LONG_AGO
        members, newest = defaultdict(list), defaultdict(lambda: LONG_AGO)
        for scored in self.scored:
            segment = scored.record.segment
            if scored.pane <= now_pane:
                newest[segment] = max(newest[segment], scored.pane)
            firsts = range(
                max(scored.pane - length + 1, self.first_pane), min(scored.pane + 1, starting_before)
            )
            sums = firsts and Sums.of(scored)
            for first in firsts:
                members[segment, first + length - 1].append(sums)
        return {
            key: Sums.total(parts).figures() for key, parts in members.items() if key[1] <= newest[key[0]]
        }
