"""The names of segments, and their numbers."""

import threading
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from r2stream.errors import InputError
from r2stream.stats.jit import Codes, CodesOut, Ints, kernel
from r2stream.text.buffers import raw_values, text_array, to_arrow, values_of
from r2stream.text.fingerprints import as_text, fingerprints, local_prints, number_distinct

Name = tuple[str | None, ...]
NOT_TEXT = -1
MAX_NAME_BYTES = 1024


@kernel
def _translate(codes: Codes, numbers: Codes, out: CodesOut) -> None:
    for row in range(len(codes)):
        out[row] = numbers[np.uint32(codes[row])]


def translate(codes: Codes, numbers: Codes) -> Codes:
    out = np.empty(len(codes), np.int32)
    _translate(codes, numbers, out)
    return out


def show_name(by: Sequence[str], name: Name) -> str:
    return ", ".join(
        f"{field}={'(none)' if value is None else value}" for field, value in zip(by, name, strict=True)
    )


class Segments:
    """Numbers are given out in order of first sight, and never change. Safe across threads."""

    def __init__(self, by: Sequence[str], limit: int, names: Iterable[Name] = ()) -> None:
        self.by, self._limit = tuple(by), limit
        self.names: list[Name] = []
        # The types that the fields came in, so that results can give numbers back as numbers.
        self.types: dict[str, pa.DataType] = {}
        self._numbers: dict[tuple[bytes | None, ...], int] = {}
        self._lock = threading.Lock()
        self._ranks: Ints = np.empty(0, np.int64)
        self._columns: list[pa.Array] = []
        self.number(list(names) or ([] if by else [()]), limited=False)

    def __len__(self) -> int:
        return len(self.names)

    def number(self, names: Iterable[Name], *, limited: bool = True) -> Codes:
        keys = [tuple(None if value is None else value.encode() for value in name) for name in names]
        return self._number(keys, limited=limited)

    def _number(self, keys: list[tuple[bytes | None, ...]], *, limited: bool = True) -> Codes:
        with self._lock:
            numbers = list(map(self._numbers.get, keys))
            if None in numbers:
                new = {
                    key: name
                    for key in keys
                    if key not in self._numbers and (name := _decode(key)) is not None
                }
                if limited and len(self.names) + len(new) > self._limit:
                    raise self._too_many([*self.names, *new.values()])
                self._numbers.update(
                    zip(new, range(len(self.names), len(self.names) + len(new)), strict=True)
                )
                self.names.extend(new.values())
                numbers = [self._numbers.get(key, NOT_TEXT) for key in keys]
        return np.array(numbers, np.int32)

    def _too_many(self, names: list[Name]) -> InputError:
        distinct = {field: len({name[index] for name in names}) for index, field in enumerate(self.by)}
        field = max(distinct, key=distinct.__getitem__)
        return InputError(
            f'there are more than {self._limit:,} segments: "{field}" alone has {distinct[field]:,} values so far. '
            f"Leave out --by {field}, or raise --max-segments"
        )

    def encode(self, columns: Sequence[pa.Array], rows: int) -> Codes:
        """Each row's segment. `NOT_TEXT` marks a name that is too long or is not UTF-8."""
        if not columns:
            return np.zeros(rows, np.int32)
        for field, column in zip(self.by, columns, strict=True):
            self.types.setdefault(field, getattr(column.type, "value_type", column.type))
        first = columns[0]
        if len(columns) > 1:
            codes, first_rows = number_distinct(fingerprints(*map(as_text, columns, self.by)))
        elif pa.types.is_dictionary(first.type) and not first.null_count:
            codes = values_of(first.indices.cast(pa.int32()), np.int32)
            used = np.bincount(codes).nonzero()[0]
            numbers = np.zeros(len(first.dictionary), np.int32)
            numbers[used] = self.encode(
                [as_text(first.dictionary, self.by[0]).cast(pa.large_binary()).take(to_arrow(used))], 0
            )
            return translate(codes, numbers)
        else:
            codes, first_rows = number_distinct(local_prints(first, self.by[0]))
        values = [
            _values_at(column, first_rows, field) for field, column in zip(self.by, columns, strict=True)
        ]
        return translate(codes, self._number(list(zip(*values, strict=True))))

    def ranks(self) -> Ints:
        """Each segment's place in the order of names, which does not depend on the order of rows."""
        if len(self._ranks) != len(self.names):
            names = self.names[:]
            keys = [[(value is None, value or "") for value in name] for name in names]
            self._ranks = np.argsort(sorted(range(len(names)), key=keys.__getitem__))
        return self._ranks

    def columns(self) -> list[pa.Array]:
        """For each field, every segment's value."""
        if not self._columns or len(self._columns[0]) != len(self.names):
            names = self.names[:]
            self._columns = [
                text_array([name[index] for name in names]).cast(pa.string()) for index in range(len(self.by))
            ]
        return self._columns


def _values_at(column: pa.Array, rows: Ints, field: str) -> list[bytes | None]:
    if column.type in (pa.string_view(), pa.binary_view()):  # Arrow cannot `take` from these.
        if len(rows) * 20 < len(column):
            return [raw_values(column.slice(row, 1))[0] for row in rows.tolist()]
        column = column.cast(pa.large_binary())
    return raw_values(as_text(column if len(rows) == len(column) else column.take(to_arrow(rows)), field))


def _decode(key: tuple[bytes | None, ...]) -> Name | None:
    if any(len(value or b"") > MAX_NAME_BYTES for value in key):
        return None
    try:
        return tuple(None if value is None else value.decode() for value in key)
    except UnicodeDecodeError:
        return None
