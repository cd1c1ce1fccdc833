"""JSON documents at known spans of a buffer, as the columns of a batch."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from r2stream.io import (
    EVERY_FIELD,
    MAX_OTHER_FIELDS,
    Batch,
    Bytes,
    Ints,
    Numbered,
    Spelling,
    Wanted,
    numbers_key,
)
from r2stream.text import json_scan
from r2stream.text.buffers import to_arrow

_CAUSES = {"malformed": [json_scan.MALFORMED, json_scan.BLANK], "too_deep": [json_scan.TOO_DEEP]}
_NAMED_RECORDS = 20


def decode_json(
    data: Bytes, starts: Ints, stops: Ints, names: Sequence[str]
) -> tuple[dict[str, pa.Array], dict[str, Ints]]:
    """The columns, and the documents that are not a JSON object, by cause."""
    if EVERY_FIELD in names:
        named = [name for name in names if name != EVERY_FIELD]
        names, found, faults = json_scan.every_member(data, starts, stops, named, MAX_OTHER_FIELDS + 1)
    else:
        found, faults = json_scan.member_values(data, starts, stops, names)
    columns = {}
    for name, values in zip(names, found, strict=True):
        columns[name] = values.text
        if values.is_number.any():
            columns[numbers_key(name)] = to_arrow(values.is_number)
    causes = _CAUSES.items() if faults.any() else ()
    by_cause = {cause: np.flatnonzero(np.isin(faults, codes)) for cause, codes in causes}
    return columns, {cause: records for cause, records in by_cause.items() if len(records)}


def span_text(data: Bytes, starts: Ints, stops: Ints) -> Callable[[int], str]:
    return lambda record: (
        data[starts[record] : stops[record]].tobytes().decode(errors="backslashreplace").rstrip("\r")
    )


def leaf_paths(value: object, path: str = "") -> list[str]:
    """A field path to each value in a decoded record."""
    if isinstance(value, dict) and value:
        return [
            leaf
            for name, inner in value.items()
            for leaf in leaf_paths(inner, f"{path}.{name}" if path else str(name))
        ]
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return leaf_paths(value[0], f"{path}[0]")
    return [path] if path else []


def json_names(raw: Callable[[int], str], count: int) -> list[str]:
    names: dict[str, None] = {}
    for record in range(min(count, _NAMED_RECORDS)):
        with suppress(ValueError, RecursionError):
            names.update(dict.fromkeys(leaf_paths(json.loads(raw(record)))))
    return list(names)


def json_batch(
    data: Bytes, starts: Ints, stops: Ints, wanted: Wanted, unit: str, numbers: Ints, spelling: Spelling
) -> Batch:
    """`unit` is the file and what `numbers` count in it, as in "log.jsonl line"."""
    columns, faults = decode_json(data, starts, stops, wanted.names)
    raw = span_text(data, starts, stops)
    return Batch(
        size=len(starts),
        columns=columns,
        origin=unit.rpartition(" ")[0],
        place=Numbered([f"{unit} "], lambda records: (0, numbers[records])),
        raw=raw,
        names=lambda: json_names(raw, len(starts)),
        has_schema=False,
        faults=faults,
        spelling=spelling,
    )
