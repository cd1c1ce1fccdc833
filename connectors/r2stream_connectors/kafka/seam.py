"""Every use of kafka-python's private parts for reading; `seam_network` has the rest.

Its fetcher builds a `PartitionRecords` after all of its error, position and epoch checks. Ours hands
back the raw batches from an ordinary `poll()`, so the library still does connections, security,
metadata and retries, but makes no object for each record.
"""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition, errors
from kafka.consumer.fetcher import Fetcher

from r2stream.io import Bytes, Ints
from r2stream_connectors.kafka import wire
from r2stream_connectors.kafka.seam_network import side_node

NO_LEADER = -1
# What `ask_offsets` takes for the two ends of a log, in place of a time.
EARLIEST, LATEST = -2, -1


class Fetched(NamedTuple):
    data: Bytes
    # None if the bytes are not batches of format 2.
    batches: Ints | None
    from_offset: int
    # The producer and first offset of each aborted transaction.
    aborted: list[tuple[int, int]]


class Report(NamedTuple):
    """What a broker's answer to one fetch says about the ends of its partitions."""

    asked_s: float
    answered_s: float
    # Where committed records end. None where that is as this broker last reported it.
    ends: dict[TopicPartition, int | None]
    has_records: bool
    # Whether records lie past the end, behind an open transaction. Unchanged partitions are left out.
    locked: dict[TopicPartition, bool]


def _report(asked: Mapping[TopicPartition, int], asked_s: float, response: Any) -> Report:
    # Within a session, a broker leaves out what has not changed. But under a quota it leaves out everything.
    is_whole = not (response.error_code or response.throttle_time_ms)
    ends: dict[TopicPartition, int | None] = dict.fromkeys(asked if is_whole else ())
    has_records, locked = False, {}
    for topic in response.responses:
        for part in topic.partitions:
            partition = TopicPartition(topic.topic, part.partition_index)
            end = part.last_stable_offset if part.last_stable_offset >= 0 else part.high_watermark
            has_diverged = part.diverging_epoch is not None and part.diverging_epoch.end_offset >= 0
            has_records = has_records or bool(part.records)
            if part.error_code or has_diverged or end < 0:
                ends.pop(partition, None)
            else:
                ends[partition] = end
                locked[partition] = part.high_watermark > end
    return Report(asked_s, time.monotonic(), ends, has_records, locked)


class RawConsumer(KafkaConsumer):  # type: ignore[misc]
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # The client takes this setting, but does not hand it to the part that asks for metadata.
        self._cluster.config["allow_auto_create_topics"] = self.config["allow_auto_create_topics"]
        assignment = self._subscription

        class RawBatches(Fetcher.PartitionRecords):  # type: ignore[misc]
            def __init__(self, offset: int, partition: TopicPartition, records: Any, **options: Any) -> None:
                super().__init__(offset, partition, records, **options)
                self._data = np.frombuffer(records._buffer or b"", np.uint8)

            def take(self, _most: int | None = None) -> list[Fetched]:
                # An empty fetch would otherwise reset the epoch, and so turn truncation checks off.
                self.leader_epoch = assignment.assignment[self.topic_partition].position.leader_epoch
                batches = wire.scan_batches(self._data)
                self.bytes_read = len(self._data)
                self.drain()
                if batches is not None and not len(batches):
                    return []
                if batches is not None:
                    self.next_fetch_offset = max(int(batches[-1, wire.LAST_OFFSET]) + 1, self.fetch_offset)
                    self.leader_epoch = int(batches[-1, wire.EPOCH])
                aborted = [(each.producer_id, each.first_offset) for each in self.aborted_transactions]
                return [Fetched(self._data, batches, self.fetch_offset, aborted)]

        self._fetcher.PartitionRecords = RawBatches
        # We never join the group, so reading need not wait for its coordinator, or be allowed to use it.
        self._coordinator.poll = lambda timeout_ms=None: True
        self._reports: deque[Report] = deque()
        reports, handle = self._reports, self._fetcher._handle_fetch_response

        def report_and_handle(node: int, asked: Any, asked_s: float, response: Any) -> None:
            # First, so that no records are handed over before their report.
            reports.append(_report(asked, asked_s, response))
            handle(node, asked, asked_s, response)

        self._fetcher._handle_fetch_response = report_and_handle

    def fetch(self, timeout_ms: int) -> dict[TopicPartition, list[Fetched]]:
        return dict(self.poll(timeout_ms, max_records=100_000))

    def take_reports(self) -> list[Report]:
        return [self._reports.popleft() for _ in range(len(self._reports))]

    def read_from(self, positions: Mapping[TopicPartition, tuple[int, int]]) -> None:
        """From an offset and its epoch, by which the broker can tell us that the log was truncated under it."""
        self.assign([*self.assignment() | positions.keys()])
        for partition, (offset, epoch) in positions.items():
            self._subscription.assignment[partition].seek(OffsetAndMetadata(offset, "", epoch))
        self.resume(*positions)

    def _in_background(self, work: Any) -> Future[Any]:
        result: Future[Any] = Future()
        self._manager.call_soon(work).add_callback(result.set_result).add_errback(result.set_exception)
        return result

    def ask_offsets(
        self, leader: int, partitions: Sequence[TopicPartition], moments: Sequence[int]
    ) -> Future[dict[TopicPartition, list[int | None]]]:
        """Each partition's offset at each of `moments`, or None past its last record. Some may be left out.

        The public calls wait for every leader, and in line behind a fetch. This has a connection of its own.
        """

        async def ask() -> dict[TopicPartition, list[int | None]]:
            if (broker := self._cluster.broker_metadata(leader)) is None:
                raise errors.StaleMetadata()
            node = side_node(leader)
            self._cluster._coordinator_brokers[node] = type(broker)(node, broker.host, broker.port, None)
            answers: dict[TopicPartition, list[int | None]] = {partition: [] for partition in partitions}
            for moment in moments:
                # With the epoch, a broker that has lost the lead says so.
                questions = {each: (moment, self._epoch(each)) for each in partitions}
                found, failed = await self._fetcher._send_list_offsets_request(node, questions)
                for partition in failed:
                    answers.pop(partition, None)
                for partition, offsets in answers.items():
                    offsets.append(found[partition].offset if partition in found else None)
            return answers

        return self._in_background(ask)

    def _epoch(self, partition: TopicPartition) -> int:
        epoch = self._cluster.leader_epoch_for_partition(partition)
        return -1 if epoch is None else int(epoch)

    def commit_soon(self, offsets: Mapping[TopicPartition, int], timeout_ms: int) -> Future[None]:
        """The public calls either block, or report only from `poll`."""

        async def commit() -> None:
            marked = {partition: OffsetAndMetadata(offset, "", -1) for partition, offset in offsets.items()}
            await self._coordinator._commit_offsets_sync_async(marked, timeout_ms)

        return self._in_background(commit)

    def leader(self, partition: TopicPartition) -> int:
        """As last heard."""
        leader = self._cluster.leader_for_partition(partition)
        return NO_LEADER if leader is None else int(leader)

    def address(self, leader: int) -> str | None:
        broker = self._cluster.broker_metadata(leader)
        return None if broker is None else f"{broker.host}:{broker.port}"

    def last_failure(self, leader: int) -> Exception | None:
        failures: dict[Any, Exception] = self._manager.last_failures
        return failures.get(side_node(leader)) or failures.get(leader)

    def last_heard_s(self) -> float:
        """When any broker that is still connected last sent anything."""
        transports = [each.transport for each in list(self._manager._conns.values()) if each.connected]
        return max((each.last_read for each in transports if each), default=-math.inf)

    def refresh_metadata(self) -> None:
        self._cluster.request_update()

    def topic_id(self, topic: str) -> str | None:
        """As last heard. It changes when a topic is deleted and made again."""
        found = self._cluster.topic_id(topic)
        return None if found is None else str(found)

    def known_partitions(self, topic: str) -> set[int]:
        """As last heard. The public call waits for ever while the broker is down."""
        return set(self._cluster.partitions_for_topic(topic) or ())

    def learn_topics(self, topics: list[str], timeout_ms: int) -> None:
        self._cluster.set_topics(topics)
        self._net.run(self._manager.wait_for, self._cluster.request_update(), timeout_ms)
