import json
import os
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pyarrow as pa
import pytest

from r2stream.alerts.options import AlertOptions
from r2stream.alerts.watch import Watch
from tests.support.command import Running, checkpoint, counts, r2stream, write_lines
from tests.support.oracle import START_S
from tests.support.scripted import Scripted
from tests.support.served import HOSTILE, recent_rows


class Clocked(Scripted):
    """A job and its alerts, on a clock that moves a minute at a time."""

    def __init__(self, rules=(), drifts=False, **settings):
        super().__init__(time="ts", window="1m", by="city", **settings)
        self.now_s, self.rng = START_S, np.random.default_rng(0)
        self.job.watch = Watch(self.job.settings, self.job.checkpoint, [], AlertOptions(tuple(rules), drifts))

    def rows(self, count=400, noise=1.0, **columns):
        y = self.rng.normal(0, 4, count)
        rows = {"ts": [self.now_s] * count, "city": ["a"] * count, "id": self.now_s * 1000 + np.arange(count)}
        return rows | {"y_true": y, "y_pred": y + self.rng.normal(0, noise, count)} | columns

    def minute(self, *sides):
        """Returns the rules that are firing."""
        self.now_s += 59
        for side, rows in zip(self.reducer.sides, sides, strict=False):
            self.count(side, rows)
        self.commit()
        self.now_s += 1
        return {event["rule"] for event in self.job.checkpoint.alerts.firing}

    @property
    def events(self):
        return self.job.checkpoint.alerts.recent


def test_a_threshold_needs_the_whole_interval_and_fires_once():
    run = Clocked(["r2<0.8", "mae>1.5"])
    assert [run.minute(run.rows()) for _ in range(5)] == [set()] * 5
    assert run.minute(run.rows(8, noise=2.2)) == set()
    assert [run.minute(run.rows(noise=3)) for _ in range(3)] == [{"r2<0.8", "mae>1.5"}] * 3
    assert run.minute(run.rows()) == set()
    assert [event["state"] for event in run.events] == ["firing"] * 2 + ["resolved"] * 2
    assert run.events[0]["explanation"]["cause"] == "noise"


def test_drift_needs_no_threshold_and_a_lasting_fault_stays_one():
    run = Clocked(drifts=True)
    assert not any(run.minute(run.rows()) for _ in range(30))
    assert all(run.minute(run.rows(noise=1.5)) == {"drift"} for _ in range(60))
    assert run.minute(run.rows(noise=0.9)) == set()


def test_silence_invalid_predictions_and_unreadable_records():
    run = Clocked()
    assert run.minute(run.rows()) == set()
    assert run.minute(run.rows(y_pred=[np.nan] * 40 + [0.0] * 360)) == {"invalid>0.05"}
    assert run.minute(run.rows()) == set()
    assert [run.minute() for _ in range(6)] == [set()] * 5 + [{"no_data"}]
    assert run.minute(run.rows(ts=pa.array([None] * 200 + [run.now_s] * 200))) == {"unreadable"}


def test_a_given_maturity_holds_and_labels_can_be_overdue():
    run = Clocked(["r2<0.8"], id="id", label_time="ts", max_delay="1h", mature_after="3m")
    assert [run.minute(rows := run.rows(), rows) for _ in range(5)] == [set()] * 5
    assert run.job.checkpoint.join.provisional_from == run.now_s // 60 - 4
    assert ["overdue_labels" in run.minute(run.rows()) for _ in range(6)] == [False] * 5 + [True]


@contextmanager
def webhook(failures):
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = failures.pop() if failures else 200
            bodies.extend([body] * (status == 200))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/secret-path", bodies
        server.shutdown()


def records(**options):
    rows = recent_rows(30, **options)
    rows["city"] = np.where(rows["city"] == "Lisbon", HOSTILE, "Berlin")
    return pa.table(rows).to_pylist()


FLAGS = ["--time", "ts", "--by", "city", "--window", "5m", "--step", "1m", "--alert", "r2<0.8"]


@pytest.mark.slow
def test_a_webhook_that_is_down_holds_nothing_up_and_hears_after_a_restart(tmp_path, state):
    rows, failures = records(), [503] * 1000
    log = write_lines(tmp_path / "log.jsonl", rows)
    with webhook(failures) as (url, bodies):
        command = ["run", log, *FLAGS, "--follow", "--state", state, "--alert-to", url]
        with Running(*command) as run:
            run.until(lambda: "cannot send an alert" in run.stderr)
            write_lines(log, rows[-1:], "a")
            run.until(lambda: counts(state)["rows.read"] == len(rows) + 1)
        assert "secret-path" not in run.stderr
        failures[:] = [503]
        with Running(*command) as run:
            run.until(lambda: bodies)
            healthy = [row | {"ts": time.time(), "y_pred": row["y_true"]} for row in rows]
            write_lines(log, healthy * 2, "a")
            run.until(lambda: len(bodies) > 1)
            run.terminate()
    assert [body["alert"]["state"] for body in bodies] == ["firing", "resolved"]
    assert bodies[0]["alert"]["segment"] == {"city": HOSTILE}
    assert "too high" in bodies[0]["text"]
    assert "<" not in bodies[0]["text"]
    assert b"secret-path" not in state.read_bytes()


def test_replaying_history_pages_no_one_but_a_whole_file_is_judged(tmp_path, state):
    last_week = [row | {"ts": row["ts"] - 7 * 86_400} for row in records()]
    log = write_lines(tmp_path / "log.jsonl", last_week)
    with Running("run", log, *FLAGS, "--follow", "--state", state) as run:
        run.until(lambda: counts(state) and checkpoint(state).alerts.rules)
        run.terminate()
    assert checkpoint(state).alerts.recent == []
    assert "FIRING r2<0.8 for city=" in r2stream("run", log, *FLAGS).stderr
    assert (
        "FIRING r2<0.9: r2 is"
        in r2stream("run", log, "--where", f"city={HOSTILE}", "--alert", "r2<0.9").stderr
    )


def test_alerts_go_to_a_topic(topics):
    source, alerts = topics.filled(records()), topics.create()
    with Running("run", topics.url(source), *FLAGS, "--alert-to", topics.url(alerts)) as run:
        (event,) = run.until(lambda: topics.results(alerts))
        run.terminate()
    assert (event["rule"], event["explanation"]["cause"]) == ("r2<0.8", "bias")


@pytest.mark.parametrize(("rule", "message"), [("r2=1", "is not a rule"), ("r3<1", 'no figure "r3"')])
def test_a_bad_rule_is_refused(rule, message):
    assert message in r2stream("run", "-", "--alert", rule, status=2).stderr


def test_a_file_that_is_set_aside_fires_once_and_shows_on_the_page(tmp_path, state):
    (folder := tmp_path / "in").mkdir()
    (folder / "b.csv").write_text("y_true,other\n1,2\n")
    os.utime(folder / "b.csv", (0, 0))
    (folder / "c.csv").write_text("y_true,y_pred\n1,2\n")
    command = ["run", folder, "--follow", "--state", state, "--alert", "r2<0.8", "--serve", "0"]
    with Running(*command) as run:
        run.until(lambda: "FIRING not reading" in run.stderr)
        health = httpx.get(f"{run.url()}api/health", trust_env=False).json()
        assert 'no field "y_pred"' in health["warnings"][0] and health["unread_sources"] == 1
        run.terminate()
    with Running(*command) as run:
        run.until(lambda: "set aside" in run.stderr)
        (folder / "b.csv").write_text("y_true,y_pred\n3,4\n")
        run.until(lambda: "RESOLVED not reading" in run.stderr)
    assert [event["state"] for event in checkpoint(state).alerts.recent] == ["firing", "resolved"]
    assert counts(state)["rows.counted"] == 2


def test_an_output_that_takes_no_results_fires_once_and_resolves():
    clocked = Clocked()
    clocked.minute(clocked.rows())
    for trouble in ("cannot write", "cannot write", None):
        clocked.delivery.trouble = trouble
        clocked.commit()
    assert [(each["rule"], each["state"]) for each in clocked.events] == [
        ("not_sending", "firing"),
        ("not_sending", "resolved"),
    ]


def test_a_series_of_finite_runs_notices_that_rows_have_stopped(tmp_path, state):
    command = ["run", write_lines(tmp_path / "log.jsonl", records()), *FLAGS, "--state", state]
    assert "no data" not in r2stream(*command).stderr
    assert "FIRING no data" in r2stream(*command, "--alert-no-data", "10ms").stderr


def test_a_revision_that_was_committed_just_before_a_crash_is_judged(state):
    run = Clocked(["r2<0.8"], state=state)
    assert [run.minute(run.rows()) for _ in range(8)] == [set()] * 8
    run.count("rows", run.rows(noise=6, ts=[START_S + 120] * 400))
    run.job.commit()
    run.close()
    again = Clocked(["r2<0.8"], state=state)
    again.now_s = run.now_s
    assert again.minute() == {"r2<0.8"}
