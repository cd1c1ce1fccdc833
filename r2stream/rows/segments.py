"""The names of segments, and their numbers."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import compress, filterfalse, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.errors import InputError, TooManySegments
from r2stream.jit import Codes, CodesOut, Floats, Ints, kernel
from r2stream.text.buffers import Mask, raw_values, take, text_array, text_buffers, to_arrow, values_of
from r2stream.text.fingerprints import PrintIndex, Prints, as_text, cheap_prints, first_rows
from r2stream.text.frame_types import DURATION_UNITS_NS, with_names
from r2stream.text.numbers import to_floats

Name = tuple[str | None, ...]
NOT_TEXT, NO_ROOM = -1, -2
MAX_NAME_BYTES = 1024
_FIRST_SIFT_ROWS = 2048
_STARTS_AN_AMOUNT = np.isin(np.arange(256), list(b"-0123456789(["))
_INTERVAL_OR_DURATION = re.compile(
    rf"[(\[](-?(?:inf|[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)), .*|(-?[0-9]+) ({'|'.join(DURATION_UNITS_NS)})s?"
)
_TIME = re.compile(r"\d{4}-\d\d-\d\d(?: [\d:]{8}(?:\.\d{1,6}(\d*))?(?:Z|[+-]\d{4})?)?")


@kernel
def _translate(codes: Codes, numbers: Codes, out: CodesOut) -> None:
    for row in range(len(codes)):
        out[row] = numbers[np.uint32(codes[row])]


def translate(codes: Codes, numbers: Codes) -> Codes:
    out = np.empty(len(codes), np.int32)
    _translate(codes, numbers, out)
    return out


def show_name(by: Sequence[str], name: Sequence[str | None]) -> str:
    shown = ("(none)" if value is None else value for value in name)
    return ", ".join(f"{field}={value}" for field, value in zip(by, shown, strict=True))


class Naming(NamedTuple):
    """The names that are new since the last commit, by number, and what else the state file keeps of them."""

    names: dict[int, Name]
    size: int
    renames: int
    types: bytes | None


class Segments:
    """Numbers are given out in order of first sight, and stay until they are freed. Safe across threads."""

    def __init__(
        self,
        by: Sequence[str],
        limit: int,
        names: Iterable[Name] = (),
        renames: int = 0,
        *,
        predictors: Sequence[str] = (),
    ) -> None:
        """With `predictors`, the last field names one of those, and a record is in a segment for each."""
        self.by, self._limit = tuple(by), limit
        self.names: list[Name] = []
        # The types that the fields came in, so that results can give numbers back as numbers.
        self.types: dict[str, pa.DataType] = {}
        self._stored_types: bytes | None = None
        self._numbers: dict[Name, int] = {}
        # Those with no rows left. Each keeps its name, and may come back, until its number is needed.
        self._free: dict[Name, int] = {}
        # Rows that were encoded in an earlier epoch may hold numbers that have been freed since.
        self.epoch = 0
        # How often a number has changed its name, which tells a reader to load the names again.
        self.renames = renames
        self._unsaved: set[int] = set()
        # For each predictor after the first: by the first's segment, its own.
        self._of_predictors = np.empty((len(predictors[1:]), 1), np.int32)
        self._predictors = predictors
        self._indexes: defaultdict[str, PrintIndex] = defaultdict(PrintIndex)
        self.lock = threading.RLock()
        self._forget_order()
        self.number(names := list(names), limited=False)
        self._saved_count = len(names)
        # By field, the stored names that are bare integers. Found on first need.
        self._integers: dict[str, pa.Array] = {}
        # By field, the spelling in which each time first came. Found on first need.
        self._times: dict[str, dict[object, str | None]] = {}
        self.number([] if by else [()], limited=False)

    def __len__(self) -> int:
        return len(self.names)

    def number(self, names: Iterable[Name], *, limited: bool = True, may_overflow: bool = False) -> Codes:
        """Past the limit, new names are an error, or with `may_overflow` get `NO_ROOM`."""
        names = list(names)
        with self.lock:
            new = list(dict.fromkeys(filterfalse(self._numbers.__contains__, names)))
            room = max(self._limit - len(self._numbers), 0) if limited else len(new)
            if len(new) > room and not may_overflow:
                raise self._too_many([*self._numbers, *new])
            new = self._reuse(new[:room]) if self._free else new[:room]
            numbers = range(len(self.names), len(self.names) + len(new))
            self._numbers.update(zip(new, numbers, strict=True))
            self.names.extend(new)
            found = numbers if len(new) == len(names) else map(self._numbers.get, names, repeat(NO_ROOM))
            return np.fromiter(found, np.int32, len(names))

    def _reuse(self, new: list[Name]) -> list[Name]:
        """Returns the names that no free number was left for."""
        self._numbers |= {name: self._free.pop(name) for name in new if name in self._free}
        new = [name for name in new if name not in self._numbers]
        reused = min(len(new), len(self._free))
        for name in new[:reused]:
            number = self._numbers[name] = self._free.popitem()[1]
            self.names[number] = name
            self._unsaved.add(number)
        if reused:
            self.renames += 1
            self._forget_order()
        return new[reused:]

    def _forget_order(self) -> None:
        self._ranks: Ints = np.empty(0, np.int64)
        self._columns: list[pa.Array] = []
        self._amounts: list[Floats] = [np.empty(0) for _ in self.by]

    def free_all_but(self, used: Ints) -> bool:
        """Returns whether that freed any."""
        with self.lock:
            is_unused = np.full(len(self.names), bool(self.by))
            is_unused[used] = False
            if np.count_nonzero(is_unused) == len(self._free):
                return False
            for number in np.flatnonzero(is_unused).tolist():
                self._numbers.pop(self.names[number], None)
            # Those that no commit has seen leave no trace.
            del self.names[max(self._saved_count, int(used.max(initial=-1)) + 1) :]
            self._unsaved = {number for number in self._unsaved if number < len(self.names)}
            unused = np.flatnonzero(is_unused[: len(self.names)]).tolist()
            self._free = {self.names[number]: number for number in unused}
            self._indexes.clear()
            self._times.clear()
            self._forget_order()
            self.epoch += 1
            return True

    def take_unsaved(self) -> Naming:
        with self.lock:
            numbers = [*self._unsaved, *range(self._saved_count, len(self.names))]
            self._unsaved, self._saved_count = set(), len(self.names)
            names = {number: self.names[number] for number in numbers}
            if self.types and not self._stored_types:
                self._stored_types = bytes(pa.schema(self.types).serialize())
            return Naming(names, len(self.names), self.renames, self._stored_types)

    def note_types(self, types: Mapping[str, pa.DataType]) -> None:
        """A field keeps the first type in which it had values."""
        for field, kind in types.items():
            kind = kind.value_type if pa.types.is_dictionary(kind) else kind
            if field not in self.types and kind != pa.null():
                is_plain = pa.types.is_primitive(kind) or pa.types.is_decimal(kind)
                self.types[field] = kind if is_plain else pa.string()
                self._stored_types = None

    def load_types(self, stored: bytes | None) -> None:
        if stored:
            self.note_types({field.name: field.type for field in pa.ipc.read_schema(pa.py_buffer(stored))})

    def _too_many(self, names: list[Name]) -> InputError:
        distinct = {field: len({name[index] for name in names}) for index, field in enumerate(self.by)}
        field = max(distinct, key=distinct.__getitem__)
        return TooManySegments(
            f'there are more than {self._limit:,} segments: "{field}" alone has {distinct[field]:,} values so far. '
            f"Leave out --by {field}, or raise --max-segments"
        )

    def _values_of(self, field: str) -> set[str | None]:
        return set(map(itemgetter(self.by.index(field)), self.names))

    def named(self, column: pa.Array, field: str) -> pa.Array:
        """With readable names, except for durations and periods that an older state file has as integers."""
        named = with_names(column)
        if named is column:
            return column
        with self.lock:
            if field not in self._integers:
                values = self._values_of(field)
                integers = [each for each in values if each and each.lstrip("-").isdecimal()]
                self._integers[field] = text_array(integers)
        if len(self._integers[field]):
            import pyarrow.compute as pc

            with suppress(InputError):  # Intervals have no such spelling.
                integers = as_text(column, field)
                return pc.if_else(pc.is_in(integers, self._integers[field]), integers, named)
        return named

    def _as_first_spelt(self, times: list[str | None], field: str) -> list[str | None]:
        """The text of a time depends on its unit and zone, and its segment must not."""
        if field not in self._times:
            names = sorted(filter(None, self._values_of(field)))
            self._times[field] = {_instant(name): name for name in names}
        return [time and self._times[field].setdefault(_instant(time), time) for time in times]

    def encode(self, columns: Sequence[pa.Array], rows: int, *, may_overflow: bool = False) -> Codes:
        """Each row's segment. `NOT_TEXT` marks a name that is too long or is not UTF-8.

        Without a column for the predictor, they are the first one's.
        """
        if not columns and self._predictors and len(self.by) == 1:
            return np.full(rows, self._number_each([()], may_overflow)[0], np.int32)
        if not columns:
            return np.zeros(rows, np.int32)
        first = columns[0]
        if len(columns) == 1 and pa.types.is_dictionary(first.type) and not first.null_count:
            is_narrow = first.type.index_type == pa.int32()
            codes = values_of(first.indices if is_narrow else first.indices.cast(pa.int32()), np.int32)
            names = first.dictionary
            numbers = self._encode(
                [names], lambda: np.bincount(codes, minlength=len(names)) > 0, may_overflow
            )
            return translate(codes, numbers)
        return self._encode(columns, lambda: True, may_overflow)

    def of_later_predictors(self, firsts: Codes) -> list[Codes]:
        """Given the first one's segments."""
        with self.lock:
            return [translate(firsts, own) for own in self._of_predictors]

    def _number_each(self, names: Iterable[Name], may_overflow: bool) -> Codes:
        """These lack the predictor. There is room for all of a name's predictors, or for none."""
        with self.lock:
            whole = [(*name, predictor) for name in names for predictor in self._predictors]
            numbers = self.number(whole, may_overflow=may_overflow).reshape(-1, len(self._predictors))
            has_room = (numbers != NO_ROOM).all(axis=1)
            if (lacking := len(self.names) - self._of_predictors.shape[1]) > 0:
                self._of_predictors = np.pad(self._of_predictors, ((0, 0), (0, lacking)))
            self._of_predictors[:, numbers[has_room, 0]] = numbers[has_room, 1:].T
            return np.where(has_room, numbers[:, 0], np.int32(NO_ROOM))

    def _encode(self, columns: Sequence[pa.Array], is_used: Callable[[], Any], may_overflow: bool) -> Codes:
        way, prints = cheap_prints(columns, self.by)
        with self.lock:
            index = self._indexes[f"{way} {len(columns)}"]
        codes, misses = index.look_up(prints)
        if not misses:
            return codes
        # A few rows usually bring most new names, and it is cheaper to look again than to sift them all.
        missing, most = np.flatnonzero((codes < 0) & is_used()), max(_FIRST_SIFT_ROWS, 16 * len(self.names))
        while len(missing):
            sifted = missing[:most]
            firsts = sifted[first_rows(prints.take(sifted, axis=0))]
            crowded = self._learn(index, columns, prints, firsts, may_overflow)
            own = prints if len(missing) == len(prints) else prints.take(missing, axis=0)
            codes[missing] = found = index.look_up(own)[0]
            if len(crowded):
                left_out = PrintIndex()
                left_out.add(prints.take(crowded, axis=0), np.zeros(len(crowded), np.int32))
                codes[sifted[left_out.look_up(own[:most])[0] == 0]] = NO_ROOM
            missing, most = missing[most:][found[most:] < 0], most * 16
        return codes

    def _learn(
        self, index: PrintIndex, columns: Sequence[pa.Array], prints: Prints, rows: Ints, may_overflow: bool
    ) -> Ints:
        """Returns those of `rows` that there is no room for."""
        with self.lock:
            rows = rows[index.look_up(prints.take(rows, axis=0))[0] < 0]
            by = self.by[: len(columns)]
            values = [_values_at(column, rows, field) for field, column in zip(by, columns, strict=True)]
            for field, column, (texts, _) in zip(by, columns, values, strict=True):
                kind = getattr(column.type, "value_type", column.type)
                if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
                    texts[:] = self._as_first_spelt(texts, field)
            is_text = np.logical_and.reduce([fits for _, fits in values])
            names = zip(*(compress(texts, is_text.tolist()) for texts, _ in values), strict=True)
            rows, is_whole = rows[is_text], by == self.by
            numbers = (
                self.number(names, may_overflow=may_overflow)
                if is_whole
                else self._number_each(names, may_overflow)
            )
            has_room = numbers != NO_ROOM
            index.add(prints.take(rows[has_room], axis=0), numbers[has_room])
            crowded: Ints = rows[~has_room]
            return crowded

    def ranks(self) -> Ints:
        """Each segment's place in the order of names: amounts by size, then text, then none."""
        with self.lock:
            if len(self._ranks) != len(self.names):
                columns = self.columns()
                if len(self.names) > 1:
                    keys = []
                    for index, column in enumerate(columns):
                        known = self._amounts[index]
                        amounts = self._amounts[index] = np.append(known, _amounts(column[len(known) :]))
                        is_amount = ~np.isnan(amounts)
                        keys += [to_arrow(amounts, is_amount), column] if is_amount.any() else [column]
                    table = pa.table(keys, names=list(map(str, range(len(keys)))))
                    import pyarrow.compute as pc

                    order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names])
                    self._ranks = values_of(order, np.int64).argsort()
                else:
                    self._ranks = np.zeros(len(self.names), np.int64)
            return self._ranks

    def columns(self) -> list[pa.Array]:
        """For each field, every segment's value."""
        with self.lock:
            known = len(self._columns[0]) if self._columns else 0
            if self.by and (not self._columns or known < len(self.names)):
                new = self.names[known:]
                fields = (list(map(itemgetter(index), new)) for index in range(len(self.by)))
                added = [text_array(values).cast(pa.string()) for values in fields]
                joined = map(pa.concat_arrays, zip(self._columns, added, strict=True))
                self._columns = list(joined) if known else added
            return self._columns


def _instant(name: str) -> object:
    """Equal for the spellings that Arrow gives to one time."""
    if found := _TIME.fullmatch(name):
        with suppress(ValueError):
            return datetime.fromisoformat(name), (found[1] or "").rstrip("0")
    return name


def _amounts(names: pa.Array) -> Floats:
    """The size of each name that is a number, a duration or an interval, and otherwise NaN."""
    offsets, data = text_buffers(names)
    amounts = np.full(len(names), np.nan)
    rows = np.flatnonzero(offsets[1:] > offsets[:-1])
    rows = rows[_STARTS_AN_AMOUNT[data[offsets[rows]]]]
    if len(rows):
        amounts[rows] = to_floats(take(names, rows), "a segment")
        rows = rows[np.isnan(amounts[rows])]
        for row, name in zip(rows.tolist(), take(names, rows).to_pylist(), strict=True):
            if found := _INTERVAL_OR_DURATION.fullmatch(name):
                amounts[row] = float(found[1] or found[2]) * DURATION_UNITS_NS.get(found[3], 1)
    return amounts


def _values_at(column: pa.Array, rows: Ints, field: str) -> tuple[list[str | None], Mask]:
    """Also says which of them are fit to be a name."""
    text = as_text(take(column, rows), field).cast(pa.large_binary())
    fits = np.diff(text_buffers(text)[0]) <= MAX_NAME_BYTES
    try:
        return text.cast(pa.large_string()).to_pylist(), fits
    except pa.ArrowInvalid:
        raws = raw_values(text)
        values = [None if raw is None else raw.decode(errors="replace") for raw in raws]
        is_utf8 = [value is None or value.encode() == raw for value, raw in zip(values, raws, strict=True)]
        return values, fits & np.array(is_utf8)
