"""Whatever callers hold their numbers in, as float64 arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from r2stream.errors import InputError
from r2stream.stats.jit import Floats
from r2stream.stats.state import MAX_VALUE, NULL_VALUE
from r2stream.stats.summarize import UNWEIGHTED


def _from_arrow(values: Any, name: str) -> NDArray[np.float64]:
    import pyarrow as pa

    from r2stream.text.buffers import is_text
    from r2stream.text.numbers import to_floats

    column = pa.chunked_array(values) if hasattr(values, "__arrow_c_stream__") else pa.array(values)
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_struct(column.type):
        return np.array([to_floats(output, name) for output in column.flatten()]).T
    if pa.types.is_nested(column.type):
        return as_array(column.to_pylist(), name)
    if is_text(column.type):
        raise InputError(f"{name} holds text, not numbers")
    return to_floats(column, name)


def _from_object(value: Any, name: str) -> float:
    if value is None or type(value).__name__ == "NAType":
        return NULL_VALUE
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise InputError(f"{name} holds {value!r:.40}, which is not a number")
    try:
        return float(value)
    except OverflowError:
        return 2 * MAX_VALUE


def as_array(values: Any, name: str) -> NDArray[np.float64]:
    """Any shape. A null becomes `NULL_VALUE`."""
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), NULL_VALUE, as_array(values.data, name))
    is_pandas = hasattr(values, "iloc")  # Its Arrow form would bring the index along.
    if not is_pandas and (hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__")):
        return _from_arrow(values, name)
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"the rows of {name} differ in length") from None
    if array.dtype.kind == "O":
        return np.array([_from_object(value, name) for value in array.flat]).reshape(array.shape)
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} holds {'text' if array.dtype.kind in 'US' else array.dtype}, not numbers")
    return array.astype(np.float64, copy=False)


def _flat(array: NDArray[np.float64]) -> Floats:
    return array if array.flags.carray else np.require(array, requirements="CA")


def as_outputs(y_true: Any, y_pred: Any) -> list[tuple[Floats, Floats]]:
    """A pair of columns for each output. Shape (n, 1) is one output, like (n,)."""
    y, p = as_array(y_true, "y_true"), as_array(y_pred, "y_pred")
    if y.ndim == 1 and y.shape == p.shape:
        return [(_flat(y), _flat(p))]
    if not (1 <= y.ndim <= 2 and 1 <= p.ndim <= 2):
        raise InputError(
            f"y_true and y_pred must have shape (n,) or (n, outputs), not {y.shape} and {p.shape}"
        )
    y_columns, p_columns = np.atleast_2d(y.T), np.atleast_2d(p.T)
    if y_columns.shape != p_columns.shape or not len(y_columns):
        differ = "numbers of rows" if len(y) != len(p) else "numbers of outputs"
        raise InputError(f"y_true and y_pred have different {differ}: shapes {y.shape} and {p.shape}")
    return [(_flat(y), _flat(p)) for y, p in zip(y_columns, p_columns, strict=True)]


def as_weights(w: Any, rows: int) -> Floats:
    if w is None:
        return UNWEIGHTED
    weights = as_array(w, "the weight")
    if weights.ndim == 0:
        return np.full(rows, weights)
    if weights.shape not in ((rows,), (rows, 1)):
        # scikit-learn's words, which programs that swap in `r2_score` may match.
        lengths = [rows, rows, weights.size]
        raise InputError(
            f"Found input variables with inconsistent numbers of samples: {lengths} (y_true, y_pred, weight)"
        )
    return _flat(weights.reshape(-1))
