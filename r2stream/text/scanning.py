"""Steps that kernels take over bytes, eight at a time where they can."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir

from r2stream.jit import Bytes, BytesOut, at, inline, instruction

# The widest copy that `copy_bytes` makes past the end of what it is asked for.
COPY_SLACK = 8


def _word_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    if context.enable_boundscheck:
        last = builder.add(arguments[1], arguments[1].type(7))
        numba.core.cgutils.do_boundscheck(context, builder, last, array.nitems)
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), ir.IntType(64).as_pointer())


@instruction
def load_word(_context: Any, data: Any, index: Any) -> Any:
    """The eight bytes from `data[index]` on, first byte lowest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_word_pointer(context, builder, signature, arguments), align=1)

    return numba.uint64(data, numba.int64), emit


@instruction
def _store_word(_context: Any, data: Any, index: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _word_pointer(context, builder, signature, arguments), align=1)

    return numba.void(data, numba.int64, numba.uint64), emit


@instruction
def _trailing_zeros(_context: Any, word: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return numba.int64(numba.uint64), emit


_LOW_BITS = np.uint64(0x0101_0101_0101_0101)
_POWERS_OF_TEN = 10 ** np.arange(9)
_HIGH_BITS = np.uint64(0x8080_8080_8080_8080)


@inline
def _bytes_below(word: Any, limit: int) -> Any:
    """Sets the high bit of the first byte that is below `limit`, and of no earlier byte."""
    return (word - _LOW_BITS * np.uint64(limit)) & ~word & _HIGH_BITS


@inline
def find_byte(data: Bytes, position: int, stop: int, one: int, other: int, below: int) -> int:
    """Where the first byte is that equals `one` or `other` or is under `below`; `stop` if there is none."""
    while position + 8 <= stop:
        word = load_word(data, position)
        hits = _bytes_below(word ^ (_LOW_BITS * np.uint64(one)), 1)
        hits |= _bytes_below(word ^ (_LOW_BITS * np.uint64(other)), 1)
        hits |= _bytes_below(word, below)
        if hits:
            return position + (int(_trailing_zeros(hits)) >> 3)
        position += 8
    while position < stop:
        byte = at(data, position)
        if byte == one or byte == other or byte < below:
            break
        position += 1
    return position


@inline
def copy_bytes(data: Bytes, start: int, stop: int, out: BytesOut, filled: int) -> int:
    """Append to `out`, which needs `COPY_SLACK` spare bytes. Returns its new length."""
    if stop + 8 <= len(data):
        for step in range(0, stop - start, 8):
            _store_word(out, filled + step, load_word(data, start + step))
    else:
        for step in range(stop - start):
            out[filled + step] = data[start + step]
    return filled + stop - start


@inline
def is_digit(byte: int) -> bool:
    return (byte >= 48) & (byte <= 57)


@inline
def _first_non_digit(word: Any) -> int:
    """From 0 to 8, which means that there is none."""
    strays = ((word + _LOW_BITS * np.uint64(127 - 57)) | (word - _LOW_BITS * np.uint64(48))) & _HIGH_BITS
    return int(_trailing_zeros(strays)) >> 3


@inline
def skip_digits(data: Bytes, position: int, stop: int) -> int:
    while position + 8 <= stop:
        count = _first_non_digit(load_word(data, position))
        position += count
        if count < 8:
            return position
    while position < stop and is_digit(at(data, position)):
        position += 1
    return position


@inline
def read_digits(data: Bytes, position: int, stop: int, value: int) -> tuple[int, int]:
    """Append the digits at `position` to `value`, which wraps past 18 of them. Also returns where they end."""
    while position + 8 <= len(data):
        word = load_word(data, position)
        count = min(_first_non_digit(word), stop - position)
        if count <= 0:
            return value, position
        # Move the digits to the top, then add neighbours: pairs, fours, and all eight.
        word = (word & _LOW_BITS * np.uint64(15)) << np.uint64(64 - 8 * count)
        word = (word * np.uint64(10) + (word >> np.uint64(8))) & np.uint64(0x00FF_00FF_00FF_00FF)
        word = (word * np.uint64(100) + (word >> np.uint64(16))) & np.uint64(0x0000_FFFF_0000_FFFF)
        word = (word * np.uint64(10_000) + (word >> np.uint64(32))) & np.uint64(0xFFFF_FFFF)
        value, position = value * at(_POWERS_OF_TEN, count) + np.int64(word), position + count
        if count < 8:
            return value, position
    while position < stop and is_digit(at(data, position)):
        value, position = value * 10 + (at(data, position) - 48), position + 1
    return value, position


@inline
def is_space(byte: int) -> bool:
    return (byte == 32) | (byte == 9) | (byte == 10) | (byte == 13)


@inline
def skip_spaces(data: Bytes, position: int, stop: int) -> int:
    while position < stop and at(data, position) <= 32 and is_space(at(data, position)):
        position += 1
    return position


@inline
def trim(data: Bytes, start: int, stop: int) -> tuple[int, int]:
    start = skip_spaces(data, start, stop)
    while stop > start and is_space(at(data, stop - 1)):
        stop -= 1
    return start, stop
