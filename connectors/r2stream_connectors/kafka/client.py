"""Addresses, client settings and connecting, for both the source and the sink."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from kafka import KafkaConsumer, KafkaProducer, errors

from r2stream.errors import ConnectorError, InputError
from r2stream_connectors.kafka.logins import OAUTH_SETTINGS, with_login
from r2stream_connectors.kafka.seam_network import Network

ENVIRONMENT_PREFIX = "R2STREAM_KAFKA_"
CONNECT_TIMEOUT_MS = 8000
_SHARED_DEFAULTS = {
    "client_id": "r2stream",
    "bootstrap_timeout_ms": CONNECT_TIMEOUT_MS,
    "reconnect_backoff_max_ms": 2000,
    "metrics_enabled": False,
}
_TEXT_SETTING = re.compile(r"password|username|_id$|_rack$|_name$|file$|^sasl_oauthbearer_")
_REFUSALS = (errors.SaslAuthenticationFailedError, errors.UnsupportedSaslMechanismError)


class Address(NamedTuple):
    servers: str
    topics: tuple[str, ...]


def parse_address(url: str) -> Address:
    if "@" in url:  # Do not repeat it: it holds a password.
        advice = f"Set {ENVIRONMENT_PREFIX}SASL_PLAIN_PASSWORD instead"
        raise InputError(f"a Kafka address takes no password. {advice}")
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
    ours = [name for name in os.environ if name.startswith(ENVIRONMENT_PREFIX)]
    pairs = (*given.items(), *((name.removeprefix(ENVIRONMENT_PREFIX), os.environ[name]) for name in ours))
    settings = {re.sub(r"[.-]", "_", name.lower()): value for name, value in pairs}
    known = {*KafkaConsumer.DEFAULT_CONFIG, *KafkaProducer.DEFAULT_CONFIG, *OAUTH_SETTINGS}
    for name in settings.keys() - known:
        advice = "Settings have kafka-python's names, such as security_protocol"
        raise InputError(f'unknown Kafka setting "{name}". {advice}')
    taken = {*client.DEFAULT_CONFIG, *OAUTH_SETTINGS}
    return with_login({name: _typed(name, value) for name, value in settings.items() if name in taken})


def in_words(error: Exception, settings: Mapping[str, Any]) -> str:
    """On one line, and with no password, which a broker's refusal may echo."""
    words = str(error)
    for name, value in settings.items():
        if value and ("password" in name or "proxy" in name):
            words = words.replace(str(value), "…")
    return " ".join(words.split())


def connect(client: Any, servers: str, settings: Mapping[str, Any]) -> Any:
    network = Network()
    own = {"bootstrap_servers": servers.split(","), "kafka_client": network}
    try:
        return client(**_SHARED_DEFAULTS | dict(settings) | own)
    except (errors.KafkaError, OSError, ValueError, TypeError, AssertionError) as error:
        # The client retries a failed login until it times out, so its own error says only that.
        refusals = [each for each in network.failures if isinstance(each, _REFUSALS)]
        cause = (refusals or network.failures or [error])[-1]
        network.close()
        advice = "the address and security_protocol"
        if refusals:
            login = "user name, password" if settings.get("sasl_plain_username") else "login's rights"
            advice = f"the {login} and sasl_mechanism"
        why = in_words(cause, settings)
        raise ConnectorError(f"cannot connect to Kafka at {servers}: {why}. Check {advice}") from None
