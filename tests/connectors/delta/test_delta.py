"""Delta tables, written by deltalake and by Spark."""

import json
import random
import shutil
import sys
import tarfile
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, convert_to_deltalake, write_deltalake

from r2stream import InputError, Monitor
from r2stream_connectors.delta import account, prints
from r2stream_connectors.delta import follower as following
from r2stream_connectors.delta.intent import is_retention, merge_key
from tests.support.command import ROOT, r2stream
from tests.support.folders import Follower, csv, record, table
from tests.support.oracle import START_S, assert_r2, exact_r2

slow = pytest.mark.slow


def upto(count):
    return list(range(count))


def append(path, rows, **options):
    rows = pa.Table.from_pylist(rows) if isinstance(rows, list) else rows
    write_deltalake(path, rows, **{"mode": "append"} | options)
    return DeltaTable(path, storage_options=options.get("storage_options"))


def merge(path, rows, on):
    merger = DeltaTable(path).merge(rows, f"t.{on} = s.{on}", source_alias="s", target_alias="t")
    merger.when_matched_update_all().when_not_matched_insert_all().execute()


def vacuum(path):
    DeltaTable(path).optimize.compact()
    assert DeltaTable(path).vacuum(0, dry_run=False, enforce_retention_duration=False)


def score(state, *sources, labels=(), **settings):
    """By segment, after a finite run: n and R²."""
    with Monitor(state=state, **settings) as monitor:
        for _ in monitor.consume(list(map(str, sources)), list(map(str, labels))):
            pass
        by = settings.get("by", "")
        return {row.get(by): (row["n"], row["r2"]) for row in monitor.query().to_pylist()}, monitor.counts


def assert_score(found, pairs):
    assert found[0] == len(pairs)
    assert_r2(found[1], exact_r2(pairs))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a table"


def test_the_snapshot_and_then_each_commit_through_compaction_and_a_move(path, tmp_path):
    append(path, table(range(20))).delete("y_true >= 10")
    (tmp_path / "plain.csv").write_bytes(csv(range(10, 12)))
    follower = Follower(path, tmp_path / "plain.csv", f"{path}/")
    assert follower.look() == upto(12)
    append(path, table(range(12, 20))).optimize.compact()
    append(path, table(range(20, 30))).optimize.z_order(["y_pred"])
    assert follower.look(pieces=1) == upto(20)
    assert follower.look() == upto(30)
    vacuum(path)
    append(path.rename(tmp_path / "moved"), table(range(30, 35)))
    moved = Follower(tmp_path / "moved", follow=False)
    moved.positions = follower.positions
    assert moved.look() == moved.look() == list(range(30, 35))


def test_a_folder_that_becomes_a_table(path):
    path.mkdir()
    pq.write_table(table(range(10)), path / "1.parquet")
    follower = Follower(path)
    assert follower.look() == upto(10)
    pq.write_table(table(range(10, 15)), path / "2.parquet")
    convert_to_deltalake(path)
    append(path, table(range(15, 20)))
    assert follower.look() == upto(20)


def test_a_table_with_no_commit_yet_is_waited_for(path, monkeypatch):
    monkeypatch.setattr(following, "_RETRY_S", 0)
    (path / "_delta_log").mkdir(parents=True)
    follower = Follower(path)
    assert follower.look() == []
    append(path, table(range(5)))
    assert follower.look() == upto(5) and not follower.troubles


def test_rows_that_cannot_be_taken_back_count_once_and_the_run_says_so(path):
    append(path, table(range(20)))
    follower = Follower(path, follow=False)
    follower.look()
    DeltaTable(path).update({"y_pred": "0"}, predicate="y_true < 3")
    DeltaTable(path).update({"y_true": "y_true + 500", "ts": "ts + 9"}, predicate="y_true = 4")
    merge(path, pa.Table.from_pylist([record(5) | {"y_true": 505, "y_pred": 2.0}, record(20)]), "ts")
    DeltaTable(path).delete("y_true BETWEEN 10 AND 14")
    assert follower.look() == upto(21)
    assert (
        "up to version 4: rows that were counted have been changed"
        in follower.doubts[f"{path} (changed rows)"]
    )
    # A backfill, a restore, and a nightly batch that overlaps the last.
    append(path, [record(number) | {"y_pred": 3.0} for number in (10, 11, 21)])
    DeltaTable(path).restore(0)
    append(path, table(range(18, 25)), mode="overwrite")
    assert follower.look() == upto(25)
    assert 0 not in follower.predicted and 3.0 in follower.predicted


@pytest.mark.parametrize("first", [0, 6])
def test_a_mass_delete_is_remembered_by_its_times_and_its_sum(path, monkeypatch, first):
    monkeypatch.setattr(account, "MAX_REMOVED_ROWS", 10)
    append(path, table(range(5, 1000)))
    follower = Follower(path)
    follower.look()
    DeltaTable(path).delete()
    follower.look()
    append(path, table(range(first, 1005)))
    assert follower.look() == list(range(min(first, 5), 1005))
    assert sum(map(len, follower.positions.values())) < 2000
    assert bool(follower.doubts) == (first > 5)


def batch(numbers, **fields):
    """Rows of one date, whose values do not repeat."""
    return [{"id": n, "ts": START_S, "y_true": float(n), "y_pred": n + 0.5} | fields for n in numbers]


def delete_and_append(path, predicate, rows):
    DeltaTable(path).delete(predicate)
    append(path, rows)


def test_deleted_rows_may_come_back_within_the_hour_and_old_ones_need_not(path, monkeypatch):
    append(path, table(range(20)))
    follower = Follower(path)
    follower.look()
    DeltaTable(path).delete("y_true < 3 OR y_true > 17")
    follower.look()
    assert not follower.doubts
    assert [text.removeprefix(str(path)) for text in follower.last.notices.values()] == [
        " has had 3 old rows deleted, which still count",
        " has had 2 recent rows deleted, which still count",
    ]
    monkeypatch.setattr(following, "RERUN_S", 0)
    follower.restart()
    follower.look()
    assert follower.doubts.pop(f"{path} (changed rows)")
    append(path, table([20]))
    assert follower.look() == upto(21) and not follower.doubts
    # It may be a new row that happens to equal the deleted one.
    append(path, table([19]))
    assert follower.look() == upto(21) and follower.doubts


@slow
def test_a_finite_run_fails_once_with_a_doubt_after_its_results(path, state):
    append(path, table(range(10)))
    score(state, path, time="ts")
    DeltaTable(path).update({"y_pred": "0", "ts": "ts + 60"}, predicate="y_true = 0")
    append(path, table([10]))
    done = r2stream("run", path, "--time", "ts", "--state", state, status=2)
    assert "start a new state file" in done.stderr.splitlines()[-1]
    assert [row["n"] for row in done.results] == [11]
    assert score(state, path, time="ts")[0][None][0] == 11


@pytest.mark.parametrize("id_of", [int, lambda number: bytes([255, number])])
def test_a_merges_key_tells_its_inserts_from_its_updates(path, id_of):
    def keyed(ids, rows):
        return [row | {"id": id_of(number)} for number, row in zip(ids, rows, strict=True)]

    append(path, keyed(range(10), batch(range(8)) + batch([8, 9], y_true=None)))
    follower = Follower(path)
    follower.look()
    rows = keyed(range(8, 15), batch(range(8, 15))) + keyed(range(3), batch(range(100, 103)))
    merger = DeltaTable(path).merge(pa.Table.from_pylist(rows), "t.id = s.id", "s", "t")
    merger = merger.when_matched_update_all().when_not_matched_insert_all()
    merger.when_not_matched_by_source_delete().execute()
    follower.look()
    assert sorted(y for y in follower.counted if y == y) == upto(15)
    assert follower.doubts


@pytest.mark.parametrize(
    ("predicate", "key"),
    [
        ("t.id = s.order_id AND s.day = t.day AND t.ts = 5", ("day", "id")),
        ('["((id#3889L = id#3894L) AND (day#1 <=> day#2) AND (ts#7 = 5))"]', ("day", "id")),
        ("t.id = s.id OR t.day = s.day", ()),
        ("t.ts = s.day", ()),
    ],
)
def test_the_key_of_a_merge_in_the_log(predicate, key):
    info = {"operation": "MERGE", "operationParameters": {"predicate": predicate}}
    assert merge_key(info, ["id", "day", "ts"]) == key


@pytest.mark.parametrize("rolls", [False, True])
def test_an_upsert_of_the_newest_forecasts_counts_if_the_table_is_said_to_roll(path, rolls):
    append(path, batch(range(10)))
    follower = Follower(path, rolling_table=rolls)
    follower.look()
    rows = [row | {"id": row["id"] - 10} for row in batch(range(10, 25), ts=START_S + 1)]
    merge(path, pa.Table.from_pylist(rows), "id")
    assert follower.look() == (upto(25) if rolls else upto(10) + list(range(20, 25)))
    assert bool(follower.doubts) != rolls


def test_a_rerun_with_other_values_or_other_times_counts_once(path):
    append(path, table(range(10)))
    follower = Follower(path)
    follower.look()
    append(path, [record(n) | {"ts": START_S + 3600 + n} for n in range(10)], mode="overwrite")
    assert follower.look() == upto(10)
    delete_and_append(
        path, None, [{"ts": START_S + 3600 + n, "y_true": n + 50, "y_pred": 0.5} for n in range(10)]
    )
    assert follower.look() == upto(10)
    assert follower.doubts


@pytest.mark.parametrize("is_emptied", [False, True])
@pytest.mark.parametrize(("rewrites", "pairs"), [(None, 30), ("add", 30), ("replace", 25)])
def test_a_table_of_only_the_latest_labels_loses_none(
    path, tmp_path, state, monkeypatch, is_emptied, rewrites, pairs
):
    monkeypatch.setattr(following, "RERUN_S", 0)
    append(tmp_path / "p", batch(range(30)))
    append(path, batch(range(5)))
    settings = {"labels": [path], "id": "id", "label_rewrites": rewrites}
    score(state, tmp_path / "p", **settings)
    if is_emptied:
        DeltaTable(path).delete()
    append(path, batch(range(5, 30)), mode="overwrite")
    if rewrites is None:
        with pytest.raises(InputError, match="5 labels were dropped"):
            score(state, tmp_path / "p", **settings)
    assert score(state, tmp_path / "p", **settings)[0][None][0] == pairs


@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        ("day < '2026-12-01'", True),
        ("ts <= CAST('2026-12-01T00:00:00' AS timestamp) AND city = 'a > b or c'", True),
        ('["(ts#12 < 2026-12-01 00:00:00)"]', True),
        ('["(day#3 < date_sub(current_date(), 30))"]', True),
        ("day < 20261201", True),
        ("ts < 1767225600000", True),
        ("y_true < 0", False),
        ("day = '2026-12-01'", False),
        ("day >= '2026-11-30' AND day < '2026-12-01'", False),
        ("day < '2026-12-01' OR id = 5", False),
        ("note = '< 2026-12-01'", False),
    ],
)
def test_retention_in_the_log(predicate, expected):
    assert is_retention({"operation": "DELETE", "operationParameters": {"predicate": predicate}}) == expected


def test_retention_of_part_of_a_table_takes_no_label_back_and_is_no_doubt(path, state):
    append(path, batch(range(40)))
    settings = {"labels": [path], "id": "id", "time": "ts"}
    before = score(state, path, **settings)[0]
    DeltaTable(path).delete(f"ts < {START_S + 30} AND id % 2 = 1")
    append(path, batch([40], y_true=None))
    assert len(pa.table(DeltaTable(path).scan())) < 41 and score(state, path, **settings)[0] == before


def test_labels_that_are_loaded_again_in_two_commits_are_no_doubt(path, tmp_path, state, monkeypatch):
    monkeypatch.setattr(following, "RERUN_S", 0)
    append(tmp_path / "p", batch(range(30)))
    append(path, batch(range(20)))
    score(state, tmp_path / "p", labels=[path], id="id")
    append(path, batch(range(5)), mode="overwrite")
    append(path, batch(range(5, 30)))
    assert score(state, tmp_path / "p", labels=[path], id="id")[0][None][0] == 30


def test_an_edit_of_an_ids_older_label_leaves_its_newest_standing(path, tmp_path, state):
    append(tmp_path / "p", [{"id": number, "y_pred": 1.0} for number in range(9)])
    append(
        path, [{"id": n, "at": START_S + late, "y_true": n * late + 0.0} for n in range(9) for late in (1, 2)]
    )
    run = partial(score, state, tmp_path / "p", labels=[path], id="id", label_time="at")
    run()
    DeltaTable(path).update({"y_true": "y_true + 50"}, predicate=f'"at" = {START_S + 1}')
    assert_score(run()[0][None], [(2 * number, 1) for number in range(9)])


def test_labels_whose_order_was_vacuumed_are_a_doubt(path, tmp_path, state):
    append(tmp_path / "p", batch(range(9)))
    append(path, batch(range(9)))
    score(state, tmp_path / "p", labels=[path], id="id")
    append(path, batch(range(9), y_true=5.0))
    vacuum(path)
    with pytest.raises(InputError, match="order of an id's several labels"):
        score(state, tmp_path / "p", labels=[path], id="id")


def test_undoing_a_backfill_is_no_retention(path):
    append(path, table(range(10, 200)))
    append(path, table(range(10)))
    follower = Follower(path)
    follower.look()
    DeltaTable(path).restore(0)
    follower.look()
    assert follower.doubts


def test_a_true_value_that_is_filled_in_later_counts_then(path):
    append(path, [record(number) | {"y_true": number if number < 5 else None} for number in range(10)])
    follower = Follower(path)
    follower.look()
    DeltaTable(path).update(
        {"y_true": f"ts - {START_S}", "y_pred": "y_pred + 1"}, predicate=f"ts < {START_S + 8}"
    )
    follower.look()
    assert sorted(y for y in follower.counted if y == y) == upto(8)


@pytest.mark.parametrize("loses", ["files", "log", "table"])
def test_history_that_has_gone_is_bridged_only_on_evidence(path, loses, monkeypatch):
    def write_unseen(numbers):
        if loses == "table":
            shutil.rmtree(path)
        append(path, table(numbers[:1]))
        append(path, table(numbers[1:])).create_checkpoint()
        if loses == "files":
            vacuum(path)
        for commit in sorted(path.glob("_delta_log/*.json"))[:-1] if loses == "log" else ():
            commit.unlink()

    append(path, table(range(10, 20)))
    follower = Follower(path)
    follower.look()
    write_unseen(range(20, 30))
    assert follower.look() == list(range(10, 30)) and not follower.troubles
    assert bool(follower.doubts) == (loses == "table")
    write_unseen([30, 5])
    assert follower.look() == list(range(10, 30)) and follower.last.backlog
    assert "new rows cannot be told from counted ones" in follower.troubles[str(path)]


def test_an_update_that_was_vacuumed_unseen_is_a_doubt(path):
    append(path, table(range(10)))
    follower = Follower(path)
    follower.look()
    append(path, table([10])).update({"y_pred": "0"}, predicate="y_true = 4")
    vacuum(path)
    assert follower.look() == upto(11) and list(follower.doubts) == [f"{path} (lost history)"]


def test_deletes_that_were_vacuumed_unseen(path, state):
    rows = [record(number) | {"id": number} for number in range(30)]
    append(path, rows[:20])
    follower, settings = Follower(path), {"labels": [path], "id": "id"}
    follower.look()
    score(state, path, **settings)
    DeltaTable(path).delete("id < 3")
    vacuum(path)
    append(path, rows[20:])
    assert follower.look() == upto(30) and list(follower.doubts) == [f"{path} (lost history)"]
    with pytest.raises(InputError, match="vacuumed unseen"):
        score(state, path, **settings)
    found, _ = score(state, path, **settings)
    assert_score(found[None], [(row["y_true"], row["y_pred"]) for row in rows[3:]])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 6))])
def test_labels_follow_the_table_through_any_changes(path, tmp_path, state, seed):
    """The oracle is deltalake's own reading of the table: each id's newest row that has a value."""
    rng, clock, timed = random.Random(seed), iter(range(START_S, 2 * START_S)), seed % 2 == 0
    predicted = {f"o{number}": rng.uniform(0, 50) for number in range(40)}
    append(tmp_path / "p", [{"id": id_, "ts": START_S, "y_pred": p} for id_, p in predicted.items()])

    def labels(ids):
        return pa.Table.from_pylist(
            [{"id": id_, "at": next(clock), "y_true": rng.uniform(0, 50)} for id_ in ids]
        )

    def some():
        return rng.sample(sorted(predicted), 6)

    def replace_some():
        DeltaTable(path).delete(f"id IN {tuple(ids := some())}")
        append(path, labels(ids))

    def restate_and_drop_one_side():
        append(path, rows := labels(some()))
        side = rng.choice(["<", ">="])
        DeltaTable(path).delete(f'id IN {tuple(rows["id"].to_pylist())} AND "at" {side} {rows["at"][0]}')

    changes = [
        lambda: merge(path, labels(some()), "id"),
        lambda: DeltaTable(path).update(
            {"y_true": "y_true + 1", "at": '"at" - 5'}, predicate=f"id IN {tuple(some())}"
        ),
        lambda: DeltaTable(path).update({"y_true": "NULL"}, predicate=f"id IN {tuple(some()[:2])}"),
        lambda: DeltaTable(path).delete(f"id IN {tuple(some())}"),
        lambda: DeltaTable(path).optimize.compact(),
        lambda: append(path, labels(rng.sample(sorted(predicted), 30)), mode="overwrite"),
        replace_some,
        restate_and_drop_one_side,
    ]
    append(path, labels(sorted(predicted)[:30]))
    settings = {"id": "id", "time": "ts", "label_time": "at" if timed else None, "label_rewrites": "replace"}
    for change in [lambda: None, *rng.sample(changes, len(changes))]:
        change()
        found, _ = score(state, tmp_path / "p", labels=[path], **settings)
        rows = sorted(pa.table(DeltaTable(path).scan()).to_pylist(), key=lambda row: row["at"])
        standing = {row["id"]: row["y_true"] for row in rows if row["y_true"] is not None}
        assert_score(found[None], [(y, predicted[id_]) for id_, y in standing.items()])


@pytest.mark.parametrize(("rewrites", "pairs"), [("replace", 3), ("add", 6)])
def test_only_what_changed_is_a_correction(path, tmp_path, state, rewrites, pairs):
    append(tmp_path / "p", [{"id": number, "y_pred": [1.0, 2.0]} for number in range(3)])
    append(path, [{"id": number, "y_true": [3.0, number], "note": ""} for number in range(3)])
    settings = {"labels": [path], "id": "id", "outputs": "rows", "label_rewrites": rewrites}
    score(state, tmp_path / "p", **settings)
    DeltaTable(path).update({"note": "'seen'"})
    rows = [{"id": 0, "y_true": [3.0, 9.0], "note": ""}, {"id": 1, "y_true": [3.0], "note": ""}]
    append(path, rows, mode="overwrite")
    found, tally = score(state, tmp_path / "p", **settings)
    assert found[None][0] == pairs and tally["labels.corrections"] == 1


@pytest.mark.parametrize("first", [0, 5])
def test_sparks_deletion_vectors_and_mapped_columns(tmp_path, state, first):
    with tarfile.open(ROOT / "tests/connectors/delta/spark_delta.tar.gz") as archive:
        archive.extractall(tmp_path)
    versions, path = json.loads((tmp_path / "versions.json").read_text()), tmp_path / "table"
    commits = {each: each.read_bytes() for each in sorted(path.glob("_delta_log/*.json"))}
    for each in list(commits)[first + 2 :]:
        each.unlink()
    settings = {"y_true": "outcome.paid", "time": "ts", "by": "model", "timezone": "Asia/Tokyo"}
    for version, (commit, text) in list(enumerate(commits.items()))[first + 1 :]:
        commit.write_bytes(text)
        with suppress(InputError):  # The predictions change too.
            score(state, path, labels=[path], id="id", **settings)
        joined, _ = score(state, path, labels=[path], id="id", **settings)
        for model, found in joined.items():
            assert_score(found, [(y, p) for _, own, y, p in versions[version] if own == model])
    plain, _ = score(tmp_path / "plain.db", path, **settings)
    assert_score(plain["m 0"], [(y, p) for _, model, y, p in versions[-1] if model == "m 0"])
    assert len(joined) == 2


@slow
def test_partitions_of_any_type_and_a_column_that_is_added(path):
    at = datetime(2026, 1, 2, 3, 4, tzinfo=UTC)
    rows = [
        record(n) | {"ts": at, "day": date(2026, 1, 2), "m": m} for n, m in enumerate(["a b", "x/%y", None])
    ]
    append(path, rows, partition_by=["m", "day", "ts"])
    flags = ["--time", "ts", "--by", "m", "--by", "day", "--window", "1m", "--state", path.parent / "s.db"]
    r2stream("run", path, *flags)
    append(path, [row | {"new": 1} for row in rows], schema_mode="merge")
    results = r2stream("run", path, *flags).results
    assert {(row["m"], row["day"], row["window_start"], row["n"]) for row in results} == {
        (row["m"], "2026-01-02", "2026-01-02T03:04:00Z", 2) for row in rows
    }
    assert [row["n"] for row in r2stream("run", path, "--where", "new=1").results] == [3]
    assert r2stream("peek", path).results[0]["place"].endswith(".parquet row 1")


def test_prints_are_by_value():
    nested = [
        {"a": [1.5, None], "b": [("k", "v")]},
        None,
        {"a": [], "b": None},
        {"a": [None, 1.5], "b": [("k", "v")]},
    ]

    def of(values, number):
        kind = pa.struct({"a": pa.list_(number), "b": pa.map_(pa.string(), pa.string())})
        return prints.of_column(pa.array([nested[0], *values], kind)[1:]).tolist()

    assert of(nested, pa.float32()) == of(nested[::-1], pa.float64())[::-1]
    assert len(set(of(nested, pa.float32()))) == len(nested)


def test_what_cannot_be_read_is_named(path, monkeypatch):
    monkeypatch.setattr(following, "_RETRY_S", 0)
    append(path, table(range(5)))
    with pytest.raises(InputError, match=r'no field "when" in .*a table; it has: ts, y_true, y_pred'):
        Follower(path, time="when").look()
    follower = Follower(path)
    follower.look()
    (file,) = set(append(path, table(range(5, 9))).file_uris()) - set(DeltaTable(path, 0).file_uris())
    (file,) = path.glob(file.rpartition("/")[2])
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    assert follower.look() == upto(5) and f"cannot read {file}" in follower.troubles[str(path)]
    file.write_bytes(whole)
    assert follower.look() == upto(9) and not follower.troubles
    file.unlink()
    with pytest.raises(InputError, match="lacks a file that its log names"):
        Follower(path, follow=False).look()
    protocol = {
        "minReaderVersion": 3,
        "minWriterVersion": 7,
        "readerFeatures": ["warp"],
        "writerFeatures": ["warp"],
    }
    (path / f"_delta_log/{2:020}.json").write_text(json.dumps({"protocol": protocol}))
    follower.look()
    assert "warp" in follower.troubles[str(path)]


def test_a_missing_extra_is_one_line(path):
    append(path, table(range(5)))
    code = "import sys; sys.modules['deltalake'] = None; from r2stream import cli; cli.main()"
    said = r2stream("run", path, program=(sys.executable, "-c", code), status=2).stderr
    assert said.endswith("Install the extra: r2stream[delta]\n") and said.count("\n") == 1


def test_in_a_store_a_poll_is_two_requests_and_an_outage_loses_nothing(prefix, s3, monkeypatch):
    monkeypatch.setattr("r2stream_connectors.files.rounds.SETTLE_S", -1)
    for module in ("storage", "table"):
        monkeypatch.setattr(f"r2stream_connectors.delta.{module}.WHOLE_BYTES", 10_000)
    url, options = f"{prefix.url}/t", {"storage_options": prefix.direct}
    follower = Follower(url)
    assert follower.look() == []
    append(url, table(range(5000)), **options)
    # Only deltalake lists the log.
    prefix.link.fault = lambda request: (
        "_delta_log" in request
        and "max-keys=1&" not in request
        and "GET" in request
        and (403, "SignatureDoesNotMatch")
    )
    assert follower.look() == []
    assert "SignatureDoesNotMatch" in follower.troubles[url] and s3.key not in follower.troubles[url]
    prefix.link.fault = lambda _: None
    assert follower.look() == upto(5000) and not follower.troubles
    append(url, table(range(5000, 5010)), **options).optimize.compact()
    prefix.link.is_cut = True
    assert follower.look() == upto(5000) and follower.troubles and follower.last.backlog
    prefix.link.is_cut = False
    assert follower.look() == follower.look() == upto(5010)
    prefix.link.requests.clear()
    follower.look()
    assert len(prefix.link.requests) == 2
