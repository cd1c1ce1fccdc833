"""Which stored position a database goes on from, although its address or its query may have changed."""

from collections.abc import Collection

from r2stream.errors import StateError
from r2stream.io import Positions
from r2stream_connectors.sql.position import Head, Position, addresses_in
from r2stream_connectors.sql.query import Query


def _has_rows_of(query: Query, old: Position) -> bool:
    known = old.tail.hashes(old.head.start)
    query.hash_by(old.head)
    found = query.rows_from(old.head.start, old.tail.highest())
    return sum(int(known.count(query.prints(records).hashes).sum()) for records in found) > 0


def resume(
    name: str, head: Head, query: Query, stored: Positions, named: Collection[str], *, may_repeat: bool
) -> Position:
    """`head` is that of a first read, and `named` has all of this run's addresses.

    A join knows rows that it has met, so for one a read `may_repeat` them.
    """
    doubtful = None
    for old_name in [name] if name in stored else sorted(addresses_in(stored) - {*named}):
        old = Position.load(old_name, stored)
        has_same_cursor = (old.head.cursor, old.head.kind) == (head.cursor, head.kind)
        if may_repeat:
            is_comparable = has_same_cursor and (old.head.columns, old.head.key) == (head.columns, head.key)
        else:
            is_comparable = has_same_cursor and {*old.head.columns, *old.head.key} <= {*query.names}
        if is_comparable and (old_name, old.head.query_digest) == (name, head.query_digest):
            return old
        head.source = old.head.source if old_name == name else head.source
        if (top := old.tail.highest()) is None:
            continue
        if is_comparable and _has_rows_of(query, old):
            old.head.query_digest = head.query_digest
            old.head.audit_due_us = 0
            moved = Position(name, old.head, old.tail)
            for each in (name, old_name):
                moved.take_place_of(each, stored)
            return moved
        if not has_same_cursor or query.highest(end=top) is not None:
            doubtful = f'{old_name} by "{old.head.cursor}", {old.head.kind}'
    if doubtful and not may_repeat:
        raise StateError(
            f"the state has read {doubtful}, and this address, query and --cursor do not lead to its last rows, "
            "so rows might count twice. Go back to those of the last run, or use a new state and `r2stream merge`"
        )
    fresh = Position(name, head)
    fresh.take_place_of(name, stored)
    return fresh
