"""Message values of any supported format, as columns. Each message's first bytes tell its format."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.io import Batch, Ints, Spelling, Wanted, pick_columns, row_text
from r2stream.text.buffers import check_buffers
from r2stream_connectors.formats.documents import as_documents
from r2stream_connectors.formats.frames import Envelope, Values, find_frames
from r2stream_connectors.formats.json_values import decode_json, json_names, span_text
from r2stream_connectors.formats.schemas import Schemas

_ARROW_STREAM, _ARROW_FILE = b"\xff\xff\xff\xff", b"ARRO"
# Null and run-length columns can claim any length in a few bytes.
_FREE_VALUES = 1 << 12
# A reject is read again, with its other fields. Neighbours go together, since every message may be one.
_SHOWN_AT_ONCE = 128


class Decoded(NamedTuple):
    columns: dict[str, pa.Array]
    # The message that each record came from; None if record i is message i.
    messages: Ints | None
    faults: dict[str, Ints]
    raw: Callable[[int], str]
    names: Callable[[], list[str]]

    def as_batch(
        self,
        size: int,
        envelope: dict[str, pa.Array],
        origin: str,
        place: Callable[[int], str],
        spelling: Spelling,
    ) -> Batch:
        """`envelope` has the fields that lie outside the messages' values."""
        batch = Batch(size, self.columns | envelope, origin, place, self.raw, self.names)
        return replace(batch, has_schema=False, faults=self.faults, spelling=spelling)


def _longest(column: pa.Array) -> int:
    """The length of the column, or of the longest array inside it."""
    if pa.types.is_struct(column.type):
        inner = [column.field(index) for index in range(column.type.num_fields)]
    elif pa.types.is_dictionary(column.type):
        inner = [column.dictionary]
    else:
        inner = [column.values] if hasattr(column, "values") else []
    return max([len(column), *map(_longest, inner)])


def _row_text(table: pa.Table, row: int) -> str:
    try:
        return row_text(table, row)
    except Exception:  # Python has no value for all that Arrow holds, such as a time in an unknown zone.
        return "(unreadable)"


class ValueDecoder:
    def __init__(
        self,
        names: tuple[str, ...],
        registry: str | None = None,
        schema: str | None = None,
        members: tuple[tuple[str, ...], ...] = (),
    ) -> None:
        """`names` and `members` are as in `Wanted`."""
        self._names = tuple(name for name in names if not name.startswith("kafka:"))
        self._schemas = Schemas(Wanted(self._names, members=members), registry, schema)
        # Without schemas, an envelope would be of no use.
        self.reads_envelope = bool(registry or schema)

    def fetch_schemas(self, values: Values, envelope: Envelope | None, stop: threading.Event) -> str | None:
        """Call before `decode`, until it no longer returns why the registry is unavailable."""
        if not self._schemas.has_registry:
            return None
        return self._schemas.fetch([frame.schema for frame in find_frames(values, envelope).kinds], stop)

    def decode(self, values: Values, envelope: Envelope | None = None) -> list[Decoded]:
        first = values.first_bytes()
        maybe_arrow = np.flatnonzero((first == _ARROW_STREAM[0]) | (first == _ARROW_FILE[0]))
        read = {message: self._arrow_table(values, message) for message in maybe_arrow.tolist()}
        tables = {message: table for message, table in read.items() if table is not None}
        if not tables:
            return [self._decode_documents(values, envelope, None)]
        rest = np.delete(np.arange(len(first)), list(tables))
        decoded = list(self._decode_tables(tables))
        if len(rest):
            decoded.append(self._decode_documents(values.only(rest), envelope and envelope.only(rest), rest))
        return decoded

    def _arrow_table(self, values: Values, message: int) -> pa.Table | None:
        body = values.data[values.starts[message] : values.stops[message]]
        read = {_ARROW_STREAM: pa.ipc.open_stream, _ARROW_FILE: pa.ipc.open_file}.get(body[:4].tobytes())
        if read is None:
            return None
        try:
            table = read(pa.py_buffer(body)).read_all()
            longest = table.num_rows
            for index in pick_columns(self._names, tuple(table.column_names)).values():
                for chunk in table.column(index).chunks:
                    check_buffers(chunk)
                    longest = max(longest, _longest(chunk))
            # A real value takes a bit at least.
            is_real = longest <= _FREE_VALUES or longest <= 8 * table.get_total_buffer_size()
        except Exception:  # Arrow raises all kinds of errors on bad bytes.
            return None
        return table if is_real and table.num_rows >= 0 else None

    def _decode_tables(self, tables: dict[int, pa.Table]) -> Iterator[Decoded]:
        for _, same_schema in groupby(tables.items(), lambda pair: pair[1].schema):
            yield from self._decode_together([pair for pair in same_schema if pair[1].num_rows])

    def _decode_together(self, tables: list[tuple[int, pa.Table]]) -> list[Decoded]:
        """Not all tables of one schema can be joined: two dictionaries may overflow their index."""
        if not tables:
            return []
        messages, parts = zip(*tables, strict=True)
        try:
            rows = np.repeat(messages, [part.num_rows for part in parts])
            return [self._decode_table(pa.concat_tables(parts), rows)]
        except pa.ArrowException:
            # As they came: each message alone, and then each of its batches.
            batches = [(message, batch) for message, table in tables for batch in table.to_batches()]
            alone = [(message, pa.Table.from_batches([batch])) for message, batch in batches if len(batch)]
            return [self._decode_table(table, np.full(len(table), message)) for message, table in alone]

    def _decode_table(self, table: pa.Table, messages: Ints) -> Decoded:
        picked = pick_columns(self._names, tuple(table.column_names))
        chunked = {name: table.column(index) for name, index in picked.items()}
        columns = {
            name: column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for name, column in chunked.items()
        }
        return Decoded(columns, messages, {}, lambda row: _row_text(table, row), lambda: table.column_names)

    def _decode_documents(self, values: Values, envelope: Envelope | None, messages: Ints | None) -> Decoded:
        frames = find_frames(values, envelope)
        documents, special = as_documents(values, frames, self._schemas)
        special["tombstone"] = values.starts < 0
        columns, faults = decode_json(*documents, self._names)
        for cause, is_so in special.items() if faults else ():
            malformed = faults.get("malformed", frames.messages[:0])
            faults["malformed"] = malformed[~is_so[malformed]]
            faults[cause] = np.union1d(faults.get(cause, malformed[:0]), is_so.nonzero()[0])

        @lru_cache(1)
        def shown(page: int) -> Callable[[int], str]:
            own = np.arange(page * _SHOWN_AT_ONCE, min((page + 1) * _SHOWN_AT_ONCE, len(values.starts)))
            some = values.only(own)
            own_frames = find_frames(some, envelope and envelope.only(own))
            return span_text(*as_documents(some, own_frames, self._schemas, to_show=True)[0])

        def raw(record: int) -> str:
            page, index = divmod(record, _SHOWN_AT_ONCE)
            return shown(page)(index) or span_text(*values)(record)

        def names() -> list[str]:
            schemas = [self._schemas.get(frame.schema) for frame in frames.kinds]
            described = [name for schema in schemas if schema for name in schema.field_names]
            return list(dict.fromkeys(described)) or json_names(raw, len(values.starts))

        faults = {cause: records for cause, records in faults.items() if len(records)}
        return Decoded(columns, messages, faults, raw if frames.kinds else span_text(*values), names)
