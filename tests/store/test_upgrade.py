"""A format 1 file becomes format 2 in one transaction, and only when something is committed to it."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import httpx
import pytest

from r2stream import Monitor, StateError
from r2stream.query.explain import explain
from r2stream.query.history import opened_history
from r2stream.query.views import View, query
from r2stream.run.merge import merge_states
from r2stream.serve.views import VIEWS
from r2stream.store.checkpoint import Checkpoint
from tests.support.command import ROOT, Running, checkpoint, counts, r2stream
from tests.support.oracle import assert_windows, windows_of
from tests.support.released_states import FLAGS, FOLDER, HOPPING, ROWS, lines_of_now, unpack
from tests.support.served import served

NAMES = sorted(path.name.removesuffix(".db.gz") for path in FOLDER.glob("*.db.gz"))
# An input of each merge.
INPUTS = {"merged": "west", "merged_join": "state"}


def contents(path):
    with closing(sqlite3.connect(path)) as sql:
        assert sql.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return sql.execute("PRAGMA user_version").fetchone()[0], sorted(sql.iterdump())


def windows(path):
    with opened_history(path) as history:
        return [row for table in query(history, View(history.settings.window)) for row in table.to_pylist()]


def figures(path):
    return json.dumps(windows(path), default=str), counts(path)


def upgrade(name, path):
    if name in INPUTS:
        merge_states([path.with_name("input")], path)
    else:
        with Monitor(state=path, **checkpoint(path).settings) as monitor:
            monitor.query()


@pytest.mark.parametrize("name", NAMES)
def test_a_commit_upgrades_it_and_changes_no_figure(name, state):
    unpack(INPUTS.get(name, name), state.with_name("input"))
    before, notes = figures(unpack(name, state)), checkpoint(state)
    assert contents(state)[0] == 1 and windows(state)
    upgrade(name, state)
    assert contents(state)[0] == 2 and figures(state) == before
    own = () if notes.origins else ("alerts",)  # A merge takes those of its inputs.
    for kept in ("identity", "horizon", "spark", *own):
        assert repr(getattr(checkpoint(state), kept)) == repr(getattr(notes, kept))  # Events hold NaN.
    assert checkpoint(state).origins.keys() == notes.origins.keys()
    with closing(sqlite3.connect(state)) as sql:
        assert {name for (name,) in sql.execute("SELECT name FROM notes")} == set(
            Checkpoint.__struct_fields__
        )


KILLER = """
import os, signal, sqlite3, sys
from itertools import count
from pathlib import Path
from tests.store.test_upgrade import unpack, upgrade

def die_at(statement):
    seen, connect = count(), sqlite3.connect
    def traced(*arguments, **options):
        sql = connect(*arguments, **options)
        sql.set_trace_callback(lambda _: next(seen) == statement and os.kill(os.getpid(), signal.SIGKILL))
        return sql
    sqlite3.connect = traced

name, folder = sys.argv[1], Path(sys.argv[2])
upgrade(name, unpack(name, folder / "whole"))
for statement in count():
    path = unpack(name, folder / f"{statement}.db")
    if not (child := os.fork()):
        die_at(statement)
        upgrade(name, path)
        sqlite3.connect(":memory:").execute("SELECT 'the last moment to die'")
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        path.unlink()
        sys.exit(status)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_kill_at_any_statement_leaves_one_format_whole(name, tmp_path):
    unpack(INPUTS.get(name, name), tmp_path / "input")
    subprocess.run([sys.executable, "-c", KILLER, name, tmp_path], cwd=ROOT, check=True)
    old, new = contents(unpack(name, tmp_path / "old")), contents(tmp_path / "whole")
    expected, formats = figures(tmp_path / "old"), []
    for path in sorted(tmp_path.glob("*.db"), key=lambda path: int(path.stem)):
        assert figures(path) == expected  # First, so that a reader meets the log that the kill left.
        found = contents(path)
        assert found in (old, new), path.name
        formats.append(found[0])
    assert formats == sorted(formats) and formats[-1] == 2
    assert formats.count(1) > len(Checkpoint.__struct_fields__)


@pytest.mark.parametrize("name", NAMES)
def test_readers_leave_its_bytes(name, state, tmp_path):
    before = unpack(name, state).read_bytes()
    with opened_history(state) as history:
        has_periods, has_times = history.axis.step is not None, not history.axis.in_rows
        if has_periods:
            assert explain(history)["sentence"]
    with served(state) as client:
        views = VIEWS if has_periods else ("about", "health", "view")
        for path in ("/metrics", *(f"/api/{view}" for view in views)):
            assert client.get(path).status_code == 200, path
    if has_times and name not in INPUTS:
        merge_states([state], tmp_path / "all.db")
        assert [row["n"] for row in windows(tmp_path / "all.db")] == [row["n"] for row in windows(state)]
    assert windows(state) and state.read_bytes() == before


@pytest.mark.slow
def test_the_reading_commands_leave_its_bytes(state, tmp_path):
    before = unpack("state", state).read_bytes()
    for arguments in (["query"], ["explain"], ["merge", "--state", tmp_path / "all.db"]):
        r2stream(*arguments, state)
    with Running("serve", state, "--serve", "0") as server:
        assert httpx.get(f"{server.url().rstrip('/')}/api/health", trust_env=False).status_code == 200
        server.terminate()
    assert state.read_bytes() == before


def test_a_refusal_leaves_format_1(state, tmp_path):
    before = contents(unpack("west", state))
    with pytest.raises(StateError, match="was made with"):
        Monitor(state=state, **HOPPING | {"by": "id"})
    with pytest.raises(StateError, match="own state"):
        merge_states([unpack("firing", tmp_path / "other.db")], state)
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")
    assert "no field" in r2stream("run", tmp_path / "other.csv", *FLAGS, "--state", state, status=2).stderr
    r2stream("run", FOLDER / "rows.jsonl", *FLAGS, "--state", state, "--serve", "no port", status=2)
    assert contents(state) == before
    before = contents(unpack("merged", merged := tmp_path / "merged.db"))
    with pytest.raises(StateError, match="cannot be merged"):
        merge_states([state, unpack("state", tmp_path / "join.db")], merged)
    assert contents(merged) == before


def test_a_merge_knows_its_inputs_again(state, tmp_path):
    with Monitor(state=unpack("west", tmp_path / "west.db"), **HOPPING) as monitor:
        monitor.update(ROWS[40:])
    merge_states([tmp_path / "west.db"], unpack("merged", state))
    assert_windows(windows(state), windows_of(ROWS, 300, 60))
    assert counts(state) == {"rows.read": 60, "rows.counted": 60}
    with pytest.raises(StateError, match="older copy"):
        merge_states([unpack("west", tmp_path / "old.db")], state)


def test_windows_of_rows_go_on_counting(state):
    with Monitor(by="model", state=unpack("counted", state)) as old, Monitor(None, 6, 3, "model") as new:
        old.update(ROWS[40:])
        new.update(ROWS)
        for name in ("model", "window_end", "n", "r2"):
            assert old.query(6)[name].to_pylist() == pytest.approx(
                new.query(6)[name].to_pylist(), nan_ok=True
            )


def test_what_was_pruned_stays_so(state):
    with Monitor("ts", by="model", state=unpack("pruned", state), retain="2m") as monitor:
        monitor.update(ROWS[:1])
        assert monitor.counts == {"rows.read": 41, "rows.counted": 40, "rows.rejected.too_old": 1}


def test_a_firing_alert_does_not_fire_again_and_resolves_once(state):
    firing = checkpoint(unpack("firing", state)).alerts.firing
    rules = [event["rule"] for event in firing if event["rule"].startswith("r2")]
    arguments = ["run", "-", "--drain", *FLAGS, "--state", state]
    assert rules and counts(state)["rows.read"] == 40
    again = r2stream(*arguments, "--alert", "r2<0.9999", stdin=lines_of_now(ROWS))
    assert "FIRING" not in again.stderr and "RESOLVED" not in again.stderr
    assert r2stream(*arguments, "--alert", "mae>1e9").stderr.count("RESOLVED r2") == len(rules)
