"""The file source, stepped one round at a time, with its positions stored as a state file would."""

import json

import msgspec
import pyarrow as pa

from r2stream.io import load_connector
from r2stream.rows.counts import ROWS
from r2stream.run.job import Job
from r2stream.run.reader import SideReader
from r2stream.settings import Settings
from r2stream_connectors.files import FileOptions
from tests.support.oracle import START_S


def record(number):
    return {"ts": START_S + number, "y_true": number, "y_pred": number % 7 + 100.5}


def jsonl(numbers):
    return "".join(json.dumps(record(number)) + "\n" for number in numbers).encode()


def csv(numbers, header=True):
    rows = ["ts,y_true,y_pred"] * header + [",".join(map(str, record(n).values())) for n in numbers]
    return "".join(row + "\n" for row in rows).encode()


def table(numbers):
    return pa.Table.from_pylist(list(map(record, numbers)))


class _Never:
    def is_set(self):
        return False

    def wait(self, _seconds):
        return False


class Follower:
    """`counted` has the y_true of every row that was read."""

    def __init__(self, *patterns, follow=True, rolling_table=False, **settings):
        """The patterns are all paths, or all in a store."""
        self._patterns, self._follow = list(map(str, patterns)), follow
        self._settings = Settings.of(**{"time": "ts"} | settings)
        self.positions, self.counted, self.predicted, self.troubles = {}, [], [], {}
        self._options, self.doubts = FileOptions(follow=follow, rolling_table=rolling_table), {}
        self.restart()

    def restart(self):
        self._pieces = None

    def _start(self):
        kind = load_connector("source", self._patterns[0])
        reducer, source = Job(self._settings).reducer, kind(self._patterns, self._options)
        stored = {name: msgspec.msgpack.decode(value) for name, value in self.positions.items()}
        return source.read(SideReader(reducer, ROWS, is_timed=False), stored, _Never())

    def look(self, pieces=None):
        """One round, or a whole finite run. With `pieces`, it crashes after committing that many."""
        self._pieces = self._pieces if self._follow and self._pieces else self._start()
        for number, piece in enumerate(self._pieces):
            if number == pieces:
                self.restart()
                break
            for prepared in piece.prepared:
                self.counted += prepared.rows.values.y.tolist()
                self.predicted += prepared.rows.values.p.tolist()
            self.positions |= {name: msgspec.msgpack.encode(value) for name, value in piece.positions.items()}
            self.positions = {name: value for name, value in self.positions.items() if value != b"\xc0"}
            self.doubts |= piece.doubts
            self.troubles, self.last = piece.troubles, piece
            if self._follow and not any(piece.backlog.values()):
                break
        return sorted(self.counted)
