"""The sink for a Kafka topic."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa
from kafka import errors

from r2stream.errors import ConnectorError, InputError, log
from r2stream.io import SinkUnavailable, json_records
from r2stream_connectors.kafka import KafkaOptions
from r2stream_connectors.kafka.client import connect, in_words, parse_address, user_settings
from r2stream_connectors.kafka.seam_network import Producer

Message = tuple[bytes | None, bytes]
# How long the broker may take nothing. A finite run has no later try, so it outwaits a request's timeout.
_PATIENCE_S = 5.0
_FINITE_PATIENCE_S = 40.0
_GLANCE_S = 0.05
_CLOSE_S = 1.0
# As Python objects, a result takes some two kilobytes.
_SLICE_ROWS = 4096
_DEFAULTS = {"acks": "all", "linger_ms": 50, "batch_size": 1 << 18, "max_block_ms": 5000}
_TOO_LARGE = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)


def _size(message: Message) -> int:
    return len(message[0] or b"") + len(message[1])


class KafkaSink:
    """A result's key is its segment and window, so a compacted topic keeps the newest."""

    remembers = True
    streams = True

    def __init__(self, url: str, options: KafkaOptions) -> None:
        self._servers, topics = parse_address(url)
        if len(topics) > 1:
            raise InputError(f"{url} names several topics. Give --out once for each")
        self._topic = topics[0]
        self._where = f'topic "{self._topic}" at {self._servers}'
        self._settings = _DEFAULTS | user_settings(options.kafka, Producer)
        self._patience_s = _PATIENCE_S
        self._in_flight: list[tuple[Message, Any]] = []
        self._is_backed_up = self._has_results = False
        self._refused_bytes = math.inf
        # The published messages that the topic would not take for their size.
        self.dropped = 0
        self._producer: Producer | None = None
        self._open()

    def _open(self) -> Producer:
        producer: Producer = connect(Producer, self._servers, self._settings)
        try:
            producer.partitions_for(self._topic)
            if producer.is_denied(self._topic, _PATIENCE_S):
                raise errors.TopicAuthorizationFailedError(self._topic)
        except errors.KafkaError as error:
            producer.close(timeout=0)
            if isinstance(error, errors.AuthorizationError):
                raise self._explained(error) from None
            raise ConnectorError(f"there is no {self._where}") from None
        self._producer = producer
        # In the order in which they failed.
        self._failures: list[tuple[Message, Exception]] = []
        return producer

    def start(self, *, continuous: bool) -> None:
        self._patience_s = _PATIENCE_S if continuous else _FINITE_PATIENCE_S

    def write(self, results: pa.Table) -> None:
        self._has_results = True
        for start in range(0, max(results.num_rows, 1), _SLICE_ROWS):
            rows = results.slice(start, _SLICE_ROWS)
            keys = rows.select(range(rows.column_names.index("window_end") + 1))
            pairs = zip(json_records(keys), json_records(rows), strict=True)
            self.publish([(msgspec.json.encode(key), msgspec.json.encode(value)) for key, value in pairs])

    def publish(self, messages: Sequence[Message]) -> None:
        if self._is_backed_up:  # Queue nothing more behind messages that are stuck.
            self._finish(_GLANCE_S)
        try:
            producer = self._producer or self._open()
        except ConnectorError as error:
            raise SinkUnavailable(str(error)) from None
        failures = self._failures

        def failed(message: Message, error: Exception) -> None:
            failures.append((message, error))

        for message in messages:
            if _size(message) >= self._refused_bytes:
                self.dropped += 1
                continue
            try:
                sent = producer.send(self._topic, message[1], message[0])
            except _TOO_LARGE:
                self._refuse(message, "the Kafka setting max_request_size")
                self.dropped += 1
            except errors.KafkaError as error:
                raise self._explained(error) from None
            else:
                self._in_flight.append((message, sent.add_errback(failed, message)))

    def _refuse(self, message: Message, limit: str) -> None:
        """Results are kept for a later run. Any other message must not block those behind it for ever."""
        why = f"{self._where} does not take a message of {_size(message):,} bytes. Raise {limit}"
        if self._has_results:
            raise ConnectorError(why)
        log.warning("%s. Messages that large are dropped", why)
        self._refused_bytes = _size(message)

    def _explained(self, error: Exception) -> ConnectorError:
        if isinstance(error, errors.TopicAuthorizationFailedError):
            return ConnectorError(f"this user may not write {self._where}. Give it the Write ACL")
        # A broker's own faults, such as a failed disk, may pass. What it holds against us will not.
        is_refusal = isinstance(error, errors.AuthorizationError | errors.InvalidRecordError)
        kind = ConnectorError if is_refusal else SinkUnavailable
        return kind(f"cannot write {self._where}: {in_words(error, self._settings)}")

    def _wait(self, producer: Producer, patience_s: float) -> None:
        """For as long as the broker goes on taking messages, however slow the link."""
        done, deadline_s = 0, time.monotonic() + patience_s
        self._is_backed_up = True
        while not producer.is_flushed(min(patience_s, _CLOSE_S)):
            if done < (done := sum(sent.is_done for _, sent in self._in_flight)):
                deadline_s = time.monotonic() + patience_s
            elif time.monotonic() >= deadline_s:
                why = "its broker is not taking messages, or the topic is gone"
                raise SinkUnavailable(f"cannot write {self._where}: {why}")
        self._is_backed_up = False

    def _finish(self, patience_s: float) -> None:
        while self._producer and self._in_flight:
            self._wait(self._producer, patience_s)
            in_flight, self._in_flight = self._in_flight, []
            if not self._failures:
                return
            (message, error), *_ = self._failures
            self._failures.clear()
            if not isinstance(error, errors.RetriableError):
                # After such an error, the client fails every other message too.
                self._producer.close(timeout=0)
                self._producer = None
            if not isinstance(error, _TOO_LARGE):
                raise self._explained(error)
            self._refuse(message, "its max.message.bytes")
            self.publish([each for each, sent in in_flight if sent.failed()])

    def flush(self) -> None:
        self._finish(self._patience_s)

    def close(self, *, complete: bool) -> None:
        if producer := self._producer:
            if not self._is_backed_up:
                with suppress(SinkUnavailable):
                    self._wait(producer, _CLOSE_S)
            producer.close(timeout=0 if self._is_backed_up else _CLOSE_S)
