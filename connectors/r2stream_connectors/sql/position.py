"""Where one database has been read to, as the state file keeps it."""

from typing import Any

import msgspec

from r2stream.io import Positions
from r2stream_connectors.sql.ledger import Ledger
from r2stream_connectors.sql.settling import Mark
from r2stream_connectors.sql.tail import Prints, Tail

_PREFIX = "postgresql://"


class Head(msgspec.Struct):
    query_digest: str
    cursor: str
    kind: str
    # The columns that a row's hash is of, and those that PostgreSQL holds unique, if any are known.
    columns: list[str]
    key: list[str]
    # The number by which a join knows this table's predictions.
    source: int
    # Every row below this has been read, so only an audit looks there.
    start: int | None = None
    mark: Mark | None = None
    # Of the rows below the tail.
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    # The highest cursor at the last audit, and when the next is due by the server's clock.
    audited: int | None = None
    audit_due_us: int = 0
    # Why the counted rows may be wrong. It stands until the user has accepted it.
    doubt: str | None = None
    # How many labels have left the table, and still count.
    lost_labels: int = 0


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

    def settle_below(self, value: int) -> None:
        if self.head.start is None or value > self.head.start:
            self.head.start = value

    def sum_up_below(self, value: int, *passed: Prints) -> None:
        """Move settled rows to the ledger. `passed` have been read, and were never in the tail."""
        if (end := self.head.ledger.end) is None or value > end:
            self.head.ledger.add([self.tail.drop_below(value).present, *passed], value)

    def shorten_tail(self, settled_rows: int) -> None:
        """Not for every few rows, since a part is then written again."""
        if (start := self.head.start) is not None and self.tail.size() - self.tail.size(
            start
        ) > 1.1 * settled_rows:
            self.sum_up_below(self.tail.highest(start - 1, skip=settled_rows) or 0)

    def take_unsaved(self) -> dict[str, Any]:
        parts = self.tail.take_unsaved()
        unsaved: dict[str, Any] = dict.fromkeys(self._obsolete)
        self._obsolete = []
        unsaved |= {f"{self._name}\0{number}": part for number, part in parts.items()}
        if (head := msgspec.to_builtins(self.head)) != self._saved_head:
            unsaved[self._name] = self._saved_head = head
        return unsaved
