"""All that a seed decides beforehand: the settings, every record and its arrival, and what goes wrong when."""

import math
from dataclasses import dataclass, field, replace
from random import Random

from tests.simulation.clock import SECOND_US
from tests.simulation.sources import Mishap

MINUTE_US = 60 * SECOND_US
HOUR_US = 60 * MINUTE_US
DAY_US = 24 * HOUR_US
YEAR_US = 365 * DAY_US
# In the past, since a time that is far beyond the real clock may be read as a mistake.
START_US = 1_600_000_000 * SECOND_US
_BAD_VALUES = {"null": None, "nan": math.nan, "infinite": -math.inf, "too_large": 1e60}
_BAD_WEIGHTS = {"bad_weight": -1.0, "zero_weight": 0.0}
# Records that have no place in any window.
UNPLACED = ("malformed", "no_id", "bad_time")
# Values are whole numbers of this, so that the oracle's sums are exact.
GRAIN = 1 / 1024
_CALM_STOPS = 3


@dataclass
class Record:
    arrival_us: int
    lane: int
    time_us: int | None
    id: int | None = None
    segment: str | None = None
    y: float | None = 0.0
    p: float | None = 0.0
    w: float = 1.0
    # The cause for which it must be rejected.
    flaw: str | None = None
    # Its time is years off, and says nothing of how far its stream has come.
    is_wild: bool = False
    # Of a label: it is a withdrawal.
    is_void: bool = False


@dataclass
class Side:
    # How far each lane's times are ahead of their arrival.
    skews_us: list[int]
    records: list[Record] = field(default_factory=list)
    mishaps: list[Mishap] = field(default_factory=list)
    tells_floor: bool = False
    # The time of the first rows of the calm.
    calm_us: int = 0

    def gone_by(self, true_us):
        return {each.lane for each in self.mishaps if each.kind == "is gone" and each.from_us <= true_us}


def _text(duration_us):
    return f"{duration_us // SECOND_US}s"


class World:
    """It ends with a calm: a few stops with orderly rows and no faults, after which all that is due must be done."""

    def __init__(self, seed):
        self.seed, self._random = seed, Random(f"world {seed}")
        self._choose_settings()
        self._choose_times()
        self._first = self._side()
        self.sides = {"rows": self._first}
        if self.is_join:
            self.sides = {"predictions": self._first, "labels": self._side()}
        self._write_stream()
        self._write_calm()
        for side in self.sides.values():
            side.records.sort(key=lambda record: record.arrival_us)
        self._spoil_records()
        self._write_withdrawals()
        self._choose_mishaps()

    def _chance(self, share):
        return self._random.random() < share

    def _up_to(self, most_us):
        return int(self._random.random() * most_us)

    def _choose_settings(self):
        choice = self._random.choice
        self.is_join = self._chance(0.65)
        self.has_untimed_labels = self.is_join and self._chance(0.35)
        self.axis = "time" if self._chance(0.92) else choice(["none"] if self.is_join else ["none", "rows"])
        self.step_us = choice([MINUTE_US, 10 * MINUTE_US, HOUR_US, 6 * HOUR_US, DAY_US, DAY_US])
        self.step_rows = choice([1, 5, 20])
        self.length = choice([1, 1, 1, 2, 3, 3, 6, 20]) if self.axis != "none" else 1
        self.delay_us = int(self.step_us * choice([0.5, 1, 2.5, 7, 14])) if self.is_join else 0
        self.raised_delay_us = self.delay_us * (choice([2, 3]) if self._chance(0.25) else 1)
        self.retain_us = 0
        if self.axis == "time" and self._chance(0.5 if self.is_join else 0.8):
            self.retain_us = self.step_us * (self.length + choice([0, 1, 5])) + self.raised_delay_us
        self.is_weighted = self._chance(0.3)
        self.segments_at_once = choice([0, 1, 2, 3])
        self.generations = choice([1, 1, 4, 12])
        self.max_segments = None
        if self.segments_at_once and self.generations > 1 and self._chance(0.6):
            self.max_segments = self.segments_at_once * choice([1, 2, 4])
        self.is_browsable = self._chance(0.5)
        self._offset = choice([0, 0, 100, 1e9])

    def settings(self, delay_us):
        given = {"time": "ts", "max_segments": self.max_segments}
        if self.axis == "time":
            given |= {"window": _text(self.step_us * self.length), "step": _text(self.step_us)}
        if self.axis == "rows":
            given |= {"window": self.step_rows * self.length, "step": self.step_rows}
        if self.is_join:
            given |= {
                "id": "id",
                "label_delete": "void=true",
                "max_delay": _text(delay_us),
                "label_time": not self.has_untimed_labels and "ts",
            }
        given |= {
            "retain": self.retain_us and _text(self.retain_us),
            "weight": self.is_weighted and "w",
            "by": self.segments_at_once and "model",
            "explain_by": self.is_browsable and self.piece_rows == 30 and "y_pred",
        }
        return {name: value for name, value in given.items() if value}

    def _choose_times(self):
        self.size = 4 if self._chance(0.03) else 1
        memory_us = max(self.retain_us, self.raised_delay_us, self.length * self.step_us) + self.step_us
        self._span_us = int(memory_us * self._random.uniform(3, 7)) * self.size
        self.start_us = START_US + self._up_to(YEAR_US)
        self.calm_us = self.start_us + self._span_us
        # How far out of order a side may be.
        self.disorder_us = self.delay_us // 10 if self.is_join else self.retain_us or self.step_us
        # A replay, whose times are long past.
        self._age_us = 2 * YEAR_US if self._chance(0.15) else 0
        self._forecast_us = self._random.choice([0, 0, 0, 0, SECOND_US, self.step_us, 3 * memory_us])
        backlog_us = self._up_to(self._span_us) if self._chance(0.3) else 0
        stops = [self._moment(backlog_us) for _ in range(self._random.randint(4, 9) * self.size)]
        # Times ahead have to keep pace with the clock for an hour.
        pause_us = 2 * HOUR_US
        self.calm_stops_us = [self.calm_us + (1 + stop) * pause_us for stop in range(_CALM_STOPS)]
        self.stops_us = [self.start_us + backlog_us, *sorted(stops), self.calm_us, *self.calm_stops_us]
        self.piece_rows = self._random.choice([12, 30, 30, 100])

    def _moment(self, after_us=0):
        return self.start_us + after_us + self._up_to(self._span_us - after_us)

    def _period(self):
        from_us = self._moment()
        return from_us, min(from_us + self._up_to(self._span_us * 0.7), self.calm_us)

    def _side(self):
        is_first = not hasattr(self, "_first")
        shared_us = self._forecast_us if is_first or self._chance(0.3) else 0
        # One pipeline may be slower than the other, which is how labels come first.
        shared_us -= self._age_us + (self._up_to(2 * self.delay_us) if self._chance(0.2) else 0)
        slight_us, gross_us = self.disorder_us // 5, 20 * self.disorder_us
        skews = [0, 0, 0, 0, 0, slight_us, slight_us, -slight_us, -slight_us, gross_us, -gross_us]
        others = self._random.choices(skews, k=self._random.choice([0, 1, 1, 2, 3]))
        return Side([shared_us + skew_us for skew_us in (0, *others)], tells_floor=self._chance(0.15))

    def _value(self, around, spread):
        return around + round(self._random.gauss(0, spread) / GRAIN) * GRAIN

    def _scored(self, number, arrival_us, lane, time_us):
        generation = min(
            (arrival_us - self.start_us) * self.generations // self._span_us, self.generations - 1
        )
        if self._chance(0.03):  # An old model comes back.
            generation = self._random.randint(0, max(generation, 0))
        segment = None
        if self.segments_at_once:
            segment = f"v{generation}-{self._random.randrange(self.segments_at_once)}"
        y = self._value(self._offset, 10)
        w = self._random.choice([0.25, 1.0, 3.0, 1000.0]) if self.is_weighted else 1.0
        return Record(arrival_us, lane, time_us, number, segment, y, self._value(y, 3), w)

    def _lateness_us(self):
        return self._up_to(30 * self.disorder_us if self._chance(0.03) else self.disorder_us // 2)

    def _write_stream(self):
        first = self._first
        # Lanes begin late and fall idle. The first stays.
        lives = [
            self._period() if lane and self._chance(0.3) else (0, 2**62)
            for lane in range(len(first.skews_us))
        ]
        pause = self._period() if self._chance(0.15) else (0, 0)
        self._lead_share = self._random.choice([0, 0.1, 0.1, 1])
        self._answer_share = self._random.choice([0.5, 0.9, 0.9, 1])
        self.lead_us = self.delay_us // 3 if self._lead_share else 0
        for number in range(self._random.randint(60, 160) * self.size):
            written_us = self._moment()
            if pause[0] <= written_us < pause[1]:
                continue
            lane = self._random.choice(
                [lane for lane, life in enumerate(lives) if life[0] <= written_us < life[1]]
            )
            time_us = written_us + first.skews_us[lane]
            if self._chance(0.1) and self.step_us < self.disorder_us:
                time_us -= time_us % self.step_us
            record = self._scored(number, written_us + self._lateness_us(), lane, time_us)
            first.records.append(record)
            if self.is_join:
                self._write_kin(record)
        for side in self.sides.values():
            side.records = [record for record in side.records if record.arrival_us < self.calm_us]

    def _write_kin(self, prediction):
        """Its repeats and rivals, and its labels."""
        if self._chance(0.06):
            later_us = prediction.arrival_us + self._lateness_us()
            self._first.records.append(replace(prediction, arrival_us=later_us))
        if self._chance(0.1):
            rival = self._scored(prediction.id, prediction.arrival_us, prediction.lane, prediction.time_us)
            self._first.records.append(rival)
        if not self._chance(self._answer_share):
            return
        id_ = prediction.id if self._chance(0.96) else -prediction.id - 1
        label = self._label(prediction, id_, prediction.y)
        labels = self.sides["labels"].records
        labels.append(label)
        while self._chance(0.15):
            y = label.y if self._chance(0.4) else self._value(prediction.y, 5)
            again = replace(label, y=y, arrival_us=label.arrival_us + self._lateness_us())
            labels.append(again if self._chance(0.5) else self._label(prediction, id_, y))

    def _label(self, prediction, id_, y):
        skews_us, delay_us = self.sides["labels"].skews_us, self.delay_us
        lane = self._random.randrange(len(skews_us))
        gap_us = -self._up_to(self.lead_us) if self._chance(self._lead_share) else self._up_to(delay_us)
        if self.has_untimed_labels:
            gap_us = self._up_to(4 * delay_us) if self._chance(0.05) else gap_us
            return Record(prediction.arrival_us + gap_us, lane, None, id_, y=y)
        if self._chance(0.2):
            edges = [delay_us, delay_us + 1, -delay_us, -delay_us - 1, self.raised_delay_us]
            gap_us = self._random.choice([*edges, self._up_to(4 * delay_us)])
        time_us = prediction.time_us + gap_us
        return Record(time_us - skews_us[lane] + self._lateness_us(), lane, time_us, id_, y=y)

    def _write_calm(self):
        for side in self.sides.values():
            side.calm_us = self.calm_stops_us[0] + side.skews_us[0]
        for number, stop_us in enumerate(self.calm_stops_us * 4, 10**6):
            record = self._scored(number, stop_us, 0, stop_us + self._first.skews_us[0])
            self._first.records.append(record)
            if labels := self.sides.get("labels"):
                time_us = None if self.has_untimed_labels else stop_us + labels.skews_us[0]
                labels.records.append(Record(stop_us, 0, time_us, number, y=record.y))

    def _write_withdrawals(self):
        """Some follow their label in its lane, with a time or without. Others come as they may."""
        random, labels = Random(f"withdrawals {self.seed}"), self.sides.get("labels", Side([])).records
        # Whether pieces are as files, which can be forgotten.
        self.has_files = self.is_join and random.random() < 0.5
        share = random.choice([0, 0.05, 0.3])
        for label in [each for each in labels if not each.flaw and random.random() < share]:
            later_us = int(random.random() * random.choice([0.1, 1, 3]) * self.disorder_us)
            time_us = label.time_us and random.choice([None, label.time_us, label.time_us + later_us])
            y = random.choice([None, label.y])
            void = replace(label, arrival_us=label.arrival_us + later_us, time_us=time_us, y=y, is_void=True)
            again = replace(label, arrival_us=void.arrival_us + 1)
            fresh = random.choice([[void], [void], [void, replace(void)], [void, again]])
            labels += fresh if again.arrival_us < self.calm_us else []
        labels.sort(key=lambda record: record.arrival_us)

    def _spoil_records(self):
        for name, side in self.sides.items():
            # A stream that opens with nothing usable is refused, which other tests hold.
            firsts = {record.lane: record for record in reversed(side.records)}
            open_to_harm = [
                each
                for each in side.records
                if each.arrival_us < self.calm_us and each is not firsts[each.lane]
            ]
            share = self._random.choice([0, 0.03, 0.15])
            for record in open_to_harm:
                if self._chance(share):
                    self._spoil(record, name)
            timed = [record for record in open_to_harm if record.time_us]
            if timed and self._chance(0.35):
                self._make_wild(timed)

    def _spoil(self, record, side):
        flaws = ["malformed", *_BAD_VALUES]
        flaws += ["no_id"] * self.is_join + ["bad_time"] * bool(record.time_us)
        flaws += list(_BAD_WEIGHTS) if self.is_weighted and side != "labels" else []
        record.flaw = flaw = self._random.choice(flaws)
        if flaw in _BAD_VALUES:
            is_y = side == "labels" or (side == "rows" and self._chance(0.5))
            setattr(record, "y" if is_y else "p", _BAD_VALUES[flaw])
        record.w = _BAD_WEIGHTS.get(flaw, record.w)
        record.id = None if flaw == "no_id" else record.id
        record.time_us = None if flaw == "bad_time" else record.time_us

    def _make_wild(self, records):
        """A few strays, and perhaps a burst from one producer whose clock has jumped, and stands or ticks."""
        wild = self._random.sample(records, min(self._random.randint(1, 3), len(records)))
        for record in wild:
            record.time_us += self._random.choice([-20, 30, 70]) * YEAR_US
        if self._chance(0.5):
            start = self._random.randrange(len(records))
            burst = [each for each in records[start:] if each.lane == records[start].lane][:8]
            for number, record in enumerate(burst):
                record.time_us = self.start_us + 50 * YEAR_US + number
            wild += burst
        # Its own dice, so that the rest of a seed's world is the same with and without it.
        random = Random(f"ticking {self.seed} {len(records)}")
        if random.random() < 0.5:
            start = random.randrange(len(records))
            ahead_us = random.choice([5, 10, 40]) * YEAR_US
            for record in [each for each in records[start:] if each.lane == records[start].lane][:40]:
                if record.time_us and not any(record is each for each in wild):
                    record.time_us += ahead_us
                    wild.append(record)
        for record in wild:
            record.is_wild = True

    def _choose_mishaps(self):
        for side in self.sides.values():
            for _ in range(self._random.choice([0, 1, 1, 2, 3])):
                lane = self._random.randrange(len(side.skews_us))
                kind = self._random.choice(["lags", "stalls", "is silent", "is gone" if lane else "stalls"])
                from_us, until_us = self._period()
                until_us = 2**62 if kind == "is gone" else until_us
                side.mishaps.append(Mishap(kind, lane, from_us, until_us, self._up_to(self._span_us // 2)))
        self.outages = [self._period() for _ in range(self._random.choice([0, 0, 1, 2]))]
        self.raised_at_us = self._moment()
        self._clock_steps = []
        if self._chance(0.2):
            most_us = self._random.choice([SECOND_US, self.step_us, 3 * self.step_us + self.delay_us])
            self._clock_steps = sorted((self._moment(), self._up_to(2 * most_us) - most_us) for _ in range(3))
        self.least_error_us = min([0, *(error_us for _, error_us in self._clock_steps)])

    def clock_error_us(self, true_us):
        """The host's own clock is set forward and back."""
        return next((error_us for at_us, error_us in reversed(self._clock_steps) if at_us <= true_us), 0)
