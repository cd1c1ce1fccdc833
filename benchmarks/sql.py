"""A first read of 10M rows from PostgreSQL, beside the bare driver and ConnectorX. Each is a whole process."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import COMMAND, START_S, best_of, process, rate, selected
from tests.support.postgres import running_postgres

COUNT = 10_000_000
ROUNDS = 2
CONNECTORX = Path(__file__).parents[1] / ".venv/connectorx/bin/python"
TABLE = f"""
    CREATE UNLOGGED TABLE scored AS
    SELECT id::bigint, to_timestamp({START_S} + id / 1000.0) AS ts, 'model-' || id % 100 AS model,
        y AS y_true, y + 12 * (random() - 0.5) AS y_pred, now() AS loaded_at
    FROM (SELECT id, 100 * random() AS y FROM generate_series(1, {COUNT}) id) AS drawn;
    CREATE INDEX ON scored (ts); CREATE INDEX ON scored (loaded_at)"""
# It keeps nothing, and computes nothing.
DRIVER = """
import sys, pyarrow as pa, adbc_driver_manager as adbc, adbc_driver_postgresql as driver
with driver.connect(sys.argv[1]) as database, adbc.AdbcConnection(database) as connection:
    with adbc.AdbcStatement(connection) as statement:
        statement.set_sql_query(sys.argv[2])
        print(sum(each.num_rows for each in pa.RecordBatchReader.from_stream(statement.execute_query()[0])))
"""
# Two connections are its fastest on two cores.
PEER = f"""
import sys, connectorx, polars as pl
halves = dict(partition_on="id", partition_num=2, partition_range=(1, {COUNT}))
rows, y = pl.from_arrow(connectorx.read_sql(*sys.argv[1:], return_type="arrow", **halves)), pl.col("y_true")
r2 = 1 - ((y - pl.col("y_pred")) ** 2).mean() / y.var(ddof=0)
print(rows.group_by("model", pl.col("ts").dt.truncate("1h")).agg(r2=r2)["r2"].sum())
"""
CASES = {
    "One pass": None,
    "By a cursor, into a state": "ts",
    "The same, with all cursors equal": "loaded_at",
}


def ours(url, cursor):
    with tempfile.TemporaryDirectory() as folder:
        lasting = ["--cursor", cursor, "--state", f"{folder}/state.db"] if cursor else []
        job = ["--time", "ts", "--by", "model", "--window", "1h", *lasting]
        return process(COMMAND, "run", url, "--query", "SELECT * FROM scored", *job)


def measure(url, title, cursor):
    """The driver is given r2stream's statement without its hashes, and the peer only what it needs."""
    needed = ["ts", "model", "y_true", "y_pred"]
    sent = f"SELECT {', '.join(dict.fromkeys([cursor or 'ts', *needed]))} FROM scored"
    sent += f" ORDER BY {cursor}" if cursor else ""
    commands = {
        "r2stream": partial(ours, url, cursor),
        "driver": partial(process, sys.executable, "-c", DRIVER, url, sent),
        "peer": partial(process, CONNECTORX, "-c", PEER, url, f"SELECT id, {', '.join(needed)} FROM scored"),
    }
    done = best_of(ROUNDS, commands)
    results = map(json.loads, done["r2stream"].stdout.splitlines())
    last = {(each["model"], each["window_end"]): each["r2"] for each in results}
    assert abs(sum(last.values()) - float(done["peer"].stdout)) < 1e-6
    assert int(done["driver"].stdout) == COUNT
    cells = [f"{rate(COUNT, each.seconds)}, {each.megabytes:,.0f} MB" for each in done.values()]
    is_met = done["r2stream"].seconds <= max(COUNT / 1e6, done["driver"].seconds)
    print(f"| {title} | {' | '.join(cells)} | {'met' if is_met else '**missed**'} |", flush=True)


if __name__ == "__main__":
    with running_postgres() as server:
        server.sql(TABLE)
        server.sql("VACUUM ANALYZE scored")
        print(
            "| Work | r2stream | The ADBC driver alone | ConnectorX + polars | 1M/s, or the driver's speed |"
        )
        print("|---|---|---|---|---|")
        for name, column in CASES.items():
            if selected(name):
                measure(server.url, name, column)
