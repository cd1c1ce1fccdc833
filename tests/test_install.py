"""The product as others install it: away from the checkout, and without the development packages."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.command import EXAMPLE_JOB, ROOT, r2stream
from tests.support.needs import need

pytestmark = pytest.mark.slow


def uv(*arguments):
    command = [need(shutil.which("uv", path=Path(sys.executable).parent), "uv"), "--quiet", *arguments]
    subprocess.run(command, check=True)


def as_wheel(folder):
    uv("build", "--wheel", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def as_git_url(folder):
    """A new repository, since the checkout may have uncommitted work, or no history."""
    for name in ("r2stream", "connectors"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "core.hooksPath=/dev/null",
    ]
    for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        subprocess.run([*git, *step], cwd=folder, check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


def forbid_caching(packages):
    """Permissions do not bind root, but nobody can make a folder where a file has its name."""
    for package in packages.glob("r2stream*/**/__init__.py"):
        shutil.rmtree(package.with_name("__pycache__"), ignore_errors=True)
        package.with_name("__pycache__").touch()


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_the_main_job_and_the_dashboard(tmp_path, package):
    uv("venv", "--python", sys.executable, tmp_path / "venv")
    uv("pip", "install", "--python", tmp_path / "venv", package(tmp_path / "source"))
    packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    assert not (packages / "connectors").exists()
    forbid_caching(packages)
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home")}
    options = {"cwd": tmp_path, "env": environment}
    command = tmp_path / "venv/bin/r2stream"
    done = subprocess.run(
        [command, *EXAMPLE_JOB, "--state", "state.db"], capture_output=True, check=True, **options
    )
    assert done.stdout == r2stream(*EXAMPLE_JOB, "--state", tmp_path / "own.db").stdout
    assert list(tmp_path.glob("home/**/*.nbi")), "kernels were not cached"
    with subprocess.Popen(
        [command, "serve", "state.db", "--serve", "0"], stderr=subprocess.PIPE, text=True, **options
    ) as server:
        try:
            url = re.search(r"http://\S+", server.stderr.readline())[0]
            for path in ("", "plotly.js", "static/main.js", "api/series", "api/explain", "metrics"):
                assert httpx.get(url + path, trust_env=False, timeout=60).raise_for_status().content
        finally:
            server.terminate()
    assert server.returncode == 0
