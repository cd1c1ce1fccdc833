"""Polling a tree of folders in a store, at a cost that does not grow with its age.

A small tree is listed whole. Of a large one, a poll lists the folders that are being written to, those above them,
which show new ones, and the next few pages of the rest. So an object that lands anywhere is found within one sweep.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from r2stream.text.times import NO_TIME
from r2stream_connectors.stores.store import Entry, Store

PAGE_OBJECTS = 1000
_SWEPT_PAGES = 4
_BUSY_FOLDERS = 64
# A folder is being written to if it has an object within this long of the newest one.
_BUSY_S = 900


@dataclass
class _Folder:
    url: str
    parent: _Folder | None
    children: dict[str, _Folder] = field(default_factory=dict)
    # Of the objects that are directly in it.
    count: int = 0
    newest_s: int = 0

    def tree(self) -> Iterator[_Folder]:
        yield self
        for child in self.children.values():
            yield from child.tree()

    def lineage(self) -> Iterator[_Folder]:
        if self.parent:
            yield from self.parent.lineage()
        yield self

    def below(self, url: str) -> _Folder:
        folder = self
        for name in url[len(self.url) :].split("/")[1:]:
            if name not in folder.children:
                folder.children[name] = _Folder(f"{folder.url}/{name}", folder)
            folder = folder.children[name]
        return folder

    def pages(self, *, is_deep: bool) -> int:
        count = sum(each.count for each in self.tree()) if is_deep else self.count + len(self.children)
        return count // PAGE_OBJECTS + 1


class Walk:
    def __init__(self, store: Store, url: str) -> None:
        self._store, self._top = store, _Folder(url, None)
        self._unswept: list[_Folder] = []
        # What the last poll took.
        self.requests = 0
        # How far the run had read as the last whole sweep began. A folder that it has passed may have later rows.
        self.floor_us: int | None = None
        self._sweep_began_us = NO_TIME

    def _list(self, folder: _Folder, *, is_deep: bool) -> list[Entry]:
        entries = self._store.entries(folder.url, is_deep=is_deep)
        objects = [entry for entry in entries if entry.size is not None]
        named = {entry.url for entry in entries}
        folder.children = {
            name: child for name, child in folder.children.items() if not is_deep and child.url in named
        }
        folder.count = folder.newest_s = 0
        own = folder
        for entry in objects:
            if (url := entry.url.rpartition("/")[0]) != own.url:
                own = folder.below(url)
            own.count += 1
            own.newest_s = max(own.newest_s, entry.modified_s)
        self.requests += folder.pages(is_deep=is_deep)
        for entry in () if is_deep else entries:
            if entry.size is None and entry.url.rpartition("/")[2] not in folder.children:
                objects += self._list(folder.below(entry.url), is_deep=True)
        return objects

    def _busy_folders(self) -> list[_Folder]:
        """With those above them, which come first."""
        newest = heapq.nlargest(_BUSY_FOLDERS, self._top.tree(), lambda each: (each.newest_s, each.url))
        busy = (each for each in newest if each.newest_s >= newest[0].newest_s - _BUSY_S)
        return list({each.url: each for folder in busy for each in folder.lineage()}.values())

    def _sweep_on(self, reached_us: int) -> list[Entry]:
        if not self._unswept:
            self.floor_us = reached_us if self.floor_us is None else self._sweep_began_us
            self._unswept, self._sweep_began_us = [self._top], reached_us
        unswept, objects, until = self._unswept.copy(), [], self.requests + _SWEPT_PAGES
        while unswept and self.requests < until:
            folder = unswept.pop()
            is_deep = folder.pages(is_deep=True) <= _SWEPT_PAGES
            objects += self._list(folder, is_deep=is_deep)
            unswept += () if is_deep else folder.children.values()
        self._unswept = unswept  # Only now, since a request may fail.
        return objects

    def poll(self, reached_us: int) -> list[Entry]:
        """Some objects, perhaps twice; or all of them, if it then has no floor."""
        self.requests, busy = 0, self._busy_folders()
        if self._top.pages(is_deep=True) <= sum(each.pages(is_deep=False) for each in busy) + _SWEPT_PAGES:
            objects = self._list(self._top, is_deep=True)
            self._unswept, self.floor_us = [], None
            return objects
        objects = [entry for folder in busy for entry in self._list(folder, is_deep=False)]
        return objects + self._sweep_on(reached_us)
