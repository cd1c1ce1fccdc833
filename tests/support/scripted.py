"""An engine that is fed as `Monitor` feeds it, with a clock that the test sets."""

from r2stream.engine.core import Engine
from r2stream.io.batch import Spelling
from r2stream.settings import Settings
from r2stream.store.database import Database

NOW_S = 1_767_225_600


class Scripted:
    def __init__(self, state=None, **settings):
        self.now_s = NOW_S
        self._database = Database(state, write=True)
        with self._database.transaction():
            self.engine = Engine(Settings.of(**settings), self._database)
        self.counts = self.engine.tally.counts

    def add(self, side, table):
        for prepared in self.engine.prepare_table(self.engine.fields(side), table, Spelling()):
            self.engine.apply(prepared, self.now_s * 10**6)
        self.commit()

    def commit(self):
        self.engine.commit(self.now_s * 10**6)
        self.engine.prune()

    def close(self):
        self._database.close()
