"""Where one database has been read to, as the state file keeps it."""

from typing import Any

import msgspec
import numpy as np

from r2stream.io import Ints, Positions
from r2stream_connectors.sql.ledger import Ledger
from r2stream_connectors.sql.settling import Mark
from r2stream_connectors.sql.tail import Tail

_PREFIX = "postgresql://"


class Head(msgspec.Struct):
    query_digest: str
    cursor: str
    kind: str
    # Every row below this has been read. Those from it on that have been read are in the tail.
    start: int | None = None
    mark: Mark | None = None
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    # Signs that rows below `start` are not those that were read. They stand until the user has answered them.
    is_replaced: bool = False
    has_moved: bool = False


def addresses_in(stored: Positions) -> set[str]:
    return {key for key in stored if key.startswith(_PREFIX) and "\0" not in key}


def _keys_of(name: str, stored: Positions) -> list[str]:
    return [key for key in stored if key.partition("\0")[0] == name]


class Position:
    def __init__(self, name: str, head: Head, tail: Tail | None = None) -> None:
        self._name, self.head, self.tail = name, head, tail or Tail({})
        self._saved_head: Any = None
        self._obsolete: list[str] = []

    @classmethod
    def load(cls, name: str, stored: Positions) -> Position:
        parts = {int(key[len(name) + 1 :]): stored[key] for key in _keys_of(name, stored) if key != name}
        return cls(name, msgspec.convert(stored[name], Head), Tail(parts))

    def take_place_of(self, name: str, stored: Positions) -> None:
        """What is stored under that name goes when this is first saved."""
        self._obsolete += _keys_of(name, stored)
        self.tail.mark_unsaved()

    def settle_below(self, value: int, *passed: Ints) -> None:
        """`passed` are the cursors of rows below it that have been read, and were never in the tail."""
        if self.head.start is None or value > self.head.start:
            self.head.start = value
            self.head.ledger.add(np.concatenate([self.tail.drop_below(value), *passed]), value)

    def unsettle(self) -> None:
        self.head.start = None
        self.head.ledger = Ledger(due_us=self.head.ledger.due_us)

    def take_unsaved(self) -> dict[str, Any]:
        parts = self.tail.take_unsaved()
        unsaved: dict[str, Any] = dict.fromkeys(self._obsolete)
        self._obsolete = []
        unsaved |= {f"{self._name}\0{number}": part for number, part in parts.items()}
        if (head := msgspec.to_builtins(self.head)) != self._saved_head:
            unsaved[self._name] = self._saved_head = head
        return unsaved
