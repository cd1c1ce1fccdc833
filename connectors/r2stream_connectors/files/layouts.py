"""What a text file is, as its first lines show, and how its blocks become batches."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from r2stream.engine.batch import Batch, Spelling, Wanted, pick_columns
from r2stream.errors import InputError
from r2stream.stats.jit import Bytes
from r2stream.text.names import fold
from r2stream_connectors.files import csv_scan
from r2stream_connectors.formats.json_values import json_batch, span_text

BOM = b"\xef\xbb\xbf"
HEADER_SEARCH_LINES = 100
_DELIMITERS = ",;\t|"
_TOTAL = re.compile(
    r'[\s",;|]*((grand )?totals?|sum|summe|gesamt|totale|totaal):?[" ]*[,;\t|]', re.IGNORECASE
)


class Layout(Protocol):
    # The bytes and lines before the first record.
    header_bytes: int
    header_lines: int
    newline: int

    def whole_records(self, block: bytes, stop: int) -> int:
        """Where the last whole record ends in `block[:stop]`, which ends with a line break."""

    def decode(self, data: Bytes, first_line: int, lines: int) -> Batch: ...


@dataclass
class JsonLines:
    origin: str
    wanted: Wanted
    header_bytes: int = 0
    header_lines: int = 0
    newline: int = ord("\n")
    spelling: Spelling = field(default_factory=Spelling)

    def whole_records(self, block: bytes, stop: int) -> int:
        return stop

    def decode(self, data: Bytes, first_line: int, lines: int) -> Batch:
        stops = np.append(np.flatnonzero(data == self.newline), len(data))
        starts = np.concatenate(([0], stops[:-1] + 1))
        has_text = stops > starts
        for line in np.flatnonzero(has_text & (data.take(starts, mode="clip") <= 32)).tolist():
            has_text[line] = data[starts[line] : stops[line]].max() > 32
        numbers = has_text.nonzero()[0]
        unit = f"{self.origin} line"
        return json_batch(
            data, starts[numbers], stops[numbers], self.wanted, unit, numbers + first_line + 1, self.spelling
        )


class Delimited:
    def __init__(
        self,
        origin: str,
        wanted: Wanted,
        header: list[str],
        delimiter: str,
        newline: bytes,
        above: list[bytes],
    ) -> None:
        """`above` is every line down to and with the header."""
        self.origin, self._header, self._delimiter = origin, header, ord(delimiter)
        self.header_bytes, self.header_lines, self.newline = (
            sum(map(len, above)) + len(above),
            len(above),
            newline[0],
        )
        self._picked = pick_columns(wanted.names, tuple(header))
        self._used = sorted(set(self._picked.values()))
        self._slots = np.full(len(header), -1)
        self._slots[self._used] = range(len(self._used))
        self._spelling = Spelling(is_local=True, point_is_likely=delimiter != ";")
        self._has_met_total = False

    def whole_records(self, block: bytes, stop: int) -> int:
        if block.find(b'"', 0, stop) < 0:
            return stop
        data = np.frombuffer(block, np.uint8, stop)
        lines, no_slots = int(np.count_nonzero(data == self.newline)), np.full(len(self._header), -1)
        return csv_scan.split(data, lines, self._delimiter, self.newline, no_slots, is_last=False).consumed

    def _ends_with_total(self, raw: Callable[[int], str], last: int) -> bool:
        """A spreadsheet's closing sum would count as one huge row. A segment of that name has other rows too."""
        if last < 0 or self._has_met_total or not _TOTAL.match(raw(last)):
            return False
        self._has_met_total = True
        return not any(_TOTAL.match(raw(record)) for record in range(last))

    def decode(self, data: Bytes, first_line: int, lines: int) -> Batch:
        found = csv_scan.split(data, lines, self._delimiter, self.newline, self._slots, is_last=True)
        raw, faults = span_text(data, found.starts, found.stops), {"malformed": found.malformed}
        last = len(found.starts) - 1
        if self._ends_with_total(raw, last) and last not in found.malformed:
            faults["total_row"] = np.array([last])
        return Batch(
            size=len(found.starts),
            columns={name: found.columns[self._used.index(column)] for name, column in self._picked.items()},
            origin=self.origin,
            place=lambda record: f"{self.origin} line {first_line + found.lines[record] + 1}",
            raw=raw,
            names=lambda: [name for name in self._header if name],
            faults={cause: records for cause, records in faults.items() if len(records)},
            spelling=self._spelling,
        )


def _cells(line: bytes, delimiter: str) -> list[str]:
    text = line.removeprefix(BOM).decode(errors="replace").strip("\r\n")
    try:
        cells = [
            cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        ]
    except csv.Error:
        return []
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_layout(head: bytes, origin: str, wanted: Wanted, *, is_whole: bool) -> Layout | None:
    """None if it takes more of the file to tell. `is_whole` says that no more is coming."""
    if b"\0" in head[:4096].rstrip(b"\0")[:64].partition(b"\n")[0]:
        raise InputError(
            f"{origin} is not UTF-8 text, Parquet or Arrow. If a spreadsheet saved it as Unicode, try --encoding utf-16"
        )
    if re.match(rb'(?:[^{\n]*\n){1,3}\s*\[\s*\{\s*"', head[:4096]):
        raise InputError(f"{origin} has other text above its JSON array. Remove it")
    newline = b"\r" if b"\r" in head[:-1] and b"\n" not in head else b"\n"
    lines = head.split(newline, HEADER_SEARCH_LINES)
    if not is_whole or len(lines) > HEADER_SEARCH_LINES:
        lines.pop()
    is_object = [bool(re.match(rb'\s*\{\s*["}]', line.removeprefix(BOM))) for line in lines]
    names = {fold(name) for name in wanted.names}
    tables = [
        (number, delimiter, _cells(line, delimiter))
        for number, line in enumerate(lines)
        for delimiter in _DELIMITERS
        if not is_object[number]
    ]
    # The header has the most wanted names. Of lines that have none, the first with the most cells.
    ranked = [
        (len(names & set(map(fold, cells))), len(cells), -number, delimiter, cells)
        for number, delimiter, cells in tables
    ]
    matches, width, number, delimiter, header = max(
        ranked, key=lambda rank: rank[:3], default=(0, 0, 0, ",", [])
    )
    if matches < 2 and any(is_object):
        return JsonLines(origin, wanted, len(BOM) * head.startswith(BOM))
    if (
        matches < 2
        and not is_whole
        and len(lines) < HEADER_SEARCH_LINES
        and sum(rank[1] == width > 1 for rank in ranked) < 3
    ):
        return None
    if head.removeprefix(BOM).lstrip().startswith(b"{"):
        raise InputError(
            f"{origin} is not JSON Lines, which has one whole object on each line. Try `jq -c .` on it"
        )
    return Delimited(origin, wanted, header, delimiter, newline, lines[: 1 - number]) if header else None
