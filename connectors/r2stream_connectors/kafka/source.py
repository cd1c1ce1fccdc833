"""The source for Kafka topics."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from kafka import OffsetAndMetadata, TopicPartition, errors

from r2stream.engine.batch import Spelling, Wanted
from r2stream.engine.connectors import Options, Piece
from r2stream.errors import ConnectorError, InputError
from r2stream.text.times import parse_time
from r2stream_connectors.formats.values import ValueDecoder
from r2stream_connectors.kafka.batches import PIECE_BYTES, Run, Unpacker
from r2stream_connectors.kafka.client import CONNECT_TIMEOUT_MS, connect, parse_address, user_settings
from r2stream_connectors.kafka.messages import decode_records, header_names, lane_name, values_of
from r2stream_connectors.kafka.offsets import Offsets, position_name
from r2stream_connectors.kafka.seam import RawConsumer

log = logging.getLogger("r2stream")

_DEFAULTS = {
    "metadata_max_age_ms": 5000,
    "max_partition_fetch_bytes": 8 << 20,
    "fetch_max_bytes": 8 << 20,
    "receive_buffer_bytes": 4 << 20,
}
# Exactly-once counting rests on these.
_FIXED = {
    "isolation_level": "read_committed",
    "enable_auto_commit": False,
    "auto_offset_reset": "none",
    "allow_auto_create_topics": False,
}
_NO_END = 2**63 - 1
_POLL_MS = 500
# After a small fetch, let the next one fill a little.
_LINGER_S = 0.01
_OUTAGE_S = 2.0
_GROUP_COMMIT_S = 1.0


class KafkaSource:
    is_timed = True
    may_turn_continuous = False

    def __init__(self, urls: Sequence[str], options: Options) -> None:
        addresses = [parse_address(url) for url in urls]
        self._servers, self._options = addresses[0].servers, options
        if any(address.servers != self._servers for address in addresses):
            raise InputError(
                "these topics must share one broker address. "
                "For several clusters, run one monitor each and `r2stream merge`"
            )
        self._topics = list(dict.fromkeys(topic for address in addresses for topic in address.topics))
        if options.start not in ("earliest", "latest"):
            parse_time(options.start, "--start")
        settings = user_settings(options.kafka, RawConsumer)
        for name in settings.keys() & {*_FIXED, "group_id"}:
            raise InputError(
                f"the Kafka setting {name} cannot be changed"
                + (". Use --group" if name == "group_id" else "")
            )
        self._consumer: RawConsumer = connect(
            RawConsumer, self._servers, _DEFAULTS | settings | _FIXED | {"group_id": options.group}
        )
        self._offsets = Offsets(self._consumer, self._topics, {}, options)
        self._to_commit: dict[str, Any] = {}
        self._group_committed_s = self._connected_s = time.monotonic()
        self._is_down = self._group_failed = False
        try:
            with suppress(errors.KafkaError):
                self._consumer.learn_topics(self._topics, CONNECT_TIMEOUT_MS)
            for topic in self._topics:
                if not self._consumer.known_partitions(topic):
                    raise ConnectorError(
                        f'there is no topic "{topic}" at {self._servers}, or this user may not read it'
                    )
        except BaseException:
            self.close()
            raise

    @property
    def continuous(self) -> bool:
        return not self._options.drain

    def read(
        self, wanted: Wanted, positions: Mapping[str, Any] | None, stop: threading.Event
    ) -> Iterator[Piece]:
        offsets = self._offsets = Offsets(self._consumer, self._topics, positions or {}, self._options)
        unpacker = Unpacker(header_names(wanted), self._lose_batch)
        decoder, spelling = ValueDecoder(wanted.names, self._options), Spelling(may_stop=False)
        origin = f"topic {', '.join(self._topics)}"
        ends: dict[TopicPartition, int] | None = None
        must_assign, backlog = True, None
        while not stop.is_set():
            try:
                if must_assign or offsets.need_assigning():
                    must_assign = True
                    offsets.assign()
                    must_assign, ends = False, offsets.ends if ends is None else ends
                    backlog = self._backlog(ends)
                    yield Piece(None, offsets.take_unsaved(), backlog)
                assert ends is not None
                if self._options.drain and not backlog:
                    return
                size = 0
                for runs in _gathered(self._poll(unpacker)):
                    limits = [ends.get(run.partition, 0) if self._options.drain else _NO_END for run in runs]
                    records = unpacker.records(runs, limits)
                    if not decoder.fetch_schemas(values_of(records), stop):
                        return
                    for run, limit in zip(runs, limits, strict=True):
                        if limit > offsets.positions[run.partition].offset:
                            offsets.move(
                                run.partition,
                                min(run.next_offset, limit),
                                run.epoch if run.next_offset <= limit else -1,
                            )
                    decode = partial(decode_records, records, decoder, wanted, origin, spelling)
                    size, backlog = size + len(records.data), self._backlog(ends)
                    yield Piece(decode if records.table.shape[1] else None, offsets.take_unsaved(), backlog)
                if not size and backlog and self.continuous and self._consumer.is_connected():
                    backlog = {}  # What is left is behind an open transaction.
                    yield Piece()
                elif 0 < size < PIECE_BYTES // 8 and self.continuous:
                    stop.wait(_LINGER_S)
            except errors.OffsetOutOfRangeError:
                must_assign = True
            except errors.LogTruncationError as error:
                for partition, divergence in error.divergent_offsets.items():
                    offsets.diverged(partition, divergence)
                must_assign = True
            except errors.KafkaError as error:
                if not isinstance(error, errors.RetriableError | errors.KafkaTimeoutError):
                    raise ConnectorError(f"cannot read {origin} at {self._servers}: {error}") from None
                stop.wait(_POLL_MS / 1000)
            self._watch_connection()
            if time.monotonic() > self._group_committed_s + _GROUP_COMMIT_S and not self._is_down:
                self._commit_to_group()

    def _poll(self, unpacker: Unpacker) -> Iterator[Run]:
        for partition, fetches in self._consumer.fetch(_POLL_MS).items():
            for fetched in fetches:
                if fetched.batches is None:
                    raise ConnectorError(
                        f"{lane_name(*partition)} offset {fetched.from_offset} is corrupt, "
                        "or in a format from before Kafka 0.11"
                    )
                yield from unpacker.runs(partition, fetched)

    def _backlog(self, ends: Mapping[TopicPartition, int]) -> dict[str, int]:
        backlog = {}
        for partition, position in self._offsets.positions.items():
            end = ends.get(partition, 0)
            if self.continuous:
                end = self._consumer.highwater(partition) or self._offsets.ends[partition]
            if end > position.offset:
                backlog[lane_name(*partition)] = end - position.offset
            elif not self.continuous:
                self._consumer.pause(partition)
        return backlog

    def _lose_batch(self, partition: TopicPartition, first: int, last: int, why: str) -> None:
        self._offsets.lose(f"{lane_name(*partition)} offsets {first} to {last} cannot be read: {why}")

    def _watch_connection(self) -> None:
        if self._consumer.is_connected():
            if self._is_down:
                log.warning("Kafka at %s is back", self._servers)
            self._connected_s, self._is_down = time.monotonic(), False
        elif not self._is_down and time.monotonic() > self._connected_s + _OUTAGE_S:
            self._is_down = True
            log.warning("Kafka at %s is unreachable; waiting for it", self._servers)

    def committed(self, positions: Mapping[str, Any]) -> None:
        if self._options.group:
            self._to_commit.update(positions)

    def _commit_to_group(self) -> None:
        """Only for lag tools, so a failure is no reason to stop."""
        self._group_committed_s, positions = time.monotonic(), dict(self._to_commit)
        named = {position_name(partition): partition for partition in self._offsets.positions}
        offsets = {
            named[name]: OffsetAndMetadata(position[0], "", -1)
            for name, position in positions.items()
            if name in named
        }
        if not offsets:
            return
        try:
            self._consumer.commit(offsets, timeout_ms=2000)
        except errors.KafkaError as error:
            if not self._group_failed and not isinstance(error, errors.KafkaTimeoutError):
                self._group_failed = True
                log.warning("cannot commit offsets to group %s: %s", self._options.group, error)
        else:
            for name, position in positions.items():
                if self._to_commit.get(name) is position:
                    del self._to_commit[name]

    def close(self) -> None:
        if not self._is_down:
            self._commit_to_group()
        self._consumer.close(timeout_ms=1000)


def _gathered(runs: Iterator[Run]) -> Iterator[list[Run]]:
    """Small runs of several partitions go together, since every piece has a fixed cost."""
    group: list[Run] = []
    size = 0
    for run in runs:
        group.append(run)
        size += len(run.data)
        if size >= PIECE_BYTES // 2:
            yield group
            group, size = [], 0
    if group:
        yield group
