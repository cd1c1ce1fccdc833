"""Field names and paths."""

import re
from collections.abc import Sequence
from functools import lru_cache

from r2stream.errors import InputError

MAX_NESTING = 64
_STEP = re.compile(r'\.?([^.\[\]"]+)|\[([0-9]{1,9}|\*)\]|\["([^"]*)"\]')

Step = str | int | None
"""A member's name, an index, or None for every element."""


def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def match_name(wanted: str, names: Sequence[str]) -> int | None:
    """The index of `wanted`, or else of the name that differs from it only in case and spacing."""
    matches = [index for index, name in enumerate(names) if name == wanted]
    matches = matches or [index for index, name in enumerate(names) if fold(name) == fold(wanted)]
    if len(matches) > 1:
        columns = " and ".join(str(index + 1) for index in matches)
        raise InputError(f'"{wanted}" could be column {columns}. Rename one of them')
    return matches[0] if matches else None


@lru_cache(1024)
def parse_path(path: str) -> tuple[Step, ...]:
    """Text that is no well-formed path, such as "price [EUR]", is one plain name.

    >>> parse_path('outputs[0].data["a.b"][*]')
    ('outputs', 0, 'data', 'a.b', None)
    """
    steps: list[Step] = []
    position = 0
    while position < len(path):
        step = _STEP.match(path, position)
        if step is None or (position == 0 and (step[2] or path[0] == ".")):
            return (path,)
        steps.append(step[1] or step[3] if step[2] is None else None if step[2] == "*" else int(step[2]))
        position = step.end()
        if len(steps) > MAX_NESTING:
            raise InputError(f"the field path {path!r:.60} has more than {MAX_NESTING} steps")
    return tuple(steps) or (path,)


def printable(text: str) -> str:
    """With control characters spelt out, so that users' text cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
