"""Reading files once, for a run that keeps no positions."""

import threading
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NoReturn

from r2stream.errors import InputError
from r2stream.io import Piece, PlainReader, Reader
from r2stream_connectors.files.bundles import Bundle, Bundler, Member
from r2stream_connectors.files.listing import Listing
from r2stream_connectors.files.opened import OpenFile, explaining, with_partition
from r2stream_connectors.files.survey import Survey
from r2stream_connectors.files.tracking import LANE
from r2stream_connectors.files.volumes import Changed


def _refuse(_name: str, why: str) -> NoReturn:
    raise InputError(why)


def _member(reader: Reader, file: OpenFile) -> Member | None:
    parts = list(islice(file.parts(reader.wanted), 3))
    batches = [
        each for part in parts for each in with_partition(part.decode, file.found.origin, reader.wanted)
    ]
    return Member(file.found, batches[0]) if len(batches) == 1 else None


def read_once(listing: Listing, reader: Reader, encoding: str, stop: threading.Event) -> Iterator[Piece]:
    files = listing.ordered(listing.files(_refuse).values(), by_time=reader.wants_written_order)
    unread = sum(found.signature.size for found in files)
    survey = Survey(unread, encoding)
    if reader.expires_rows:
        survey.look_at(files, reader, stop)
    bundler = Bundler(reader, encoding, None if isinstance(reader, PlainReader) else partial(_member, reader))
    with listing.volume.reading(files):
        for found in bundler.grouped(files):
            if isinstance(found, Bundle):
                unread -= sum(member.found.signature.size for member in found.members)
                survey.next_file(len(found.members))
                yield Piece(
                    backlog={LANE: max(unread, 1)}, prepared=[found.prepared], floor_us=survey.floor_us(0)
                )
                continue
            try:
                with explaining(found.origin), closing(OpenFile(found, encoding)) as file:
                    for number, part in enumerate(file.parts(reader.wanted)):
                        decode = partial(with_partition, part.decode, found.origin, reader.wanted)
                        backlog = {LANE: max(unread - int(min(part.done, 1) * found.signature.size), 1)}
                        yield Piece(
                            decode, {}, backlog, leads=number == 0, floor_us=survey.floor_us(part.line)
                        )
            except Changed:
                advice = "For live files, use --state or --follow"
                raise InputError(f"{found.origin} was replaced while the run read it. {advice}") from None
            survey.next_file()
            unread -= found.signature.size
    yield Piece()
