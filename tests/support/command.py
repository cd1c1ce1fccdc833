"""The installed command, run as users run it."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

from r2stream.store.database import Database

COMMAND = str(Path(sys.executable).with_name("r2stream"))
ROOT = Path(__file__).parents[2]
_EXAMPLE_FLAGS = "--time ts --by city --window 1d --step 6h"
EXAMPLE_JOB = ["run", ROOT / "examples/deliveries.csv", *_EXAMPLE_FLAGS.split()]


def spilling(rows):
    """A `program` that is the command, but whose join moves so many rows to disk at a time."""
    code = f"from r2stream import cli; from r2stream.join import kept; kept.SPILL_ROWS = {rows}; cli.main()"
    return sys.executable, "-c", code


def r2stream(*arguments, status=0, stdin=b"", env=None, program=(COMMAND,), **options):
    done = subprocess.run(
        [*program, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        timeout=200,
        env=os.environ | (env or {}),
        **options,
    )
    done.stderr = done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    done.results = [json.loads(line) for line in done.stdout.splitlines()]
    return done


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.03)
    return found


def checkpoint(state):
    with closing(Database(state, write=False)) as database:
        return database.load()


def counts(state):
    """Empty until the first commit."""
    from r2stream import StateError

    try:
        return checkpoint(state).counts.named()
    except StateError:
        return {}


def write_lines(path, records, mode="w"):
    with open(path, mode) as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return path


class Running:
    """The command in the background, with its output collected as it comes."""

    def __init__(self, *arguments, env=None, program=(COMMAND,)):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(
            [*program, *map(str, arguments)], env=os.environ | (env or {}), **pipes
        )
        self._out, self._errors = [], []
        self._readers = [
            threading.Thread(
                target=lambda pipe=pipe, lines=lines: [lines.append(line) for line in pipe], daemon=True
            )
            for pipe, lines in ((self.process.stdout, self._out), (self.process.stderr, self._errors))
        ]
        for reader in self._readers:
            reader.start()

    @property
    def results(self):
        return [json.loads(line) for line in self._out[:] if line.endswith(b"\n")]

    @property
    def stderr(self):
        return b"".join(self._errors).decode()

    def until(self, condition, seconds=60):
        def check():
            found = condition()
            assert found or self.process.poll() is None, self.stderr
            return found

        return eventually(check, seconds)

    def url(self):
        """The dashboard's, once it is served."""
        return self.until(lambda: re.search(r"http://\S+", self.stderr))[0]

    def wait(self):
        status = self.process.wait(60)
        for reader in self._readers:
            reader.join()
        assert "Traceback" not in self.stderr, self.stderr
        return status

    def terminate(self):
        self.process.terminate()
        assert self.wait() == 0, self.stderr

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.process.kill()
        self.process.wait()
        if failure:
            print(self.stderr)
