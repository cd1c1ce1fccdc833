"""The state file, and files read into it."""

import gzip
import os
import resource
import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from r2stream import Monitor, StateError
from r2stream.store.database import Database
from tests.support.command import counts, r2stream, write_lines
from tests.support.oracle import START_S, assert_r2, assert_windows, exact_r2, stream, windows_of

RECORDS = stream(400, seconds=3 * 86_400)
SETTINGS = {"time": "ts", "window": "1h", "step": "1m", "by": "model"}
FLAGS = ["--time", "ts", "--by", "model", "--window", "1d"]


@pytest.fixture
def filled(state):
    with Monitor(state=state, **SETTINGS) as monitor:
        monitor.update(RECORDS)
    return state


def test_query(filled):
    assert_windows(r2stream("query", filled, "--window", "7m").results, windows_of(RECORDS, 420, 60))
    pooled = r2stream("query", filled, "--window", "20m", "--pooled").results
    assert_windows(pooled, windows_of([record | {"model": None} for record in RECORDS], 1200, 60))
    assert sum(result["n"] for result in r2stream("query", filled).results) == 400
    assert 'no segment field "city"' in r2stream("query", filled, "--by", "city", status=2).stderr
    assert "not a multiple" in r2stream("query", filled, "--window", "90s", status=2).stderr


@pytest.mark.parametrize(("since_m", "until_m"), [(0, 4320), (7, 3001), (59, 1501), (1000, 1100)])
def test_any_range_is_exact_through_the_roll_ups(filled, since_m, until_m):
    since, until = START_S + 60 * since_m, START_S + 60 * until_m
    with Monitor(state=filled, **SETTINGS) as monitor:
        (result,) = monitor.query(by=[], since=since, until=until).to_pylist()
    inside = [(record["y_true"], record["y_pred"]) for record in RECORDS if since <= record["ts"] < until]
    assert result["n"] == len(inside)
    assert_r2(result["r2"], exact_r2(inside))


def test_a_resumed_run_inherits_its_step_and_refuses_other_meanings(filled):
    with Monitor("ts", "3m", by="model", state=filled) as monitor:
        changed = monitor.update([RECORDS[-1]]).to_pylist()[-1]
        assert (changed["window_end"] - changed["window_start"]).seconds == 180
    for change, message in [
        ({"by": None}, 'by="model", not no by='),
        ({"step": "2m"}, 'step="1m", not step="2m"'),
        ({"y_pred": "p"}, "y_pred="),
    ]:
        with pytest.raises(StateError, match=message):
            Monitor(state=filled, **SETTINGS | change)


def test_one_writer_while_readers_and_backups_work(filled, tmp_path):
    with Monitor(state=filled, **SETTINGS):
        with pytest.raises(StateError, match="another process is writing"):
            Monitor(state=filled, **SETTINGS)
        with (
            closing(sqlite3.connect(filled)) as live,
            closing(sqlite3.connect(tmp_path / "backup.db")) as backup,
        ):
            live.backup(backup)
        assert r2stream("query", filled).results == r2stream("query", tmp_path / "backup.db").results != []


def test_files_count_once_through_growth_rotation_and_copies(tmp_path, state):
    log = tmp_path / "log.jsonl"

    def run(end, *paths):
        assert_windows(
            r2stream("run", *paths, *FLAGS, "--state", state).results,
            windows_of(RECORDS[:end], 86_400, 86_400),
        )

    run(50, write_lines(log, RECORDS[:50]), shutil.copy(log, tmp_path / "copy.jsonl"))
    os.remove(tmp_path / "copy.jsonl")
    run(100, write_lines(log, RECORDS[50:100], "a"))
    write_lines(log, RECORDS[100:150], "a")
    (tmp_path / "log.jsonl.1.gz").write_bytes(gzip.compress(log.read_bytes()))
    with write_lines(log, RECORDS[150:200]).open("a") as file:
        file.write('{"model": "a", "ts": 17')
    run(200, log)
    pq.write_table(pa.Table.from_pylist(RECORDS[200:]), tmp_path / "rest.parquet")
    shutil.copy(tmp_path / "rest.parquet", tmp_path / "same.parquet")
    run(400, tmp_path)
    assert counts(state)["rows.read"] == 400


@pytest.mark.parametrize("row", [0, 200])
@pytest.mark.parametrize("by_rename", [False, True])
def test_a_rewritten_file_is_refused(tmp_path, state, row, by_rename):
    path = write_lines(tmp_path / "log.jsonl", RECORDS)
    r2stream("run", path, *FLAGS, "--state", state)
    edited = [record | {"model": "z"} if number == row else record for number, record in enumerate(RECORDS)]
    write_lines(tmp_path / "draft" if by_rename else path, edited).rename(path)
    assert "was rewritten" in r2stream("run", path, *FLAGS, "--state", state, status=2).stderr
    assert counts(state)["rows.read"] == 400


def test_a_mistyped_first_run_binds_nothing(tmp_path, state):
    path = write_lines(tmp_path / "log.jsonl", RECORDS)
    r2stream("run", path, "--y-true", "actual", "--state", state, status=2)
    assert_windows(
        r2stream("run", path, *FLAGS, "--state", state).results, windows_of(RECORDS, 86_400, 86_400)
    )


def test_retain(state):
    records = stream(3000, seconds=36_000)
    with Monitor(state=state, retain="2h", **SETTINGS) as monitor:
        monitor.update([records[0] | {"ts": 4_000_000_000}])
        monitor.update(records)
        kept_from = monitor.query()["window_start"][0].as_py().timestamp()
        assert 7200 <= records[-1]["ts"] - kept_from < 8000
        assert len(monitor.update([records[0]])) == 0
        assert monitor.counts["rows.rejected.too_old"] == 1
        edge = monitor.update([records[0] | {"ts": kept_from}])
        assert [start.timestamp() for start in edge["window_start"].to_pylist()] == [kept_from]
        assert min(monitor.query("1h")["window_start"].to_pylist()).timestamp() == kept_from


def test_damaged_and_foreign_files(filled, tmp_path):
    def spoiled(name, statement):
        with closing(
            sqlite3.connect(shutil.copy(filled, tmp_path / name), isolation_level=None)
        ) as connection:
            connection.execute(statement)
        return tmp_path / name

    (tmp_path / "text").write_text("not a database " * 100)
    (tmp_path / "cut").write_bytes(filled.read_bytes()[:40_000])
    for path, message in [
        (tmp_path / "text", "not an r2stream state file"),
        (tmp_path / "cut", "damaged"),
        (tmp_path / "absent", "there is no state file"),
        (spoiled("foreign", "PRAGMA application_id = 7"), "another program's database"),
        (spoiled("newer", "PRAGMA user_version = 99"), "has format 99"),
        (spoiled("flipped", "UPDATE panes SET data = zeroblob(length(data))"), "checksum"),
    ]:
        assert message in r2stream("query", path, status=1).stderr
    before = (tmp_path / "foreign").read_bytes()
    with pytest.raises(StateError):
        Monitor(state=tmp_path / "foreign")
    assert (tmp_path / "foreign").read_bytes() == before


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_commit_whole(tmp_path, state):
    flags = ["--time", "ts", "--window", "1s", "--state", state, "--out", tmp_path / "out.parquet"]
    r2stream("run", write_lines(tmp_path / "a.jsonl", RECORDS), *flags)
    more = write_lines(tmp_path / "b.jsonl", stream(20_000, seconds=100_000))
    limit = state.stat().st_size + 100_000
    done = r2stream(
        "run",
        more,
        *flags,
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert "free some disk space" in done.stderr
    assert r2stream("query", state).results[0]["n"] == 400
    r2stream("run", more, *flags)
    assert r2stream("query", state).results[0]["n"] == 20_400


@contextmanager
def read_only(folder):
    """Permissions do not bind root, so root becomes another user."""
    is_root = os.geteuid() == 0
    os.chmod(folder, 0o555)
    os.seteuid(65534 if is_root else os.geteuid())
    try:
        yield
    finally:
        os.seteuid(os.getuid())
        os.chmod(folder, 0o755)


def test_a_closed_state_in_a_read_only_folder_is_read_until_and_after_a_run_takes_it(filled):
    def rows_read():
        return reader.load().counts.read

    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copy(filled, folder)
        with read_only(folder):
            reader = Database(path, write=False)
            assert rows_read() == 400
        assert os.listdir(folder) == ["state.db"]
        with Monitor(state=path, **SETTINGS) as monitor:
            monitor.update(RECORDS)
        with read_only(folder), closing(reader):
            assert rows_read() == 800
