"""Segments that come and go, and the limit on them."""

from contextlib import suppress

import numpy as np
import pytest

from r2stream import InputError, Monitor
from r2stream.run.merge import merge_states
from r2stream_connectors.files import survey
from tests.support.command import Running, checkpoint, counts, r2stream, write_lines
from tests.support.oracle import START_S, assert_r2, exact_r2
from tests.support.served import served

DAY_S = 86_400
FIRST_S = START_S // DAY_S * DAY_S
SETTINGS = {"time": "ts", "window": "1d", "step": "6h", "by": ["store", "model"], "max_segments": 60}


def day_of(day):
    """A new model each day, and one that comes back after a long time."""
    rng = np.random.default_rng(day)
    model = "old" if day % 13 == 0 else f"v{day}"
    return [
        {"id": day * 100 + n, "ts": FIRST_S + day * DAY_S + n * 2000, "store": f"s{n % 10}", "model": model}
        | {"y_true": rng.normal(), "y_pred": rng.normal()}
        for n in range(40)
    ]


def assert_last_days(results, last):
    found = {(each["store"], each["model"]): each for each in results}
    for day in (last - 1, last):
        for store in range(10):
            rows = day_of(day)[store::10]
            result = found[rows[0]["store"], rows[0]["model"]]
            assert result["n"] == 4
            assert_r2(result["r2"], exact_r2([(row["y_true"], row["y_pred"]) for row in rows]))


@pytest.mark.parametrize("is_join", [False, True])
def test_retain_frees_segments_for_every_reader(tmp_path, state, is_join):
    join = {"id": "id", "label_time": "ts", "max_delay": "1h"} if is_join else {}
    Monitor(state=state, **SETTINGS).close()
    for first in range(0, 40, 10):
        with Monitor(state=state, retain="2d", **SETTINGS, **join) as monitor:
            for day in range(first, first + 10):
                for add in (monitor.add_predictions, monitor.add_labels) if is_join else [monitor.update]:
                    changed = add(day_of(day))
                assert day_of(day)[0]["model"] in changed["model"].to_pylist()
                merge_states([state], tmp_path / "all.db")
            assert_last_days(monitor.query().to_pylist(), day)
    assert not any(".rejected." in name for name in counts(state))
    assert_last_days(r2stream("query", tmp_path / "all.db").results, 39)
    with served(tmp_path / "all.db") as client:
        assert client.get("api/about").json()["segments"] <= 70


def test_a_server_sees_the_names_that_freed_numbers_take(state):
    with Monitor(state=state, retain="2d", **SETTINGS) as monitor:
        monitor.update(day_of(1))
        with served(state) as client:
            for day in range(2, 12):
                monitor.update(day_of(day))
                shown = client.get("api/segments", params={"by": "model", "limit": day + 10}).json()
                assert [each["name"] for each in shown["segments"]] == [f"model=v{day}"]


def test_a_backlog_prunes_before_it_rejects(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_MIN_BYTES", 0)
    for day in range(30):
        write_lines(tmp_path / f"{day}.jsonl", day_of(day))
    with Monitor(retain="2d", **SETTINGS) as monitor:
        for _ in monitor.consume(str(tmp_path), follow=True):
            if monitor.counts["rows.read"] == 1200:
                break
        assert monitor.counts == {"rows.read": 1200, "rows.counted": 1200}
        assert_last_days(monitor.query().to_pylist(), 29)


def test_a_refused_update_uses_up_no_segments(state):
    with Monitor(state=state, **SETTINGS) as monitor:
        monitor.update(day_of(0))
        with pytest.raises(InputError, match="more than 60 segments"):
            monitor.update([row for day in range(1, 9) for row in day_of(day)])
        monitor.update([row for day in range(20, 25) for row in day_of(day)])
        assert monitor.counts == {"rows.read": 240, "rows.counted": 240}
        assert_last_days(monitor.query().to_pylist(), 24)


def test_a_continuous_run_at_the_limit_rejects_new_segments_and_alerts(tmp_path, state):
    log = write_lines(tmp_path / "log.jsonl", day_of(1) + day_of(2) + day_of(1))
    flags = ["--by", "store", "--by", "model", "--max-segments", 15, "--state", state]
    assert "more than 15 segments" in r2stream("run", log, *flags, status=2).stderr
    with Running("run", log, *flags, "--follow", "--alert", "r2<-99") as run:
        run.until(lambda: "FIRING not reading rows of new segments" in run.stderr)
        write_lines(log, day_of(1), "a")
        run.until(lambda: counts(state)["rows.read"] == 160)
    assert counts(state) == {"rows.read": 160, "rows.counted": 140, "rows.rejected.too_many_segments": 20}
    with Running("run", log, *flags, "--follow") as run:
        run.until(lambda: "rows of new ones are rejected" in run.stderr)
    assert "Raise --max-segments" in checkpoint(state).health.warnings["rows of new segments"]


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_full_monitor_makes_room_as_time_goes_by(tmp_path, monkeypatch, is_stream):
    """Every store is renamed on day 3, and there is no room for both names."""
    monkeypatch.setattr(survey, "_MIN_BYTES", 0)
    days = [[row | {"model": "old" if day < 3 else "new"} for row in day_of(day)] for day in range(10)]
    with Monitor(retain="2d", **SETTINGS | {"max_segments": 10}) as monitor:
        for day, rows in enumerate(days):
            write_lines(tmp_path / f"{day}.jsonl", rows)
            with suppress(InputError):
                is_stream or monitor.update(rows)
        for changed in monitor.consume(str(tmp_path), follow=True) if is_stream else ():
            if monitor.counts["rows.read"] == 400 and "new" in changed["model"].to_pylist():
                break
        assert monitor.query(by=[], since=FIRST_S + 8 * DAY_S)["n"].to_pylist() == [80]
        assert 7 * 40 <= monitor.counts["rows.counted"] <= 8 * 40
