"""Times as the reader sees them: in one zone, which each of them names."""

import re
from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from r2stream.jit import Ints
from r2stream.query.history import History
from r2stream.query.periods import Period
from r2stream.text.times import EPOCH, MAX_TIME_US, check_timezone, to_local

_INSTANT = re.compile(r"(?<![=\w])(?:1[6-9]|2[0-2])\d\d-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{6})?Z")


class Zone:
    def __init__(self, history: History, name: str | None) -> None:
        self.name = check_timezone(name or history.settings.timezone)
        self._axis, self._zone = history.axis, ZoneInfo(self.name)

    def _said(self, time: datetime) -> str:
        local = time.astimezone(self._zone)
        return f"{local.isoformat(' ')[: 19 if local.second else 16]} {local.tzname()}"

    def time(self, time_us: int) -> str:
        return self._said(EPOCH + timedelta(microseconds=min(max(time_us, -MAX_TIME_US), MAX_TIME_US)))

    def retold(self, text: str) -> str:
        """With the instants that results give in UTC. A segment's value, which follows =, stays."""

        def retell(found: re.Match[str]) -> str:
            try:
                return self._said(datetime.fromisoformat(found[0]))
            except ValueError:
                return found[0]

        return _INSTANT.sub(retell, text)

    def edge(self, pane: int) -> str:
        start = self._axis.start_of(pane)
        return self.time(start) if self._axis.is_time else f"row {start:,}"

    def between(self, start: int, end: int) -> str:
        """Of two times, or row numbers."""
        if not self._axis.is_time:
            return f"rows {start:,} to {end:,}"
        (day, clock, zone), (last_day, *last) = (self.time(each).split() for each in (start, end))
        opening = f"{day} {clock}" + f" {zone}" * (zone != last[1])
        return " ".join((opening, "to", *[last_day] * (last_day != day), *last))

    def period(self, period: Period) -> str:
        return self.between(*map(self._axis.start_of, period[:2])) if self._axis.step else "all rows"

    def positions(self, starts: Ints) -> list[Any]:
        """On a chart's axis, of rising times or row numbers. An hour that the clock repeats is squeezed in once."""
        if not (self._axis.is_time and len(starts)):
            return list(starts.tolist())
        local = to_local(starts.clip(-MAX_TIME_US, MAX_TIME_US), self.name)
        is_sure = (local == np.maximum.accumulate(local)) & (
            local == np.minimum.accumulate(local[::-1])[::-1]
        )
        if is_sure.any():
            local = np.where(
                is_sure, local, np.interp(starts, starts[is_sure], local[is_sure]).astype(np.int64)
            )
        return list(np.datetime_as_string(local.view("M8[us]"), "ms").tolist())
