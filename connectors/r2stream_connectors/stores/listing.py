"""The objects that a URL, prefix or glob stands for, less those that have been read."""

import glob
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from r2stream.errors import InputError
from r2stream_connectors.files.listing import (
    DELTA_LOG,
    TABLE_LOGS,
    Listing,
    OnFault,
    is_data_name,
    refuse_table,
)
from r2stream_connectors.files.volumes import Found
from r2stream_connectors.stores.clients import split_url
from r2stream_connectors.stores.sink import parts_folder
from r2stream_connectors.stores.store import Entry
from r2stream_connectors.stores.volume import Objects
from r2stream_connectors.stores.walk import Walk

_MIN_PAUSE_S = 2.0
# Requests are paid for.
_PAUSE_PER_REQUEST_S = 1.0
_CHECKS_PER_POLL = 8
_IN_TABLE = re.compile(
    rf"(.*?)/(?:({'|'.join(map(re.escape, TABLE_LOGS))})/|metadata/[^/]*\.metadata\.json$)"
)


class _Address:
    def __init__(self, url: str, volume: Objects) -> None:
        self.url, self._store = url, volume.store
        bucket, key = split_url(url)
        plain_names = takewhile(lambda name: name and glob.escape(name) == name, key.split("/"))
        self.top = "/".join([bucket, *plain_names])
        pattern = glob.translate(url[len(self.top) + 1 :], recursive=True, seps="/")
        self._matches = re.compile(pattern).fullmatch if self.top != url else None
        self.walk = Walk(volume.store, self.top)
        self.is_table = False
        # None until it is found. An object's name may look like a glob.
        self.is_object: bool | None = None
        # The tables in it or above it, each with the name of its log.
        self.tables: dict[str, str] = {}

    def _find(self) -> Entry | None:
        entry = self._store.entry(self.url) if split_url(self.url)[1] else None
        self.is_object = entry is not None and entry.size is not None
        folder = self.top
        while not self.is_object and "=" in folder.rpartition("/")[2]:
            folder = folder.rpartition("/")[0]
        if not self.is_object and self._store.entry(f"{folder}/{DELTA_LOG}"):
            self._note_table(folder, DELTA_LOG)
        return entry

    def _note_table(self, folder: str, log: str | None) -> None:
        self.is_table |= folder == self.url and log == DELTA_LOG
        self.tables[folder] = log or ""

    def poll(self, reached_us: int) -> Iterable[Entry]:
        if self.is_object is not False:
            entry = self._find()
            if entry and self.is_object:
                return [entry]
        if self.is_table:
            return ()
        entries = self.walk.poll(reached_us)
        if not (entries or self.tables):
            self.is_object = None
        for entry in entries:
            if table := _IN_TABLE.match(entry.url, len(self.top)):
                self._note_table(self.top + table[1], table[2])
        return () if self.is_table else entries

    def takes(self, url: str, on_fault: OnFault) -> bool:
        """As a folder's files are taken, where the address or a part of the glob names a folder."""
        if url == self.url:
            return True
        names, first = url[len(self.top) + 1 :].split("/"), 0
        if self._matches:
            ends = range(len(names), 0, -1)
            first = next((end for end in ends if self._matches("/".join(names[:end]))), 0)
            if not first:
                return False
        for folder, log in self.tables.items():
            if url.startswith(folder + "/"):
                refuse_table(folder, folder, log, on_fault)
                return False
        if first < len(names):
            is_hidden = any(name.startswith((".", "_")) for name in names[first:])
            if is_hidden or not (names[-1] and is_data_name(names[-1], self.url)):
                return False
        if "" in names:
            folder = "/".join([self.top, *names[: names.index("")]]) + "//"
            on_fault(
                folder, f"objects under {folder} cannot be fetched. Move them to keys with no double slash"
            )
            return False
        return True


class ObjectListing(Listing):
    def __init__(self, urls: Sequence[str], own_files: Iterable[Path | str], volume: Objects) -> None:
        super().__init__((), ())
        self.volume = self._volume = volume
        self._addresses = [_Address(url, volume) for url in urls]
        self._own = [each for each in own_files if isinstance(each, str)]
        self._own_folders = tuple(parts_folder(url) + "/" for url in self._own)
        # A poll lists only some folders, so these are kept until they are read.
        self._unread: dict[str, Found] = {}
        self._is_read: Callable[[Found], bool] = lambda _: False
        self._reached_us: Callable[[], int] = lambda: 0
        self._is_tracked = self._is_fresh = False
        self._faults: dict[str, str] = {}
        self._newest_s = 0
        # The addresses that have had nothing to read.
        self.empty = set(urls)

    def track(self, is_read: Callable[[Found], bool], reached_us: Callable[[], int]) -> None:
        self._is_read, self._reached_us, self._is_tracked = is_read, reached_us, True

    @property
    def tables(self) -> list[str]:
        return [address.url for address in self._addresses if address.is_table]

    @property
    def objects(self) -> list[str]:
        """The addresses that name one object."""
        return [address.url for address in self._addresses if address.is_object]

    @property
    def floor_us(self) -> int | None:
        floors_us = (address.walk.floor_us for address in self._addresses)
        return min((each for each in floors_us if each is not None), default=None)

    @property
    def pause_s(self) -> float:
        return max(_MIN_PAUSE_S, _PAUSE_PER_REQUEST_S * max(each.walk.requests for each in self._addresses))

    def is_own(self, path: str) -> bool:
        return path in self._own or f"{path}/".startswith(self._own_folders)

    def is_in_named_folder(self, _path: str) -> bool:
        """Objects are not renamed, so there are no neighbours to search."""
        return True

    def note_changed(self, found: Found) -> None:
        self._unread.pop(found.path, None)

    def look(self) -> None:
        """The next call of `files` gives what this finds."""
        unread, self._faults, self._is_fresh = self._unread, {}, False
        self._newest_s, unseen = 0, dict.fromkeys(unread)
        for rank, address in enumerate(self._addresses):
            for entry in address.poll(self._reached_us()):
                self._newest_s = max(self._newest_s, entry.modified_s)
                found = self._volume.found(entry)
                unseen.pop(found.path, None)
                if self._is_read(found):
                    unread.pop(found.path, None)
                elif address.takes(entry.url, self._faults.__setitem__) and not self.is_own(entry.url):
                    unread[found.path] = found
                    self._ranks.setdefault(found.path, rank)
                    self.empty.discard(address.url)
        self._drop_deleted(list(unseen))
        self._is_fresh = True

    def _drop_deleted(self, unseen: list[str]) -> None:
        """A broken object is a trouble until it goes. After a partial listing, a few are asked for in turn."""
        is_partial = self.floor_us is not None
        for url in unseen[:_CHECKS_PER_POLL] if is_partial else unseen:
            found = self._volume.find(url) if is_partial else None
            del self._unread[url]
            if found:
                self._unread[url] = found

    def refuse_faults(self) -> None:
        for why in self._faults.values():
            raise InputError(why)

    def files(self, on_fault: OnFault) -> dict[str, Found]:
        if not self._is_fresh:
            self.look()
        self._is_fresh = False
        for name, why in self._faults.items():
            on_fault(name, why)
        in_tables = tuple(f"{folder}/" for address in self._addresses for folder in address.tables)
        named = {address.url for address in self._addresses}
        self._unread = {
            url: found
            for url, found in self._unread.items()
            if not self._is_read(found) and (url in named or not url.startswith(in_tables))
        }
        self._ranks = {url: self._ranks[url] for url in self._unread}
        if self._is_tracked:
            self._volume.note_listing(self._newest_s)
        return dict(self._unread)
