"""Without a join: what each change to a table is said to be, and what is counted meanwhile."""

import pytest

from r2stream.errors import ConnectorError
from r2stream_connectors.sql import polling
from tests.support.command import Running, checkpoint, counts
from tests.support.polled import EVERY_ROW, FLAGS, SCORED, hurried, read

pytestmark = pytest.mark.slow
KEYLESS = "SELECT created_at, model, ts, y_true, y_pred FROM scored"
DAYS_APART = (
    "UPDATE scored SET day = date '2020-01-01' + id::int; UPDATE scored SET created_at = day, local_at = day"
)


def insert(rows):
    values = f"SELECT 'a', 1700000000 + n, n % 50, n % 50 + n % 7 FROM generate_series(1, {rows}) n"
    return f"INSERT INTO scored (model, ts, y_true, y_pred) {values}"


def backfill(rows):
    values = f"SELECT 2 * n - 1, 'a', 1700000000, 1, 2 FROM generate_series(301, 300 + {rows}) n"
    return f"INSERT INTO scored (id, model, ts, y_true, y_pred) {values}"


@pytest.fixture
def db(db, monkeypatch):
    monkeypatch.setattr(polling, "_FREE_AUDIT_S", 3600)
    db.sql(f"{SCORED}; ALTER SEQUENCE scored_id_seq INCREMENT 2 RESTART 2; {insert(1000)}; {DAYS_APART}")
    return db


@pytest.fixture
def short_tail(monkeypatch):
    monkeypatch.setattr(polling, "TAIL_ROWS", 20)


def settle(db, state, cursor="created_at", query=EVERY_ROW):
    return [read(db.url, state, cursor, query, cursor_slack="1ms") for _ in range(4)][-1]


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE scored SET ts = ts + 5, y_pred = -1 WHERE id = 2000",
        "UPDATE scored SET created_at = now(), ts = ts + 5, y_pred = -1 WHERE id <= 600",
        "UPDATE scored SET y_pred = 3 + (id = 2)::int WHERE id IN (2, 4)",
    ],
)
def test_with_a_key_an_edit_is_told_and_not_counted(db, state, change):
    settle(db, state)
    db.sql(f"{change}; {insert(10)}")
    for _ in range(2):
        with pytest.raises(ConnectorError, match="counted have changed"):
            read(db.url, state)
    assert (
        counts(state)["rows.read"] == read(db.url, state, accept_changes=True) == read(db.url, state) == 1010
    )


def test_with_a_key_any_row_may_be_deleted_or_loaded_again(db, state):
    settle(db, state)
    db.sql(f"CREATE TABLE copied AS {EVERY_ROW}; DELETE FROM scored WHERE id % 3 = 0; {insert(10)}")
    assert read(db.url, state) == 1010
    db.sql("TRUNCATE scored")
    assert read(db.url, state) == 1010
    db.sql(f"INSERT INTO scored SELECT * FROM copied; {backfill(20)}; {DAYS_APART}")
    assert read(db.url, state) == 1030


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id % 10 AS id, created_at, model, ts, y_true, y_pred FROM scored",
        f"{EVERY_ROW} UNION ALL {EVERY_ROW}",
        "SELECT *, generate_series(1, 2) FROM scored",
    ],
)
def test_a_column_is_no_key_for_its_name(db, state, query):
    before = read(db.url, state, query=query)
    db.sql("DELETE FROM scored WHERE id = 1000")
    with pytest.raises(ConnectorError, match="have gone"):
        read(db.url, state, query=query)
    assert counts(state)["rows.read"] == before


def test_a_partitioned_tables_key_is_known(db, state):
    db.sql("""CREATE TABLE parts (LIKE scored, PRIMARY KEY (id, ts)) PARTITION BY HASH (ts);
        CREATE TABLE "even ""one" PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE odd PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO parts SELECT * FROM scored""")
    settle(db, state, query="SELECT * FROM parts")
    db.sql("DELETE FROM parts WHERE id % 3 = 0")
    assert read(db.url, state, query="SELECT * FROM parts") == 1000
    db.sql("UPDATE parts SET created_at = now() WHERE id < 100")
    with pytest.raises(ConnectorError, match="counted have changed"):
        read(db.url, state, query="SELECT * FROM parts")
    assert counts(state)["rows.read"] == 1000


def test_without_a_key_retention_by_time_may_take_a_late_row_and_a_column_may_widen(db, state):
    db.sql(
        "ALTER TABLE scored ALTER y_true TYPE numeric(10, 2); UPDATE scored SET ts = ts - 900 WHERE id = 1800"
    )
    settle(db, state, query=KEYLESS)
    db.sql("DELETE FROM scored WHERE ts < 1700000200; ALTER TABLE scored ALTER y_true TYPE numeric(12, 4)")
    assert read(db.url, state, query=KEYLESS) == 1000


@pytest.mark.parametrize("rows", ["true", "id < 100"])
def test_without_a_key_moving_rows_is_not_retention(db, state, rows):
    settle(db, state, query=KEYLESS)
    db.sql(f"UPDATE scored SET created_at = created_at + interval '2001 days' WHERE {rows}")
    with pytest.raises(ConnectorError, match="have gone"):
        read(db.url, state, query=KEYLESS)


@pytest.mark.usefixtures("short_tail")
@pytest.mark.parametrize(
    "change",
    [
        "UPDATE scored SET y_pred = CASE id WHEN 602 THEN 3 ELSE 1 END WHERE id IN (602, 604)",
        f"DELETE FROM scored WHERE id = 602; {backfill(1)}; {DAYS_APART}",
    ],
    ids=["swapped", "replaced"],
)
def test_a_change_below_the_tail_that_keeps_the_count_is_told(db, state, change):
    settle(db, state)
    db.sql(change)
    with pytest.raises(ConnectorError, match="counted have changed"):
        read(db.url, state)


@pytest.mark.usefixtures("short_tail")
@pytest.mark.parametrize("cursor", ["id", "created_at", "local_at", "day"])
def test_retention_below_the_tail_is_no_trouble_and_hides_no_backfill(db, state, cursor):
    assert settle(db, state, cursor) == 1000
    db.sql("DELETE FROM scored WHERE id < 100")
    assert read(db.url, state, cursor) == 1000
    db.sql(f"DELETE FROM scored WHERE id < 300; {backfill(20)}; {DAYS_APART}")
    for _ in range(2):
        with pytest.raises(ConnectorError, match="appeared far below"):
            read(db.url, state, cursor)
    assert read(db.url, state, cursor, accept_changes=True) == read(db.url, state, cursor) == 1000


def test_a_wider_query_counts_the_rows_that_it_adds(db, state):
    assert settle(db, state, "id", f"{EVERY_ROW} WHERE id % 4 = 0") == 500
    assert read(db.url, state, "id") == 1000


def test_a_change_is_a_trouble_of_a_run_that_follows(db, state):
    settle(db, state, "id")
    command = ["run", db.url, "--query", EVERY_ROW, "--cursor", "id", *FLAGS, "--state", state, "--follow"]
    with Running(*command, program=hurried(worker_POLL_S=0.05, polling__FREE_AUDIT_S=3600)) as run:
        db.sql(insert(1))
        run.until(lambda: counts(state)["rows.read"] == 1001)
        db.sql("UPDATE scored SET y_pred = -1 WHERE id = 2")
        run.until(lambda: "have changed" in " ".join(checkpoint(state).health.warnings.values()))
