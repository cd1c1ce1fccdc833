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
    file: int = 0
    label_file: int = 0
    # It is only kept in case its twin's file is forgotten.
    is_repeat: bool = False
    is_forgotten: bool = False


@dataclass
class Label:
    record: Record
    # For one with no time, when it was read.
    time_us: int
    counter: str
    file: int = 0
    erases: bool = False

    @property
    def y(self):
        return None if self.record.is_void else self.record.y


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
        if scored.is_forgotten:
            return cls()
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


def _identity(record):
    return record.segment, record.time_us, "NaN" if record.flaw in ("null", "nan") else record.p, record.w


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
        # Of rows that are in none of the lists above.
        self._others = Counter()
        self.files, self.revised_ids = [], set()
        self._latest_us = LONG_AGO

    def count(self, side, indices, crowded, now_us, file=0):
        records = self.world.sides[side].records
        self.files += [file] if file and file not in self.files else []
        for index in indices:
            record = records[index]
            if record.flaw in UNPLACED:
                cause = record.flaw
            elif side == "labels":
                cause = record.flaw or self._add_label(record, now_us, file)
            elif index in crowded:
                cause = "too_many_segments"
            elif record.time_us < max(self.expired_us, self.first_pane * self.world.step_us):
                cause = "too_old"
            else:
                cause = self._add_scored(record, file)
            self.read[side][index] = cause

    def _pane_of(self, record):
        if self.world.axis == "rows":
            self._row_counts[record.segment] += 1
            return (self._row_counts[record.segment] - 1) // self.world.step_rows
        return record.time_us // self.world.step_us if self.world.axis == "time" else 0

    def _add_scored(self, record, file):
        kept = self.kept_predictions.get(record.id, ())
        if twins := [other for other in kept if _identity(other.record) == _identity(record)]:
            self._others["predictions.duplicates"] += 1
            if not any(twin.file in (0, file) for twin in twins):
                kept.append(Scored(record, twins[0].pane, file=file, is_repeat=True))
            return None
        scored = Scored(record, self._pane_of(record), None if self.world.is_join else record, file)
        self.scored.append(scored)
        self.newest_panes[record.segment] = max(self.newest_panes.get(record.segment, LONG_AGO), scored.pane)
        if self.world.is_join:
            self.kept_predictions[record.id].append(scored)
            self._match(record.id)
        return record.flaw

    def _reaches(self, label, time_us):
        return self.world.has_untimed_labels or abs(label.time_us - time_us) <= self.delay_us

    def _in_reach(self, labels, time_us):
        """Those that no withdrawal has erased, with the one that wins last."""
        start = max((number + 1 for number, label in enumerate(labels) if label.erases), default=0)
        near = [label for label in labels[start:] if self._reaches(label, time_us)]
        return sorted(near, key=lambda label: label.time_us)

    def _counter_of(self, label, earlier):
        """And the label that it repeats, if it has its very time."""
        rivals = self._in_reach(earlier, label.time_us)
        twins = [each for each in rivals if each.record.time_us == label.record.time_us]
        if twins and twins[-1].y == label.y:
            return "duplicates", twins[-1]
        if rivals and rivals[-1].y == label.y:
            return "duplicates", None
        return "withdrawals" if label.y is None else "corrections" if rivals else "waiting", None

    def _add_label(self, record, now_us, file):
        self._latest_us = max(self._latest_us, now_us)
        kept = self.kept_labels[record.id]
        label = Label(
            record, record.time_us or self._latest_us, "", file, record.is_void and not record.time_us
        )
        self.revised_ids |= {record.id} if record.is_void else set()
        if label.erases and not kept:
            self._others["labels.withdrawals"] += 1
            return
        if label.erases:
            label.time_us = max(each.time_us for each in kept)
            label.counter = "duplicates" if kept[-1].y is None else "withdrawals"
            twin = kept[-1] if kept[-1].erases else None
        else:
            label.counter, twin = self._counter_of(label, kept)
        if twin and twin.file in (0, file):
            self._others["labels.duplicates"] += 1
            return
        self.labels.append(label)
        kept.append(label)
        self._match(record.id)

    def _predictions(self, id_):
        return [each for each in self.kept_predictions[id_] if not each.is_repeat]

    def _match(self, id_):
        labels = self.kept_labels[id_]
        for prediction in self._predictions(id_):
            *_, best = None, *self._in_reach(labels, prediction.record.time_us)
            prediction.label = best.record if best and best.y is not None else None
            prediction.label_file = best.file if best else 0
            for label in labels:
                if label.counter == "waiting" and self._reaches(label, prediction.record.time_us):
                    label.counter = "matched"

    def has_expired(self, file):
        """Whether it is why an expired prediction counts, or has its label."""
        old = [
            each for each in self.scored if each.record.time_us < self.expired_us and not each.is_forgotten
        ]
        labelled = [
            each.label for each in old if each.label and each.label_file == file and not each.record.flaw
        ]
        others = {(label.record.id, label.y) for label in self.labels if label.file != file}
        return any(each.file == file for each in old) or any(
            (each.id, each.y) not in others for each in labelled
        )

    def forget(self, file):
        for id_ in {*self.kept_predictions, *self.kept_labels}:
            predictions, labels = self.kept_predictions[id_], self.kept_labels[id_]
            if any(each.file == file for each in (*predictions, *labels)):
                self.revised_ids.add(id_)
                self._forget_labels(id_, file)
                self._forget_predictions(id_, file)
                for number, label in enumerate(labels):
                    if label.counter in ("duplicates", "corrections"):
                        label.counter = self._counter_of(label, labels[:number])[0]
                self._match(id_)

    def _forget_labels(self, id_, file):
        """One whose prediction has expired stays."""
        times_us = [each.record.time_us for each in self._predictions(id_)]
        for label in self.kept_labels[id_]:
            is_spent = label.counter == "matched" and not any(self._reaches(label, each) for each in times_us)
            if label.file == file and not is_spent:
                label.counter = "forgotten"
        self.kept_labels[id_][:] = [each for each in self.kept_labels[id_] if each.counter != "forgotten"]

    def _forget_predictions(self, id_, file):
        kept, seen = self.kept_predictions[id_], set()
        for gone in [each for each in kept if each.file == file]:
            gone.is_forgotten = True
            self._others["predictions.duplicates"] -= gone.is_repeat
            self._others["predictions.forgotten"] += gone.is_repeat or not gone.record.flaw
            for label in () if gone.is_repeat else self.kept_labels[id_]:
                if label.counter == "matched" and self._reaches(label, gone.record.time_us):
                    label.counter = "waiting"
        kept[:] = [each for each in kept if not each.is_forgotten]
        for each in kept:
            if each.is_repeat and _identity(each.record) not in seen:
                each.is_repeat = False
                self.scored.append(each)
                self._others["predictions.duplicates"] -= 1
                self._others["predictions.forgotten"] += bool(each.record.flaw)
            seen.add(_identity(each.record))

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
        found = self._others + Counter(f"labels.{label.counter}" for label in self.labels)
        for side, causes in self.read.items():
            found[f"{side}.read"] = len(causes)
            found.update(f"{side}.rejected.{cause}" for cause in causes.values() if cause)
        for scored in self.scored:
            if not (scored.record.flaw or scored.is_forgotten):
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
