"""Steps that kernels take over binary messages.

A reader returns a value and the position after it. Past `stop`, or on a fault, that position is `stop` + 1.
"""

import numpy as np

from r2stream.io import Bytes, at, helper, inline
from r2stream.text.scanning import load_word

_HIGH_BITS = np.uint64(0x8080_8080_8080_8080)


@inline
def read_varint(data: Bytes, position: int, stop: int) -> tuple[int, int]:
    value = shift = 0
    while position < stop and shift < 70:
        byte = at(data, position)
        value |= (byte & 127) << shift
        position += 1
        if byte < 128:
            return value, position
        shift += 7
    return 0, stop + 1


@inline
def unzigzag(value: int) -> int:
    return (value >> 1 & 0x7FFF_FFFF_FFFF_FFFF) ^ -(value & 1)


@inline
def read_zigzag(data: Bytes, position: int, stop: int) -> tuple[int, int]:
    value, position = read_varint(data, position, stop)
    return unzigzag(value), position


@inline
def skip_bytes(position: int, stop: int, length: int) -> int:
    return position + length if 0 <= length <= stop - position else stop + 1


@inline
def read_fixed(data: Bytes, position: int, stop: int, width: int) -> tuple[int, int]:
    """Up to eight bytes, the first one lowest."""
    if position + width > stop:
        return 0, stop + 1
    if width == 8:
        return int(np.int64(load_word(data, position))), position + 8
    value = 0
    for step in range(width):
        value |= int(np.int64(at(data, position + step))) << 8 * step
    return value, position + width


@helper
def _character_bytes(data: Bytes, position: int, stop: int) -> int:
    """The length of the character that a byte over 127 begins, or 0 if it begins none."""
    lead = np.int64(data[position])
    length = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    if not 0xC2 <= lead <= 0xF4 or position + length > stop:
        return 0
    point = lead & 0x7F >> length
    for step in range(1, length):
        if data[position + step] & 0xC0 != 0x80:
            return 0
        point = point << 6 | data[position + step] & 0x3F
    is_shortest = point >= (0x80 if length == 2 else 0x800 if length == 3 else 0x10000)
    return length if is_shortest and point <= 0x10FFFF and not 0xD800 <= point < 0xE000 else 0


@inline
def skip_utf8(data: Bytes, position: int, stop: int) -> int:
    """Where the first byte is that is no part of a character; `stop` if there is none."""
    while position < stop:
        if position + 8 <= len(data) and not load_word(data, position) & _HIGH_BITS:
            position += 8
        elif at(data, position) < 128:
            position += 1
        else:
            length = _character_bytes(data, position, stop)
            if not length:
                return position
            position += length
    return stop
