"""Finding how much of a file has been counted already, by hashing it against what the ledger holds."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

import xxhash

from r2stream.errors import InputError
from r2stream_connectors.files.layouts import BLOCK_BYTES, Blocks, Layout, Read
from r2stream_connectors.files.ledger import MARK, TAIL_BYTES, Content, Ledger, Stop, Trail, new_hasher
from r2stream_connectors.files.opened import UNREADABLE, OpenFile
from r2stream_connectors.files.volumes import Changed

_MAX_HOLDERS = 4


class Continues(NamedTuple):
    """The file starts with a content, up to its end or to one of its stops."""

    number: int
    stop: Stop
    hasher: xxhash.xxh3_64
    tail: bytes


class Within(NamedTuple):
    """The file is the start of a longer content."""

    number: int
    length: int
    # False if its last part can no longer be compared with anything.
    is_proven: bool


class Hashing:
    def __init__(self, file: OpenFile) -> None:
        self._read: Read = file.reader()
        self.hasher = new_hasher(file.found.origin)
        self.length, self.tail = 0, b""

    def digest_at(self, length: int) -> int | None:
        """None if the file is shorter. Lengths must not fall."""
        while self.length < length and (data := self._read(min(length - self.length, BLOCK_BYTES))):
            self.hasher.update(data)
            self.length += len(data)
            self.tail = (self.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        return self.hasher.intdigest() if self.length == length else None


def table_end(file: OpenFile) -> Stop:
    hashing = Hashing(file)
    hashing.digest_at(2**63)
    return Stop(hashing.length, hashing.hasher.intdigest(), 0)


def _checks(content: Content) -> dict[int, int]:
    """Each length at which its digest is known."""
    stops = {stop.length: stop.digest for stop in (*content.stops, content.end)}
    return dict(MARK.iter_unpack(content.marks)) | stops


def _digest_in_copies(ledger: Ledger, number: int, length: int, file: OpenFile) -> int | None:
    """The content's digest at any length, from a file that still holds it."""
    content = ledger.contents[number]
    beyond, digest = min(check for check in _checks(content).items() if check[0] > length)
    for path in [path for path in ledger.paths_of(number) if path != file.found.path][:_MAX_HOLDERS]:
        with suppress(Changed, InputError, *UNREADABLE):
            if found := file.found.volume.find(path):
                with closing(OpenFile(found._replace(origin=file.found.origin), file.encoding)) as copy:
                    hashing = Hashing(copy)
                    wanted = hashing.digest_at(length)
                    if hashing.digest_at(beyond) == digest:
                        return wanted
    return None


def trail_of(file: OpenFile, layout: Layout, is_enough: Callable[[bytes], bool] = lambda _: False) -> Trail:
    """Of its whole records, until their marks are enough. Of what there is, if no record is whole."""
    trail, blocks = Trail(new_hasher(file.found.origin)), Blocks(file.reader(), layout, decodes=False)
    for block in blocks:
        trail.add(block, layout)
        if is_enough(trail.marks):
            break
    if not trail.marks and layout.describe_rest(blocks.rest):
        trail.add(next(blocks.take_rest()), layout)
    return trail


def _could_start(content: Content, trail: Trail) -> bool:
    """The start of a content has its first marks, and fewer lines."""
    lines = content.end.lines + (content.tail[-1:] != b"\n")
    return content.marks.startswith(trail.marks) and trail.end.lines < lines


def match(file: OpenFile, layout: Layout, ledger: Ledger, numbers: list[int]) -> Continues | Within | None:
    """Of the contents `numbers`, the one that accounts for most of the file; the first, where they tie."""
    due: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    alive = dict.fromkeys(numbers, 0)
    for number in alive:
        for length, digest in _checks(ledger.contents[number]).items():
            due[length].append((number, digest))
    hashing, best = Hashing(file), None
    for length in sorted(due):
        checks = [(number, digest) for number, digest in due[length] if number in alive]
        if checks and hashing.digest_at(length) is None:
            break
        for number, digest in checks:
            content = ledger.contents[number]
            agrees = digest == hashing.hasher.intdigest()
            stop = next((stop for stop in (content.end, *content.stops) if stop.length == length), None)
            if agrees and stop and not (best and best.stop.length == length and stop != content.end):
                is_tied = best and best.stop == stop == ledger.contents[best.number].end
                best = best if is_tied else Continues(number, stop, hashing.hasher.copy(), hashing.tail)
            alive[number] = length
            if not agrees or length == content.end.length:
                del alive[number]
    if best and best.stop == ledger.contents[best.number].end and best.stop.length == hashing.length:
        return best
    # Those that are left agree with the file as far as they can be checked, and go on past its end.
    doubtful = None
    for number, checked in alive.items():
        own = hashing.hasher.intdigest()
        theirs = own if checked == hashing.length else _digest_in_copies(ledger, number, hashing.length, file)
        if theirs == own:
            return Within(number, hashing.length, is_proven=True)
        is_unproven = theirs is None and checked and not doubtful
        if is_unproven and _could_start(ledger.contents[number], trail_of(file, layout)):
            doubtful = Within(number, hashing.length, is_proven=False)
    return doubtful or best
