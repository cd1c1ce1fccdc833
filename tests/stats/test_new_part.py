"""A figure with sums of its own takes one new file, here in a copy of the package."""

import gzip
import json
import shutil
import subprocess
import sys

import pytest

from r2stream.stats.state import STATE_FLOATS
from tests.support.command import ROOT

WAPE = f"""
from r2stream.jit import inline
from r2stream.stats.part import Part, plain, weighted
from r2stream.stats.values import is_usable, row_at

@inline
def _set_block(s, rows, is_plain):
    s.trial_y_rows = s.n
    for row in range(len(rows.y)):
        y, p, w = row_at(rows, row)
        s.trial_y += w * abs(y) if is_usable(y, p, w) else 0.0

@inline
def _read(s, out, n_features):
    if s.trial_y_rows == s.n and s.trial_y > 0.0:
        out.trial_wape = s.abs_e / s.trial_y

FIELDS = plain("trial_y_rows") + weighted("trial_y")
PART = Part({STATE_FLOATS}, FIELDS, _read, figures=["trial_wape"], set_block=_set_block)
"""
PROGRAM = """
import json, pathlib, sys
from r2stream import DecayedR2, Monitor, OnlineR2
from r2stream.alerts.rules import Threshold
y, p = [1, -2, 4, float("nan"), 7], [2, -2, 3, 1, 9]
plain, faded = OnlineR2(), DecayedR2(1)
old = OnlineR2.from_bytes(pathlib.Path(sys.argv[1]).read_bytes())
for accumulator in (plain, faded, old):
    for pair in zip(y, p):
        accumulator.update(*pair)
        accumulator.get()
with Monitor("ts", "5s", "1s", state="new.db", time_format="s") as monitor:
    monitor.update({"ts": [0, 1, 2, 3, 4], "y_true": y, "y_pred": p})
    stored = monitor.query("5s")["trial_wape"][-1].as_py()
reports = [each.report() for each in (OnlineR2.from_bytes(plain.to_bytes()), faded, old)]
print(json.dumps([stored, *(report.trial_wape for report in reports), Threshold.parse("trial_wape>0.2").line]))
"""


@pytest.mark.slow
def test_one_file_gives_a_figure_everywhere(tmp_path):
    def run(*arguments):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return [json.loads(line) for line in done.stdout.splitlines()]

    shutil.copytree(ROOT / "r2stream", tmp_path / "r2stream")
    (tmp_path / "r2stream/stats/parts/trial.py").write_text(WAPE)
    faded = (1 / 16 + 1 / 4 + 2) / (1 / 16 + 2 / 8 + 4 / 4 + 7)
    (found,) = run("-c", PROGRAM, ROOT / "tests/stored/1/online.bin")
    assert found == pytest.approx([4 / 14, 4 / 14, faded, float("nan"), 0.2], nan_ok=True)
    (tmp_path / "old.db").write_bytes(gzip.decompress((ROOT / "tests/stored/1/state.db.gz").read_bytes()))
    results = run("-m", "r2stream", "query", "old.db")
    assert any(result["r2"] for result in results)
    assert {result["trial_wape"] for result in results} == {None}
