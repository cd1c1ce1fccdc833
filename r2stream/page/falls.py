"""Falls in a score that are news: the time of day, or of the week, does not account for them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from r2stream.alerts.absences import version_fields
from r2stream.alerts.rules import MIN_ROWS
from r2stream.alerts.siblings import siblings_of
from r2stream.alerts.windows import Windows
from r2stream.page.choosing import FALL, TELLING_ROWS, Figures, FiguresIn, have_fallen, is_worse
from r2stream.page.looks import Look
from r2stream.page.seasons import days_since_like
from r2stream.query.periods import Period
from r2stream.text.buffers import Mask

# For one among many segments, against any of many earlier stretches.
_LASTING_FALL = 1.5
_COMPARED = ("n", "loss", "loss_doubt", "rmse")


class Fall(NamedTuple):
    # Those that have fallen in this period since this stretch.
    period: Period
    stretch: Period
    segments: Mask
    worst: int
    # Its R² then, or else that of the versions before it.
    r2_before: float


def _loss_in(figures_in: FiguresIn, period: Period) -> Any:
    return figures_in(period)["loss"]


def _is_lower(now: Figures, lately: Figures, before: Figures, by: float) -> Any:
    """One window may be too small to show a fall that it shares with those before it."""
    is_shared = (now["n"] >= MIN_ROWS) & (now["loss"] > (lately["loss"] + before["loss"]) / 2)
    is_shared &= have_fallen(lately, before, _LASTING_FALL) & (now["rmse"] > before["rmse"])
    return have_fallen(now, before, by) | is_shared


@dataclass(frozen=True)
class Falls:
    look: Look
    # The segments that are shown: each by itself, and pooled.
    apart: Callable[[Period], Windows]
    together: FiguresIn

    def days_since_like(self, reference: Period, figures_in: FiguresIn) -> int:
        return int(days_since_like(*self.look[:2], reference, partial(_loss_in, figures_in)))

    def has_fallen(self, figures_in: FiguresIn, reference: Period) -> bool:
        """Of one set of rows."""
        now, lately, before = map(figures_in, (self.look.period, self.look.recent, reference))
        return _is_lower(now, lately, before, FALL) and not self.days_since_like(reference, figures_in)

    def _or_earlier_versions(self, period: Period) -> Figures:
        """A segment that had no rows then gets the worst figures of its other versions."""
        own, segments = self.apart(period), self.look.history.segments
        if not (versions := version_fields(segments.by)):
            return own
        is_known, most = own["n"] >= MIN_ROWS, siblings_of(segments).most
        return {
            name: np.where(is_known, own[name], most(np.where(is_known, own[name], np.nan), versions))
            for name in _COMPARED
        }

    def _are_lower(self, look: Look, stretch: Period) -> Mask:
        now, by = self.apart(look.period), FALL if stretch is self.look.recent else _LASTING_FALL
        lately, before = self.apart(look.recent), self._or_earlier_versions(stretch)
        is_lower: Mask = _is_lower(now, lately, before, by)
        if not is_lower.any():
            return is_lower
        # A small segment may not show a season that they all share. It must have fallen beyond that.
        pooled_loss = partial(_loss_in, self.together)
        move = pooled_loss(look.period) - pooled_loss(stretch)
        if move > 0 and look.is_seasonal(stretch, pooled_loss):
            in_season = {name: before[name] for name in _COMPARED} | {"loss": before["loss"] + move}
            is_lower &= _is_lower(now, lately, in_season, by)
        return is_lower

    def among_segments(self) -> Fall | None:
        """The plainest and newest that the pooled score does not show."""
        narrower = self.apart(self.look.period)
        is_open = np.ones(narrower.size, np.bool_)
        loss_in = partial(_loss_in, self._or_earlier_versions)
        for look in self.look.widened():
            now = self.apart(look.period)
            is_open &= ~is_worse(now, narrower, errors=2)  # It has mended since.
            if news := look.news(is_open & (now["n"] >= MIN_ROWS), partial(self._are_lower, look), loss_in):
                stretch, found = news
                worst = int(np.where(found, now["loss"] - loss_in(stretch), -np.inf).argmax())
                return Fall(look.period, stretch, found, worst, -np.expm1(loss_in(stretch)[worst]))
            is_open &= (now["n"] < TELLING_ROWS) & (np.maximum(now["n"], self.apart(look.recent)["n"]) > 0)
            if not is_open.any():
                break
            narrower = now
        return None
