"""Falls in a period's score that are news: the time of day, or of the week, does not account for them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from r2stream.alerts.rules import MIN_ROWS
from r2stream.alerts.windows import Windows
from r2stream.page.choosing import FALL, FiguresIn, earlier, have_fallen, is_worse
from r2stream.page.seasons import days_before, days_since_like
from r2stream.query.history import History
from r2stream.query.periods import Period
from r2stream.text.buffers import Mask

# For one among many segments, against any of many earlier stretches.
_LASTING_FALL = 1.5


@dataclass(frozen=True)
class Falls:
    history: History
    period: Period
    # The stretch just before it.
    recent: Period
    # The segments that are shown: each by itself, and pooled.
    apart: Callable[[Period], Windows]
    together: FiguresIn

    def days_since_like(self, reference: Period, figures_in: FiguresIn) -> Any:
        return days_since_like(self.history, self.period, reference, lambda each: figures_in(each)["loss"])

    def _is_lower(self, figures_in: FiguresIn, reference: Period, by: float) -> Any:
        """One window may be too small to show a fall that it shares with those before it."""
        now, lately, before = map(figures_in, (self.period, self.recent, reference))
        is_shared = (now["n"] >= MIN_ROWS) & (now["loss"] > (lately["loss"] + before["loss"]) / 2)
        is_shared &= have_fallen(lately, before, _LASTING_FALL) & (now["rmse"] > before["rmse"])
        return have_fallen(now, before, by) | is_shared

    def of(self, figures_in: FiguresIn, reference: Period, by: float = FALL) -> Any:
        fallen = self._is_lower(figures_in, reference, by)
        return fallen & (self.days_since_like(reference, figures_in) == 0) if np.any(fallen) else fallen

    def of_segments(self, reference: Period, by: float = FALL) -> Mask:
        fallen: Mask = self.of(self.apart, reference, by)
        have_all_fallen = fallen.any() and is_worse(self.together(self.period), self.together(reference))
        # A small segment may not show a season that they all share.
        if have_all_fallen and (days := int(self.days_since_like(reference, self.together))):
            then = self.apart(days_before(self.history, self.period, days))
            fallen &= have_fallen(self.apart(self.period), then) | (then["n"] < MIN_ROWS)
        return fallen

    def worst_segment(self) -> int | None:
        """Of those that fell last. The pooled score may not show it, and in a day it would be the norm."""
        now, recent = self.apart(self.period), self.recent
        # Each is held only against its last good stretch, or a weekly pattern would be a fall from its first week.
        is_open = now["n"] >= MIN_ROWS
        for stretch in chain([recent], earlier(self.history, recent)) if is_open.any() else ():
            by, before = FALL if stretch is recent else _LASTING_FALL, self.apart(stretch)
            is_lower = is_open & self._is_lower(self.apart, stretch, by)
            if is_lower.any() and (fallen := is_lower & self.of_segments(stretch, by)).any():
                return int(np.where(fallen, now["loss"] - before["loss"], -np.inf).argmax())
            is_open &= ~is_lower
        return None
