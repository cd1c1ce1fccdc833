"""The engine, for use inside a Python program."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self

import pyarrow as pa

from r2stream.engine.core import Engine, Prepared
from r2stream.errors import InputError, StateError, in_python_terms, python_errors
from r2stream.io import open_sides
from r2stream.io.batch import Spelling
from r2stream.query.history import History
from r2stream.rows.fields import LABELS, PREDICTIONS, ROWS
from r2stream.run.pump import Pump, check_join
from r2stream.settings import Names, Settings, lists_settings
from r2stream.store.database import Database, StatePath
from r2stream.text.durations import Length
from r2stream.text.times import now_us

log = logging.getLogger("r2stream")


class Monitor:
    """Keeps panes, in the file `state` if given, and says which windows each batch changed. Safe across threads.

    >>> with Monitor(time="ts", window="1m", time_format="s") as monitor:
    ...     first = monitor.update({"ts": [0, 20], "y_true": [1, 3], "y_pred": [1, 3]})
    ...     late = monitor.update({"ts": [10], "y_true": [2], "y_pred": [3]})
    >>> first["r2"].to_pylist(), late["r2"].to_pylist()
    ([1.0], [0.5])
    """

    @python_errors()
    @lists_settings()
    def __init__(
        self,
        time: str | None = None,
        window: Length | None = None,
        step: Length | None = None,
        by: Names = None,
        state: StatePath | None = None,
        **settings: Any,
    ) -> None:
        self._settings = Settings.of(time=time, window=window, step=step, by=by, **settings)
        self._is_browsable = state is not None
        self._lock = threading.RLock()
        self._is_closed = self._is_half_changed = False
        # By address, the call of `consume` that reads it.
        self._consumers: dict[str, object] = {}
        self._said: set[str] = set()
        self._database = Database(state, write=True)
        try:
            self._load()
        except BaseException:
            self._database.close()
            raise

    def _load(self) -> None:
        """From the last commit."""
        self._database.forget_uncommitted()
        with self._database.transaction():
            self._engine = Engine(self._settings, self._database, browsable=self._is_browsable)
            has_counted = any(self._engine.tally.counts.values())
            settled = self._database.load("spellings", {}) if has_counted else {}
        self._fields = {side: self._engine.fields(side) for side in self._engine.sides}
        self._spellings = {side: Spelling(settled=settled.get(side, {})) for side in self._engine.sides}
        self._is_half_changed = False

    def update(self, batch: Any) -> pa.Table:
        """Add rows that have both values, commit, and return the windows that changed."""
        return self._add(ROWS, batch)

    def add_predictions(self, batch: Any) -> pa.Table:
        """With `id`: add predictions, commit, and return the windows that changed."""
        return self._add(PREDICTIONS, batch)

    def add_labels(self, batch: Any) -> pa.Table:
        """With `id`: add labels, commit, and return the windows that changed."""
        return self._add(LABELS, batch)

    @python_errors()
    def _add(self, side: str, data: Any) -> pa.Table:
        if side not in self._fields:
            raise InputError("with id=, call add_predictions and add_labels; without it, call update")
        with self._lock:
            engine = self._usable_engine()
            # A copy, so that a call that is refused settles nothing.
            fields, spelling = self._fields[side], self._spellings[side].copy()
        with self._refusable():
            batches = list(engine.prepare_table(fields, data, spelling, may_overflow=True))
        with self._lock:
            batches = engine.refreshed(batches)
            if engine.settings.retain and any(prepared.is_crowded for prepared in batches):
                with self._changing(engine):
                    engine.reach_start_of(batches, now_us())
                    engine.prune()
            with self._refusable():
                batches = engine.make_room(batches, may_overflow=False)
            changed = self._count(engine, side, batches, spelling)
            self._warn(final=False)
        return changed

    def _warn(self, *, final: bool) -> None:
        warnings = self._engine.join.warnings(final=final) if self._engine.join else {}
        for name in warnings.keys() - self._said:
            log.warning("%s", in_python_terms(warnings[name]))
        # What only a last look shows stays said, or each query would say it again.
        self._said = (
            self._said | warnings.keys() if final or not self._engine.settings.max_delay else set(warnings)
        )

    @contextmanager
    def _refusable(self) -> Iterator[None]:
        """Bad input fails in here, before anything has changed but the names of segments."""
        try:
            yield
        except InputError:
            with self._lock:
                self._engine.free_segments()
            raise

    def _count(self, engine: Engine, side: str, batches: list[Prepared], spelling: Spelling) -> pa.Table:
        with self._changing(engine):
            for prepared in batches:
                engine.apply(prepared, now_us())
            spelling.settled |= self._spellings[side].settled  # Another thread's call may have come first.
            self._spellings[side] = spelling
            engine.commit(now_us(), spellings={name: each.settled for name, each in self._spellings.items()})
            changed = engine.results(typed=True).whole_table(engine.due_windows())
            engine.prune()
        return changed

    def consume(
        self, source: str | Sequence[str], labels: str | Sequence[str] = (), **options: Any
    ) -> Iterator[pa.Table]:
        """Read topics or files, and yield the windows that change. `options` are those of `r2stream run`.

        Positions are committed with the panes, so a later call or a restart counts each record once.
        """
        urls = [[given] if isinstance(given, str) else list(given) for given in (source, labels)]
        addresses, token = urls[0] + urls[1], object()
        with self._lock:
            engine = self._usable_engine()
            self._consumers |= dict.fromkeys(addresses, token)
            self._commit_pending()  # An earlier call may have been cut off between commits.

        def guard() -> AbstractContextManager[None]:
            if any(self._consumers[address] is not token for address in addresses):
                raise StateError("a later call of consume has taken over these sources")
            return self._changing(engine)

        with python_errors(), ExitStack() as stack:
            sources = open_sides(urls[0], urls[1], options, stack)
            continuous = any(each.continuous for side in sources for each in side)
            check_join(urls[1], engine.settings.id, engine.settings.max_delay, continuous=continuous)
            sides = dict(zip(engine.sides, sources, strict=False))
            pump = stack.enter_context(Pump(engine, sides, guard=guard, reword=in_python_terms))
            for turn in pump.turns():
                with guard():
                    pump.commit()
                    windows = engine.due_windows(current_only=not turn.is_thorough, final=turn.is_final)
                    changed = engine.results(typed=True).whole_table(windows)
                    if turn.is_thorough:
                        engine.prune()
                if changed.num_rows:
                    yield changed
            self._said |= pump.warned

    def _commit_pending(self) -> None:
        if any(self._engine.tally.counts.values()):
            with self._changing(self._engine):
                self._engine.commit(now_us())

    @python_errors()
    def query(
        self, window: Length | None = None, *, by: Names = None, since: Any = None, until: Any = None
    ) -> pa.Table:
        """Like `r2stream query`. `by=[]` pools all segments."""
        with self._lock:
            with self._changing(engine := self._usable_engine()):
                engine.commit(now_us())
            self._warn(final=True)
            with self._database.transaction():
                fields = [by] if isinstance(by, str) else by
                return pa.concat_tables(
                    History(self._database).query(window, fields, since, until, typed=True)
                )

    @property
    def counts(self) -> dict[str, int]:
        """What became of every row, such as "rows.counted" or "labels.rejected.null"."""
        with self._lock:
            return dict((self._engine if self._is_closed else self._usable_engine()).tally.counts)

    def _usable_engine(self) -> Engine:
        """After a call that was cut off part-way, as by Ctrl-C, this is one that goes on from the last commit."""
        if self._is_closed:
            raise StateError("this Monitor is closed")
        if self._is_half_changed:
            self._load()
        return self._engine

    @contextmanager
    def _changing(self, engine: Engine) -> Iterator[None]:
        with self._lock:
            if self._usable_engine() is not engine:
                raise StateError(
                    "another call failed part-way, so this one has changed nothing more. Repeat it"
                )
            self._is_half_changed = True
            yield
            self._is_half_changed = False

    def close(self) -> None:
        with self._lock:
            try:
                if not (self._is_closed or self._is_half_changed):
                    self._commit_pending()
                    self._warn(final=True)
            finally:
                self._is_closed = True
                self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
