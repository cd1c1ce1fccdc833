"""Message values of any supported format, as columns. Each message's first bytes tell its format."""

import json
import threading
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from r2stream.engine.batch import pick_columns, row_text
from r2stream.engine.connectors import Options
from r2stream.stats.jit import Bytes, Ints
from r2stream.text.buffers import Mask, check_buffers
from r2stream_connectors.formats.json_values import decode_json, json_names, span_text
from r2stream_connectors.formats.schemas import Schemas

# Confluent's wire format: a zero byte, then the schema's id.
_FRAME_BYTES = 5
_ARROW_STREAM, _ARROW_FILE = b"\xff\xff\xff\xff", b"ARRO"


class Values(NamedTuple):
    """Spans of a buffer. That of a message with no value is from -1 to -1."""

    data: Bytes
    starts: Ints
    stops: Ints

    def first_bytes(self) -> Bytes:
        return self.data.take(self.starts, mode="clip")

    def framed(self) -> tuple[Ints, Ints]:
        """The messages in Confluent's wire format, and their schemas' ids."""
        messages = np.flatnonzero((self.first_bytes() == 0) & (self.stops - self.starts >= _FRAME_BYTES))
        ids = self.data[self.starts[messages, np.newaxis] + np.arange(1, _FRAME_BYTES)].view(">u4")
        return messages, ids.ravel().astype(np.int64)


class Decoded(NamedTuple):
    columns: dict[str, pa.Array]
    # The message that each record came from; None if record i is message i.
    messages: Ints | None
    faults: dict[str, Ints]
    raw: Callable[[int], str]
    names: Callable[[], list[str]]


def _as_json(record: Any) -> bytes:
    text = msgspec.json.encode(record)
    # msgspec writes NaN and infinity as null, which would hide the cause.
    return json.dumps(msgspec.to_builtins(record)).encode() if b"null" in text else text


class ValueDecoder:
    def __init__(self, names: tuple[str, ...], options: Options) -> None:
        self._names = tuple(name for name in names if not name.startswith("kafka:"))
        self._schemas = Schemas(self._names, options)

    def fetch_schemas(self, values: Values, stop: threading.Event) -> bool:
        """Call before `decode`. Waits out a registry's outage, and returns False if stopped first."""
        return not self._schemas.is_configured or self._schemas.fetch(
            np.unique(values.framed()[1]).tolist(), stop
        )

    def decode(self, values: Values) -> list[Decoded]:
        first = values.first_bytes()
        maybe_arrow = np.flatnonzero((first == _ARROW_STREAM[0]) | (first == _ARROW_FILE[0]))
        tables = {
            message: table
            for message in maybe_arrow.tolist()
            if (table := self._arrow_table(values, message)) is not None
        }
        if not tables:
            return [self._decode_documents(values, None)]
        rest = np.delete(np.arange(len(first)), list(tables))
        others = (
            [self._decode_documents(Values(values.data, values.starts[rest], values.stops[rest]), rest)]
            if len(rest)
            else []
        )
        return [*self._decode_tables(tables), *others]

    def _arrow_table(self, values: Values, message: int) -> pa.Table | None:
        body = values.data[values.starts[message] : values.stops[message]]
        read = {_ARROW_STREAM: pa.ipc.open_stream, _ARROW_FILE: pa.ipc.open_file}.get(body[:4].tobytes())
        if read is None:
            return None
        try:
            table = read(pa.py_buffer(body)).read_all()
            for index in pick_columns(self._names, tuple(table.column_names)).values():
                for chunk in table.column(index).chunks:
                    check_buffers(chunk)
        except (pa.ArrowException, OSError, ValueError):
            return None
        return table

    def _decode_tables(self, tables: dict[int, pa.Table]) -> Iterator[Decoded]:
        for _, same_schema in groupby(tables.items(), lambda pair: pair[1].schema):
            messages, parts = zip(*same_schema, strict=True)
            whole = pa.concat_tables(parts)
            if whole.num_rows:
                yield self._decode_table(whole, np.repeat(messages, [part.num_rows for part in parts]))

    def _decode_table(self, table: pa.Table, messages: Ints) -> Decoded:
        picked = pick_columns(self._names, tuple(table.column_names))
        columns = {name: table.column(index).combine_chunks() for name, index in picked.items()}
        return Decoded(
            columns,
            messages,
            {},
            lambda row: row_text(table, row),
            lambda: table.column_names,
        )

    def _decode_documents(self, values: Values, messages: Ints | None) -> Decoded:
        special = {"tombstone": values.starts < 0}
        original, documents = span_text(*values), values
        framed, ids = values.framed()
        if len(framed):
            documents, special["unknown_schema"] = self._transcode(values, framed, ids)
        columns, faults = decode_json(*documents, self._names)
        for cause, is_so in special.items() if faults else ():
            faults["malformed"] = faults.get("malformed", framed[:0])
            faults[cause], faults["malformed"] = (
                is_so.nonzero()[0],
                faults["malformed"][~is_so[faults["malformed"]]],
            )
        decoded = span_text(*documents)

        def names() -> list[str]:
            described = [
                name for schema_id in np.unique(ids).tolist() for name in self._schemas.field_names(schema_id)
            ]
            return described or json_names(decoded, len(values.starts))

        faults = {cause: records for cause, records in faults.items() if len(records)}
        return Decoded(columns, messages, faults, lambda record: decoded(record) or original(record), names)

    def _transcode(self, values: Values, framed: Ints, ids: Ints) -> tuple[Values, Mask]:
        """Rewrite the framed messages as JSON, so that paths work in them as in any other."""
        data, unknown = values.data.tobytes(), np.zeros(len(values.starts), np.bool_)
        readers = {schema_id: self._schemas.reader(schema_id) for schema_id in np.unique(ids).tolist()}
        unknown[framed] = np.isin(ids, [schema_id for schema_id, read in readers.items() if read is None])
        documents = []
        spans = zip(
            ids.tolist(),
            (values.starts[framed] + _FRAME_BYTES).tolist(),
            values.stops[framed].tolist(),
            strict=True,
        )
        for schema_id, start, stop in spans:
            read = readers[schema_id]
            try:
                documents.append(_as_json(read(data[start:stop])) if read else b"")
            except Exception:  # The libraries raise all kinds of errors on bad bytes.
                documents.append(b"")
        edges = len(data) + np.cumsum([0, *map(len, documents)])
        starts, stops = values.starts.copy(), values.stops.copy()
        starts[framed], stops[framed] = edges[:-1], edges[1:]
        return Values(np.frombuffer(data + b"".join(documents), np.uint8), starts, stops), unknown
