"""One connection through ADBC, on which nothing can be written."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pyarrow as pa

from r2stream.errors import ConnectorError, InputError
from r2stream.text.buffers import text_array
from r2stream_connectors.sql.address import Address

_BATCH_BYTES = 4 << 20
# Behind a lock, as of ALTER TABLE, it is better to say so and ask again than to wait in silence.
_BEGIN = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL lock_timeout = '10s'"
# SQLSTATE classes: the connection, a rollback, lack of resources, a lock, and an operator's doing.
_PASSING = ("08", "40", "53", "55", "57")
# A failure in mid-stream comes without its SQLSTATE.
_SERVER_ERROR = re.compile(r"ERROR:  (?!canceling statement)")


class Unavailable(ConnectorError):
    """The same request may work later."""


class QueryFailed(InputError):
    """It will not work until the query or the database is changed."""


def _in_words(error: Exception) -> str:
    """Without the driver's prefixes, and its copy of the statement."""
    said = re.split(r"\n(?:LINE \d|Query was|\t)|\. SQLSTATE", str(error))[0]
    prefix = r"(?s)^.*?(?:ERROR|FATAL):  |^(?:\w+: )?\[libpq\] (?:Failed to connect: )?"
    return " ".join(re.sub(prefix, "", said, count=1).split())


class Connection:
    """One thread uses it. Any may ask how long that has `waited_s`, and `cancel`."""

    def __init__(self, address: Address) -> None:
        try:
            import adbc_driver_manager
            import adbc_driver_postgresql
        except ImportError:
            raise InputError("a postgresql:// address needs ADBC. Install the extra: r2stream[sql]") from None
        # Not its DB-API, which imports pandas and polars.
        self._adbc, self._driver = adbc_driver_manager, adbc_driver_postgresql
        self.name, self._uri = address.name, address.uri
        self._opened = ExitStack()
        self._session: Any = None
        self._running: Any = None
        self._running_lock = threading.Lock()
        self._asked_at_s: float | None = None
        # All the time that it has spent waiting for answers.
        self.busy_s = 0.0

    @property
    def waited_s(self) -> float:
        asked_at_s = self._asked_at_s
        return 0.0 if asked_at_s is None else time.monotonic() - asked_at_s

    @contextmanager
    def _asking(self) -> Iterator[None]:
        self._asked_at_s = time.monotonic()
        try:
            yield
        except (self._adbc.Error, pa.ArrowException, OSError) as error:
            state = getattr(error, "sqlstate", None)
            is_lasting = not state.startswith(_PASSING) if state else _SERVER_ERROR.search(str(error))
            if is_lasting:
                raise QueryFailed(f"the query fails at {self.name}: {_in_words(error)}") from None
            raise Unavailable(f"cannot read {self.name}: {_in_words(error)}") from None
        finally:
            self.busy_s += self.waited_s
            self._asked_at_s = None

    def open(self) -> None:
        if self._session is None:
            with self._asking(), ExitStack() as stack:
                database = stack.enter_context(self._driver.connect(self._uri))
                self._session = stack.enter_context(self._adbc.AdbcConnection(database))
                self._opened = stack.pop_all()

    def close(self) -> None:
        self._session = None
        with suppress(self._adbc.Error):
            self._opened.close()

    def cancel(self) -> None:
        with self._running_lock, suppress(self._adbc.Error):
            if self._running:
                self._running.cancel()

    @contextmanager
    def _statement(self, sql: str) -> Iterator[Any]:
        self.open()
        with self._adbc.AdbcStatement(self._session) as statement:
            statement.set_sql_query(sql)
            self._running = statement
            try:
                yield statement
            finally:
                with self._running_lock:
                    self._running = None

    def _run(self, sql: str) -> None:
        with self._statement(sql) as statement, self._asking():
            statement.execute_update()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """A read-only transaction. Nothing is set beyond it, so a pooler may lie between."""
        try:
            self._run(_BEGIN)
            yield
            self._run("ROLLBACK")
        except BaseException:
            self.close()  # It may be in the middle of a result.
            raise

    def bind(self, setting: str, value: str) -> None:
        """For `current_setting`. The driver holds a whole result in memory if its query has parameters."""
        with self._statement("SELECT set_config($1, $2, true)") as statement, self._asking():
            statement.bind(pa.record_batch([text_array([setting]), text_array([value])], ["name", "value"]))
            statement.execute_update()

    def schema(self, sql: str) -> pa.Schema:
        with self._statement(sql) as statement, self._asking():
            return pa.schema(statement.execute_schema())

    def stream(self, sql: str, *, is_select: bool = True) -> Iterator[pa.RecordBatch]:
        with self._statement(sql) as statement:
            options = self._driver.StatementOptions
            sizing = {options.BATCH_SIZE_HINT_BYTES.value: _BATCH_BYTES, options.USE_COPY.value: is_select}
            statement.set_options(**sizing)
            with self._asking():
                reader = pa.RecordBatchReader.from_stream(statement.execute_query()[0])
            with reader:
                while True:
                    with self._asking():
                        records = next(reader, None)
                    if records is None:
                        return
                    if records.num_rows:
                        yield records

    def first(self, sql: str, *, is_select: bool = True) -> pa.RecordBatch | None:
        """Of a small result."""
        return next(iter(list(self.stream(sql, is_select=is_select))), None)
