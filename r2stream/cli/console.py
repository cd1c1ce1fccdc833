"""Talking to the terminal. Everything that is not a result goes to standard error."""

import logging
import sys
from contextvars import ContextVar
from typing import Any

from r2stream.text.names import printable

# The monitor that this thread works for, where there are several.
speaker = ContextVar("speaker", default="")


def say(message: str) -> None:
    mark = f"[{name}] " if (name := speaker.get()) else ""
    lines = (line if mark in line else mark + line for line in map(printable, message.split("\n")))
    print("".join(f"{line}\n" for line in lines), end="", file=sys.stderr, flush=True)


def show_rows(rows: list[dict[str, Any]]) -> None:
    """A table on a terminal, and JSON Lines in a pipe."""
    if not sys.stdout.isatty():
        import msgspec

        sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(rows))
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rejected_last = sorted(rows, key=lambda row: "rejected" in row)
    names = list(dict.fromkeys(name for row in rejected_last for name in row))
    table = Table(box=None, pad_edge=False)
    for name in names:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(row.get(name, "")))) for name in names))
    Console().print(table)


class _Handler(logging.Handler):
    _has_said_compiling = False

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "r2stream.compile":
            if self._has_said_compiling or not sys.stderr.isatty():
                return
            self._has_said_compiling = True
        say(printable(record.getMessage()))


def start_logging() -> None:
    log = logging.getLogger("r2stream")
    log.setLevel(logging.INFO)
    log.addHandler(_Handler())
    log.propagate = False
