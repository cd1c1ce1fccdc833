"""The sink for a Kafka topic."""

from collections.abc import Sequence

import msgspec
import pyarrow as pa
from kafka import KafkaProducer, errors

from r2stream.engine.connectors import Options, SinkUnavailable
from r2stream.engine.results import json_records
from r2stream.errors import ConnectorError, InputError
from r2stream_connectors.kafka.client import connect, parse_address, user_settings

_WAIT_S = 5
_DEFAULTS = {"acks": "all", "linger_ms": 50, "batch_size": 1 << 18, "max_block_ms": _WAIT_S * 1000}


class KafkaSink:
    """A result's key is its segment and window, so a compacted topic keeps the newest."""

    remembers = True
    streams = True

    def __init__(self, url: str, options: Options) -> None:
        self._servers, topics = parse_address(url)
        if len(topics) > 1:
            raise InputError(f"{url} names several topics. Give --out once for each")
        self._topic = topics[0]
        self._producer = connect(
            KafkaProducer, self._servers, _DEFAULTS | user_settings(options.kafka, KafkaProducer)
        )
        self._failure: Exception | None = None
        self._is_backed_up = False
        try:
            self._producer.partitions_for(self._topic)
        except errors.KafkaError:
            self.close(complete=False)
            raise ConnectorError(
                f'there is no topic "{self._topic}" at {self._servers}, or this user may not write it'
            ) from None

    def start(self, *, continuous: bool) -> None:
        """Results go out the same way in either kind of run."""

    def write(self, results: pa.Table) -> None:
        keys = results.select(range(results.column_names.index("window_end") + 1))
        self.publish(
            [
                (msgspec.json.encode(key), msgspec.json.encode(value))
                for key, value in zip(json_records(keys), json_records(results), strict=True)
            ]
        )

    def publish(self, messages: Sequence[tuple[bytes | None, bytes]]) -> None:
        if self._is_backed_up:  # Queue nothing more behind messages that are stuck.
            self._wait(0.05)
        try:
            for key, value in messages:
                self._producer.send(self._topic, value, key).add_errback(self._failed)
        except errors.KafkaError as error:
            raise self._unavailable(error) from None

    def _failed(self, error: Exception) -> None:
        self._failure = error

    def _unavailable(self, error: Exception) -> SinkUnavailable:
        return SinkUnavailable(f'cannot write topic "{self._topic}" at {self._servers}: {error}')

    def _wait(self, timeout_s: float) -> None:
        self._is_backed_up = True
        try:
            self._producer.flush(timeout_s)
        except errors.KafkaError as error:
            raise self._unavailable(error) from None
        self._is_backed_up, failure, self._failure = False, self._failure, None
        if failure:
            raise self._unavailable(failure)

    def flush(self) -> None:
        self._wait(_WAIT_S)

    def close(self, *, complete: bool) -> None:
        self._producer.close(timeout=0 if self._is_backed_up else 1)
