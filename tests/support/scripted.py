"""A job that is fed as `Monitor` feeds it, with a clock that the test sets."""

from r2stream.io.batch import Spelling
from r2stream.rows.progress import Inflow
from r2stream.run.clock import Clock
from r2stream.run.delivery import Delivery, Turn
from r2stream.run.job import Job
from r2stream.settings import Settings
from r2stream.store.database import Database

NOW_S = 1_767_225_600


class Scripted(Clock):
    def __init__(self, state=None, **settings):
        self.now_s = NOW_S
        self._database = Database(state, write=True)
        self.job = Job(Settings.of(**settings), self._database, browsable=True, clock=self)
        self.reducer, self.delivery = self.job.reducer, Delivery()

    def now_us(self):
        return int(self.now_s * 10**6)

    def steady_s(self):
        return self.now_s

    def busy_s(self):
        return 0.0

    @property
    def counts(self):
        return self.job.checkpoint.counts.named()

    def count(self, side, table):
        for prepared in self.reducer.prepare_table(self.reducer.fields(side), table, Spelling()):
            self.job.count(prepared)

    def add(self, side, table):
        self.count(side, table)
        self.commit()

    def commit(self):
        self.job.turn(Turn(inflow=Inflow(continuous=True)), self.delivery)

    def close(self):
        self._database.close()
