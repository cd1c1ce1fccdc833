"""Every use of kafka-python's private parts.

Its fetcher builds a `PartitionRecords` after all of its error, position and epoch checks. Ours hands
back the raw batches from an ordinary `poll()`, so the library still does connections, security,
metadata and retries, but makes no object for each record.
"""

from ssl import SSLWantReadError
from typing import Any, NamedTuple

import numpy as np
from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.consumer.fetcher import Fetcher

from r2stream.stats.jit import Bytes, Ints
from r2stream_connectors.kafka import wire

# More than a TLS record, so that none is left half read.
_READ_BYTES = 1 << 16


class Fetched(NamedTuple):
    data: Bytes
    # None if the bytes are not batches of format 2.
    batches: Ints | None
    from_offset: int
    # The producer and first offset of each aborted transaction.
    aborted: list[tuple[int, int]]


def _read_in_bulk(transport: Any, parser: Any) -> None:
    """The client reads 4 kB at a time, retaking the GIL for each, and copies a response five times."""
    read_or_explain, decode = transport._sock_recv, parser._process_response

    def read() -> tuple[Any, Any]:
        try:
            if parser._receiving:  # All but a response's last byte, which the parser must see arrive.
                frame = parser._rbuffer
                with memoryview(frame)[:-1] as room:
                    while frame.tell() < len(room) and (
                        count := transport._sock.recv_into(room[frame.tell() :])
                    ):
                        frame.seek(frame.tell() + count)
            data = transport._sock.recv(_READ_BYTES)
        except (BlockingIOError, SSLWantReadError):
            return b"", None
        except OSError:
            data = b""
        return (data, None) if data else read_or_explain()

    transport._sock_recv, parser._process_response = read, lambda frame: decode(_Frame(frame))


class _Frame:
    def __init__(self, frame: Any) -> None:
        self._frame, self.seek, self.tell = frame, frame.seek, frame.tell

    def read(self, size: int | None = None) -> Any:
        return memoryview(self._frame)[self.tell() :] if size is None else self._frame.read(size)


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

    def fetch(self, timeout_ms: int) -> dict[TopicPartition, list[Fetched]]:
        for connection in list(self._manager._conns.values()):
            transport, parser = connection.transport, connection.parser
            if transport and parser and "_sock_recv" not in vars(transport):
                _read_in_bulk(transport, parser)
        return dict(self.poll(timeout_ms, max_records=100_000))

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
