"""The fuzzers, each in a process whose kernels check their bounds."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.command import ROOT

pytestmark = pytest.mark.slow
ROUNDS = {
    "avro_messages": 5000,
    "protobuf_messages": 3000,
    "record_batches": 5000,
    "field_paths": 4000,
    "durations": 20_000,
    "accumulators": 4000,
    "state_files": 300,
    "text_files": 4000,
}


def checked_python(*arguments):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.parametrize("name", ROUNDS)
def test_damaged_input_is_read_or_refused(name):
    done = checked_python("-m", "tests.support.fuzzers", name, str(ROUNDS[name]), "0")
    assert done.returncode == 0, done.stderr[-3000:]
    # Input that is always refused, or never, has tested little.
    assert min(json.loads(done.stdout).get(outcome, 0) for outcome in ("read", "refused")) > ROUNDS[name] / 50


def test_a_read_out_of_bounds_would_be_noticed():
    program = """
import numpy as np
from r2stream.text.buffers import gather_text
gather_text(np.zeros(4, np.uint8), np.array([0]), np.array([5]))
"""
    assert "IndexError" in checked_python("-c", program).stderr
