"""Rules that judge one window."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from r2stream.errors import InputError
from r2stream.stats.figures import COUNTS, FIGURES, JOIN_FIGURES, figures_of
from r2stream.stats.state import States
from r2stream.stats.values import ZERO_WEIGHT
from r2stream.text.buffers import Mask

# Under this many rows, a figure with no interval of its own pages nobody.
MIN_ROWS = 10
_ABOUT_ROWS = (*(name for name in COUNTS if name != "status"), "invalid", *JOIN_FIGURES)
DEFAULT_INVALID_RULE = "invalid>0.05"

Figures = Mapping[str, NDArray[Any]]


def judged_figures(states: States) -> Figures:
    figures = figures_of(states)
    seen = np.maximum(figures["n"] + figures["skipped"], states["predictions"])
    invalid = figures["skipped"] - states["skipped"][:, ZERO_WEIGHT]
    return figures | {"invalid": np.where(seen >= MIN_ROWS, invalid / np.maximum(seen, 1), np.nan)}


class Threshold(NamedTuple):
    figure: str
    comparison: str
    line: float

    @classmethod
    def parse(cls, text: str) -> "Threshold":
        match = re.fullmatch(
            r"\s*(\w+)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(%?)\s*", text, re.IGNORECASE
        )
        if not match:
            raise InputError(
                f"--alert {text!r:.60} is not a rule. Write a figure, < or >, and a number, in quotes: 'r2<0.8'"
            )
        if match[1].lower() not in FIGURES + _ABOUT_ROWS:
            raise InputError(
                f'--alert names no figure "{match[1]}". There are: {", ".join(FIGURES + _ABOUT_ROWS)}'
            )
        return cls(match[1].lower(), match[2], float(match[3]) / (100 if match[4] else 1))

    def __str__(self) -> str:
        return f"{self.figure}{self.comparison}{self.line:.12g}"

    @property
    def is_about_score(self) -> bool:
        return self.figure not in _ABOUT_ROWS

    def _crosses(self, values: NDArray[Any]) -> Mask:
        beyond = values < self.line if self.comparison[0] == "<" else values > self.line
        return beyond | (values == self.line) if "=" in self.comparison else beyond

    def judge(self, figures: Figures) -> tuple[Mask, Mask]:
        """Where it fires, and where it resolves. In between, an alert stays as it is, and so does not flap."""
        values = figures[self.figure]
        resolves = ~self._crosses(values) & (values == values)
        if self.figure == "r2":
            return self._crosses(figures["r2_high" if self.comparison[0] == "<" else "r2_low"]), resolves
        enough = figures["n"] >= (MIN_ROWS if self.is_about_score else 0)
        return self._crosses(values) & enough, resolves & enough
