"""What a kept prediction is compared with: a column of its own, or its peer, another prediction with its id.

A peer is the baseline model's prediction, or the first predictor's. Its segment differs only in the fields that name a
model. Of several, it is the nearest in time, and none if two such differ.
"""

from typing import Any

import numpy as np

from r2stream.jit import Codes, CodesOut, Floats, FloatsOut, Ints, inline, kernel
from r2stream.join.index import END, first_of_id, next_of_id
from r2stream.join.row import KeptRows, is_prediction
from r2stream.rows.segments import Name, Segments
from r2stream.settings import Settings
from r2stream.stats.keys import SEGMENT_MASK
from r2stream.stats.values import NO_VALUES, Values
from r2stream.text.buffers import Mask


@inline
def _peer_value(rows: KeptRows, heads: CodesOut, own: Any, roles: Codes, delay: int) -> float:
    role, value, least = roles[own.tag & SEGMENT_MASK], np.nan, delay + 1
    if role & 1:
        return float(own.value)
    index = first_of_id(rows, heads, own)
    while index != END:
        row, gap = rows[index], abs(rows[index].time - own.time)
        if is_prediction(row) and roles[row.tag & SEGMENT_MASK] == role | 1 and gap <= least:
            value, least = row.value if gap < least or row.value == value else np.nan, gap
        index = next_of_id(rows, index)
    return value


@kernel
def find_peers(
    rows: KeptRows, heads: CodesOut, places: Ints, roles: Codes, delay: int, values: FloatsOut
) -> None:
    for number, place in enumerate(places):
        values[number] = _peer_value(rows, heads, rows[place], roles, delay)


class Baselines:
    def __init__(self, settings: Settings, segments: Segments) -> None:
        self._settings, self._segments = settings, segments
        self._has_column, self.has_peers = bool(settings.baseline_column), bool(settings.reference)
        self._families: dict[Name, int] = {}
        self._roles, self._known_as = np.empty(0, np.int32), (0, 0)

    @property
    def roles(self) -> Codes:
        """By segment: twice the number of its family, plus one if it is that family's baseline."""
        segments, settings = self._segments, self._settings
        with segments.lock:
            if self._known_as != (segments.epoch, segments.renames):
                self._families, self._roles = {}, self._roles[:0]
                self._known_as = (segments.epoch, segments.renames)
            names = segments.names[len(self._roles) :]
        if names:
            shared = [at for at, field in enumerate(segments.by) if field not in settings.model_fields]
            families = (
                self._families.setdefault(tuple(name[at] for at in shared), len(self._families))
                for name in names
            )
            roles = 2 * np.fromiter(families, np.int32) + list(map(settings.is_reference, names))
            self._roles = np.concatenate((self._roles, roles), dtype=np.int32)
        return self._roles

    def are_references(self, segments: Codes | Ints) -> Mask:
        found: Mask = self.roles[segments] & 1 != 0
        return found

    def added_to(self, values: Values, rows: KeptRows, places: Ints, peers: Floats) -> Values:
        if self._has_column:
            return values._replace(b=rows["baseline"][places], rival=peers)
        return values._replace(b=peers, rival=NO_VALUES) if self.has_peers else values
