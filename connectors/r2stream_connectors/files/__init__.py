"""Files, folders, globs and pipes."""

from dataclasses import dataclass

from r2stream.io import Is, Options, option


@dataclass(frozen=True)
class FileOptions(Options):
    encoding: str = option("utf-8", "The encoding of text files.", "NAME", Is.PEEKED)
    rolling_table: bool = option(
        False, "State that a Delta table's changed rows are new, and its dropped ones count."
    )
