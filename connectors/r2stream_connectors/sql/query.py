"""The statements that are built around the user's query. No value or name is ever written into them."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.io import Reader, numbers_key, pick_columns, pick_named
from r2stream.text.buffers import to_arrow, values_of
from r2stream.text.names import match_name
from r2stream_connectors.sql.connection import Connection, QueryFailed
from r2stream_connectors.sql.cursors import KINDS, CursorKind, cursor_values
from r2stream_connectors.sql.ledger import CHECKSUM_SHIFT, Range
from r2stream_connectors.sql.position import Head
from r2stream_connectors.sql.tail import FLAGS, Prints, zeros

_START, _END, _ENDS, _TABLES = "r2stream.start", "r2stream.stop", "r2stream.ends", "r2stream.relations"
_COMMENT = r"--[^\n]*+|(?>/\*.*?\*/)"
# Quoted text and comments are matched so as to pass over the semicolons in them.
_ENDING = re.compile(
    rf"""\b[Ee]'(?:\\.|''|[^'\\])*+'|'[^']*'|"[^"]*"|(?<![\w$])(\$\w*\$).*?\1|{_COMMENT}"""
    rf"|(?P<ending>;(?:[;\s]|{_COMMENT})*+\Z)",
    re.DOTALL,
)
# The types that are read as they are, each with its hash. Hashing whole records would halve a first read's speed.
_HASHES = {
    **dict.fromkeys(("int2", "int4", "int8"), "hashint8extended({}, {})"),
    **dict.fromkeys(("float4", "float8"), "hashfloat8extended({}, {})"),
    **dict.fromkeys(("date", "timestamp"), "timestamp_hash_extended({}, {})"),
    **dict.fromkeys(("bool", "text", "varchar", "bytea"), "hashtextextended({}::text, {})"),
    "timestamptz": "timestamp_hash_extended({} AT TIME ZONE interval '0', {})",
}
_EXACT_NUMBERS = ("numeric", "money")
_UNIQUE_COLUMNS = f"""
    SELECT array_agg(quote_ident(attname) ORDER BY attnum) FROM pg_catalog.pg_index
    JOIN pg_catalog.pg_attribute ON attrelid = indrelid AND attnum = ANY(indkey)
    WHERE indrelid = (
            SELECT min(root) FROM json_array_elements_text(current_setting('{_TABLES}')::json) AS scanned,
                to_regclass(scanned) AS own, LATERAL (SELECT coalesce(pg_partition_root(own), own)::oid AS root) AS it
            HAVING count(DISTINCT root) = 1 AND count(DISTINCT scanned) = count(*)
        )
        AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
    GROUP BY indexrelid, indisprimary HAVING bool_and(attnotnull) ORDER BY indisprimary DESC, 1
"""


class Request(NamedTuple):
    """What one side is to read."""

    sql: str
    cursor: str | None
    # The flag that names the cursor, for messages.
    cursor_flag: str
    reader: Reader
    # Whether a row that is read again takes the place of its earlier version.
    are_changes: bool
    # Whether rows will be asked for again, by this run or a later one.
    is_lasting: bool

    @property
    def digest(self) -> str:
        """The text may hold secrets, so only this is stored."""
        return hashlib.sha256(self.sql.encode(errors="replace")).hexdigest()[:16]


def _without_ending(sql: str) -> str:
    return _ENDING.sub(lambda found: "" if found["ending"] else found[0], sql)


def _type_of(field: pa.Field) -> str:
    return str((field.metadata or {}).get(b"POSTGRESQL:type", b"").decode())


def _readable(column: str, field: pa.Field) -> str:
    """The driver gives money in cents, char(n) padded, and types that it does not know as their bytes."""
    if pa.types.is_nested(field.type):
        return f"to_json({column})::text"
    if _type_of(field) in _EXACT_NUMBERS:
        return f"{column}::numeric::text"
    return column if _type_of(field) in _HASHES else f"{column}::text"


def _steps_below_unions(plan: Any) -> Iterator[Any]:
    """Each gives the result's own columns."""
    below = [each for each in plan.get("Plans", ()) if each["Parent Relationship"] in ("Outer", "Member")]
    only_gathers = plan["Node Type"] == "Gather" and plan["Output"] == below[0].get("Output", plan["Output"])
    if plan["Node Type"] == "Append" or only_gathers:
        for each in below:
            yield from _steps_below_unions(each)
    else:
        yield plan


class Query:
    """It holds for one snapshot, since a table's columns may change between two."""

    def __init__(self, connection: Connection, request: Request) -> None:
        self._connection, self._request = connection, request
        # On lines of its own, in case it ends in a comment.
        inner = f"(\n{_without_ending(request.sql)}\n) AS query"
        self._schema = connection.schema(f"SELECT * FROM {inner}")
        self.names: list[str] = self._schema.names
        if not self.names:
            raise QueryFailed(f"the query for {connection.name} selects no column")
        self._from = f"FROM {inner} ({', '.join(f'c{index}' for index in range(len(self.names)))})"
        cursor = [self._find_cursor(request.cursor)] if request.cursor else []
        wanted, names = request.reader.wanted.names, tuple(self.names)
        self._picked = list(dict.fromkeys([*cursor, *pick_columns(wanted, names).values()])) or [0]
        self.named = {self.names[index] for index in (*cursor, *pick_named(wanted, names).values())}
        self.reads_cursor = bool({*cursor} & {*pick_named(wanted, names).values()})
        self._cursor = f"c{self._picked[0]}"
        self._hashes: list[str] = []

    def _column(self, index: int) -> str:
        return _readable(f"c{index}", self._schema.field(index))

    def _hash(self, index: int, seed: int) -> str:
        if (kind := _type_of(self._schema.field(index))) in _EXACT_NUMBERS:  # By value, whatever its scale.
            return f"coalesce(hash_numeric_extended(c{index}::numeric, {seed}), 0)"
        call = _HASHES.get(kind, _HASHES["text"])
        return f"coalesce({call.format(self._column(index), seed)}, 0)"

    def hash_by(self, head: Head) -> None:
        """Rows that lack a field would be rejected for good, so they wait for it."""
        for name in {*head.columns, *head.key} - {*self.names}:
            raise QueryFailed(f'the query at {self._connection.name} no longer has the column "{name}"')
        reader = self._request.reader
        segments = [
            self.names[index] for index in pick_named(reader.wanted.repetitive, tuple(self.names)).values()
        ]
        self._hashes = []
        for names in filter(None, (head.columns, segments if self._request.are_changes else head.key)):
            fields = " # ".join(
                self._hash(self.names.index(name), seed) for seed, name in enumerate(names, 1)
            )
            # Mixed again, so that a sum notices values that have changed rows.
            self._hashes.append(f"hashint8extended(0, {fields})")

    def _find_cursor(self, name: str) -> int:
        flag, index = self._request.cursor_flag, match_name(name, self.names)
        if index is None:
            found = ", ".join(self.names[:40])
            raise QueryFailed(f'the query has no column "{name}" for {flag}; it has: {found}. Select it too')
        if (kind := _type_of(self._schema.field(index))) not in KINDS:
            advice = "Name a timestamp, a date or an integer, or cast it to one in the query"
            raise QueryFailed(f'{flag} "{name}" is of type {kind}. {advice}')
        return index

    @property
    def cursor_name(self) -> str:
        return self.names[self._picked[0]]

    @property
    def kind(self) -> CursorKind:
        return KINDS[_type_of(self._schema.field(self._picked[0]))]

    def _between(self, start: int | None, end: int | None = None) -> str:
        """The rest of a SELECT of the rows whose cursors lie there. Both ends are included."""
        conditions = [self.kind.is_finite.format(self._cursor)]
        for setting, operator, value in ((_START, ">=", start), (_END, "<=", end)):
            if value is not None:
                self._connection.bind(setting, f"{value}{self.kind.unit}")
                bound = self.kind.from_text.format(f"current_setting('{setting}')")
                conditions.append(f"{self._cursor} {operator} {bound}")
        return f"{self._from} WHERE {' AND '.join(conditions)}"

    def _select(self, rest: str) -> Iterator[pa.RecordBatch]:
        names = [self.names[index] for index in self._picked] + [""] * len(self._hashes)
        columns = ", ".join([*map(self._column, self._picked), *self._hashes])
        return (each.rename_columns(names) for each in self._connection.stream(f"SELECT {columns} {rest}"))

    def all_rows(self) -> Iterator[pa.RecordBatch]:
        return self._select(self._from)

    def rows_from(self, start: int | None, end: int | None = None) -> Iterator[pa.RecordBatch]:
        """In the order of the cursor, which is their first column."""
        return self._select(f"{self._between(start, end)} ORDER BY query.{self._cursor}")

    def prints(self, records: pa.RecordBatch) -> Prints:
        """In a join, their keys stand only for their segments."""
        hashes, *keys = (values_of(each, np.int64) for each in records.columns[len(self._picked) :])
        known = keys[0] & ~FLAGS if keys else zeros(len(hashes))
        return Prints(cursor_values(records), hashes, known, zeros(len(hashes), 2))

    def for_reader(self, records: pa.RecordBatch) -> pa.RecordBatch:
        """Without hashes, and marked so that --decimal, which is for files, is kept from the text of a NUMERIC."""
        records = records.select(range(len(self._picked)))
        for field in map(self._schema.field, self._picked):
            if _type_of(field) in _EXACT_NUMBERS:
                everywhere = to_arrow(np.ones(records.num_rows, np.bool_))
                records = records.append_column(numbers_key(field.name), everywhere)
        return records

    def _plan(self, rest: str) -> Any:
        plan = self._connection.first(f"EXPLAIN (VERBOSE, FORMAT JSON) SELECT {rest}", is_select=False)
        assert plan
        return json.loads(plan[0][0].as_py())[0]["Plan"]

    def estimate(self, start: int | None = None) -> int:
        """The planner's guess at the number of rows."""
        return int(self._plan(self._from if start is None else self._between(start))["Plan Rows"])

    def is_limited(self) -> bool:
        """Whether all its rows pass through a LIMIT. One in a condition, or on one side of a join, is meant."""
        steps = [self._plan(self._from)]
        while len(steps) == 1 and steps[0]["Node Type"] != "Limit":
            below = steps[0].get("Plans", ())
            steps = [each for each in below if each["Parent Relationship"] not in ("InitPlan", "SubPlan")]
        return len(steps) == 1

    def unique_columns(self) -> Iterator[list[str]]:
        """Each set that an index holds unique, if the query is a scan of one table, or of its partitions."""
        scans = list(_steps_below_unions(self._plan(f"* {self._from}")))
        if not all("Relation Name" in scan for scan in scans):
            return
        outputs = {tuple(each.removeprefix(f"{scan['Alias']}.") for each in scan["Output"]) for scan in scans}
        if len(outputs) != 1:
            return
        parts = ((scan[part].replace('"', '""') for part in ("Schema", "Relation Name")) for scan in scans)
        self._connection.bind(_TABLES, json.dumps(['"{}"."{}"'.format(*each) for each in parts]))
        names = dict(zip(outputs.pop(), self.names, strict=False))
        found = self._connection.first(_UNIQUE_COLUMNS)
        for columns in found[0].to_pylist() if found else ():
            if {*columns} <= names.keys():
                yield [names[each] for each in columns]

    def ranges(self, ends: list[int]) -> list[Range]:
        """As the table has them now. `ends` rise."""
        self._connection.bind(_ENDS, ",".join(f"{end}{self.kind.unit}" for end in ends))
        texts = f"unnest(string_to_array(current_setting('{_ENDS}'), ',')) AS bound"
        bounds = f"ARRAY(SELECT {self.kind.from_text.format('bound')} FROM {texts} ORDER BY 1)"
        rest = self._between(None, ends[-1] - 1)
        sums = f"count(*), sum({self._hashes[0]} >> {CHECKSUM_SHIFT})::bigint"
        found = self._connection.first(
            f"SELECT width_bucket({self._cursor}, {bounds}), {sums} {rest} GROUP BY 1"
        )
        ranges = [Range(end, 0, 0) for end in ends]
        for index, *sum_up in (
            zip(*(each.to_pylist() for each in found.columns), strict=True) if found else ()
        ):
            ranges[index] = Range(ends[index], *sum_up)
        return ranges

    def highest(self, start: int | None = None, end: int | None = None, *, skip: int = 0) -> int | None:
        sql = f"SELECT {self._cursor} {self._between(start, end)} ORDER BY 1 DESC OFFSET {skip:d} LIMIT 1"
        found = self._connection.first(sql)
        return int(cursor_values(found)[0]) if found else None

    def has_rows_without_cursor(self) -> bool:
        tests = (f"{self._cursor} {test}" for test in self.kind.lacks_value)
        each = " OR ".join(f"EXISTS (SELECT {self._from} WHERE {test})" for test in tests)
        found = self._connection.first(f"SELECT {each}")
        return bool(found and found[0][0].as_py())
