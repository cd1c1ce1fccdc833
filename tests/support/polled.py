"""Tables of scored rows and of outcomes in PostgreSQL, and runs that read them."""

import sys

from r2stream import Monitor
from r2stream.query import views
from r2stream.query.history import opened_history
from tests.support.command import counts
from tests.support.oracle import assert_windows, windows_of

SCORED = """CREATE TABLE scored (
    id bigserial PRIMARY KEY, model text, ts bigint, y_true float8, y_pred float8,
    created_at timestamptz DEFAULT now(), local_at timestamp DEFAULT localtimestamp, day date DEFAULT current_date)"""
SETTINGS = {"time": "ts", "by": "model", "window": "5m"}
FLAGS = ["--time", "ts", "--by", "model", "--window", "5m"]
EVERY_ROW = "SELECT * FROM scored"


def hurried(**constants):
    """A `program` that is the command, with these constants of the connector, such as `worker_POLL_S`."""
    changes = "".join(f"{name.replace('_', '.', 1)} = {value}; " for name, value in constants.items())
    imports = "from r2stream import cli; from r2stream_connectors.sql import connection, polling, worker"
    return sys.executable, "-c", f"{imports}; {changes}cli.main()"


def read(url, state, cursor="created_at", query=EVERY_ROW, settings=SETTINGS, **options):
    """One run to the end. Returns how many rows the state has read in all."""
    with Monitor(state=state, **settings) as monitor:
        list(monitor.consume(url, query=query, cursor=cursor, **options))
        return monitor.counts.get("rows.read", 0)


def windows_in(state):
    with opened_history(state) as history:
        return [row for part in views.query(history, views.View("5m", "5m")) for row in part.to_pylist()]


def check_scored(state, records):
    assert counts(state) == {"rows.read": len(records), "rows.counted": len(records)}
    assert_windows(windows_in(state), windows_of(records, 300, 300))
