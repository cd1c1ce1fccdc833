"""Objects as files: each is fetched whole, and many at once, ahead of their turn."""

import time
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from typing import Any, BinaryIO

import pyarrow as pa

from r2stream_connectors.files.bundles import MAX_FILES, SMALL_BYTES
from r2stream_connectors.files.delimited import SETTLE_S
from r2stream_connectors.files.volumes import DISK, Found, Signature, Volume, is_url
from r2stream_connectors.stores.clients import CONNECTIONS
from r2stream_connectors.stores.store import Entry, Store

type _Copy = bytes | BinaryIO

_AHEAD_BYTES = 64 << 20
_AHEAD_OBJECTS = 8 * CONNECTIONS


class _Stamp(Signature):
    """An object is never half written, so nothing is gained by waiting for it to be still."""

    __slots__ = ()

    @property
    def age_s(self) -> float:
        return max(super().age_s, 2 * SETTLE_S)


class Objects(Volume):
    def __init__(self, store: Store) -> None:
        self.store = store
        self._pool = ThreadPoolExecutor(CONNECTIONS, "r2stream-fetch")
        self._coming: deque[Found] = deque()
        self._fetches: dict[str, tuple[Found, Future[_Copy]]] = {}
        self._fetching_bytes, self._is_reading = 0, False
        # The members of a bundle may have to be read again, one by one.
        self._recent: OrderedDict[tuple[str, Signature], bytes] = OrderedDict()
        self._recent_s, self._settled_at_s = 0, 0.0

    def found(self, entry: Entry) -> Found:
        # Each version is another file.
        stamp = _Stamp(entry.modified_s + 1, entry.size or 0, entry.modified_s * 10**9, 0)
        return Found(entry.url, entry.url, stamp, self)

    def note_listing(self, newest_s: int) -> None:
        """Times are in whole seconds, so a version that is fetched within its second could be replaced unseen.

        That second is over once a later one has been listed, or a second after the listing.
        """
        self._recent_s, self._settled_at_s = newest_s, time.monotonic() + 1

    def find(self, name: str) -> Found | None:
        if not is_url(name):
            return DISK.find(name)
        entry = self.store.entry(name)
        return None if entry is None or entry.size is None else self.found(entry)

    def now(self, found: Found) -> Signature | None:
        return found.signature

    def _download(self, found: Found) -> _Copy:
        if found.signature.modified_ns >= self._recent_s * 10**9:
            time.sleep(max(self._settled_at_s - time.monotonic(), 0))
        return self.store.download(found.path, found.signature.size)

    def _fetch_ahead(self) -> None:
        """In bursts, since a thread that is woken for each object takes the GIL from the one that decodes."""
        if len(self._fetches) > _AHEAD_OBJECTS // 2:
            return
        while self._coming and len(self._fetches) < _AHEAD_OBJECTS and self._fetching_bytes < _AHEAD_BYTES:
            found = self._coming.popleft()
            self._fetches[found.path] = found, self._pool.submit(self._download, found)
            self._fetching_bytes += found.signature.size

    def _take_next(self) -> tuple[Found, Future[_Copy]]:
        found, fetch = self._fetches.pop(next(iter(self._fetches)))
        self._fetching_bytes -= found.signature.size
        return found, fetch

    def open(self, found: Found) -> BinaryIO:
        version = found.path, found.signature
        copy = self._recent[version] if version in self._recent else self._fetched(found)
        if not isinstance(copy, bytes):
            return copy
        if self._is_reading and len(copy) <= SMALL_BYTES:
            self._recent[version] = copy
            if len(self._recent) > 2 * MAX_FILES:
                self._recent.popitem(last=False)
        return BytesIO(copy)

    def _fetched(self, found: Found) -> _Copy:
        while found.path in self._fetches:
            first, fetch = self._take_next()
            self._fetch_ahead()
            if first.path == found.path and first.signature == found.signature:
                return fetch.result()
            fetch.cancel()
        return self._download(found)

    @contextmanager
    def for_arrow(self, _found: Found, raw: Any) -> Iterator[pa.NativeFile]:
        yield pa.BufferReader(raw.getvalue()) if isinstance(raw, BytesIO) else raw

    @contextmanager
    def reading(self, files: Sequence[Found]) -> Iterator[None]:
        self._is_reading = True
        self._coming.extend(files)
        self._fetch_ahead()
        try:
            yield
        finally:
            self._is_reading = False
            self._coming.clear()
            self._recent.clear()
            while self._fetches:
                self._take_next()[1].cancel()

    def close(self) -> None:
        self.store.close()
        self._pool.shutdown(wait=False, cancel_futures=True)
