"""The alert that a monitor has failed while its process goes on, so that nothing else would notice."""

import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from r2stream.alerts.channels import Channel, open_channel
from r2stream.alerts.couriers import Courier
from r2stream.alerts.ledger import Ledger
from r2stream.alerts.options import AlertOptions
from r2stream.io import scheme_of
from r2stream.store.checkpoint import AlertNotes
from r2stream.text.times import now_us

MONITOR_FAILED = "monitor_failed"


def _file_of(state: os.PathLike[str] | str) -> Path:
    return Path(f"{os.fspath(state)}-failed")


def stored_failure(state: os.PathLike[str] | str) -> AlertNotes:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(_file_of(state).read_bytes(), type=AlertNotes)
    return AlertNotes()


class FailureAlert:
    """It is kept beside the state file, since that may be what has failed."""

    def __init__(
        self, monitor: str, state: Path | None, options: AlertOptions, connector_options: Mapping[str, Any]
    ) -> None:
        self._monitor, self._options, self._connector_options = monitor, options, connector_options
        self._file = state and _file_of(state)
        self._stack, self._notes = ExitStack(), stored_failure(state) if state else AlertNotes()
        self._ledger: Ledger | None = None
        # Only another thread can tell that the monitor's own hangs.
        self._lock = threading.Lock()

    def _courier(self, url: str) -> Courier:
        """It connects only to send, and so keeps trying: the broker that is down may be why the monitor failed."""
        opened = cache(lambda: self._stack.enter_context(open_channel(url, self._connector_options)))
        return Courier(url, Channel(f"{scheme_of(url)}://", lambda event: opened().send(event)))

    def _opened(self) -> Ledger:
        if self._ledger is None:
            couriers = list(map(self._courier, self._options.alert_to))
            self._ledger = Ledger(self._notes, couriers, self._monitor, self._options.public_url)
        return self._ledger

    def _set(self, problem: str | None, recovery: str | None) -> None:
        with self._lock:
            ledger = self._opened()
            ledger.now_us = now_us()
            ledger.set(MONITOR_FAILED, problem, recovery)
            self._keep(ledger.settle([MONITOR_FAILED]))
            ledger.send()

    def _keep(self, notes: AlertNotes) -> None:
        self._notes = notes
        with suppress(OSError):  # A full disk must not keep the alert from going.
            if self._file and self._is_pending:
                self._file.write_bytes(msgspec.json.encode(notes))
            elif self._file:
                self._file.unlink(missing_ok=True)

    @property
    def _is_pending(self) -> bool:
        return bool(self._notes.firing or any(self._notes.unsent.values()))

    def fire(self, why: str) -> None:
        self._set(f"{why}. Its scores are not being judged.", None)

    def resolve(self) -> None:
        """Call it again and again: it is forgotten once its end has been sent."""
        if self._is_pending:
            self._set(None, "it is running again")

    def close(self) -> None:
        with self._lock, self._stack:
            if self._ledger:
                self._keep(self._ledger.close())
