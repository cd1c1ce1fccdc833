"""The files that a path, folder or glob stands for."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

_DATA_NAME = re.compile(
    r"\.(csv|tsv|jsonl|ndjson|json|log|parquet|pq|arrows?|feather|ipc)([.-][\w.-]+)?$", re.IGNORECASE
)
_UNFINISHED = (".tmp", ".part", ".partial", ".crc", ".swp", ".bak", ".inprogress")


def _in_order(name: str) -> list[str]:
    """part-2 before part-10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _in_folder(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted((name for name in folders if name[0] not in "._"), key=_in_order)
        for name in sorted(names, key=_in_order):
            if name[0] not in "._~" and _DATA_NAME.search(name) and not name.endswith(_UNFINISHED):
                yield os.path.join(parent, name)


def list_files(pattern: str) -> Iterator[str]:
    for path in (
        [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True), key=_in_order)
    ):
        yield from _in_folder(path) if os.path.isdir(path) else [path]


def rotated_from(path: str) -> list[str]:
    """The neighbours that log rotation could have moved or copied this file to."""
    stem = Path(path).name.partition(".")[0]
    found = glob.glob(glob.escape(os.path.join(os.path.dirname(path), stem)) + "*")
    return [other for other in found if other != path and os.path.isfile(other)]


def partition_values(path: str) -> dict[str, str | None]:
    """The fields that Hive-style folders, such as model=a/, give to every row of the file."""
    pairs = (folder.partition("=") for folder in Path(path).parts[:-1] if "=" in folder)
    return {
        unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, _, value in pairs
    }
