"""Where a table's files are. None is ever changed, but old ones are removed."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from r2stream.errors import InputError
from r2stream_connectors.files.opened import explaining
from r2stream_connectors.files.volumes import Changed, Found, Volume, is_url
from r2stream_connectors.stores.clients import without_secrets
from r2stream_connectors.stores.store import Entry
from r2stream_connectors.stores.volume import Objects

# Of a larger object, only the wanted columns are fetched.
WHOLE_BYTES = 4 << 20
_HELD_BYTES = 64 << 20
_STORE_FAULT = re.compile(r"object.?store|error performing|credential", re.IGNORECASE)


class Missing(InputError):
    """VACUUM, or the cleaning of the log, has removed a file."""

    def __init__(self, what: str) -> None:
        super().__init__(f"a Delta table lacks a file that its log names: {what}")
        self.what = what


class Unborn(InputError):
    """Its writer has made the log's folder, and no commit yet."""


def _library_call[T](table: str, call: Callable[[], T]) -> T:
    from deltalake.exceptions import DeltaError, TableNotFoundError

    try:
        return call()
    except InputError:
        raise
    except (DeltaError, OSError, ValueError, pa.ArrowException) as error:
        why = without_secrets(error)
        if re.search(r"Object at location .* not found", str(error)):
            raise Missing(why) from None
        if is_url(table) and _STORE_FAULT.search(str(error)):
            raise OSError(why) from None
        kind = Unborn if isinstance(error, TableNotFoundError) else InputError
        raise kind(f"cannot read the Delta table {table}: {why}") from None


class Folder:
    """A table on disk."""

    def __init__(self, table: str) -> None:
        self.name, self.root = table, table if is_url(table) else os.path.realpath(table)

    def place_of(self, logged: str) -> str:
        """The log has URIs, and a shallow clone's are absolute."""
        path = re.sub(r"^file:(//)?", "", unquote(logged)).replace("s3a://", "s3://", 1)
        if not (is_url(path) or os.path.isabs(path)):
            return f"{self.root}/{path}"
        if path.partition("://")[0] != self.root.partition("://")[0] and (is_url(path) or is_url(self.root)):
            raise InputError(f"{self.name} has files in another kind of store, as a shallow clone may")
        return path

    def library[T](self, call: Callable[[str, dict[str, str]], T]) -> T:
        """`call` gets what `deltalake` opens the table with."""
        return _library_call(self.name, lambda: call(Path(self.root).as_uri(), {}))

    def stamp(self, place: str) -> object:
        """It changes if the file does. None if there is no such file."""
        found = Found.at(place, place)
        return found and found.signature

    def read(self, place: str) -> bytes | None:
        with explaining(place):
            try:
                return Path(place).read_bytes()
            except FileNotFoundError:
                return None

    def open(self, place: str, _size: int) -> Any:
        with explaining(place):
            try:
                return pa.OSFile(place)
            except FileNotFoundError:
                raise Missing(place) from None

    def parse[T](self, place: str, _size: int, call: Callable[[], T]) -> T:
        """`call` reads from what `open` gave."""
        with explaining(place):
            return call()

    def reading(self, _files: Sequence[tuple[str, int]]) -> AbstractContextManager[None]:
        """These places, of these sizes, are about to be opened in this order."""
        return nullcontext()

    def release(self) -> None:
        """What was opened so far will not be opened again."""


class Prefix(Folder):
    """A table in a store."""

    def __init__(self, table: str, volume: Objects) -> None:
        super().__init__(table)
        self._volume, self._store = volume, volume.store
        # The files of a commit that rewrites rows are read several times.
        self._held: dict[str, bytes] = {}
        self._held_bytes = 0

    def library[T](self, call: Callable[[str, dict[str, str]], T]) -> T:
        def request(*_: Any) -> T:
            options = self._store.client(self.root).delta_options | {"max_retries": "2"}
            return _library_call(self.name, lambda: call(self.root, options))

        return self._store.ask("read", self.root, request)

    def stamp(self, place: str) -> object:
        return self._store.entry(place)

    def read(self, place: str) -> bytes | None:
        try:
            return self._store.read(place)
        except FileNotFoundError:
            return None

    def _found(self, place: str, size: int) -> Found:
        return self._volume.found(Entry(place, size, -1))

    def open(self, place: str, size: int) -> Any:
        try:
            if size > WHOLE_BYTES:
                return self._store.open(place)
            data = self._held.get(place) or self._volume.open(self._found(place, size)).read()
        except Changed, FileNotFoundError:
            raise Missing(place) from None
        if place not in self._held and self._held_bytes < _HELD_BYTES:
            self._held[place], self._held_bytes = data, self._held_bytes + size
        return pa.BufferReader(data)

    def parse[T](self, place: str, size: int, call: Callable[[], T]) -> T:
        if size > WHOLE_BYTES:
            return self._store.ask("read", place, lambda *_: call())
        return super().parse(place, size, call)

    @contextmanager
    def reading(self, files: Sequence[tuple[str, int]]) -> Iterator[None]:
        small = {place: size for place, size in files if size <= WHOLE_BYTES and place not in self._held}
        with self._volume.reading([self._found(*each) for each in small.items()]):
            yield

    def release(self) -> None:
        self._held, self._held_bytes = {}, 0


def storage_of(table: str, volume: Volume) -> Folder:
    return Prefix(table, volume) if isinstance(volume, Objects) else Folder(table)
