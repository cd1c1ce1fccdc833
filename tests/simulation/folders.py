"""The real file source under the real job, following folders whose logs are rotated and copied between crashes.

No row leaves its folder and all are in order, so there is one right answer however the reading goes.
"""

import gzip
import hashlib
import json
import os
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from r2stream.query.history import opened_history
from r2stream_connectors.files import FileOptions, survey
from r2stream_connectors.files.source import FileSource
from r2stream_connectors.files.volumes import Signature
from tests.simulation import process
from tests.simulation.clock import SECOND_US, ScriptedClock
from tests.simulation.crashes import Crash
from tests.simulation.oracle import Oracle
from tests.simulation.outputs import Upserts, check_state
from tests.simulation.promises import check_expired
from tests.simulation.sinks import ScriptedSink
from tests.simulation.world import DAY_US, GRAIN, HOUR_US, START_US, Record, Side

_DAYS = 8


class _Folder:
    def __init__(self, path, fields, random, write):
        self.path, self._fields, self._random, self._write = path, fields, random, write
        self._kind = random.choice(["jsonl", "csv"])
        self._header = ",".join(fields).encode() + b"\n" if self._kind == "csv" else b""
        self._live, self._others = path / f"app.{self._kind}", []
        # By file: what its writer has yet to add.
        self._unfinished = {}
        self._names = 0
        path.mkdir()
        write(self._live, self._header)

    def _line(self, record):
        values = {"id": record.id, "ts": record.time_us // SECOND_US, "y_true": record.y, "y_pred": record.p}
        values = {name: values[name] for name in self._fields}
        return (json.dumps(values) if self._kind == "jsonl" else ",".join(map(str, values.values()))) + "\n"

    def _new_name(self):
        self._names += 1
        self._others.append(self.path / f"{self._random.choice(['a', 'z'])}-{self._names}.{self._kind}")
        return self._others[-1]

    def finish(self):
        while self._unfinished:
            self._write(*self._unfinished.popitem(), "ab")

    def _write_slowly(self, path, data, cut):
        self._write(path, data[:cut], "ab")
        self._unfinished[path] = data[cut:]

    def append(self, records, *, is_calm):
        self.finish()
        if not is_calm and self._live.stat().st_size > len(self._header):
            chores = [self._rename, self._copytruncate, self._copy, self._compress, self._drop_junk]
            for chore in self._random.sample(chores, self._random.randint(0, 1)):
                chore()
        data = "".join(map(self._line, records)).encode()
        # A CSV's cut line counts after an hour's stillness, as docs/files.md says.
        is_cut = data and not is_calm and self._kind == "jsonl" and self._random.random() < 0.3
        self._write_slowly(self._live, data, len(data) - (self._random.randint(2, 20) if is_cut else 0))

    def _rename(self):
        self._live.rename(self._new_name())
        self._write(self._live, self._header)

    def _copytruncate(self):
        self._write(self._new_name(), self._live.read_bytes())
        self._write(self._live, self._header)

    def _copy(self):
        data = self._random.choice([self._live, *self._others]).read_bytes()
        self._write_slowly(self._new_name(), data, self._random.randint(1, len(data)))

    def _compress(self):
        if self._others:
            old = self._others.pop(self._random.randrange(len(self._others)))
            self._write(old.with_name(f"{old.name}.gz"), gzip.compress(old.read_bytes(), mtime=0))
            old.unlink()

    def _drop_junk(self):
        self._write(self.path / "junk.parquet", b"PAR1" + self._random.randbytes(50))


class FolderSimulation:
    def __init__(self, seed, folder, say=lambda *_: None):
        self._random = random = Random(f"folders {seed}")
        self._say, self.state = say, folder / f"{seed}.db"
        is_join = random.random() < 0.6
        fields = {"rows": ["id", "ts", "y_true", "y_pred"]}
        if is_join:
            fields = {"predictions": ["id", "ts", "y_pred"], "labels": ["id", "ts", "y_true"]}
        self.world = SimpleNamespace(
            is_join=is_join,
            is_browsable=False,
            has_untimed_labels=False,
            delay_us=DAY_US,
            axis="time",
            step_us=6 * HOUR_US,
            length=2,
            sides={name: Side([0]) for name in fields},
        )
        self._settings = {"time": "ts", "window": "12h", "step": "6h"}
        self._settings |= {"id": "id", "label_time": "ts", "max_delay": "1d"} if is_join else {}
        self._calm_us = START_US + _DAYS * DAY_US
        stops_us = [START_US + day * DAY_US for day in range(1, _DAYS + 2)]
        self._clock = ScriptedClock(stops_us, seed=seed, lingers=False)
        self._sink = ScriptedSink(self._clock)
        self._write_stream()
        self._inodes, self._writes, self._written_us = {}, 0, START_US
        self._folders = {
            name: _Folder(folder / f"{seed}-{name}", own, random, self._write) for name, own in fields.items()
        }
        self.tally = Counter()

    def _write_stream(self):
        random, (first, *labels) = self._random, self.world.sides.values()
        for number, hour in enumerate(range(1, 24 * _DAYS, 2)):
            time_us = START_US + hour * HOUR_US
            y, p = (random.randrange(10**5) * GRAIN for _ in range(2))
            first.records.append(Record(time_us, 0, time_us, number, y=y, p=p))
            time_us += random.randint(0, 24) * HOUR_US
            if labels and time_us < self._calm_us and random.random() < 0.9:
                labels[0].records.append(Record(time_us, 0, time_us, number, y=y))
        for side in labels:
            side.records.sort(key=lambda record: record.time_us)

    def _write(self, path, data, mode="wb"):
        is_new = not path.exists()
        if data or mode == "wb":
            with path.open(mode) as file:
                file.write(data)
            self._writes += 1
            os.utime(path, ns=(self._clock.true_us * 1000 - 1000 + self._writes,) * 2)
        if is_new:
            self._inodes[path.stat().st_ino] = self._writes

    def _write_what_is_due(self):
        while self._written_us + DAY_US <= self._clock.true_us:
            from_us, self._written_us = self._written_us, self._written_us + DAY_US
            for name, folder in self._folders.items():
                records = self.world.sides[name].records
                due = [record for record in records if from_us <= record.time_us < self._written_us]
                folder.append(due, is_calm=self._written_us > self._calm_us)

    @contextmanager
    def _scripted_host(self):
        """The connector's clocks, and what the file system would choose at random."""
        clock = self._clock
        scripted = SimpleNamespace(monotonic=clock.steady_s, thread_time=clock.busy_s)
        scripted.time, scripted.time_ns = lambda: clock.true_us / SECOND_US, lambda: clock.true_us * 1000

        def signature(status):
            return Signature(self._inodes[status.st_ino], status.st_size, *[status.st_mtime_ns] * 2)

        with ExitStack() as stack:
            for name, module in list(sys.modules.items()):
                if name.startswith("r2stream_connectors.files") and getattr(module, "time", None) is time:
                    stack.enter_context(patch.object(module, "time", scripted))
            stack.enter_context(patch.object(Signature, "of", signature))
            stack.enter_context(patch.object(survey, "_MIN_BYTES", self._random.choice([0, 2 << 20])))
            yield

    def turns(self):
        clock, random = self._clock, self._random
        self._say(self._settings)
        with self._scripted_host():
            while True:
                self._write_what_is_due()
                if clock.true_us < self._calm_us and self.tally["crashes"] < 6:
                    clock.fuse.light(random.randint(1, 500))
                try:
                    yield from self._life()
                    break
                except Crash as crash:
                    self._say(clock.true_us, "crashes at:", crash)
                    self.tally.update(["crashes", f"crashes at: {crash}"])
                clock.fuse.mend()
                if clock.true_us < self._calm_us - 3 * DAY_US:
                    clock.true_us += random.choice([0, 0, 3]) * DAY_US
        self._check_end()

    def _life(self):
        clock = self._clock
        sources = [
            [FileSource([str(each.path)], FileOptions(follow=True))] for each in self._folders.values()
        ]
        until_us = clock.stops_us[-1] + 20 * SECOND_US
        life = process.turns(
            self.state, clock, self._settings, *sources, sinks=[self._sink], until_us=until_us
        )
        with closing(life):
            for job in life:
                self._say(clock.true_us, "turns:", job.checkpoint.counts.named())
                self.tally["turns"] += 1
                yield
                self._write_what_is_due()
                if clock.true_us >= self._calm_us:
                    clock.fuse.mend()

    def _check_end(self):
        oracle = Oracle(self.world)
        for name, side in self.world.sides.items():
            oracle.count(name, range(len(side.records)), (), self._calm_us)
        with opened_history(self.state) as history:
            if history.join:
                oracle.expire(history.join.horizon_us)
            check_state(history, oracle)
        check_expired(oracle, self._calm_us - 2 * DAY_US)
        Upserts(self._sink).check(oracle, self._clock.true_us)
        self.tally.update({"worlds of folders": 1, "days": _DAYS, **oracle.counters()})

    def digest(self):
        """Of all that the sink was sent. The state file holds the folders' paths."""
        return hashlib.sha256(self._sink.transcript()).hexdigest()
