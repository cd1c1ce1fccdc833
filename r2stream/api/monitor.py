"""The engine, for use inside a Python program."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import pyarrow as pa

from r2stream.api.state import Readable, described
from r2stream.errors import (
    InputError,
    R2StreamError,
    StateError,
    TooManySegments,
    in_python_terms,
    python_errors,
)
from r2stream.io import RECORD_TIME, Source, open_sides
from r2stream.io.batch import Spelling
from r2stream.query.history import History
from r2stream.rows.counts import LABELS, PREDICTIONS, ROWS
from r2stream.rows.progress import Inflow
from r2stream.run.delivery import ToCaller, Turn
from r2stream.run.feeds import with_default_time, with_labels
from r2stream.run.job import Job
from r2stream.settings import Names, Settings, lists_settings
from r2stream.store.database import Database, StatePath
from r2stream.text.durations import Length


class Monitor(Readable):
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
        self._state, self._figures = state, self._settings.figures
        self._is_browsable = state is not None or bool(self._settings.explain_by)
        self._lock = threading.RLock()
        self._is_closed = self._is_half_changed = False
        # By address, the call of `consume` that reads it.
        self._consumers: dict[str, object] = {}
        self._database = Database(state, write=True)
        try:
            self._load()
        except BaseException:
            self._database.close()
            raise

    def _open(self, settings: Settings, *, live: bool = False) -> Job:
        return Job(settings, self._database, live=live, browsable=self._is_browsable, reword=in_python_terms)

    def _load(self) -> None:
        """From the last commit."""
        self._database.forget_uncommitted()
        try:
            self._job = self._open(self._settings)
        except R2StreamError as error:
            try:  # All that is missing may be the time, which a topic brings.
                self._job = self._open(replace(self._settings, time=self._settings.time or RECORD_TIME))
            except R2StreamError:
                raise error from None
        self._fields = {side: self._job.reducer.fields(side) for side in self._job.reducer.sides}
        self._first_lists: dict[str, list[tuple[float, ...]]] = {}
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
            job, fields = self._usable_job(), self._fields[side]
            reducer, delivery = job.reducer, ToCaller()
            # A copy, so that a call that is refused settles nothing.
            settled, first_lists = reducer.notes.spellings, self._first_lists
            spelling = Spelling(settled=settled.get(side, {}), first_lists=first_lists.get(side, [])).copy()
        with self._refusable(job):
            batches = list(reducer.prepare_table(fields, data, spelling))
        with self._lock:
            batches = reducer.refreshed(batches)
            if job.settings.retain and any(prepared.is_crowded for prepared in batches):
                with self._changing(job):
                    reducer.reach_start_of(batches, job.clock.now_us())
                    job.turn(Turn(), delivery)
            with self._refusable(job):
                batches = reducer.make_room(batches, job.engine.used_segments, may_overflow=False)
            with self._changing(job):
                for prepared in batches:
                    job.count(prepared)
                # Another thread's call may have come first.
                settled[side] = spelling.settled | settled.get(side, {})
                first_lists[side] = spelling.first_lists
                job.turn(Turn(), delivery)
        return delivery.take()

    @contextmanager
    def _refusable(self, job: Job) -> Iterator[None]:
        """Bad input fails in here, before anything has changed but the names of segments."""
        try:
            yield
        except InputError:
            with self._lock:
                job.reducer.segments.free_all_but(job.engine.used_segments())
            raise

    def consume(
        self, source: str | Sequence[str], labels: str | Sequence[str] = (), **options: Any
    ) -> Iterator[pa.Table]:
        """Read topics or files, and yield the windows that change. `options` are those of `r2stream run`.

        Positions are committed with the panes, so a later call or a restart counts each record once.
        """
        urls = [[given] if isinstance(given, str) else list(given) for given in (source, labels)]
        settings, urls[1] = with_labels(self._settings, *urls)
        addresses, token = urls[0] + urls[1], object()

        def guard() -> AbstractContextManager[None]:
            if any(self._consumers[address] is not token for address in addresses):
                raise StateError("a later call of consume has taken over these sources")
            return self._changing(job)

        with python_errors(), ExitStack() as stack:
            sources, label_sources = open_sides(urls[0], urls[1], options, stack)
            with self._lock:
                self._commit_pending()  # An earlier call may have been cut off between commits.
                job, delivery = self._job_for(settings, sources), ToCaller()
                self._consumers |= dict.fromkeys(addresses, token)
                feeds = stack.enter_context(job.feeds(sources, label_sources))
            for _ in job.run(feeds, delivery, guard):
                if (changed := delivery.take()).num_rows:
                    yield changed
            with self._lock:
                self._usable_job().fail_with_doubts()

    def _job_for(self, settings: Settings, sources: Sequence[Source]) -> Job:
        """Until it has read something, a monitor takes a topic's defaults, as the command does."""
        if not self._job.checkpoint.counts.read:
            live = any(source.is_timed for source in sources)
            job = self._open(with_default_time(settings, sources), live=live)
            if job.settings != self._job.settings:
                self._job = job
                self._fields = {side: job.reducer.fields(side) for side in job.reducer.sides}
        return self._job

    def _commit_pending(self) -> None:
        if (job := self._usable_job()).checkpoint.counts.read:
            with self._changing(job):
                job.commit()

    @contextmanager
    def _history(self) -> Iterator[History]:
        with self._lock:
            with self._changing(job := self._usable_job()):
                job.commit()
            job.warn(Inflow(has_ended=True))
            with self._database.transaction():
                yield History(self._database)

    @property
    def counts(self) -> dict[str, int]:
        """What became of every row, such as "rows.counted" or "labels.rejected.null"."""
        with self._lock:
            return (self._job if self._is_closed else self._usable_job()).checkpoint.counts.named()

    def _usable_job(self) -> Job:
        """After a call that was cut off part-way, as by Ctrl-C, this is one that goes on from the last commit."""
        if self._is_closed:
            raise StateError("this Monitor is closed")
        if self._is_half_changed:
            self._load()
        return self._job

    @contextmanager
    def _changing(self, job: Job) -> Iterator[None]:
        with self._lock:
            if self._usable_job() is not job:
                raise StateError(
                    "another call failed part-way, so this one has changed nothing more. Repeat it"
                )
            self._is_half_changed = True
            try:
                yield
            except TooManySegments:  # It comes before any change.
                self._is_half_changed = False
                raise
            self._is_half_changed = False

    def close(self) -> None:
        with self._lock:
            try:
                if not (self._is_closed or self._is_half_changed):
                    self._commit_pending()
                    self._job.warn(Inflow(has_ended=True))
            finally:
                self._is_closed = True
                self._database.close()

    def __repr__(self) -> str:
        kind = "Monitor" if not self._is_closed else "closed Monitor"
        return described(kind, self._state, self._job.settings, self._job.checkpoint.counts.named())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
