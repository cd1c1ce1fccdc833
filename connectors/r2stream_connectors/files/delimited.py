"""CSV and its kin."""

import csv
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from r2stream.errors import InputError, log
from r2stream.io import Batch, Bytes, Numbered, Spelling, Wanted, pick_columns, pick_named
from r2stream.text.names import fold
from r2stream_connectors.files import csv_scan
from r2stream_connectors.files.layouts import BOM, NEVER, Decode, Layout
from r2stream_connectors.formats.json_values import span_text

# A last line with no line break is ordinary in a saved file, and half a row in a log. So it must be this still,
SETTLE_S = 5.0
# or this still, where there is a sign that the writer has only paused.
DOUBT_S = 3600.0
_TOTAL = rb'[ \t",;|]*((grand )?totals?|sum|summe|gesamt|totale|totaal):?[" ]*[,;\t|]'
_STARTS_TOTAL = re.compile(_TOTAL, re.IGNORECASE)
_HAS_TOTAL = re.compile(rb"(^|[\r\n])" + _TOTAL, re.IGNORECASE)
_BLANK = b' \t\r\n",;|'
_NEAR_BYTES = 1 << 16
_FOOTER_LINES = 20
_MAX_HEADER_HITS = 1000


def cells_of(line: bytes, delimiter: str) -> list[str]:
    text = line.removeprefix(BOM).decode(errors="replace").strip("\r\n")
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


@lru_cache(1024)
def _say_totals_count(origin: str) -> None:
    advice = "Remove them if they are sums"
    log.warning("%s has several rows that start with Total or Sum, so they count. %s", origin, advice)


class Columns(NamedTuple):
    """All that it takes to read rows that have no header above them."""

    delimiter: str
    width: int
    picked: dict[str, int]

    def header(self) -> list[str]:
        names = {index: name for name, index in self.picked.items()}
        return [names.get(index, "") for index in range(self.width)]


class Delimited(Layout):
    def __init__(
        self,
        origin: str,
        wanted: Wanted,
        header: list[str],
        delimiter: str,
        newline: bytes,
        above: Sequence[bytes],
        first_rows: Sequence[bytes],
    ) -> None:
        """`above` is every line down to and with the header."""
        spelling = Spelling(is_local=True, point_is_likely=delimiter != ";")
        spelling.is_comma_separated = delimiter == ","
        super().__init__(origin, spelling)
        self.header_bytes, self.header_lines = sum(map(len, above)) + len(above), len(above)
        self.newline = newline[0]
        self.columns = Columns(delimiter, len(header), pick_columns(wanted.names, tuple(header)))
        self._header, self._first_rows = header, first_rows
        self._has_total_segment = self.starts_mid_row = False
        self._used = sorted(set(pick_named(wanted.names, tuple(header)).values()))
        letters, rows = "".join(header[index] for index in self._used).encode(), b"".join(first_rows)
        # One that the names have and the rows seem to lack. Every block has the empty one.
        self._header_byte = next((bytes([byte]) for byte in letters if byte not in rows), b"")
        self._slots = np.full(len(header), -1)
        read = sorted(set(self.columns.picked.values()))
        self._slots[read] = range(len(read))

    def _split(self, data: Bytes, lines: int, slots: np.ndarray, *, is_last: bool) -> csv_scan.Split:
        return csv_scan.split(data, lines, ord(self.columns.delimiter), self.newline, slots, is_last=is_last)

    def _last_row_at(self, data: bytes) -> int:
        """Above any blank lines, and any notes of one cell such as "Source: sales"."""
        stop = len(data)
        for _ in range(_FOOTER_LINES):
            near = max(stop - _NEAR_BYTES, 0)
            stop = near + len(data[near:stop].rstrip(_BLANK))
            start = data.rfind(self.newline, 0, stop) + 1
            if not start or sum(map(bool, cells_of(data[start:stop], self.columns.delimiter))) > 1:
                break
            stop = start
        return start

    def _total_at(self, data: bytes) -> int | None:
        """Where the last row starts, if it is a spreadsheet's total. A segment of that name has other rows too."""
        if self._has_total_segment or not _STARTS_TOTAL.match(data, start := self._last_row_at(data)):
            return None
        is_first = sum(bool(_STARTS_TOTAL.match(row)) for row in self._first_rows) < 2
        if is_first and not _HAS_TOTAL.search(data, 0, start):
            return start
        self._has_total_segment = True
        _say_totals_count(self.origin)
        return None

    def cut(self, pending: bytes) -> int:
        """A row that would be the total if nothing came after it is kept back."""
        stop = super().cut(pending)
        if (total := self._total_at(pending)) is not None:
            stop = min(stop, total)
        if pending.find(b'"', 0, stop) < 0:
            return stop
        data = np.frombuffer(pending, np.uint8, stop)
        return self._split(data, self.count(data), np.full(self.columns.width, -1), is_last=False).consumed

    def decoder(self, data: Bytes, first_line: int, lines: int, *, is_rest: bool) -> Decode:
        total_at = self._total_at(data.tobytes()) if is_rest else None
        return lambda: [self._decode(data, first_line, lines, total_at)]

    def _refuse_other_header(self, data: Bytes, first_line: int) -> None:
        """A log's writer repeats its header when it restarts, and a new version may have other columns."""
        picked, block, stop = self.columns.picked, cast(bytes, data.base), 0
        name = max((self._header[index] for index in self._used), key=len, default="").encode()
        if self._header_byte not in block:  # Many times quicker than looking for a word.
            return
        for _ in range(_MAX_HEADER_HITS if len(picked) > 1 else 0):
            if (hit := block.find(name, stop, len(data))) < 0:
                return
            start = block.rfind(self.newline, 0, hit) + 1
            stop = block.find(self.newline, hit) + 1 or len(data)
            cells = [fold(cell) for cell in cells_of(block[start:stop], self.columns.delimiter)]
            places = {each: cells.index(fold(each)) for each in picked if fold(each) in cells}
            if len(places) > 1 and places != picked:
                line = first_line + block.count(self.newline, 0, start) + 1
                place = f"{self.origin} line {line}"
                raise InputError(f"{place} is a header with other columns. Start a new file there")

    def _decode(self, data: Bytes, first_line: int, lines: int, total_at: int | None) -> Batch:
        self._refuse_other_header(data, first_line)
        found = self._split(data, lines, self._slots, is_last=True)
        faults = {"malformed": found.malformed}
        if self.starts_mid_row and first_line == 0 and len(found.starts) and found.lines[0] == 0:
            faults["malformed"] = np.union1d(found.malformed, [0])
        if total_at is not None:
            faults["total_row"] = np.setdiff1d(np.flatnonzero(found.starts == total_at), faults["malformed"])
        return Batch(
            size=len(found.starts),
            columns={name: found.columns[self._slots[index]] for name, index in self.columns.picked.items()},
            origin=self.origin,
            place=Numbered(
                [f"{self.origin} line "], lambda records: (0, first_line + found.lines[records] + 1)
            ),
            raw=span_text(data, found.starts, found.stops),
            names=lambda: [name for name in self._header if name],
            faults={cause: records for cause, records in faults.items() if len(records)},
            spelling=self.spelling,
        )

    def patience_s(self, rest: bytes) -> float:
        if not rest.strip(_BLANK) or self._total_at(rest) == 0:
            return NEVER
        if self.newline in rest:  # After a stray quote.
            return SETTLE_S
        cells = cells_of(rest, self.columns.delimiter)
        if len(cells) < self.columns.width or rest.count(b'"') % 2:
            return NEVER
        return DOUBT_S if len(cells) - 1 in self._used and self._looks_cut(cells[-1], rest) else SETTLE_S

    def _looks_cut(self, cell: str, line: bytes) -> bool:
        """Beside the last cells of the first rows."""
        rows = [cells_of(row, self.columns.delimiter) for row in self._first_rows if row != line]
        others = [cells[-1] for cells in rows if cells]
        if not others or cell in others:
            return False
        if re.fullmatch(r"-?\d*", cell):
            return all(len(cell) < len(re.split(r"[.,]", other)[0]) for other in others)
        is_short = len(set(map(len, others))) == 1 < len(others) and len(cell) < len(others[0])
        is_start = any(other.startswith(cell) for other in others)
        return (is_short or is_start) and not re.fullmatch(r"-?\d+[.,]\d+", cell)

    def describe_rest(self, rest: bytes) -> str | None:
        if not rest.strip(_BLANK):
            return None
        if self._total_at(rest) == 0:
            return "its last row looks like a spreadsheet's total"
        return "its last line has no line break, and may be unfinished"
