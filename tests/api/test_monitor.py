"""A `Monitor` that is called again after something went wrong."""

import pytest

from r2stream import InputError, Monitor, StateError
from r2stream.engine.memory import Engine
from r2stream.run.feeds import Feed
from r2stream.store.database import Database
from tests.support.folders import csv, table


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(20):
        (tmp_path / f"in/{number}.csv").write_bytes(csv(range(100 * number, 100 * number + 100)))
    return tmp_path / "in"


def assert_whole(monitor, folder):
    list(monitor.consume(str(folder)))
    assert monitor.query()["n"].to_pylist() == [2000]
    assert monitor.counts == {"rows.read": 2000, "rows.counted": 2000}


def test_consume_after_a_bad_file(folder, state):
    (folder / "99.csv").write_text("ts,other\n1,2\n")
    with Monitor("ts", "1d", state=state) as monitor:
        with pytest.raises(InputError, match="no field"):
            list(monitor.consume(str(folder)))
        (folder / "99.csv").unlink()
        assert_whole(monitor, folder)


@pytest.mark.parametrize(
    ("owner", "method", "calls"), [(Feed, "take", 9), (Engine, "apply", 9), (Database, "save_positions", 2)]
)
def test_consume_after_ctrl_c(folder, monkeypatch, owner, method, calls):
    real, left = getattr(owner, method), [calls]

    def interrupted(*arguments):
        result = real(*arguments)
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt
        return result

    with Monitor("ts", "1d") as monitor:
        monkeypatch.setattr(owner, method, interrupted)
        with pytest.raises(KeyboardInterrupt):
            list(monitor.consume(str(folder)))
        assert_whole(monitor, folder)


def test_a_second_consume_takes_over_from_the_first(folder):
    with Monitor("ts", "1d") as monitor:
        first = monitor.consume(str(folder), follow=True)
        next(first)
        assert_whole(monitor, folder)
        with pytest.raises(StateError, match="taken over"):
            next(first)
        assert_whole(monitor, folder)


def test_unmatched_ids_are_said_once_in_pythons_terms(caplog):
    rows = table(range(10))
    with Monitor(id="id") as monitor:
        monitor.add_predictions(rows.append_column("id", [[f"{n:02}" for n in range(5, 15)]]))
        monitor.add_labels(rows.append_column("id", [list(range(5, 15))]))
        monitor.query()
        monitor.query()
    (message,) = caplog.messages
    assert '"05"' in message and '"5"' in message and "label_id=" in message
