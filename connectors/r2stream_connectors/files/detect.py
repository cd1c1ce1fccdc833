"""Telling a stream's layout from its first lines."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from r2stream.errors import InputError
from r2stream.io import Wanted
from r2stream.text.names import fold
from r2stream_connectors.files import arrow_stream
from r2stream_connectors.files.delimited import Columns, Delimited, cells_of
from r2stream_connectors.files.json_layouts import json_layout
from r2stream_connectors.files.layouts import BLOCK_BYTES, BOM, MAX_LINE_BYTES, Layout, Read, too_long

HEADER_SEARCH_LINES = 100
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINES = 1000
_OBJECT = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*(["}]|$)')
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_ID_NAME = re.compile(r"(^|_)(index|row|no|nr|num|number|key|n|#)$|id$")


class _Header(NamedTuple):
    """The header has the most wanted names. Of lines that have none, it is the first with the most cells."""

    matches: int
    width: int
    earliness: int
    # The number of the line after it.
    end: int
    delimiter: str
    text: bytes


def _named(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells = cells[:-1]
    return cells


def _spans(lines: list[bytes], newline: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each line that could start a header, and again with those after it where a quote is still open."""
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        if _OBJECT.match(line):
            continue
        yield number, number + 1, line
        quotes, end = line.count(b'"'), number + 1
        while quotes % 2 and end < len(lines):
            quotes, end = quotes + lines[end].count(b'"'), end + 1
        if end > number + 1 and not quotes % 2:
            yield number, end, newline.join(lines[number:end])


def _headers(spans: list[tuple[int, int, bytes]], names: set[str]) -> Iterator[_Header]:
    for number, end, text in spans:
        for delimiter in [each for each in _DELIMITERS if each.encode() in text] or ",":
            cells = _named(cells_of(text, delimiter))
            matches = len(names & set(map(fold, cells))) if names else 0
            yield _Header(matches, len(cells), -number, end, delimiter, text)


def _has_row_names(origin: str, header: _Header, rows: list[bytes]) -> bool:
    """R writes a first column with no cell in the header. Others end each row with a delimiter."""
    names = cells_of(header.text, header.delimiter)
    table = []
    for row in rows:
        cells = cells_of(row, header.delimiter)
        if any(cells) and not row.count(b'"') % 2:
            table.append((row, cells))
            if len(table) > 2 and all(len(cells) != len(names) + 1 for _, cells in table):
                return False
    longer = [(row, cells) for row, cells in table if len(cells) == len(names) + 1]
    if len(longer) <= 0.9 * len(table):
        return False
    firsts = [cells[0] for _, cells in longer]
    is_like_r = header.text.removeprefix(BOM).startswith(b'"') and len(set(firsts)) == len(firsts)
    are_quoted = (row[:1] == b'"' and row.count(b'"') < 2 * sum(map(bool, cells)) for row, cells in longer)
    is_like_r &= all(are_quoted)
    if not any(cells[-1] for _, cells in longer):
        if _ID_NAME.search(fold(names[0])) or not all(map(str.isdecimal, firsts)):
            return False
        if not is_like_r and (len(firsts) < 3 or firsts != [str(n + 1) for n in range(len(firsts))]):
            return False
    if not is_like_r:
        raise InputError(
            f"the rows of {origin} have {len(names) + 1} cells and its header has {len(names)}, so either the "
            "first column or the last has no name. Give it one in the header"
        )
    return True


def _delimited(origin: str, wanted: Wanted, header: _Header, lines: list[bytes], newline: bytes) -> Delimited:
    cells, rows = _named(cells_of(header.text, header.delimiter)), lines[header.end :][:HEADER_SEARCH_LINES]
    if _has_row_names(origin, header, rows):
        cells = ["", *cells]
    # As pandas names it, which writes its index so.
    names = [" ".join(cell.split()) or f"Unnamed: {index}" for index, cell in enumerate(cells)]
    layout = Delimited(origin, wanted, names, header.delimiter, newline, lines[: header.end], rows)
    lacks_name = any(not name.isascii() and name not in layout.columns.picked for name in wanted.names)
    if lacks_name and any("\ufffd" in name for name in names):
        raise InputError(f"the header of {origin} is not UTF-8. Try --encoding cp1252")
    return layout


def _continues(columns: Columns, lines: list[bytes]) -> bool:
    """The first line may be the end of a row, but must not be a header."""
    rows = [cells_of(line, columns.delimiter) for line in lines[:2]]
    if not rows or (len(rows[0]) >= columns.width and not any(map(_NUMBER.fullmatch, rows[0]))):
        return False
    fitting = (cells for cells in rows if len(_named(cells)) <= columns.width <= len(cells))
    return any(_NUMBER.fullmatch(cells[index]) for cells in fitting for index in columns.picked.values())


def _refuse_non_tables(head: bytes, origin: str) -> None:
    if b"\0" in head[:4096].rstrip(b"\0")[:64].partition(b"\n")[0]:
        advice = "If a spreadsheet saved it as Unicode, try --encoding utf-16"
        raise InputError(f"{origin} is not UTF-8 text, Parquet or Arrow. {advice}")
    if re.match(rb'(?:[^{\n]*\n){1,3}\s*\[\s*\{\s*"', head[:4096]):
        raise InputError(f"{origin} has other text above its JSON array. Remove it")


def find_layout(
    head: bytes, origin: str, wanted: Wanted, *, is_whole: bool, before: Columns | None = None
) -> Layout | None:
    """None if it takes more of the file to tell. `is_whole` says that no more is coming.

    `before` is of the file that had this name. A log that was truncated goes on without a header.
    """
    if head.startswith(arrow_stream.MAGIC):
        return arrow_stream.ArrowStream(origin, wanted)
    if arrow_stream.MAGIC.startswith(head):
        return None
    _refuse_non_tables(head, origin)
    newline = b"\r" if b"\r" in head[:-1] and b"\n" not in head else b"\n"
    lines = head.split(newline, _MAX_HEADER_LINES)
    if not is_whole or len(lines) > _MAX_HEADER_LINES:
        lines.pop()
    if re.match(rb'(?:\xef\xbb\xbf)?\s*\{\s*"', head):
        is_told = is_whole or b"}" in head
        return json_layout(head, lines, origin, wanted) if is_told else None
    names, spans = {fold(name) for name in wanted.names}, list(_spans(lines, newline))
    # Splitting every line in every way would cost more than all else in a small file.
    words = re.compile("|".join(re.escape(max(name.split("_"), key=len)) for name in names))
    likely = [span for span in spans if words.search(span[2].decode(errors="replace").lower())]
    header = max(_headers(likely, names), default=None)
    if header is None or header.matches < 2:
        if any(map(_OBJECT.match, lines[:HEADER_SEARCH_LINES])):
            return json_layout(head, lines, origin, wanted)
        if before and not (header and header.matches) and _continues(before, lines):
            rows = lines[:HEADER_SEARCH_LINES]
            return Delimited(origin, wanted, before.header(), before.delimiter, newline, [], rows)
        others = list(_headers([span for span in spans if span[1] == span[0] + 1], set()))
        header = header if header and header.matches else max(others, default=None)
        alike = sum(header is not None and other.width == header.width > 1 for other in others)
        if not is_whole and len(lines) < HEADER_SEARCH_LINES and alike < 3:
            return None
    # The first row shows whether the header names every column.
    if header is None or not header.width or not (is_whole or any(lines[header.end :])):
        return None
    return _delimited(origin, wanted, header, lines, newline)


def read_layout(
    read: Read, origin: str, wanted: Wanted, *, may_grow: bool = False, before: Columns | None = None
) -> tuple[Layout | None, bytes]:
    """Also returns the bytes that it took to tell. There is no layout while the stream has no header."""
    head = b""
    while True:
        more = read(BLOCK_BYTES)
        head += more
        layout = find_layout(head, origin, wanted, is_whole=not (more or may_grow), before=before)
        if layout or not more:
            return layout, head
        if len(head) > MAX_LINE_BYTES:
            raise too_long(origin, head.count(b"\n"))
