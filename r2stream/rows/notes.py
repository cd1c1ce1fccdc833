"""A sampled row's note: its place in its source, and then the name and value of each feature, all as text.

A note names its own fields, so it needs no schema, and notes from any monitor go together.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise

import numpy as np
import pyarrow as pa

from r2stream.jit import Ints
from r2stream.text.buffers import Mask, gather_text, joined, text_buffers, to_text, values_of

# It is in no UTF-8, and comes before each name and each value.
SEPARATOR = b"\xff"
MAX_VALUE_BYTES = 120
_MAX_NAMES = 500
_SIZE = np.dtype("<u4")


def blank(size: int) -> pa.Array:
    return to_text(np.zeros(size + 1, np.int64), b"").view(pa.large_binary())


def of_features(features: Mapping[str, pa.Array], size: int) -> pa.Array:
    """From columns of text. The result goes after a place."""
    import pyarrow.compute as pc

    parts: list[pa.Array | bytes] = [pa.nulls(size, pa.large_binary())]
    for name, column in features.items():
        column = column.cast(pa.large_binary())
        offsets, data = text_buffers(column)
        if np.diff(offsets).max(initial=0) > MAX_VALUE_BYTES:
            column = pc.binary_slice(column, 0, MAX_VALUE_BYTES)
        if data[offsets[0] : offsets[-1]].max(initial=0) == SEPARATOR[0]:
            column = pc.replace_substring(column, SEPARATOR, b"?")
        parts += [name.encode(errors="replace"), column]
    return joined(*parts, by=SEPARATOR)


def read_note(note: bytes) -> tuple[str, dict[str, str | None]]:
    """Its place and its features."""
    place, *cells = (each.decode(errors="replace") for each in note.split(SEPARATOR))
    return place, {name: value or None for name, value in zip(cells[::2], cells[1::2], strict=True)}


def cells_of(notes: pa.Array) -> dict[str, tuple[pa.Array, Mask]]:
    """By name, for the commonest names: each note's value or null, and whether it has the name."""
    offsets, data = text_buffers(notes)
    marks = np.flatnonzero(data[offsets[0] : offsets[-1]] == SEPARATOR[0]) + offsets[0]
    before_names, before_values = marks[::2], marks[1::2]
    rows = np.arange(len(notes)).repeat(np.diff(before_names.searchsorted(offsets)))
    stops = np.minimum(np.append(before_names[1:], offsets[-1])[: len(rows)], offsets[rows + 1])
    names = (
        gather_text(data, before_names + 1, before_values.copy()).view(pa.large_binary()).dictionary_encode()
    )
    numbers, found = values_of(names.indices, np.int32), {}
    order = numbers.astype(np.uint16 if len(names.dictionary) < 2**16 else np.int32).argsort(kind="stable")
    counts = np.bincount(numbers)
    for number in np.sort(np.argsort(-counts, kind="stable")[:_MAX_NAMES]).tolist():
        own = order[counts[:number].sum() :][: counts[number]]
        spans = np.full((2, len(notes)), -1)
        spans[0, rows[own]], spans[1, rows[own]] = before_values[own] + 1, stops[own]
        name = names.dictionary[number].as_py().decode(errors="replace")
        found[name] = gather_text(data, *spans).view(pa.large_binary()), spans[0] >= 0
    return found


@cache
def _codec() -> pa.Codec:
    return pa.Codec("lz4_raw")


def packed(rows: np.ndarray, notes: pa.Array, edges: Ints) -> Iterator[bytes]:
    """For each stretch: its count and its size, and then in LZ4 its rows, the sizes of its notes, and those."""
    offsets, data = text_buffers(notes)
    sizes, codec = np.diff(offsets).astype(_SIZE).data, _codec()
    fixed, texts, width = rows.view(np.uint8).data, data.data, rows.itemsize
    for (start, first), (stop, last) in pairwise(zip(edges.tolist(), offsets[edges].tolist(), strict=True)):
        plain = b"".join((fixed[start * width : stop * width], sizes[start:stop], texts[first:last]))
        head = ((stop - start) | len(plain) << 32).to_bytes(8, "little")
        yield head + codec.compress(plain, asbytes=True)


def unpacked(blobs: Sequence[bytes], kind: np.dtype) -> tuple[np.ndarray, pa.Array, Ints]:
    """The rows, their notes, and how many each blob had."""
    heads, codec = np.frombuffer(b"".join(blob[:8] for blob in blobs), _SIZE).reshape(-1, 2), _codec()
    fixed, sizes, texts = [], [], []
    for blob, (count, size) in zip(blobs, heads.tolist(), strict=True):
        plain, middle = memoryview(codec.decompress(blob[8:], size, asbytes=True)), count * kind.itemsize
        fixed.append(plain[:middle])
        sizes.append(plain[middle : middle + 4 * count])
        texts.append(plain[middle + 4 * count :])
    offsets = np.concatenate(
        ([0], np.frombuffer(b"".join(sizes), _SIZE).cumsum()), dtype=np.int64, casting="unsafe"
    )
    notes = to_text(offsets, b"".join(texts)).view(pa.large_binary())
    return np.frombuffer(bytearray().join(fixed), kind), notes, heads[:, 0].astype(np.int64)
