"""The list of segments for a scope's period."""

from functools import cached_property
from typing import Any

import numpy as np

from r2stream.alerts.flow import SEGMENT_SILENT
from r2stream.alerts.windows import Windows
from r2stream.errors import InputError
from r2stream.jit import Floats, Ints
from r2stream.page.choosing import have_fallen
from r2stream.page.question import Selection
from r2stream.page.scope import Scope, name_of
from r2stream.page.series import shown_of
from r2stream.query.periods import Period
from r2stream.query.results import pool
from r2stream.stats.figures import STATUSES
from r2stream.stats.keys import MAX_PANE
from r2stream.text.buffers import Mask
from r2stream.text.times import NO_TIME, format_time

_SPARK_POINTS = 40
# With so many rows to be expected, none is no chance.
_MISSED_ROWS = 10


class Segments:
    def __init__(self, scope: Scope, listed: Mask) -> None:
        self._scope, self._listed, self._question = scope, listed, scope.question
        self._heard = scope.history.without_silent(listed)
        grouping = scope.history.grouping(scope.question.by or None)
        self._named, self._size = grouping.segments, len(grouping.segments)
        self._groups = np.arange(len(listed)) if grouping.numbers is None else grouping.numbers
        self._now, self._before = self._windows(scope.period), self._windows(scope.reference)
        cases = scope.history.checkpoint.alerts.cases if scope.is_newest else ()
        self._firing = [case for case in cases if case.is_open and 0 <= case.number < len(listed)]

    def _windows(self, period: Period) -> Windows:
        totals = self._scope.explainer.totals(period)
        pooled = pool(totals.where(self._heard[totals.keys]), self._groups)[0]
        return Windows(pooled, self._size, period.low, period.high)

    def _select(self, group: int) -> Selection:
        return dict(zip(self._named.by, self._named.names[group], strict=True))

    def _alerts(self, rule: str | None = None) -> Ints:
        numbers = [
            case.number for case in self._firing if self._listed[case.number] and rule in (None, case.rule)
        ]
        return np.bincount(self._groups[numbers], minlength=self._size)

    @cached_property
    def _harm(self) -> Floats:
        """The squared error beyond its own usual, or else the others'. An invalid row counts as a guess."""
        now, before = self._now, self._before
        errors, weights, old_errors, old_weights = (
            np.nan_to_num(each[name]) for each in (now, before) for name in ("ss_res", "weight")
        )
        known = before if old_weights.any() else now
        others = np.nansum(known["ss_res"]) / np.nansum(known["weight"])
        usual = np.where(before["n"] > 1, old_errors / old_weights, others)
        spread = np.nansum(known["ss_tot"]) / known["n"].sum()
        guess = np.where(before["n"] > 1, before["ss_tot"] / before["n"], spread)
        invalid = np.nan_to_num(now["invalid"] * now["rows"] * guess)
        return np.nan_to_num(errors - weights * usual) + invalid

    def _order(self, groups: Ints) -> Ints:
        """Each sort puts the worst first, and its minus the best."""
        now, name = self._now, self._question.sort.removeprefix("-")
        figure = self._question.figure
        change = now[figure] - self._before[figure]
        keys = {
            "harm": -self._harm,
            "name": self._named.ranks(),
            "change": change if figure in ("r2", "skill") else -np.abs(change),
            "error_share": -now["ss_res"],
            **{each: -np.abs(now[each]) for each in shown_of(self._scope.history)},
            "r2": np.where(now["skipped"] > now["n"], -np.inf, now["r2"]),
            "skill": now["skill"],
        }
        if name not in keys:
            raise InputError(f"sort is one of: {', '.join(keys)}; or one of them after a minus")
        sign = 1 if name == self._question.sort else -1
        has_fallen = have_fallen(now, self._before)
        if self._scope.is_newest and (fall := self._scope.fall_of_segments):
            has_fallen[self._groups[fall.segments & self._listed]] = True
        is_calm = (self._alerts() == 0) & ~has_fallen & (name == "harm")
        return groups[np.lexsort((sign * keys[name][groups], sign * is_calm[groups]))]

    def _found(self, among: Mask) -> Ints:
        words, groups = self._question.search.casefold().split(), np.flatnonzero(among)
        if not words:
            return groups
        names = (name_of(self._select(group)).casefold() for group in groups.tolist())
        return groups[[all(word in name for word in words) for name in names]]

    def _sparklines(self, groups: Ints) -> Floats:
        if self._scope.history.axis.step is None:
            return np.empty((len(groups), 0))
        lines = np.full(self._size, -1)
        lines[groups] = range(len(groups))
        own = np.where(self._heard, lines[self._groups], -1)
        return self._scope.grid(_SPARK_POINTS, own >= 0).of_groups(own, len(groups))[self._question.figure]

    def _rows(self, groups: Ints) -> list[dict[str, Any]]:
        now, before, figure = self._now, self._before, self._question.figure
        columns = {name: now[name] for name in (*shown_of(self._scope.history), "coverage")} | {
            "n": now["n"].astype(int),
            "skipped": np.nan_to_num(now["skipped"]).astype(int),
            "reference_r2": before["r2"],
            "reference_value": before[figure] if figure != "n" else self._expected,
            "error_share": np.nan_to_num(now["ss_res"] / np.nansum(now["ss_res"])),
            "harm": self._harm,
            "harm_share": np.nan_to_num(self._harm.clip(min=0) / self._harm.clip(min=0).sum()),
            "alerts": self._alerts(),
        }
        statuses = now["status"]
        return [
            {"select": self._select(group), "name": name_of(self._select(group))}
            | {name: values[group].item() for name, values in columns.items()}
            | {"status": STATUSES[int(statuses[group])], "sparkline": spark}
            for group, spark in zip(groups.tolist(), self._sparklines(groups).tolist(), strict=True)
        ]

    @cached_property
    def _expected(self) -> Floats:
        """How many rows the period would have at the reference's rate."""
        period, reference = self._scope.period, self._scope.reference
        return self._before["rows"] * (period.high - period.low) / max(reference.high - reference.low, 1)

    def _last_rows_us(self) -> Ints:
        """When each group's rows ended, if that was before the period."""
        history, last_us = self._scope.history, np.full(self._size, NO_TIME)
        current, activity = history.frontier.current, history.checkpoint.activity
        listed = history.frontier.segments_from(history.horizon)
        listed = listed[self._listed[listed] & (current[listed] > -MAX_PANE)]
        if activity:
            np.maximum.at(
                last_us, self._groups[listed], activity.of_segments(len(current))["wall_us"][listed]
            )
        elif history.axis.is_time:
            np.maximum.at(last_us, self._groups[listed], history.axis.starts_of(current[listed] + 1))
            last_us[last_us > history.axis.start_of(self._scope.period.low)] = NO_TIME
        return last_us

    def _silent(self) -> dict[str, Any]:
        """Those that had rows before the period, and have none in it."""
        history, last_us = self._scope.history, self._last_rows_us()
        had_rows = (self._before["rows"] > 0) & history.axis.is_time
        if history.checkpoint.activity:
            had_rows[self._groups[self._listed & ~self._heard]] = True
        is_silent = (self._now["rows"] == 0) & (had_rows | ((last_us > NO_TIME) & history.axis.is_time))
        is_missed = (self._expected >= _MISSED_ROWS) | (self._alerts(SEGMENT_SILENT) > 0)
        groups = self._found(is_silent)
        groups = groups[np.lexsort((~last_us[groups], -self._expected[groups], ~is_missed[groups]))]
        rows = [
            {
                "select": self._select(group),
                "name": name_of(self._select(group)),
                "expected_rows": float(self._expected[group]),
                "is_missed": bool(is_missed[group]),
                "last_row": format_time(int(last_us[group])) if last_us[group] not in (0, NO_TIME) else None,
            }
            for group in groups[: self._question.limit].tolist()
        ]
        return {"silent_count": len(groups), "silent": rows}

    @np.errstate(all="ignore")
    def described(self) -> dict[str, Any]:
        scope, limit = self._scope, self._question.limit
        groups = self._order(self._found(self._now["rows"] > 0))
        offset = min(self._question.offset, max(len(groups) - 1, 0) // limit * limit)
        return {
            "start": scope.history.edge(scope.period.low),
            "end": scope.history.edge(scope.period.high),
            "count": len(groups),
            "offset": offset,
            "segments": self._rows(groups[offset : offset + limit]),
        } | self._silent()
