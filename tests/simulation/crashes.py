"""Ending a process at its nth step. Steps are counted as they happen, so new code brings its own."""

from r2stream.store.database import Database


class Crash(BaseException):
    """The process is gone."""


class Fuse:
    def __init__(self):
        self.mend()

    def mend(self):
        self._left, self._kind = None, ""
        self.blown_at = None

    def light(self, steps, kind=""):
        """Crash at that step from now, counting those whose name starts with `kind`."""
        self._left, self._kind = steps, kind

    def step(self, name):
        if self._left is not None and name.startswith(self._kind):
            self._left -= 1
        if self._left is not None and self._left <= 0:
            # Every later step fails too: a killed process runs no handler that could tidy up.
            self.blown_at = self.blown_at or name
            raise Crash(self.blown_at)


class _Connection:
    def __init__(self, sql, fuse, on_commit):
        self._sql, self._fuse, self._on_commit = sql, fuse, on_commit
        self._is_writing = False

    def __getattr__(self, name):
        return getattr(self._sql, name)

    def execute(self, statement, values=()):
        is_inside = self._sql.in_transaction
        self._fuse.step("sql in a write" if is_inside and self._is_writing else "sql")
        if statement.startswith("BEGIN"):
            self._is_writing = statement != "BEGIN"
        self._is_writing |= statement.startswith(("REPLACE", "DELETE"))
        if statement.startswith(
            "PRAGMA synchronous"
        ):  # The machine stays up, so no write need wait for the disk.
            statement = "PRAGMA synchronous = OFF"
        cursor = self._sql.execute(statement, values)
        if statement == "COMMIT" and self._is_writing:
            self._on_commit()
            self._fuse.step("just committed")
        return cursor

    def executemany(self, statement, rows):
        for values in rows:
            self.execute(statement, values)


class FusedDatabase(Database):
    """A real state file, whose every statement is a step."""

    def __init__(self, path, fuse, on_commit=lambda: None):
        self._hooks = (fuse, on_commit)
        super().__init__(path, write=True)

    def _connect(self, options):
        return _Connection(super()._connect(options), *self._hooks)

    def save(self, checkpoint):
        checkpoint.identity = "simulated"  # The one random value in a state file.
        super().save(checkpoint)
