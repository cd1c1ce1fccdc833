"""The fields that --explain-by names, as text."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from r2stream.errors import InputError, log
from r2stream.io.batch import EVERY_FIELD, MAX_OTHER_FIELDS, Batch, is_numbers_key
from r2stream.jit import Ints
from r2stream.rows import notes
from r2stream.rows.fields import Fields
from r2stream.rows.paths import column_at, member_chains, top_level_names
from r2stream.settings import EVERY_OTHER
from r2stream.text import json_scan
from r2stream.text.buffers import (
    has_values,
    is_text,
    null_outside,
    struct_member,
    take,
    text_buffers,
    to_arrow,
)
from r2stream.text.fingerprints import as_text
from r2stream.text.frame_types import with_names
from r2stream.text.names import fold
from r2stream.text.numbers import to_floats

_MAX_DEPTH = 3
_WITH_MARKS = r"^ *[-+]?[0-9 ]*[.,][0-9., ]+([eE][-+]?[0-9]+)?$"
_OPENINGS = list(b"{[")


def _leaves(name: str, column: pa.Array, depth: int = 0) -> Iterator[tuple[str, pa.Array]]:
    """The plain values in it, as text. The members of an object are named by their paths, and lists give none."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    members: dict[str, pa.Array] = {}
    if pa.types.is_struct(column.type):
        members = {field.name: struct_member(column, index) for index, field in enumerate(column.type)}
    elif not pa.types.is_nested(column.type):
        text = as_text(with_names(column), name).cast(pa.large_binary())
        offsets, data = text_buffers(text)
        is_nested = np.isin(data.take(offsets[:-1], mode="clip"), _OPENINGS) if len(data) else np.False_
        if is_nested.any():
            members, is_nested = json_scan.nested_members(text, MAX_OTHER_FIELDS)
            text = null_outside(text, ~is_nested)
        if has_values(text) or not is_nested.any():
            yield name, text
    for member, inner in members.items() if depth < _MAX_DEPTH else ():
        yield from _leaves(f"{name}.{member}", inner, depth + 1)


def _with_points(text: pa.Array) -> pa.Array:
    """From a file whose decimal mark is a comma."""
    import pyarrow.compute as pc

    numbers = to_floats(pc.if_else(pc.match_substring_regex(text, _WITH_MARKS), text, None), "", ",")
    return pc.coalesce(as_text(to_arrow(numbers), "").cast(text.type), text)


class Features:
    """Safe across threads."""

    def __init__(self, paths: Collection[str], seen: list[str]) -> None:
        """`seen` lists the paths that have had a value, and is kept up to date."""
        self._takes_all, self._seen = EVERY_OTHER in paths, seen
        self._paths = [path for path in paths if path != EVERY_OTHER]
        self.names = (
            *(name for path in self._paths for name in top_level_names(path)),
            *[EVERY_FIELD] * self._takes_all,
        )
        self.members = member_chains(self._paths)
        self._has_said_too_many = False

    @property
    def unseen(self) -> list[str]:
        return [path for path in (*self._paths, *[EVERY_OTHER] * self._takes_all) if path not in self._seen]

    def _see(self, path: str) -> None:
        if path not in self._seen:
            self._seen.append(path)

    def _named(self, batch: Batch) -> Iterator[tuple[str, pa.Array]]:
        for path in self._paths:
            column = column_at(batch, path)
            if column is None and batch.has_schema and path not in self._seen:
                raise InputError(
                    f'no field "{path}" in {batch.origin}; it has: {", ".join(batch.names()[:40])}. Check --explain-by'
                )
            found = {}
            with suppress(InputError, pa.ArrowException):  # A feature must never cost a row its score.
                found = dict(_leaves(path, column)) if column is not None else {}
            if any(map(has_values, found.values())):
                self._see(path)
            yield from found.items() or [(path, pa.nulls(batch.size))]

    def _others(self, batch: Batch, fields: Fields) -> Iterator[tuple[str, pa.Array]]:
        used = {fold(name) for name in (*fields.used_paths, *self._paths)}
        for top, column in batch.columns.items():
            if not (fold(top) in used or is_numbers_key(top) or top.startswith("kafka:")):
                with suppress(InputError, pa.ArrowException):
                    for name, text in _leaves(top, column):
                        if fold(name) not in used and has_values(text):
                            self._see(EVERY_OTHER)
                            yield name, text

    def notes(self, batch: Batch, records: Ints | None, fields: Fields) -> pa.Array:
        """Of these records, or all."""
        if records is not None:
            columns = {}
            for name, column in batch.columns.items():
                with suppress(pa.ArrowException):
                    columns[name] = take(column, records)
            batch = replace(batch, size=len(records), columns=columns)
        found = dict(self._named(batch))
        if self._takes_all:
            others = list(self._others(batch, fields))
            if len(others) > MAX_OTHER_FIELDS and not self._has_said_too_many:
                self._has_said_too_many = True
                log.warning(
                    "--explain-by '*' takes the first %s fields of %s. Name those that matter",
                    MAX_OTHER_FIELDS,
                    batch.origin,
                )
            # The mark says that a field which a note lacks had no value.
            found |= dict(others[:MAX_OTHER_FIELDS]) | {EVERY_OTHER: pa.nulls(batch.size)}
        if batch.spelling.is_local and batch.spelling.settled.get("decimal") == ",":
            found = {name: _with_points(text) if is_text(text.type) else text for name, text in found.items()}
        return notes.of_features(found, batch.size)
