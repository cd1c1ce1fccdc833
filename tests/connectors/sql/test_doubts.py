"""Without a join: tables that change under the reader lose and double no row, or else say so."""

import pytest

from r2stream.errors import ConnectorError
from r2stream_connectors.sql import connection, polling, tail
from tests.support.command import Running, checkpoint, counts
from tests.support.polled import EVERY_ROW, FLAGS, SCORED, hurried, read

pytestmark = pytest.mark.slow


def insert(rows, ts="1700000000 + n", y_pred="n % 50 + n % 7"):
    """The values repeat, so only a time tells rows apart."""
    values = f"SELECT 'a', {ts}, n % 50, {y_pred} FROM generate_series(1, {rows}) n"
    return f"INSERT INTO scored (model, ts, y_true, y_pred) {values}"


def later(rows):
    return insert(rows, "1700009000", "0")


def backfill(rows):
    values = f"SELECT 2 * n - 1, 'a', 1700000000, 1, 2 FROM generate_series(301, 300 + {rows}) n"
    return f"INSERT INTO scored (id, model, ts, y_true, y_pred) {values}"


@pytest.fixture
def db(db):
    db.sql(SCORED)
    return db


def settle(db, state, query=EVERY_ROW, **options):
    return [read(db.url, state, "id", query, cursor_slack="1ms", **options) for _ in range(3)][-1]


@pytest.mark.parametrize("is_at_once", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        "UPDATE scored SET y_pred = y_pred + 0.001 WHERE id <= 300",
        "UPDATE scored SET y_pred = 1, y_true = 2, model = 'b' WHERE id <= 300",
        "DELETE FROM scored WHERE id <= 300",
        "ALTER TABLE scored ALTER y_pred TYPE numeric(12, 3), ALTER y_true TYPE float4",
    ],
)
def test_changes_under_one_cursor_hide_no_new_rows(db, state, change, is_at_once):
    db.sql(insert(1000))
    read(db.url, state, "day")
    db.sql(change)
    assert is_at_once or read(db.url, state, "day") == 1000
    db.sql(later(300))
    assert [read(db.url, state, "day") for _ in range(2)] == [1300, 1300]


def test_more_unknown_rows_than_may_wait_are_read_again(db, state, monkeypatch):
    monkeypatch.setattr(polling, "_WAITING_ROWS", 100)
    monkeypatch.setattr(connection, "_BATCH_BYTES", 5000)
    db.sql(insert(1000))
    read(db.url, state, "day")
    db.sql(f"{later(500)}; UPDATE scored SET y_pred = -1 WHERE id <= 300; DELETE FROM scored WHERE id = 999")
    assert [read(db.url, state, "day") for _ in range(2)] == [1500, 1500]


@pytest.mark.parametrize("settings", [{"time": "ts", "window": "5m"}, {}], ids=["one time", "no time"])
def test_a_row_is_known_by_the_value_that_it_keeps(db, state, settings):
    db.sql(insert(1000, "1700000000", "random()"))
    read(db.url, state, "day", settings=settings)
    db.sql(f"UPDATE scored SET y_true = -1 WHERE id <= 300; {insert(50, '1700000000', 'random()')}")
    assert read(db.url, state, "day", settings=settings) == 1050


@pytest.mark.parametrize(("verdict", "total"), [("new", 1300), ("old", 1000)])
@pytest.mark.parametrize("has_traits", [True, False])
def test_rows_that_may_be_edits_wait_for_a_verdict(db, state, monkeypatch, has_traits, verdict, total):
    if not has_traits:
        monkeypatch.setattr(tail, "_ROWS_WITH_TRAITS", 0)
    db.sql(later(1000))
    read(db.url, state, "day")
    db.sql("UPDATE scored SET y_pred = 1 WHERE id <= 300")
    for _ in range(2):
        with pytest.raises(ConnectorError, match=r"300 rows .* wait"):
            read(db.url, state, "day")
    assert counts(state)["rows.read"] == 1000
    assert read(db.url, state, "day", doubtful_rows=verdict) == total
    assert read(db.url, state, "day") == total


def test_ids_that_are_used_again_in_the_tail_are_new_rows(db, state):
    db.sql(insert(1000))
    read(db.url, state, "id")
    db.sql(f"TRUNCATE scored RESTART IDENTITY; {later(600)}")
    assert read(db.url, state, "id") == 1600
    db.sql(insert(1000, "1700020000 + n"))
    settle(db, state)
    db.sql(f"DELETE FROM scored WHERE id > 1520; SELECT setval('scored_id_seq', 1520); {later(300)}")
    assert settle(db, state) == 2900


def test_ids_that_are_used_again_below_the_tail_are_reported(db, state):
    db.sql(insert(1000))
    settle(db, state)
    db.sql(f"TRUNCATE scored RESTART IDENTITY; {later(950)}")
    for _ in range(2):
        with pytest.raises(ConnectorError, match="as after TRUNCATE"):
            settle(db, state)
    assert read(db.url, state, "id", doubtful_rows="old") == settle(db, state)


def test_a_cursor_that_moves_despite_its_name_is_reported(db, state):
    db.sql(insert(1000))
    read(db.url, state)
    db.sql(f"UPDATE scored SET created_at = now() WHERE id <= 300; {later(10)}")
    with pytest.raises(ConnectorError, match="have moved"):
        read(db.url, state)
    assert counts(state)["rows.read"] == 1010


@pytest.mark.parametrize("cursor", ["id", "created_at", "local_at", "day"])
def test_deleting_settled_rows_is_no_trouble_and_hides_no_backfill(db, state, monkeypatch, cursor):
    def run(**options):
        return read(db.url, state, cursor, cursor_slack="1ms", fixed_cursor=True, **options)

    monkeypatch.setattr(polling, "OPEN_BACKLOG_ROWS", 500)
    monkeypatch.setattr(polling, "_FREE_AUDIT_S", 60)
    spread = "UPDATE scored SET day = date '2020-01-01' + id::int; UPDATE scored SET created_at = day, local_at = day"
    db.sql(f"ALTER SEQUENCE scored_id_seq INCREMENT 2 RESTART 2; {insert(1000)}; {spread}")
    assert [run(), run(), run()] == [1000] * 3
    db.sql("DELETE FROM scored WHERE id < 100")
    assert run() == 1000
    db.sql(f"DELETE FROM scored WHERE id < 300; {backfill(20)}; {spread}")
    for _ in range(2):
        with pytest.raises(ConnectorError, match=r"^20 rows .* appeared below"):
            run()
    assert run(doubtful_rows="old") == run() == 1000


def test_a_wider_query_is_reported(db, state):
    db.sql(insert(1000))
    settle(db, state, f"{EVERY_ROW} WHERE id % 2 = 0")
    with pytest.raises(ConnectorError, match="appeared below"):
        settle(db, state)


def test_a_backfill_is_a_trouble_of_a_run_that_follows(db, state):
    db.sql(f"ALTER SEQUENCE scored_id_seq INCREMENT 2 RESTART 2; {insert(1000)}")
    settle(db, state)
    command = ["run", db.url, "--query", EVERY_ROW, "--cursor", "id", *FLAGS, "--state", state, "--follow"]
    with Running(*command, program=hurried(worker_POLL_S=0.05)) as run:
        db.sql(later(1))
        run.until(lambda: counts(state)["rows.read"] == 1001)
        db.sql(backfill(20))
        run.until(lambda: "appeared below" in " ".join(checkpoint(state).health.warnings.values()))
