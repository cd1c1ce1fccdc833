"""Follows a job from outside, keeps the oracle in step with it, and forgets at a crash what was not committed."""

from collections import Counter
from contextlib import closing

from r2stream.query.history import History
from r2stream.store.database import Database
from tests.simulation.oracle import LONG_AGO, Oracle
from tests.simulation.outputs import Upserts, check_counters, check_state
from tests.simulation.promises import NotTooSoon, Reached, check_expired, check_pruned, require


def _lane(name):
    return int(name[name.index("[") + 1 : -1])


class Referee:
    def __init__(self, world, clock, sink):
        self._world, self._clock = world, clock
        self._bounds, self._upserts = NotTooSoon(world), Upserts(sink)
        # All that has happened to the oracle, and how much of that a commit has made safe.
        self._journal, self._committed = [], 0
        self._latest_now_us = LONG_AGO
        self._lanes = {name: {} for name in world.sides}
        for name, side in world.sides.items():
            for index, record in enumerate(side.records):
                self._lanes[name].setdefault(record.lane, []).append(index)
        self.forget_uncommitted()

    @property
    def _now_us(self):
        now_us = self._clock.true_us + self._clock.error_us
        self._latest_now_us = max(self._latest_now_us, now_us)
        return now_us

    def forget_uncommitted(self):
        self.oracle, self._offsets = Oracle(self._world), Counter()
        self._reached = {name: Reached() for name in self._world.sides}
        # By side: the last piece that was counted, in this life of the job.
        self._standing = {}
        del self._journal[self._committed :]
        for step, args in self._journal:
            step(*args)

    def _do(self, step, *args):
        self._journal.append((step, args))
        step(*args)

    def _tell(self, what, value):
        getattr(self.oracle, what)(value)

    def _count(self, side, indices, crowded, now_us, file):
        records = [self._world.sides[side].records[index] for index in indices]
        self.oracle.count(side, indices, crowded, now_us, file)
        self._reached[side].see(records, now_us)
        self._offsets.update((side, record.lane) for record in records)

    def opened(self, delay_us):
        if delay_us != self.oracle.delay_us:
            self._do(self._tell, "raise_delay", delay_us)

    def took(self, side, piece):
        self._taken = (side, piece)
        if not piece.decode:
            self._standing[side] = piece

    def counted(self, rejects):
        """The job has counted the piece that it took last."""
        side, piece = self._taken
        self._standing[side] = piece
        indices = list(map(int, map((batch := piece.decode()[0]).place, range(batch.size))))
        require(not self.oracle.read[side].keys() & indices, "records were read twice")
        causes = [(int(reject.place), reject.cause) for each in rejects for reject in each.spell_out()]
        crowded = {index for index, cause in causes if cause == "too_many_segments"}
        self._bounds.check_crowding(self.oracle, side, set(indices), crowded)
        self._do(self._count, side, indices, crowded, self._now_us, batch.source)
        expected = [(index, cause) for index in sorted(indices) if (cause := self.oracle.read[side][index])]
        require(
            sorted(causes) == expected, f"the wrong {side} were rejected:", sorted(causes), "for", expected
        )

    def forgot(self, file, *, is_refused):
        require(
            is_refused or not self.oracle.has_expired(file), "a file with expired rows would be forgotten"
        )
        self._do(self._tell, "forget", file)

    def committed_on_opening(self):
        self._committed = len(self._journal)

    def committed(self, checkpoint):
        now_us, oracle = self._now_us, self.oracle
        moment = (self._clock.true_us, self._latest_now_us)
        if checkpoint.join and checkpoint.join.horizon_us > max(oracle.expired_us, 0):
            self._bounds.check_expiry(oracle, checkpoint.join.horizon_us, *moment)
            self._do(self._tell, "expire", checkpoint.join.horizon_us)
        if checkpoint.horizon > max(oracle.first_pane, 0):
            self._bounds.check_pruning(oracle, checkpoint.horizon, *moment)
            self._upserts.check(oracle, now_us, starting_before=checkpoint.horizon)
            self._do(self._tell, "prune", checkpoint.horizon)
        self._committed = len(self._journal)

    def _reached_us(self, side):
        if not (piece := self._standing.get(side)):
            return LONG_AGO
        return self._reached[side].at_least_us(map(_lane, piece.backlog), piece.floor_us)

    def turned(self, job, *, has_sent_all, looks_at_sink):
        check_counters(job.checkpoint.counts, self.oracle.counters())
        reached_us = list(map(self._reached_us, self._world.sides))
        check_expired(self.oracle, min(reached_us))
        if has_sent_all:
            check_pruned(self.oracle, reached_us[0])
        if has_sent_all and looks_at_sink:
            self._upserts.check(self.oracle, self._now_us)

    @property
    def has_read_all(self):
        return all(
            self._offsets[name, lane] == len(indices) or lane in side.gone_by(self._clock.true_us)
            for name, side in self._world.sides.items()
            for lane, indices in self._lanes[name].items()
        )

    def check_file(self, state, sources):
        """Between two lives. Returns the file's windows."""
        for side, source in sources.items():
            for name, offset in source.acknowledged.items():
                require(
                    offset <= self._offsets[side, _lane(name)], name, "was told of rows that are not stored"
                )
        if not self._offsets:
            return {}
        with closing(Database(state, write=False)) as database, database.transaction():
            stored = {(name.split(":")[0], _lane(name)): at for name, at in database.load_positions().items()}
            require(stored == self._offsets, "the stored positions are not those of the stored rows:", stored)
            return check_state(History(database), self.oracle)

    def check_end(self, windows):
        world = self._world
        # A window whose predictions were all forgotten is sent as empty, and leaves the file.
        for key in self._upserts.check(self.oracle, self._now_us) & windows.keys():
            is_same = self._upserts.rows[key].get("provisional") == windows[key].get("provisional")
            require(is_same, "the sink and the state file differ on whether this is provisional:", key)
        if world.is_join:
            self._bounds.check_pairs(self.oracle)
        calm_now_us = world.calm_stops_us[0] + world.least_error_us
        timed = [side for side in world.sides.values() if side.records[-1].time_us]
        reached_us = [min(side.calm_us, calm_now_us) for side in timed]
        check_expired(self.oracle, min(reached_us))
        check_pruned(self.oracle, reached_us[0])
