"""Parquet, Arrow IPC, and JSON files that are one array."""

import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from r2stream.engine.batch import BATCH_ROWS, Batch, Spelling, Wanted, batch_of, even_batches, pick_columns
from r2stream.errors import InputError
from r2stream.text import json_scan
from r2stream.text.buffers import check_buffers, text_array, text_buffers
from r2stream_connectors.files.layouts import BOM
from r2stream_connectors.formats.json_values import json_batch

MAX_JSON_ARRAY_BYTES = 256 << 20
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"


def is_table(head: bytes) -> bool:
    return head.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)) or bool(
        re.match(rb"\s*\[\s*[{\]]", head.removeprefix(BOM))
    )


def needs_seeking(head: bytes) -> bool:
    return head.startswith((_PARQUET, _ARROW_FILE))


def _parquet(file: Any, wanted: Wanted) -> tuple[Iterator[pa.RecordBatch], list[str], int]:
    import pyarrow.parquet as pq

    schema = pq.ParquetFile(file).schema_arrow
    picked = {
        name: schema.field(index) for name, index in pick_columns(wanted.names, tuple(schema.names)).items()
    }
    repetitive = [
        field.name
        for name, field in picked.items()
        if name in wanted.repetitive and field.type.num_fields == 0
    ]
    parquet = pq.ParquetFile(file, read_dictionary=repetitive, buffer_size=1 << 20, pre_buffer=False)
    columns = list(dict.fromkeys(field.name for field in picked.values()))
    return parquet.iter_batches(BATCH_ROWS, columns=columns), schema.names, parquet.metadata.num_rows


def _json_array(
    stream: io.BufferedReader, origin: str, wanted: Wanted, skip: int
) -> Iterator[tuple[Batch, float]]:
    text = stream.read(MAX_JSON_ARRAY_BYTES + 1).removeprefix(BOM).strip()
    if len(text) > MAX_JSON_ARRAY_BYTES:
        raise InputError(
            f"{origin} is one JSON array of over {MAX_JSON_ARRAY_BYTES >> 20} MiB. Try `jq -c '.[]'` on it"
        )
    offsets, data = text_buffers(json_scan.elements(text_array([text])).values)
    if offsets[-1] == len(text):
        raise InputError(f"{origin} starts like a JSON array, but is not well formed")
    spelling, count = Spelling(), len(offsets) - 1
    for start in range(skip, count, BATCH_ROWS):
        edges = offsets[start : start + BATCH_ROWS + 1]
        numbers = np.arange(start, start + len(edges)) + 1
        yield (
            json_batch(data, edges[:-1], edges[1:], wanted, f"{origin} record", numbers, spelling),
            numbers[-2] / count,
        )


def read_table(
    stream: io.BufferedReader, file: Any, origin: str, wanted: Wanted, skip: int = 0
) -> Iterator[tuple[Batch, float]]:
    """Batches after the first `skip` rows, each with the share of the file then read, where that is known.

    `file` is the same content as a path or a seekable file, for the formats that need one.
    """
    head, rows, names = stream.peek(8), 0, None
    if head.startswith(_PARQUET):
        batches, names, rows = _parquet(file, wanted)
    elif head.startswith(_ARROW_FILE):
        reader = pa.ipc.open_file(pa.OSFile(file) if isinstance(file, str) else file)
        batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
    elif head.startswith(_ARROW_STREAM):
        batches = iter(pa.ipc.open_stream(stream))
    else:
        yield from _json_array(stream, origin, wanted, skip)
        return
    spelling, row = Spelling(), 0
    for records in even_batches(batches) if stream.seekable() or file else batches:
        start, row = row, row + records.num_rows
        if row > skip:
            records = records.slice(max(skip - start, 0))
            if names is None:  # Arrow IPC is read without a copy or a check.
                for index in pick_columns(wanted.names, tuple(records.schema.names)).values():
                    check_buffers(records.column(index))
            yield (
                batch_of(records, wanted, origin, max(start, skip), spelling, names),
                row / rows if rows else 0.0,
            )
