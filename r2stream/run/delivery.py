"""Handing windows to sinks, at each turn of the pump."""

import logging
from collections.abc import Iterator, Sequence

from r2stream.engine.core import Engine
from r2stream.io.connectors import Sink, SinkUnavailable
from r2stream.run.pump import Turn
from r2stream.stats.panes import NO_PANES, Panes

log = logging.getLogger("r2stream")


class Delivery:
    """A finite run writes once, at its end. A continuous one sends at every turn."""

    def __init__(self, engine: Engine, sinks: Sequence[Sink]) -> None:
        self._engine, self._sinks = engine, sinks
        self._has_started = False
        # Why results are being held back.
        self.trouble: str | None = None

    def send(self, turn: Turn, *, continuous: bool) -> None:
        engine, sinks = self._engine, self._sinks
        if not (continuous or turn.is_final):
            return
        if not self._has_started:
            self._has_started = True
            for sink in sinks:
                sink.start(continuous=continuous)
                sink.write(engine.results().table(NO_PANES))
        upserted = [sink for sink in sinks if continuous or (sink.remembers and engine.database)]
        if whole := [sink for sink in sinks if sink not in upserted]:
            self._write(engine.every_window(), whole)
        if engine.database is None:
            return
        if not upserted:
            engine.forget_due()
        try:
            self._write(engine.due_windows(current_only=not turn.is_thorough, final=turn.is_final), upserted)
        except SinkUnavailable as error:
            if turn.is_final:
                raise
            if not self.trouble:
                log.warning("%s. Results are kept, and will be sent when it is back", error)
            self.trouble = str(error)
            return
        if self.trouble and not turn.is_thorough:
            return  # It may have had nothing to send.
        if self.trouble:
            log.warning("results are going out again")
        self.trouble = None
        if turn.is_thorough:
            engine.prune()

    def _write(self, slices: Iterator[Panes], sinks: Sequence[Sink]) -> None:
        results = self._engine.results()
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
