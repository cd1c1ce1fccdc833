"""Every use of kafka-python's private parts.

Its fetcher builds a `PartitionRecords` after all of its error, position and epoch checks. Ours hands
back the raw batches from an ordinary `poll()`, so the library still does connections, security,
metadata and retries, but makes no object for each record.
"""

from typing import Any, NamedTuple

import numpy as np
from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.consumer.fetcher import Fetcher

from r2stream.stats.jit import Bytes, Ints
from r2stream_connectors.kafka import wire


class Fetched(NamedTuple):
    data: Bytes
    # None if the bytes are not batches of format 2.
    batches: Ints | None
    from_offset: int
    # The producer and first offset of each aborted transaction.
    aborted: list[tuple[int, int]]


class RawConsumer(KafkaConsumer):  # type: ignore[misc]
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # The client takes this setting, but does not hand it to the part that asks for metadata.
        self._cluster.config["allow_auto_create_topics"] = self.config["allow_auto_create_topics"]
        assignment = self._subscription

        class RawBatches(Fetcher.PartitionRecords):  # type: ignore[misc]
            def __init__(
                self, fetch_offset: int, partition: TopicPartition, records: Any, **options: Any
            ) -> None:
                super().__init__(fetch_offset, partition, records, **options)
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

    def seek_with_epoch(self, partition: TopicPartition, offset: int, epoch: int) -> None:
        """With the epoch, the broker can tell us that the log was truncated under the offset."""
        self._subscription.assignment[partition].seek(OffsetAndMetadata(offset, "", epoch))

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

    def is_connected(self) -> bool:
        return any(connection.connected for connection in list(self._manager._conns.values()))
