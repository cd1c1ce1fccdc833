"""A join whose sides are files."""

import os
import threading
import time
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from r2stream import Monitor
from r2stream.join.kept import Kept
from r2stream.run import job
from r2stream.text.options import flag
from r2stream_connectors.files import survey
from tests.support.command import Running, counts, r2stream
from tests.support.oracle import START_S
from tests.support.scripted import Scripted

DAYS, ROWS = 30, 500


@pytest.mark.parametrize("is_in_order", [True, False])
def test_rows_expire_while_a_backlog_is_read_and_no_pair_is_lost(tmp_path, monkeypatch, is_in_order):
    monkeypatch.setattr(survey, "_MIN_BYTES", 0)
    monkeypatch.setattr(job, "_MAX_PENDING_RECORDS", ROWS)
    kept, save = [], Kept.save
    monkeypatch.setattr(Kept, "save", lambda self: kept.append(self.count) or save(self))
    rng = np.random.default_rng(0)
    for side, value in (("p", "y_pred"), ("l", "y_true")):
        (tmp_path / side).mkdir()
        for name, day in enumerate(range(DAYS) if is_in_order else rng.permutation(DAYS)):
            ids = np.arange(day * ROWS, (day + 1) * ROWS)
            rows = {"id": ids, "ts": START_S + ids * 86_400 // ROWS, value: ids % 89}
            pq.write_table(pa.table(rows), tmp_path / f"{side}/{name}.parquet")
    with Monitor("ts", "1h", id="id", label_time="ts", max_delay="1h") as monitor:
        list(monitor.consume(str(tmp_path / "p"), str(tmp_path / "l")))
        assert monitor.counts["predictions.paired"] == DAYS * ROWS
    assert max(kept) < 6 * ROWS or not is_in_order


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize(("newer", "bias"), [("a-restated.csv", 0), ("a.csv", -2)])
def test_of_untimed_labels_the_file_written_last_wins(tmp_path, state, has_state, newer, bias):
    (tmp_path / "p.csv").write_text("id,y_pred\n1,10\n2,20\n")
    (folder := tmp_path / "labels").mkdir()
    for name, value in (("a.csv", 24), ("a-restated.csv", 20)):
        (folder / name).write_text(f"id,y_true\n1,10\n2,{value}\n")
        os.utime(folder / name, (START_S + (name == newer),) * 2)
    done = r2stream(
        "run", tmp_path / "p.csv", "--labels", folder, "--id", "id", *["--state", state] * has_state
    )
    assert done.results[0]["bias"] == bias


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_labels_that_are_restated_as_they_first_were(tmp_path, suffix):
    (tmp_path / "p.csv").write_text("id,y_pred\n1,10\n2,20\n")
    (folder := tmp_path / "labels").mkdir()
    write = pyarrow.csv.write_csv if suffix == "csv" else pq.write_table
    with Monitor(id="id") as monitor:
        for day, (value, read) in enumerate([(20, 2), (24, 4), (20, 6), (20, 6)]):
            write(pa.table({"id": [1, 2], "y_true": [10, value]}), folder / f"{day}.{suffix}")
            os.utime(folder / f"{day}.{suffix}", (START_S + day,) * 2)
            list(monitor.consume(str(tmp_path / "p.csv"), str(folder)))
            assert monitor.query()["bias"].to_pylist() == [(20 - value) / 2]
            assert monitor.counts["labels.read"] == read


def test_a_label_file_that_is_still_arriving_holds_expiry_back(tmp_path):
    def rows(day, value):
        ids = np.arange(day * ROWS, (day + 1) * ROWS)
        return pa.table({"id": ids, "ts": START_S + ids * 86_400 // ROWS, value: ids % 89})

    (tmp_path / "l").mkdir()
    pq.write_table(pa.concat_tables(rows(day, "y_pred") for day in range(3)), tmp_path / "p.parquet")
    for day in range(3):
        pq.write_table(rows(day, "y_true"), tmp_path / f"l/{day}.parquet")
    whole = (slow := tmp_path / "l/1.parquet").read_bytes()
    slow.write_bytes(whole[:500])
    os.utime(slow, (time.time() + 60,) * 2)
    with Monitor("ts", "1h", id="id", label_time="ts", max_delay="2h") as monitor:
        for _ in monitor.consume(str(tmp_path / "p.parquet"), str(tmp_path / "l"), follow=True):
            if monitor.counts.get("labels.read") == 2 * ROWS == monitor.counts["predictions.read"] - ROWS:
                threading.Timer(0.7, slow.write_bytes, [whole]).start()
            if monitor.counts.get("labels.read") == 3 * ROWS:
                break
        assert monitor.counts["predictions.paired"] == 3 * ROWS


def test_a_decimal_mark_for_one_side_leaves_the_other_as_it_is(tmp_path):
    (tmp_path / "p.csv").write_text("id;y_pred\n1;1,125\n2;2,250\n")
    (tmp_path / "l.csv").write_text("id,y_true\n1,1.125\n2,2.250\n")
    with Monitor(id="id", decimal=",") as monitor:
        list(monitor.consume(str(tmp_path / "p.csv"), str(tmp_path / "l.csv")))
        assert monitor.query()["r2"].to_pylist() == [1]


@pytest.mark.parametrize("opener", ["monitor", "server"])
def test_opening_a_state_that_stopped_in_mid_backlog_expires_nothing(tmp_path, state, opener):
    for side, value in (("p", "y_pred"), ("l", "y_true")):
        (tmp_path / side).mkdir()
        rows = {"id": range(10), "ts": [START_S + 86_400] * 10, value: range(10)}
        pq.write_table(pa.table(rows), tmp_path / f"{side}/1.parquet")
        pq.write_table(pa.table(rows | {"ts": [START_S] * 10}), tmp_path / f"{side}/2.parquet")
    settings = {"time": "ts", "window": "1h", "id": "id", "label_time": "ts", "max_delay": "1h"}
    with closing(Scripted(state, **settings)) as run:
        run.now_s = time.time()
        for side, folder in zip(run.reducer.sides, "pl", strict=True):
            run.count(side, pq.read_table(tmp_path / f"{folder}/1.parquet"))
            run.reducer.progress[side].set_behind(["files"])
        run.commit()
    if opener == "monitor":
        with Monitor(state=state, **settings) as monitor:
            monitor.query()
            list(monitor.consume(str(tmp_path / "p"), str(tmp_path / "l")))
    else:
        flags = [part for name, value in settings.items() for part in (flag(name), value)]
        with Running(
            "run", tmp_path / "p", "--labels", tmp_path / "l", *flags, "--state", state, "--serve", 0
        ) as run:
            run.until(lambda: "labels read" in run.stderr)
    assert counts(state)["predictions.paired"] == 20
