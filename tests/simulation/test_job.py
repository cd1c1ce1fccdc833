"""Seeded worlds, each held to the oracle."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from r2stream.join.pairing import Join
from tests.simulation.promises import Broken
from tests.simulation.simulation import Simulation, simulate

_GROUP = 80
# What any group of seeds must have met, or the worlds have grown too tame to prove anything.
_MET = [
    *(f"crashes at: {step}" for step in ("sql in a write", "just committed", "sink, half sent", "source")),
    *(
        f"predictions.{name}"
        for name in ("paired", "expired", "duplicates", "forgotten", "rejected.malformed")
    ),
    *(
        f"labels.{name}"
        for name in ("orphans", "corrections", "duplicates", "waiting", "withdrawals", "forgotten")
    ),
    "rows.rejected.too_old",
    "spills",
]


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, _GROUP, 2 * _GROUP])
def test_every_row_is_counted_once_and_every_window_is_exact(tmp_path, first):
    tally = Counter()
    for seed in range(first, first + _GROUP):
        for simulation in simulate(seed, tmp_path):
            tally += simulation.tally
    assert [name for name in _MET if not tally[name]] == []


def test_a_seed_gives_the_same_bytes_in_another_process_and_without_a_second_job(tmp_path):
    command = [sys.executable, "-m", "tests.simulation", "--seed", "19"]
    story = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    alone = [Simulation(19, tmp_path), Simulation(-20, tmp_path)]
    for simulation in alone:
        list(simulation.turns())
    assert story.stdout.split()[-2:] == [simulation.digest() for simulation in alone]


def test_a_failing_seed_says_how_to_replay_it(tmp_path, monkeypatch):
    monkeypatch.setattr(Join, "_expire", lambda *_: None)
    with pytest.raises(Broken, match="have not expired") as failure:
        simulate(6, tmp_path)
    assert failure.value.__notes__ == ["Replay it with: .venv/bin/python -m tests.simulation --seed 6"]
