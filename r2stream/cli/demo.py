"""`r2stream demo`: synthetic streams, written to files or topics, and the monitors that read them."""

import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from r2stream.alerts.options import AlertOptions
from r2stream.cli.console import say
from r2stream.cli.host import on_stop_signals
from r2stream.cli.request import Request
from r2stream.cli.team import run_team
from r2stream.demo.forecasts import Forecasts, basket, demand, eta
from r2stream.demo.market import Market
from r2stream.errors import InputError
from r2stream.io import Sink, SinkUnavailable, open_sink, scheme_of
from r2stream.settings import Settings

_SHARED: dict[str, Any] = {"time": "ts", "window": "10s", "step": "2s", "retain": "1h"}
_JOIN: dict[str, Any] = {"id": "id", "label_time": "ts", "max_delay": "1m"}
_PRICE = Settings.of(name="price", by=["model", "city"], baseline="model=champion", **_JOIN, **_SHARED)
_FORECASTS = {
    eta: Settings.of(name="eta", by="city", explain_by="*", **_SHARED),
    demand: Settings.of(name="demand", by="depot", y_pred=["champion", "challenger"], **_SHARED),
    basket: Settings.of(name="basket", **_SHARED),
}


class _Stream(NamedTuple):
    records: Market | Forecasts
    # One for each side.
    sinks: Sequence[Sink]

    def publish(self) -> None:
        records = list(self.records.until(time.time()))
        for side, sink in enumerate(self.sinks):
            sink.publish([(None, msgspec.json.encode(record)) for own, record in records if own == side])
            sink.flush()


def _started(records: Market | Forecasts, urls: Sequence[str], request: Request, stack: ExitStack) -> _Stream:
    stream = _Stream(records, [open_sink(url, request.options) for url in urls])
    for sink in stream.sinks:
        sink.start(continuous=True)
        stack.callback(sink.close, complete=True)
    stream.publish()
    return stream


def _keep_publishing(streams: Sequence[_Stream], stop: threading.Event) -> None:
    while not stop.wait(0.2):
        try:
            for stream in streams:
                stream.publish()
        except SinkUnavailable as error:
            say(str(error))


def publish_demo(request: Request, out: str) -> None:
    if scheme_of(out) != "kafka":
        raise InputError("the demo's --out takes kafka://HOST:PORT")
    servers, _, topic = out.removeprefix("kafka://").partition("/")
    urls, stop = (
        [f"kafka://{servers}/{name}" for name in (topic or "predictions", "outcomes")],
        threading.Event(),
    )
    with ExitStack() as stack:
        stream = _started(Market(time.time()), urls, request, stack)
        say(f"publishing to {urls[0]} and {urls[1]}")
        with on_stop_signals(stop.set):
            _keep_publishing([stream], stop)


def run_demo(request: Request) -> None:
    started_s, streams, monitors, stop = time.time(), [], [], threading.Event()
    plan: list[tuple[Settings, Market | Forecasts]] = [(_PRICE, Market(started_s))]
    plan += [(settings, Forecasts(record, started_s)) for record, settings in _FORECASTS.items()]
    shared = replace(
        request, out=(), alerts=AlertOptions(("r2<0.8",)), options={**request.options, "follow": True}
    )
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="r2stream-demo-"))
        for settings, records in plan:
            sides = ("predictions", "labels")[: 1 + bool(settings.id)]
            urls = tuple(str(Path(folder, f"{settings.name}-{side}.jsonl")) for side in sides)
            streams.append(_started(records, urls, request, stack))
            monitors.append(replace(shared, settings=settings, sources=urls[:1], labels=urls[1:]))
        say("In a few seconds, bikes get slower and prices in Lisbon jump. Ctrl-C stops the demo.")
        publisher = threading.Thread(target=_keep_publishing, args=(streams, stop), daemon=True)
        publisher.start()
        stack.callback(publisher.join)
        stack.callback(stop.set)
        run_team(monitors)
