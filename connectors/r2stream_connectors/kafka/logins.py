"""SASL mechanisms that need more than a password: OAUTHBEARER and MSK IAM."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus, urlsplit

from kafka.net.sasl.oauth import AbstractTokenProvider

from r2stream import io
from r2stream.errors import ConnectorError, InputError

_PREFIX = "sasl_oauthbearer_"
# kafka-python takes only a Python object, so these are ours. All but the file have librdkafka's names.
_OAUTH_NAMES = ("token_endpoint_url", "client_id", "client_secret", "scope", "extensions", "token_file")
OAUTH_SETTINGS = {_PREFIX + name for name in _OAUTH_NAMES}
# A connection logs in again near the end of its token's life, and must then get a newer one.
_REUSED_SHARE = 0.5
_OAUTH_ERRORS = ("invalid_client", "invalid_scope", "unauthorized_client", "invalid_request", "invalid_grant")


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """From a file that something else keeps fresh, or by OAuth's client credentials grant."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        self._settings = settings
        self._token = ""
        self._renew_at_s = self._expires_at_s = 0.0
        pairs = [pair.strip() for pair in settings.get("extensions", "").split(",") if pair.strip()]
        if not all("=" in pair for pair in pairs):
            raise InputError(f"{_PREFIX}extensions takes NAME=VALUE,NAME=VALUE")
        self._extensions = dict(pair.split("=", 1) for pair in pairs)
        if "token_file" in settings:
            return
        if not settings.keys() >= {"token_endpoint_url", "client_id", "client_secret"}:
            raise InputError(
                f"OAUTHBEARER needs the Kafka settings {_PREFIX}token_endpoint_url, {_PREFIX}client_id and "
                f"{_PREFIX}client_secret, or else {_PREFIX}token_file"
            )
        url = urlsplit(settings["token_endpoint_url"])
        if url.scheme not in ("http", "https") or not url.hostname or "@" in url.netloc:
            raise InputError(f"{_PREFIX}token_endpoint_url takes an https:// address with no user name in it")

    def extensions(self) -> dict[str, str]:
        return self._extensions

    def token(self) -> str:
        if "token_file" in self._settings:
            try:
                return Path(self._settings["token_file"]).read_text("utf-8-sig").strip()
            except (OSError, UnicodeError) as error:
                # Not the path, in case the token itself was given for it.
                why = getattr(error, "strerror", "it is not text")
                raise ConnectorError(f"cannot read {_PREFIX}token_file: {why}") from None
        if time.monotonic() >= self._renew_at_s:
            try:
                self._renew()
            except ConnectorError:
                if time.monotonic() >= self._expires_at_s:
                    raise
        return self._token

    def _renew(self) -> None:
        settings, asked_s = self._settings, time.monotonic()
        form = {"grant_type": "client_credentials"}
        if "scope" in settings:
            form["scope"] = settings["scope"]
        login = (quote_plus(settings["client_id"]), quote_plus(settings["client_secret"]))
        # Only known words of its answer are repeated, since it may echo the secret.
        try:
            answer = io.http_request(
                "POST", settings["token_endpoint_url"], login, data=form, allow_redirects=False
            )
            if answer.status_code >= 300:
                codes = "".join(f" ({code})" for code in _OAUTH_ERRORS if code in answer.text)
                raise OSError(
                    f"it answers with status {answer.status_code}{codes}. Check the client's id, secret and scope"
                )
            grant = json.loads(answer.content)
            self._token, life_s = str(grant["access_token"]), float(grant.get("expires_in") or 0)
        except OSError as error:
            why = str(error)
        except ValueError, KeyError, TypeError:
            why = f"its answer has no access_token. Check {_PREFIX}token_endpoint_url"
        else:
            self._renew_at_s, self._expires_at_s = asked_s + _REUSED_SHARE * life_s, asked_s + life_s
            return
        host = urlsplit(settings["token_endpoint_url"]).hostname
        raise ConnectorError(f"cannot get a token from {host}: {why}")


def _check_msk(settings: Mapping[str, Any]) -> None:
    """kafka-python signs the login, but fails obscurely without each of these."""
    if settings.get("security_protocol") != "SASL_SSL":
        raise InputError("AWS_MSK_IAM needs the Kafka setting security_protocol=SASL_SSL")
    try:
        from botocore.exceptions import BotoCoreError, ClientError  # type: ignore[import-untyped, import-not-found, unused-ignore]
        from botocore.session import Session  # type: ignore[import-untyped, import-not-found, unused-ignore]
    except ImportError:
        raise InputError("AWS_MSK_IAM needs botocore. Install the extra: r2stream[msk]") from None
    try:
        session = Session()
        if not session.get_config_variable("region"):
            raise InputError("AWS_MSK_IAM needs the cluster's region. Set AWS_DEFAULT_REGION")
        if not (credentials := session.get_credentials()):
            advice = "Give the process a role, or set AWS_PROFILE"
            raise InputError(f"AWS_MSK_IAM finds no AWS credentials. {advice}")
        credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise ConnectorError(f"AWS_MSK_IAM cannot get AWS credentials: {error}") from None


def with_login(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as kafka-python takes them. Raises at once where a login cannot work."""
    own = {name.removeprefix(_PREFIX): str(settings[name]) for name in settings.keys() & OAUTH_SETTINGS}
    rest = {name: value for name, value in settings.items() if name not in OAUTH_SETTINGS}
    mechanism = settings.get("sasl_mechanism")
    if mechanism == "AWS_MSK_IAM":
        _check_msk(settings)
    has_provider = isinstance(settings.get("sasl_oauth_token_provider"), AbstractTokenProvider)
    if mechanism == "OAUTHBEARER" and not has_provider:
        if not str(settings.get("security_protocol")).startswith("SASL_"):
            raise InputError("OAUTHBEARER needs the Kafka setting security_protocol=SASL_SSL")
        rest["sasl_oauth_token_provider"] = _Tokens(own)
        rest["sasl_oauth_token_provider"].token()
    return rest
