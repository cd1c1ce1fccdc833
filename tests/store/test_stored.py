"""What each released format wrote must keep opening. `stored/N` is format N, and is never rewritten."""

import gzip
import json
import math

import pytest

from r2stream import DecayedR2, OnlineR2, RollingR2
from r2stream.stats.figures import FIGURES
from tests.support.command import COMMAND, ROOT, counts, r2stream, spilling, write_lines
from tests.support.oracle import assert_windows, windows_of

FOLDERS = sorted((ROOT / "tests/stored").iterdir())
ACCUMULATORS = {
    "online": lambda: OnlineR2(n_features=2),
    "rolling_size": lambda: RollingR2(30),
    "rolling_period": lambda: RollingR2(period="6m"),
    "decayed_rows": lambda: DecayedR2(25),
    "decayed_time": lambda: DecayedR2("3m"),
}


def rows_of(folder):
    return [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("program", [(COMMAND,), spilling(16)], ids=["in memory", "on disk"])
def test_a_state_file_resumes_whole(folder, tmp_path, state, program):
    """It has read the predictions of the first 40 rows, and the labels of the last 40."""
    rows = rows_of(folder)
    state.write_bytes(gzip.decompress((folder / "state.db.gz").read_bytes()))
    assert sum(result["n"] for result in r2stream("query", state).results) == 20
    predictions = write_lines(tmp_path / "predictions.jsonl", rows)
    labels = write_lines(tmp_path / "labels.jsonl", rows[20:] + rows[:20])
    flags = ["--id", "id", "--time", "ts", "--label-time", "ts", "--by", "model", "--alert", "r2<0.5"]
    done = r2stream("run", predictions, "--labels", labels, *flags, "--state", state, program=program)
    assert_windows(done.results, windows_of(rows, 300, 60))
    assert counts(state)["predictions.read"] == counts(state)["labels.read"] == 60


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ACCUMULATORS)
def test_an_accumulator_goes_on_from_its_first_40_rows(folder, name):
    fresh = ACCUMULATORS[name]()
    loaded = type(fresh).from_bytes((folder / f"{name}.bin").read_bytes())
    for number, row in enumerate(rows_of(folder)):
        for accumulator in [fresh] if number < 40 else [fresh, loaded]:
            accumulator.update(row["y_true"], row["y_pred"], t=row["ts"])
    # Only a rolling one has its rows, and so the sums that format 1 lacks.
    lacking = () if name.startswith("rolling") else ("wape", "mape")
    assert all(math.isnan(getattr(loaded.report(), field)) for field in lacking)
    for field in {"n", *FIGURES} - set(lacking):
        # Format 1 did not keep the stretches that may widen the interval.
        rel = 0.03 if field in ("r2_low", "r2_high") else 1e-10
        expected = pytest.approx(getattr(fresh.report(), field), rel=rel, nan_ok=True)
        assert getattr(loaded.report(), field) == expected, field
