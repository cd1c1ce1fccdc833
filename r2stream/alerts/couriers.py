"""Getting alerts to one address, on a thread, so that reading never waits and none is lost unsaid."""

import hashlib
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

from r2stream.alerts.channels import Channel, Refused, alert_of, open_channel
from r2stream.alerts.ledger import headline
from r2stream.errors import ConnectorError, log
from r2stream.store.checkpoint import Event as Event

_FIRST_PAUSE_S = 0.5
_MAX_PAUSE_S = 60.0
# A run that ends waits this long for each event, and for all.
_PATIENCE_S = 10.0
_MAX_CLOSING_S = 60.0
_MAX_UNSENT = 1000
_MISSED = "missed_alerts"
_NAMED_MISSED = 10

# These log whole addresses. Apprise hands the context on to its own threads.
_is_delivering = ContextVar("is_delivering", default=False)
for _name in ("urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_name).addFilter(lambda _: not _is_delivering.get())


def _folded(events: list[Event]) -> list[Event]:
    """With one report in place of the alerts that both fire and resolve in these. The rest say how things stand."""
    firing: dict[bytes, Event] = {}
    over: list[tuple[Event, Event]] = []
    for event in events:
        if event["state"] == "firing":
            firing[alert_of(event)] = event
        elif fired := firing.pop(alert_of(event), None):
            over.append((fired, event))
    if len(over) < 2:
        return events
    count = sum(fired.get("count", 1) for fired, _ in over)
    titles = list(
        dict.fromkeys(title for fired, _ in over for title in fired.get("titles", [fired["title"]]))
    )
    since = min(fired["time"] for fired, _ in over)
    detail = (
        f"{count:,} alerts fired and resolved since {since} while none could be sent here, among them: "
        f"{'; '.join(titles[:_NAMED_MISSED])}. The log has each."
    )
    report = {name: over[0][0][name] for name in over[0][0].keys() & {"monitor"}}
    report |= {"rule": _MISSED, "segment": {}, "time": since, "title": "missed alerts", "detail": detail}
    report |= {"count": count, "titles": titles[:_NAMED_MISSED]}
    gone = {id(event) for pair in over for event in pair}
    reports = (report | {"state": state} for state in ("firing", "resolved"))
    return [event for event in events if id(event) not in gone] + [
        each | {"text": f"{headline(each)}: {detail}"} for each in reports
    ]


class Courier:
    """Events go in order, each until it is taken. One that is refused for its content holds no other up."""

    def __init__(self, url: str, channel: Channel) -> None:
        # An address is a secret, so only a hash of it is stored, and only its label is shown.
        self.name = hashlib.sha256(url.encode()).hexdigest()[:16]
        self.label = channel.label
        self._send = channel.send
        self.unsent: list[Event] = []
        # Why some of them cannot go.
        self.trouble: str | None = None
        # The index of the one that is being tried. Those before it were refused.
        self._turn = 0
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(
            target=self._deliver, name="r2stream-alerts", daemon=True, context=copy_context()
        )
        self._thread.start()

    def take(self, events: list[Event]) -> None:
        with self._lock:
            unsent = self.unsent + events
            if len(unsent) > _MAX_UNSENT and self.trouble:
                # One that was tried may have arrived, and then needs its resolution.
                unsent[self._turn + 1 :] = _folded(unsent[self._turn + 1 :])
            self.unsent = unsent
        self._wake.set()

    def _deliver(self) -> None:
        _is_delivering.set(True)
        pause_s = _FIRST_PAUSE_S
        while True:
            self._wake.clear()
            is_last = self._is_closing
            self._send_all()
            if is_last:
                return
            self._wake.wait(pause_s if self.trouble else None)
            pause_s = min(2 * pause_s, _MAX_PAUSE_S) if self.trouble else _FIRST_PAUSE_S

    def _send_all(self) -> None:
        while self._turn < len(self.unsent):
            try:
                self._send(self.unsent[self._turn])
            except Exception as error:
                # Only our own errors are sure to hold no part of the address.
                why = str(error) if isinstance(error, ConnectorError) else type(error).__name__
                if why != self.trouble:
                    log.warning("cannot send an alert to %s, and will keep trying: %s", self.label, why)
                self.trouble = why
                if not isinstance(error, Refused):
                    break
                with self._lock:
                    self._turn += 1
            else:
                self._note_sent()
        with self._lock:
            self._turn = 0

    def _note_sent(self) -> None:
        """Older news of the same alert must not arrive after this."""
        with self._lock:
            *refused, sent = self.unsent[: self._turn + 1]
            kept = [event for event in refused if alert_of(event) != alert_of(sent)]
            self.unsent = kept + self.unsent[self._turn + 1 :]
            self._turn = len(kept)
        for event in refused:
            if event not in kept:
                log.warning(
                    "%s refused this, and has since taken newer news of it: %s", self.label, event["text"]
                )
        if not kept:
            self.trouble = None

    def close(self) -> None:
        """Tries once more, for as long as events keep going."""
        self._is_closing = True
        self._wake.set()
        deadline_s = time.monotonic() + _MAX_CLOSING_S
        while self._thread.is_alive() and time.monotonic() < deadline_s:
            waiting = len(self.unsent)
            self._thread.join(_PATIENCE_S)
            if len(self.unsent) == waiting:
                break
        if self.unsent:
            log.warning(
                "%d alerts have not reached %s. Only --state keeps them for the next run",
                len(self.unsent),
                self.label,
            )


@contextmanager
def open_courier(url: str, options: Mapping[str, Any]) -> Iterator[Courier]:
    with open_channel(url, options) as channel:
        yield Courier(url, channel)
