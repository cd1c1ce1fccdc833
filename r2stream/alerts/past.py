"""Earlier windows, which rules compare with. They seldom change, so they are read once and remembered."""

from collections.abc import Collection

import numpy as np

from r2stream.alerts.windows import Windows
from r2stream.jit import Floats
from r2stream.query.history import History
from r2stream.query.periods import Period, totals_of
from r2stream.stats.panes import NO_PANES
from r2stream.text.durations import DAY_US, MINUTE_US
from r2stream.text.times import from_local, to_local

_REMEMBERED = (
    "rows",
    "n",
    "usable_predictions",
    "loss",
    "row_doubt",
    "ss_tot",
    "target_std",
    "pred_mean",
    "pred_std",
)
# Late rows may still change a window, so it is read again after this many more, and no sooner than this.
_FRESH_WINDOWS = 16
_FRESH_US = 10 * MINUTE_US
_SEASONS_DAYS = ((1, 2), (7, 14))


class Past:
    def __init__(self) -> None:
        self._held: dict[tuple[int, int, bool, int], tuple[int, Windows]] = {}

    def move_to(self, history: History, now_us: int) -> None:
        self.history, self._now_us = history, now_us
        self._held = {key: held for key, held in self._held.items() if now_us < held[0]}

    def forget(self, changed: Collection[int] | None = None) -> None:
        """All, or those that start in these tumbling windows."""
        length = self.history.length
        self._held = {
            key: held
            for key, held in self._held.items()
            if changed is not None and key[0] // length not in changed
        }

    def total(self, low: int, high: int) -> Windows:
        history, size = self.history, len(self.history.frontier.current)
        key = (low, high, high <= history.provisional_from, history.segments.renames)
        if key not in self._held:
            # Segments have their own row numbers, so each one's newest pane counts as the newest of all.
            newest = history.newest_end - 1 if history.axis.in_rows else None
            totals = totals_of(history, Period(low, high, newest)) if high > history.horizon else NO_PANES
            is_old = history.axis.is_time and high <= history.newest_end - 2 * history.length
            fresh_us = max(_FRESH_WINDOWS * history.window_us, _FRESH_US) if is_old else 0
            self._held[key] = self._now_us + fresh_us, Windows(totals, size, low, high).with_only(_REMEMBERED)
        found = self._held[key][1]
        found.size = size
        return found

    def grid(self, end: int, length: int, count: int, name: str) -> Floats:
        """A row for each of the `count` windows before `end`, newest first."""
        return np.array(
            [self.total(high - length, high)[name] for high in range(end, end - count * length, -length)]
        )

    def seasons(self, pane: int, length: int) -> list[list[int]]:
        """The panes at the same time of day, one and two days earlier; and one and two weeks earlier."""
        axis, zone = self.history.axis, self.history.settings.timezone
        if not axis.is_time:
            return []
        local_us = to_local(np.array([axis.start_of(pane)]), zone)
        earlier = (
            axis.panes_of(from_local(local_us - DAY_US * np.array(days), zone)) for days in _SEASONS_DAYS
        )
        return [panes.tolist() for panes in earlier if panes[0] + length <= pane]

    def seasonal(self, low: int, name: str, sign: int = 1) -> Floats:
        """The most (by `sign`) that this time of day, or of the week, has brought both times. NaN if unknown."""
        length, most = self.history.length, np.full(len(self.history.frontier.current), np.nan)
        for panes in self.seasons(low, length):
            around = [sign * self.grid((pane // length + 2) * length, length, 3, name) for pane in panes]
            # The day after yesterday is today, which is what is being judged.
            around = [rows[int(low - pane < 2 * length) :] for pane, rows in zip(panes, around, strict=True)]
            most = np.fmax(most, np.fmin.reduce([np.fmax.reduce(rows) for rows in around]))
        return most if sign > 0 else -most

    def usual_rows(self, low: int, high: int) -> Floats:
        """The fewest that this stretch has had on earlier weeks, or failing that, days. NaN if unknown."""
        usual = np.full(len(self.history.frontier.current), np.nan)
        seasons = self.seasons(low, 1)
        for panes in seasons:
            week = low - seasons[-1][0]
            found = []
            for pane in panes:
                had_begun = self.total(pane - week, pane)["rows"] > 0
                found.append(
                    np.where(had_begun, self.total(pane, min(pane + high - low, low))["rows"], np.nan)
                )
            fewest = np.fmin.reduce(found)
            usual = np.where(np.isnan(fewest), usual, fewest)
        return usual
