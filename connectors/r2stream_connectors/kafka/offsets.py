"""Where each partition is read from, and what happens when the broker no longer has that place."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kafka import TopicPartition

from r2stream.engine.connectors import Options
from r2stream.errors import ConnectorError
from r2stream.text.times import parse_time
from r2stream_connectors.kafka.client import CONNECT_TIMEOUT_MS
from r2stream_connectors.kafka.messages import lane_name
from r2stream_connectors.kafka.seam import RawConsumer

log = logging.getLogger("r2stream")

NO_EPOCH = -1


class Position(NamedTuple):
    offset: int
    epoch: int
    topic_id: str | None


def position_name(partition: TopicPartition) -> str:
    return f"kafka:{lane_name(*partition)}"


class Offsets:
    def __init__(
        self, consumer: RawConsumer, topics: Sequence[str], stored: Mapping[str, Any], options: Options
    ) -> None:
        self._consumer, self._topics, self._stored, self._options = consumer, topics, stored, options
        self.positions: dict[TopicPartition, Position] = {}
        # The ends of the partitions when they were assigned.
        self.ends: dict[TopicPartition, int] = {}
        self._unsaved: dict[str, Position] = {}

    def move(self, partition: TopicPartition, offset: int, epoch: int, topic_id: str | None = None) -> None:
        position = Position(
            offset, epoch, self.positions[partition].topic_id if partition in self.positions else topic_id
        )
        self.positions[partition] = self._unsaved[position_name(partition)] = position

    def take_unsaved(self) -> dict[str, Position]:
        unsaved, self._unsaved = self._unsaved, {}
        return unsaved

    def lose(self, what: str) -> None:
        if not self._options.accept_loss:
            raise ConnectorError(f"{what}. Add --accept-loss to go on anyway")
        log.warning("%s. Going on, as --accept-loss allows", what)

    def _is_stale(self, partition: TopicPartition, position: Position) -> bool:
        return (
            None not in (now := self._consumer.topic_id(partition.topic), position.topic_id)
            and now != position.topic_id
        )

    def need_assigning(self) -> bool:
        known = {
            TopicPartition(topic, number)
            for topic in self._topics
            for number in self._consumer.known_partitions(topic)
        }
        return bool(known - self.positions.keys()) or any(
            self._is_stale(*pair) for pair in self.positions.items()
        )

    def _first_offsets(
        self, partitions: list[TopicPartition], begins: dict[Any, int], ends: dict[Any, int]
    ) -> dict[Any, int]:
        start = self._options.start
        if start in ("earliest", "latest") or not partitions:
            return begins if start == "earliest" else ends
        time_ms = max(parse_time(start, "--start") // 1000, 0)
        found = self._consumer.offsets_for_times(dict.fromkeys(partitions, time_ms), CONNECT_TIMEOUT_MS)
        return {
            partition: min(hit.offset, ends[partition]) if hit else ends[partition]
            for partition, hit in found.items()
        }

    def assign(self) -> None:
        """Take every partition that the topics now have, and check each position against the broker's log."""
        consumer = self._consumer
        partitions = [
            TopicPartition(topic, number)
            for topic in self._topics
            for number in sorted(consumer.known_partitions(topic))
        ]
        begins, ends = (
            ask(partitions, CONNECT_TIMEOUT_MS) for ask in (consumer.beginning_offsets, consumer.end_offsets)
        )
        stored = {
            each: Position(*self._stored[position_name(each)])
            for each in partitions
            if position_name(each) in self._stored
        }
        known = stored | self.positions
        begun = {partition.topic for partition in known}
        firsts = self._first_offsets([each for each in partitions if each.topic not in begun], begins, ends)
        remade = {
            partition.topic for partition, position in known.items() if self._is_stale(partition, position)
        }
        for topic in sorted(remade):
            self.lose(
                f'topic "{topic}" was deleted and made again, so whatever it held past our offsets is gone'
            )
        consumer.assign(partitions)
        self.positions, self.ends = {}, ends
        for partition in partitions:
            # A partition that was added to a topic we were already reading counts from its start.
            offset, epoch, _ = known.get(
                partition, (0 if partition.topic in begun else firsts[partition], NO_EPOCH, None)
            )
            if partition.topic in remade:
                offset, epoch = begins[partition], NO_EPOCH
            elif offset < begins[partition]:
                self.lose(
                    f"{lane_name(*partition)} offsets {offset} to {begins[partition] - 1} "
                    "aged out before they were read"
                )
                offset, epoch = begins[partition], NO_EPOCH
            elif offset > ends[partition]:
                self.lose(_truncated(partition, ends[partition], offset))
                offset, epoch = ends[partition], NO_EPOCH
            self.move(partition, offset, epoch, consumer.topic_id(partition.topic))
            consumer.seek_with_epoch(partition, offset, epoch)

    def diverged(self, partition: TopicPartition, divergence: Any) -> None:
        """The broker's log no longer holds the records that we read last."""
        offset = self.positions[partition].offset
        self.lose(_truncated(partition, divergence.offset if divergence else offset, offset))
        self.move(partition, divergence.offset if divergence else offset, NO_EPOCH)


def _truncated(partition: TopicPartition, end: int, offset: int) -> str:
    return f"{lane_name(*partition)} was truncated to offset {end}, after it had been counted up to {offset}"
