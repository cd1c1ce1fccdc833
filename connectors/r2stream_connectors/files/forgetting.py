"""Which of a join's rows came from a file, for `r2stream forget`."""

import os
from contextlib import closing

from msgspec.structs import replace

from r2stream.errors import InputError
from r2stream.io import Positions, TakenBack
from r2stream_connectors.files.format1 import PREFIX
from r2stream_connectors.files.ledger import Content, Ledger
from r2stream_connectors.files.matching import Hashing, table_end
from r2stream_connectors.files.opened import OpenFile, explaining
from r2stream_connectors.files.volumes import Found, Volume, is_url

_UNMARKED = (
    "was read by release 0.1.0, which did not note the file of each row. Send its rows again, corrected"
)


def _by_bytes(ledger: Ledger, found: Found) -> int | None:
    with explaining(found.origin), closing(OpenFile(found, "utf-8")) as file:
        end = table_end(file)
    same = [number for number, content in ledger.contents.items() if content.end[:2] == end[:2]]
    return max(same, key=lambda number: ledger.contents[number].written_ns, default=None)


def _starts_with(found: Found, content: Content) -> bool:
    with explaining(found.origin), closing(OpenFile(found, "utf-8")) as file:
        return Hashing(file).digest_at(content.end.length) == content.end.digest


def take_back(name: str, positions: Positions, volume: Volume) -> list[TakenBack]:
    """A file is known by its path, so it may have been changed or deleted since; or else by its bytes."""
    if os.path.isdir(name):
        raise InputError(f"{name} is a folder. Name the files to take back")
    ledger, found = Ledger(positions), volume.find(name)
    path = name if is_url(name) else os.path.realpath(name)
    ledger.recall(path)
    place = ledger.places.get(path)
    number = place.content if place else found and _by_bytes(ledger, found)
    if number is None:
        if PREFIX + path in positions:
            raise InputError(f"{name} {_UNMARKED}")
        return []
    content = ledger.contents[number]
    if not content.can_be_taken_back:
        raise InputError(f"{name} {_UNMARKED}")
    # What it only shares with a file that is still there is that file's.
    others = {each for each in ledger.paths_of(number) if each != path and volume.find(each)}
    if place is None:
        others.clear()
    sources = tuple(source for source, writer in content.sources if writer not in others)
    if not sources:
        raise InputError(f"{name} is a copy, whose rows were counted from {content.sources[0][1]}. Name that")
    ledger.set_content(number, replace(content, is_forgotten=True))
    # If the run stopped in the midst of it, the rest must not pass for a change.
    if found and place and not place.signature.inode and _starts_with(found, content):
        ledger.update_place(path, signature=found.signature)
    versions = [TakenBack(sources, ledger.take_unsaved())]
    while (number := content.replaces) is not None and (content := ledger.contents[number]).can_be_taken_back:
        ledger.set_content(number, replace(content, is_forgotten=True))
        versions.append(TakenBack(tuple(source for source, _ in content.sources), ledger.take_unsaved()))
    return versions
