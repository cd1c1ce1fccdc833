"""Results to an object store. An object cannot grow, so a run that goes on writes a new one for each delivery."""

import secrets
import tempfile
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from posixpath import splitext
from typing import BinaryIO

import pyarrow as pa

from r2stream.errors import InputError
from r2stream.io import Options, Sink, SinkUnavailable
from r2stream_connectors.files.sinks import FORMATS, FileSink
from r2stream_connectors.files.volumes import Unavailable
from r2stream_connectors.stores.clients import checked_url, split_url
from r2stream_connectors.stores.store import Store

# Or a year would leave tens of millions of objects.
_PAUSE_S = 30.0


def parts_folder(url: str) -> str:
    return f"{splitext(url)[0]}-parts"


class StoreSink(Sink):
    remembers = False
    streams = True

    def __init__(self, url: str, _options: Options) -> None:
        self._url = checked_url(url)
        self._suffix = splitext(split_url(self._url)[1])[1].lower()
        if self._suffix not in FORMATS:
            raise InputError(f"cannot tell a format from {self._url}. End it in .jsonl, .csv or .parquet")
        self._store, self._is_continuous = Store(waits=False), False
        self._draft: tuple[FileSink, BinaryIO] | None = None
        self._ready_at_s = 0.0

    def start(self, *, continuous: bool) -> None:
        self._is_continuous = continuous
        self._store = Store(waits=not continuous, has_answered=True)

    def is_ready(self, *, is_thorough: bool) -> bool:
        return is_thorough and time.monotonic() >= self._ready_at_s

    def _writer(self) -> FileSink:
        if self._draft is None:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            self._draft = FORMATS[self._suffix](None), file
            self._draft[0].start_in(file)
        return self._draft[0]

    def write(self, results: pa.Table) -> None:
        if results.num_rows or not self._is_continuous:
            self._writer().write(results)

    def publish(self, messages: Sequence[tuple[bytes | None, bytes]]) -> None:
        self._writer().publish(messages)

    def _send(self, url: str) -> None:
        """After a failure the windows are written again, so the draft is dropped either way."""
        draft, self._draft = self._draft, None
        if draft:
            with draft[1] as file:
                draft[0].close(complete=True)
                self._store.upload(url, file)

    def flush(self) -> None:
        if self._is_continuous:
            self._ready_at_s = time.monotonic() + _PAUSE_S
            name = f"{datetime.now(UTC):%Y-%m-%d/%H%M%S-%f}-{secrets.token_hex(4)}{self._suffix}"
            try:
                self._send(f"{parts_folder(self._url)}/{name}")
            except Unavailable as error:
                raise SinkUnavailable(str(error)) from None

    def close(self, *, complete: bool) -> None:
        if complete and not self._is_continuous:
            self._send(self._url)
        elif self._draft:
            with self._draft[1]:
                self._draft[0].close(complete=False)
