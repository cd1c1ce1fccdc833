"""Records as a source hands them over: only the wanted top-level fields, as Arrow arrays."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from r2stream.errors import InputError
from r2stream.io.python_columns import arrow_column
from r2stream.jit import Ints
from r2stream.text.buffers import binary_array, joined, to_arrow
from r2stream.text.frame_types import with_periods
from r2stream.text.names import fold, match_name

BATCH_ROWS = 1 << 18
_PROBE_ROWS = 1 << 15
# The field in which a timed source gives each record's own time.
RECORD_TIME = "kafka:time"
RECORD_KEY = "kafka:key"
# Among the wanted names, it stands for each other field, under its own name. A reader may stop past so many.
EVERY_FIELD = "\0every"
MAX_OTHER_FIELDS = 200


class Wanted(NamedTuple):
    names: tuple[str, ...]
    # Those with few distinct values, which a reader may keep dictionary-encoded.
    repetitive: tuple[str, ...] = ()
    # Chains of member names, through any lists. Of a field that begins some, a reader may leave out all the rest.
    members: tuple[tuple[str, ...], ...] = ()


@dataclass
class Spelling:
    """How one source writes numbers and times, as its first rows show. Shared by its batches."""

    # Typed by people or saved by a spreadsheet, so that a comma may be the decimal mark.
    is_local: bool = False
    point_is_likely: bool = True
    # Then an unquoted 1.125 is plainly a fraction, whatever --decimal says for other files.
    is_comma_separated: bool = False
    # Whether doubt may end the run. On a topic, one message must not.
    may_stop: bool = True
    # All that the first rows proved. A source stores it with its position. The keys are "date_order",
    # "times" (dates, or epoch numbers), "dash" (a span, or an offset), "decimal" and "outputs".
    settled: dict[str, str] = field(default_factory=dict)
    # The first records' lists of values, until there are enough to settle "outputs".
    first_lists: list[tuple[float, ...]] = field(default_factory=list)

    def copy(self) -> Spelling:
        return replace(self, settled=dict(self.settled), first_lists=list(self.first_lists))


_NUMBERS = "\0numbers"


def numbers_key(name: str) -> str:
    """Beside a text column from JSON, a batch has this boolean one, which says where it held a number."""
    return name + _NUMBERS


def is_numbers_key(name: str) -> bool:
    return name.endswith(_NUMBERS)


@dataclass(frozen=True)
class Numbered:
    """A `Batch.place` that can spell many at once: a text, such as "log.csv line ", and a number."""

    texts: Sequence[str]
    # For some records: which text is each one's, and its number.
    find: Callable[[Ints], tuple[Ints | int, Ints]]

    def __call__(self, record: int) -> str:
        which, numbers = self.find(np.array([record]))
        return f"{self.texts[np.ravel(which)[0]]}{numbers[0]}"

    def of(self, records: Ints) -> pa.Array:
        which, numbers = self.find(records)
        texts = binary_array([each.encode(errors="replace") for each in self.texts])
        digits = to_arrow(numbers).cast(pa.large_string()).view(pa.large_binary())
        return joined(texts[which] if isinstance(which, int) else texts.take(to_arrow(which)), digits)


@dataclass
class Batch:
    size: int
    columns: dict[str, pa.Array]
    # The file or topic, for messages.
    origin: str
    # Where a record is in the source, and what it says. The latter is called for few records.
    place: Callable[[int], str]
    raw: Callable[[int], str]
    # The fields that the records have, for messages.
    names: Callable[[], list[str]]
    # Without a schema, a field that these records lack may yet turn up.
    has_schema: bool = True
    # Records that could not be decoded, by cause. Their values are null.
    faults: Mapping[str, Ints] = field(default_factory=dict)
    spelling: Spelling = field(default_factory=Spelling)
    # The lanes (partitions) that the records came from, each with the index past its last record.
    lanes: Sequence[tuple[str, int]] = ()
    # A record's key as text or JSON, if it is binary and can be read. It is called for few records.
    plain_key: Callable[[int, bytes], bytes] = lambda _record, key: key
    # A number below 2**56, by which a join can take these rows back; or 0.
    source: int = 0
    # Whether that file has taken the place of another.
    is_new_version: bool = False
    # Whether they are a table's rows as they now stand. An id's last one then holds, even if its value is null.
    are_changes: bool = False
    # Of such predictions: whether their ids are unique, so that they replace all that `source` gave under them.
    are_keyed: bool = False
    # Of such changes: whether they are rows that the table no longer has.
    are_deleted: bool = False
    # Of deleted labels, in place of columns: their ids' fingerprints, two words each.
    id_prints: Ints | None = None

    def places(self, records: Ints) -> pa.Array:
        """As binary."""
        if isinstance(self.place, Numbered):
            return self.place.of(records)
        texts = [self.place(record).encode(errors="replace") for record in records.tolist()]
        return binary_array(texts)


def deleted_labels(id_prints: Ints, origin: str) -> Batch:
    """For a source that has kept nothing of them but the ids that `Reader.rows` gave."""
    place = f"a deleted row of {origin}"
    batch = Batch(len(id_prints), {}, origin, lambda _: place, lambda _: "", list)
    return replace(batch, are_changes=True, are_deleted=True, id_prints=id_prints)


@lru_cache(64)
def pick_named(wanted: tuple[str, ...], names: tuple[str, ...]) -> dict[str, int]:
    return {name: index for name in wanted if (index := match_name(name, names)) is not None}


@lru_cache(64)
def pick_columns(wanted: tuple[str, ...], names: tuple[str, ...]) -> dict[str, int]:
    picked = pick_named(wanted, names)
    if EVERY_FIELD not in wanted:
        return picked
    taken, counts = set(picked.values()), Counter(names)
    others = [
        (name, index)
        for index, name in enumerate(names)
        if name and index not in taken and counts[name] == 1 and not is_numbers_key(name)
    ]
    return dict(sorted([*picked.items(), *others[: MAX_OTHER_FIELDS + 1]], key=itemgetter(1)))


def row_text(records: pa.Table | pa.RecordBatch, row: int) -> str:
    values = {}
    for name, column in zip(records.schema.names, records.slice(row, 1).columns, strict=True):
        if name.endswith(_NUMBERS):
            continue
        try:
            column.validate(full=True)
            values[name] = column.to_pylist()[0]
        except pa.ArrowException, ValueError, OverflowError:
            values[name] = "(unreadable)"
    return msgspec.json.encode(values, enc_hook=str).decode()


def batch_of(
    records: pa.RecordBatch,
    wanted: Wanted,
    origin: str,
    first_row: int,
    spelling: Spelling,
    names: list[str] | None = None,
) -> Batch:
    """`names` lists the source's fields, if `records` has only some of them."""
    own = tuple(records.schema.names)
    picked = pick_columns(wanted.names, own)
    if own and own[-1].endswith(_NUMBERS):
        keys = {numbers_key(name): numbers_key(own[index]) for name, index in picked.items()}
        picked = picked | {key: own.index(found) for key, found in keys.items() if found in own}
    return Batch(
        size=records.num_rows,
        columns={name: with_periods(records[index], records.field(index)) for name, index in picked.items()},
        origin=origin,
        place=Numbered([f"{origin} row "], lambda rows: (0, first_row + rows + 1)),
        raw=lambda row: row_text(records, row),
        names=lambda: names or records.schema.names,
        spelling=spelling,
    )


def _used(wanted: Wanted, names: list[str]) -> list[int]:
    """At least one column, so that the rows are there to be refused."""
    return sorted(set(pick_columns(wanted.names, tuple(names)).values())) or [0][: len(names)]


def _from_columns(
    names: list[str], column_at: Callable[[int], Any], wanted: Wanted
) -> tuple[Iterator[pa.RecordBatch], list[str]]:
    """Only what is used is converted, so that the other columns may hold anything."""
    columns, marks = {}, {}
    named = pick_named(wanted.names, tuple(names)).values()
    for index in _used(wanted, names):
        try:
            columns[names[index]], were_numbers = arrow_column(column_at(index), names[index])
        except InputError:
            if index in named or EVERY_FIELD not in wanted.names:
                raise
            continue
        if were_numbers is not None:
            marks[numbers_key(names[index])] = were_numbers
    columns |= marks
    return iter(pa.Table.from_arrays(list(columns.values()), list(columns)).to_batches()), names


def _from_records(records: list[Any], wanted: Wanted) -> tuple[Iterator[pa.RecordBatch], list[str]]:
    for kind in set(map(type, records)):
        if not issubclass(kind, Mapping):
            raise InputError(f"a list of records holds dicts, not {kind.__name__}")
    keys = list(dict.fromkeys(chain.from_iterable(records)))
    return _from_columns(list(map(str, keys)), lambda at: [each.get(keys[at]) for each in records], wanted)


def _from_pandas(frame: Any, wanted: Wanted) -> tuple[Iterator[pa.RecordBatch], list[str]]:
    names = list(map(str, frame.columns))
    width, taken = len(names), set(map(fold, names))
    levels = []
    for level, name in enumerate(frame.index.names):
        unnamed = "index" if frame.index.nlevels == 1 else f"level_{level}"
        if name not in frame.columns if name else unnamed not in taken:
            names.append(str(name or unnamed))
            levels.append(level)

    def column_at(index: int) -> Any:
        return frame.iloc[:, index] if index < width else frame.index.get_level_values(levels[index - width])

    return _from_columns(names, column_at, wanted)


def _record_batches(data: Any, wanted: Wanted) -> tuple[Iterator[pa.RecordBatch], list[str] | None]:
    if isinstance(data, pa.RecordBatch):
        return iter([data]), None
    # Of the type, since a frame of Spark Connect answers to any name.
    if hasattr(type(data), "iloc"):
        return _from_pandas(data, wanted)
    is_lazy_frame = hasattr(type(data), "collect_schema") and not hasattr(data, "__arrow_c_stream__")
    if is_lazy_frame:
        names = data.collect_schema().names()
        frame = data.select([names[index] for index in _used(wanted, names)]).collect()
        return iter(pa.RecordBatchReader.from_stream(frame)), names
    if isinstance(data, Mapping):
        return _from_columns(list(map(str, data)), list(data.values()).__getitem__, wanted)
    if isinstance(data, list):
        return _from_records(data, wanted)
    if isinstance(data, pa.Table):
        return iter(data.to_batches()), None
    if hasattr(data, "__arrow_c_stream__"):
        return iter(pa.RecordBatchReader.from_stream(data)), None
    if hasattr(data, "__arrow_c_array__"):
        return iter([pa.record_batch(data)]), None
    raise InputError(f"expected a table from Arrow, polars, pandas or DuckDB, not {type(data).__name__}")


def even_batches(batches: Iterable[pa.RecordBatch], rows: int = BATCH_ROWS) -> Iterator[pa.RecordBatch]:
    """Large batches are cut and small ones joined, so that each is worth a worker's while."""
    small: list[pa.RecordBatch] = []
    held = 0
    for batch in batches:
        if small and (held >= rows // 4 or batch.num_rows >= rows // 16):
            yield pa.concat_batches(small)
            small, held = [], 0
        if batch.num_rows >= rows // 16:
            length = -(-batch.num_rows // -(-batch.num_rows // rows))
            yield from (batch.slice(start, length) for start in range(0, batch.num_rows, length))
        elif batch.num_rows:
            small.append(batch)
            held += batch.num_rows
    if small:
        yield small[0] if len(small) == 1 else pa.concat_batches(small)


class TableReader:
    """Batches from anything with Arrow's stream or array interface, a dict of columns, or a list of dicts."""

    def __init__(self, data: Any, wanted: Wanted, spelling: Spelling) -> None:
        self._wanted, self._spelling, self._rows_read = wanted, spelling, 0
        self._records, self._names = _record_batches(data, wanted)

    def _batch(self, records: pa.RecordBatch) -> Batch:
        first_row = self._rows_read
        self._rows_read += records.num_rows
        return batch_of(records, self._wanted, "the batch", first_row, self._spelling, self._names)

    def probe(self) -> Batch | None:
        """The first rows, or all of a small input."""
        parts, rows = [], 0
        while rows < _PROBE_ROWS and (records := next(self._records, None)) is not None:
            if records.num_rows > BATCH_ROWS:
                self._records, records = chain([records[_PROBE_ROWS:]], self._records), records[:_PROBE_ROWS]
            parts.append(records)
            rows += records.num_rows
        return self._batch(parts[0] if len(parts) == 1 else pa.concat_batches(parts)) if rows else None

    def rest(self, rows: int) -> Iterator[Batch]:
        return map(self._batch, even_batches(self._records, rows))
