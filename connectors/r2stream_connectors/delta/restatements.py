"""Only labels can be taken back. So a row that stands for one that was counted is left out, whenever it comes."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from r2stream.io import Ints
from r2stream.text.buffers import Mask
from r2stream.text.times import MAX_TIME_US, NO_TIME
from r2stream_connectors.delta.changes import is_usable
from r2stream_connectors.delta.prints import Prints, combined, pair_off

MAX_REMOVED_ROWS = 200_000
# What is kept of a counted row that has left the table, in case it comes back as it was or with one value changed.
_REMOVED = np.dtype([("time", "<i8"), ("whole", "<u8"), ("but_y", "<u8"), ("but_p", "<u8")])
_PLACE = ("time", "id", "segment")


class Removed(msgspec.Struct, frozen=True, array_like=True):
    rows: bytes = b""
    # The times of those that there was no room for. Any row between them may be one.
    first_us: int = MAX_TIME_US
    last_us: int = NO_TIME


class Verdict(NamedTuple):
    # The records that must not count.
    restated: Ints
    # How many counted rows have just left the table, with nothing in their place.
    deleted: int
    removed: Removed


def _by(rows: np.ndarray, fields: Sequence[str]) -> Prints:
    return combined(len(rows), [np.ascontiguousarray(rows[field]) for field in fields])


def _noted(rows: np.ndarray) -> np.ndarray:
    noted = np.empty(len(rows), _REMOVED)
    noted["time"], noted["whole"] = rows["time"], _by(rows, (*_PLACE, "y", "p"))
    noted["but_y"] = _by(rows, ("time", "id", "p"))
    # A row with an id is a prediction, whose `y` is its `p` again.
    noted["but_p"] = _by(rows, _PLACE if rows["id"].any() else (*_PLACE, "y"))
    return noted


def _bounded(rows: np.ndarray, before: Removed) -> Removed:
    if len(rows) <= MAX_REMOVED_ROWS or rows["time"][0] == NO_TIME:
        return Removed(rows.tobytes(), before.first_us, before.last_us)
    rows = rows[rows["time"].argsort(kind="stable")]
    first_us, last_us = rows["time"][[0, -MAX_REMOVED_ROWS - 1]].tolist()
    kept = rows[rows["time"] > last_us]
    return Removed(kept.tobytes(), min(first_us, before.first_us), max(last_us, before.last_us))


def judge(before: Removed, gone: np.ndarray, come: np.ndarray, most_new: int | None) -> Verdict:
    """`gone` are the counted rows that a commit removed. At most `most_new` of the records that came are new."""
    come, earlier = come[is_usable(come)], np.frombuffer(before.rows, _REMOVED)
    old, new = np.concatenate((_noted(gone), earlier)), _noted(come)
    is_unpaired = np.ones(len(old), np.bool_)
    is_new: Mask = np.ones(len(new), np.bool_)
    for field in ("whole", "but_y", "but_p"):
        pair_off(new[field], old[field], is_new, is_unpaired)

    def has_too_many() -> bool:
        return most_new is not None and len(np.unique(come["record"][is_new])) > most_new

    # Within one commit, less is needed: a row in the place of another, or with its values.
    is_deleted = is_unpaired[: len(gone)]
    is_named = bool(gone["id"].any() or (gone["time"] != NO_TIME).any())
    if has_too_many() or (most_new is None and is_named):
        pair_off(_by(come, _PLACE), _by(gone, _PLACE), is_new, is_deleted)
    if has_too_many():
        pair_off(_by(come, ("y", "p")), _by(gone, ("y", "p")), is_new, is_deleted)
    deleted = int(is_deleted.sum())
    if has_too_many():
        deleted = max(deleted - int(is_new.sum()), 0)
        is_new[:] = False
    is_new &= (come["time"] < before.first_us) | (come["time"] > before.last_us)
    return Verdict(np.unique(come["record"][~is_new]), deleted, _bounded(old[is_unpaired], before))
