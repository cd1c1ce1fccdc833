"""`r2stream run`: wiring sources, the engine, sinks, alerts and the server together."""

import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from r2stream.cli.console import say
from r2stream.cli.reporting import RejectsFile, progress_bar, summary
from r2stream.cli.request import Request
from r2stream.engine.core import Engine
from r2stream.errors import InputError, R2StreamError
from r2stream.io import RECORD_TIME, Sink, Source, open_sides, open_sink
from r2stream.rows.fields import PREDICTIONS
from r2stream.run.delivery import Delivery
from r2stream.run.pump import Pump, check_join
from r2stream.settings import Settings
from r2stream.store.database import Database
from r2stream.text.times import now_us

if TYPE_CHECKING:
    from r2stream.alerts.watch import Watch


@contextmanager
def on_stop_signals(stop: Callable[[], None]) -> Iterator[None]:
    """A second signal ends the process at once, which loses nothing that was committed."""

    def handle(number: int, _frame: Any) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def wait_for_stop_signal() -> None:
    signals: list[bool] = []
    with on_stop_signals(lambda: signals.append(True)):
        while not signals:
            time.sleep(0.2)


@contextmanager
def opened_sinks(request: Request) -> Iterator[list[Sink]]:
    sinks: list[Sink] = []
    complete = False
    try:
        sinks.extend(open_sink(url, request.options) for url in request.out)
        yield sinks
        complete = True
    finally:
        for sink in sinks:
            sink.close(complete=complete)


def with_default_time(settings: Settings, sources: Sequence[Source]) -> Settings:
    if not sources:
        raise InputError("name a SOURCE: a file, folder, glob, - (stdin), or kafka://HOST:PORT/TOPIC")
    is_timed = all(source.is_timed for source in sources)
    return replace(settings, time=RECORD_TIME) if is_timed and not settings.time else settings


def run_monitor(request: Request) -> None:
    with ExitStack() as stack:
        sources, labels = open_sides(request.sources, request.labels, request.options, stack)
        settings = with_default_time(request.settings, sources)
        outputs = stack.enter_context(ExitStack())
        sinks = outputs.enter_context(opened_sinks(request))
        can_stream = all(sink.streams for sink in sinks)
        continuous = any(source.continuous for source in sources + labels)
        may_go_on = continuous or (
            can_stream and any(source.may_turn_continuous for source in sources + labels)
        )
        if continuous and not can_stream:
            raise InputError(
                "Parquet cannot be written while a run goes on. Add --drain, or use --state and `r2stream query --out`"
            )
        state = request.state
        if state is None and request.serve:
            state = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="r2stream-")), "state.db")
        database = None
        # Kept rows expire at a commit, and it takes a database to commit.
        if state or may_go_on or request.has_alerts or settings.max_delay:
            database = Database(state, write=True, durable=request.state is not None)
            stack.callback(database.close)
        engine = Engine(
            settings,
            database,
            live=any(source.is_timed for source in sources),
            browsable=bool(state) or request.has_alerts,
        )
        check_join(request.labels, engine.settings.id, engine.settings.max_delay, continuous=continuous)
        rejects = stack.enter_context(
            RejectsFile(request.rejects, append=continuous or request.state is not None)
        )
        pump = Pump(
            engine,
            dict(zip(engine.sides, (sources, labels), strict=False)),
            resumable=request.state is not None,
            on_rejects=rejects.write,
        )
        watch = _start_alerts(stack, request, engine)
        server = None
        if state and request.serve:
            from r2stream.serve.server import Server

            pump.commit()
            server = stack.enter_context(
                Server(state, request.serve, request.token, no_token=request.no_token)
            )
        if continuous:
            say(f"reading {', '.join(request.sources + request.labels)} until stopped")
        before = engine.tally.counts.copy()
        _pump_all(pump, Delivery(engine, sinks), rejects, watch, can_stream=can_stream)
        is_finite = not (pump.continuous and can_stream)
        if is_finite and pump.was_stopped and not request.state:
            raise R2StreamError("stopped before the end of the input, so no results were written")
        if not (pump.records or request.state or continuous or sources[0].is_timed):
            raise InputError(f"{', '.join(request.sources)} has no rows")
        say(summary(engine, before, request.rejects))
        outputs.close()
        if server and not pump.was_stopped:
            wait_for_stop_signal()
    if engine.join and is_finite and not request.state and not engine.tally.counts[f"{PREDICTIONS}.paired"]:
        raise InputError("no prediction has a label")


def _start_alerts(stack: ExitStack, request: Request, engine: Engine) -> "Watch | None":
    if not request.has_alerts:
        return None
    from r2stream.alerts.watch import watching

    return stack.enter_context(
        watching(
            engine,
            request.alert,
            request.alert_drift,
            request.alert_no_data,
            request.alert_to,
            request.options,
        )
    )


def _pump_all(
    pump: Pump, delivery: Delivery, rejects: RejectsFile, watch: "Watch | None", *, can_stream: bool
) -> None:
    with on_stop_signals(pump.stop), pump, progress_bar(pump) as end_progress:
        for turn in pump.turns():
            continuous = pump.continuous and can_stream
            if continuous or turn.is_final:
                end_progress()
            rejects.flush()
            pump.commit()
            if pump.records or pump.is_resumable or continuous:
                delivery.send(turn, continuous=continuous)
                pump.output_trouble = delivery.trouble
            if watch and turn.is_thorough:
                watch.check(
                    now_us(),
                    pump.last_row_us,
                    pump.backlog,
                    is_behind=pump.is_behind,
                    troubles=pump.troubles,
                    output_trouble=delivery.trouble,
                )
        pump.commit()  # Records that the last windows went.
