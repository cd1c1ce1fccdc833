"""Following a field path through Arrow structs, lists, maps and JSON text alike."""

import numpy as np
import pyarrow as pa

from r2stream.engine.batch import Batch
from r2stream.stats.jit import Ints
from r2stream.text import json_scan
from r2stream.text.buffers import is_text, to_arrow, valid_of, values_of
from r2stream.text.fingerprints import as_text
from r2stream.text.names import Step, match_name, parse_path


def top_level_names(path: str) -> tuple[str, ...]:
    """A field may have dots in its own name, so the whole path is tried first."""
    return (path, *(name for each in path.split("|") for name in (each, str(parse_path(each)[0]))))


def _is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_type") and not pa.types.is_dictionary(kind)


def has_lists(column: pa.Array) -> bool:
    return _is_list(column.type) or (is_text(column.type) and json_scan.has_arrays(column))


def unnest(column: pa.Array) -> tuple[Ints, pa.Array]:
    """Each row's count of elements, and all the elements. A null list has one, which is null."""
    lists = json_scan.elements(column) if is_text(column.type) else column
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


def _follow(column: pa.Array, steps: tuple[Step, ...]) -> pa.Array | None:
    for index, step in enumerate(steps):
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if not isinstance(step, str):
            counts, values = unnest(column)
            edges = np.concatenate(([0], counts.cumsum()))
            if step is None:
                inner = _follow(values, steps[index + 1 :])
                return None if inner is None else pa.LargeListArray.from_arrays(to_arrow(edges), inner)
            column = values.take(to_arrow(edges[:-1] + step, counts > step))
        elif is_text(column.type):
            column = json_scan.member(column, step)
        elif pa.types.is_map(column.type):
            import pyarrow.compute as pc

            column = pc.map_lookup(column, step, "last")
        elif pa.types.is_struct(column.type) and (member := match_name(step, column.type.names)) is not None:
            column = column.flatten()[member]
        elif column.type != pa.null():
            return None
    return column


def _plain_column(batch: Batch, path: str) -> pa.Array | None:
    whole = batch.columns.get(path)
    head, *steps = parse_path(path)
    if (whole is not None and whole.null_count < len(whole)) or str(head) not in batch.columns:
        return whole
    nested = _follow(batch.columns[str(head)], tuple(steps))
    return whole if nested is None else nested


def column_at(batch: Batch, path: str) -> pa.Array | None:
    """Of alternatives, "a|b", each record gives the first that is not null."""
    whole = _plain_column(batch, path)
    if "|" not in path or (whole is not None and whole.null_count < len(whole)):
        return whole
    found = [column for each in path.split("|") if (column := _plain_column(batch, each)) is not None]
    if len(found) < 2:
        return found[0] if found else whole
    import pyarrow.compute as pc

    if len({column.type for column in found}) > 1 or is_text(found[0].type):
        found = [as_text(column, f'"{path}"').cast(pa.large_binary()) for column in found]
    return pc.coalesce(*found)
