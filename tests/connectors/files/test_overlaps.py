"""Counted rows that come again under a new name."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.command import r2stream
from tests.support.folders import Follower, table
from tests.support.oracle import START_S


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("parts", [1, 40])
def test_a_compaction_or_a_rerun_is_a_doubt(tmp_path, is_shuffled, parts):
    (hour := tmp_path / "08").mkdir()
    for part in range(3):
        pq.write_table(table(range(1000 * part, 1000 * (part + 1))), hour / f"{part}.parquet")
    follower, numbers = Follower(tmp_path), list(range(500, 2500))
    follower.look()
    random.Random(0).shuffle(numbers if is_shuffled else [])
    for part in range(parts):
        pq.write_table(table(numbers[part::parts]), tmp_path / f"new-{part}.parquet")
    follower.look()
    assert "count twice" in follower.doubts["files (repeated rows)"]


def test_late_rows_copies_and_ratings_that_repeat_are_none(tmp_path):
    rng, follower = random.Random(0), Follower(tmp_path)
    for name, numbers in (("a", range(0, 900, 2)), ("late", range(1, 900, 2)), ("copy", range(0, 900, 2))):
        pq.write_table(table(numbers), tmp_path / f"{name}.parquet")
        follower.look()
    for part in range(5):
        ratings = [
            {"ts": START_S, "y_true": rng.randint(1, 5), "y_pred": rng.randint(1, 5)} for _ in range(200)
        ]
        pq.write_table(pa.Table.from_pylist(ratings), tmp_path / f"{part}.parquet")
        follower.look()
    assert len(follower.counted) == 1900 and not follower.doubts


@pytest.mark.slow
def test_a_scheduled_run_fails_with_it_once(tmp_path, state):
    (logs := tmp_path / "logs").mkdir()
    flags = ("run", logs, "--time", "ts", "--window", "1d", "--state", state)
    pq.write_table(table(range(100)), logs / "a.parquet")
    r2stream(*flags)
    (logs / "a.parquet").unlink()
    pq.write_table(table(range(200)), logs / "b.parquet")
    assert "has rows of" in r2stream(*flags, status=2).stderr
    r2stream(*flags)
