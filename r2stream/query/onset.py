"""When a change began and ended. Time is cut into parts, and those around the change are cut again."""

from itertools import pairwise

import numpy as np

from r2stream.jit import Floats, Ints
from r2stream.query.history import History
from r2stream.query.periods import Period, totals_of
from r2stream.stats.figures import Report
from r2stream.text.buffers import Mask

# How many states one cut may read, which decides its parts.
_STATES, _MIN_PARTS, _MAX_PARTS = 20_000, 4, 24
# Logarithms of the odds at which the start of a period, and its end, are taken to be like the reference.
_LIKELY_CALM, _SURELY_CALM = 5.0, 15.0
# A variance is taken to be at least this share of the other.
_PERFECT = 1e-12


def _cut(history: History, low: int, high: int) -> list[int]:
    """Where rows are, at the edges of roll-ups."""
    if history.axis.is_time:
        low, high = history.panes.extent(low, high) or (low, low)
    parts = min(max(_STATES // max(len(history.segments), 1), _MIN_PARTS), _MAX_PARTS)
    stride = max(-(-(high - low) // parts), 1)
    level = max(level for level in history.panes.levels if level <= 2 * stride - 1)
    stride = -(-stride // level) * level
    return [low, *range((low // stride + 1) * stride, high, stride), high]


class Onsets:
    """It remembers what it has read, since alerts ask of many segments in turn."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._parts: dict[Period, tuple[Ints, Floats]] = {}

    def _sums(self, part: Period, chosen: Mask, centre: float | None) -> tuple[float, float]:
        """The weight, and the sum of squares of the errors, or else of the targets about `centre`."""
        if part not in self._parts:
            keys, states = totals_of(self._history, part)
            self._parts[part] = (
                keys,
                np.array([states[name] for name in ("weight", "ss_res", "ss_tot", "y_mean")]),
            )
        keys, sums = self._parts[part]
        weights, errors, spreads, means = sums[:, chosen[keys]]
        return weights.sum(), (errors if centre is None else spreads + weights * (means - centre) ** 2).sum()

    def find(
        self, period: Period, reference: Period, chosen: Mask, now: Report, before: Report, *, of_target: bool
    ) -> tuple[int | None, int | None]:
        """The edges of the stretch that reaches into the period, and is most like it. None where it has none."""
        history = self._history
        new, old = (max(each.target_std if of_target else each.rmse, 1e-100) ** 2 for each in (now, before))
        if reference.high > period.high or reference.low >= period.low or new == old:
            return None, None
        new, old = max(new, _PERFECT * old), max(old, _PERFECT * new)
        # The square at which a normal error is as likely with one variance as with the other.
        middle = np.log(new / old) / (1 / old - 1 / new)
        start = max(reference.low, history.horizon)
        edges = sorted(
            {
                start,
                *_cut(history, start, period.low),
                period.low,
                *_cut(history, period.low, period.high),
                period.high,
            }
        )
        while True:
            parts = [period._replace(low=low, high=high) for low, high in pairwise(edges)]
            centre = now.target_mean if of_target else None
            weights, squares = np.array([self._sums(part, chosen, centre) for part in parts]).T
            # An earlier incident, however bad, must not outweigh the calm that followed it.
            is_earlier = np.array(edges[1:]) <= period.low
            squares = np.where(is_earlier, np.minimum(squares, weights * max(new, old)), squares)
            leads = np.concatenate(([0], (np.sign(new - old) * (squares - weights * middle)).cumsum()))
            rises = np.where(np.append(False, ~is_earlier), leads - np.minimum.accumulate(leads), -1)
            if rises.max() <= 0:
                return None, None
            stop = int(rises.argmax())
            first = stop - int(leads[stop::-1].argmin())
            odds = leads * abs(1 / old - 1 / new) / 2 * now.n / weights[~is_earlier].sum()
            has_ended, opening = bool(odds[stop] - odds[-1] > _SURELY_CALM), int(is_earlier.sum())
            if first > opening and odds[opening] - odds[first] < _LIKELY_CALM:
                first = opening
            around = [
                part
                for place in (first, stop)[: 1 + has_ended]
                for part in parts[max(place - 1, 0) : place + 1]
            ]
            finer = {edge for part in around for edge in _cut(history, *part[:2])}
            if finer <= set(edges):
                return edges[first] if weights[:first].any() else None, edges[stop] if has_ended else None
            edges = sorted({*edges, *finer})
