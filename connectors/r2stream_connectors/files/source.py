"""The source for files, folders, globs and pipes."""

import io
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence

from r2stream.errors import InputError, log
from r2stream.io import Piece, Positions, Reader, Source, Spelling, TakenBack, Wanted
from r2stream_connectors.delta import need_library
from r2stream_connectors.files import FileOptions
from r2stream_connectors.files.layouts import BLOCK_BYTES
from r2stream_connectors.files.listing import Listing, is_delta_table, is_numbered, list_files
from r2stream_connectors.files.opened import content_of, explaining, parts_of
from r2stream_connectors.files.pipe import Pipe
from r2stream_connectors.files.rounds import read_listed
from r2stream_connectors.files.table_reader import read_table
from r2stream_connectors.files.volumes import DISK


def _is_pipe(path: str) -> bool:
    return path == "-" or (os.path.exists(path) and not (os.path.isdir(path) or os.path.isfile(path)))


def _lasting_names(patterns: Sequence[str], *, follows: bool) -> dict[str, bool]:
    """Several files of one folder are likely a shell's glob, whose files come and go."""
    paths = list(map(os.path.abspath, patterns))
    files = Counter(os.path.dirname(path) for path in paths if os.path.isfile(path))
    return {
        folder if files[folder := os.path.dirname(path)] > 1 else path: follows
        or not (os.path.isfile(path) or is_numbered(path))
        for path in paths
    }


class FileSource(Source):
    backlog_unit = "bytes"

    def __init__(self, urls: Sequence[str], options: FileOptions) -> None:
        paths = list(dict.fromkeys(url.removeprefix("file://") for url in urls))
        self._options = options
        self._pipe_paths = [path for path in paths if _is_pipe(path)]
        self._patterns = [path for path in paths if path not in self._pipe_paths]
        self.names = _lasting_names(self._patterns, follows=options.follow)
        self._listing = Listing(self._patterns, options.own_files)
        self._pipe: Pipe | None = None
        if options.follow and self._pipe_paths and self._patterns:
            raise InputError("--follow cannot read a pipe and files together")
        for pattern in self._patterns:
            if self._listing.is_own(os.path.realpath(pattern)):
                raise InputError(f"{pattern} is both read and written by this run")
            faults: dict[str, str] = {}
            if is_delta_table(pattern):
                need_library(pattern)
            elif not any(list_files(pattern, faults.__setitem__)):
                empty = f"{pattern} has no CSV, JSON Lines, Parquet or Arrow files"
                problem = empty if os.path.isdir(pattern) else f"there is no file {pattern}"
                if faults or not options.follow:
                    raise InputError(next(iter(faults.values()), problem))
                log.warning("%s yet", problem)

    @property
    def continuous(self) -> bool:
        is_live = self._pipe is not None and self._pipe.is_live
        return not self._options.drain and (self._options.follow or is_live)

    @property
    def may_turn_continuous(self) -> bool:
        return bool(self._pipe_paths) and not self._options.drain

    def read(self, reader: Reader, positions: Positions | None, stop: threading.Event) -> Iterator[Piece]:
        if self._patterns:
            yield from read_listed(
                self._listing, reader, positions, self._options, stop, goes_on=self.continuous
            )
        else:
            yield Piece()
        for path in self._pipe_paths:
            yield from self._read_pipe(path, reader.wanted)

    @classmethod
    def take_back(cls, url: str, positions: Positions) -> list[TakenBack]:
        from r2stream_connectors.files.forgetting import take_back

        return take_back(url.removeprefix("file://"), positions, DISK)

    def _read_pipe(self, path: str, wanted: Wanted) -> Iterator[Piece]:
        origin = "standard input" if path == "-" else path
        self._pipe = Pipe(path)
        with explaining(origin), io.BufferedReader(self._pipe, BLOCK_BYTES) as raw:
            stream, is_table = content_of(raw, origin, self._options.encoding)
            if is_table:
                parts = read_table(stream, None, origin, wanted, Spelling())
            else:
                parts = parts_of(stream.read1, origin, wanted)
            for number, part in enumerate(parts):
                yield Piece(part.decode, leads=number == 0)
