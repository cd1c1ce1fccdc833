"""Messages of any mix of schemas, as JSON documents in one buffer."""

import numpy as np
import pyarrow as pa

from r2stream.text.buffers import NO_BYTES, Mask, gather_text, joined, text_buffers
from r2stream_connectors.formats.frames import Frames, Values
from r2stream_connectors.formats.schemas import Schemas


def _led_by(lead: bytes, bodies: Values) -> Values:
    if not lead:
        return bodies
    offsets, data = text_buffers(joined(lead, gather_text(*bodies).view(pa.large_binary())))
    return Values(data, offsets[:-1], offsets[1:])


def as_documents(
    values: Values, frames: Frames, schemas: Schemas, *, to_show: bool = False
) -> tuple[Values, dict[str, Mask]]:
    """That of a framed message which cannot be read is empty. Also returns those that are not just malformed."""
    if not frames.kinds:
        return values, {}
    starts, stops = values.starts.copy(), values.stops.copy()
    is_unknown, is_too_deep, is_rewritten = np.zeros((3, len(starts)), np.bool_)
    parts, size = [NO_BYTES], 0
    for frame, messages, body_starts in frames.by_kind():
        schema = schemas.get(frame.schema)
        if schema is None:
            # With its id in a header, JSON is whole as it stands.
            unknown = messages[values.only(messages).first_bytes() != ord("{")]
            is_unknown[unknown] = is_rewritten[unknown] = True
            starts[unknown] = stops[unknown] = 0
        elif to_json := schema.to_shown_json if to_show else schema.to_json:
            documents = to_json(_led_by(frame.lead, Values(values.data, body_starts, stops[messages])))
            ends = size + documents.sizes.cumsum()
            starts[messages], stops[messages] = ends - documents.sizes, ends
            is_too_deep[messages], is_rewritten[messages] = documents.is_too_deep, True
            parts += documents.parts
            size = int(ends[-1])
        else:
            starts[messages] = body_starts
    causes = {"unknown_schema": is_unknown, "too_deep": is_too_deep}
    if not size:
        return Values(values.data, starts, stops), causes
    rest = np.flatnonzero(~is_rewritten & (starts >= 0))
    if len(rest):
        offsets, data = text_buffers(gather_text(values.data, starts[rest], stops[rest]))
        starts[rest], stops[rest] = size + offsets[:-1], size + offsets[1:]
        parts.append(data)
    return Values(np.concatenate(parts), starts, stops), causes
