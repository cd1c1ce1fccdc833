"""Files, folders, globs and pipes."""

from dataclasses import dataclass

from r2stream.io import Is, Options, option


@dataclass(frozen=True)
class FileOptions(Options):
    encoding: str = option("utf-8", "The encoding of text files.", "NAME", Is.PEEKED)
