"""Compiled kernels are cached on disk, and never outlive the source that went into them."""

import subprocess
import sys

import pytest

FILES = {
    "__init__.py": "",
    "sizes.py": "FACTOR = 2\n",
    "unrelated.py": "OTHER = 1\n",
    "helpers.py": """from r2stream.jit import inline
from trial.sizes import FACTOR
@inline
def scaled(value):
    return value * FACTOR + 0
""",
    "kernels.py": """from r2stream.jit import kernel
from trial import helpers
@kernel
def work(value: int) -> int:
    return helpers.scaled(value)
""",
}
PROGRAM = (
    "import logging, trial.unrelated, trial.kernels as k; logging.basicConfig(level=20); print(k.work(10))"
)


@pytest.mark.parametrize(
    ("name", "old", "new", "result"),
    [("helpers.py", "+ 0", "+ 100", 120), ("sizes.py", "2", "30", 300), ("unrelated.py", "1", "22", 20)],
)
def test_an_edit_recompiles_just_the_kernels_that_it_reaches(tmp_path, name, old, new, result):
    def run():
        done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, check=True)
        return int(done.stdout), b"compiling kernels" in done.stderr

    (package := tmp_path / "trial").mkdir()
    for file, text in FILES.items():
        (package / file).write_text(text)
    assert run() == (20, True)
    (package / name).write_text(FILES[name].replace(old, new))
    assert run() == (result, result != 20)
