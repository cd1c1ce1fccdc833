"""Where a job's windows and rejects go."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import IO, NamedTuple

import msgspec
import pyarrow as pa

from r2stream.engine.memory import Engine
from r2stream.engine.outbox import Due
from r2stream.errors import log
from r2stream.io import Sink, SinkUnavailable
from r2stream.query.results import Results
from r2stream.rows.progress import Inflow
from r2stream.rows.rejects import Rejected
from r2stream.stats.panes import NO_PANES, Panes


class Turn(NamedTuple):
    """A moment to commit and send. Only a thorough one sends corrections to older windows."""

    is_thorough: bool = True
    # None where rows are handed in by calls.
    inflow: Inflow | None = None
    holds_corrections: bool = False

    @property
    def is_final(self) -> bool:
        return bool(self.inflow and self.inflow.is_final)

    def due_windows(self, engine: Engine) -> Iterator[Panes]:
        older = Due.FRESH if self.holds_corrections else Due.ALL
        return engine.due_windows(older if self.is_thorough else Due.CURRENT, final=self.is_final)


class Delivery:
    """To nobody: the state file is the only output."""

    # Why results are being held back.
    trouble: str | None = None
    # Whether segments come back in the types that tables gave them.
    is_typed = False

    def reject(self, rejects: list[Rejected]) -> None:
        """Called before the commit that counts them, so a crash may repeat one but never loses it."""

    def send(self, engine: Engine, results: Results, turn: Turn) -> bool:
        """Returns whether the due windows have gone."""
        engine.forget_due()
        return True


class ToCaller(Delivery):
    is_typed = True

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []

    def send(self, engine: Engine, results: Results, turn: Turn) -> bool:
        self._tables.append(results.whole_table(turn.due_windows(engine)))
        return True

    def take(self) -> pa.Table:
        tables, self._tables = [table for table in self._tables if table.num_rows] or self._tables[-1:], []
        return tables[0] if len(tables) == 1 else pa.concat_tables(tables)


class ToSinks(Delivery):
    """A finite run writes once, at its end. A continuous one sends at every turn."""

    def __init__(
        self,
        sinks: Sequence[Sink],
        rejects: IO[bytes] | None = None,
        on_start: Callable[[], None] = lambda: None,
    ) -> None:
        self._sinks, self._rejects, self._on_start = sinks, rejects, on_start
        self._has_started = False

    def reject(self, rejects: list[Rejected]) -> None:
        if self._rejects and rejects:
            found = (zip(each.records.tolist(), each.spell_out(), strict=True) for each in rejects)
            in_order = [reject._asdict() for _, reject in sorted(chain.from_iterable(found))]
            self._rejects.write(msgspec.json.Encoder().encode_lines(in_order))
            self._rejects.flush()

    def send(self, engine: Engine, results: Results, turn: Turn) -> bool:
        can_stream = all(sink.streams for sink in self._sinks)
        continuous = can_stream and bool(turn.inflow and turn.inflow.continuous)
        if not (continuous or turn.is_final):
            return False
        if (
            turn.inflow
            and not turn.inflow.has_ended
            and not all(_is_ready(sink, turn) for sink in self._sinks)
        ):
            return False
        if not self._has_started:
            self._has_started = True
            self._on_start()
            for sink in self._sinks:
                sink.start(continuous=continuous)
                sink.write(results.table(NO_PANES))
        upserted = [sink for sink in self._sinks if continuous or sink.remembers]
        if whole := [sink for sink in self._sinks if sink not in upserted]:
            _write(engine.every_window(), results, whole)
        if not upserted:
            return super().send(engine, results, turn)
        try:
            _write(turn.due_windows(engine), results, upserted)
        except SinkUnavailable as error:
            if turn.is_final:
                raise
            if not self.trouble:
                log.warning("%s. Results are kept, and will be sent when it is back", error)
            self.trouble = str(error)
            return False
        if self.trouble and turn.is_thorough:  # Another turn may have had nothing to send.
            log.warning("results are going out again")
            self.trouble = None
        return True


def _is_ready(sink: Sink, turn: Turn) -> bool:
    """A sink need not derive from the protocol."""
    return not hasattr(sink, "is_ready") or sink.is_ready(is_thorough=turn.is_thorough)


def _write(slices: Iterator[Panes], results: Results, sinks: Sequence[Sink]) -> None:
    try:
        for windows in slices:
            if len(windows.keys):
                table = results.table(windows)
                # Before the next slice is asked for, which is what marks the last one as sent.
                for sink in sinks:
                    sink.write(table)
                    sink.flush()
    finally:
        getattr(slices, "close", lambda: None)()
