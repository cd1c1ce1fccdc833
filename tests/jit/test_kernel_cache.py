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


def test_cached_kernels_load_without_the_compiler():
    """One array method in a kernel, such as `sum`, brings it in and adds a third to every start."""
    program = """
import sys
from r2stream import DecayedR2, OnlineR2, rolling_r2, windowed_r2
y = [1.0, 2.0, 4.0]
for accumulator in (OnlineR2(), DecayedR2(2)):
    accumulator.update_many(y, y)
    accumulator.merge(accumulator).report()
rolling_r2(y, y, 2)
windowed_r2({"y_true": y, "y_pred": y, "model": [1, 2, 1]}, window=2, step=1, by="model")
print([name for name in ("numba.np.arraymath", "scipy.linalg") if name in sys.modules])
"""
    for _ in range(2):  # The first may have to compile.
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True, text=True)
        if done.stdout == "[]\n":
            break
    assert done.stdout == "[]\n"
