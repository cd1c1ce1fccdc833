"""A slice in words."""

from itertools import groupby
from operator import itemgetter
from typing import Any

from r2stream.query.causes import Split
from r2stream.query.diagnosis import change_in_words, fault_in_words
from r2stream.query.slices import Slice

_SIGNS = {"=": "={}", ">=": " ≥ {}", "<=": " ≤ {}", "is missing": " is missing"}
_TRENDS = {
    "worse": "It got worse: its RMSE went from {reference_rmse:.3g} to {rmse:.3g}",
    "better": "It got better: its RMSE went from {reference_rmse:.3g} to {rmse:.3g}",
    "grew": "It got no worse, but grew from {reference_row_share}",
    "shrank": "It got no better, but shrank from {reference_row_share}",
    "new": "It is new, and its RMSE is {rmse:.3g}",
    "gone": "It has gone from {reference_row_share}",
}


def _percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"


def _tests_in_words(field: str, tests: list[dict[str, Any]]) -> str:
    op, value = tests[0]["op"], tests[0]["value"]
    if len(tests) == 2:
        return f"{field} from {value} to {tests[1]['value']}"
    return f"{field}={' or '.join(map(str, value))}" if op == "in" else field + _SIGNS[op].format(value)


def conditions_in_words(tests: list[dict[str, Any]]) -> str:
    by_field = groupby(tests, itemgetter("field"))
    return " and ".join(_tests_in_words(field, list(own)) for field, own in by_field)


def slice_in_words(found: Slice, split: Split, *, is_the_rest: bool = False) -> str:
    """It `is_the_rest` beside one wild row."""
    figures = found.figures
    name = conditions_in_words(found.spelt)
    fault = f"the error from {figures['cause']} shrank"
    if split.fell:
        fault = fault_in_words(figures["cause"], figures["bias"], found.slope)
        fault = "errors were already large (mix)" if figures["cause"] == "mix" else fault
    rows = "an estimated " * figures["estimated"] + _percent(figures["row_share"])
    held = "all" if figures["change_share"] > 0.995 else _percent(figures["change_share"])
    trend = _TRENDS[figures["trend"]].format(
        **figures | {"reference_row_share": _percent(figures["reference_row_share"])}
    )
    lead = "Apart from it, most" if is_the_rest else f"{change_in_words(split)} Most"
    where = f"{lead} of the change is in {name}, where {fault}"
    shares = f"That is {rows} of the rows, and {held} of the change"
    return f"{where}. {shares}. {trend}."


def stretch_in_words(found: Slice, split: Split) -> str:
    fault = fault_in_words(found.figures["cause"], found.figures["bias"], found.slope)
    return f"{change_in_words(split)} For part of the period, {fault}."
