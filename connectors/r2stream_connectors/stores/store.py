"""Requests to object stores, by URL. Each either answers or raises `Unavailable`."""

import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from r2stream.errors import log
from r2stream_connectors.files.volumes import Changed, Unavailable
from r2stream_connectors.stores.clients import Client, connect, split_url, without_secrets

# A run that ends waits this long for a store that has answered before.
PATIENCE_S = 120.0
# A larger object goes through a temporary file, in requests of this size.
CHUNK_BYTES = 16 << 20
_REFUSAL = re.compile(
    r"ACCESS_DENIED|ACCESS_KEY|SIGNATURE|PERMISSION_DENIED|UNAUTHENTICATED|NO_SUCH_BUCKET|Authori[sz]ation"
    r"|AuthenticationFailed|\b40[13] (Forbidden|Unauthorized)"
)
_WHOLE_ENDINGS = (b"\n", b"PAR1")


class Refused(Unavailable):
    """It takes other credentials, or another address."""


class Entry(NamedTuple):
    url: str
    # None for a folder.
    size: int | None
    # Some answers have finer times than others.
    modified_s: int


def entry_of(url: str, info: Any) -> Entry:
    return Entry(url, info.size, info.mtime_ns // 10**9) if info.is_file else Entry(url, None, 0)


class Store:
    def __init__(self, *, waits: bool, has_answered: bool = False) -> None:
        """If it `waits`, a request outlasts a short outage, once the address has proved right."""
        self._waits, self._has_answered = waits, has_answered
        self._clients: dict[str, Client] = {}
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._said_s = -PATIENCE_S

    def client(self, url: str) -> Client:
        bucket = split_url(url)[0]
        with self._lock:
            if bucket not in self._clients:
                self._clients[bucket] = connect(bucket)
            return self._clients[bucket]

    def ask[T](self, verb: str, url: str, request: Callable[[Any, str], T]) -> T:
        """`request` gets a file system, and the path in it. FileNotFoundError passes."""
        started_s, pause_s = time.monotonic(), 0.25
        while True:
            try:
                client = self.client(url)
                answer = request(client.files, f"{client.root}/{split_url(url)[1]}".rstrip("/"))
                self._has_answered = True
                return answer
            except FileNotFoundError:
                raise
            except (OSError, pa.ArrowException) as error:
                why = f"cannot {verb} {url}: {without_secrets(error)}"
            if _REFUSAL.search(why.partition(url)[2]):
                raise Refused(f"{why}. Check the address and the credentials")
            now_s = time.monotonic()
            if not (self._waits and self._has_answered) or now_s > started_s + PATIENCE_S:
                raise Unavailable(why)
            if now_s > self._said_s + PATIENCE_S:
                self._said_s = now_s
                log.warning("%s. Trying again for up to %.0f s", why, PATIENCE_S)
            if self._closed.wait(pause_s):
                raise Unavailable(why)
            pause_s = min(2 * pause_s, 5.0)

    def entry(self, url: str) -> Entry | None:
        from pyarrow.fs import FileType

        info = self.ask("read", url, lambda files, path: files.get_file_info(path))
        return None if info.type == FileType.NotFound else entry_of(url, info)

    def entries(self, url: str, *, is_deep: bool) -> list[Entry]:
        """What is in a folder. The client follows the listing's pages."""
        from pyarrow.fs import FileSelector

        def request(files: Any, path: str) -> list[Entry]:
            infos = files.get_file_info(FileSelector(path, allow_not_found=True, recursive=is_deep))
            return [entry_of(url + info.path[len(path) :], info) for info in infos]

        return self.ask("list", url, request)

    def open(self, url: str) -> pa.NativeFile:
        """For reads of ranges, whose errors are not explained."""
        return self.ask("read", url, lambda files, path: files.open_input_file(path))

    def read(self, url: str) -> bytes:
        """Of a small object that never changes."""
        return self.ask("read", url, lambda files, path: files.open_input_file(path).read())  # type: ignore[no-any-return]

    def download(self, url: str, size: int) -> bytes | BinaryIO:
        """One version of it, whole. Raises `Changed` unless that has this size."""

        def request(files: Any, path: str) -> bytes | BinaryIO:
            remote = files.open_input_file(path)
            if remote.size() != size:
                raise Changed
            copy: bytes | BinaryIO = remote.read_at(size, 0) if size <= CHUNK_BYTES else _spooled(remote)
            # It is fetched by range, so a version that came meanwhile may have been cut short, or spliced in.
            is_whole = isinstance(copy, bytes) and len(copy) == size and copy.endswith(_WHOLE_ENDINGS)
            if not (is_whole or files.open_input_file(path).metadata() == remote.metadata()):
                raise Changed
            return copy

        try:
            return self.ask("read", url, request)
        except FileNotFoundError:
            raise Changed from None

    def upload(self, url: str, content: BinaryIO) -> None:
        """The object appears whole, or not at all."""

        def request(files: Any, path: str) -> None:
            content.seek(0)
            with files.open_output_stream(path, compression=None) as remote:
                shutil.copyfileobj(content, remote, CHUNK_BYTES)

        self.ask("write", url, request)

    def close(self) -> None:
        """Ends any waiting."""
        self._closed.set()


def _spooled(remote: pa.NativeFile) -> BinaryIO:
    """In a file that has no name, so that no crash leaves it behind."""
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        shutil.copyfileobj(remote, file, CHUNK_BYTES)
        file.seek(0)
        stack.pop_all()
    return file
