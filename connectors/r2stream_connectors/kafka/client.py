"""Addresses, client settings and connecting, for both the source and the sink."""

import logging
import os
import re
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from kafka.errors import KafkaError

from r2stream.errors import ConnectorError, InputError

ENVIRONMENT_PREFIX = "R2STREAM_KAFKA_"
CONNECT_TIMEOUT_MS = 8000
_SHARED_DEFAULTS = {
    "client_id": "r2stream",
    "bootstrap_timeout_ms": CONNECT_TIMEOUT_MS,
    "reconnect_backoff_max_ms": 2000,
    "metrics_enabled": False,
}
_TEXT_SETTING = re.compile(r"password|username|_id$|_rack$|_name$|file$")


class Address(NamedTuple):
    servers: str
    topics: tuple[str, ...]


def parse_address(url: str) -> Address:
    if "@" in url:  # Do not repeat it: it holds a password.
        raise InputError(
            f"a Kafka address takes no password. Set {ENVIRONMENT_PREFIX}SASL_PLAIN_PASSWORD instead"
        )
    match = re.fullmatch(r"kafka://([\w.:,\[\]-]+)/([\w.-]+(?:,[\w.-]+)*)/?", url, re.ASCII | re.IGNORECASE)
    if not match:
        raise InputError(f"{url.partition('?')[0]} is not a Kafka address. Write kafka://HOST:PORT/TOPIC")
    return Address(match[1], tuple(match[2].split(",")))


def _typed(name: str, value: Any) -> Any:
    """Flags and the environment give text, where the client wants numbers and booleans."""
    if not isinstance(value, str) or _TEXT_SETTING.search(name):
        return value
    try:
        return msgspec.json.decode(value.lower(), type=bool | int)
    except msgspec.DecodeError:
        return value


def user_settings(given: Mapping[str, Any], client: Any) -> dict[str, Any]:
    """The user's settings that `client`, a kafka-python class, takes."""
    from kafka import KafkaConsumer, KafkaProducer

    from_environment = {
        name.removeprefix(ENVIRONMENT_PREFIX): value
        for name, value in os.environ.items()
        if name.startswith(ENVIRONMENT_PREFIX)
    }
    settings = {
        re.sub(r"[.-]", "_", name.lower()): value
        for name, value in (*given.items(), *from_environment.items())
    }
    for name in settings.keys() - KafkaConsumer.DEFAULT_CONFIG.keys() - KafkaProducer.DEFAULT_CONFIG.keys():
        raise InputError(
            f'unknown Kafka setting "{name}". Settings have kafka-python\'s names, such as security_protocol'
        )
    return {name: _typed(name, value) for name, value in settings.items() if name in client.DEFAULT_CONFIG}


class _Complaints(logging.Handler):
    """kafka-python retries a failed login until it times out, and gives the cause only to its log."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.last = self.refusal = ""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if match := re.search(
            r"(SaslAuthenticationFailed|UnsupportedSaslMechanism)\w*(?:(?! \(backoff).)*", message
        ):
            self.refusal = match[0]
        elif match := re.match(
            r"Bootstrap (?:connection|attempt) to \S+ failed: (.*) \(backoff", message, re.DOTALL
        ):
            self.last = match[1]


_connecting = threading.Lock()


def connect(client: Any, servers: str, settings: Mapping[str, Any]) -> Any:
    complaints, library_log = _Complaints(), logging.getLogger("kafka")
    with _connecting:
        library_log.addHandler(complaints)
        try:
            return client(**_SHARED_DEFAULTS | dict(settings) | {"bootstrap_servers": servers.split(",")})
        except (KafkaError, OSError, ValueError, TypeError, AssertionError) as error:
            cause = " ".join((complaints.refusal or complaints.last or str(error)).split())
            for name, value in settings.items():
                cause = cause.replace(str(value), "…") if "password" in name and value else cause
            advice = (
                "the user name, password and sasl_mechanism"
                if complaints.refusal
                else "the address and security_protocol"
            )
            raise ConnectorError(f"cannot connect to Kafka at {servers}: {cause}. Check {advice}") from None
        finally:
            library_log.removeHandler(complaints)
