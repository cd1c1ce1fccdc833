"""Values that libraries spell better than a kernel could. Each speller takes all of its values at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from r2stream.io import Bytes, Ints
from r2stream.text.buffers import to_arrow, values_of
from r2stream_connectors.formats.cells import NO_CELL, Cells


class Found(NamedTuple):
    """Some of the cells."""

    data: Bytes
    cells: Cells
    chosen: Ints

    def numbers(self) -> Ints:
        return self.cells["first"][self.chosen]

    def spans(self) -> list[bytes]:
        view, stops = self.data.data, self.cells["last"][self.chosen].tolist()
        return [bytes(view[start:stop]) for start, stop in zip(self.numbers().tolist(), stops, strict=True)]

    def joined_children(self) -> list[bytes]:
        """For each, the spans of its children as one."""
        parts: list[list[bytes]] = [[] for _ in range(len(self.chosen))]
        view = self.data.data
        for own, child in zip(parts, self.numbers().tolist(), strict=True):
            while child > NO_CELL:
                _, child, start, stop = self.cells.item(child)
                own.append(bytes(view[start:stop]))
        return list(map(b"".join, parts))


# Gives a value for each cell, which `as_lines` can write.
Speller = Callable[[Found], list[Any]]
as_lines = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode_lines
_NOT_FINITE = {"nan": msgspec.Raw(b"NaN"), "inf": msgspec.Raw(b"Infinity"), "-inf": msgspec.Raw(b"-Infinity")}


def _listed(floats: np.ndarray) -> list[Any]:
    values: list[Any] = floats.tolist()
    # msgspec would write these as null, which hides the cause.
    for index in np.flatnonzero(~np.isfinite(floats)).tolist():
        values[index] = _NOT_FINITE[str(values[index])]
    return values


def _singles(found: Found) -> np.ndarray:
    return found.numbers().astype(np.uint32).view(np.float32)


def doubles(found: Found) -> list[Any]:
    return _listed(found.numbers().view(np.float64))


def exact_singles(found: Found) -> list[Any]:
    return _listed(_singles(found))


def short_singles(found: Found) -> list[Any]:
    """With the fewest digits, as in Protobuf's own JSON."""
    return _listed(values_of(to_arrow(_singles(found)).cast(pa.string()).cast(pa.float64()), np.float64))


def each_or_null(values: Callable[[Found], Any], convert: Callable[[Any], Any]) -> Speller:
    """A value that Python's type cannot hold, such as the largest date for "never", costs only its own field."""

    def or_null(value: Any) -> Any:
        try:
            return convert(value)
        except Exception:  # The libraries raise all kinds of errors on bad values.
            return None

    return lambda found: list(map(or_null, values(found)))
