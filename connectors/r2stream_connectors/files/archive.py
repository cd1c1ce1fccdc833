"""The ledger's old entries, packed. A store gains objects by the hundred thousand, and they hardly ever change."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from r2stream_connectors.files.volumes import Signature

# What an entry is found by: its path, its path with its signature, and the digest of its first record.
BY_PATH, BY_VERSION, BY_START = range(3)


class Pack(NamedTuple):
    # Those three keys of each entry.
    keys: bytes
    size: int
    compressed: bytes


def path_key(path: str) -> int:
    return xxhash.xxh3_64_intdigest(path.encode())


def version_key(path: str, signature: Signature) -> int:
    return path_key(f"{path}\0{signature.size}\0{signature.modified_ns}")


def pack(keys: Sequence[tuple[int, int, int]], entries: Sequence[Any]) -> Pack:
    encoded = msgspec.msgpack.encode(entries)
    return Pack(np.array(keys, "<u8").tobytes(), len(encoded), pa.compress(encoded, "zstd", asbytes=True))


class Archive:
    """Packs are never rewritten. An entry that is needed again returns to the ledger, which then overrules it."""

    def __init__(self) -> None:
        self._packs: list[Pack] = []
        self._keys = np.empty((3, 0), np.uint64)
        # For each of the sorted keys: its pack's number above its place in that pack.
        self._homes = np.empty((3, 0), np.int64)

    def add(self, packs: Sequence[Pack]) -> None:
        keys, homes = [self._keys], [self._homes]
        for each in packs:
            keys.append(own := np.frombuffer(each.keys, "<u8").reshape(-1, 3).T)
            homes.append(np.broadcast_to((len(self._packs) << 32) + np.arange(own.shape[1]), own.shape))
            self._packs.append(each)
        order = (every := np.hstack(keys)).argsort(kind="stable")
        self._keys = np.take_along_axis(every, order, 1)
        self._homes = np.take_along_axis(np.hstack(homes), order, 1)

    def _range(self, by: int, key: int) -> slice:
        keys, sought = self._keys[by], np.uint64(key)
        return slice(int(keys.searchsorted(sought)), int(keys.searchsorted(sought, "right")))

    def has(self, by: int, key: int) -> bool:
        found = self._range(by, key) if self._packs else slice(0, 0)
        return bool(found.start < found.stop)

    def entries(self, by: int, key: int) -> Iterator[Any]:
        for home in self._homes[by, self._range(by, key)].tolist() if self._packs else ():
            _, size, compressed = self._packs[home >> 32]
            yield msgspec.msgpack.decode(pa.decompress(compressed, size, "zstd"))[home & 0xFFFF_FFFF]
