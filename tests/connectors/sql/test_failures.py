"""Following a table through crashes of the server and of the run."""

import random
import threading
import time
from contextlib import ExitStack

import httpx
import pytest

from tests.support.command import Running, checkpoint, counts, eventually, r2stream
from tests.support.oracle import assert_windows, stream, windows_of
from tests.support.polled import EVERY_ROW, FLAGS, SCORED, check_scored, hurried, windows_in

pytestmark = pytest.mark.slow
RECORDS = stream(3000)
QUICK = {"worker_POLL_S": 0.02, "worker_GRACE_S": 0.5}
OURS = "FROM pg_stat_activity WHERE application_name = 'r2stream' AND datname = current_database()"


@pytest.fixture
def db(db):
    db.sql(SCORED)
    return db


def following(db, state, cursor="created_at", query=EVERY_ROW):
    return ["run", db.url, "--query", query, "--cursor", cursor, *FLAGS, "--state", state]


def troubles(state):
    return " ".join(checkpoint(state).health.warnings.values())


def has_read(state, rows):
    return lambda: counts(state).get("rows.read", 0) >= rows


def test_an_outage_and_a_broken_query_are_shown_and_lose_nothing(db, state):
    db.insert("scored", RECORDS[:1000])
    with Running(*following(db, state), "--follow", "--serve", 0, program=hurried(**QUICK)) as run:
        run.until(has_read(state, 1000))
        db.stop()
        try:
            run.until(lambda: f"cannot read postgresql://127.0.0.1:{db.port}/" in troubles(state))
            pages = [httpx.get(run.url() + path, trust_env=False).text for path in ("api/health", "metrics")]
        finally:
            db.start()
        assert "cannot read" in pages[0]
        db.insert("scored", RECORDS[1000:2000])
        run.until(has_read(state, 2000))
        db.sql("ALTER TABLE scored RENAME y_true TO actual")
        db.insert(
            "scored",
            [
                {"actual" if name == "y_true" else name: value for name, value in each.items()}
                for each in RECORDS[2000:]
            ],
        )
        run.until(lambda: 'no longer has the column "y_true"' in troubles(state))
        db.sql("ALTER TABLE scored RENAME actual TO y_true")
        run.until(has_read(state, 3000))
        db.insert("scored", [RECORDS[0] | {"created_at": None}])
        run.until(lambda: "null or infinite" in troubles(state))
        db.sql("UPDATE scored SET created_at = now() WHERE created_at IS NULL")
        run.until(lambda: has_read(state, 3001)() and not troubles(state))
        run.terminate()
    assert db.password not in run.stderr + "".join(pages) and "can be read again" in run.stderr
    check_scored(state, [*RECORDS, RECORDS[0]])


def test_a_query_that_hangs_is_shown_and_ends_with_the_run(db, state):
    db.insert("scored", RECORDS[:100])
    query = "SELECT * FROM scored WHERE id <= 100 OR pg_sleep(id)::text = ''"
    with Running(*following(db, state, "id", query), "--follow", program=hurried(worker_SILENCE_S=1)) as run:
        run.until(has_read(state, 100))
        db.insert("scored", RECORDS[100:101])
        run.until(lambda: "has not answered" in troubles(state))
        run.terminate()
    eventually(lambda: not db.sql(f"SELECT pid {OURS}"), 10)


@pytest.mark.parametrize("cursor", ["id", "created_at"], ids=["distinct", "all equal"])
def test_a_first_read_that_is_cut_off_goes_on(db, state, cursor):
    db.insert("scored", RECORDS)
    # Wide rows, which stop at each thousand for which the test holds a lock.
    db.sql(f"""
        CREATE INDEX ON scored ({cursor}); ALTER DATABASE {db.database} SET enable_sort = off;
        CREATE FUNCTION gate(id bigint) RETURNS text STABLE LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_advisory_xact_lock_shared(id / 1000); RETURN repeat(chr(32), 1000); END'""")
    query = "SELECT id, created_at, ts, y_true, y_pred, model || gate(id) AS model FROM scored"
    command = following(db, state, cursor, query)
    program = hurried(connection__BATCH_BYTES=50_000, polling_OPEN_BACKLOG_ROWS=200, **QUICK)
    with db.session() as gates:
        gates("SELECT pg_advisory_lock(1), pg_advisory_lock(2)")
        with Running(*command, program=program) as run:
            run.until(has_read(state, 500))
            assert db.sql(f"SELECT pg_terminate_backend(pid) {OURS}") == [["t"]]
            gates("SELECT pg_advisory_unlock(1)")
            run.until(has_read(state, 1500))
        assert counts(state)["rows.read"] < 2000
    r2stream(*command, program=program)
    check_scored(state, [each | {"model": each["model"] + " " * 1000} for each in RECORDS])


def test_a_run_that_is_to_end_gives_up(db, state):
    with db.session() as other:
        other("BEGIN; LOCK TABLE scored")
        with Running(*following(db, state), program=hurried(worker_GIVE_UP_S=0.5, **QUICK)) as run:
            run.until(lambda: db.sql(f"SELECT pid {OURS} AND wait_event_type = 'Lock'"))
            db.stop()
            try:
                assert run.wait() == 1 and "error: cannot read" in run.stderr
            finally:
                db.start()


def write_out_of_order(db, stop, statement):
    """Three sessions whose transactions overlap, of which some are rolled back."""
    rng = random.Random(0)
    with ExitStack() as stack:
        sessions = [stack.enter_context(db.session()) for _ in range(3)]
        for session in sessions:
            session("BEGIN")
        while not stop.wait(0.004):
            # The last one is seldom chosen, so it stays open for much longer than the slack.
            number = rng.choices(range(3), (50, 10, 1))[0]
            sessions[number](statement(rng, number))
            if rng.random() < 0.3:
                sessions[number](f"{rng.choice(['COMMIT'] * 5 + ['ROLLBACK'])}; BEGIN")
        for session in sessions:
            session("COMMIT")


def kill_repeatedly(db, command, state, statement):
    rng, stop = random.Random(1), threading.Event()
    writer = threading.Thread(target=write_out_of_order, args=(db, stop, statement))
    program = hurried(polling_WILD_ROWS=2, polling__REVIEW_ROWS_PER_S=2000, **QUICK)
    command = [*command, "--cursor-slack", "10ms"]
    writer.start()
    try:
        for _ in range(6):
            before = counts(state)
            with Running(*command, "--follow", program=program) as run:
                run.until(lambda before=before: counts(state) != before)
                time.sleep(rng.uniform(0, 0.8))
    finally:
        stop.set()
        writer.join()
    r2stream(*command, program=program)


def as_it_stands(db):
    rows = db.sql("SELECT model, ts, y_true, y_pred FROM scored WHERE y_true IS NOT NULL")
    return [
        {"model": model, "ts": int(ts), "y_true": float(y), "y_pred": float(p)} for model, ts, y, p in rows
    ]


@pytest.mark.parametrize("cursor", ["id", "created_at"])
def test_kill_9_among_late_commits(db, state, cursor):
    def insert(rng, _):
        values = (
            f"('{each['model']}', {each['ts']}, {each['y_true']}, {each['y_pred']})"
            for each in rng.choices(RECORDS[::100], k=3)
        )
        return f"INSERT INTO scored (model, ts, y_true, y_pred) VALUES {', '.join(values)}"

    kill_repeatedly(db, following(db, state, cursor), state, insert)
    records = as_it_stands(db)
    assert len(records) > 300
    check_scored(state, records)


def test_kill_9_among_corrections(db, state):
    db.insert("scored", RECORDS[:900])
    db.sql("ALTER TABLE scored ADD updated_at timestamptz DEFAULT now()")

    def update(rng, session):
        value, row = rng.choice(["NULL", 90, 100, 110]), 3 * rng.randrange(300) + session + 1
        quote = rng.choice(["y_pred", 95, 105])
        return f"UPDATE scored SET y_true = {value}, y_pred = {quote}, updated_at = now() WHERE id = {row}"

    labels = ["--labels", db.url, "--label-cursor", "updated_at", "--id", "id", "--max-delay", "1d"]
    kill_repeatedly(db, [*following(db, state, "updated_at"), *labels], state, update)
    assert counts(state)["predictions.forgotten"] > 30 and counts(state)["labels.corrections"] > 30
    assert_windows(windows_in(state), windows_of(as_it_stands(db), 300, 300))
