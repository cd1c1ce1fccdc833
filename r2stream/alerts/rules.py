"""Rules that hold a figure against a line."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from r2stream.alerts.windows import Windows, least_doubt, log_loss
from r2stream.errors import InputError
from r2stream.jit import Floats
from r2stream.settings import Settings
from r2stream.stats.figures import COUNTS, FIGURES, NEEDS
from r2stream.text.buffers import Mask
from r2stream.text.conditions import by_field, read_conditions

# Under this many rows, a window pages nobody.
MIN_ROWS = 10
DEFAULT_INVALID_RULE = "invalid>0.05"
_SUMS = (*(name for name in COUNTS if name != "status"), "ss_res", "ss_tot")
_ABOUT_PREDICTIONS = ("invalid", "pred_mean", "pred_std")
_KNOWN = tuple(dict.fromkeys((*FIGURES, *_SUMS, "invalid", "coverage")))
_RULE = re.compile(
    r"\s*(\w+)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(%?)\s*(?:\s(?:for|where)\s+(\S.*?)\s*)?",
    re.I,
)
# A model whose squared error is this far inside the line is healthy beyond doubt.
_HEALTHY_RATIO = 1.5
# A good model may beat its baseline by little.
_HEALTHY_SKILL_RATIO = 1.05
# In a complete window, a figure is back once it is this many standard errors inside the line.
_BACK = 1.5


class Verdict(NamedTuple):
    """By segment. Where it neither fires nor clears, an alert stays as it is, and so does not flap."""

    fires: Mask
    clears: Mask
    # Orders those that fire. NaN where nothing could be told.
    badness: Floats
    # A row for each number that an alert which fires now must remember, in order to clear.
    limits: Sequence[Floats] = ()
    # On the right side, however narrowly and in however few rows.
    is_inside: Mask | bool = False


class Threshold(NamedTuple):
    figure: str
    comparison: str
    line: float
    # FIELD=VALUE, where it is limited to some segments.
    conditions: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str, flag: str = "--alert") -> Threshold:
        match = _RULE.fullmatch(text)
        if not match:
            raise InputError(
                f"{flag} {text!r:.60} is not a rule. Write a figure, < or >, and a number, in quotes: 'r2<0.8', "
                "or 'r2<0.8 for city=Oslo'"
            )
        if match[1].lower() not in _KNOWN:
            raise InputError(f'{flag} names no figure "{match[1]}". There are: {", ".join(_KNOWN)}')
        listed = re.split(r"(?:\s*,\s*|\s+and\s+)(?=[^\s,=]+\s*!?=)", match[5]) if match[5] else []
        conditions = read_conditions([re.sub(r"\s*(!?=)\s*", r"\1", each, count=1) for each in listed], flag)[
            0
        ]
        return cls(match[1].lower(), match[2], float(match[3]) / (100 if match[4] else 1), conditions)

    def check_fields(self, settings: Settings) -> None:
        for field in by_field(self.conditions).keys() - set(settings.by):
            there = ", ".join(settings.by) or "no segments"
            raise InputError(f'the rule "{self}" needs --by {field}; there are: {there}')
        settings.check_offered(self.figure, f'the rule "{self}"')

    def conditions_in(self, settings: Settings) -> tuple[str, ...]:
        """Those of the segments that it judges."""
        own = settings.own_baseline if self.needs_baseline else None
        return (*self.conditions, "!=".join(own)) if own and own[0] in settings.by else self.conditions

    @property
    def needs_baseline(self) -> bool:
        return NEEDS.get(self.figure) == "baseline"

    @property
    def test(self) -> str:
        return f"{self.figure}{self.comparison}{self.line:.12g}"

    def __str__(self) -> str:
        return self.test + (f" for {' and '.join(self.conditions)}" if self.conditions else "")

    @property
    def needs_labels(self) -> bool:
        return self.figure not in _ABOUT_PREDICTIONS

    @property
    def is_about_score(self) -> bool:
        return self.needs_labels and (self.figure in FIGURES and self.figure not in _SUMS)

    @property
    def _sign(self) -> int:
        return 1 if self.comparison[0] == ">" else -1

    def crosses(self, values: NDArray[Any]) -> Mask:
        beyond: Mask = values * self._sign > self.line * self._sign
        return beyond | (values == self.line) if "=" in self.comparison else beyond

    def judge(self, windows: Windows, strict: float) -> Verdict:
        """It fires where the figure is past the line, and `strict` standard errors from that of a healthy model."""
        beyond, least, doubt, doubt_back, healthy = self._measure(windows)
        is_past = self.crosses(windows[self.figure])
        if self.figure in _SUMS:  # These grow while a window fills.
            can_tell = np.logical_and(not (windows.is_pooled or windows.is_early), ~np.isnan(beyond))
            fires = can_tell & is_past & (windows.is_complete | (self._sign > 0))
            clears = can_tell & ~is_past & (windows.is_complete | (self._sign < 0))
            return Verdict(fires, clears, beyond, is_inside=can_tell & ~is_past & (self._sign > 0))
        rows = windows["n" if self.needs_labels and self.figure != "coverage" else "rows"]
        rows = windows["n_compared"] if self.needs_baseline else rows
        can_tell = ~np.isnan(beyond + doubt) & (rows >= MIN_ROWS)
        sure: Floats | float = 0.0
        if self.figure == "r2":
            sure, doubt = 1.96 * doubt, np.maximum(doubt, least_doubt(self.line, rows))
        elif self.figure == "skill":
            sure = 1.96 * doubt
        fires = can_tell & is_past & (least >= sure) & (least + healthy >= strict * doubt)
        # The first rows of a new window may be lucky, and its first labels too.
        is_far_back = (beyond < -strict * doubt_back) & (doubt_back > 0) & (not windows.is_early)
        clears = can_tell & ~is_past & (is_far_back | (windows.is_complete & (beyond <= -_BACK * doubt_back)))
        is_inside = ~is_past & ~np.isnan(beyond)
        return Verdict(fires, clears, np.where(can_tell, beyond, np.nan), is_inside=is_inside)

    def _measure(self, windows: Windows) -> tuple[Floats, Floats, Floats, Floats, float]:
        """How far past the line it is, and will at least be; its standard errors; how far inside health lies."""
        figure, values, sign = self.figure, windows[self.figure], self._sign
        beyond, least, healthy = sign * (values - self.line), None, abs(self.line) / 2
        doubt = doubt_back = np.zeros(windows.size)
        if figure == "r2" and self.line < 1:
            beyond, healthy = sign * (log_loss(self.line) - windows["loss"]), math.log(_HEALTHY_RATIO)
            doubt, doubt_back = (windows["loss_doubt"], windows["loss_above"])[::-sign]
            least = windows.least_loss - log_loss(self.line) if sign < 0 else None
        elif figure == "skill" and self.line < 1:
            beyond, healthy = sign * (log_loss(self.line) - log_loss(values)), math.log(_HEALTHY_SKILL_RATIO)
            doubt = doubt_back = windows["skill_doubt"]
        elif figure in ("rmse", "mae", "wape", "mape") and self.line > 0:
            beyond, healthy = (
                sign * np.log(np.maximum(values / self.line, 1e-16)),
                math.log(_HEALTHY_RATIO) / 2,
            )
            doubt = doubt_back = 0.8 / np.sqrt(windows["n"])
            if windows.is_early and sign > 0 and figure in ("rmse", "mae"):
                least = beyond + np.log(windows["coverage"]) / (2 if figure == "rmse" else 1)
        elif figure == "bias":
            doubt = doubt_back = np.sqrt(np.maximum(windows["rmse"] ** 2 - values**2, 0) / windows["n"])
        elif figure in ("invalid", "coverage") and 0 < self.line < 1:
            doubt = doubt_back = np.sqrt(self.line * (1 - self.line) / windows["rows"])
            healthy = (self.line if sign > 0 else 1 - self.line) / 2
        if least is None:
            least = np.where(windows.is_complete | (not windows.is_early), beyond, np.nan)
        return beyond, least, doubt, doubt_back, healthy
