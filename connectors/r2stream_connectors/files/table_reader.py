"""Files that can only be read whole: Parquet, Arrow IPC files, and JSON that is one array."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from r2stream.errors import InputError
from r2stream.io import BATCH_ROWS, Batch, Spelling, Wanted, batch_of, even_batches, pick_columns, pick_named
from r2stream.text import json_scan
from r2stream.text.buffers import check_buffers, text_array, text_buffers
from r2stream_connectors.files.layouts import BOM, Part
from r2stream_connectors.files.streams import Stream
from r2stream_connectors.formats.json_values import json_batch

MAX_JSON_ARRAY_BYTES = 256 << 20
_PARQUET, _ARROW_FILE = b"PAR1", b"ARROW1"


def is_table(head: bytes) -> bool:
    is_json_array = bool(re.match(rb"\s*\[\s*[{\]]", head.removeprefix(BOM)))
    return is_json_array or head.startswith((_PARQUET, _ARROW_FILE))


def _part(batch: Batch, first_row: int, rows: int) -> Part:
    end = first_row + batch.size
    return Part(lambda: [batch], end, end / rows if rows else 0.0)


def picked_fields(schema: pa.Schema, wanted: Wanted) -> dict[str, pa.Field]:
    picked = {name: schema[index] for name, index in pick_columns(wanted.names, tuple(schema.names)).items()}
    named = pick_named(wanted.names, tuple(schema.names))
    # A list is no plain field, and may be as large as an embedding.
    return {
        name: field
        for name, field in picked.items()
        if name in named or not hasattr(field.type, "value_field")
    }


def _parquet(file: Any, wanted: Wanted) -> tuple[Iterator[pa.RecordBatch], list[str], int]:
    import pyarrow.parquet as pq

    whole = pq.ParquetFile(file)
    schema = whole.schema_arrow
    picked = picked_fields(schema, wanted)
    flat = {name: field for name, field in picked.items() if field.type.num_fields == 0}
    repetitive = [field.name for name, field in flat.items() if name in wanted.repetitive]
    parquet = pq.ParquetFile(
        file,
        metadata=whole.metadata,
        read_dictionary=repetitive,
        buffer_size=1 << 20,
        pre_buffer=False,
        # As nanoseconds, Spark's and Hive's INT96 times wrap around outside the years 1678 to 2261.
        coerce_int96_timestamp_unit="us",
    )
    columns = list(dict.fromkeys(field.name for field in picked.values()))
    return parquet.iter_batches(BATCH_ROWS, columns=columns), schema.names, parquet.metadata.num_rows


def _json_array(stream: Stream, origin: str, wanted: Wanted, spelling: Spelling, skip: int) -> Iterator[Part]:
    text = stream.read(MAX_JSON_ARRAY_BYTES + 1).removeprefix(BOM).strip()
    if len(text) > MAX_JSON_ARRAY_BYTES:
        limit = f"{MAX_JSON_ARRAY_BYTES >> 20} MiB"
        raise InputError(f"{origin} is one JSON array of over {limit}. Try `jq -c '.[]'` on it")
    offsets, data = text_buffers(json_scan.elements(text_array([text])).values)
    if offsets[-1] == len(text):
        raise InputError(f"{origin} starts like a JSON array, but is not well formed") from EOFError()
    count = len(offsets) - 1
    for start in range(skip, count, BATCH_ROWS):
        edges = offsets[start : start + BATCH_ROWS + 1]
        numbers = np.arange(start, start + len(edges)) + 1
        batch = json_batch(data, edges[:-1], edges[1:], wanted, f"{origin} record", numbers, spelling)
        yield _part(batch, start, count)


@contextmanager
def _seekable(stream: Stream, file: pa.NativeFile | None) -> Iterator[Any]:
    if file is not None:
        yield file
    else:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def read_table(
    stream: Stream,
    plain: pa.NativeFile | None,
    origin: str,
    wanted: Wanted,
    spelling: Spelling,
    skip: int = 0,
) -> Iterator[Part]:
    """The rows after the first `skip`. `plain` is None unless the stream is that file as it stands."""
    head, rows, names, row = stream.peek(8), 0, None, 0
    if not head.startswith((_PARQUET, _ARROW_FILE)):
        yield from _json_array(stream, origin, wanted, spelling, skip)
        return
    with _seekable(stream, plain) as file:
        if head.startswith(_PARQUET):
            batches, names, rows = _parquet(file, wanted)
        else:
            reader = pa.ipc.open_file(file)
            batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
        for records in even_batches(batches):
            start, row = row, row + records.num_rows
            if row > skip:
                records = records.slice(max(skip - start, 0))
                if names is None:  # Arrow IPC is read without a copy or a check.
                    for index in pick_columns(wanted.names, tuple(records.schema.names)).values():
                        check_buffers(records.column(index))
                start = max(start, skip)
                yield _part(batch_of(records, wanted, origin, start, spelling, names), start, rows)
