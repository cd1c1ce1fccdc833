"""An Arrow IPC stream, which may still be growing. Its "lines" are record batches."""

import io
import re
from contextlib import suppress
from itertools import groupby

import numpy as np
import pyarrow as pa

from r2stream.io import Batch, Bytes, Ints, Spelling, Wanted, batch_of, even_batches, pick_columns
from r2stream.text.buffers import check_buffers
from r2stream_connectors.files.layouts import NEVER, Decode, Layout

MAGIC = b"\xff\xff\xff\xff"
_END = MAGIC + bytes(4)
_IS_SHORT = re.compile("Expected to|bytes available|ended inside")
# The key in `Spelling.settled` for a number of first rows that were counted in some other way.
COUNTED_ROWS = "counted_rows"


def _batch_ends(data: bytes | Bytes) -> Ints:
    reader, ends = pa.BufferReader(pa.py_buffer(data)), []
    try:
        while reader.tell() < reader.size():
            with suppress(EOFError):  # A stream's end. A writer that restarts appends another.
                if pa.ipc.read_message(reader).type == "record batch":
                    ends.append(reader.tell())
    except (OSError, pa.ArrowInvalid) as error:
        # Arrow tells a message that is not all there from a corrupt one only in words.
        if not (ends or _IS_SHORT.search(str(error))):
            raise
    return np.array(ends, np.int64)


class _Inlet(io.RawIOBase):
    """Lets one Arrow reader, which holds the schema and the dictionaries, read block after block."""

    block: pa.BufferReader

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self.block.read_buffer(size)  # type: ignore[no-any-return]


class ArrowStream(Layout):
    max_record_bytes = NEVER
    has_memory = True

    def __init__(self, origin: str, wanted: Wanted) -> None:
        super().__init__(origin, Spelling())
        self._wanted, self._inlet, self._rows = wanted, _Inlet(), 0
        self._reader: pa.RecordBatchReader | None = None

    def cut(self, pending: bytes) -> int:
        return int(_batch_ends(pending).max(initial=0))

    def count(self, data: Bytes) -> int:
        return len(_batch_ends(data))

    def ends(self, data: Bytes) -> Ints:
        return _batch_ends(data)

    def decoder(self, data: Bytes, first_line: int, lines: int, *, is_rest: bool) -> Decode:
        block = self._inlet.block = pa.BufferReader(pa.py_buffer(data))
        records = []
        # What is left at the end has no whole batch, and reading it makes Arrow say what is wrong with it.
        while block.tell() < block.size():
            self._reader = self._reader or pa.ipc.open_stream(self._inlet)
            try:
                records.append(self._reader.read_next_batch())
            except StopIteration:
                self._reader = None
        first_row = self._rows
        self._rows += sum(part.num_rows for part in records)
        return lambda: self._decode(records, first_row)

    def _decode(self, parts: list[pa.RecordBatch], row: int) -> list[Batch]:
        counted, batches = int(self.spelling.settled.get(COUNTED_ROWS, 0)), []
        for records in parts:  # They were read without a copy or a check.
            for index in pick_columns(self._wanted.names, tuple(records.schema.names)).values():
                check_buffers(records.column(index))
        alike = (group for _, group in groupby(parts, lambda part: part.schema))
        for records in (records for group in alike for records in even_batches(group)):
            fresh = records.slice(min(max(counted - row, 0), records.num_rows))
            if fresh.num_rows:
                batches.append(batch_of(fresh, self._wanted, self.origin, max(row, counted), self.spelling))
            row += records.num_rows
        return batches

    def describe_rest(self, rest: bytes) -> str | None:
        return "its last batch is unfinished" if rest and not rest.endswith(_END) else None
