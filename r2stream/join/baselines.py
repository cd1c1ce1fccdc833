"""What a kept prediction is compared with: a column of its own, or its peer, another prediction with its id.

A peer is the baseline model's prediction, or the first predictor's. Its segment differs only in the fields that name a
model. Of several, it is the nearest in time, and none if two such differ.
"""

from typing import Any

import numpy as np

from r2stream.jit import Codes, CodesOut, Floats, FloatsOut, Ints, inline, kernel
from r2stream.join.index import END, best_label, first_of_id, next_of_id, value_of
from r2stream.join.row import KeptRows, is_prediction
from r2stream.rows.segments import Name, Segments
from r2stream.settings import Settings
from r2stream.stats.keys import SEGMENT_MASK
from r2stream.stats.values import MAX_VALUE, NO_VALUES, Values
from r2stream.text.buffers import Mask


@inline
def _nearest(rows: KeptRows, index: int, time: int, roles: Codes, role: int, delay: int) -> int:
    """Of the usable predictions with that role. `END` if there is none, or two are as near and differ."""
    nearest, least = END, delay + 1
    while index != END:
        row, gap = rows[index], abs(rows[index].time - time)
        is_rival = (
            is_prediction(row) and roles[row.tag & SEGMENT_MASK] == role and abs(row.value) <= MAX_VALUE
        )
        if is_rival and gap <= min(least, delay):
            nearest = index if gap < least or (nearest != END and row.value == rows[nearest].value) else END
            least = gap
        index = next_of_id(rows, index)
    return nearest


@inline
def _are_of_one_event(rows: KeptRows, first: int, own: Any, peer: Any) -> bool:
    """Of records with their own labels, whose id may recur: they agree, and no other of that model is nearer."""
    if value_of(rows, best_label(rows, first, own.time, 0)) != value_of(
        rows, best_label(rows, first, peer.time, 0)
    ):
        return False
    index = first
    while index != END:
        row = rows[index]
        is_sibling = is_prediction(row) and (row.tag ^ own.tag) & SEGMENT_MASK == 0
        if (
            is_sibling
            and abs(row.value) <= MAX_VALUE
            and abs(row.time - peer.time) < abs(own.time - peer.time)
        ):
            return False
        index = next_of_id(rows, index)
    return True


@kernel
def find_peers(
    rows: KeptRows,
    heads: CodesOut,
    places: Ints,
    roles: Codes,
    delay: int,
    has_own_labels: bool,
    values: FloatsOut,
) -> None:
    for number, place in enumerate(places):
        own = rows[place]
        role, first = roles[own.tag & SEGMENT_MASK], first_of_id(rows, heads, own)
        peer = place if role & 1 else _nearest(rows, first, own.time, roles, role | 1, delay)
        if (
            has_own_labels
            and peer != END
            and peer != place
            and not _are_of_one_event(rows, first, own, rows[peer])
        ):
            peer = END
        values[number] = value_of(rows, peer)


class Baselines:
    def __init__(self, settings: Settings, segments: Segments) -> None:
        self._settings, self._segments = settings, segments
        self._has_column, self.has_peers = bool(settings.baseline_column), bool(settings.reference)
        self.has_own_labels = settings.has_own_labels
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
