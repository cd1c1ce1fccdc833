"""Kept rows on disk: their parts, what a correction reads, and what damage and a full disk do."""

import resource
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from r2stream import Monitor, StateError
from r2stream.join import packing, pairing
from r2stream.join.filters import HASH_BITS, ROW_BITS, Filters, build_filter
from r2stream.join.row import ROW
from r2stream.join.run import Run
from r2stream.join.shelf import Kind
from tests.support.command import counts, r2stream, spilling, write_lines
from tests.support.joins import FLAGS, JOIN, check, traffic
from tests.support.oracle import START_S, assert_r2, exact_r2
from tests.support.scripted import Scripted

HOURLY = {"time": "ts", "window": "1h", "id": "id", "label_time": "ts"}


def stretch(start, stop, value, bias=0.0):
    """One row a second."""
    ids = np.arange(start, stop)
    return {"id": ids, "ts": START_S + ids, value: ids % 89 + bias}


@pytest.mark.parametrize("bits", [HASH_BITS, HASH_BITS - 8], ids=["even", "bunched"])
def test_filters_miss_no_id_and_name_few_others(bits):
    rng, filters, expected = np.random.default_rng(0), Filters(), set()
    hashes = np.unique(rng.integers(1 << bits, size=60_000))
    spills = rng.integers(1, 80, len(hashes))
    # More than fit in one group, and of several shapes. Those past 50 are in no filter.
    for spill in range(1, 51):
        own = np.flatnonzero(spills == spill)[: rng.choice([1, 40, 1000])]
        sides = rng.integers(1, 4, len(own)).astype(np.uint8)
        filters.add(spill, build_filter(hashes[own], sides, 1000))
        for side in (0, 1) if spill != 7 else ():
            expected |= {(2 * spill + side, row) for row in own[sides >> side & 1 == 1].tolist()}
    filters.remove(7)
    found = {divmod(hit, 1 << ROW_BITS) for hit in filters.hits(hashes).tolist()}
    assert expected <= found and not {14, 15} & {run for run, _ in found}
    assert len(found - expected) < 49 * len(hashes) / 5000


@pytest.mark.parametrize("count", [1, 2, 41, 1000])
@pytest.mark.parametrize("varying", [(), ("time", "value"), ("time", "value", "weight", "tag", "source")])
def test_rows_come_back_bit_for_bit_and_what_they_share_takes_no_space(count, varying):
    noise, rows = (
        np.frombuffer(np.random.default_rng(count).bytes(count * ROW.itemsize), ROW),
        np.zeros(count, ROW),
    )
    for name in ("id0", "id1", "time", "value", "weight", "tag", "source"):
        rows[name] = noise[name] if name in ("id0", "id1", *varying) else noise[name][0]
    layout = packing.layout_of(rows, places := np.arange(count), keeps_homes=False)
    cells = packing.pack_cells(rows, places, layout, 5)
    assert 4 * len(layout.varying) <= 16 + sum(ROW[name].itemsize for name in varying)
    assert packing.unpack_cells(cells.ravel(), layout, count).tobytes() == rows.tobytes()
    assert packing.unpack_block(packing.pack_block(rows)).tobytes() == rows.tobytes()
    assert packing.checked_cells(cells.tobytes(), layout, 5 + np.arange(len(cells))) is not None
    assert packing.checked_cells(cells.tobytes(), layout, 6 + np.arange(len(cells))) is None


@pytest.mark.parametrize("has_state", [False, True])
def test_memory_holds_a_bounded_number_of_rows(state, spill_at, has_state):
    spill_at(500)
    with Monitor(state=state if has_state else None, max_delay="14d", **HOURLY) as monitor:
        table = monitor._job.reducer.kept.table
        for add, value in ((monitor.add_predictions, "y_pred"), (monitor.add_labels, "y_true")):
            for start in range(0, 10_000, 250):
                add(stretch(start, start + 250, value))
                assert table.count < 2.25 * 500
        assert monitor.counts["predictions.paired"] == 10_000


def test_a_correction_reads_only_the_runs_of_its_pane(state, spill_at, monkeypatch):
    spill_at(1000)
    with Monitor(state=state, max_delay="14d", **HOURLY) as monitor:
        for start in range(0, 50_000, 1000):
            monitor.add_predictions(stretch(start, start + 1000, "y_pred"))
            monitor.add_labels(stretch(start, start + 1000, "y_true", 1))
        read, whole = [], Run.read
        monkeypatch.setattr(Run, "read", lambda run, slots: read.append(len(slots)) or whole(run, slots))
        (window,) = monitor.add_labels(stretch(20_000, 20_001, "y_true", 500)).to_pylist()
    first = 20_000 - (START_S + 20_000) % 3600
    pairs = [(each % 89 + (500 if each == 20_000 else 1), each % 89) for each in range(first, first + 3600)]
    assert_r2(window["r2"], exact_r2(pairs))
    assert 3600 <= sum(read) <= 3600 + 2 * 1000


def test_a_commit_that_spills_leaves_rebuilds_to_the_next_even_if_that_spills_too(
    state, spill_at, monkeypatch
):
    spill_at(500)
    monkeypatch.setattr(pairing, "_CHORE_ROWS_BESIDE_A_SPILL", 10)
    with closing(Scripted(state, max_delay="14d", **HOURLY)) as run:
        run.add("predictions", stretch(0, 2000, "y_pred"))
        run.add("labels", stretch(0, 2000, "y_true"))
        for first, are_left in ((2000, True), (3000, False)):
            run.count("labels", stretch(0, 10, "y_true", bias=first))
            run.add("predictions", stretch(first, first + 1000, "y_pred"))
            assert run.reducer.has_chores == are_left


def test_the_file_stops_growing_once_rows_expire(state, spill_at):
    spill_at(4000)
    pages = []
    for start in range(0, 400_000, 100_000):
        with Monitor(state=state, max_delay="8h", retain="12h", **HOURLY) as monitor:
            for first in range(start, start + 100_000, 5000):
                monitor.add_predictions(stretch(first, first + 5000, "y_pred"))
                monitor.add_labels(stretch(first - 3000, first + 2000, "y_true"))
        with closing(sqlite3.connect(state)) as sql:
            pages += sql.execute("PRAGMA page_count").fetchone()
    assert pages[-1] <= 1.15 * pages[0]


@pytest.mark.parametrize("kind", [Kind.CELLS, Kind.FILTER, Kind.HEADER, Kind.MARKS])
@pytest.mark.parametrize("harm", ["UPDATE kept SET data = zeroblob(length(data))", "DELETE FROM kept"])
def test_damage_is_an_error_and_never_a_lost_pair(state, spill_at, kind, harm):
    spill_at(500)
    with Monitor(state=state, max_delay="14d", **HOURLY) as monitor:
        monitor.add_predictions(stretch(0, 2000, "y_pred"))
    with closing(sqlite3.connect(state)) as sql, sql:
        assert sql.execute(
            f"{harm} WHERE id = (SELECT min(id) FROM kept WHERE id >= ?)", [kind.key(0)]
        ).rowcount
    with (
        pytest.raises(StateError, match="damaged"),
        Monitor(state=state, max_delay="14d", **HOURLY) as monitor,
    ):
        monitor.add_labels(stretch(0, 2000, "y_true"))


@pytest.mark.slow
def test_a_full_disk_loses_no_kept_row(tmp_path, state):
    predictions, labels = traffic(1, 4000)
    first = write_lines(tmp_path / "p.jsonl", predictions[:300])
    command = ["run", first, "--labels", write_lines(tmp_path / "l.jsonl", []), *FLAGS, "--state", state]
    command += ["--max-delay", JOIN["max_delay"]]
    r2stream(*command, program=spilling(100))
    write_lines(first, predictions[300:], "a")
    write_lines(tmp_path / "l.jsonl", labels)
    limit = state.stat().st_size + 50_000
    done = r2stream(
        *command,
        program=spilling(100),
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert "free some disk space" in done.stderr
    r2stream(*command, program=spilling(100))
    check(r2stream("query", state, "--window", "5m").results, counts(state), predictions, labels)
