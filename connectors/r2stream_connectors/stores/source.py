"""The source for objects, prefixes, globs and Delta tables in an object store."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing

from r2stream.errors import InputError, log
from r2stream.io import Piece, Positions, Reader, Source, TakenBack
from r2stream_connectors.delta import need_library
from r2stream_connectors.files import FileOptions
from r2stream_connectors.files.listing import is_numbered
from r2stream_connectors.files.rounds import read_listed
from r2stream_connectors.files.volumes import Unavailable
from r2stream_connectors.stores.clients import checked_url
from r2stream_connectors.stores.listing import ObjectListing
from r2stream_connectors.stores.store import Refused, Store
from r2stream_connectors.stores.volume import Objects


class StoreSource(Source):
    backlog_unit = "bytes"

    def __init__(self, urls: Sequence[str], options: FileOptions) -> None:
        urls, self._options = list(dict.fromkeys(map(checked_url, urls))), options
        self._volume = Objects(Store(waits=not self.continuous))
        self._listing = ObjectListing(urls, options.own_files, self._volume)
        self.names = dict.fromkeys(urls, options.follow)
        for url in filter(self._listing.is_own, urls):
            raise InputError(f"{url} is both read and written by this run")
        try:
            self._listing.look()
        except Unavailable as error:
            # A monitor that restarts during an outage must wait for its end.
            if isinstance(error, Refused) or not self.continuous:
                raise
            return
        self._listing.refuse_faults()
        self.names = {
            url: options.follow or not (url in self._listing.objects or is_numbered(url)) for url in urls
        }
        for url in self._listing.tables:
            need_library(url)
        for url in sorted(self._listing.empty - set(self._listing.tables)):
            problem = f"there are no CSV, JSON Lines, Parquet or Arrow objects at {url}"
            if not options.follow:
                raise InputError(problem)
            log.warning("%s yet", problem)

    @property
    def continuous(self) -> bool:
        return self._options.follow and not self._options.drain

    def read(self, reader: Reader, positions: Positions | None, stop: threading.Event) -> Iterator[Piece]:
        return read_listed(self._listing, reader, positions, self._options, stop, goes_on=self.continuous)

    @classmethod
    def take_back(cls, url: str, positions: Positions) -> list[TakenBack]:
        from r2stream_connectors.files.forgetting import take_back

        with closing(Objects(Store(waits=True))) as volume:
            return take_back(checked_url(url), positions, volume)

    def close(self) -> None:
        self._volume.close()
