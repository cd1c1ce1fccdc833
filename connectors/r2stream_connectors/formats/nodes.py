"""A schema as a table of nodes, each of which says how one value is read and how it is written as JSON."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from r2stream.io import Bytes, array_type, at, inline
from r2stream.text.scanning import COPY_SLACK
from r2stream_connectors.formats.spellers import Speller

# How a value is written. A literal is only its node's text, and a symbol is the literal child of that number.
LITERAL, PARENT, INTEGER, UNSIGNED, STRING, SYMBOL, SPELT, UTC_TIME, LOCAL_TIME, TIMESTAMP = range(10)
# The first two nodes of every table.
NOTHING, ROOT = range(2)
NO_SLOT = -1
# Enough for any integer or time.
_SCALAR_BYTES = 32


class Place(NamedTuple):
    """The text around a value. The writer drops the comma after a parent's last child."""

    before: bytes = b""
    after: bytes = b""

    def around(self, opening: bytes, closing: bytes = b"") -> Place:
        return Place(self.before + opening, closing + self.after)


ALONE, ELEMENT, KEY = Place(), Place(after=b","), Place(after=b":")


def quoted(name: str) -> bytes:
    return json.dumps(name, ensure_ascii=False).encode(errors="backslashreplace")


def member(name: str) -> Place:
    return Place(quoted(name) + b":", b",")


@dataclass(frozen=True)
class Node:
    form: int = LITERAL
    place: Place = ALONE
    # One of the walker's own codes.
    encoding: int = 0
    # A function puts them off, so that a type can hold itself. It must give the same list for the same type.
    children: Sequence[Node] | Callable[[], Sequence[Node]] = ()
    # A Protobuf field's or a symbol's number, an Avro value's bytes, or a time's ticks in a second.
    number: int = 0
    speller: Speller | None = None
    # If not, it is checked and passed over, with all that it holds.
    is_kept: bool = True
    # The rest is for Protobuf, whose fields come in any order or not at all.
    # What a message holds before any field is read, and which of its parent's slots a field goes to.
    slots: Sequence[Node] | Callable[[], Sequence[Node]] = ()
    slot: int = NO_SLOT
    is_repeated: bool = False
    omits_null: bool = False


def symbols(names: dict[int, bytes]) -> list[Node]:
    return [Node(place=Place(names[number]), number=number) for number in sorted(names)]


BOOLEANS = symbols({0: b"false", 1: b"true"})

_COPIED = ("form", "encoding", "number", "is_kept", "slot", "is_repeated", "omits_null")
# Children and slots are runs of the table. A node's texts are from `before` to `after`, and from there to `end`.
_PLACED = (
    "children",
    "child_count",
    "slots",
    "slot_count",
    "before",
    "after",
    "end",
    "speller",
    "most_bytes",
)
_NODE = np.dtype([(name, np.int64) for name in (*_COPIED, *_PLACED)])
Nodes = Annotated[NDArray[Any], array_type(_NODE)]


class Table(NamedTuple):
    nodes: Nodes
    texts: Bytes
    # A node's `speller` is an index into these, or -1.
    spellers: list[Speller]


def table_of(root: Node) -> Table:
    order, texts, rows = [Node(is_kept=False), root], bytearray(), []
    spellers: dict[Speller, int] = {}
    # The runs are held, or another could come to have the same `id`.
    placed: dict[int, tuple[int, Sequence[Node]]] = {}

    def run_of(given: Sequence[Node] | Callable[[], Sequence[Node]]) -> tuple[int, int]:
        run = given() if callable(given) else given
        if id(run) not in placed:
            placed[id(run)] = len(order), run
            order.extend(run)
        return placed[id(run)][0], len(run)

    for node in order:
        (first, count), before = run_of(node.children), len(texts)
        texts += b"".join(node.place)
        edges = (before, before + len(node.place.before), len(texts))
        speller = spellers.setdefault(node.speller, len(spellers)) if node.speller else -1
        names = order[first : first + count] if node.form == SYMBOL else ()
        most = len(texts) - before + max([_SCALAR_BYTES, *(len(name.place.before) for name in names)])
        copied = (getattr(node, name) for name in _COPIED)
        rows.append((*copied, first, count, *run_of(node.slots), *edges, speller, most))
    return Table(
        np.array(rows, _NODE), np.frombuffer(bytes(texts) + bytes(COPY_SLACK), np.uint8), [*spellers]
    )


@inline
def child_numbered(nodes: Nodes, parent: Any, number: int) -> int:
    """The index of that child, or `NOTHING`. Children are in the order of their numbers."""
    low, high = parent.children, parent.children + parent.child_count
    # Numbers mostly have no gaps.
    middle = low + number - at(nodes, low).number if low < high else low
    middle = middle if low <= middle < high else low
    while low < high:
        found = at(nodes, middle).number
        if found == number:
            return int(middle)
        if found < number:
            low = middle + 1
        else:
            high = middle
        middle = (low + high) >> 1
    return NOTHING
