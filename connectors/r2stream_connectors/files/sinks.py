"""Results to standard output, JSON Lines, CSV and Parquet."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa

from r2stream.errors import InputError
from r2stream.io import Options, Sink, json_records, text_columns
from r2stream.text.buffers import text_array

_SLICE_ROWS = 10_000


class FileSink(Sink):
    """A finite run's file appears by atomic rename. A continuous run appends."""

    remembers = False
    streams = True

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._draft: Path | None = None
        self._file: BinaryIO
        self._has_started = False

    def start(self, *, continuous: bool) -> None:
        self._has_started = True
        if self._path is None:
            self._file = sys.stdout.buffer
        elif not continuous:
            self._draft = self._path.with_name(f".{self._path.name}.{os.getpid()}.tmp")
            self._file = self._draft.open("wb")
        else:
            self._file = self._path.open("a+b")
            if self._file.tell() and self._read_at(self._file.tell() - 1, 1) != b"\n":
                self._file.write(b"\n")  # A crash cut the last line short.

    def start_in(self, file: BinaryIO) -> None:
        """In place of `start`, for one with no path. The file stays open."""
        self._file = file

    def _read_at(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        found = self._file.read(size)
        self._file.seek(0, os.SEEK_END)
        return found

    def publish(self, messages: Sequence[tuple[bytes | None, bytes]]) -> None:
        self._file.write(b"".join(value + b"\n" for _, value in messages))

    def flush(self) -> None:
        self._file.flush()

    def close(self, *, complete: bool) -> None:
        if not (self._path and self._has_started):
            return
        try:
            with self._file:
                if complete and self._draft:
                    self._file.flush()
                    os.fsync(self._file.fileno())
                    self._draft.replace(self._path)
        finally:
            if self._draft:
                self._draft.unlink(missing_ok=True)


class JsonLinesSink(FileSink):
    def write(self, results: pa.Table) -> None:
        for start in range(0, results.num_rows, _SLICE_ROWS):
            records = json_records(results.slice(start, _SLICE_ROWS))
            self._file.write(msgspec.json.Encoder().encode_lines(records))


def _as_plain_text(text: pa.Array) -> pa.Array:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula. A plain number needs none."""
    import pyarrow.compute as pc

    escaped = pc.replace_substring_regex(text, r"^(\s*[=+\-@]|[\t\r])", r"'\1")
    return pc.if_else(pc.match_substring_regex(text, r"^[+-]?\d+(\.\d+)?$"), text, escaped)


class CsvSink(FileSink):
    _has_header = False

    def write(self, results: pa.Table) -> None:
        import pyarrow.compute as pc
        import pyarrow.csv

        names = _as_plain_text(text_array(results.column_names)).to_pylist()
        if not self._has_header:
            self._has_header = True
            header = pa.BufferOutputStream()
            pyarrow.csv.write_csv(pa.table([pa.nulls(0)] * len(names), names=names), header)
            self._start_with(header.getvalue().to_pybytes())
        columns = text_columns(results)
        for index, column in enumerate(columns):
            if column.type == pa.string():
                columns[index] = _as_plain_text(column)
            elif column.type == pa.float64():
                columns[index] = pc.if_else(pc.is_nan(column), pa.nulls(len(column), pa.float64()), column)
        if columns:
            options = pyarrow.csv.WriteOptions(include_header=False)
            pyarrow.csv.write_csv(pa.table(columns, names=names), self._file, options)

    def _start_with(self, header: bytes) -> None:
        if not self._file.tell():
            self._file.write(header)
        elif self._read_at(0, len(header)) != header:
            advice = "Move it away, or name another file"
            raise InputError(f"{self._path} has other columns than these results. {advice}")


class ParquetSink(FileSink):
    streams = False
    _writer: Any = None

    def write(self, results: pa.Table) -> None:
        import pyarrow.parquet as pq

        # Figures hardly repeat, so trying a dictionary on them only costs time.
        plain = [field.name for field in results.schema if field.type != pa.float64()]
        self._writer = self._writer or pq.ParquetWriter(self._file, results.schema, use_dictionary=plain)
        if results.num_rows:
            self._writer.write_table(results)

    def close(self, *, complete: bool) -> None:
        try:
            if self._writer:
                self._writer.close()
        except BaseException:
            complete = False
            raise
        finally:
            super().close(complete=complete)


FORMATS: dict[str, type[FileSink]] = {
    ".jsonl": JsonLinesSink,
    ".ndjson": JsonLinesSink,
    ".csv": CsvSink,
    ".parquet": ParquetSink,
}


def open_sink(url: str, _options: Options) -> Sink:
    if url == "-":
        if sys.stdout.isatty():
            from r2stream_connectors.files.terminal import TerminalSink

            return TerminalSink()
        return JsonLinesSink(None)
    path = Path(url.removeprefix("file://"))
    if path.suffix.lower() not in FORMATS:
        known = "-, FILE.jsonl, FILE.csv, FILE.parquet or kafka://HOST:PORT/TOPIC"
        raise InputError(f"cannot tell a format from {url}. Use {known}")
    if path.is_dir() or not os.access(path if path.exists() else path.resolve().parent, os.W_OK):
        raise InputError(f"cannot write {path}: it must be a file in a folder that exists and is writable")
    return FORMATS[path.suffix.lower()](path)
