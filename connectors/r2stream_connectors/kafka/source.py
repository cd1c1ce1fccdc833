"""The source for Kafka topics."""

import threading
from collections.abc import Callable, Iterator, KeysView, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from kafka import TopicPartition, errors

from r2stream.errors import ConnectorError, InputError
from r2stream.io import RECORD_KEY, Piece, Positions, Reader, Source, Spelling
from r2stream.text.times import parse_time
from r2stream_connectors.formats.keys import KeyDecoder
from r2stream_connectors.formats.values import ValueDecoder
from r2stream_connectors.kafka import KafkaOptions, client
from r2stream_connectors.kafka.backlog import Backlog
from r2stream_connectors.kafka.batches import PIECE_BYTES, Records, Run, Unpacker
from r2stream_connectors.kafka.client import Address, connect, in_words, parse_address, user_settings
from r2stream_connectors.kafka.group import GroupOffsets
from r2stream_connectors.kafka.messages import batches_of, header_names, keys_of, lane_name, values_of
from r2stream_connectors.kafka.offsets import NO_EPOCH, Offsets
from r2stream_connectors.kafka.seam import RawConsumer
from r2stream_connectors.kafka.troubles import Troubles

_DEFAULTS = {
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
_POLL_MS = 500
# After a small fetch, let the next one fill a little.
_LINGER_S = 0.01
_REGISTRY_RETRY_S = 1.0


def _poll_ms(options: KafkaOptions) -> int:
    return _POLL_MS + int(1000 * options.rest_s)


class KafkaSource(Source):
    is_timed = is_endless = True

    def __init__(self, urls: Sequence[str], options: KafkaOptions) -> None:
        addresses = [parse_address(url) for url in urls]
        self._servers, self._options = addresses[0].servers, options
        if any(address.servers != self._servers for address in addresses):
            advice = "For several clusters, run one monitor each and `r2stream merge`"
            raise InputError(f"these topics must share one broker address. {advice}")
        self._topics = list(dict.fromkeys(topic for address in addresses for topic in address.topics))
        self.names = {f"topic {topic}": True for topic in self._topics}
        if options.start not in ("earliest", "latest"):
            parse_time(options.start, "--start")
        settings = user_settings(options.kafka, RawConsumer)
        for name in settings.keys() & {*_FIXED, "group_id"}:
            advice = ". Use --group" if name == "group_id" else ""
            raise InputError(f"the Kafka setting {name} cannot be changed{advice}")
        wait_ms = _poll_ms(options)
        pace = {"fetch_max_wait_ms": wait_ms, "metadata_max_age_ms": 10 * wait_ms}
        settings = _DEFAULTS | pace | settings | _FIXED | {"group_id": options.group}
        self._consumer: RawConsumer = connect(RawConsumer, self._servers, settings)
        self._group = GroupOffsets(self._consumer, options.group)
        try:
            with suppress(errors.KafkaError):
                self._consumer.learn_topics(self._topics, client.CONNECT_TIMEOUT_MS)
            for topic in self._topics:
                if not self._consumer.known_partitions(topic):
                    missing = f'there is no topic "{topic}" at {self._servers}'
                    raise ConnectorError(f"{missing}, or this user lacks its Read ACL")
        except BaseException:
            self.close()
            raise

    @property
    def continuous(self) -> bool:
        return not self._options.drain

    def read(self, reader: Reader, positions: Positions | None, stop: threading.Event) -> Iterator[Piece]:
        address = Address(self._servers, tuple(self._topics))
        reading = _Reading(self._consumer, address, reader, positions or {}, self._options)
        where = f"{reading.origin} at {self._servers}"
        self._group.partitions = reading.partitions
        while not (stop.is_set() or reading.is_drained):
            try:
                yield from reading.step(stop)
            except errors.TopicAuthorizationFailedError:
                raise ConnectorError(f"this user may not read {where}. Give it the Read ACL") from None
            except errors.KafkaError as error:
                why = in_words(error, self._consumer.config)
                raise ConnectorError(f"cannot read {where}: {why}") from None
            self._group.send()

    def committed(self, positions: Positions) -> None:
        self._group.note(positions)

    def close(self) -> None:
        self._group.close()
        self._consumer.close(timeout_ms=1000)


class _Reading:
    def __init__(
        self,
        consumer: RawConsumer,
        address: Address,
        reader: Reader,
        stored: Positions,
        options: KafkaOptions,
    ) -> None:
        # Labels, which want their written order, also set the clock by which windows mature.
        paces_time = reader.expires_rows or reader.prunes_panes or reader.wants_written_order
        self._consumer, self._wanted, self._drain = consumer, reader.wanted, options.drain
        self._offsets = Offsets(consumer, address.topics, stored, options)
        self._offsets.follow_topics()
        self._backlog = Backlog(consumer, self._offsets, options, paces_time=paces_time)
        self._poll_ms = _poll_ms(options)
        self._troubles = Troubles(consumer, address.servers)
        self._decoder = ValueDecoder(
            reader.wanted.names, options.registry, options.schema, reader.wanted.members
        )
        self._keys = KeyDecoder(reader.wanted.names, options.registry)
        self._unpacker = Unpacker(header_names(reader.wanted, self._decoder), self._lose_batch)
        self._spelling = Spelling(may_stop=False)
        self._last: Piece | None = None
        self.origin = f"topic {', '.join(address.topics)}"
        self.is_drained = False

    @property
    def partitions(self) -> KeysView[TopicPartition]:
        return self._offsets.positions.keys()

    def _news(self, decode: Callable[[], Any] | None = None, registry: str = "") -> Iterator[Piece]:
        """A piece, unless it would say nothing new. `registry` is why the Schema Registry is holding us up."""
        backlog = self._backlog.measure()
        troubles = self._troubles.update(self._backlog, registry)
        state, unsaved = Piece(backlog=backlog, troubles=troubles), self._offsets.take_unsaved()
        if decode or unsaved or state != self._last:
            self._last = state
            yield Piece(decode, unsaved, backlog, troubles=troubles)
        self.is_drained = self._drain and not backlog and bool(self.partitions)

    def step(self, stop: threading.Event) -> Iterator[Piece]:
        """One poll, and what must come before it."""
        if self._offsets.unplaced:
            self._backlog.begin(self._offsets.place())
            yield from self._news()
        if self.is_drained:
            return
        size = 0
        for runs in _gathered(self._poll(stop)):
            limits = [self._backlog.limit(run.partition) for run in runs]
            records = self._unpacker.records(runs, limits)
            while why := self._fetch_schemas(records, stop):
                yield from self._news(registry=why)
                if stop.wait(_REGISTRY_RETRY_S):
                    return
            for run, limit in zip(runs, limits, strict=True):
                if limit > self._offsets.positions[run.partition].offset:
                    epoch = run.epoch if run.next_offset <= limit else NO_EPOCH
                    self._offsets.move(run.partition, min(run.next_offset, limit), epoch)
            size += len(records.data)
            decode = partial(
                batches_of, records, self._decoder, self._keys, self._wanted, self.origin, self._spelling
            )
            yield from self._news(decode if records.table.shape[1] else None)
        if not size:
            yield from self._news()
        elif size < PIECE_BYTES // 8 and not self._drain:
            stop.wait(_LINGER_S)

    def _fetch_schemas(self, records: Records, stop: threading.Event) -> str | None:
        why = self._decoder.fetch_schemas(*values_of(records, self._decoder), stop)
        if why or RECORD_KEY not in self._wanted.names:
            return why
        self._keys.look_at(*(keys := keys_of(records)))
        return self._keys.fetch_schemas(*keys, stop)

    def _poll(self, stop: threading.Event) -> Iterator[Run]:
        found, out_of_range, divergences = {}, {}, {}
        try:
            found = self._consumer.fetch(self._poll_ms)
        except errors.OffsetOutOfRangeError as error:
            out_of_range = error.args[0]
        except errors.LogTruncationError as error:
            divergences = error.divergent_offsets
        except errors.RetriableError:
            stop.wait(_POLL_MS / 1000)
        # First, since nothing that was heard from a topic that was made again goes with our offsets.
        self._offsets.follow_topics()
        for partition in filter(self._offsets.is_placed, out_of_range):
            self._offsets.doubt([partition])
        for partition in filter(self._offsets.is_placed, divergences):
            self._offsets.diverged(partition, divergences[partition])
        self._backlog.hear(self._consumer.take_reports())
        for partition in filter(self._offsets.is_placed, found):
            for fetched in found[partition]:
                if fetched.batches is None:
                    place = f"{lane_name(*partition)} offset {fetched.from_offset}"
                    raise ConnectorError(f"{place} is corrupt, or in a format from before Kafka 0.11")
                yield from self._unpacker.runs(partition, fetched)

    def _lose_batch(self, partition: TopicPartition, first: int, last: int, why: str) -> None:
        self._offsets.lose(f"{lane_name(*partition)} offsets {first} to {last} cannot be read: {why}")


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
