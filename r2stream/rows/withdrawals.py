"""Records among the labels that take a label back: tombstones, and those that match --label-delete."""

import difflib
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from r2stream.errors import InputError
from r2stream.io.batch import RECORD_KEY, Batch
from r2stream.jit import Ints
from r2stream.rows.paths import AS_WRITTEN, column_at, first_not_null, may_hold_lists
from r2stream.rows.selection import Key, Selection
from r2stream.settings import Settings
from r2stream.text.buffers import (
    Mask,
    is_text,
    raw_values,
    take,
    text_array,
    to_arrow,
    true_of,
    valid_of,
    values_of,
)
from r2stream.text.conditions import Condition, by_field, matches
from r2stream.text.ids import Ids, read_ids

# Each record's kind, as a column. A timed one is a label of no value, and the others undo all that came before.
WITHDRAWAL = Key("", "withdrawal")
TIMED, ERASING, TOMBSTONE = 1, 2, 3

# A value under `after` is in a change event, whose `op` is "d" for a delete.
_CHANGE_EVENT = re.compile(r"((?:payload\.)?)after\.")
_SAMPLE_KEYS = 8


def _text(value: Any) -> str | None:
    return str(value) if isinstance(value, str | int | float) else None


def _are_blank(values: pa.Array) -> Mask:
    """A table that is written from pandas, or from text, has other ways to say null."""
    import pyarrow.compute as pc

    if is_text(values.type):
        return ~valid_of(values) | true_of(pc.is_in(values, text_array(["", "NaN", "nan"]).cast(values.type)))
    return true_of(pc.is_null(values, nan_is_null=True))


class Withdrawals:
    def __init__(self, settings: Settings, ids: Sequence[Key], *, has_keys: bool) -> None:
        self._settings, self._ids, self._has_keys = settings, ids, has_keys and bool(ids)
        self._conditions = by_field(settings.label_delete + settings.also_label_delete)
        # The fields of those that some label has had.
        self.seen: set[str] = set()
        event = _CHANGE_EVENT.match(settings.y_true)
        self._op = [f"{event[1]}op"] if event else []
        self.paths = [*self._conditions, *self._op, *[RECORD_KEY] * self._has_keys]

    def _ops(self, batch: Batch) -> pa.Array | None:
        ops = column_at(batch, self._op[0]) if self._op else None
        return ops if ops is not None and ops.null_count < batch.size else None

    def are_changes(self, batch: Batch) -> bool:
        """A batch may hold nothing but the tombstone that follows a delete."""
        are_tombstones = len(batch.faults.get("tombstone", ())) == batch.size
        return batch.are_changes or (bool(self._op) and (are_tombstones or self._ops(batch) is not None))

    def _id_in(self, key: bytes | None) -> list[str | None]:
        """A key is the id, or a JSON object with a member for each of its fields, perhaps beside its schema."""
        value: Any = key and key.decode(errors="replace")
        if key and key[:1] in b'{"':
            with suppress(msgspec.DecodeError, ValueError, RecursionError):
                value = msgspec.json.decode(key)
        if isinstance(value, dict) and value.keys() == {"schema", "payload"}:
            value = value["payload"]
        if isinstance(value, dict):
            return [_text(value.get(each.path.split("|")[0].rpartition(".")[2])) for each in self._ids]
        return [_text(value) if len(self._ids) == 1 else None] * len(self._ids)

    def _ids_in_keys(self, batch: Batch, records: Ints) -> list[pa.Array]:
        raw = zip(records.tolist(), raw_values(take(batch.columns[RECORD_KEY], records)), strict=True)
        keys = (key and batch.plain_key(record, key) for record, key in raw)
        return [text_array(list(column)) for column in zip(*map(self._id_in, keys), strict=True)]

    def _check_spelling(self, batch: Batch, path: str) -> None:
        """Withdrawals may come in files of their own, so only a name that looks mistyped is an error at once."""
        names, likeness = batch.names(), 0.7 if batch.has_schema else 0.85
        if batch.size and difflib.get_close_matches(
            path.lower(), list(map(str.lower, names)), cutoff=likeness
        ):
            lack = f'no field "{path}" in {batch.origin}; it has: {", ".join(names[:40])}'
            raise InputError(f"{lack}. Check --label-delete")

    def _has_field(self, batch: Batch, path: str, column: pa.Array | None) -> bool:
        """JSON leaves out what is null, so there it is enough that some label has had it."""
        if column is not None and (batch.has_schema or column.null_count < batch.size):
            self.seen.add(path)
        elif batch.has_schema or (batch.spelling.may_stop and path not in {*self.seen, *batch.names()}):
            self._check_spelling(batch, path)
        return path in self.seen

    def mark(self, chosen: Selection, value: Key) -> set[str]:
        """If the batch has any, add their column, blank their lists, and give tombstones the ids in their keys.

        Returns the fields of --label-delete that no label has had.
        """
        batch, tombstones = chosen.batch, chosen.batch.faults.get("tombstone", ())
        has_tombstones = len(tombstones) > 0 and RECORD_KEY in batch.columns
        ops = self._ops(batch)
        are_changes = batch.are_changes or ops is not None
        if not (self._conditions or has_tombstones or are_changes):
            return set()
        is_deleted, absent = np.full(batch.size, bool(self._conditions)), set()
        for path, condition in self._conditions.items():
            column = column_at(batch, path)
            is_deleted &= matches(pa.nulls(batch.size) if column is None else column, path, condition)
            if not self._has_field(batch, path, column):
                absent.add(path)
                is_deleted &= ~valid_of(
                    chosen.columns[value]
                )  # Or a mistyped `F=` would withdraw every label.
        if ops is not None:
            is_deleted |= matches(ops, self._op[0], Condition(("d",)))
        if batch.are_changes and value.path in batch.columns:  # A mistyped path into JSON is null too.
            is_deleted |= _are_blank(chosen.columns[value])
        is_deleted |= batch.are_deleted
        is_timed = self._settings.label_time and not are_changes
        kinds = is_deleted.astype(np.uint8) * np.uint8(TIMED if is_timed else ERASING)
        if has_tombstones:
            kinds[tombstones] = TOMBSTONE
            is_tombstone = kinds == TOMBSTONE
            spread = to_arrow(is_tombstone.cumsum() - 1, is_tombstone)
            for key, ids in zip(self._ids, self._ids_in_keys(batch, is_tombstone.nonzero()[0]), strict=True):
                chosen.columns[key] = first_not_null(
                    [chosen.columns[key], ids.take(spread)], key.path, AS_WRITTEN
                )
        if kinds.any():
            if may_hold_lists(values := chosen.columns[value]):
                values = values.cast(pa.large_binary()) if is_text(values.type) else values
                chosen.columns[value] = values.take(to_arrow(np.arange(batch.size), kinds == 0))
            chosen.columns[WITHDRAWAL] = to_arrow(kinds)
        return absent

    def has_other_keys(self, chosen: Selection, ids: Ids) -> bool:
        """Judged by a few records. On a topic that is keyed by customer, a tombstone is not for that order."""
        batch = chosen.batch
        if RECORD_KEY not in batch.columns or all(key.path.startswith("kafka:") for key in self._ids):
            return False
        is_plain = np.ones(chosen.size, np.bool_) if chosen.positions is None else chosen.positions == 0
        if WITHDRAWAL in chosen.columns:
            is_plain &= values_of(chosen.columns[WITHDRAWAL], np.uint8) != TOMBSTONE
        rows = is_plain.nonzero()[0]
        if not len(rows := rows[:: len(rows) // _SAMPLE_KEYS + 1]):
            return False
        columns = zip(self._ids, self._ids_in_keys(batch, chosen.records_of(rows)), strict=True)
        in_keys = read_ids({key.path: column for key, column in columns}, None, self._settings.timezone)
        return bool(2 * (in_keys.prints == ids.prints[rows]).all(axis=1).sum() <= len(rows))
