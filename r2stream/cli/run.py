"""`r2stream run`: wiring sources, the engine, sinks, alerts and the server together."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from r2stream.cli.console import say
from r2stream.cli.host import Host
from r2stream.cli.reporting import summary
from r2stream.cli.request import Request
from r2stream.errors import InputError, R2StreamError, without_secrets
from r2stream.io import Sink, open_sides, open_sink
from r2stream.join.health import IDS_RECUR, NOTHING_TO_DELETE
from r2stream.rows.counts import PREDICTIONS, Counts
from r2stream.run.clock import Clock
from r2stream.run.delivery import ToSinks
from r2stream.run.feeds import with_default_time, with_labels
from r2stream.run.job import Job
from r2stream.settings import Settings
from r2stream.store.database import Database

if TYPE_CHECKING:
    from r2stream.alerts.gate import Gate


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


def gates_of(request: Request, settings: Settings) -> list[Gate]:
    """`settings` has the results' segment fields and figures."""
    if not request.fail_if:
        return []
    from r2stream.alerts.gate import Gate

    return [Gate(request.fail_if, settings)]


def run_monitor(request: Request, host: Host) -> None:
    with ExitStack() as stack:
        settings, urls = with_labels(request.settings, request.sources, request.labels)
        clock = Clock(host.peers)
        sources, labels = open_sides(
            request.sources, urls, {**request.options, "rest_s": clock.rest_s}, stack
        )
        settings = with_default_time(settings, sources)
        outputs = stack.enter_context(ExitStack())
        sinks = outputs.enter_context(opened_sinks(request))
        can_stream = all(sink.streams for sink in sinks) and not request.fail_if
        continuous = any(source.continuous for source in sources + labels)
        may_go_on = continuous or (can_stream and any(each.may_turn_continuous for each in sources + labels))
        if continuous and request.fail_if:
            raise InputError("--fail-if judges a run that ends. Add --drain, or use --alert")
        if continuous and not can_stream:
            raise InputError(
                "Parquet cannot be written while a run goes on. Add --drain, or use --state and `r2stream query --out`"
            )
        state = request.state
        if state is None and request.serve:
            state = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="r2stream-")), "state.db")
        database = None
        if state or may_go_on or request.alerts.are_on or settings.id:
            database = Database(state, write=True, durable=request.state is not None)
            stack.callback(database.close)
        live = any(source.is_timed for source in sources)
        job = Job(
            settings,
            database,
            live=live,
            browsable=bool(state) or request.alerts.are_on,
            clock=clock,
        )
        gates = gates_of(request, job.settings)
        stack.enter_context(job.watching(vars(request.alerts), request.options))
        before = Counts(job.checkpoint.counts.named())
        with job.feeds(sources, labels) as feeds:
            mode = "ab" if continuous or request.state else "wb"
            rejects = stack.enter_context(request.rejects.open(mode)) if request.rejects else None
            if state and request.serve:
                # It needs something to show. A state that has rows stays untouched if it cannot start.
                if not before.read:
                    job.commit()
                stack.enter_context(host.serving(job, state))
            if continuous:
                addresses = map(without_secrets, request.sources + request.labels)
                say(f"reading {', '.join(addresses)} until stopped")
            with host.running(job, feeds) as end_progress:
                for _ in job.run(feeds, ToSinks([*sinks, *gates], rejects, end_progress)):
                    host.has_turned()
        is_finite = not (feeds.inflow().continuous and can_stream)
        if is_finite and feeds.was_stopped and not request.state:
            raise R2StreamError("stopped before the end of the input, so no results were written")
        if not (job.records or request.state or continuous or live):
            raise InputError(f"{', '.join(map(without_secrets, request.sources))} has no rows")
        say(summary(job, before, request.rejects))
        outputs.close()
        if request.serve and not feeds.was_stopped:
            host.linger()
    warnings = job.checkpoint.health.warnings if job.checkpoint.health else {}
    if is_finite and IDS_RECUR in warnings:
        raise InputError("these results are not of each record's own true value")
    if labels and is_finite and not request.state:
        if not job.checkpoint.counts[PREDICTIONS].paired:
            raise InputError("no prediction has a label")
        if NOTHING_TO_DELETE in warnings:
            raise InputError("--label-delete found no such field, so void labels may have counted")
    if not request.state and any(job.checkpoint.alerts.unsent.values()):
        raise R2StreamError("some alerts could not be sent")
    if gates and feeds.was_stopped:
        raise R2StreamError("stopped before the end of the input, so --fail-if has judged nothing")
    for gate in gates:
        gate.check()
