"""Delivering alerts to a webhook or a topic, on a thread, so that reading never waits."""

import hashlib
import http.client
import logging
import threading
import urllib.error
import urllib.request
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import msgspec

from r2stream.errors import ConnectorError, InputError
from r2stream.io import open_sink, scheme_of

log = logging.getLogger("r2stream")

Event = dict[str, Any]
_TIMEOUT_S = 5.0
_MAX_PAUSE_S = 60.0
_MAX_UNSENT = 1000


def _post(url: str, event: Event) -> None:
    # Slack reads <...> as links and mentions, so a segment's name must not bring any.
    text = event["text"].replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    body = msgspec.json.encode({"text": text, "mrkdwn": False, "alert": event})
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        urllib.request.urlopen(request, timeout=_TIMEOUT_S).close()
    except urllib.error.HTTPError as error:
        if error.code >= 500 or error.code in (408, 429):
            raise
        log.warning("the webhook at %s refused an alert with status %d", urlsplit(url).hostname, error.code)


class Courier:
    """Events go in order, each until it is taken."""

    def __init__(self, url: str, send: Callable[[Event], None]) -> None:
        # A webhook's address is a secret, so only a hash of it is stored, and only its host is logged.
        self.name = hashlib.sha256(url.encode()).hexdigest()[:16]
        self._host, self._send = urlsplit(url).hostname, send
        self.unsent: deque[Event] = deque()
        # Why the first of them cannot go.
        self.trouble: str | None = None
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._deliver, name="r2stream-alerts", daemon=True)
        self._thread.start()

    def take(self, events: list[Event]) -> None:
        room = max(_MAX_UNSENT - len(self.unsent), 0)
        if len(events) > room:
            log.warning("%d alerts are waiting for %s; newer ones are only logged", _MAX_UNSENT, self._host)
        self.unsent.extend(events[:room])
        self._wake.set()

    def _deliver(self) -> None:
        pause_s = 0.5
        while self.unsent or not self._closing.is_set():
            if not self.unsent:
                self._wake.wait()
                self._wake.clear()
                continue
            try:
                self._send(self.unsent[0])
            except (OSError, http.client.HTTPException, ConnectorError) as error:
                # Only our own errors are sure to hold no part of a webhook's address.
                why = str(error) if isinstance(error, ConnectorError) else type(error).__name__
                if why != self.trouble:
                    log.warning("cannot send an alert to %s, and will keep trying: %s", self._host, why)
                self.trouble = why
                if self._closing.wait(pause_s):
                    return
                pause_s = min(2 * pause_s, _MAX_PAUSE_S)
            else:
                self.unsent.popleft()
                self.trouble = None
                pause_s = 0.5

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join(_TIMEOUT_S)


@contextmanager
def open_courier(url: str, options: Mapping[str, Any]) -> Iterator[Courier]:
    if scheme_of(url) in ("http", "https") and urlsplit(url).hostname and "@" not in urlsplit(url).netloc:
        yield Courier(url, lambda event: _post(url, event))
    elif scheme_of(url) == "kafka":
        sink = open_sink(url, options)

        def publish(event: Event) -> None:
            sink.publish(
                [(msgspec.json.encode([event["rule"], event["segment"]]), msgspec.json.encode(event))]
            )
            sink.flush()

        try:
            yield Courier(url, publish)
        finally:
            sink.close(complete=True)
    else:
        raise InputError(
            "--alert-to takes kafka://HOST:PORT/TOPIC, or an http(s):// webhook with no user name in it"
        )
