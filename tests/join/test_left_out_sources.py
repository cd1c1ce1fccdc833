"""A run that leaves out a topic or a folder must not expire what its unread rows need."""

import shutil
import time

import pytest

from r2stream import Monitor
from tests.support.command import write_lines
from tests.support.oracle import START_S

JOIN = {"time": "ts", "label_time": "ts", "window": "1h", "id": "id", "max_delay": "2h"}


def hours(first, stop, field):
    return [{"id": n, "ts": START_S + 360 * n, field: n % 7} for n in range(10 * first, 10 * stop)]


def run(state, predictions, *labels):
    with Monitor(state=state, **JOIN) as monitor:
        list(monitor.consume(str(predictions), list(map(str, labels))))
        return monitor.counts


@pytest.fixture
def after_a_run(tmp_path, state):
    """The predictions are read to hour 30, and the folder of labels to hour 10."""
    (tmp_path / "labels").mkdir()
    write_lines(tmp_path / "labels/0.jsonl", hours(0, 10, "y_true"))
    run(state, write_lines(tmp_path / "p.jsonl", hours(0, 30, "y_pred")), tmp_path / "labels")
    return tmp_path


@pytest.mark.parametrize("by_call", [False, True])
def test_a_one_off_of_late_labels_loses_no_pair_of_the_backlog(after_a_run, state, caplog, by_call):
    folder, late = after_a_run, hours(29, 30, "y_true")
    write_lines(folder / "labels/10.jsonl", hours(10, 29, "y_true"))
    if by_call:
        with Monitor(state=state, **JOIN) as monitor:
            monitor.add_labels({name: [row[name] for row in late] for name in late[0]})
    else:
        run(state, folder / "p.jsonl", write_lines(folder / "fix.jsonl", late))
        assert f"earlier runs read {folder / 'labels'}" in caplog.text
    assert run(state, folder / "p.jsonl", folder / "labels")["predictions.paired"] == 300


def test_a_folder_with_a_version_in_its_name_is_not_taken_for_a_dated_one(tmp_path, state):
    (labels := tmp_path / "labels_v2").mkdir()
    write_lines(labels / "0.jsonl", hours(0, 10, "y_true"))
    run(state, predictions := write_lines(tmp_path / "p.jsonl", hours(0, 30, "y_pred")), labels)
    run(state, predictions, write_lines(tmp_path / "fix.jsonl", hours(29, 30, "y_true")))
    write_lines(labels / "10.jsonl", hours(10, 29, "y_true"))
    assert run(state, predictions, labels)["predictions.paired"] == 300


def test_one_that_stays_away_is_given_up(after_a_run, state, monkeypatch):
    folder = after_a_run
    first = write_lines(folder / "a.jsonl", hours(28, 29, "y_true"))
    assert not run(state, folder / "p.jsonl", first)["predictions.expired"]
    monkeypatch.setattr(time, "time_ns", lambda real=time.time_ns: real() + 31 * 86_400 * 10**9)
    second = write_lines(folder / "b.jsonl", hours(29, 30, "y_true"))
    assert run(state, folder / "p.jsonl", second)["predictions.expired"] > 100


def test_a_folder_that_moves_with_the_state_is_not_left_out(after_a_run, state, tmp_path_factory):
    there = shutil.copytree(after_a_run, tmp_path_factory.mktemp("elsewhere") / "project")
    write_lines(there / "labels/late.jsonl", hours(29, 30, "y_true"))
    assert run(there / state.name, there / "p.jsonl", there / "labels")["predictions.expired"] > 100


@pytest.mark.parametrize("files_a_run", [1, 3])
def test_files_that_are_named_by_their_date_hold_nothing_back(tmp_path, state, caplog, files_a_run):
    predictions, files = write_lines(tmp_path / "p.jsonl", hours(0, 30, "y_pred")), []
    for first in range(0, 30, 5):
        files.append(write_lines(tmp_path / f"{first}.jsonl", hours(first, first + 5, "y_true")[1:]))
        tally = run(state, predictions, *files[-files_a_run:])
    assert tally["predictions.expired"] == 6
    assert "earlier runs" not in caplog.text
