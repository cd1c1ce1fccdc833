"""What the random cases for Avro and Protobuf share."""

import json
import re
import struct
from collections.abc import Callable
from decimal import Decimal
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from r2stream_connectors.formats.frames import Values


class Case(NamedTuple):
    to_json: Callable
    # Gives a new message each time.
    make: Callable[[], bytes]
    # What a library reads in a message, made `comparable`. It raises if the library refuses it.
    oracle: Callable[[bytes], object]

    def read(self, bodies):
        """Each one's document, made `comparable`, or None."""
        documents = self.to_json(values_of(bodies))
        text, edges = b"".join(documents.parts), pairwise([0, *documents.sizes.cumsum().tolist()])
        return [parsed(text[start:stop]) if start < stop else None for start, stop in edges]


def values_of(messages):
    edges = np.cumsum([0, *map(len, messages)])
    return Values(np.frombuffer(b"".join(messages), np.uint8), edges[:-1], edges[1:])


def parsed(document):
    """Numbers stay as they are spelt, since --by and --where go by text."""
    spelt = "number {}".format
    return json.loads(document.decode(), parse_float=spelt, parse_int=spelt, parse_constant=spelt)


def comparable(value):
    if isinstance(value, dict):
        return {comparable(name): comparable(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(comparable, value))
    if isinstance(value, str):
        return re.sub("[\udc80-\udcff]", "\ufffd", value)
    if isinstance(value, Decimal):
        return f"number {value}"
    is_odd = isinstance(value, float) and not np.isfinite(value)
    return parsed(json.dumps(value).encode() if is_odd else msgspec.json.encode(value))


def random_integer(rng, bits, *, signed=True):
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    near_ten = 10 ** rng.randrange(20) - rng.randrange(2)
    size = rng.choice([0, near_ten, 2**bits, *(rng.getrandbits(rng.randrange(bits + 1)) for _ in range(4))])
    return min(max(size * rng.choice([1, 1, -1]), low), high)


def random_float(rng, width):
    (any_bits,) = struct.unpack("f" if width == 4 else "d", rng.randbytes(width))
    odd = rng.choice([0.0, -0.0, 1.0, 0.1, 1e16, 1e-5, np.nan, np.inf, -np.inf])
    return rng.choice([any_bits, odd, rng.gauss(100, 20), round(rng.gauss(0, 9), 2)])


def random_text(rng):
    return "".join(
        rng.choices(["a", "null", "plain text", *'"\\\n\0\x1f\x7f,é€😀\uffff'], k=rng.randrange(6))
    )
