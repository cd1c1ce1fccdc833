"""A body that is wrapped as SageMaker does it: `{"data": "MjEuNA==", "encoding": "BASE64"}`."""

import binascii
import re
from contextlib import suppress

import msgspec
import pyarrow as pa

from r2stream.text.buffers import is_text, raw_values, text_array
from r2stream.text.numbers import FIXED_POINT

BODY, ENCODING = "data", "encoding"
# Within one JSON document, a comma would stand here.
_BETWEEN_DOCUMENTS = re.compile(rb"(?<=[}\]])[ \t\r]*\n\s*(?=[{\[])")


def _csv_as_json(body: bytes) -> bytes:
    """A list with an element for each line, or for each cell of a lone line."""
    lines = body.decode(errors="replace").splitlines()
    rows = [[cell.strip(' "') for cell in line.split(",")] for line in lines]
    return msgspec.json.encode(rows[0] if len(rows) == 1 else rows)


def _unwrapped(body: bytes | None, encoding: bytes | None, point: bytes) -> bytes | None:
    encoding = (encoding or b"").upper()
    if body is None or encoding not in (b"BASE64", b"CSV", b"JSON"):
        return body
    if encoding == b"BASE64":
        with suppress(binascii.Error):
            body = binascii.a2b_base64(body.strip(), strict_mode=True)
    body = body.strip()
    if body.startswith((b"{", b"[")):
        documents = _BETWEEN_DOCUMENTS.split(body) if b"\n" in body else [body]
        return b"[%b]" % b",".join(documents) if len(documents) > 1 else body
    if encoding == b"JSON":
        return body
    body = body.replace(b".", point)
    return _csv_as_json(body) if b"\n" in body or b"," in body else body


def unwrap(bodies: pa.Array, encodings: pa.Array, *, fixed_points: bool) -> pa.Array:
    """Each body as JSON or as one value, by the encoding beside it."""
    if encodings.null_count == len(encodings) or not (is_text(bodies.type) and is_text(encodings.type)):
        return bodies
    point = bytes([FIXED_POINT]) if fixed_points else b"."
    pairs = zip(raw_values(bodies), raw_values(encodings), strict=True)
    return text_array([_unwrapped(body, encoding, point) for body, encoding in pairs])
