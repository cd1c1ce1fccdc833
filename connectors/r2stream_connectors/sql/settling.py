"""Proof that no more rows will turn up below a cursor value.

A row gets its cursor before its transaction commits, so rows appear out of order. Once a value has been seen
and the slack has passed, only transactions that are open by then can add a row below it. They are waited for.
"""

from typing import NamedTuple

import msgspec

from r2stream_connectors.sql.address import APPLICATION
from r2stream_connectors.sql.connection import Connection

# Every open transaction holds a lock on its own virtual id, even before it writes, and any role may see that.
# Autovacuum has no user. Transaction ids cover what locks do not show: a replica's primary, and PREPARE.
_CENSUS = f"""
    SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint,
        txid_snapshot_xmin(txid_current_snapshot()), txid_snapshot_xmax(txid_current_snapshot()),
        ARRAY(
            SELECT pid || ' ' || virtualxid FROM pg_catalog.pg_locks JOIN pg_catalog.pg_stat_activity USING (pid)
            WHERE locktype = 'virtualxid' AND mode = 'ExclusiveLock' AND pid <> pg_backend_pid()
                AND datname = current_database() AND usesysid IS NOT NULL AND application_name <> '{APPLICATION}'
        )
"""


class Census(NamedTuple):
    """The server's clock, and its open transactions."""

    now_us: int
    oldest_xid: int
    next_xid: int
    # Each is a process id and a virtual transaction id.
    open: list[str]


def take_census(connection: Connection) -> Census:
    """In a snapshot of its own, so that the next one has the rows of all that have ended."""
    with connection.snapshot():
        found = connection.first(_CENSUS)
    assert found
    return Census(*(column[0].as_py() for column in found.columns))


class Mark(msgspec.Struct, array_like=True):
    """A cursor value that is on its way to being settled."""

    value: int
    seen_at_us: int
    # From when the slack has passed: the transactions that were open then, and still are.
    awaited: list[str] | None = None
    next_xid: int = 0
    awaited_since_us: int = 0

    def is_proven(self, census: Census, slack_us: int) -> bool:
        if self.awaited is None:
            if census.now_us < self.seen_at_us + slack_us:
                return False
            self.awaited, self.next_xid = census.open, census.next_xid
            self.awaited_since_us = census.now_us
        self.awaited = [each for each in self.awaited if each in census.open]
        # After a dump and a restore, transaction ids start again.
        return not self.awaited and not census.oldest_xid < self.next_xid <= census.next_xid
