"""What a view is asked for. docs/http.md describes the parameters."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

import msgspec

from r2stream.errors import InputError
from r2stream.text.conditions import Conditions
from r2stream.text.durations import Length

MAX_LINES = 8
MAX_SEGMENTS = 500
_MAX_OFFSET = 10_000_000

Selection = dict[str, str | None]


def _selection(text: str, name: str) -> Selection:
    try:
        return msgspec.json.decode(text, type=Selection)
    except msgspec.DecodeError:
        raise InputError(f'{name} is a JSON object of segment fields, such as {{"model": "a"}}') from None


def _number(text: str, name: str, least: int, most: int) -> int:
    if not (text.isdecimal() and len(text) < 9 and least <= int(text) <= most):
        raise InputError(f"{name} is from {least} to {most}")
    return int(text)


@dataclass(frozen=True)
class Question:
    filter: Selection = field(default_factory=dict)
    where: Conditions = None
    # A line for each.
    select: tuple[Selection, ...] = ()
    since: Any = None
    until: Any = None
    last: Length | None = None
    window: Length | None = None
    # The end of the period to explain, and its length where that is not the window's.
    at: Any = None
    span: Length | None = None
    reference: str = "auto"
    reference_since: Any = None
    reference_until: Any = None
    figure: str = "r2"
    zone: str | None = None
    # Of the list of segments.
    by: tuple[str, ...] = ()
    search: str = ""
    sort: str = "harm"
    offset: int = 0
    limit: int = 50

    def __post_init__(self) -> None:
        if len(self.select) > MAX_LINES:
            raise InputError(f"at most {MAX_LINES} selections can be compared")

    @classmethod
    def of(cls, parameters: Iterable[tuple[str, str]]) -> Question:
        """From a URL's. Unknown ones are ignored."""
        given: dict[str, Any] = {}
        known = {each.name for each in fields(cls)}
        for name, text in parameters:
            if name in ("select", "compare"):
                given["select"] = (*given.get("select", ()), _selection(text, name))
            elif name in ("by", "where"):
                given[name] = (*given.get(name, ()), text)
            elif name == "filter":
                given[name] = _selection(text, name)
            elif name == "limit":
                given[name] = _number(text, name, 1, MAX_SEGMENTS)
            elif name == "offset":
                given[name] = _number(text, name, 0, _MAX_OFFSET)
            elif name in known:
                given[name] = text
        return cls(**given)
