"""JSON objects, one on each line or simply one after another."""

import re

import numpy as np

from r2stream.io import Batch, Bytes, Ints, IntsOut, Spelling, Wanted, at, inline, kernel
from r2stream.text.json_scan import skip_value
from r2stream.text.scanning import skip_spaces
from r2stream_connectors.files.layouts import BOM, NEVER, Decode, Layout
from r2stream_connectors.formats.json_values import json_batch

_OPEN, _CLOSE, _QUOTE, _NEWLINE, _COLON, _COMMA, _BRACKET = b'{}"\n:,['
_ALIKE_BYTES = 6
_TWO_OBJECTS = re.compile(rb'}\s*{\s*"')


@inline
def _next_object(data: Bytes, position: int, stop: int) -> int:
    """The first after a broken one: it starts a line, touches another object, or starts as the broken one did.

    An inner object may start so too, but only after a colon, a comma or a bracket.
    """
    before = at(data, position)
    for place in range(position + 1, stop - 1):
        byte = at(data, place)
        if byte == _OPEN:
            is_inner = before == _COLON or before == _COMMA or before == _BRACKET
            is_alike = place + _ALIKE_BYTES <= stop and not is_inner
            for step in range(_ALIKE_BYTES if is_alike else 0):
                is_alike &= at(data, place + step) == at(data, position + step)
            touches = at(data, place - 1) == _CLOSE and at(data, place + 1) == _QUOTE
            if is_alike or touches or at(data, place - 1) == _NEWLINE:
                return place
            end = skip_value(data, place, stop)
            end = skip_spaces(data, end, stop) if end >= 0 else stop
            if end < stop and at(data, end) == _OPEN:
                return place
        before = byte if byte > 32 else before
    return stop


@kernel
def _find_objects(data: Bytes, starts: IntsOut, stops: IntsOut) -> tuple[int, int]:
    """Returns the count of records, and of those that no later bytes could change."""
    count, position = 0, skip_spaces(data, 0, len(data))
    while position < len(data):
        stop = skip_value(data, position, len(data)) if at(data, position) == _OPEN else -1
        is_whole = stop >= 0
        stop = stop if is_whole else _next_object(data, position, len(data))
        starts[count], stops[count] = position, stop
        count += 1
        if stop == len(data) and not is_whole:
            return count, count - 1
        position = skip_spaces(data, stop, len(data))
    return count, count


def _objects(data: Bytes) -> tuple[Ints, Ints, int]:
    """Each record's start and stop, and how many are finished."""
    starts, stops = np.empty((2, 2 * np.count_nonzero(data == _OPEN) + 1), np.int64)
    count, finished = _find_objects(data, starts, stops)
    return starts[:count], stops[:count], finished


class _Json(Layout):
    def __init__(self, origin: str, wanted: Wanted, head: bytes) -> None:
        super().__init__(origin, Spelling())
        self._wanted, self.header_bytes = wanted, len(BOM) * head.startswith(BOM)

    def _batch(self, data: Bytes, starts: Ints, stops: Ints, unit: str, numbers: Ints) -> Batch:
        return json_batch(data, starts, stops, self._wanted, f"{self.origin} {unit}", numbers, self.spelling)


class JsonLines(_Json):
    def decoder(self, data: Bytes, first_line: int, lines: int, *, is_rest: bool) -> Decode:
        return lambda: [self._decode(data, first_line)]

    def _decode(self, data: Bytes, first_line: int) -> Batch:
        stops = np.append(np.flatnonzero(data == self.newline), len(data))
        starts = np.concatenate(([0], stops[:-1] + 1))
        has_text = stops > starts
        for line in np.flatnonzero(has_text & (data.take(starts, mode="clip") <= 32)).tolist():
            has_text[line] = data[starts[line] : stops[line]].max() > 32
        lines = has_text.nonzero()[0]
        starts, stops, lines = starts[lines], stops[lines], lines + first_line + 1
        batch = self._batch(data, starts, stops, "line", lines)
        malformed = batch.faults.get("malformed", lines[:0]).tolist()
        crowded = [each for each in malformed if _TWO_OBJECTS.search(data.data, starts[each], stops[each])]
        if not crowded:
            return batch
        # As where files with no last line break were joined.
        found = [np.array(_objects(data[starts[record] : stops[record]])[:2]) for record in crowded]
        repeats = np.ones(len(lines), np.int64)
        repeats[crowded] = [spans.shape[1] for spans in found]
        starts, stops = starts.repeat(repeats), stops.repeat(repeats)
        for end, spans in zip(repeats.cumsum()[crowded].tolist(), found, strict=True):
            own = slice(end - spans.shape[1], end)
            starts[own], stops[own] = spans + starts[own]
        return self._batch(data, starts, stops, "line", lines.repeat(repeats))

    def patience_s(self, rest: bytes) -> float:
        starts, _, finished = _objects(np.frombuffer(rest, np.uint8))
        return 0.0 if 0 < finished == len(starts) else NEVER


class JsonObjects(_Json):
    """Pretty-printed, or with nothing between them."""

    def cut(self, pending: bytes) -> int:
        _, stops, finished = _objects(np.frombuffer(pending, np.uint8))
        return int(stops[finished - 1]) if finished else 0

    def count(self, data: Bytes) -> int:
        return len(_objects(data)[0])

    def ends(self, data: Bytes) -> Ints:
        return _objects(data)[1]

    def decoder(self, data: Bytes, first_line: int, lines: int, *, is_rest: bool) -> Decode:
        def decode() -> list[Batch]:
            starts, stops, _ = _objects(data)
            numbers = np.arange(len(starts)) + first_line + 1
            return [self._batch(data, starts, stops, "record", numbers)] if len(starts) else []

        return decode


def json_layout(head: bytes, lines: list[bytes], origin: str, wanted: Wanted) -> Layout:
    """`lines` is the first of those in `head`."""
    texts = [text for line in lines if (text := line.removeprefix(BOM).strip())]
    whole = sum(line.startswith(b"{") and line.endswith(b"}") for line in texts)
    is_spread = 2 * whole < len(texts) > 1 if b"\n" in head else bool(_TWO_OBJECTS.search(head))
    starts_at_once = head.removeprefix(BOM).lstrip().startswith(b"{")
    return (JsonObjects if is_spread and starts_at_once else JsonLines)(origin, wanted, head)
