"""Opening the state file, its transactions, and its small tables. docs/state.md describes the format."""

import os
import sqlite3
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from crc32c import crc32c

from r2stream.errors import StateError
from r2stream.rows.counts import Counts
from r2stream.store.checkpoint import Checkpoint
from r2stream.store.upgrade import upgraded

FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"R2ST")
_WRITER_WAIT_S = 3.0
SAMPLE_SCHEMA = (
    """CREATE TABLE samples (kind INTEGER, block INTEGER, origin INTEGER, checksum INTEGER NOT NULL,
       data BLOB NOT NULL, PRIMARY KEY (kind, block, origin))""",
    """CREATE TABLE sample_heads (kind INTEGER, block INTEGER, origin INTEGER, head BLOB NOT NULL,
       PRIMARY KEY (kind, block, origin)) WITHOUT ROWID""",
    """CREATE TABLE features (id INTEGER PRIMARY KEY, last_us INTEGER NOT NULL, source INTEGER NOT NULL,
       checksum INTEGER NOT NULL, data BLOB NOT NULL)""",
    "CREATE INDEX features_by_source ON features (source)",
    "CREATE INDEX features_by_time ON features (last_us)",
)
_SCHEMA = (
    "CREATE TABLE notes (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID",
    "CREATE TABLE positions (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID",
    "CREATE TABLE segments (id INTEGER PRIMARY KEY, name BLOB NOT NULL)",
    """CREATE TABLE panes (level INTEGER, block INTEGER, origin INTEGER, checksum INTEGER NOT NULL,
       data BLOB NOT NULL, PRIMARY KEY (level, block, origin))""",
    "CREATE TABLE kept (id INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, data BLOB NOT NULL)",
    *SAMPLE_SCHEMA,
)

_ENCODER = msgspec.msgpack.Encoder(enc_hook=Counts.named)

StatePath = str | os.PathLike[str]


def _seal(value: Any) -> bytes:
    """SQLite does not notice a changed byte inside a value, so each carries a checksum."""
    encoded = _ENCODER.encode(value)
    return crc32c(encoded).to_bytes(4, "little") + encoded


class Database:
    """A connection to a state file. With no path, a private one that SQLite spills to disk and removes."""

    def __init__(self, path: StatePath | None, *, write: bool, durable: bool = True) -> None:
        self.name = "the temporary state" if path is None else os.fspath(path)
        # Unless it is, nothing will ever go on from it.
        self.is_durable = durable
        self._lock: Any = None
        self._spare: list[sqlite3.Connection] = []
        self._sharing = threading.Lock()
        self._saved: dict[str, bytes] = {}
        self._file = file = None if path is None else Path(path).resolve()
        self.folder = os.fspath(file.parent) if file else None
        # How the file stood when it was opened as one that nobody writes.
        self._frozen_as: tuple[int, ...] | None = None
        if file and not write and not file.is_file():
            raise StateError(f"there is no state file {self.name}. `r2stream run --state` makes one")
        with self._explaining():
            self.sql = self._connect("mode=rwc") if write else self._connect_to_read()
            try:
                self._check_format(may_be_new=write)
                if write:
                    self._take_over(file, durable=durable and file is not None)
            except BaseException:
                self.close()
                raise

    def _connect(self, options: str) -> sqlite3.Connection:
        uri = "" if self._file is None else f"{self._file.as_uri()}?{options}"
        return sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None, check_same_thread=False)

    def _at_rest(self) -> tuple[int, ...] | None:
        """None while there is a write-ahead log, which may hold commits that the file lacks."""
        log = Path(f"{self._file}-wal")
        if self._file is None or (log.exists() and log.stat().st_size):
            return None
        status = self._file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _connect_to_read(self) -> sqlite3.Connection:
        """A reader makes the log's index beside the file. Where it may not, it can do without, if there is no log."""
        sql, self._frozen_as = self._connect("mode=ro"), None
        try:
            sql.execute("PRAGMA user_version")
        except sqlite3.OperationalError as error:
            sql.close()
            self._frozen_as = self._at_rest()
            is_denied = error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
            if not (is_denied and self._frozen_as):
                raise
            return self._connect("mode=ro&immutable=1")
        return sql

    @property
    def _has_thawed(self) -> bool:
        return self._frozen_as is not None and self._frozen_as != self._at_rest()

    def _check_format(self, *, may_be_new: bool) -> bool:
        """Returns whether the file is still empty."""
        query = (
            "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
        )
        application, version, tables = self.sql.execute(query).fetchone()
        if not tables and not application:
            if may_be_new:
                return True
            raise StateError(f"{self.name} holds nothing yet")
        if application != _APPLICATION_ID:
            raise StateError(f"{self.name} is another program's database, not an r2stream state file")
        if not 1 <= version <= FORMAT_VERSION:
            raise StateError(
                f"{self.name} has format {version}; this release reads up to {FORMAT_VERSION}. Upgrade r2stream"
            )
        return False

    def _take_over(self, file: Path | None, *, durable: bool) -> None:
        if file:
            import filelock

            self._lock = filelock.FileLock(f"{file}-lock", timeout=_WRITER_WAIT_S, thread_local=False)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise StateError(
                    f"another process is writing {self.name}. Stop it, or read the file with `r2stream query`"
                ) from None
        self.sql.execute("PRAGMA page_size = 16384")
        self.sql.execute(f"PRAGMA journal_mode = {'WAL' if file else 'MEMORY'}")
        self.sql.execute("PRAGMA journal_size_limit = 67108864")
        self.sql.execute("PRAGMA secure_delete = OFF")
        self.sql.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        if self._check_format(may_be_new=True):
            with self.transaction(write=True):
                for statement in _SCHEMA:
                    self.sql.execute(statement)
                self.sql.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                self.save(Checkpoint(uuid.uuid4().hex))

    def damaged(self, detail: object) -> StateError:
        return StateError(
            f"{self.name} is damaged or is not an r2stream state file ({detail}). Restore a backup"
        )

    def checked(self, checksum: object, block: object, of: str) -> bytes:
        if not isinstance(block, bytes) or crc32c(block) != checksum:
            raise self.damaged(f"a block of {of} fails its checksum")
        return block

    def overwrite_what_is_deleted(self) -> None:
        self.sql.execute("PRAGMA secure_delete = ON")

    def _unseal(self, sealed: object) -> Any:
        if not isinstance(sealed, bytes) or sealed[:4] != crc32c(sealed[4:]).to_bytes(4, "little"):
            raise self.damaged("a stored value fails its checksum")
        return msgspec.msgpack.decode(sealed[4:])

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except msgspec.DecodeError as error:
            raise self.damaged(error) from None
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise self.damaged(error) from None
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise StateError(
                    f"cannot write {self.name}: {error}. Its last commit is whole; free some disk space and run again"
                ) from None
            raise StateError(f"cannot use {self.name}: {error}") from None

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[None]:
        """Reads inside see one commit; writes inside land together or not at all."""
        if self.sql.in_transaction:
            yield
            return
        with self._explaining():
            if self._has_thawed:
                frozen, self.sql = self.sql, self._connect_to_read()
                frozen.close()
            self.sql.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                yield
                if self._has_thawed:
                    raise StateError(f"a run began to write {self.name} while it was being read. Try again")
                self.sql.execute("COMMIT")
            except BaseException:
                self.forget_uncommitted()
                raise

    def forget_uncommitted(self) -> None:
        self._saved.clear()
        self.sql.rollback()

    def clear_rows(self) -> None:
        for table in ("panes", "samples", "sample_heads", "features", "kept"):
            self.sql.execute(f"DELETE FROM {table}")

    def load(self) -> Checkpoint:
        """In today's format, whichever the file has."""
        with self.transaction():
            notes = {name: self._unseal(value) for name, value in self.sql.execute("SELECT * FROM notes")}
            return msgspec.convert(upgraded(notes), Checkpoint, dec_hook=lambda _, named: Counts(named))

    def save(self, checkpoint: Checkpoint) -> None:
        """The first time, it replaces every note. So an older file is upgraded with a commit, or not at all."""
        if not self._saved:
            self.sql.execute("DELETE FROM notes")
            self.sql.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        for name, value in msgspec.structs.asdict(checkpoint).items():
            encoded = _ENCODER.encode(value)
            if self._saved.get(name) != encoded:
                self.sql.execute("REPLACE INTO notes VALUES (?, ?)", (name, _seal(msgspec.Raw(encoded))))
                self._saved[name] = encoded

    def fetch(self, query: str, values: tuple[Any, ...]) -> Any:
        """The first row, or None."""
        with self._explaining():
            return next(iter(self.sql.execute(query, values).fetchall()), None)

    def fetch_beside(self, query: str, values: tuple[Any, ...]) -> Any:
        """The same, for several threads at once. Each gets a connection, if another would see the same rows."""
        if self._file is None or self.sql.in_transaction:
            with self._sharing:
                return self.fetch(query, values)
        with self._explaining():
            with self._sharing:
                sql = self._spare.pop() if self._spare else self._connect("mode=ro")
            try:
                return sql.execute(query, values).fetchall()[0]
            finally:
                self._spare.append(sql)

    def load_positions(self) -> dict[str, Any]:
        with self.transaction():
            return {name: self._unseal(value) for name, value in self.sql.execute("SELECT * FROM positions")}

    def save_positions(self, positions: Mapping[str, Any]) -> None:
        """None removes one."""
        gone = [(name,) for name, value in positions.items() if value is None]
        self.sql.executemany("DELETE FROM positions WHERE name = ?", gone)
        rows = [(name, _seal(value)) for name, value in positions.items() if value is not None]
        self.sql.executemany("INSERT OR REPLACE INTO positions VALUES (?, ?)", rows)

    def load_segments(self, start: int = 0) -> list[tuple[str | None, ...]]:
        with self.transaction():
            rows = self.sql.execute("SELECT name FROM segments WHERE id >= ? ORDER BY id", (start,))
            return [tuple(self._unseal(name)) for (name,) in rows]

    def save_segments(self, names: Mapping[int, tuple[str | None, ...]], count: int) -> None:
        """`names` has those of the `count` numbers that are new or renamed."""
        self.sql.execute("DELETE FROM segments WHERE id >= ?", (count,))
        rows = [(number, _seal(name)) for number, name in names.items()]
        self.sql.executemany("INSERT OR REPLACE INTO segments VALUES (?, ?)", rows)

    def close(self) -> None:
        with self._sharing:  # Closing a connection under a thread that uses it crashes the process.
            while self._spare:
                self._spare.pop().close()
            self.sql.close()  # Last, so that it folds the log into the file.
        if self._lock:
            self._lock.release()
