"""Models whose records hold the true value too. One of them goes wrong in a feature."""

import random
from collections.abc import Callable, Iterator
from typing import Any

from r2stream.demo.market import HISTORY_S, is_in_incident

_ROWS_PER_SECOND = 60
_MINUTES_PER_KM = {"bike": 4.0, "scooter": 3.0, "car": 2.5, "van": 2.8}
_BIKE_DELAY_MINUTES = 14.0

Record = dict[str, Any]


def eta(draw: random.Random, has_fault: bool) -> Record:
    vehicle, km = draw.choice(list(_MINUTES_PER_KM)), draw.uniform(0.5, 12)
    expected = 8 + km * _MINUTES_PER_KM[vehicle]
    delay = _BIKE_DELAY_MINUTES * (has_fault and vehicle == "bike")
    features = {"vehicle": vehicle, "km": round(km, 1), "weather": draw.choice(("dry", "dry", "rain"))}
    city = draw.choice(("Berlin", "Lisbon", "Oslo", "Paris"))
    return features | {"city": city, "y_pred": expected, "y_true": draw.gauss(expected + delay, 2.5)}


def demand(draw: random.Random, _has_fault: bool) -> Record:
    """The challenger knows more of what the champion leaves to chance."""
    depot = draw.randrange(1, 7)
    expected, known = draw.gauss(200 + 4 * depot, 50), draw.gauss(0, 11)
    predictions = {"champion": expected, "challenger": expected + known}
    return predictions | {"depot": f"depot {depot}", "y_true": draw.gauss(expected + known, 11)}


def basket(draw: random.Random, _has_fault: bool) -> Record:
    expected = draw.gauss(42, 9)
    return {"y_pred": expected, "y_true": draw.gauss(expected, 3)}


class Forecasts:
    def __init__(self, record: Callable[[random.Random, bool], Record], started_s: float) -> None:
        self._record, self._started_s, self._random = record, started_s, random.Random(record.__name__)
        self._clock_s = started_s - HISTORY_S

    def until(self, time_s: float) -> Iterator[tuple[int, Record]]:
        while self._clock_s < time_s:
            self._clock_s += self._random.expovariate(_ROWS_PER_SECOND)
            record = self._record(self._random, is_in_incident(self._clock_s - self._started_s))
            values = {name: round(value, 2) for name, value in record.items() if isinstance(value, float)}
            yield 0, record | values | {"ts": round(self._clock_s, 3)}
