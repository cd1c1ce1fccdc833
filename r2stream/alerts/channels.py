"""How one event is put to each kind of address: a webhook, a topic, or a service that Apprise knows."""

import hashlib
import html
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin, urlsplit

import msgspec

from r2stream import io
from r2stream.alerts.ledger import headline
from r2stream.errors import ConnectorError, InputError
from r2stream.store.checkpoint import Event

# Not 302 or 303, with which a login page answers, and would then take anything.
_MOVED = (301, 307, 308)
_MAX_REDIRECTS = 3
_BAD_CONTENT = (400, 413, 422)
_MENTION = re.compile(r"@(?=everyone|here|channel|room|all\b)|(?<=<)@")
_WAYS = "kafka://HOST:PORT/TOPIC, an http(s):// webhook with no user name in it, or an address of Apprise's"


class Refused(ConnectorError):
    """For what is in this event, so that others may still go."""


class Channel(NamedTuple):
    # The address without its secrets.
    label: str
    # Raises unless the event has arrived.
    send: Callable[[Event], None]


def alert_of(event: Event) -> bytes:
    """The same for a firing and its resolution."""
    return msgspec.json.encode(
        [event.get(name) for name in ("monitor", "rule", "segment", "title")], order="sorted"
    )


def _failure(status: int) -> ConnectorError:
    advice = ", a redirect that is not followed. Give its final address" if 300 <= status < 400 else ""
    return (Refused if status in _BAD_CONTENT else ConnectorError)(f"it answers with status {status}{advice}")


def _post(url: str, event: Event) -> None:
    # Slack reads <...> as links and mentions, so a segment's name must not bring any.
    text = html.escape("\n".join(filter(None, (event["text"], event.get("url")))), quote=False)
    body = msgspec.json.encode({"text": text, "mrkdwn": False, "alert": event})
    headers = {"Content-Type": "application/json"}
    for _ in range(_MAX_REDIRECTS + 1):
        try:
            # The library would follow most redirects with a GET, which has no alert in it.
            answer = io.http_request(
                "POST", url, data=body, headers=headers, allow_redirects=False, stream=True
            )
        except OSError as error:
            raise ConnectorError(str(error)) from None
        answer.close()
        if 200 <= answer.status_code < 300:
            return
        old = urlsplit(url)
        url = urljoin(url, answer.headers.get("Location", ""))
        new = urlsplit(url)
        if (
            answer.status_code not in _MOVED
            or new.hostname != old.hostname
            or new.scheme not in (old.scheme, "https")
        ):
            break
    raise _failure(answer.status_code)


def _publish(sink: io.Sink, event: Event) -> None:
    dropped = getattr(sink, "dropped", 0)
    key = [event[name] for name in ("rule", "segment", "monitor") if name in event]
    sink.publish([(msgspec.json.encode(key), msgspec.json.encode(event))])
    sink.flush()
    if getattr(sink, "dropped", 0) > dropped:
        raise Refused("the topic does not take a message that large. Raise its max.message.bytes")


class _Service:
    """Slack, Teams, PagerDuty, email, and whatever else Apprise reaches."""

    def __init__(self, url: str) -> None:
        scheme = io.scheme_of(url)
        try:
            import apprise
        except ImportError:
            raise InputError(
                f"--alert-to {scheme}:// needs Apprise. Install the extra: r2stream[notify]"
            ) from None
        logging.getLogger("apprise").propagate = False  # Its lines hold parts of addresses.
        asset = apprise.AppriseAsset(
            app_id="r2stream", app_desc="r2stream", image_url_mask="", async_mode=False, http_redirects=False
        )
        self._service: Any = apprise.Apprise.instantiate(url, asset)
        if self._service is None:
            raise InputError(f"Apprise cannot read this {scheme}:// address. --alert-to takes {_WAYS}")
        self._apprise = apprise.Apprise(self._service, asset)
        smtp_host = getattr(self._service, "smtp_host", "")
        self._is_email = bool(smtp_host)
        self._own_link = getattr(self._service, "click", None)
        # In most, what looks like the host is a token.
        self.label = f"{scheme}://{smtp_host}"

    def _message(self, event: Event) -> tuple[str, str]:
        """The body and its format. The text is cut to what the service takes, and the link is kept."""
        from apprise.conversion import text_to_markdown

        link = event.get("url") or ""
        text = event["text"] if self._is_email else _MENTION.sub("@\N{ZERO WIDTH SPACE}", event["text"])
        limit = self._service.body_maxlen
        if len(link) > limit // 2:
            link = ""
        if len(text) + len(link) >= limit:
            text = text[: limit - len(link) - 2] + "…"
        if link and self._service.resolve_format("text") == "markdown":
            return (
                f"{text_to_markdown(text)}\n\n[Open the dashboard]({quote(link, '%/:?#&=+[]')})",
                "markdown",
            )
        return f"{text}\n{link}" if link else text, "text"

    def send(self, event: Event) -> None:
        service = self._service
        if hasattr(service, "dedup"):  # PagerDuty closes the incident that has the same key.
            service.action = "map"
            service.dedup = hashlib.sha256(alert_of(event) + str(event.get("since")).encode()).hexdigest()
            service.click = event.get("url") or self._own_link
        body, body_format = self._message(event)
        # Other services would show the title twice, and some as markup.
        subject = " ".join(headline(event).split()) if self._is_email else ""
        kind = "failure" if event["state"] == "firing" else "success"
        result = self._apprise.notify(body, subject, kind, body_format)
        if not result:
            status = re.search(r"error=([0-9]{3})\b", " ".join(entry.message for entry in result.logs()))
            raise (
                _failure(int(status[1]))
                if status
                else ConnectorError("it cannot be reached, or refuses the login or the message")
            )


@contextmanager
def open_channel(url: str, options: Mapping[str, Any]) -> Iterator[Channel]:
    scheme = io.scheme_of(url)
    if scheme == "kafka":
        sink = io.open_sink(url, options)
        try:
            yield Channel(url.rstrip("/").rpartition("/")[0], partial(_publish, sink))
        finally:
            sink.close(complete=True)
    elif scheme not in ("http", "https", "file"):
        service = _Service(url)
        yield Channel(service.label, service.send)
    elif found := re.match(r"https?://([\w.-]+|\[[\w:.]+\])(:[0-9]+)?([/?#]|$)", url, re.IGNORECASE):
        yield Channel(f"{scheme}://{found[1]}", partial(_post, url))
    else:
        raise InputError(f"--alert-to takes {_WAYS}")
