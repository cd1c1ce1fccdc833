"""Several monitors in one process."""

import json
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import polars as pl
import pytest
from sklearn.metrics import r2_score

from r2stream import open as open_state
from r2stream.cli import member, team
from r2stream.cli.commands import app
from r2stream.run.job import Job
from tests.support.command import Running, counts, r2stream
from tests.support.needs import need
from tests.support.served import recent_rows, served

ROWS = pl.DataFrame(recent_rows(20, bias=0))
SHARED = 'time = "ts"\nwindow = "5m"\nstep = "1m"\n'


def config(folder, names, top="", **own):
    """Each monitor has its own rows, and whatever keys `own` gives it."""
    tables, fresh = [], pl.DataFrame(recent_rows(20, bias=0))  # `ROWS` may be stale by now.
    for number, name in enumerate(names):
        fresh[number:].write_ndjson(source := folder / f"{name}.jsonl")
        keys = f'name = "{name}"\nsources = ["{source}"]\nstate = "{folder / name}.db"\n'
        tables.append(f"[[monitor]]\n{keys}{own.get(name, '')}\n")
    (folder / "team.toml").write_text(f"{SHARED}{top}\n{''.join(tables)}")
    return folder / "team.toml"


@contextmanager
def webhook():
    events = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            events.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alert"])
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            return

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", events
        server.shutdown()


def states_of(client):
    return {each["name"]: each["state"] for each in client.get("/api/monitors").json()["monitors"]}


def test_each_has_its_own_settings_and_one_that_fails_stops_no_other(tmp_path):
    file = config(tmp_path, "abc", 'by = ["city"]', b='by = []\nwindow = "10m"', c='y-true = "actual"')
    done = r2stream("run", "--config", file, "--n-features", "3", status=1)
    assert '[c] error: no field "actual"' in done.stderr and "these monitors failed: c" in done.stderr
    assert "[b] 5,999 rows read" in done.stderr and not done.results
    with served([tmp_path / "a.db", tmp_path / "c.db"]) as client:
        assert 'no field "actual"' in client.get("/api/monitors").json()["monitors"][0]["problems"]["failed"]
    first, second = (open_state(tmp_path / f"{name}.db") for name in "ab")
    assert first.query().num_rows == 3 and "window='10m'" in repr(second)
    (row,) = second.query().to_pylist()
    assert (
        row["r2"] == pytest.approx(r2_score(ROWS["y_true"][1:], ROWS["y_pred"][1:]))
        and row["adjusted_r2"] < row["r2"]
    )


@pytest.mark.parametrize(
    ("top", "own", "flags", "message"),
    [
        ('out = "same.jsonl"', "", (), "2 monitors have"),
        ("", "", ("--name", "x"), '2 monitors have the name "x"'),
        ("", "", ("rows.csv",), "every monitor would read rows.csv"),
        ("", 'serve = "8080"', (), "above the first [[monitor]]"),
        ("", 'windw = "1h"', (), 'unknown setting "windw" in monitor "b"'),
        ("", 'window = "soon"', (), 'monitor "b": --window'),
        ("", "[[monitor]]", (), "monitor 3 in"),
    ],
)
def test_a_config_that_cannot_be_meant_is_refused_before_anything_runs(tmp_path, top, own, flags, message):
    file = config(tmp_path, "ab", top, b=own)
    assert message in r2stream("run", "--config", file, *flags, status=2, cwd=tmp_path).stderr
    assert not list(tmp_path.glob("*.db"))


def test_state_files_are_served_together_under_their_names(tmp_path):
    file = config(tmp_path, "ab", 'by = ["monitor"]')
    for name in "ab":
        pl.DataFrame(recent_rows(20, bias=0)).with_columns(monitor="city").write_ndjson(
            tmp_path / f"{name}.jsonl"
        )
    r2stream("run", "--config", file)
    (tmp_path / "a.db").rename(tmp_path / "moved.db")
    with Running("serve", tmp_path / "moved.db", tmp_path / "b.db", "--serve", "0") as run:
        client = httpx.Client(base_url=run.url(), trust_env=False)
        assert states_of(client) == {"a": "ok", "b": "ok"}
        assert "monitor is one of: a, b" in client.get("/api/health").json()["error"]
        assert client.get("/api/health?monitor=b").json()["counts"]["rows.read"] == 6000
        (tmp_path / "b.db").unlink()
        assert states_of(client) == {"a": "ok", "b": "failed"}
        shutil.copy(tmp_path / "moved.db", tmp_path / "b.db")
        text = client.get("/metrics").text
    samples = [line for line in text.splitlines() if not line.startswith("#")]
    assert all('monitor="a"' in line or 'monitor="b"' in line for line in samples)
    assert 'r2stream_r2{by_monitor="Berlin",monitor="b"}' in text and text.count("# TYPE r2stream_r2 ") == 1
    promtool = need(shutil.which("promtool"), "promtool")
    subprocess.run([promtool, "check", "metrics"], input=text, text=True, check=True)


@pytest.mark.slow
def test_a_failure_shows_pages_once_and_ends_even_across_a_restart(tmp_path):
    with webhook() as (url, events):
        top = f'follow = true\nserve = "0"\nalert-to = ["{url}"]\npublic-url = "https://r2.example.com/"'
        file = config(tmp_path, "ab", top)
        (tmp_path / "b.db").write_text("not a database" * 100)
        for is_mended in (False, True):
            with Running("run", "--config", file) as run:
                client = httpx.Client(base_url=run.url(), trust_env=False)
                run.until(lambda client=client: states_of(client) == {"a": "ok", "b": "failed"} and events)
                assert 'r2stream_failed{monitor="b"} 1.0' in client.get("/metrics").text
                assert client.get("/healthz").status_code == 200
                if is_mended:
                    (tmp_path / "b.db").unlink()
                    run.until(lambda client=client: states_of(client)["b"] == "ok" and len(events) > 1)
                run.terminate()
    told = [(event["state"], event["rule"], event["monitor"], event["url"]) for event in events]
    assert told == [
        (state, "monitor_failed", "b", "https://r2.example.com/?monitor=b")
        for state in ("firing", "resolved")
    ]
    assert counts(tmp_path / "b.db")["rows.read"] == 5999 and not (tmp_path / "b.db-failed").exists()


def test_one_that_hangs_pages_until_it_goes_on(tmp_path, monkeypatch):
    is_free, turn = threading.Event(), Job.turn

    def stuck_turn(job, *arguments):
        assert job.settings.name == "a" or is_free.wait(60)
        turn(job, *arguments)

    with webhook() as (url, events):

        def wait(within, goes_on):
            deadline_s = time.monotonic() + 60
            with within:
                while len(own := [event for event in events if event["monitor"] == "b"]) < 2:
                    assert goes_on() and time.monotonic() < deadline_s
                    if own:
                        monkeypatch.setattr(member, "_HUNG_S", 300)
                        is_free.set()
                    time.sleep(0.05)
            return True

        monkeypatch.setattr(Job, "turn", stuck_turn)
        monkeypatch.setattr(team, "wait_for_stop_signal", wait)
        monkeypatch.setattr(team, "return_large_blocks", lambda: None)  # It would slow all later tests.
        for name, seconds in (("_HUNG_S", 1), ("_MENDED_S", 0), ("_RUNNING_S", 0)):
            monkeypatch.setattr(member, name, seconds)
        file = config(tmp_path, "ab", f'follow = true\nalert-to = ["{url}"]')
        app(["run", "--config", str(file)], standalone_mode=False)
    told = [event for event in events if event["monitor"] == "b"]
    assert [(event["state"], event["rule"]) for event in told] == [
        ("firing", "monitor_failed"),
        ("resolved", "monitor_failed"),
    ]
    assert "it hangs" in told[0]["detail"]


@pytest.mark.slow
def test_a_flood_starves_no_other_and_a_kill_loses_nothing(tmp_path):
    file = config(tmp_path, "ab", 'follow = true\nalert = ["r2<0.8"]')
    block, floods = ROWS.write_ndjson().encode() * 20, 0
    with Running("run", "--config", file) as run, (tmp_path / "a.jsonl").open("ab") as flood:
        run.until(lambda: counts(tmp_path / "b.db"))
        with (tmp_path / "b.jsonl").open("ab") as quiet:
            ROWS[:600].with_columns(ts=int(time.time()), y_pred=0.0).write_ndjson(quiet)
        deadline_s = time.monotonic() + 30
        while "FIRING [b] r2<0.8" not in run.stderr or floods < 10:
            assert time.monotonic() < deadline_s, run.stderr
            floods += flood.write(block) > 0
            time.sleep(0.1)
    with Running("run", "--config", file) as run:
        run.until(lambda: counts(tmp_path / "a.db")["rows.read"] >= 6000 * (1 + 20 * floods))
        run.terminate()
    assert [counts(tmp_path / f"{name}.db")["rows.read"] for name in "ab"] == [6000 * (1 + 20 * floods), 6599]
