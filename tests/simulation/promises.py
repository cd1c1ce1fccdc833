"""Bounds on what the job decides for itself: nothing goes while it may be needed, and nothing stays once it is due.

The first kind rests on what only the world knows: the records that are still to come.
"""

from collections import defaultdict, deque

from tests.simulation.oracle import LONG_AGO
from tests.simulation.world import DAY_US, UNPLACED

# A lane has reached a time once so many rows in a row are at or past it.
_WITNESSES = 4
# A time that is more than 18 months ahead is no part of a batch's early end.
_WILD_US = 548 * DAY_US


class Broken(AssertionError):
    """The job did not do what the docs say."""


def require(holds, what, *details):
    if not holds:
        raise Broken(" ".join(map(str, (what, *details))))


def _is_telling(record):
    return record.time_us is not None and not record.is_wild and record.flaw not in UNPLACED


def orderly(records, disorder_us):
    """The indices of those that are no further than is allowed behind any that arrived before them."""
    found, front_us = set(), LONG_AGO
    for index, record in enumerate(records):
        if _is_telling(record):
            front_us = max(front_us, record.time_us)
            if record.time_us >= front_us - disorder_us:
                found.add(index)
    return found


class NotTooSoon:
    def __init__(self, world):
        self._world = world
        self._orderly = {name: orderly(side.records, world.disorder_us) for name, side in world.sides.items()}

    def _check(self, what, oracle, name, limit_us, coming_limit_us, true_us, latest_now_us):
        side, read = self._world.sides[name], oracle.read[name]
        require(limit_us <= latest_now_us, what, "ran past the clock")
        times_us = (side.records[index].time_us for index in read if _is_telling(side.records[index]))
        require(limit_us <= max(times_us, default=LONG_AGO), what, f"ran past the {name} that were read")
        gone = side.gone_by(true_us)
        for index in self._orderly[name] - read.keys():
            record = side.records[index]
            require(
                record.time_us >= coming_limit_us or record.lane in gone, what, "did not wait for", record
            )

    def check_expiry(self, oracle, horizon_us, true_us, latest_now_us):
        reach_us = horizon_us + oracle.delay_us
        for name in ["predictions"] if self._world.has_untimed_labels else self._world.sides:
            self._check(
                "expiry", oracle, name, reach_us + oracle.delay_us // 10, reach_us, true_us, latest_now_us
            )

    def check_pruning(self, oracle, first_pane, true_us, latest_now_us):
        world, start_us = self._world, first_pane * self._world.step_us
        require(world.retain_us, "panes were pruned without --retain")
        name = next(iter(world.sides))
        self._check("pruning", oracle, name, start_us + world.retain_us, start_us, true_us, latest_now_us)
        if world.is_join:
            last_us = start_us + (world.length - 1) * world.step_us
            require(last_us <= oracle.expired_us, "pruning cut a window that a label could still change")

    def check_crowding(self, oracle, side, indices, crowded):
        """Called before the piece is counted."""
        records, live = self._world.sides[side].records, oracle.live_segments
        refused = {records[index].segment for index in crowded}
        let_in = {
            records[index].segment for index in indices - crowded if records[index].flaw not in UNPLACED
        }
        require(not refused & (live | let_in), "rows were refused although their segment has room:", refused)
        limit = self._world.max_segments or 100_000
        require(not refused or len(live | let_in) >= limit, "segments were refused below the limit:", refused)
        require(side == "labels" or len(live | let_in) <= limit, "there are more segments than the limit")

    def check_pairs(self, oracle):
        """At the end: from the records alone, whatever the job and the oracle made of their order."""
        world, labels = self._world, defaultdict(list)
        for index in oracle.read["labels"]:
            label = world.sides["labels"].records[index]
            if label.id in oracle.revised_ids:
                continue
            if not label.flaw and (world.has_untimed_labels or index in self._orderly["labels"]):
                labels[label.id].append(label)
        paired = {(each.record.id, each.record.time_us): each.label for each in oracle.scored}
        for index in self._orderly["predictions"]:
            prediction = world.sides["predictions"].records[index]
            if oracle.read["predictions"].get(index, "unread") in (None, "too_old"):
                for label in labels[prediction.id]:
                    won = paired.get((prediction.id, prediction.time_us))
                    is_kept = won and (won.time_us or 0) >= (label.time_us or 0)
                    require(
                        is_kept or not self._is_in_time(prediction, label),
                        "a pair was lost:",
                        prediction,
                        label,
                    )

    def _is_in_time(self, prediction, label):
        world = self._world
        if label.time_us is not None:
            return abs(label.time_us - prediction.time_us) <= world.delay_us
        # One with no time is as old as the predictions that it arrives among.
        beside = (
            each.time_us
            for each in world.sides["predictions"].records
            if each.arrival_us <= label.arrival_us + world.lead_us and _is_telling(each)
        )
        is_early = prediction.time_us > label.arrival_us + world.least_error_us + world.delay_us
        return not is_early and max(beside, default=LONG_AGO) <= prediction.time_us + world.delay_us


class Reached:
    """How far one side has been read at the least, by the table in docs/labels.md. Times ahead are left to the calm."""

    def __init__(self):
        self._recent = defaultdict(lambda: deque(maxlen=_WITNESSES))
        self._reached_us, self._early_end_us = {}, {}

    def see(self, records, now_us):
        times_us = defaultdict(list)
        for record in records:
            is_placed = record.time_us is not None and record.flaw not in UNPLACED
            if is_placed and record.time_us <= now_us + _WILD_US:
                times_us[record.lane].append(record.time_us)
        for lane, own in times_us.items():
            self._early_end_us[lane] = min(own)
            recent = self._recent[lane]
            recent.extend(time_us for time_us in own if time_us <= now_us)
            if len(recent) == _WITNESSES:
                self._reached_us[lane] = max(self._reached_us.get(lane, LONG_AGO), min(recent))

    def at_least_us(self, behind, floor_us):
        furthest_us = max(self._reached_us.values(), default=LONG_AGO)
        if floor_us is not None:
            return min(floor_us, furthest_us)
        each = (min(self._reached_us.get(lane, LONG_AGO), self._early_end_us.get(lane, 0)) for lane in behind)
        return min(each, default=furthest_us)


def check_expired(oracle, reached_us):
    """`reached_us` is that of the slower side. Expiry goes by whole panes, and waits until a sixteenth is due."""
    world, delay_us = oracle.world, oracle.delay_us
    if world.is_join and world.axis == "time" and reached_us > LONG_AGO:
        due_us = reached_us - delay_us - delay_us // 10 - delay_us // 16 - world.step_us - 1
        require(
            oracle.expired_us >= due_us, "kept rows that are due have not expired:", oracle.expired_us, due_us
        )


def check_pruned(oracle, reached_us):
    world = oracle.world
    if world.retain_us and reached_us > LONG_AGO:
        due = (reached_us - world.retain_us) // world.step_us
        if world.is_join:
            due = min(due, oracle.expired_us // world.step_us - world.length)
        is_done = oracle.first_pane >= due or due < 0
        require(is_done, "panes that are due have not been pruned:", oracle.first_pane, due)
