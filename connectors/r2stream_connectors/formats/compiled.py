"""What the modules for Avro and Protobuf make of a schema: a way from its messages to JSON.

As JSON, a message has the same paths and spellings as any other. A format's walker checks each message and keeps the
wanted values as cells, spellers turn some of those into text, and one writer puts the documents together.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from r2stream.errors import InputError
from r2stream.io import Bytes, Ints
from r2stream.text.buffers import NO_BYTES, Mask
from r2stream_connectors.formats import json_writer
from r2stream_connectors.formats.cells import (
    CELL,
    MAX_DEPTH,
    NO_CELL,
    STACK_COLUMNS,
    TOO_DEEP,
    Cells,
    Walker,
)
from r2stream_connectors.formats.frames import Values
from r2stream_connectors.formats.nodes import Table
from r2stream_connectors.formats.spellers import Found, as_lines

# So few stay in the processor's cache from one step to the next.
_USUAL_CELLS = 1 << 15
# A message that needs more is rejected.
MAX_CELLS = 1 << 23


class BadSchema(InputError):
    """The fault is the schema's own, and not in our set-up."""


class Documents(NamedTuple):
    """One for each message, end to end in `parts`. That of a message which cannot be read is empty."""

    parts: list[Bytes]
    sizes: Ints
    is_too_deep: Mask


ToJson = Callable[[Values], Documents]


class Schema(NamedTuple):
    # With the wanted fields, and perhaps no others. None if the messages are JSON already.
    to_json: ToJson | None
    # With the fields that a reject shows, or that a key may need.
    to_shown_json: ToJson | None
    field_names: list[str]


def _spell(table: Table, data: Bytes, cells: Cells) -> Bytes:
    """The text of the cells that have spellers, which become spans of it."""
    speller_of = table.nodes["speller"][cells["node"]]
    groups = [
        (speller, np.flatnonzero(speller_of == number)) for number, speller in enumerate(table.spellers)
    ]
    groups = [(speller, chosen) for speller, chosen in groups if len(chosen)]
    if not groups:
        return NO_BYTES
    lines = b"".join([as_lines(speller(Found(data, cells, chosen))) for speller, chosen in groups])
    spelt = np.frombuffer(lines, np.uint8)
    json_writer.point_at_lines(spelt, np.concatenate([chosen for _, chosen in groups]), cells)
    return spelt


def _new_cells(count: int) -> Cells:
    cells = np.empty(count, CELL)
    cells[NO_CELL] = 0
    return cells


def transcode(walk: Walker, table: Table, bodies: Values) -> Documents:
    data, starts, stops = bodies
    roots, sizes = np.zeros((2, len(starts)), np.int64)
    cells, stack = _new_cells(_USUAL_CELLS), np.empty((MAX_DEPTH, STACK_COLUMNS), np.int64)
    parts, done = [], 0
    while done < len(starts):
        count, used = walk(table.nodes, data, starts[done:], stops[done:], cells, stack, roots[done:])
        if count:
            kept, own = cells[:used], slice(done, done + count)
            spelt = _spell(table, data, kept)
            out = np.empty(json_writer.most_bytes(table.nodes, kept) + len(spelt), np.uint8)
            size = json_writer.write_documents(
                table.nodes, table.texts, data, spelt, kept, roots[own], out, sizes[own]
            )
            parts.append(out[:size].copy())
            done += count
        elif len(cells) < MAX_CELLS:
            cells = _new_cells(4 * len(cells))
        else:
            done += 1
    return Documents(parts, sizes, roots == TOO_DEEP)
