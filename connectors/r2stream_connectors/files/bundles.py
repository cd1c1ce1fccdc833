"""Many small files as one batch, since preparing and counting a batch costs more than decoding a small file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.errors import InputError
from r2stream.io import Batch, Ints, Numbered, Prepared, Reader
from r2stream_connectors.files.layouts import NotYet
from r2stream_connectors.files.ledger import Content
from r2stream_connectors.files.opened import OpenFile, explaining
from r2stream_connectors.files.volumes import Changed, Found, Unavailable

SMALL_BYTES, MAX_FILES = 128 << 10, 256
# With fewer, there is little to gain. A file with more rows is judged by itself on whether it has the fields.
_MIN_FILES, _SMALL_ROWS = 32, 1000
# After a bundle has had to be read again file by file, so many more go that way.
_SHY_FILES = 4 * MAX_FILES


class Member(NamedTuple):
    found: Found
    # All of its records.
    batch: Batch
    # For a ledger, if one is kept.
    content: Content | None = None


class Bundle(NamedTuple):
    members: list[Member]
    prepared: Prepared
    # Where each member's records start, and where the last one's end.
    edges: Ints
    settled: dict[str, str]


def _kind(batch: Batch) -> object:
    return [(name, column.type) for name, column in batch.columns.items()], batch.has_schema, batch.spelling


def _joined(batches: Sequence[Batch], edges: Ints) -> Batch:
    places = [batch.place for batch in batches if isinstance(batch.place, Numbered)]

    def find(records: Ints) -> tuple[Ints, Ints]:
        owners, numbers = edges.searchsorted(records, "right") - 1, np.empty(len(records), np.int64)
        for owner in np.unique(owners).tolist():
            numbers[owners == owner] = places[owner].find(records[owners == owner] - edges[owner])[1]
        return owners, numbers

    def raw(record: int) -> str:
        owner = int(edges.searchsorted(record, "right")) - 1
        return batches[owner].raw(record - int(edges[owner]))

    return replace(
        batches[0],
        size=int(edges[-1]),
        columns={
            name: pa.concat_arrays([each.columns[name] for each in batches]) for name in batches[0].columns
        },
        place=Numbered([place.texts[0] for place in places], find),
        raw=raw,
        spelling=batches[0].spelling.copy(),
    )


def _bundle(members: list[Member], reader: Reader) -> Bundle | None:
    """Each file has a spelling of its own. So they go together only if no value could have been read otherwise."""
    edges = np.cumsum([0, *(member.batch.size for member in members)])
    try:
        prepared = reader.prepare(batch := _joined([member.batch for member in members], edges))
    except InputError, pa.ArrowException:
        return None
    rows, spelling = prepared.rows, batch.spelling
    is_in_doubt = bool(rows.rejected or spelling.settled.keys() & {"date_order", "dash"})
    if spelling.is_local:
        is_in_doubt |= spelling.settled.get("decimal", ".") != "." or not spelling.is_comma_separated
        is_in_doubt |= not all(np.isfinite(column).all() for column in (*rows.values, *rows.later))
    return None if is_in_doubt else Bundle(members, prepared, edges, dict(spelling.settled))


class Bundler:
    def __init__(
        self, reader: Reader, encoding: str, load: Callable[[OpenFile], Member | None] | None
    ) -> None:
        """`load` gives None for a file that needs care. Without it, they all do."""
        self._reader, self._encoding, self._load = reader, encoding, load
        self._shy_files = 0

    def _member(self, found: Found) -> Member | None:
        """Whatever is wrong with it shows again in its own turn."""
        self._shy_files -= 1
        if self._load and found.signature.size <= SMALL_BYTES and self._shy_files < 0:
            with (
                suppress(Changed, InputError, NotYet, Unavailable),
                explaining(found.origin),
                closing(OpenFile(found, self._encoding)) as file,
            ):
                if (
                    (member := self._load(file))
                    and member.batch.size < _SMALL_ROWS
                    and not member.batch.faults
                ):
                    return member
        return None

    def _closed(self, members: list[Member]) -> Iterator[Found | Bundle]:
        if members and (bundle := _bundle(members, self._reader)):
            yield bundle
        elif members:
            self._shy_files = _SHY_FILES
            yield from (member.found for member in members)

    def grouped(self, files: Sequence[Found]) -> Iterator[Found | Bundle]:
        """All of them, in their order. Each is loaded only once all that came before its bundle has been taken."""
        members: list[Member] = []
        starts: set[int | None] = set()
        for found in files:
            member = self._member(found) if len(files) >= _MIN_FILES else None
            start = next(member.content.digests()) if member and member.content else None
            if start is not None and start in starts:  # One may be a copy of the other.
                member = None
            is_other = member and members and _kind(member.batch) != _kind(members[0].batch)
            if member is None or is_other or len(members) == MAX_FILES:
                yield from self._closed(members)
                members, starts = [], set()
            if member is None:
                yield found
            else:
                members.append(member)
                starts.add(start)
        yield from self._closed(members)
