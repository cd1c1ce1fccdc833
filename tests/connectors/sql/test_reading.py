"""What a query gives, and what is said when it cannot be read. On a real PostgreSQL."""

import sys
import uuid
from urllib.parse import quote

import pytest

from r2stream import InputError, Monitor
from tests.support.command import r2stream, write_lines
from tests.support.oracle import assert_windows, stream, windows_of
from tests.support.polled import EVERY_ROW, FLAGS, SCORED, read

pytestmark = pytest.mark.slow
RECORDS = stream(3000)


@pytest.fixture
def scored(db):
    db.sql(SCORED)
    db.insert("scored", RECORDS)
    return db


@pytest.mark.parametrize("more", [[], ["--cursor", "id"]])
def test_one_pass(scored, more):
    url = scored.url.replace("postgresql:", "postgres:") if more else scored.url
    done = r2stream("run", url, "--query", f"{EVERY_ROW} -- all of them\n;", *FLAGS, *more)
    assert_windows(done.results, windows_of(RECORDS, 300, 300))


def test_peek_leaves_an_endless_result_alone(scored):
    query = "SELECT a.* FROM scored a, scored b, scored c"
    done = r2stream("peek", scored.url, "--query", query, "--time", "ts")
    assert "has: id, model, ts" in done.stderr and done.results[0]["y_true"] == RECORDS[0]["y_true"]


def test_types_are_read_as_postgresql_shows_them(db, tmp_path):
    key = str(uuid.uuid4())
    db.sql(f"""
        CREATE TYPE tier AS ENUM ('gold'); CREATE DOMAIN price AS numeric(8, 3);
        CREATE TABLE odd AS SELECT '{key}'::uuid AS key, 'ab'::char(4) AS code, 'gold'::tier AS tier,
            '10.0.0.1'::inet AS "a ""peer", true AS is_new, (n + 0.125)::price AS price, (n + 0.25)::money AS cash,
            n::real AS small, jsonb_build_object('p', n + 0.5) AS doc, ARRAY[n, n + 0.5]::numeric[] AS pair, n
        FROM generate_series(1, 3) n""")
    by = {"key": key, "code": "ab", "tier": "gold", 'a "peer': "10.0.0.1/32", "is_new": True}
    for field, bias in {"price": 0.125, "cash": 0.25, "doc.p": 0.5, "pair[1]": 0.5}.items():
        with Monitor(
            y_true="small", y_pred=field, by=list(by), decimal=",", state=tmp_path / field
        ) as monitor:
            list(monitor.consume(db.url, query="SELECT * FROM odd", cursor="n"))
            (found,) = monitor.query().to_pylist()
        assert (found["n"], found["mae"]) == (3, bias), field
        assert {name: str(found[name]).lower() for name in by} == {k: str(v).lower() for k, v in by.items()}


def test_text_of_another_encoding(server):
    db = server.new_database("ENCODING 'LATIN1' TEMPLATE template0")
    query = "SELECT 'M' || chr(252) || 'nchen' AS city, 1 AS y_true, 2 AS y_pred"
    assert r2stream("run", db.url, "--query", query, "--by", "city").results[0]["city"] == "München"


def test_a_skipped_row_is_placed_by_its_cursor(scored):
    scored.sql("UPDATE scored SET y_true = NULL, created_at = '2026-03-02 08:00Z' WHERE id = 7")
    for cursor, place in {"id": "id 7", "created_at": "created_at 2026-03-02T08:00:00.000000Z"}.items():
        said = r2stream("run", scored.url, "--query", EVERY_ROW, "--cursor", cursor).stderr
        assert f"/{scored.database} {place})" in said


@pytest.mark.parametrize(
    ("query", "cursor", "said"),
    [
        (None, "id", "needs query="),
        (EVERY_ROW, None, "needs cursor="),
        ("SELECT * FROM scoerd", "id", 'relation "scoerd" does not exist$'),
        ("SELEC 1", "id", "syntax error"),
        ("SELECT y_true, y_pred FROM scored", "id", 'no column "id" for cursor=; it has: y_true, y_pred'),
        (EVERY_ROW, 'id" > 0; --', "no column"),
        ("SELECT model AS id FROM scored", "id", "is of type text"),
        ("SELECT id, ts, model, y_pred FROM scored", "id", 'no field "y_true"'),
        (f"{EVERY_ROW} ORDER BY id LIMIT 5000", "id", "has a LIMIT"),
        (
            f"WITH few AS ({EVERY_ROW} FETCH FIRST 9 ROWS ONLY) SELECT * FROM few ORDER BY ts",
            "id",
            "has a LIMIT",
        ),
        ("SELECT *, nullif(id, 5) AS seq FROM scored", "seq", "null or infinite"),
        ("SELECT *, 'infinity'::date AS date FROM scored", "date", "null or infinite"),
        ("SELECT id, ts, model, y_pred, 1 / (id - 2000) AS y_true FROM scored", "id", "division by zero"),
    ],
)
def test_what_cannot_be_read_is_named(scored, state, query, cursor, said):
    with pytest.raises(InputError, match=said):
        read(scored.url, state, cursor, query)


@pytest.mark.parametrize(
    "ending",
    [
        "; -- all; of it",
        ";\n/* it's\n all */ ;",
        " WHERE model NOT IN ('; --', $a$; --$a$, E'\\'; --'); -- it's all",
        " WHERE id >= (SELECT id FROM scored ORDER BY id LIMIT 1) -- ; x",
    ],
)
def test_comments_and_an_inner_limit_are_harmless(scored, state, ending):
    assert read(scored.url, state, "id", EVERY_ROW + ending) == 3000


def test_nothing_can_be_written(scored, state):
    scored.sql("CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM scored RETURNING 1'")
    for query in (
        "DELETE FROM scored RETURNING *",
        "WITH gone AS (DELETE FROM scored RETURNING *) SELECT * FROM gone",
        "SELECT id, ts, model, y_pred, wipe() AS y_true FROM scored",
        f"{EVERY_ROW}) AS a; COMMIT; DELETE FROM scored; SELECT * FROM ({EVERY_ROW}",
    ):
        with pytest.raises(InputError, match="the query fails"):
            read(scored.url, state, "id", query)
    assert scored.sql("SELECT count(*) FROM scored") == [["3000"]]


def test_a_password_reaches_the_server_and_nothing_else(scored, state, tmp_path):
    password, place = "Qx1@Qx2:Qx3?Qx4#Qx5 Qx6%zz", f"127.0.0.1:{scored.port}/{scored.database}"
    scored.sql(f"CREATE ROLE ann LOGIN PASSWORD '{password}'; GRANT SELECT ON scored TO ann")
    job = ["--query", EVERY_ROW, "--cursor", "id", "--state", state]
    said = [
        r2stream("run", f"postgresql://ann:{password}@{place}", *job),
        r2stream("run", f"postgresql://{place}?user=ann&password={quote(password)}", *job),
        r2stream("run", f"postgresql://ann@{place}", *job, env={"PGPASSWORD": password}),
    ]
    assert [done.stderr.split()[0] for done in said] == ["3,000", "0", "0"]
    url, nothing = f"postgresql://ann:{password}@{place}", ["--query", f"{EVERY_ROW} WHERE false"]
    labels = write_lines(tmp_path / "labels.jsonl", [{"id": 1, "y_true": 1}])
    r2stream("run", url, *job[:-1], tmp_path / "join.db", "--labels", labels, "--id", "id")
    failures = {
        "password authentication failed": (1, "run", f"postgresql://ann:Qx7@{place}", *job),
        "Put the password in PGPASSWORD": (2, "run", f"postgresql://ann:Qx7/Qx8@{place}", *job),
        "leave": (2, "run", f"jdbc:postgresql://{place}?password=Qx7", *job),
        "there is no file": (2, "run", "host=db user=ann password='Qx7 Qx8'"),
        "there is no state file": (1, "query", url),
        "has no rows": (2, "run", url, *nothing),
        "has no records": (2, "peek", url, *nothing),
        "cannot be taken back": (2, "forget", tmp_path / "join.db", url),
    }
    for cause, (status, *arguments) in failures.items():
        said.append(done := r2stream(*arguments, status=status))
        assert cause in done.stderr and len(done.stderr.splitlines()) == 1
    assert not any("Qx" in done.stderr for done in said)
    assert not any(b"Qx1" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_missing_extra_is_one_line():
    code = "import sys; sys.modules['adbc_driver_postgresql'] = None; from r2stream import cli; cli.main()"
    arguments = ["run", "postgresql://127.0.0.1/shop", "--query", EVERY_ROW]
    done = r2stream(*arguments, status=2, program=(sys.executable, "-c", code))
    assert done.stderr == "error: a postgresql:// address needs ADBC. Install the extra: r2stream[sql]\n"
