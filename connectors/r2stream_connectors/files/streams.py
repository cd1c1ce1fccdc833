"""Reading a file or pipe as plain UTF-8 bytes, whatever it was compressed with."""

import codecs
import io
from typing import Any

import pyarrow as pa

from r2stream.errors import InputError

type Stream = io.BufferedReader[Any]

MAGIC_BYTES = 10
_BUFFER_BYTES = 1 << 20
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4", b"BZh91AY": "bz2"}
_XZ = b"\xfd7zXZ\0"
_OFFICE = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def unpacked(raw: Stream, origin: str) -> Stream:
    """`raw` itself if it is not compressed."""
    magic = raw.peek(MAGIC_BYTES)[:MAGIC_BYTES]
    if magic.startswith(_OFFICE):
        raise InputError(f"{origin} is a workbook or a zip archive. Save it as CSV, or unpack it")
    if magic.startswith(_XZ):
        import lzma

        return io.BufferedReader(lzma.LZMAFile(raw), _BUFFER_BYTES)
    magic = b"BZh9" + magic[4:] if magic.startswith(b"BZh") else magic
    codec = next((codec for start, codec in _CODECS.items() if magic.startswith(start)), None)
    return raw if codec is None else io.BufferedReader(pa.CompressedInputStream(raw, codec), _BUFFER_BYTES)


def in_utf8(stream: Stream, encoding: str) -> Stream:
    try:
        if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
            return stream
    except LookupError:
        raise InputError(f'unknown --encoding "{encoding}"') from None
    transcoded = pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8")
    return io.BufferedReader(transcoded, _BUFFER_BYTES)
