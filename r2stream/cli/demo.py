"""`r2stream demo`: two River models price deliveries, and every so often one city's prices jump."""

import heapq
import random
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from river import linear_model, optim

from r2stream.alerts.options import AlertOptions
from r2stream.cli.console import say
from r2stream.cli.request import Request
from r2stream.cli.run import on_stop_signals, run_monitor
from r2stream.errors import InputError
from r2stream.io import Sink, SinkUnavailable, open_sink, scheme_of
from r2stream.settings import Settings

_BASE_FARES = {"Berlin": 6.0, "Lisbon": 3.0, "Oslo": 9.0, "Paris": 7.0}
_ORDERS_PER_SECOND = 80
_HISTORY_S = 300
_DRIFT_CITY, _SURCHARGE = "Lisbon", 6.0
# From the start: quiet, then a surcharge, and the same again.
_QUIET_S, _DRIFT_S, _CYCLE_S = 8, 120, 480
_SETTINGS = Settings.of(
    time="ts", by=["model", "city"], id="id", label_time="ts", window="10s", step="2s", max_delay="1m"
)


class _Market:
    """The champion was trained once. The challenger keeps learning from each label."""

    def __init__(self, started_s: float) -> None:
        self._started_s, self._random = started_s, random.Random(0)
        self._clock_s = started_s - _HISTORY_S
        self._due: list[tuple[float, str, dict[Any, float], float]] = []
        self._models = {
            name: linear_model.LinearRegression(optim.SGD(0.002), intercept_lr=0.0)
            for name in ("champion", "challenger")
        }
        for _ in range(8000):
            _, features, price = self._order()
            for model in self._models.values():
                model.learn_one(features, price)

    def _order(self) -> tuple[str, dict[Any, float], float]:
        city = self._random.choice(list(_BASE_FARES))
        distance, weight = self._random.gauss(0, 1), self._random.gauss(0, 1)
        age_s = self._clock_s - self._started_s
        drifts = city == _DRIFT_CITY and age_s > 0 and 0 < age_s % _CYCLE_S - _QUIET_S < _DRIFT_S
        usual = 18 + _BASE_FARES[city] + 5 * distance + 2 * weight
        price = usual + self._random.gauss(0, 1.6) + _SURCHARGE * drifts
        return city, {"distance": distance, "weight": weight, city: 1.0, "flat": 1.0}, price

    def until(self, time_s: float) -> Iterator[tuple[int, dict[str, Any]]]:
        """Predictions (0) and labels (1) up to then."""
        while self._clock_s < time_s:
            self._clock_s += self._random.expovariate(_ORDERS_PER_SECOND)
            (city, features, price), order = self._order(), uuid.uuid4().hex[:12]
            for name, model in self._models.items():
                record = {"id": order, "ts": round(self._clock_s, 3), "model": name, "city": city}
                yield 0, record | {"y_pred": round(model.predict_one(features), 2)}
            if self._random.random() < 0.97:
                due_s = self._clock_s + self._random.uniform(0.5, 4)
                heapq.heappush(self._due, (due_s, order, features, price))
            while self._due and self._due[0][0] <= self._clock_s:
                due_s, order, features, price = heapq.heappop(self._due)
                self._models["challenger"].learn_one(features, price)
                yield 1, {"id": order, "ts": round(due_s, 3), "y_true": round(price, 2)}


def _publish(market: _Market, sinks: Sequence[Sink]) -> None:
    records = list(market.until(time.time()))
    for side, sink in enumerate(sinks):
        sink.publish([(None, msgspec.json.encode(record)) for own, record in records if own == side])
        sink.flush()


def _keep_publishing(market: _Market, sinks: Sequence[Sink], stop: threading.Event) -> None:
    while not stop.wait(0.2):
        try:
            _publish(market, sinks)
        except SinkUnavailable as error:
            say(str(error))


def run_demo(request: Request, out: str | None) -> None:
    with ExitStack() as stack:
        if out is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="r2stream-demo-"))
            urls = [str(Path(folder, f"{name}.jsonl")) for name in ("predictions", "labels", "results")]
        elif scheme_of(out) == "kafka":
            servers, _, topic = out.removeprefix("kafka://").partition("/")
            urls = [f"kafka://{servers}/{name}" for name in (topic or "predictions", "outcomes")]
        else:
            raise InputError("the demo's --out takes kafka://HOST:PORT")
        sinks = [open_sink(url, request.options) for url in urls[:2]]
        for sink in sinks:
            sink.start(continuous=True)
            stack.callback(sink.close, complete=True)
        market, stop = _Market(time.time()), threading.Event()
        _publish(market, sinks)
        if out:
            say(f"publishing to {urls[0]} and {urls[1]}")
            with on_stop_signals(stop.set):
                _keep_publishing(market, sinks, stop)
            return
        say(f"In a few seconds, prices in {_DRIFT_CITY} jump. Ctrl-C stops the demo.")
        publisher = threading.Thread(target=_keep_publishing, args=(market, sinks, stop), daemon=True)
        publisher.start()
        stack.callback(publisher.join)
        stack.callback(stop.set)
        request = replace(
            request, sources=(urls[0],), labels=(urls[1],), out=(urls[2],), alerts=AlertOptions(("r2<0.8",))
        )
        run_monitor(replace(request, settings=_SETTINGS, options={**request.options, "follow": True}))
