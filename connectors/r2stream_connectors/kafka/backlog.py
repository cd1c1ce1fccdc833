"""Which partitions are known to be read to their end. Only the broker's word counts, and only while it is fresh.

The engine lets time run on past a partition that is at its end. So that word must be newer than the records
that others have given since: a broker that froze a moment ago still has a partition that was at its end.
Fetches bring it for nothing. Where they have not, its leader is asked before the records are handed over.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from kafka import TopicPartition

from r2stream.io import Options
from r2stream_connectors.kafka.leaders import Answer, Leaders
from r2stream_connectors.kafka.messages import lane_name
from r2stream_connectors.kafka.offsets import Offsets
from r2stream_connectors.kafka.seam import LATEST, RawConsumer, Report

# No producer keeps its partitions in closer step than this, and it spares a busy stream most questions.
_SKEW_S = 0.05
# An idle broker answers a fetch twice a second.
_STALE_S = 2.0
# Producers held a silent partition's records, and find its new leader later than we do: Java's after 30 s.
# So once it is back, its end does not count for a multiple of that silence.
_RECOVERY_FACTOR = 4
MAX_RECOVERY_S = 45.0
_NO_LIMIT = 2**63 - 1


@dataclass(slots=True)
class _Lane:
    name: str
    # Where its committed records end, as of some moment after `asked_s`. An open transaction is past that.
    end: int
    asked_s: float
    answered_s: float
    # A drain stops here.
    limit: int
    # An end from before this moment does not show that nothing is missing.
    needed_s: float = 0.0
    fetched_s: float = 0.0
    recovered_s: float = 0.0
    # Whether records wait behind an open transaction. Only a fetch tells; None before the first.
    is_locked: bool | None = None

    def hear(self, end: int | None, asked_s: float, answered_s: float) -> None:
        if end is not None:
            self.end = end if asked_s >= self.asked_s else max(self.end, end)
        self.asked_s = max(self.asked_s, asked_s)
        self.answered_s = max(self.answered_s, answered_s)


class Backlog:
    def __init__(
        self, consumer: RawConsumer, offsets: Offsets, options: Options, *, paces_time: bool
    ) -> None:
        """Unless something expires or matures by it, `paces_time` is false, and no record waits for a leader."""
        self._paces_time = paces_time
        self._consumer, self._offsets, self._drain = consumer, offsets, options.drain
        # A rest, and a fetch that waits as long, may both come between two answers.
        self._stale_s = _STALE_S + 2 * options.rest_s
        self._leaders = Leaders(consumer, [LATEST])
        self._lanes: dict[TopicPartition, _Lane] = {}
        self._unfinished: dict[TopicPartition, _Lane] = {}
        # The partitions that no broker had answered for lately at the last `measure`, and since when.
        self.silent: dict[TopicPartition, float] = {}

    def begin(self, placed: Iterable[Answer]) -> None:
        now_s = time.monotonic()
        for answer in placed:
            for partition, (end,) in answer.offsets.items():
                assert end is not None
                limit = min(end, self.limit(partition)) if self._drain else _NO_LIMIT
                self._lanes[partition] = _Lane(lane_name(*partition), end, answer.asked_s, now_s, limit)
                self._unfinished[partition] = self._lanes[partition]

    def limit(self, partition: TopicPartition) -> int:
        return self._lanes[partition].limit if partition in self._lanes else _NO_LIMIT

    def hear(self, reports: Iterable[Report]) -> None:
        for report in reports:
            for partition, lane in self._unfinished.items():
                if partition in report.ends:
                    lane.hear(report.ends[partition], report.asked_s, report.answered_s)
                    lane.is_locked = report.locked.get(partition, lane.is_locked or False)
                    lane.fetched_s = report.answered_s
                elif report.has_records and self._paces_time:
                    lane.needed_s = report.answered_s - _SKEW_S

    def _hear_answers(self, answers: Iterable[Answer]) -> None:
        now_s = time.monotonic()
        for answer in answers:
            for partition, (end,) in answer.offsets.items():
                if partition in self._lanes and end is not None:
                    self._lanes[partition].hear(end, answer.asked_s, now_s)

    def _confirm(self, stale_s: float) -> None:
        """Ask where the word is stale, which keeps lag true. Wait only where it could show an end."""
        self._hear_answers(self._leaders.answers())
        positions, unplaced = self._offsets.positions, self._offsets.unplaced
        questions, is_at_stake = [], False
        for partition, lane in self._unfinished.items():
            if lane.asked_s < max(lane.needed_s, stale_s) and partition not in unplaced:
                is_at_end = lane.end <= positions[partition].offset
                is_at_stake |= is_at_end
                if is_at_end or lane.asked_s < stale_s:
                    questions.append(partition)
        if questions:
            self._hear_answers(self._leaders.ask(questions, wait=is_at_stake))

    def _note_silence(self, stale_s: float, now_s: float) -> None:
        silent = {partition for partition, lane in self._unfinished.items() if lane.answered_s < stale_s}
        silent |= self._offsets.unplaced
        for partition in self.silent.keys() - silent if self._paces_time else ():
            if lane := self._unfinished.get(partition):
                recovery_s = min(_RECOVERY_FACTOR * (now_s - self.silent[partition]), MAX_RECOVERY_S)
                lane.recovered_s = max(lane.recovered_s, now_s + recovery_s)
        self.silent = {partition: self.silent.get(partition, now_s) for partition in silent}

    def measure(self) -> dict[str, int]:
        """The records unread in every partition that is not known to be at its end."""
        positions, unplaced = self._offsets.positions, self._offsets.unplaced
        for partition, lane in list(self._unfinished.items()):
            if partition not in positions:
                del self._unfinished[partition]
            elif positions[partition].offset >= lane.limit and partition not in unplaced:
                del self._unfinished[partition]
                self._consumer.pause(partition)
        stale_s = time.monotonic() - self._stale_s
        self._confirm(stale_s)
        now_s = time.monotonic()
        self._note_silence(stale_s, now_s)
        backlog = {}
        for partition, lane in self._unfinished.items():
            unread = (lane.limit if self._drain else lane.end) - positions[partition].offset
            is_in_doubt = lane.asked_s < max(lane.needed_s, stale_s) or now_s < lane.recovered_s
            if unread > 0 or is_in_doubt or (self._paces_time and lane.is_locked is not False):
                backlog[lane.name] = max(unread, 0)
        return backlog | {lane_name(*partition): 0 for partition in unplaced}

    def locked(self) -> list[tuple[TopicPartition, int]]:
        """Each partition that has an open transaction, with the offset at which that starts."""
        return [(partition, lane.end) for partition, lane in self._unfinished.items() if lane.is_locked]

    def starved(self) -> set[TopicPartition]:
        """The partitions with records to read, for which no fetch has come back lately."""
        stale_s, positions = time.monotonic() - self._stale_s, self._offsets.positions
        unfetched = ((each, lane) for each, lane in self._unfinished.items() if lane.fetched_s < stale_s)
        return {partition for partition, lane in unfetched if lane.end > positions[partition].offset}
