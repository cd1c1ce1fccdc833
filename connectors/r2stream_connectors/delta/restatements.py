"""Only labels can be taken back. So a row that stands for one that was counted is left out, whenever it comes."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from r2stream.io import Ints
from r2stream.text.buffers import Mask
from r2stream.text.times import MAX_TIME_US, NO_TIME
from r2stream_connectors.delta.changes import is_usable
from r2stream_connectors.delta.doubts import Doubt
from r2stream_connectors.delta.prints import Prints, combined, pair_off

MAX_REMOVED_ROWS = 200_000
# What is kept of a counted row that has left the table, in case it comes back as it was or with other values.
_REMOVED = np.dtype([("time", "<i8"), ("whole", "<u8"), ("but_y", "<u8"), ("but_p", "<u8"), ("place", "<u8")])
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
    doubts: dict[Doubt, int]


def _by(rows: np.ndarray, fields: Sequence[str]) -> Prints:
    return combined(len(rows), [np.ascontiguousarray(rows[field]) for field in fields])


def _noted(rows: np.ndarray) -> np.ndarray:
    noted = np.empty(len(rows), _REMOVED)
    noted["time"], noted["whole"] = rows["time"], _by(rows, (*_PLACE, "y", "p"))
    noted["place"] = _by(rows, _PLACE)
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


def _is_alone(prints: Prints) -> Mask:
    _, groups, sizes = np.unique(prints, return_inverse=True, return_counts=True)
    is_alone: Mask = sizes[groups] == 1
    return is_alone


def _pair_lone(ones: Prints, others: Prints, are_free: Mask, others_are_free: Mask) -> None:
    """As `pair_off`, but a print that several rows share, as they do a date, names none of them."""
    own, theirs = are_free & _is_alone(ones), others_are_free & _is_alone(others)
    own_left, theirs_left = own.copy(), theirs.copy()
    pair_off(ones, others, own_left, theirs_left)
    are_free[own], others_are_free[theirs] = own_left[own], theirs_left[theirs]


def _pair_retimed(come: np.ndarray, gone: np.ndarray, is_new: Mask, is_deleted: Mask) -> None:
    """An overwrite may only mend the times. A few equal values are chance, and so are those that repeat."""
    own, theirs = is_new.copy(), is_deleted.copy()
    _pair_lone(_by(come, ("y", "p")), _by(gone, ("y", "p")), own, theirs)
    if 2 * theirs.sum() < is_deleted.sum():
        is_new[:], is_deleted[:] = own, theirs


def _records(rows: np.ndarray) -> int:
    return len(np.unique(rows["record"]))


def _pair_moved(come: np.ndarray, gone: np.ndarray, is_new: Mask, is_deleted: Mask, most_new: int) -> None:
    """Seeks the rows that an UPDATE or MERGE did not insert. A new time with a new prediction is new even so."""
    for fields in (("id", "y", "p"), ("id", "p")):
        if _records(come[is_new]) > most_new:
            pair_off(_by(come, fields), _by(gone, fields), is_new, is_deleted)
    if _records(come[is_new]) > most_new:
        is_new &= ~np.isin(come["time"], gone["time"][is_deleted])


def judge(before: Removed, gone: np.ndarray, come: np.ndarray, most_new: int | None) -> Verdict:
    """`gone` are the counted rows that a commit removed. At most `most_new` of the records that came are new."""
    come, earlier = come[is_usable(come)], np.frombuffer(before.rows, _REMOVED)
    old, new = np.concatenate((_noted(gone), earlier)), _noted(come)
    is_unpaired = np.ones(len(old), np.bool_)
    is_new: Mask = np.ones(len(new), np.bool_)
    pair_off(new["whole"], old["whole"], is_new, is_unpaired)
    differs = is_new.copy()
    for field in ("but_y", "but_p"):
        pair_off(new[field], old[field], is_new, is_unpaired)

    # Within one commit, less is needed: a row in the place of another, or with its values.
    is_deleted = is_unpaired[: len(gone)]
    has_ids = bool(come["id"].any())
    is_named = has_ids or bool((come["time"] != NO_TIME).any())
    if most_new is not None:
        if _records(come[is_new]) > most_new:
            pair_off(new["place"], old["place"][: len(gone)], is_new, is_deleted)
        # A row that has moved is remembered where it was, since RESTORE may put it back there.
        is_deleted = is_deleted.copy()
        _pair_moved(come, gone, is_new, is_deleted, most_new)
    elif is_named:
        if not has_ids:  # An id's forecast may stay the same from one day to the next.
            _pair_retimed(come, gone, is_new, is_deleted)
        pair_off(new["place"], old["place"][: len(gone)], is_new, is_deleted)
    if is_named:
        _pair_lone(new["place"], old["place"], is_new, is_unpaired)

    is_unremembered = is_new & (come["time"] >= before.first_us) & (come["time"] <= before.last_us)
    restated = np.unique(come["record"][~is_new | is_unremembered])
    counts = ~np.isin(come["record"], restated)
    is_apart = counts.copy()
    if is_named:
        pair_off(new["place"], old["place"], is_apart, is_unpaired.copy())
    doubts = {
        Doubt.CHANGED: int(np.sum(differs & ~counts & ~is_unremembered)),
        Doubt.UNREMEMBERED: int(is_unremembered.sum()),
        Doubt.DOUBLED: int(np.sum(counts & ~is_apart)),
    }
    return Verdict(restated, int(is_deleted.sum()), _bounded(old[is_unpaired], before), doubts)


def judge_merge(
    before: Removed, gone: np.ndarray, come: np.ndarray, keys: tuple[Prints, Prints], inserted: int
) -> Verdict | None:
    """By the keys of all the rows that went and came. None if the MERGE has changed keys."""
    old_keys, new_keys = keys
    unexplained = inserted - _records(come[~np.isin(new_keys, old_keys)])
    if unexplained < 0:
        return None
    was_counted = is_usable(gone)
    stays, is_update = np.isin(old_keys, new_keys), np.isin(new_keys, old_keys[was_counted])
    # Where keys repeat, one of an updated key's rows may be one that could not count before.
    unexplained += _records(gone[~was_counted & np.isin(old_keys, new_keys[is_update])])
    others = judge(before, gone[was_counted & ~stays], come[~is_update], len(come))
    updates = judge(others.removed, gone[was_counted & stays], come[is_update], unexplained)
    return Verdict(
        np.union1d(others.restated, updates.restated),
        others.deleted + updates.deleted,
        updates.removed,
        {doubt: count + updates.doubts[doubt] for doubt, count in others.doubts.items()},
    )
