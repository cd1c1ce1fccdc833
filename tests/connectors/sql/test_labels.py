"""A table of outcomes, whose updates are corrections."""

import re
import shlex
from functools import partial

import pytest

from r2stream import Monitor
from r2stream.errors import ConnectorError
from r2stream_connectors.sql import polling
from tests.support.command import ROOT, Running, counts, r2stream, write_lines
from tests.support.oracle import assert_windows, stream, windows_of
from tests.support.polled import FLAGS, SETTINGS, hurried, windows_in

pytestmark = pytest.mark.slow
RECORDS = [each | {"id": number} for number, each in enumerate(stream(600))]
ORDERS = """CREATE TABLE orders (id int PRIMARY KEY, ts bigint, model text, y_pred float8, paid numeric,
    paid_at timestamptz DEFAULT now(), status text, updated_at timestamptz DEFAULT now(),
    day date DEFAULT current_date)"""


@pytest.fixture
def db(db, monkeypatch):
    monkeypatch.setattr(polling, "_FREE_AUDIT_S", 3600)
    db.sql(ORDERS)
    names = {"id": "id", "ts": "ts", "model": "model", "y_pred": "y_pred", "paid": "y_true"}
    db.insert("orders", [{name: each[field] for name, field in names.items()} for each in RECORDS])
    return db


@pytest.fixture
def log(tmp_path):
    return write_lines(tmp_path / "log.jsonl", [each | {"y_true": None} for each in RECORDS])


def expected(db):
    """By the table as it stands."""
    rows = db.sql("SELECT model, ts, paid, y_pred FROM orders WHERE paid IS NOT NULL AND status IS NULL")
    records = [
        {"model": model, "ts": int(ts), "y_true": float(y), "y_pred": float(p)} for model, ts, y, p in rows
    ]
    return windows_of(records, 300, 300)


@pytest.mark.parametrize("label_time", [None, "paid_at"])
@pytest.mark.parametrize("cursor", ["updated_at", "day"])
def test_each_row_counts_as_it_stands(db, log, state, caplog, cursor, label_time):
    settings = {"id": "id", "y_true": "paid", "label_time": label_time, "label_delete": "status=void"}
    for change in (
        "paid = paid WHERE false",
        "paid = paid + 7 WHERE id % 3 = 0",
        "paid = paid - 7 WHERE id % 6 = 0",
        "paid = NULL, paid_at = NULL WHERE id % 5 = 0",
        "paid = 1, paid_at = now() WHERE id % 10 = 0",
        "paid = 2, paid_at = paid_at - interval '1 day' WHERE id % 10 = 1",
        "status = 'void' WHERE id % 7 = 0",
    ):
        db.sql(f"UPDATE orders SET updated_at = now(), {change}")
        with Monitor(state=state, **SETTINGS, **settings) as monitor:
            list(monitor.consume(str(log), db.url, label_query="SELECT * FROM orders", label_cursor=cursor))
        assert_windows(windows_in(state), expected(db))
        if "+ 7" in change:
            assert (counts(state)["labels.read"], counts(state)["labels.corrections"]) == (800, 200)
    assert "differ" not in caplog.text


def test_a_mistyped_value_withdraws_nothing(db, log):
    labels = ["--labels", db.url, "--label-query", "SELECT * FROM orders", "--label-cursor", "updated_at"]
    done = r2stream("run", log, *labels, "--id", "id", "--y-true", "piad", status=2)
    assert 'no field "piad"' in done.stderr and "Try --y-true paid" in done.stderr


def test_a_mended_query_reads_the_labels_again(db, log, state):
    for value in ("paid * 100", "paid"):
        query = ["--label-query", f"SELECT id, {value} AS y_true, updated_at FROM orders"]
        labels = ["--labels", db.url, *query, "--label-cursor", "updated_at", "--id", "id"]
        r2stream("run", log, *labels, *FLAGS, "--state", state)
    assert_windows(windows_in(state), expected(db))


@pytest.mark.parametrize("number", [0, 1], ids=["beside a log", "one table"])
def test_the_documented_joins(db, log, state, number):
    recipes = re.findall(r"```sh recipe\n([^`]*--labels[^`]*)", (ROOT / "docs/sql.md").read_text())
    swaps = {"postgresql://monitor@db/shop": db.url, "logs/predictions": log, "orders.db": state}
    _, *command = (swaps.get(word, word) for word in shlex.split(recipes[number].replace("\\\n", "")))
    db.sql("UPDATE orders SET paid = NULL WHERE id >= 400")
    with Running(*command, program=hurried(worker_POLL_S=0.05)) as run:
        run.until(lambda: counts(state).get("predictions.paired") == 400)
        db.sql("UPDATE orders SET paid = y_pred + id % 4, updated_at = now() WHERE id >= 300")
        run.until(lambda: counts(state).get("predictions.paired") == 600)
        run.terminate()
    assert db.password not in run.stderr and "differ" not in run.stderr
    assert_windows(windows_in(state), expected(db))


@pytest.mark.parametrize("spilled_rows", [100, 1_000_000])
def test_an_updated_prediction_replaces_the_old_one(db, state, caplog, spill_at, spilled_rows):
    spill_at(spilled_rows)
    options = {"query": "SELECT *, updated_at AS seen FROM orders", "cursor": "seen", "label_cursor": "seen"}
    for change in (
        "y_pred = NULL WHERE id < 20",
        "y_pred = 100 WHERE id < 20",
        "y_pred = y_pred + 8, paid = paid + 1 WHERE id % 3 = 0",
        "y_pred = y_pred - 8 WHERE id % 6 = 0",
        "ts = ts + 400, y_pred = y_pred + 1 WHERE id % 10 = 0",
        "model = 'other' WHERE id % 20 = 0",
    ):
        db.sql(f"UPDATE orders SET updated_at = now(), {change}")
        with Monitor(state=state, **SETTINGS, id="id", y_true="paid") as monitor:
            list(monitor.consume(db.url, db.url, **options))
        if "NULL" not in change:
            assert_windows(windows_in(state), expected(db))
            assert sum(each["predictions"] for each in windows_in(state)) == 600
    outcomes = {"predictions.paired": 600, "predictions.forgotten": 390, "predictions.waiting": 0}
    outcomes |= {"labels.matched": 600, "labels.corrections": 200, "labels.waiting": 0}
    assert counts(state).items() >= outcomes.items() and "differ" not in caplog.text


@pytest.mark.parametrize("tail_rows", [10, 1000])
def test_rows_below_the_position_are_read_again(db, state, monkeypatch, tail_rows):
    monkeypatch.setattr(polling, "JOIN_TAIL_ROWS", tail_rows)

    def run():
        options = {"query": "SELECT * FROM orders WHERE status IS NULL", "cursor_slack": "1ms"}
        with Monitor(state=state, **SETTINGS, id="id", y_true="paid") as monitor:
            list(monitor.consume(db.url, db.url, cursor="id", label_cursor="id", **options))

    db.sql("UPDATE orders SET status = 'hidden' WHERE id % 2 = 0")
    for _ in range(4):
        run()
    db.sql("UPDATE orders SET status = NULL")
    run()
    assert_windows(windows_in(state), expected(db))
    read = counts(state)["labels.read"]
    run()
    assert counts(state)["labels.read"] == read


def test_rows_that_an_id_does_not_tell_apart_all_count(db, state, caplog):
    query = (
        "SELECT id, ts, model, y_pred + n AS y_pred, paid, updated_at FROM orders, generate_series(1, 2) n"
    )
    options = {"query": query, "cursor": "updated_at", "label_cursor": "updated_at"}
    for _ in range(2):
        db.sql("UPDATE orders SET updated_at = now()")
        with Monitor(state=state, **SETTINGS, id="id", y_true="paid") as monitor:
            list(monitor.consume(db.url, db.url, **options))
    assert counts(state)["predictions.paired"] == 1200 and "but differ" in caplog.text


def join_with_itself(db, state, cursor="updated_at", query="SELECT * FROM orders", settings=(), **options):
    options |= {"query": query, "cursor": cursor, "label_cursor": cursor, "cursor_slack": "1ms"}
    with Monitor(state=state, **SETTINGS | {"id": "id", "y_true": "paid"} | dict(settings)) as monitor:
        list(monitor.consume(db.url, db.url, **options))


@pytest.mark.parametrize("tail_rows", [10, 1000])
def test_ids_that_are_used_again_replace_their_rows(db, state, monkeypatch, tail_rows):
    monkeypatch.setattr(polling, "JOIN_TAIL_ROWS", tail_rows)
    db.sql("ALTER TABLE orders ALTER id ADD GENERATED BY DEFAULT AS IDENTITY (MINVALUE 0)")
    for _ in range(4):
        join_with_itself(db, state, "id")
    db.sql("""TRUNCATE orders RESTART IDENTITY; INSERT INTO orders (ts, model, y_pred, paid)
        SELECT 1700009000 + n, 'c', n % 9, n % 7 FROM generate_series(1, 650) n""")
    join_with_itself(db, state, "id")
    assert_windows(windows_in(state), expected(db))
    assert counts(state)["predictions.forgotten"] == 600


def test_each_predictor_moves_and_another_source_stays(db, state, tmp_path):
    other = write_lines(tmp_path / "other.jsonl", [RECORDS[0] | {"model": "log", "second": 1}])
    options = {"query": "SELECT *, y_pred + 1 AS second FROM orders", "cursor": "updated_at"}
    for change in ("status = NULL", "status = NULL", "ts = ts + 400"):
        db.sql(f"UPDATE orders SET updated_at = now(), {change}")
        with Monitor(state=state, **SETTINGS, id="id", y_true="paid", y_pred=["y_pred", "second"]) as monitor:
            list(monitor.consume([str(other), db.url], db.url, label_cursor="updated_at", **options))
    assert counts(state).items() >= {"predictions.paired": 1202, "predictions.forgotten": 1200}.items()


@pytest.mark.parametrize("label_time", [None, "paid_at"])
def test_a_label_that_goes_may_be_withdrawn_unless_it_is_old(db, log, state, label_time):
    def run():
        options = {"label_query": "SELECT * FROM orders WHERE status IS NULL", "label_cursor": "updated_at"}
        labels = {"y_true": "paid", "label_time": label_time, "label_rewrites": "replace"}
        with Monitor(state=state, **SETTINGS, id="id", **labels) as monitor:
            list(monitor.consume(str(log), db.url, **options))
        return windows_in(state)

    db.sql("UPDATE orders SET updated_at = now() - interval '20 days' + id * interval '1 second'")
    run()
    for change in (
        "DELETE FROM orders WHERE id IN (300, 599)",
        "UPDATE orders SET status = 'void' WHERE id BETWEEN 400 AND 409",
        "UPDATE orders SET status = NULL WHERE id = 400",
    ):
        db.sql(change)
        assert_windows(run(), standing := expected(db))
    assert counts(state)["labels.withdrawals"] == 12
    for retention in (
        "DELETE FROM orders WHERE id < 200 AND id % 10 > 0",
        "TRUNCATE orders; INSERT INTO orders (id, paid) VALUES (1000, 1)",
        "TRUNCATE orders",
    ):
        db.sql(retention)
        assert_windows(run(), standing)


def test_labels_that_are_archived_stay_and_the_run_says_so(db, state, caplog):
    join_with_itself(db, state)
    before = expected(db)
    db.sql("DELETE FROM orders WHERE id % 3 = 0")
    join_with_itself(db, state)
    assert_windows(windows_in(state), before)
    assert "200 labels have gone" in caplog.text


@pytest.mark.parametrize(("kind", "blank"), [("float8", "NaN"), ("numeric", "NaN"), ("text", "")])
def test_a_label_that_is_blanked_is_withdrawn(db, state, kind, blank):
    db.sql(f"ALTER TABLE orders ALTER paid TYPE {kind}")
    join_with_itself(db, state)
    db.sql(f"UPDATE orders SET paid = '{blank}', status = 'void', updated_at = now() WHERE id % 5 = 0")
    join_with_itself(db, state)
    assert_windows(windows_in(state), expected(db))


def test_once_a_table_gets_a_key_its_earlier_predictions_can_move(db, state):
    db.sql("ALTER TABLE orders DROP CONSTRAINT orders_pkey")
    join_with_itself(db, state)
    db.sql("ALTER TABLE orders ADD PRIMARY KEY (id)")
    join_with_itself(db, state)
    db.sql("UPDATE orders SET model = 'z', updated_at = now() WHERE id BETWEEN 300 AND 399")
    join_with_itself(db, state)
    assert_windows(windows_in(state), expected(db))


def test_without_a_key_moving_the_oldest_predictions_is_not_retention(db, state):
    db.sql("ALTER TABLE orders DROP CONSTRAINT orders_pkey")
    db.sql("UPDATE orders SET updated_at = now() - interval '2 days' + id * interval '1 second'")
    join_with_itself(db, state)
    db.sql("UPDATE orders SET ts = ts + 1, updated_at = now() WHERE id < 400")
    with pytest.raises(ConnectorError, match="may count twice"):
        join_with_itself(db, state)


def test_a_list_of_labels_that_goes_is_told(db, state):
    query = """SELECT id, ts, model, updated_at, ARRAY[y_pred] || array_fill(1.0::float8, ARRAY[id % 2]) AS y_pred,
        ARRAY[paid] || array_fill(2.0, ARRAY[id % 2]) AS paid FROM orders"""
    run = partial(
        join_with_itself, db, state, query=query, settings={"outputs": "rows", "label_rewrites": "replace"}
    )
    run()
    db.sql("DELETE FROM orders WHERE id = 300")
    run()
    assert counts(state)["predictions.paired"] == 899
    db.sql("DELETE FROM orders WHERE id = 301")
    with pytest.raises(ConnectorError, match="lists of labels have gone"):
        run()
    run(accept_changes=True)
    run()


def test_a_prediction_that_moves_is_told_if_its_id_is_not_unique(db, state):
    db.sql("ALTER TABLE orders DROP CONSTRAINT orders_pkey")
    join_with_itself(db, state)
    db.sql("""INSERT INTO orders (id, ts, model, y_pred, paid) SELECT id, ts, 'challenger', 1, paid FROM orders;
        UPDATE orders SET y_pred = 5, updated_at = now() WHERE id < 50""")
    join_with_itself(db, state)
    db.sql("DELETE FROM orders WHERE id = 300")
    join_with_itself(db, state, settings={"label_rewrites": "replace"})
    assert_windows(windows_in(state), expected(db))
    db.sql("UPDATE orders SET ts = ts + 1, updated_at = now() WHERE id = 301 AND model = 'challenger'")
    with pytest.raises(ConnectorError, match="may count twice"):
        join_with_itself(db, state)


def test_a_label_is_known_by_an_id_inside_json(db, state):
    query = (
        "SELECT ts, model, y_pred, updated_at, json_build_object('id', id, 'paid', paid) AS doc FROM orders"
    )
    for _ in range(2):
        db.sql("UPDATE orders SET paid = paid + 1, updated_at = now() WHERE id % 2 = 0")
        join_with_itself(db, state, query=query, settings={"id": "doc.id", "y_true": "doc.paid"})
    assert_windows(windows_in(state), expected(db))
