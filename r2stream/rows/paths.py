"""Following a field path through Arrow structs, lists, maps and JSON text alike."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from r2stream.io.batch import Batch, numbers_key
from r2stream.jit import Ints
from r2stream.rows import captures
from r2stream.text import json_scan
from r2stream.text.buffers import (
    Mask,
    has_values,
    is_text,
    struct_member,
    to_arrow,
    true_of,
    valid_of,
    values_of,
)
from r2stream.text.fingerprints import as_text
from r2stream.text.names import Step, match_name, parse_path
from r2stream.text.numbers import fix_points
from r2stream.text.times import DATE_AND_CLOCK


class Use(NamedTuple):
    """What a column is read for."""

    is_number: bool = False
    # Whether a decimal mark may be applied to it, from which the numbers of JSON must be kept.
    fixed_points: bool = False


AS_WRITTEN = Use()


def top_level_names(path: str) -> tuple[str, ...]:
    """A field may have dots in its own name, so the whole path is tried first."""
    return (path, *(name for each in path.split("|") for name in (each, str(parse_path(each)[0]))))


def member_chains(paths: Iterable[str]) -> tuple[tuple[str, ...], ...]:
    """All that following these paths may read, as `Wanted.members`."""
    chains: list[tuple[str, ...]] = []
    for each in (each for path in paths for each in path.split("|")):
        names = tuple(step for step in parse_path(each) if isinstance(step, str))
        bodies = [index for index, name in enumerate(names) if index and name == captures.BODY]
        chains += [names or (each,), *((*names[:index], captures.ENCODING) for index in bodies)]
    return tuple(chains)


def time_parts(path: str) -> list[str]:
    """The date's and the clock's path in "date+hour", or none."""
    parts = [part.strip() for part in path.split("+")]
    return parts if len(parts) == len(DATE_AND_CLOCK) and all(parts) else []


def _is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_type") and not pa.types.is_dictionary(kind)


def may_hold_lists(column: pa.Array) -> bool:
    return bool(json_scan.are_arrays(column).any()) if is_text(column.type) else _is_list(column.type)


def are_lists(column: pa.Array) -> Mask:
    kind = column.type
    return json_scan.are_arrays(column) if is_text(kind) else np.full(len(column), _is_list(kind))


def unnest(column: pa.Array, use: Use = AS_WRITTEN, rows: Mask | None = None) -> tuple[Ints, pa.Array]:
    """Each row's count of elements, and all the elements. A null list has one, which is null.

    Outside `rows`, text that looks like a list stays text.
    """
    is_json = is_text(column.type)
    lists = json_scan.elements(column, rows, fixed_points=use.fixed_points) if is_json else column
    if not _is_list(lists.type):
        return np.ones(len(column), np.int64), column
    import pyarrow.compute as pc

    counts, values = values_of(pc.list_value_length(lists).cast(pa.int64()), np.int64), lists.flatten()
    if lists.null_count:
        valid = valid_of(lists)
        counts = np.where(valid, counts, 1)
        present = valid.repeat(counts)
        values = values.take(to_arrow(present.cumsum() - 1, present))
    return counts, values


def _members(column: pa.Array, names: list[str], use: Use) -> list[pa.Array | None]:
    kind = column.type
    if is_text(kind):
        return [*json_scan.members_of(column, names, fixed_points=use.fixed_points)]
    if pa.types.is_map(kind):
        import pyarrow.compute as pc

        return [pc.map_lookup(column, name, "last") for name in names]
    if pa.types.is_struct(kind):
        found = [match_name(name, kind.names) for name in names]
        return [None if index is None else struct_member(column, index) for index in found]
    return [column if kind == pa.null() else None for _ in names]


def _follow(column: pa.Array, steps: tuple[Step, ...], use: Use) -> pa.Array | None:
    for index, step in enumerate(steps):
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if not isinstance(step, str):
            counts, values = unnest(column, use)
            edges = np.concatenate(([0], counts.cumsum()))
            if step is None:
                inner = _follow(values, steps[index + 1 :], use)
                return None if inner is None else pa.LargeListArray.from_arrays(to_arrow(edges), inner)
            column = values.take(to_arrow(edges[:-1] + step, counts > step))
            continue
        encodings = None
        if step == captures.BODY and (use.is_number or index + 1 < len(steps)):
            column, encodings = _members(column, [step, captures.ENCODING], use)
        else:
            (column,) = _members(column, [step], use)
        if column is None:
            return None
        if encodings is not None:
            column = captures.unwrap(column, encodings, fixed_points=use.fixed_points)
            rest = steps[index + 1 :]
            if rest and isinstance(rest[0], str) and may_hold_lists(column):  # A member of each line
                return _follow(column, (None, *rest), use)
    return column


def _top_level(batch: Batch, name: str, use: Use) -> pa.Array | None:
    column, is_number = batch.columns.get(name), batch.columns.get(numbers_key(name))
    return fix_points(column, true_of(is_number)) if use.fixed_points and is_number is not None else column


def first_not_null(columns: list[pa.Array | None], path: str, use: Use) -> pa.Array | None:
    found = [column for column in columns if column is not None]
    if len(found) < 2:
        return found[0] if found else None
    import pyarrow.compute as pc

    if any(_is_list(column.type) and is_text(column.type.value_type) for column in found):
        found = [column if _is_list(column.type) else _as_lists(column, use) for column in found]
    elif len({column.type for column in found}) > 1 or is_text(found[0].type):
        found = [_as_bytes(column, path, use) for column in found]
    return pc.coalesce(*found)


def _as_lists(column: pa.Array, use: Use) -> pa.Array:
    counts, values = unnest(column, use)
    edges = to_arrow(np.concatenate(([0], counts.cumsum())))
    return pa.LargeListArray.from_arrays(edges, values, mask=to_arrow(~valid_of(column)))


def _as_bytes(column: pa.Array, path: str, use: Use) -> pa.Array:
    text = as_text(column, f'"{path}"')
    if use.fixed_points and not is_text(getattr(column.type, "value_type", column.type)):
        text = fix_points(text, valid_of(text))
    return text.cast(pa.large_binary())


def _whole_or(batch: Batch, path: str, parts: pa.Array | None, use: Use) -> pa.Array | None:
    """The field whose name is all of `path` wins over what its `parts` give, record by record."""
    whole = _top_level(batch, path, use)
    if not has_values(whole):
        return whole if parts is None else parts
    may_be_either = has_values(parts) and not batch.has_schema
    return first_not_null([whole, parts], path, use) if may_be_either else whole


def _plain_column(batch: Batch, path: str, use: Use) -> pa.Array | None:
    head, *steps = parse_path(path)
    top = None if head == path else _top_level(batch, str(head), use)
    return _whole_or(batch, path, None if top is None else _follow(top, tuple(steps), use), use)


def column_at(batch: Batch, path: str, use: Use = AS_WRITTEN) -> pa.Array | None:
    """Of alternatives, "a|b", each record gives the first that is not null."""
    if "|" not in path or (batch.has_schema and has_values(batch.columns.get(path))):
        return _plain_column(batch, path, use)
    found = first_not_null([_plain_column(batch, each, use) for each in path.split("|")], path, use)
    return _plain_column(batch, path, use) if found is None else _whole_or(batch, path, found, use)


def time_column_at(batch: Batch, path: str) -> pa.Array | None:
    """For "date+hour", a struct of the two, unless a field has that very name."""
    whole = column_at(batch, path)
    parts = [column_at(batch, part) for part in time_parts(path)]
    if not parts or any(part is None for part in parts):
        return whole
    if has_values(whole) and (batch.has_schema or not all(map(has_values, parts))):
        return whole
    is_null = ~(valid_of(parts[0]) & valid_of(parts[1]))
    return pa.StructArray.from_arrays(parts, DATE_AND_CLOCK, mask=to_arrow(is_null))
