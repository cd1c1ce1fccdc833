"""Where each partition is read from, and what happens when the broker no longer has that place."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kafka import TopicPartition

from r2stream.errors import ConnectorError, log
from r2stream.text.times import parse_time
from r2stream_connectors.kafka import KafkaOptions
from r2stream_connectors.kafka.leaders import Answer, Leaders
from r2stream_connectors.kafka.messages import lane_name
from r2stream_connectors.kafka.seam import EARLIEST, LATEST, RawConsumer

NO_EPOCH = -1
# The offset of a partition that is still to begin at --start, as when it has had no leader so far.
NOT_BEGUN = -1
# That of one whose topic was made again, to be read from wherever its log now starts.
_LOG_START = -2


class Position(NamedTuple):
    offset: int
    epoch: int
    topic_id: str | None


def position_name(partition: TopicPartition) -> str:
    return f"kafka:{lane_name(*partition)}"


class Offsets:
    """A partition is read only once it is placed: its leader has confirmed that its position is in the log."""

    def __init__(
        self, consumer: RawConsumer, topics: Sequence[str], stored: Mapping[str, Any], options: KafkaOptions
    ) -> None:
        self._consumer, self._topics, self._stored, self._options = consumer, topics, stored, options
        self.positions: dict[TopicPartition, Position] = {}
        self.unplaced: set[TopicPartition] = set()
        self._unsaved: dict[str, Position] = {}
        self._topic_ids: dict[str, str | None] = {}
        self._numbers: dict[str, set[int]] = {topic: set() for topic in topics}
        self._moments = [EARLIEST, LATEST]
        if options.start not in ("earliest", "latest"):
            self._moments.append(max(parse_time(options.start, "--start") // 1000, 0))
        self._leaders = Leaders(consumer, self._moments)

    def _set(self, partition: TopicPartition, position: Position) -> None:
        self.positions[partition] = self._unsaved[position_name(partition)] = position

    def move(self, partition: TopicPartition, offset: int, epoch: int) -> None:
        self._set(partition, Position(offset, epoch, self.positions[partition].topic_id))

    def take_unsaved(self) -> dict[str, Position]:
        unsaved, self._unsaved = self._unsaved, {}
        return unsaved

    def lose(self, what: str) -> None:
        if not self._options.accept_loss:
            raise ConnectorError(f"{what}. Add --accept-loss to go on anyway")
        log.warning("%s. Going on, as --accept-loss allows", what)

    def is_placed(self, partition: TopicPartition) -> bool:
        return partition in self.positions and partition not in self.unplaced

    def doubt(self, partitions: Iterable[TopicPartition]) -> None:
        """Stop reading these until they are placed again."""
        self.unplaced.update(partitions)
        self._consumer.pause(*self.unplaced & self._consumer.assignment())
        self._leaders = Leaders(self._consumer, self._moments)  # Answers on their way are too old.

    def diverged(self, partition: TopicPartition, divergence: Any) -> None:
        """The broker's log no longer holds the records that we read last."""
        offset = self.positions[partition].offset
        self.lose(_truncated(partition, divergence.offset if divergence else offset, offset))
        self.move(partition, divergence.offset if divergence else offset, NO_EPOCH)
        self.doubt([partition])

    def follow_topics(self) -> None:
        """Take up new partitions, and topics that were made again."""
        for topic in self._topics:
            numbers, topic_id = self._consumer.known_partitions(topic), self._consumer.topic_id(topic)
            # A drain reads only the partitions that there were at its start.
            if numbers - self._numbers[topic] and not (self._options.drain and self._numbers[topic]):
                self._add(topic, numbers - self._numbers[topic], topic_id)
            if numbers and topic_id != self._topic_ids.get(topic):
                self._topic_ids[topic] = topic_id
                self._check_identity(topic, numbers, topic_id)

    def _add(self, topic: str, numbers: set[int], topic_id: str | None) -> None:
        partitions = [TopicPartition(topic, number) for number in sorted(numbers)]
        stored = [self._stored.get(position_name(partition)) for partition in partitions]
        # A partition that was added to a topic we were already reading counts from its start.
        first = 0 if self._numbers[topic] or any(stored) else NOT_BEGUN
        for partition, position in zip(partitions, stored, strict=True):
            self._set(partition, Position(*position) if position else Position(first, NO_EPOCH, topic_id))
        self._numbers[topic] |= numbers
        self._topic_ids.pop(topic, None)
        self.doubt(partitions)

    def _check_identity(self, topic: str, numbers: set[int], topic_id: str | None) -> None:
        own = [partition for partition in self.positions if partition.topic == topic]
        if topic_id is None or all(self.positions[each].topic_id in (None, topic_id) for each in own):
            return
        self.lose(f'topic "{topic}" was deleted and made again, so whatever it held past our offsets is gone')
        self.doubt(own)
        for partition in own:
            if partition.partition in numbers:
                self._set(partition, Position(_LOG_START, NO_EPOCH, topic_id))
            else:
                self.unplaced.remove(partition)
                self._numbers[topic].remove(partition.partition)
                del self.positions[partition]

    def place(self) -> list[Answer]:
        """Begin to read the unplaced partitions whose leaders answer. Returns the ends that they gave."""
        if not self.unplaced:
            return []
        ends, starts = [], {}
        for answer in self._leaders.ask(self.unplaced, wait=True):
            for partition in sorted(answer.offsets.keys() & self.unplaced):
                begin, end, *at_start = answer.offsets[partition]
                if begin is not None and end is not None:
                    offset, epoch = starts[partition] = self._checked(partition, begin, end, at_start)
                    topic_id = self._consumer.topic_id(partition.topic) or self.positions[partition].topic_id
                    self._set(partition, Position(offset, epoch, topic_id))
                    self.unplaced.remove(partition)
                    ends.append(Answer(answer.asked_s, {partition: [end]}))
        if starts:
            self._consumer.read_from(starts)
        return ends

    def _checked(
        self, partition: TopicPartition, begin: int, end: int, at_start: list[int | None]
    ) -> tuple[int, int]:
        offset, epoch, _ = self.positions[partition]
        if offset == _LOG_START or (offset == NOT_BEGUN and self._options.start == "earliest"):
            return begin, NO_EPOCH
        if offset == NOT_BEGUN:
            return min([end, *(each for each in at_start if each is not None)]), NO_EPOCH
        if offset < begin:
            lost = f"{lane_name(*partition)} offsets {offset} to {begin - 1}"
            self.lose(f"{lost} aged out before they were read")
            return begin, NO_EPOCH
        if offset > end:
            self.lose(_truncated(partition, end, offset))
            return end, NO_EPOCH
        return offset, epoch


def _truncated(partition: TopicPartition, end: int, offset: int) -> str:
    return f"{lane_name(*partition)} was truncated to offset {end}, after it had been counted up to {offset}"
