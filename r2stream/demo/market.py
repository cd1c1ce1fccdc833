"""Two River models price deliveries, and every so often one city's prices jump."""

import heapq
import random
import uuid
from collections.abc import Iterator
from typing import Any

from river import linear_model, optim

HISTORY_S = 300
_BASE_FARES = {"Berlin": 6.0, "Lisbon": 3.0, "Oslo": 9.0, "Paris": 7.0}
_ORDERS_PER_SECOND = 80
_DRIFT_CITY, _SURCHARGE = "Lisbon", 6.0
# For weight: when the models were trained, and now.
_OLD_RATE, _RATE = 1.2, 2.0
# From the start: quiet, then an incident, and the same again.
_QUIET_S, _DRIFT_S, _CYCLE_S = 8, 120, 480


def is_in_incident(age_s: float) -> bool:
    return age_s > 0 and 0 < age_s % _CYCLE_S - _QUIET_S < _DRIFT_S


class Market:
    """The champion was trained once. The challenger keeps learning from each label."""

    def __init__(self, started_s: float) -> None:
        self._started_s, self._random = started_s, random.Random(0)
        self._clock_s = started_s - HISTORY_S
        self._due: list[tuple[float, str, dict[Any, float], float]] = []
        self._models = {
            name: linear_model.LinearRegression(optim.SGD(0.002), intercept_lr=0.0)
            for name in ("champion", "challenger")
        }
        for _ in range(8000):
            _, features, price = self._order(_OLD_RATE)
            for model in self._models.values():
                model.learn_one(features, price)

    def _order(self, rate: float = _RATE) -> tuple[str, dict[Any, float], float]:
        city = self._random.choice(list(_BASE_FARES))
        distance, weight = self._random.gauss(0, 1), self._random.gauss(0, 1)
        drifts = city == _DRIFT_CITY and is_in_incident(self._clock_s - self._started_s)
        usual = 18 + _BASE_FARES[city] + 5 * distance + rate * weight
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
