"""`Monitor.consume` takes a topic's default time and window, as the command does."""

from collections import Counter
from contextlib import closing

import pytest

from r2stream import InputError, Monitor
from r2stream.store.database import Database
from tests.support.command import checkpoint, counts, r2stream, write_lines
from tests.support.oracle import assert_windows, windows_of
from tests.support.released_states import CONSUMED_TOPIC, ROWS, unpack


def send(topics, topic, rows):
    topics.send(topic, rows, each=lambda row: {"timestamp": 1000 * row["ts"]})


def drain(topics, topic, **settings):
    with Monitor(by="model", **settings) as monitor:
        return [
            row for changed in monitor.consume(topics.url(topic), drain=True) for row in changed.to_pylist()
        ]


@pytest.mark.parametrize(("window", "window_s", "step_s"), [(None, 3600, 60), ("5m", 300, 300)])
def test_a_topic_brings_its_time_and_window_and_a_restart_keeps_them(topics, state, window, window_s, step_s):
    topic, results = topics.create(retention_ms=-1), []
    for rows in (ROWS[:40], ROWS[40:]):
        send(topics, topic, rows)
        results += drain(topics, topic, window=window, state=state)
    assert_windows(results, windows_of(ROWS, window_s, step_s))
    assert counts(state) == {"rows.read": 60, "rows.counted": 60}
    own = state.with_name("command.db")
    r2stream(
        "run",
        topics.url(topic),
        "--drain",
        "--by",
        "model",
        "--state",
        own,
        *["--window", "5m"] * bool(window),
    )
    assert checkpoint(state).settings == checkpoint(own).settings


def test_a_released_state_with_no_time_stays_without_one(topics, state):
    send(topics, topics.create(name=CONSUMED_TOPIC, retention_ms=-1), ROWS)
    with closing(Database(unpack("consumed", state), write=True)) as database:
        # This broker's topic has another id than the one that was read, which would be a loss.
        database.save_positions({name: [*at[:2], None] for name, at in database.load_positions().items()})
    results = {row["model"]: row for row in drain(topics, CONSUMED_TOPIC, state=state)}
    assert {model: row["n"] for model, row in results.items()} == Counter(row["model"] for row in ROWS)
    assert all(row["window_end"] is None for row in results.values())
    assert counts(state) == {"rows.read": 60, "rows.counted": 60}


def test_anything_but_a_topic_needs_a_time(tmp_path):
    with Monitor(window="5m") as monitor:
        with pytest.raises(InputError, match="needs time= to name the field"):
            monitor.update(ROWS)
        with pytest.raises(InputError, match="needs time= to name the field"):
            list(monitor.consume(str(write_lines(tmp_path / "rows.jsonl", ROWS))))
        assert monitor.counts == {}
