"""What a monitor is told, each setting declared once, and what a state file remembers of it.

`--help` reads this file, so whatever needs numba or pyarrow is imported where it is used.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

from r2stream.errors import InputError, StateError
from r2stream.text.durations import MONTHS, WEEKS, Length, Span, format_duration, parse_duration, parse_window
from r2stream.text.options import Is, check_names, declared, flag, option, parsed

if TYPE_CHECKING:
    from r2stream.text.axis import Axis

MAX_STEPS_PER_WINDOW = 100_000
# The segment field that named outputs add, and the word for lists that hold rows.
OUTPUT = "output"
# The segment field that several --y-pred add.
PREDICTOR = "predictor"
# Fields that surely describe the model, as car_model and app_version do not.
_MODEL_FIELD = re.compile("model.*|version|variant|release|revision|experiment", re.IGNORECASE)
# In --explain-by.
EVERY_OTHER = "*"
MAX_FEATURES = 200
_MAX_NAME = 200
TRANSFORMS = ("log", "log1p")
_AS_ROWS = ("rows",)
_OF_ROWS = Is.FIXED | Is.PEEKED
_OF_LABELS = Is.LASTING | Is.FOR_LABELS | Is.FIXED
_OF_JOIN = Is.LASTING | Is.FOR_LABELS | Is.INHERITED

Names = str | Sequence[str] | None

# Settings hold lengths as text, and a short run asks for them many times.
_span = lru_cache(256)(parse_window)


def _name(name: Any, flag: str) -> str:
    if not isinstance(name, str):
        raise InputError(
            f"{flag} takes the name of a field, not {type(name).__name__}. "
            'An index of pandas that has no name is "index"'
        )
    return name


def _names(names: Any, flag: str) -> tuple[str, ...]:
    names = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return tuple(dict.fromkeys(_name(name, flag) for name in names))


def _output_names(outputs: Any, flag: str) -> tuple[str, ...]:
    names = [str(name).strip() for name in (outputs.split(",") if isinstance(outputs, str) else outputs)]
    if "" in names or len(set(names)) < len(names):
        raise InputError(f'{flag} takes a different name for each position, or rows; not "{outputs}"')
    return tuple(names)


def _figure_names(figures: Any, flag: str) -> tuple[str, ...]:
    names = (each.strip().lower() for given in _names(figures, flag) for each in given.split(","))
    return tuple(dict.fromkeys(filter(None, names)))


def _length(length: Length, flag: str) -> str:
    return str(parse_window(length, flag))


def _duration(length: Length, flag: str) -> str:
    return format_duration(parse_duration(length, flag))


def _duration_or_zero(length: Length, flag: str) -> str:
    return "0s" if length in (0, "0", "0s") else _duration(length, flag)


def _monitor_name(name: Any, flag: str) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name.strip()) <= _MAX_NAME):
        raise InputError(f"{flag} takes one line of up to {_MAX_NAME} characters, not {name!r:.60}")
    return name.strip()


_field = partial(option, metavar="F", traits=_OF_ROWS, parse=_name)


@dataclass(frozen=True)
class Settings:
    """Lengths are in their canonical spelling. `Settings.of` takes them as users write them."""

    y_true: str = _field("y_true", "The true value's field, or a path such as outputs[0].data.")
    y_pred: tuple[str, ...] = _field(
        (), "The prediction's field. Default: y_pred. Several are scored apart, and compared.", parse=_names
    )
    baseline: str | None = _field(
        None, "What skill is measured against: a field, or another model's records.", metavar="F|FIELD=VALUE"
    )
    transform: str | None = _field(None, "Score the values on this scale.", metavar="log|log1p")
    weight: str | None = _field(None, "Each row's weight.")
    time: str | None = _field(
        None, "Each row's time, or two fields: date+hour. Kafka's default is the record's own."
    )
    by: tuple[str, ...] = _field((), "Score each value of this field apart.", parse=_names)
    where: tuple[str, ...] = option((), "Read only these records.", "F=VALUE", _OF_ROWS)
    window: str | None = option(
        None,
        "A time, calendar weeks or months (1w, 1mo), or a number of rows. Default: all of a file; 1h by 1m on Kafka.",
        "1h|1000",
        Is.INHERITED,
        _length,
    )
    step: str | None = option(
        None, "How far apart windows start. Default: the window.", "1m|100", Is.INHERITED | Is.FIXED, _length
    )
    timezone: str = option(
        "UTC",
        "The zone of times that name none, and of day-long steps.",
        "TZ",
        _OF_ROWS,
        lambda zone, _: str(zone),
    )
    time_format: str | None = option(
        None,
        "Settle doubtful times: dmy, mdy, ymd, s, ms, us, ns, epoch, days, excel, or as in %Y%m.",
        "FORMAT",
        Is.PEEKED,
    )
    decimal: str | None = option(
        None, "Settle doubtful numbers: the decimal mark is . or ,", "MARK", Is.PEEKED
    )
    figures: tuple[str, ...] = option(
        (), "Give only these, beside n and status.", "r2,rmse", parse=_figure_names
    )
    n_features: int | None = option(
        None, "The model's number of features, for adjusted R².", "N", Is.INHERITED, type=int
    )
    max_segments: int = option(100_000, "The most segments that may have rows.", "N", type=int)
    retain: str | None = option(None, "Prune older panes. Default: keep all.", "90d", Is.LASTING, _duration)
    explain_by: tuple[str, ...] = option(
        (),
        "Keep a sample of this field, to search when a score moves. '*' is every other.",
        "F",
        Is.LASTING,
        _names,
    )
    id: tuple[str, ...] = option(
        (), "The field that a prediction shares with its label.", "F", _OF_ROWS | Is.LASTING, _names
    )
    outputs: tuple[str, ...] = option(
        (),
        "Name the positions of a list of values, or say that they are rows.",
        "a,b,c|rows",
        _OF_ROWS,
        _output_names,
        multiple=False,
    )
    label_id: tuple[str, ...] = option(
        (), "The id's field in the labels, if it differs.", "F", _OF_LABELS, _names
    )
    label_time: str | None = _field(
        None, "Each label's time. Default: the Kafka record's; none in a file.", traits=_OF_LABELS
    )
    label_where: tuple[str, ...] = option((), "Read only these labels.", "F=VALUE", _OF_LABELS)
    label_delete: tuple[str, ...] = option((), "Such a record withdraws its id's label.", "F=VALUE", _OF_JOIN)
    label_rewrites: str | None = option(
        None,
        "Whether a rewritten label file replaces its old version. Default: judged.",
        "replace|add",
        _OF_JOIN,
    )
    max_delay: str | None = option(
        None,
        "How far apart a pair's times may be. A continuous join needs it.",
        "14d",
        _OF_JOIN | Is.RISING,
        _duration,
    )
    mature_after: str | None = option(
        None, "How long a window stays provisional. Default: learnt.", "2d", _OF_JOIN, _duration_or_zero
    )
    name: str | None = option(
        None, "What its page, metrics and alerts call it.", "NAME", Is.LASTING | Is.INHERITED, _monitor_name
    )
    # Other spellings of the numbers in the three kinds of condition. They are not stored.
    also_where: tuple[str, ...] = ()
    also_label_where: tuple[str, ...] = ()
    also_label_delete: tuple[str, ...] = ()
    # Whether a join's labels are the true values in its predictions' own records. The join stores this.
    has_own_labels: bool = False

    @classmethod
    def of(cls, **given: Any) -> Settings:
        check_names(given, _DECLARED)
        given = parsed(cls, given)
        given["y_pred"], by = given.get("y_pred") or ("y_pred",), list(given.get("by", ()))
        if "=" in given.get("baseline", ""):
            by.append(given["baseline"].partition("=")[0])
        if given.get("outputs", ()) not in ((), _AS_ROWS):
            by.append(OUTPUT)
        if len(given["y_pred"]) > 1:
            by = [*(field for field in by if field != PREDICTOR), PREDICTOR]
        given["by"] = _names(by, "--by")
        for name in given.keys() & {"where", "label_where", "label_delete"}:
            from r2stream.text.conditions import read_conditions

            given[name], given[f"also_{name}"] = read_conditions(given[name], flag(name))
        given["label_id"] = given.get("label_id") or given.get("id", ())
        return cls(**given)

    def with_own_labels(self) -> Settings:
        return replace(
            self,
            has_own_labels=True,
            label_time=self.time,
            label_where=self.where,
            also_label_where=self.also_where,
        )

    def duration_us(self, name: str) -> int | None:
        """A month is the mean one."""
        length: Length | None = getattr(self, name)
        return None if length is None else 0 if length == "0s" else _span(length, flag(name)).amount

    @property
    def output_names(self) -> tuple[str, ...]:
        """Empty where lists hold rows."""
        return () if self.outputs == _AS_ROWS else self.outputs

    @property
    def predictors(self) -> tuple[str, ...]:
        """Empty if there is only one."""
        return self.y_pred if len(self.y_pred) > 1 else ()

    @property
    def compares(self) -> bool:
        return bool(self.baseline or self.predictors)

    @property
    def has_interval(self) -> bool:
        return not self.figures or any(name.endswith(("_low", "_high")) for name in self.figures)

    @property
    def baseline_column(self) -> str | None:
        return None if self.is_shadowed else self.baseline

    @property
    def is_shadowed(self) -> bool:
        """Whether the baseline is another model's records."""
        return "=" in (self.baseline or "")

    @property
    def reference(self) -> tuple[str, str] | None:
        """The segment field and value of the predictions that the others are compared with."""
        if self.baseline and self.is_shadowed:
            field, _, value = self.baseline.partition("=")
            return field, value
        return (PREDICTOR, self.y_pred[0]) if self.predictors else None

    @property
    def own_baseline(self) -> tuple[str, str] | None:
        """The reference, where its skill is against itself, and so says nothing."""
        return None if self.baseline_column else self.reference

    def is_reference(self, segment: Sequence[str | None]) -> bool:
        return self.reference is not None and segment[self.by.index(self.reference[0])] == self.reference[1]

    @property
    def model_fields(self) -> tuple[str, ...]:
        """The segment fields that tell the contenders apart."""
        if self.predictors or not self.reference:
            return (PREDICTOR,) * bool(self.predictors)
        return tuple(dict.fromkeys((self.reference[0], *filter(_MODEL_FIELD.fullmatch, self.by))))

    @property
    def axis(self) -> Axis:
        from r2stream.text.axis import Axis

        return Axis(None if self.step is None else _span(self.step, "--step"), self.timezone)

    @property
    def steps_per_window(self) -> int:
        return 1 if self.window is None else steps_in(_span(self.window, "--window"), self.axis.step)

    def resolved(
        self, stored: Mapping[str, Any] | None, state_name: str = "", *, live: bool = False
    ) -> Settings:
        """With defaults filled in, from the state file where it has them, and checked against it.

        A `live` topic with no window gets 1h by 1m.
        """
        new = self
        if stored is not None:
            new = self._resuming(Settings.of(**stored), f"{state_name} was made with")
        elif new.window is None and live:
            new = replace(new, window="1h", step=new.step or "1m")
        elif new.step is None:
            new = replace(new, step=new.window)
        new._check()
        return new

    def _resuming(self, old: Settings, intro: str) -> Settings:
        left_out = [name for name in _names_of(Is.INHERITED) if getattr(self, name) in (None, ())]
        new = replace(self, **{name: getattr(old, name) for name in left_out})
        step, old_step = new.axis.step, old.axis.step
        if step and old_step and step.calendar == WEEKS and step._replace(calendar="") == old_step:
            new = replace(new, step=old.step)  # It keeps the weeks that it was made with.
        new.check_same(old, intro, _names_of(Is.FIXED))
        for name in _names_of(Is.RISING):  # Unset, it has no bound.
            if (new.duration_us(name) or math.inf) < (old.duration_us(name) or math.inf):
                raise StateError(f"{intro} {flag(name)} {getattr(old, name) or 'unset'}, which may only rise")
        return new

    def check_same(self, other: Settings, intro: str, names: Sequence[str]) -> None:
        def show(settings: Settings, name: str) -> str:
            value = ",".join(settings.output_names) if name == "outputs" else getattr(settings, name)
            if name == "by" and settings.predictors:
                value = value[:-1]
            if name == "by" and settings.output_names and value[-1] == OUTPUT:
                value = value[:-1]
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
        from r2stream.stats.keys import SEGMENT_MASK
        from r2stream.text.times import TimeReader, check_timezone

        check_timezone(self.timezone)
        TimeReader(self.timezone, self.time_format)
        axis, steps = self.axis, self.steps_per_window
        needs_id = next((name for name in _names_of(Is.FOR_LABELS) if getattr(self, name)), "")
        is_shadowed = self.is_shadowed
        names = (self.y_true, *self.y_pred, self.baseline, self.weight, self.time, self.label_time)
        problems = {
            "a field's name is empty": "" in (*names, *self.by, *self.id, *self.label_id, *self.explain_by),
            f"--explain-by takes at most {MAX_FEATURES} fields": len(self.explain_by) > MAX_FEATURES,
            f"--transform is {' or '.join(TRANSFORMS)}": self.transform not in (None, *TRANSFORMS),
            f"--baseline {self.baseline} needs --id, which the two models' records share": is_shadowed
            and not self.id,
            "several --y-pred take a --baseline that is a field": is_shadowed and self.predictors,
            "--baseline names one model, with =": is_shadowed and "!=" in str(self.baseline),
            "with a baseline, no --by field may be named skill": self.compares and "skill" in self.by,
            "--step needs --window": self.step and not self.window,
            f"--window {self.window} needs --time to name the field that holds each row's time": axis.is_time
            and not self.time,
            "--label-rewrites is replace or add": self.label_rewrites not in (None, "replace", "add"),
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
        self.check_figures(self.figures, "--figures")
        if axis.step and (retain_us := self.duration_us("retain")):
            least_us = steps * axis.step.amount + (self.duration_us("max_delay") or 0)
            if retain_us < least_us:
                raise InputError(
                    f"--retain must cover a window and any --max-delay: {format_duration(least_us)} or more"
                )

    def offers(self, needs: str) -> bool:
        """Given what a part of the state needs."""
        return bool({"": True, "join": self.id, "baseline": self.compares}[needs])

    def check_offered(self, figure: str, asker: str) -> None:
        from r2stream.stats.figures import NEEDS

        if not self.offers(needs := NEEDS.get(figure, "")):
            raise InputError(f"{asker} needs {'--labels' if needs == 'join' else '--baseline'}")

    def check_figures(self, names: Iterable[str], flag: str) -> None:
        from r2stream.stats.figures import NEEDS, RESULT_NEEDS

        for name in names:
            if name not in RESULT_NEEDS:
                raise InputError(f'{flag} names no figure "{name}". There are: {", ".join(NEEDS)}')
            self.check_offered(name, f"{name} in {flag}")

    def stored(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _DECLARED}


def steps_in(window: Span, step: Span | None) -> int:
    if step is None:
        raise InputError("these panes were kept without a window, so they have no steps to make one from")
    if (window.calendar == MONTHS) != (step.calendar == MONTHS):
        advice = "Months go with months. For both, keep --step 1d and use `r2stream query --window 1mo`"
        raise InputError(f"--window {window} cannot be made of steps of {step}. {advice}")
    if window.in_rows != step.in_rows or window.amount % step.amount:
        raise InputError(f"--window {window} is not a multiple of the step, {step}")
    if window.amount // step.amount > MAX_STEPS_PER_WINDOW:
        raise InputError(
            f"--window {window} has more than {MAX_STEPS_PER_WINDOW:,} steps of {step}. Use a longer --step"
        )
    return window.amount // step.amount


_DECLARED = declared(Settings)


@cache
def _names_of(traits: Is, but: Is = Is.PLAIN) -> tuple[str, ...]:
    return tuple(name for name, each in _DECLARED.items() if traits in each.traits and not but & each.traits)


# What state files must share to be merged, and what applies to one finite table.
FIXED = _names_of(Is.FIXED, but=Is.FOR_LABELS)
TABLE_SETTINGS = _names_of(Is.PLAIN, but=Is.LASTING)


def lists_settings[F](names: Iterable[str] = _DECLARED) -> Callable[[F], F]:
    """Has `help` show these in place of a function's `**settings`."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        more = [
            inspect.Parameter(name, rest.KEYWORD_ONLY, default=getattr(Settings, name) or None)
            for name in names
            if name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=own + more)
        return function

    return decorate
