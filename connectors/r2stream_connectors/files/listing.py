"""The files that a path, folder or glob stands for."""

import glob
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from r2stream.errors import log
from r2stream_connectors.files.volumes import DISK, Found

_PACKED = r"(\.(gz|zst|lz4|bz2|xz))?$"
_DATA_NAME = re.compile(
    r"\.([ctp]sv|jsonl|jsonlines|ndjson|json|log|parquet|pq|arrows?|feather|ipc)([.-][\w.:+-]+)?$"
    # Hadoop, Hive and Firehose write parts that have a number or a date, and no extension.
    rf"|^[^.]*(\d{{5}}|\d{{4}}-\d\d-\d\d)[^.]*{_PACKED}",
    re.IGNORECASE,
)
_MAYBE_DATA = re.compile(rf"(\.(txt|dat|out|tab|avro|orc|xlsx?|zip)([.-]\d+)?|^[^.]*[^.A-Z]){_PACKED}")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_UNFINISHED = (".tmp", ".part", ".partial", ".crc", ".swp", ".bak", ".inprogress")
# Hadoop stands an empty object for each folder.
_FOLDER_MARK = "_$folder$"
# What log rotation adds to a name: app.log.1, app.log-20260302.gz
_ROTATION = re.compile(rf"(\.[A-Za-z]+)[.-]\d[\d_.:T-]*{_PACKED}")
# Their folders also hold the files of rows that were since changed or removed.
DELTA_LOG = "_delta_log"
TABLE_LOGS = {DELTA_LOG: "a Delta table", ".hoodie": "a Hudi table"}
# As in day=5 and d20260105, but not in labels_v2 or eu1.
_NUMBERED = re.compile(r"(?<![^\W_])\d|\d{4}")
_POLL_S = 0.25

# Told of a folder that cannot be read, and why. It may raise.
OnFault = Callable[[str, str], None]


def unrotated(name: str) -> str:
    return _ROTATION.sub(r"\1", name)


def _in_order(found: Found) -> tuple[list[list[str]], bool, int]:
    """A folder's files before its folders', part-2 before part-10, and a log after what was rotated out of it."""
    base = unrotated(found.origin)
    *folders, name = base.split(os.sep)
    key = [
        [kind, *(part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", each))]
        for kind, each in (*(("1", folder) for folder in folders), ("0", name))
    ]
    return key, base == found.origin, found.signature.modified_ns


def is_numbered(path: str) -> bool:
    """A number in a name is likely a date."""
    return bool(_NUMBERED.search(os.path.basename(path)))


def is_delta_table(folder: str) -> bool:
    return os.path.isdir(os.path.join(folder, DELTA_LOG))


def _table_log(folder: str) -> str | None:
    """An Iceberg table's has no name of its own."""
    is_iceberg = any(glob.iglob(os.path.join(glob.escape(folder), "metadata", "*.metadata.json")))
    return next((log for log in TABLE_LOGS if Path(folder, log).is_dir()), "" if is_iceberg else None)


def refuse_table(name: str, table: str, log: str, on_fault: OnFault) -> None:
    kind = f"{TABLE_LOGS[log]} (it has {log})" if log else "an Iceberg table"
    advice = "Export its current rows as Parquet"
    if log == DELTA_LOG:
        advice = "Name that very folder as a source, and choose rows with --where"
    on_fault(name, f"{table} is {kind}, whose files also hold rows that were removed. {advice}")


def _is_in_table(folder: str, on_fault: OnFault) -> bool:
    """Looks above a table's partitions too."""
    path = Path(folder).resolve()
    while (log := _table_log(str(path))) is None and "=" in path.name:
        path = path.parent
    if log is not None:
        refuse_table(folder, str(path), log, on_fault)
    return log is not None


@lru_cache(1024)
def _say_left_out(folder: str, extension: str) -> None:
    which = f"*{extension}" if extension else "that have no extension"
    log.warning("files %s in %s are not read. If they hold rows, name them with a glob", which, folder)


def is_data_name(name: str, top: str) -> bool:
    """Of a file that was found in the folder `top`."""
    if name[0] == "~" or name.endswith((*_UNFINISHED, _FOLDER_MARK)):
        return False
    if _DATA_NAME.search(name):
        return True
    if _MAYBE_DATA.search(name):
        _say_left_out(top, "".join(Path(name).suffixes[:1]))
    return False


def _in_folder(top: str, on_fault: OnFault) -> Iterator[Found]:
    waiting, seen = [(top, os.path.realpath(top))], set[str]()
    while waiting:
        folder, real = waiting.pop()
        if real in seen:
            continue
        seen.add(real)
        for entry in _entries(folder, on_fault):
            name = entry.name
            try:
                path = os.path.realpath(entry.path) if entry.is_symlink() else os.path.join(real, name)
                if entry.is_dir():
                    # Links come last, so that a folder keeps its own name. One that leads up is not followed.
                    if not (entry.is_symlink() and Path(real).is_relative_to(path)):
                        waiting.insert(0 if entry.is_symlink() else len(waiting), (entry.path, path))
                elif entry.is_file() and is_data_name(name, top) and (found := Found.at(entry.path, path)):
                    yield found
            except OSError as error:
                on_fault(entry.path, f"cannot read {entry.path}: {error.strerror}")


def _entries(folder: str, on_fault: OnFault) -> list[os.DirEntry[str]]:
    try:
        entries = list(os.scandir(folder))
    except FileNotFoundError, NotADirectoryError:
        return []
    except OSError as error:
        on_fault(folder, f"cannot read {folder}: {error.strerror}")
        return []
    if any(entry.name in (*TABLE_LOGS, "metadata") for entry in entries) and _is_in_table(folder, on_fault):
        return []
    return [entry for entry in entries if entry.name[0] not in "._"]


def list_files(pattern: str, on_fault: OnFault) -> Iterator[Found]:
    """In no order."""
    is_literal = os.path.exists(pattern)
    real_folders: dict[str, str | None] = {}
    for path in [pattern] if is_literal else glob.iglob(pattern, recursive=True):
        is_folder = os.path.isdir(path)
        folder, name = (path, "") if is_folder else os.path.split(path)
        if folder not in real_folders:
            is_refused = (is_folder or not is_literal) and _is_in_table(folder, on_fault)
            real_folders[folder] = None if is_refused else os.path.realpath(folder)
        if (real := real_folders[folder]) is None:
            continue
        if is_folder:
            yield from _in_folder(path, on_fault)
        elif found := Found.at(path, None if os.path.islink(path) else os.path.join(real, name)):
            yield found


class Listing:
    volume = DISK

    def __init__(self, patterns: Sequence[str], own_files: Iterable[Path | str]) -> None:
        self._patterns, self._own_files = patterns, set(map(os.path.realpath, own_files))
        self._ranks: dict[str, int] = {}
        self.literal_paths = {os.path.realpath(each) for each in patterns if glob.escape(each) == each}
        self._tables: dict[str, str] = {}
        for pattern in patterns:
            self._is_table(pattern)

    def _is_table(self, pattern: str) -> bool:
        if is_delta_table(pattern):
            self._tables.setdefault(os.path.realpath(pattern), pattern)
        return bool(self._tables) and os.path.realpath(pattern) in self._tables

    def track(self, _is_read: Callable[[Found], bool], _reached_us: Callable[[], int]) -> None:
        """From now on it may leave out the files that have been read."""

    def note_changed(self, _found: Found) -> None:
        """It was not as it had been listed."""

    @property
    def tables(self) -> list[str]:
        """The patterns that name a Delta table. Their files are not listed."""
        return list(self._tables.values())

    @property
    def floor_us(self) -> int | None:
        """If it may have missed files: how early their rows could be."""
        return None

    @property
    def pause_s(self) -> float:
        return _POLL_S

    def links(self) -> dict[str, str]:
        """The files that are named through a link, such as current.log, by the link's path."""
        linked = (each for each in self._patterns if os.path.islink(each) and os.path.isfile(each))
        return {os.path.abspath(each): os.path.realpath(each) for each in linked}

    def is_own(self, path: str) -> bool:
        """Whether this run writes it."""
        return path in self._own_files

    def is_in_named_folder(self, path: str) -> bool:
        return any(str(folder) in self.literal_paths for folder in Path(path).parents)

    def files(self, on_fault: OnFault) -> dict[str, Found]:
        files: dict[str, Found] = {}
        self._ranks = {}
        for rank, pattern in enumerate(self._patterns):
            for found in () if self._is_table(pattern) else list_files(pattern, on_fault):
                if not found.path.isascii() and re.search("[\ud800-\udfff]", found.path):
                    shown = os.fsencode(found.origin).decode(errors="backslashreplace")
                    on_fault(shown, f"the name of {shown} is not UTF-8. Rename it")
                elif found.path not in files and found.path not in self._own_files:
                    files[found.path], self._ranks[found.path] = found, rank
        return files

    def ordered(self, files: Iterable[Found], *, by_time: bool) -> list[Found]:
        """As they were named, or `by_time` as they were written."""
        named = sorted(files, key=lambda found: (self._ranks.get(found.path, -1), _in_order(found)))
        return sorted(named, key=lambda found: found.signature.modified_ns) if by_time else named


class Neighbours:
    """Lists each folder once, however many of its files were rotated or removed."""

    def __init__(self) -> None:
        self._by_folder: dict[str, list[tuple[str, str]]] = {}

    def of(self, path: str) -> list[str]:
        """Those whose name starts alike: beside it, or one folder down as with logrotate's `olddir`."""
        folder, name = os.path.split(path)
        if folder not in self._by_folder:
            patterns = (os.path.join(glob.escape(folder), *below) for below in (["*"], ["*", "*"]))
            paths = (other for pattern in patterns for other in glob.iglob(pattern))
            self._by_folder[folder] = sorted((os.path.basename(other), other) for other in paths)
        named, stem = self._by_folder[folder], name.partition(".")[0]
        alike = named[bisect_left(named, (stem,)) : bisect_left(named, (stem + "\U0010ffff",))]
        return [other for _, other in alike]


@lru_cache(1024)
def partition_values(folder: str) -> dict[str, str | None]:
    """The fields that Hive-style folders, such as model=a/, give to every row of a file."""
    pairs = (name.partition("=") for name in Path(folder).parts if "=" in name)
    return {unquote(name): None if value == _HIVE_NULL else unquote(value) for name, _, value in pairs}
