"""What a monitor is told, checked once, and what a state file remembers of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from r2stream.errors import InputError, StateError
from r2stream.stats.keys import SEGMENT_MASK
from r2stream.text.axis import Axis
from r2stream.text.conditions import Conditions as Conditions
from r2stream.text.conditions import condition_texts, listed, number_spellings
from r2stream.text.durations import Length, Span, format_duration, parse_duration, parse_span
from r2stream.text.times import TimeReader, check_timezone

MAX_STEPS_PER_WINDOW = 100_000
# The segment field that named outputs add, and the word for lists that hold rows.
OUTPUT = "output"
_AS_ROWS = ("rows",)
# Changing one of these would mix two meanings in the stored panes.
FIXED = ("y_true", "y_pred", "weight", "time", "by", "where", "step", "timezone", "id", "outputs")
_FIXED_FOR_LABELS = ("label_id", "label_time", "label_where")

Names = str | Sequence[str] | None


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


# Settings hold lengths as text, and a short run asks for them many times.
_span = lru_cache(256)(parse_span)


def _names(names: Any, setting: str) -> tuple[str, ...]:
    names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in names:
        _check_is_name(name, setting)
    return tuple(dict.fromkeys(names))


def _output_names(outputs: Names) -> tuple[str, ...]:
    names = [
        str(name).strip() for name in (outputs.split(",") if isinstance(outputs, str) else outputs or ())
    ]
    if "" in names or len(set(names)) < len(names):
        raise InputError(f'--outputs takes a different name for each position, or rows; not "{outputs}"')
    return tuple(names)


def _check_is_name(name: Any, setting: str) -> None:
    if not isinstance(name, str):
        raise InputError(
            f"{flag(setting)} takes the name of a field, not {type(name).__name__}. "
            'An index of pandas that has no name is "index"'
        )


@dataclass(frozen=True)
class Settings:
    """Lengths are in their canonical spelling. `Settings.of` takes them as users write them."""

    y_true: str = "y_true"
    y_pred: str = "y_pred"
    weight: str | None = None
    time: str | None = None
    by: tuple[str, ...] = ()
    where: tuple[str, ...] = ()
    window: str | None = None
    step: str | None = None
    timezone: str = "UTC"
    time_format: str | None = None
    decimal: str | None = None
    n_features: int | None = None
    max_segments: int = 100_000
    retain: str | None = None
    id: tuple[str, ...] = ()
    label_id: tuple[str, ...] = ()
    label_time: str | None = None
    label_where: tuple[str, ...] = ()
    max_delay: str | None = None
    mature_after: str | None = None
    outputs: tuple[str, ...] = ()
    # Other spellings of the numbers in `where` and `label_where`. They are not stored.
    also_where: tuple[str, ...] = ()
    also_label_where: tuple[str, ...] = ()

    @classmethod
    def of(cls, **given: Any) -> "Settings":
        given = {name: value for name, value in given.items() if value is not None}
        for name in given.keys() & {"by", "id", "label_id"}:
            given[name] = _names(given[name], name)
        for name in given.keys() & {"y_true", "y_pred", "weight", "time", "label_time"}:
            _check_is_name(given[name], name)
        given["outputs"] = _output_names(given.get("outputs"))
        if given["outputs"] not in ((), _AS_ROWS):
            given["by"] = _names([*given.get("by", ()), OUTPUT], "by")
        for name in given.keys() & {"where", "label_where"}:
            conditions = listed(given[name])
            given[name] = condition_texts(conditions, flag(name))
            given[f"also_{name}"] = number_spellings(conditions)
        if "timezone" in given:  # A zone object prints as its name.
            given["timezone"] = str(given["timezone"])
        for name in given.keys() & {"window", "step"}:
            given[name] = str(parse_span(given[name], flag(name)))
        for name in given.keys() & {"retain", "max_delay", "mature_after"}:
            is_zero = name == "mature_after" and given[name] in (0, "0", "0s")
            given[name] = "0s" if is_zero else format_duration(parse_duration(given[name], flag(name)))
        given["label_id"] = given.get("label_id") or given.get("id", ())
        return cls(**given)

    def duration_us(self, name: str) -> int | None:
        length: Length | None = getattr(self, name)
        return None if length is None else 0 if length == "0s" else parse_duration(length, flag(name))

    @property
    def output_names(self) -> tuple[str, ...]:
        """Empty where lists hold rows."""
        return () if self.outputs == _AS_ROWS else self.outputs

    @property
    def axis(self) -> Axis:
        return Axis(None if self.step is None else _span(self.step, "--step"), self.timezone)

    @property
    def steps_per_window(self) -> int:
        return 1 if self.window is None else steps_in(_span(self.window, "--window"), self.axis.step)

    def resolved(
        self, stored: Mapping[str, Any] | None, state_name: str = "", *, live: bool = False
    ) -> "Settings":
        """With defaults filled in, from the state file where it has them, and checked against it.

        A `live` topic with no window gets 1h by 1m.
        """
        old = None if stored is None else Settings.of(**stored)
        new = self
        if old is not None:
            inherited = ("window", "step", "max_delay", "mature_after", "n_features")
            new = replace(
                new, **{name: getattr(old, name) for name in inherited if getattr(new, name) is None}
            )
        elif new.window is None and live:
            new = replace(new, window="1h", step=new.step or "1m")
        elif new.step is None:
            new = replace(new, step=new.window)
        if old is not None:
            new.check_same(old, f"{state_name} was made with", FIXED + _FIXED_FOR_LABELS)
            if (new.duration_us("max_delay") or 0) < (old.duration_us("max_delay") or 0) or (
                new.max_delay and not old.max_delay
            ):
                raise StateError(
                    f"{state_name} was made with --max-delay {old.max_delay or 'unset'}, which may only rise"
                )
        new._check()
        return new

    def check_same(self, other: "Settings", intro: str, names: Sequence[str]) -> None:
        def show(settings: Settings, name: str) -> str:
            value = ",".join(settings.output_names) if name == "outputs" else getattr(settings, name)
            if name == "by" and settings.output_names and settings.by[-1] == OUTPUT:
                value = settings.by[:-1]
            values = value if isinstance(value, tuple) else [value] if value else []
            return " ".join(f"{flag(name)} {each}" for each in values) or f"no {flag(name)}"

        changes = [
            f"{show(other, name)}, not {show(self, name)}"
            for name in names
            if show(self, name) != show(other, name)
        ]
        if changes:
            raise StateError(f"{intro} {'; and '.join(changes)}. Use the same settings, or a new state file")

    def _check(self) -> None:
        check_timezone(self.timezone)
        TimeReader(self.timezone, self.time_format)
        axis, steps = self.axis, self.steps_per_window
        needs_id = next(
            (name for name in (*_FIXED_FOR_LABELS, "max_delay", "mature_after") if getattr(self, name)), ""
        )
        names = (self.y_true, self.y_pred, self.weight, self.time, self.label_time)
        problems = {
            "a field's name is empty": "" in (*names, *self.by, *self.id, *self.label_id),
            "--step needs --window": self.step and not self.window,
            f"--window {self.window} needs --time to name the field that holds each row's time": axis.is_time
            and not self.time,
            '--decimal is "." or ","': self.decimal not in (None, ".", ","),
            "--n-features cannot be negative": (self.n_features or 0) < 0,
            f"--max-segments is from 1 to {SEGMENT_MASK:,}": not 1 <= self.max_segments <= SEGMENT_MASK,
            f"{flag(needs_id)} needs --id": needs_id and not self.id,
            "--id and --label-id must name equally many fields": len(self.id) != len(self.label_id),
            "a join counts each pair at its prediction's time, so --window must be a time": self.id
            and axis.in_rows,
            "--max-delay needs --time": self.max_delay and not self.time,
            "--retain needs a --window that is a time": self.retain and not axis.is_time,
        }
        for problem, present in problems.items():
            if present:
                raise InputError(problem)
        if axis.step and (retain_us := self.duration_us("retain")):
            least_us = steps * axis.step.amount + (self.duration_us("max_delay") or 0)
            if retain_us < least_us:
                raise InputError(
                    f"--retain must cover a window and any --max-delay: {format_duration(least_us)} or more"
                )

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("also_")}


def steps_in(window: Span, step: Span | None) -> int:
    if step is None:
        raise InputError("these panes were kept without a window, so they have no steps to make one from")
    if window.in_rows != step.in_rows or window.amount % step.amount:
        raise InputError(f"--window {window} is not a multiple of the step, {step}")
    if window.amount // step.amount > MAX_STEPS_PER_WINDOW:
        raise InputError(
            f"--window {window} has more than {MAX_STEPS_PER_WINDOW:,} steps of {step}. Use a longer --step"
        )
    return window.amount // step.amount
