"""Reading a state file: any window, range and grouping is a merge of its panes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from r2stream.errors import InputError, StateError
from r2stream.jit import Ints
from r2stream.join.notes import JoinNotes
from r2stream.query.results import Results, column_names
from r2stream.rows.segments import Segments
from r2stream.settings import PREDICTOR, Settings
from r2stream.stats.keys import MAX_PANE, segment_major
from r2stream.stats.panes import NO_PANES, Panes, regroup
from r2stream.stats.windows import Marks, marked_windows
from r2stream.store.database import Database, StatePath
from r2stream.store.frontier import Frontier
from r2stream.store.pane_table import PaneTable
from r2stream.text.buffers import Mask
from r2stream.text.conditions import by_field, spellings
from r2stream.text.durations import Length, parse_window
from r2stream.text.times import MAX_TIME_US, format_time, parse_time


@dataclass(frozen=True)
class Grouping:
    """Stored segments, merged into fewer."""

    segments: Segments
    # Each stored segment's number in `segments`; None if they are the stored ones.
    numbers: Ints | None


def results_of(settings: Settings, segments: Segments, reading: object, *, typed: bool) -> Results:
    join = reading if isinstance(reading, JoinNotes) else None
    provisional_from = join.provisional_from if join else MAX_PANE
    length = settings.steps_per_window
    return Results(
        segments, settings.axis, length, column_names(settings), settings.n_features, provisional_from, typed
    )


class History:
    """One commit of a state file. Use it inside a transaction of its database."""

    def __init__(self, database: Database, segments: Segments | None = None) -> None:
        """`segments` from an earlier reading of the same file saves loading them again."""
        self.database = database
        self.checkpoint = checkpoint = database.load()
        if checkpoint.settings is None:
            raise StateError(f"{database.name} holds nothing yet")
        self.settings = Settings.of(**checkpoint.settings)
        self.axis, self.length = self.settings.axis, self.settings.steps_per_window
        self.panes = PaneTable(database, checkpoint)
        if segments is None or segments.renames != checkpoint.segment_renames:
            segments = Segments(self.settings.by, 0, renames=checkpoint.segment_renames)
        self.segments = segments
        self.segments.number(database.load_segments(len(self.segments)), limited=False)
        self.frontier = Frontier(checkpoint.outbox)
        self.join, self.horizon = checkpoint.join, checkpoint.horizon
        self.provisional_from = self.join.provisional_from if self.join else MAX_PANE

    @cached_property
    def newest_end(self) -> int:
        """The pane after the newest that has begun."""
        return int(self.frontier.current.max(initial=-MAX_PANE)) + 1

    @cached_property
    def first_pane(self) -> int:
        return (self.panes.extent(self.horizon) or (self.newest_end,))[0]

    @property
    def window_us(self) -> int:
        """0 unless windows are of time."""
        return self.length * self.axis.step.amount if self.axis.step and self.axis.is_time else 0

    def grouping(self, by: Sequence[str] | None) -> Grouping:
        """Models that are compared stay apart: they are of the same rows."""
        stored, reference = self.segments, self.settings.reference
        if by is not None and reference:
            by = list(dict.fromkeys([*by, reference[0]]))
        if by is None or tuple(by) == stored.by:
            return Grouping(stored, None)
        groups, picks = Segments(by, len(stored) + 1), [self._field_index(field) for field in by]
        numbers = groups.number(tuple(name[pick] for pick in picks) for name in stored.names)
        return Grouping(groups, numbers.astype(np.int64))

    def _field_index(self, field: str) -> int:
        if field not in self.segments.by:
            raise InputError(
                f'there is no segment field "{field}"; the state has: {", ".join(self.segments.by) or "none"}'
            )
        return self.segments.by.index(field)

    def select(self, values: Mapping[str, str | None]) -> Mask:
        """Which segments have all of these values."""
        chosen = np.ones(len(self.segments), np.bool_)
        for field, value in values.items():
            index = self._field_index(field)
            chosen &= np.array([name[index] == value for name in self.segments.names], np.bool_)
        return chosen

    def matching(self, conditions: Sequence[str]) -> Mask:
        """Which segments meet these, as --where takes them."""
        chosen = self.select({})
        for field, condition in by_field(conditions).items():
            chosen &= condition.is_met(partial(self._has_one_of, field))
        return chosen

    def of_one_predictor(self, selection: Mapping[str, str | None]) -> dict[str, str | None]:
        """The first, unless it names one. Several together would count each row several times."""
        return (
            {PREDICTOR: self.settings.y_pred[0], **selection} if self.settings.predictors else dict(selection)
        )

    def _has_one_of(self, field: str, values: Sequence[str]) -> Mask:
        index, texts = self._field_index(field), {text for value in values for text in spellings(value)}
        return np.array([name[index] in texts for name in self.segments.names], np.bool_)

    @cached_property
    def silences(self) -> Ints:
        """By segment, as `Activity` counts them. A window of time needs none: it has no rows of a silent one."""
        activity, size = self.checkpoint.activity, len(self.segments)
        return activity.silences(size) if activity else np.zeros(size, np.int64)

    def without_silent(self, chosen: Mask) -> Mask:
        """A segment's last window of rows must not pass for its newest. It can still be asked for by itself."""
        heard = chosen & (self.silences == 0)
        return heard if heard.any() else chosen

    def settled_ends(self) -> Ints:
        """By segment: the last pane of the newest window that is not provisional."""
        return np.minimum(self.frontier.current, self.provisional_from - 1)

    def windows_ending(self, ends: Ints, length: int) -> Panes:
        """One window a segment, where it has rows and was not pruned, keyed by its last pane."""
        segments = np.flatnonzero(ends - length + 1 >= max(self.horizon, 1 - MAX_PANE))
        starts = segment_major(segments, ends[segments])
        slices = [
            each for each in marked_windows(self.panes, Marks(starts, starts + 1), length) if len(each.keys)
        ]
        slices = slices or [NO_PANES]
        return regroup(*(np.concatenate(column) for column in zip(*slices, strict=True)))

    def edge(self, pane: int) -> str | int | None:
        """Where a pane starts, as results give it."""
        if self.axis.step is None:
            return None
        start = self.axis.start_of(pane)
        return start if self.axis.in_rows else format_time(min(max(start, -MAX_TIME_US), MAX_TIME_US))

    def bound(self, value: Any, name: str, *, round_up: bool) -> int:
        """The pane edge at a time or row number."""
        if self.axis.step is None:
            raise InputError(f"{name} needs panes, and {self.database.name} was kept without a window")
        if self.axis.in_rows:
            if not str(value).isdecimal():
                raise InputError(f"{name} is a row number here, not {value!r}")
            step = self.axis.step.amount
            return min(-(-int(value) // step) if round_up else int(value) // step, MAX_PANE)
        time_us = parse_time(value, name, self.settings.timezone, self.settings.time_format)
        return self.axis.pane_at(time_us - 1) + 1 if round_up else self.axis.pane_at(time_us)

    def start_of_last(self, length: Length, name: str, end: int) -> int:
        """The pane edge that is so long before `end`, or just longer."""
        span, step = parse_window(length, name), self.axis.step
        if step is None:
            raise InputError(f"{name} needs panes, and {self.database.name} was kept without a window")
        if span.in_rows != step.in_rows:
            raise InputError(f"{name} must be in the step's unit, like {step}")
        return max(end + -span.amount // step.amount, -MAX_PANE)


@contextmanager
def opened_history(state: StatePath) -> Iterator[History]:
    with closing(Database(state, write=False)) as database, database.transaction():
        yield History(database)
