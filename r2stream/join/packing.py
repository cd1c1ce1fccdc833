"""Rows as they are stored: only the 32-bit words that differ between them, in one block or in cells.

A cell is a few rows and a checksum. It is the unit of a lookup, so it is far smaller than a page.
"""

from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from r2stream.jit import Ints, IntsOut, array_type, at, inline, kernel, prefetch
from r2stream.join.row import ROW, KeptRows, empty_rows
from r2stream.text.fingerprints import Prints

Words = Annotated[NDArray[np.uint32], array_type("u4")]
WordsOut = Annotated[NDArray[np.uint32], array_type("u4", writable=True)]
Cells = NDArray[np.uint32]

_ROW_WORDS = ROW.itemsize // 4
_ID_WORDS = 4
_NEXT, _HOME = (ROW.fields[name][1] // 4 for name in ("next", "home"))  # type: ignore[index]
# Sixteen cells fill a page of the state file.
_CELL_WORDS = 250
_AHEAD = 16
# Odd, so that a change in any one word changes the checksum.
_FACTORS = (np.arange(1, _CELL_WORDS + 1, dtype=np.uint64) ** 3 * 0x9E37_79B9 >> 7).astype(np.uint32) | 1


class Layout(msgspec.Struct, array_like=True):
    # A row that has the value of each word that does not vary.
    shared: bytes
    varying: list[int]

    @property
    def cell_rows(self) -> int:
        return (_CELL_WORDS - 1) // len(self.varying)

    @property
    def cell_words(self) -> int:
        return self.cell_rows * len(self.varying) + 1

    def arrays(self) -> tuple[Words, Ints]:
        return np.frombuffer(self.shared.ljust(ROW.itemsize, b"\0"), "<u4"), np.array(self.varying)


def _words(rows: KeptRows) -> WordsOut:
    return rows.view(np.uint32)


@kernel
def _compare(words: Words, places: Ints, differences: WordsOut) -> None:
    first = words[places[0] * _ROW_WORDS :]
    for place in places:
        row = words[place * _ROW_WORDS :]
        for word in range(_ROW_WORDS):
            differences[word] |= row[word] ^ first[word]


def layout_of(rows: KeptRows, places: Ints, *, keeps_homes: bool) -> Layout:
    differences, shared = np.zeros(_ROW_WORDS, np.uint32), _words(rows[places[0] :][:1]).copy()
    _compare(_words(rows), places, differences)
    unstored = [_NEXT] if keeps_homes else [_NEXT, _HOME, _HOME + 1]
    differences[unstored] = shared[unstored] = 0
    differences[:_ID_WORDS] = 1
    return Layout(shared.tobytes(), differences.nonzero()[0].tolist())


@kernel
def _pack(words: Words, places: Ints, varying: Ints, cell_rows: int, cell_words: int, out: WordsOut) -> None:
    for start in range(0, len(places), cell_rows):
        filled = np.uintp(start // cell_rows * cell_words)
        for slot in range(start, min(start + cell_rows, len(places))):
            prefetch(words, places[min(slot + _AHEAD, len(places) - 1)] * _ROW_WORDS)
            for word in varying:
                out[filled] = at(words, places[slot] * _ROW_WORDS + word)
                filled += np.uintp(1)


@inline
def _unpack_row(packed: Words, start: int, shared: Words, varying: Ints, out: WordsOut, row: int) -> None:
    target = out[row * _ROW_WORDS :]
    for word in range(_ROW_WORDS):
        target[word] = shared[word]
    for word in range(len(varying)):
        target[np.uintp(varying[word])] = at(packed, start + word)


@kernel
def _unpack(
    packed: Words, shared: Words, varying: Ints, cell_rows: int, cell_words: int, out: WordsOut
) -> None:
    count = len(out) // _ROW_WORDS
    for start in range(0, count, cell_rows):
        cell = start // cell_rows * cell_words
        for slot in range(min(cell_rows, count - start)):
            _unpack_row(packed, cell + slot * len(varying), shared, varying, out, start + slot)


def pack_block(rows: KeptRows) -> bytes:
    places = np.arange(len(rows))
    layout = layout_of(rows, places, keeps_homes=True)
    packed = np.empty(len(rows) * len(layout.varying), "<u4")
    _pack(_words(rows), places, layout.arrays()[1], len(rows), len(packed), packed)
    return msgspec.msgpack.encode((layout, packed.data))


def unpack_block(block: bytes) -> KeptRows:
    layout, data = msgspec.msgpack.decode(block, type=tuple[Layout, bytes])
    packed = np.frombuffer(data, "<u4")
    rows = empty_rows(len(packed) // len(layout.varying))
    _unpack(packed, *layout.arrays(), len(rows), len(packed), _words(rows))
    return rows


@inline
def _checksum(cell: Words, key: int) -> Any:
    """It covers the key, so a cell cannot pass for another."""
    total = np.uint32(key + (key >> 24) * 0x9E37_79B9 + 1)
    for word in range(len(cell) - 1):
        total = np.uint32(total + np.uint32(cell[word] * _FACTORS[word]))
    return total


@kernel
def _seal(cells: WordsOut, cell_words: int, first_key: int) -> None:
    for number in range(len(cells) // cell_words):
        cell = cells[number * cell_words : (number + 1) * cell_words]
        cell[cell_words - 1] = _checksum(cell, first_key + number)


@kernel
def _are_sound(cells: Words, cell_words: int, keys: Ints) -> bool:
    for number in range(len(keys)):
        cell = cells[number * cell_words : (number + 1) * cell_words]
        if cell[cell_words - 1] != _checksum(cell, keys[number]):
            return False
    return True


def pack_cells(rows: KeptRows, places: Ints, layout: Layout, first_key: int) -> Cells:
    cells = np.empty((-(-len(places) // layout.cell_rows), layout.cell_words), "<u4")
    cells[-1] = 0
    _pack(_words(rows), places, layout.arrays()[1], layout.cell_rows, layout.cell_words, cells.reshape(-1))
    _seal(cells.reshape(-1), layout.cell_words, first_key)
    return cells


def checked_cells(data: bytes, layout: Layout, keys: Ints) -> Words | None:
    if len(data) != 4 * layout.cell_words * len(keys):
        return None
    cells = np.frombuffer(data, "<u4")
    return cells if _are_sound(cells, layout.cell_words, keys) else None


def unpack_cells(cells: Words, layout: Layout, count: int) -> KeptRows:
    rows = empty_rows(count)
    _unpack(cells, *layout.arrays(), layout.cell_rows, layout.cell_words, _words(rows))
    return rows


@kernel
def _find(
    cells: Words, width: int, cell_rows: int, ids: Prints, firsts: Ints, stops: Ints, found: IntsOut
) -> int:
    count = 0
    for row in range(len(ids)):
        id0, id1 = ids[row, 0], ids[row, 1]
        for cell in range(firsts[row], stops[row]):
            start = cell * (cell_rows * width + 1)
            for slot in range(cell_rows):
                words = cells[start + slot * width :]
                if (
                    words[0] == np.uint32(id0)
                    and words[1] == np.uint32(id0 >> np.uint64(32))
                    and words[2] == np.uint32(id1)
                    and words[3] == np.uint32(id1 >> np.uint64(32))
                ):
                    found[count] = cell * cell_rows + slot
                    count += 1
    return count


@kernel
def _unpack_some(
    cells: Words, shared: Words, varying: Ints, cell_rows: int, found: Ints, out: WordsOut
) -> None:
    for row in range(len(found)):
        start = found[row] * len(varying) + found[row] // cell_rows
        _unpack_row(cells, start, shared, varying, out, row)


def find_in_cells(
    cells: Words, layout: Layout, ids: Prints, firsts: Ints, stops: Ints
) -> tuple[KeptRows, Ints]:
    """The rows of these distinct ids, each sought in its range of cells, and their slots in `cells`."""
    found = np.empty(len(cells) // len(layout.varying), np.int64)
    found = found[: _find(cells, len(layout.varying), layout.cell_rows, ids, firsts, stops, found)]
    rows = empty_rows(len(found))
    _unpack_some(cells, *layout.arrays(), layout.cell_rows, found, _words(rows))
    return rows, found
