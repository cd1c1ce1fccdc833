"""The source for files, folders, globs and pipes."""

import logging
import lzma
import os
import stat
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pyarrow as pa

from r2stream.engine.batch import Batch, Wanted
from r2stream.engine.connectors import Options, Piece
from r2stream.errors import InputError
from r2stream.text.buffers import text_array
from r2stream_connectors.files.bookmarks import Bookmarks, signature
from r2stream_connectors.files.file_reader import FileReader, read_pipe
from r2stream_connectors.files.listing import list_files, partition_values
from r2stream_connectors.files.streams import Pipe

log = logging.getLogger("r2stream")

_POLL_S = 0.25
_UNREADABLE = (OSError, EOFError, UnicodeError, lzma.LZMAError, pa.ArrowException)


def _is_pipe(path: str) -> bool:
    return path == "-" or (
        os.path.exists(path) and not os.path.isdir(path) and not stat.S_ISREG(os.stat(path).st_mode)
    )


@contextmanager
def _explaining(origin: str) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise InputError(f"cannot read {origin}: {getattr(error, 'strerror', None) or error}") from error


def _decode(decode: Callable[[], Batch], values: dict[str, str | None]) -> list[Batch]:
    """`values` are those of the file's partition folders."""
    batch = decode()
    for name, value in values.items():
        if name not in batch.columns or batch.columns[name].null_count == batch.size:
            batch.columns[name] = pa.repeat(text_array([value])[0], batch.size)
    return [batch]


class FileSource:
    is_timed = False

    def __init__(self, urls: Sequence[str], options: Options) -> None:
        paths = list(dict.fromkeys(url.removeprefix("file://") for url in urls))
        self._options = options
        self._pipe_paths = [path for path in paths if _is_pipe(path)]
        self._patterns = [path for path in paths if path not in self._pipe_paths]
        self._own_files = {os.path.realpath(path) for path in options.own_files}
        self._pipe: Pipe | None = None
        # Followed files that could not be read, as they were then: probably still being written.
        self._unready: dict[str, tuple[int, ...]] = {}
        if options.follow and self._pipe_paths and self._patterns:
            raise InputError("--follow cannot read a pipe and files together")
        for pattern in self._patterns:
            if os.path.realpath(pattern) in self._own_files:
                raise InputError(f"{pattern} is both read and written by this run")
            if not any(list_files(pattern)):
                problem = (
                    f"{pattern} has no CSV, JSON Lines, Parquet or Arrow files"
                    if os.path.isdir(pattern)
                    else f"there is no file {pattern}"
                )
                if not options.follow:
                    raise InputError(problem)
                log.warning("%s yet", problem)

    @property
    def continuous(self) -> bool:
        is_live = self._pipe is not None and self._pipe.is_live
        return not self._options.drain and (self._options.follow or is_live)

    @property
    def may_turn_continuous(self) -> bool:
        return bool(self._pipe_paths) and not self._options.drain

    def read(
        self, wanted: Wanted, positions: Mapping[str, Any] | None, stop: threading.Event
    ) -> Iterator[Piece]:
        bookmarks = Bookmarks(positions or {})
        reader = FileReader(
            wanted, self._options, bookmarks, by_content=positions is not None or self._options.follow
        )
        yield from self._read_files(reader, bookmarks, wanted)
        for path in self._pipe_paths:
            origin = "standard input" if path == "-" else path
            with _explaining(origin), open(0 if path == "-" else path, "rb", 0, closefd=path != "-") as file:
                self._pipe, leads = Pipe(file.fileno()), True
                for part in read_pipe(self._pipe, origin, wanted, self._options):
                    yield Piece(part.decode and partial(_decode, part.decode, {}), leads=leads)
                    leads = leads and part.decode is None
        while self.continuous and self._patterns and self._options.follow and not stop.wait(_POLL_S):
            yield from self._read_files(reader, bookmarks, wanted)

    def _changed_files(self, bookmarks: Bookmarks) -> dict[str, tuple[str, os.stat_result]]:
        changed: dict[str, tuple[str, os.stat_result]] = {}
        for origin in (origin for pattern in self._patterns for origin in list_files(pattern)):
            path = os.path.realpath(origin)
            with suppress(FileNotFoundError):
                status, mark = os.stat(path), bookmarks.get(path)
                if path not in self._own_files and signature(status) not in (
                    mark and mark.seen,
                    self._unready.get(path),
                ):
                    changed.setdefault(path, (origin, status))
        return changed

    def _read_files(self, reader: FileReader, bookmarks: Bookmarks, wanted: Wanted) -> Iterator[Piece]:
        changed = self._changed_files(bookmarks)
        unread = sum(status.st_size for _, status in changed.values())
        for path, (origin, status) in changed.items():
            values = {name: value for name, value in partition_values(origin).items() if name in wanted.names}
            leads = True
            try:
                with _explaining(origin):
                    for decode, done in reader.read(path, origin):
                        # Files have no order in time, so nothing is "reached" until all are read.
                        backlog = {"files": max(unread - int(min(done, 1) * status.st_size), 0)}
                        yield Piece(
                            decode and partial(_decode, decode, values),
                            bookmarks.take_unsaved(),
                            backlog,
                            leads,
                        )
                        leads = leads and decode is None
            except InputError as error:
                if not (self.continuous and isinstance(error.__cause__, _UNREADABLE)):
                    raise
                log.warning("%s. It will be tried again when it changes", error)
                self._unready[path] = signature(status)
            unread -= status.st_size
        yield Piece(positions=bookmarks.take_unsaved())

    def committed(self, positions: Mapping[str, Any]) -> None:
        """Files have nobody to tell."""

    def close(self) -> None:
        """Each file is closed as soon as it has been read."""
