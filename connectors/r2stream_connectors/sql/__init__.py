"""PostgreSQL, through ADBC: a query that is polled by a cursor column."""

from dataclasses import dataclass

from r2stream.io import Is, Options, option
from r2stream.text.durations import parse_duration


def _duration(length: str, flag: str) -> str:
    parse_duration(length, flag)
    return length


@dataclass(frozen=True, repr=False)
class SqlOptions(Options):
    query: str | None = option(None, "The SELECT to read from a postgresql:// source.", "SQL", Is.PEEKED)
    cursor: str | None = option(None, "Its column that rises with each new row, such as created_at.", "F")
    label_query: str | None = option(None, "The SELECT for the labels. Default: --query.", "SQL")
    label_cursor: str | None = option(
        None, "Its column that rises with each new or changed row, such as updated_at.", "F"
    )
    cursor_slack: str = option(
        "5m", "How long a row may trail a higher cursor, beside its transaction.", "LENGTH", parse=_duration
    )
    accept_changes: bool = option(False, "For one run: go on although rows of a table have changed or gone.")
