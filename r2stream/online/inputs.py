"""Whatever callers hold their numbers in, as columns that can be widened to float64 a slice at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from r2stream.errors import InputError
from r2stream.jit import Floats
from r2stream.jit.threads import map_ranges
from r2stream.stats.state import States, empty_states, merge_into
from r2stream.stats.summarize import add_rows
from r2stream.stats.values import MAX_VALUE, NO_TICKS, NO_VALUES, NULL_VALUE, UNWEIGHTED, Values

# A one-dimensional numpy array of numbers, or an Arrow array of them.
Column = Any
# Widened slices stay in the last-level cache. Smaller ones lose more to handing over the GIL.
_SLICE_ROWS = 1 << 18
_FLOAT64 = np.dtype(np.float64)


def widen(column: Column) -> Floats:
    if type(column) is not np.ndarray:
        from r2stream.text.numbers import to_floats

        return to_floats(column, "the column")
    if column.dtype is _FLOAT64 and (flags := column.flags).c_contiguous and flags.aligned:
        return column
    return np.array(column, _FLOAT64, order="C")


def widened(columns: Values) -> Values:
    return Values(widen(columns.y), widen(columns.p), widen(columns.w), columns.t)


def add_columns(states: States, columns: Values) -> None:
    """Merge the rows into `states[0]`. The next two states are scratch."""
    y, p, w = columns.y, columns.p, columns.w
    if len(y) <= _SLICE_ROWS:
        add_rows.unchecked(states, widen(y), widen(p), widen(w) if len(w) else UNWEIGHTED, columns.t, 0, 0)
        return

    def add_range(start: int, stop: int) -> States:
        own, before = empty_states(3), int(states["stop_tick"][0]) + start
        for low in range(start, stop, step):
            high = min(low + step, stop)
            add_rows(
                own, *widened(columns.take(slice(low, high)))[:4], before * (low == start), len(y) - high
            )
        return own[:1]

    is_wide = all(
        type(each) is np.ndarray and each.dtype is _FLOAT64 and each.flags.c_contiguous for each in (y, p, w)
    )
    step = len(y) if is_wide else _SLICE_ROWS
    for part in map_ranges(add_range, len(y)):
        merge_into(states, part)


def state_of(columns: Values) -> States:
    states = empty_states(3)
    add_columns(states, columns)
    return states[:1]


def _from_arrow(values: Any, name: str) -> Any:
    import pyarrow as pa

    from r2stream.text.buffers import is_text
    from r2stream.text.numbers import to_floats

    column = pa.chunked_array(values) if hasattr(values, "__arrow_c_stream__") else pa.array(values)
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_struct(column.type):
        return np.array([to_floats(output, name) for output in column.flatten()]).T
    if pa.types.is_nested(column.type):
        return _as_numbers(column.to_pylist(), name)
    if is_text(column.type):
        raise InputError(f"{name} holds text, not numbers")
    to_floats(column[:0], name)  # Refuses other types now, before anything is counted.
    return column if column.null_count or column.type != pa.float64() else to_floats(column, name)


def _from_object(value: Any, name: str) -> float:
    if value is None or type(value).__name__ == "NAType":
        return NULL_VALUE
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise InputError(f"{name} holds {value!r:.40}, which is not a number")
    try:
        return float(value)
    except OverflowError:
        return 2 * MAX_VALUE


def _as_numbers(values: Any, name: str) -> Any:
    """A `Column`, or a numpy array of numbers of any shape."""
    if type(values) is not np.ndarray:
        if hasattr(values, "filled"):  # A masked array.
            return np.where(np.ma.getmaskarray(values), NULL_VALUE, as_array(values.data, name))
        is_pandas = hasattr(values, "iloc")  # Its Arrow form would bring the index along.
        if not is_pandas and (hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__")):
            return _from_arrow(values, name)
        try:
            values = np.asarray(values)
        except ValueError:
            raise InputError(f"the rows of {name} differ in length") from None
    if values.dtype.kind in "fiub":
        return values
    if values.dtype.kind == "O":
        return np.array([_from_object(value, name) for value in values.flat]).reshape(values.shape)
    raise InputError(f"{name} holds {'text' if values.dtype.kind in 'US' else values.dtype}, not numbers")


def as_array(values: Any, name: str) -> NDArray[np.float64]:
    """Any shape. A null becomes `NULL_VALUE`."""
    return widen(_as_numbers(values, name))


def _shape(numbers: Any) -> tuple[int, ...]:
    return numbers.shape if type(numbers) is np.ndarray else (len(numbers),)


def as_outputs(y_true: Any, y_pred: Any, w: Any) -> list[Values]:
    """Each output's columns, not yet widened. Shape (n, 1) is one output, like (n,)."""
    y, p = _as_numbers(y_true, "y_true"), _as_numbers(y_pred, "y_pred")
    shapes = _shape(y), _shape(p)
    if len(shapes[0]) == 1 and shapes[0] == shapes[1]:
        weights = UNWEIGHTED if w is None else _as_weights(w, len(y))
        return [tuple.__new__(Values, (y, p, weights, NO_TICKS, NO_VALUES, NO_VALUES))]
    shown = "{} and {}".format(*shapes)
    if not all(1 <= len(shape) <= 2 for shape in shapes):
        raise InputError(f"y_true and y_pred must have shape (n,) or (n, outputs), not {shown}")
    y_columns, p_columns = (list(numbers.T) if len(_shape(numbers)) == 2 else [numbers] for numbers in (y, p))
    if len(y) != len(p) or len(y_columns) != len(p_columns) or not y_columns:
        differ = "rows" if len(y) != len(p) else "outputs"
        raise InputError(f"y_true and y_pred have different numbers of {differ}: shapes {shown}")
    weights = UNWEIGHTED if w is None else _as_weights(w, len(y))
    return [Values(y, p, weights) for y, p in zip(y_columns, p_columns, strict=True)]


def _as_weights(w: Any, rows: int) -> Column:
    weights = _as_numbers(w, "the weight")
    if not _shape(weights):
        return np.full(rows, weights)
    if _shape(weights) not in ((rows,), (rows, 1)):
        # scikit-learn's words, which programs that swap in `r2_score` may match.
        lengths = [rows, rows, int(np.prod(_shape(weights)))]
        raise InputError(
            f"Found input variables with inconsistent numbers of samples: {lengths} (y_true, y_pred, weight)"
        )
    return weights if len(_shape(weights)) == 1 else weights[:, 0]
