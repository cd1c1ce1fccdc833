"""A table's columns, from its files' columns and its log. Names in the files may be mapped to others."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from r2stream.io import Wanted
from r2stream.text.buffers import text_array, to_arrow, valid_of
from r2stream_connectors.files.table_reader import picked_fields

_INSTANT = pa.timestamp("us", "UTC")
# deltalake rewrites text as views, of which Arrow cannot take rows.
_FOR_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_PHYSICAL_NAME = "delta.columnMapping.physicalName"


class Columns:
    def __init__(self, schema_json: str, settings: Mapping[str, str]) -> None:
        from deltalake import Schema

        self._schema = pa.schema(Schema.from_json(schema_json).to_arrow())
        self._fields = {field["name"]: field for field in json.loads(schema_json)["fields"]}
        self._is_mapped = settings.get("delta.columnMapping.mode", "none") != "none"
        self.names = list(self._fields)

    def _in_files(self, field: Mapping[str, Any]) -> str:
        name: str = field["metadata"].get(_PHYSICAL_NAME, field["name"]) if self._is_mapped else field["name"]
        return name

    def picked(self, wanted: Wanted) -> dict[str, str]:
        """Each one's name in the files. At least one, so that the rows are there to be refused."""
        names = [field.name for field in picked_fields(self._schema, wanted).values()] or self.names[:1]
        return {name: self._in_files(self._fields[name]) for name in names}

    def repetitive(self, wanted: Wanted) -> set[str]:
        """The names in the files of those that are best left as a dictionary of texts."""
        picked = self.picked(Wanted(wanted.repetitive)) if wanted.repetitive else {}
        return {stored for name, stored in picked.items() if self._fields[name]["type"] == "string"}

    def _logical(self, column: pa.Array, kind: Any) -> pa.Array:
        if kind == "timestamp" and column.type != _INSTANT:  # Spark's INT96 does not say that it is in UTC.
            return column.cast(_INSTANT, safe=False)
        if column.type in _FOR_VIEWS:
            return column.cast(_FOR_VIEWS[column.type])
        if isinstance(kind, str) or not column.type.num_fields:
            return column
        nulls = to_arrow(~valid_of(column)) if column.null_count else None
        if kind["type"] == "struct":
            members = dict(zip(column.type.names, column.flatten(), strict=True))
            inner = [self._member(members, field, len(column)) for field in kind["fields"]]
            return pa.StructArray.from_arrays(inner, [field["name"] for field in kind["fields"]], mask=nulls)
        edges = to_arrow(np.array(column.offsets))
        if kind["type"] == "map":
            values = self._logical(column.items, kind["valueType"])
            return pa.MapArray.from_arrays(
                edges, self._logical(column.keys, kind["keyType"]), values, mask=nulls
            )
        values = self._logical(column.values, kind["elementType"])
        return pa.LargeListArray.from_arrays(edges.cast(pa.int64()), values, mask=nulls)

    def _member(self, stored: Mapping[str, pa.Array], field: Mapping[str, Any], size: int) -> pa.Array:
        """A file that is older than a column lacks it."""
        column = stored.get(self._in_files(field))
        return pa.nulls(size) if column is None else self._logical(column, field["type"])

    def _constant(self, value: str | pa.Scalar | None, kind: pa.DataType, size: int) -> pa.Array:
        if value is None or isinstance(value, str):
            has_no_zone = kind == _INSTANT and value and not value.endswith("Z") and "+" not in value
            value = text_array([f"{value}Z" if has_no_zone else value or None]).cast(kind)[0]
        return pa.repeat(value, size)

    def records(self, stored: pa.RecordBatch, partition: Mapping[str, Any], wanted: Wanted) -> pa.RecordBatch:
        members, size, columns = dict(zip(stored.schema.names, stored.columns, strict=True)), len(stored), {}
        for name, in_files in self.picked(wanted).items():
            if in_files in partition or name in partition:
                value = partition.get(in_files, partition.get(name))
                columns[name] = self._constant(value, self._schema.field(name).type, size)
            else:
                columns[name] = self._member(members, self._fields[name], size)
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
