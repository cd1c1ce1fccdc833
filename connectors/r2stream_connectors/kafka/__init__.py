"""Apache Kafka, through kafka-python."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from r2stream.io import Is, Options, option


@dataclass(frozen=True, repr=False)
class KafkaOptions(Options):
    start: str = option(
        "earliest", "Where a topic is first read from: earliest, latest or a time.", "WHEN", Is.PEEKED
    )
    kafka: Mapping[str, Any] = option(
        {}, "A kafka-python setting. Put secrets in the environment.", "NAME=VALUE", Is.PEEKED | Is.FOR_SINKS
    )
    group: str | None = option(None, "Also commit offsets to this consumer group, for lag tools.", "NAME")
    accept_loss: bool = option(False, "Go on although records have aged out, or cannot be read.")
    registry: str | None = option(
        None, "A Schema Registry, for Avro and Protobuf.", "URL", Is.PEEKED, envvar="R2STREAM_REGISTRY"
    )
    schema: str | None = option(None, "An .avsc or .proto file, in place of a registry.", "FILE", Is.PEEKED)
