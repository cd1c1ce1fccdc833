"""One world, lived through by one job after another, until its calm has passed."""

import hashlib
from collections import Counter
from contextlib import closing, contextmanager
from random import Random
from unittest.mock import patch

import numpy as np
import pyarrow as pa

from r2stream.io import SinkUnavailable
from r2stream.join import kept
from r2stream.run.delivery import ToSinks
from r2stream.run.job import Job
from r2stream.settings import Settings
from tests.simulation.clock import ScriptedClock
from tests.simulation.crashes import Crash, FusedDatabase
from tests.simulation.folders import FolderSimulation
from tests.simulation.promises import require
from tests.simulation.referee import Referee
from tests.simulation.sinks import ScriptedSink
from tests.simulation.sources import ScriptedSource
from tests.simulation.world import DAY_US, HOUR_US, World

# A crash comes within so many steps of a kind. The rarer kinds get more than their share.
_FUSES = [
    ("", 30),
    ("", 400),
    ("", 400),
    ("sql in a write", 150),
    ("just committed", 8),
    ("sink", 12),
    ("source", 40),
]


def _source(clock, name, side, world):
    def column(field, kind):
        return pa.array([getattr(record, field) for record in side.records], kind)

    columns = {"id": column("id", pa.int64()), "ts": column("time_us", pa.timestamp("us", "UTC"))}
    columns |= {"model": column("segment", pa.string()), "w": column("w", pa.float64())}
    columns |= {"y_true": column("y", pa.float64()), "y_pred": column("p", pa.float64())}
    columns |= {"void": column("is_void", pa.bool_())}
    source = ScriptedSource(
        *(clock, name, columns, [record.arrival_us for record in side.records]),
        lanes=[record.lane for record in side.records],
        mishaps=side.mishaps,
        malformed=[index for index, record in enumerate(side.records) if record.flaw == "malformed"],
        piece_rows=world.piece_rows,
    )
    if world.has_files:  # Every fifth is no file.
        source.file_of = lambda first: (first // 15 + 1000 * len(name)) * bool(first // 15 % 5)
    if side.tells_floor and side.records[-1].time_us:
        source.times_us = np.array([record.time_us or 2**62 for record in side.records])
    return source


class _Delivery(ToSinks):
    def __init__(self, sink, referee):
        super().__init__([sink])
        self.reject = referee.counted


class Simulation:
    def __init__(self, seed, folder, say=lambda *_: None):
        self.world = world = World(seed)
        self._random, self._say = Random(f"lives {seed}"), say
        self.state = folder / f"{seed}.db"
        self._clock = clock = ScriptedClock(world.stops_us, seed=seed, lingers=self._random.random() < 0.25)
        self._sink = ScriptedSink(clock, world.outages)
        self._sources = {name: _source(clock, name, side, world) for name, side in world.sides.items()}
        self._referee = Referee(world, clock, self._sink)
        clock.on_take = self._took
        self._is_over, self._spills = False, 0
        self._whims = Random(f"forgetting {seed}")
        # So few that most rows are on disk, in most worlds.
        self._spill_rows = Random(f"spills {seed}").choice([16, 40, 100, kept.SPILL_ROWS])
        # What it has been through.
        self.tally = Counter()

    def _took(self, source, piece):
        self._say(
            self._clock.true_us, "takes", source.name, dict(piece.positions), "behind:", dict(piece.backlog)
        )
        self._referee.took(source.name, piece)

    def turns(self):
        """Yields after each of the job's turns, so that another simulation can run between them."""
        lives = self._lives()
        with closing(lives):
            while True:
                with patch.object(kept, "SPILL_ROWS", self._spill_rows):
                    if next(lives, "over"):
                        return
                yield

    def _lives(self):
        world, clock = self.world, self._clock
        self._say(world.settings(world.delay_us))
        endings = self._random.randint(2, 9) * world.size
        while not self._is_over:
            endings -= 1
            try:
                yield from self._life(may_end=endings >= 0 and clock.true_us < world.calm_us)
            except Crash as crash:
                self._say(clock.true_us, "crashes at:", crash)
                self.tally.update(["crashes", f"crashes at: {crash}"])
            except SinkUnavailable:
                require(not self._is_continuous, "a continuous run stopped for its sink")
            clock.fuse.mend()
            self._referee.forget_uncommitted()
            windows = self._referee.check_file(self.state, self._sources)
            if clock.true_us < world.calm_us and self._random.random() < 0.3:
                clock.true_us += self._random.randrange((world.calm_us - clock.true_us) // 2 + 1)
        self._referee.check_end(windows)
        self.tally.update(self._referee.oracle.counters())
        self.tally.update(spills=self._spills)
        self.tally.update(worlds=1, days=(clock.true_us - world.start_us) // DAY_US)

    def _life(self, *, may_end):
        world, clock, random = self.world, self._clock, self._random
        ending = random.choices(["crash", "stop", "drain"], [8, 1, 1])[0] if may_end else None
        # At the limit on segments, a finite run is refused.
        self._is_continuous = ending != "drain" or bool(world.max_segments)
        for source in self._sources.values():
            source.continuous = self._is_continuous
        if ending == "crash" or not self._is_continuous:
            kind, most = random.choice(_FUSES)
            clock.fuse.light(random.randint(1, most), kind)
        delay_us = world.raised_delay_us if clock.true_us >= world.raised_at_us else world.delay_us
        self._say(clock.true_us, "starts, to end by", ending, "with a delay of", delay_us)
        with self._job(delay_us) as job, job.feeds(*([each] for each in self._sources.values())) as feeds:
            if random.random() < 0.3:
                job.commit()  # As with --serve.
            delivery = _Delivery(self._sink, self._referee)
            for turn in job.run(feeds, delivery):
                self._say(
                    clock.true_us, "turns:", turn.is_thorough, job.reducer.expired_us, job.checkpoint.horizon
                )
                may_send = self._is_continuous or turn.is_final
                has_sent_all = turn.is_thorough and may_send and not delivery.trouble
                self._referee.turned(job, has_sent_all=has_sent_all, looks_at_sink=random.random() < 0.15)
                self.tally["turns"] += 1
                self._spills = job.checkpoint.join.spills if world.is_join else 0
                if world.has_files and clock.true_us < world.calm_us and self._whims.random() < 0.1:
                    self._forget(job)
                yield
                clock.error_us = world.clock_error_us(clock.true_us)
                if clock.true_us >= world.calm_us:
                    clock.fuse.mend()
                require(clock.true_us < world.stops_us[-1] + HOUR_US, "the job has stopped reading")
                self._is_over = has_sent_all and self._referee.has_read_all
                if self._is_over or (ending == "stop" and random.random() < 0.3):
                    feeds.stop()

    def _forget(self, job):
        """As `r2stream forget --partly` does. It is one transaction, however many rows it spills."""
        files = self._referee.oracle.files
        if not files:
            return
        file, join = self._whims.choice(files[-self._whims.choice([3, 1000]) :]), job.reducer
        self._say(self._clock.true_us, "forgets", file)
        with job.database.transaction(write=True):
            self._referee.forgot(file, is_refused=join.sources.total([file]).first_us < join.expired_us)
            job.take_steps(join.revisions.forget([file]))
            job.commit()
        self.tally["files forgotten"] += 1

    @contextmanager
    def _job(self, delay_us):
        job = None

        def on_commit():
            if job:
                self._referee.committed(job.checkpoint)
            else:
                self._referee.committed_on_opening()

        with closing(FusedDatabase(self.state, self._clock.fuse, on_commit)) as database:
            settings = Settings.of(**self.world.settings(delay_us))
            self._referee.opened(delay_us)
            job = Job(settings, database, browsable=self.world.is_browsable, clock=self._clock)
            yield job

    def digest(self):
        """Of the state file's bytes, and of all that the sink was sent."""
        return hashlib.sha256(self.state.read_bytes() + self._sink.transcript()).hexdigest()


def simulate(seed, folder, say=lambda *_: None):
    """Returns the seed's simulations, finished. One seed in ten reads folders, and one has two jobs take turns."""
    kind = FolderSimulation if seed % 10 == 4 else Simulation
    simulations = [kind(each, folder, say) for each in ([seed, -seed - 1] if seed % 10 == 9 else [seed])]
    running = [simulation.turns() for simulation in simulations]
    try:
        while running:
            running = [turns for turns in running if next(turns, "over") is None]
    except Exception as error:
        error.add_note(f"Replay it with: .venv/bin/python -m tests.simulation --seed {seed}")
        raise
    finally:
        for turns in running:
            turns.close()
    return simulations
