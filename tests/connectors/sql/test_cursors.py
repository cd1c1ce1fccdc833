"""Each row once, from run to run, although rows turn up out of their cursor's order."""

import copy
from contextlib import closing

import pytest

from r2stream.errors import ConnectorError, StateError
from r2stream.store.database import Database
from r2stream_connectors.sql import polling
from tests.support.command import eventually
from tests.support.oracle import stream
from tests.support.polled import EVERY_ROW, SCORED, SETTINGS, check_scored, read
from tests.support.postgres import running_postgres

pytestmark = pytest.mark.slow
RECORDS = stream(3000)
ROW = RECORDS[0]
INSERT = "INSERT INTO scored (model, ts, y_true, y_pred) VALUES ('{model}', {ts}, {y_true}, {y_pred})".format(
    **ROW
)


@pytest.fixture(autouse=True)
def short_tail(monkeypatch):
    monkeypatch.setattr(polling, "TAIL_ROWS", 20)
    monkeypatch.setattr(polling, "_FREE_AUDIT_S", 3600)


@pytest.fixture
def db(db):
    db.sql(SCORED)
    return db


def settle(db, state, cursor="created_at"):
    """Runs enough for all that can be settled to be so."""
    return [read(db.url, state, cursor, cursor_slack="1ms") for _ in range(4)][-1]


def add_in_turn(db, records):
    for start in range(0, len(records), 150):
        db.insert("scored", records[start : start + 150])


def position_bytes(state):
    with closing(Database(state, write=False)) as database:
        return database.sql.execute("SELECT sum(length(value)) FROM positions").fetchone()[0]


@pytest.mark.parametrize("cursor", ["id", "created_at", "local_at", "day"])
def test_new_rows_and_equal_ones_count_once(db, state, cursor):
    assert read(db.url, state, cursor) == 0
    db.insert("scored", RECORDS[:1000])
    assert settle(db, state, cursor) == 1000
    twins = "model, ts, y_true, y_pred, created_at, local_at, day"
    db.sql(f"INSERT INTO scored ({twins}) SELECT {twins} FROM scored WHERE id <= 500")
    assert settle(db, state, cursor) == 1500
    db.insert("scored", RECORDS[1000:])
    settle(db, state, cursor)
    check_scored(state, RECORDS + RECORDS[:500])


@pytest.mark.parametrize(
    ("cursor", "opening", "ending"),
    [("id", INSERT, "SELECT"), ("created_at", INSERT, "SELECT"), ("created_at", "SELECT", INSERT)],
    ids=["serial", "written early", "written late"],
)
def test_an_open_transaction_is_waited_for_past_the_slack(
    db, state, monkeypatch, caplog, cursor, opening, ending
):
    monkeypatch.setattr(polling, "_STUCK_US", 0)
    db.sql(f"CREATE ROLE {db.database} LOGIN PASSWORD 'x'; GRANT SELECT ON scored TO {db.database}")
    reader = copy.copy(db)  # It may not see what other roles' sessions are doing.
    reader.user, reader.password = db.database, "x"
    with db.session() as late:
        late(f"BEGIN; {opening}")
        add_in_turn(db, RECORDS[:900])
        assert settle(reader, state, cursor) == 900
        held = position_bytes(state)
        ((process,),) = db.sql("SELECT pid FROM pg_stat_activity WHERE state = 'idle in transaction'")
        assert f"a transaction of process {process} at" in caplog.text
        late(f"{ending}; COMMIT")
    add_in_turn(db, RECORDS[900:1050])
    settle(reader, state, cursor)
    check_scored(state, [*RECORDS[:1050], ROW])
    assert position_bytes(state) < held / 2


@pytest.mark.usefixtures("server")
def test_a_replica_waits_for_its_primarys_transactions(state):
    with running_postgres() as db, running_postgres(db) as replica, db.session() as late:

        def replayed(rows):
            eventually(
                lambda: replica.sql("SELECT count(*) FROM pg_tables WHERE tablename = 'scored'") == [["1"]]
            )
            eventually(lambda: replica.sql("SELECT count(*) FROM scored") == [[str(rows)]])

        db.sql(SCORED)
        late(f"BEGIN; {INSERT}")
        add_in_turn(db, RECORDS[:900])
        replayed(900)
        assert settle(replica, state) == 900
        held = position_bytes(state)
        late("COMMIT")
        replayed(901)
        settle(replica, state)
    check_scored(state, [*RECORDS[:900], ROW])
    assert position_bytes(state) < held / 2


@pytest.mark.parametrize("is_open", [False, True])
def test_a_backlog_is_settled_as_it_is_read_unless_a_transaction_is_open(db, state, monkeypatch, is_open):
    monkeypatch.setattr(polling, "OPEN_BACKLOG_ROWS", 200)
    monkeypatch.setattr(polling, "_BACKLOG_PATIENCE_S", 0.2)
    with db.session() as late:
        late(f"BEGIN; {INSERT}" + ("" if is_open else "; COMMIT"))
        db.insert("scored", RECORDS)
        read(db.url, state, "id")
        assert (position_bytes(state) > 3000 * 8) == is_open
        late("COMMIT")
    read(db.url, state, "id")
    check_scored(state, [*RECORDS, ROW])


def test_a_row_stamped_by_a_slow_clock_is_read_within_the_slack(db, state):
    add_in_turn(db, RECORDS[:900])
    for _ in range(3):
        read(db.url, state)
    db.insert("scored", [ROW | {"created_at": "2020-01-01Z"}])
    assert read(db.url, state) == 901


def test_local_time_may_repeat_an_hour(db, state):
    db.insert(
        "scored", [each | {"local_at": f"2025-10-26 02:59:{n % 60:02}"} for n, each in enumerate(RECORDS)]
    )
    settle(db, state, "local_at")
    db.insert("scored", [ROW | {"local_at": "2025-10-26 02:00:01"}])
    assert settle(db, state, "local_at") == 3001


@pytest.mark.parametrize(
    ("cursor", "wild"), [("id", [10**15 + n for n in range(50)]), ("created_at", ["2999-01-01Z"] * 500)]
)
def test_wild_cursors_hide_no_later_rows(db, state, cursor, wild):
    db.insert("scored", RECORDS[:500])
    db.insert("scored", [ROW | {cursor: value} for value in wild])
    settle(db, state, cursor)
    db.insert("scored", RECORDS[500:])
    settle(db, state, cursor)
    check_scored(state, RECORDS + [ROW] * len(wild))


def test_reading_more_columns_repeats_nothing(db, state):
    db.insert("scored", RECORDS)
    read(db.url, state)
    assert read(db.url, state, settings=SETTINGS | {"explain_by": "day"}) == 3000


def test_a_sequence_that_starts_again_is_reported(db, state):
    db.insert("scored", RECORDS)
    settle(db, state, "id")
    db.sql(f"TRUNCATE scored RESTART IDENTITY; {INSERT}")
    with pytest.raises(ConnectorError, match="has gone back to 1"):
        read(db.url, state, "id")


def test_a_new_address_or_query_goes_on_where_the_last_rows_are_found(db, server, state):
    db.insert("scored", RECORDS[:1000])
    settle(db, state, "id")
    size = position_bytes(state)
    moved = server.new_database(f"TEMPLATE {db.database}")
    assert read(moved.url, state, "id") == 1000
    assert position_bytes(state) < 1.1 * size
    moved.insert("scored", RECORDS[1000:])
    read(moved.url, state, "id", f"{EVERY_ROW} WHERE ts > 0")
    check_scored(state, RECORDS)
    for cursor, query in {"created_at": EVERY_ROW, "id": f"{EVERY_ROW} WHERE id < 10"}.items():
        with pytest.raises(StateError, match="might count twice"):
            read(moved.url, state, cursor, query)


def test_shards_are_read_apart(db, server, state):
    other = server.new_database(f"TEMPLATE {db.database}")
    db.insert("scored", RECORDS[:1000])
    other.insert("scored", RECORDS[1000:2000])
    assert read(db.url, state, "id") == 1000
    with pytest.raises(StateError, match="might count twice"):
        read(other.url, state, "id")
    assert read([db.url, other.url], state, "id") == 2000
    other.insert("scored", RECORDS[2000:])
    read([other.url, db.url, other.url], state, "id")
    check_scored(state, RECORDS)


def test_the_position_does_not_grow_with_the_table(db, state):
    sizes = []
    for start in range(0, 3000, 500):
        db.insert("scored", RECORDS[start : start + 500])
        settle(db, state, "id")
        sizes.append(position_bytes(state))
    assert max(sizes) < 6000
