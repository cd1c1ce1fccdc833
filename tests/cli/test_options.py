"""Each option is declared once, by the core or by a connector, and is found from there."""

import inspect
import os
import subprocess
import sys

import pytest

from r2stream import InputError, Monitor, StateError, windowed_r2
from r2stream.settings import Settings
from tests.support.command import r2stream

TICKS = """
from dataclasses import dataclass

from r2stream import io


@dataclass(frozen=True)
class TickOptions(io.Options):
    ticks: int = io.option(4, "How many records to make.", "N", io.Is.PEEKED, type=int)


class TickSource(io.Source):
    def __init__(self, urls, options):
        self._ticks = options.ticks

    def read(self, reader, positions, stop):
        import pyarrow as pa

        first = (positions or {}).get("tick", 0)
        ticks = range(first, self._ticks)
        records = pa.record_batch({"y_true": ticks, "y_pred": [tick + 1 for tick in ticks]})
        batch = io.batch_of(records, reader.wanted, "the clock", first, io.Spelling())
        yield io.Piece(lambda: [batch], positions={"tick": self._ticks})
"""


@pytest.fixture
def installed(tmp_path):
    """The environment of a user who has installed that source, and a broken one."""
    (tmp_path / "ticks.py").write_text(TICKS)
    (about := tmp_path / "ticks-1.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: ticks\nVersion: 1\n")
    (about / "entry_points.txt").write_text(
        "[r2stream.sources]\ntick = ticks:TickSource\ngone = gone:Source\n"
    )
    return {"PYTHONPATH": str(tmp_path)}


def python(code, env):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True, check=True
    ).stdout


def test_a_source_of_one_file_brings_its_own_flag(installed, tmp_path):
    (config := tmp_path / "monitor.toml").write_text('sources = ["tick://"]\nticks = 7\n')
    for words, count in ((["tick://", "--ticks", "5"], 5), (["--config", config], 7)):
        result = r2stream("run", *words, env=installed).results[0]
        assert (result["n"], result["r2"]) == (count, pytest.approx(1 - 12 / (count**2 - 1)))


def test_consume_takes_its_option_and_resumes_it(installed):
    code = """
from r2stream import Monitor
with Monitor() as monitor:
    print([list(monitor.consume("tick://", **given))[-1]["n"][0].as_py() for given in ({}, {"ticks": 9})])
"""
    assert python(code, installed) == "[4, 9]\n"


def test_help_lists_every_connectors_flags_without_heavy_imports(installed):
    code = """
import sys
from r2stream.cli.commands import app
app(["peek", "--help"], standalone_mode=False)
print(sorted({"numba", "numpy", "pyarrow", "kafka"} & sys.modules.keys()))
"""
    shown = python(code, installed)
    assert shown.endswith("\n[]\n")
    assert all(flag in shown for flag in ("--ticks N", "--encoding NAME", "--kafka NAME=VALUE", "--y-true F"))
    assert "--group" not in shown


def test_a_name_that_does_not_apply_is_refused(tmp_path):
    with pytest.raises(InputError, match=r'no argument "retain" here\. There are: y_true, '):
        windowed_r2({"y_true": [1], "y_pred": [1]}, retain="1d")
    with pytest.raises(InputError, match='no argument "also_where"'):
        Monitor(also_where=("a=1",))
    (path := tmp_path / "a.csv").write_text("y_true,y_pred\n1,2\n")
    with Monitor() as monitor, pytest.raises(InputError, match=r'no argument "folow".* follow, '):
        list(monitor.consume(str(path), folow=True))


def test_signatures_list_the_settings():
    of_table, of_monitor = (inspect.signature(each).parameters for each in (windowed_r2, Monitor))
    assert list(of_monitor)[:6] == ["time", "window", "step", "by", "state", "y_true"]
    assert of_monitor["max_segments"].default == 100_000
    lasting = {"name"} | {"state", "retain", "id", "max_delay", "mature_after", "explain_by"}
    lasting |= {"label_id", "label_time", "label_where", "label_delete", "label_rewrites"}
    assert of_monitor.keys() ^ of_table.keys() == lasting | {"data"}


def test_what_a_resume_may_change():
    join = {"time": "ts", "id": "id"}
    stored = Settings.of(**join, window="1h", max_delay="2d", retain="9d").resolved(None).stored()
    resumed = Settings.of(**join, window="2h").resolved(stored)
    assert (resumed.window, resumed.step, resumed.max_delay, resumed.retain) == ("2h", "1h", "2d", None)
    assert Settings.of(**join, max_delay="3d").resolved(stored).max_delay == "3d"
    for before, was in ((stored, "2d"), (stored | {"max_delay": None}, "unset")):
        with pytest.raises(StateError, match=f"--max-delay {was}, which may only rise"):
            Settings.of(**join, max_delay="1d").resolved(before)
    with pytest.raises(StateError, match="made with no --label-time, not --label-time at"):
        Settings.of(**join, label_time="at").resolved(stored, "a.db")
