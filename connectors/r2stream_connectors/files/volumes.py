"""A file as it was listed, and the volume that holds it: the disk, or an object store."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import pyarrow as pa

from r2stream.errors import ConnectorError


class Changed(Exception):
    """The file is no longer what it was when it was listed."""


class Unavailable(ConnectorError):
    """A store did not give what was asked, and may yet. It says nothing of what is there."""


class Signature(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Signature:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def age_s(self) -> float:
        return time.time() - self.modified_ns / 1e9


class Volume:
    """The disk. An object store overrides each method."""

    def find(self, name: str) -> Found | None:
        return Found.at(name)

    def now(self, found: Found) -> Signature | None:
        """Of what `open` gave."""
        again = Found.at(found.path, found.path)
        return again and again.signature

    def open(self, found: Found) -> Any:
        """Its bytes, which can be sought and read. Raises `Changed`."""
        try:
            raw = open(found.path, "rb", 0)  # noqa: SIM115
        except FileNotFoundError:
            raise Changed from None
        now, then = Signature.of(os.fstat(raw.fileno())), found.signature
        if now.inode != then.inode or now.size < then.size:
            raw.close()
            raise Changed
        return raw

    @contextmanager
    def for_arrow(self, found: Found, _raw: Any) -> Iterator[pa.NativeFile]:
        with pa.OSFile(found.path) as file:
            yield file

    def reading(self, _files: Sequence[Found]) -> AbstractContextManager[None]:
        """These are about to be opened, in this order."""
        return nullcontext()


DISK = Volume()


class Found(NamedTuple):
    # With links resolved; and as the user would name it.
    path: str
    origin: str
    signature: Signature
    volume: Volume = DISK

    @classmethod
    def at(cls, origin: str, path: str | None = None) -> Found | None:
        try:
            return cls(path or os.path.realpath(origin), origin, Signature.of(os.stat(origin)))
        except FileNotFoundError, NotADirectoryError:
            return None

    def now(self) -> Signature | None:
        return self.volume.now(self)


def is_url(name: str) -> bool:
    return "://" in name
