"""`--fail-if`: holding every printed result against rules, for CI."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from r2stream.alerts.rules import Threshold
from r2stream.errors import GateFailed, InputError
from r2stream.io import Sink
from r2stream.query.results import column_name, column_names
from r2stream.settings import Settings
from r2stream.text.conditions import by_field, matches

_NAMED = 5


class Gate(Sink):
    """It reads the figure itself, with no allowance for chance."""

    remembers = False
    streams = False

    def __init__(self, rules: Sequence[str], settings: Settings) -> None:
        self._rules, self._by = [Threshold.parse(rule, "--fail-if") for rule in rules], settings.by
        self._settings, columns = settings, column_names(settings)
        for rule in self._rules:
            rule.check_fields(settings)
            read = ["skipped", "skipped_zero_weight", *["predictions"] * bool(settings.id)]
            lacking = [
                name for name in (read if rule.figure == "invalid" else [rule.figure]) if name not in columns
            ]
            if lacking:
                raise InputError(
                    f'--fail-if "{rule}" reads the results, so add {",".join(lacking)} to --figures'
                )
        self._judged = dict.fromkeys(self._rules, 0)
        self._failures = 0
        self._named: list[str] = []

    def write(self, results: pa.Table) -> None:
        for rule in self._rules if results.num_rows else ():
            chosen = np.ones(results.num_rows, np.bool_)
            for field, condition in by_field(rule.conditions_in(self._settings)).items():
                chosen &= matches(results[column_name(field)].combine_chunks(), field, condition)
            values = _values(results, rule.figure)
            failed = np.flatnonzero(chosen & (rule.crosses(values) | np.isnan(values)))
            self._judged[rule] += int(chosen.sum())
            self._failures += len(failed)
            for row in failed[: _NAMED - len(self._named)].tolist():
                names = [*map(column_name, self._by), "window_start"]
                place = [f"{name}={results[name][row]}" for name in names if results[name][row].is_valid]
                value = "undefined" if np.isnan(values[row]) else f"{values[row]:.4g}"
                self._named.append(
                    f"  {rule}: {rule.figure} is {value}{' for ' * bool(place)}{', '.join(place)}"
                )

    def publish(self, messages: Sequence[tuple[bytes | None, bytes]]) -> None:
        raise InputError("--fail-if takes only results")

    def flush(self) -> None:
        """Nothing leaves."""

    def check(self) -> None:
        """Call it once the results are safely written."""
        lines = self._named + [
            f"  {rule}: there is no result to judge" for rule, n in self._judged.items() if not n
        ]
        if lines:
            more = [f"  and {self._failures - _NAMED:,} more"] * (self._failures > _NAMED)
            raise GateFailed("\n".join(["--fail-if is met:", *lines, *more]))


def _values(results: pa.Table, figure: str) -> Any:
    def column(name: str) -> Any:
        return results[name].cast(pa.float64()).to_numpy()

    if figure != "invalid":
        return column(figure)
    rows = column("predictions") if "predictions" in results.column_names else column("n") + column("skipped")
    return (column("skipped") - column("skipped_zero_weight")) / np.where(rows > 0, rows, np.nan)
