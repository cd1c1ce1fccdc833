"""A run with a mistyped field, and then the same state file with the right one."""

import pytest

from r2stream import Monitor, StateError
from tests.support.command import Running, counts, r2stream, write_lines
from tests.support.oracle import START_S

ROWS = [
    {"id": n, "ts": START_S + 60 * n, "city": "Oslo", "y_true": n % 7, "y_pred": n % 5} for n in range(500)
]
JOIN = {"time": "ts", "window": "10m", "id": "id", "label_time": "ts", "max_delay": "1h"}


def test_records_that_a_filter_passed_over_are_read_again(tmp_path, state):
    command = ["run", write_lines(tmp_path / "rows.jsonl", ROWS), "--state", state]
    with Running(*command, "--follow", "--where", "city=oslo", "--alert", "r2<0") as run:
        run.until(lambda: "matches none" in run.stderr)
        run.terminate()
    assert r2stream(*command, "--where", "city=Oslo").results[0]["n"] == 500


@pytest.mark.parametrize("wrong", [{"y_true": "city"}, {"label_where": "city=Paris"}])
def test_unusable_labels_expire_no_prediction(state, wrong):
    with Monitor(state=state, **JOIN | wrong) as monitor:
        monitor.add_predictions(ROWS)
        monitor.add_labels(ROWS)
    with Monitor(state=state, **JOIN) as monitor:
        monitor.add_labels(ROWS)
    assert counts(state)["predictions.paired"] == counts(state)["labels.read"] == 500


def test_labels_that_cannot_be_read_again_are_not_given_up(state):
    with Monitor(state=state, y_pred="city", **JOIN) as monitor:
        monitor.add_predictions(ROWS)
        monitor.add_labels(ROWS)
    with pytest.raises(StateError, match="y_pred"):
        Monitor(state=state, **JOIN)
