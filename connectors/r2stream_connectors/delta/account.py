"""Whether the rows that were counted are the table's. Only labels can be taken back, so this is for all others.

They are if they equal its usable rows, together with the old ones that retention has deleted. One sum of prints holds
the difference, and any but zero is a doubt. So a wrong guess at which rows are new can never pass in silence.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from r2stream.io import Ints
from r2stream.text.buffers import Mask
from r2stream.text.times import MAX_TIME_US, NO_TIME
from r2stream_connectors.delta.changes import is_usable
from r2stream_connectors.delta.prints import Prints, combined, pair_off, total

MAX_REMOVED_ROWS = 200_000
# A row is old if at most this share of those that stay are no later. Retention may go by another clock than ours.
_OLD_SHARE = 0.1
# So many deleted rows are enough to learn whether values repeat.
_TELLING_ROWS = 8
_PLACE = ("time", "id", "segment")
# What a row may share with the one that it stands for, the surest first.
_LIKENESSES = {
    "whole": (*_PLACE, "values"),
    "forecast": (*_PLACE, "p"),
    "place": _PLACE,
    "untimed": ("id", "segment", "values"),
}
_NOTE = np.dtype([("time", "<i8"), *((name, "<u8") for name in _LIKENESSES)])


class Span(NamedTuple):
    first_us: int = MAX_TIME_US
    last_us: int = NO_TIME

    def holds(self, times_us: Ints) -> Mask:
        return (times_us >= self.first_us) & (times_us <= self.last_us)

    def including(self, times_us: Ints) -> Span:
        times_us = times_us[times_us != NO_TIME]
        return Span(int(times_us.min(initial=self.first_us)), int(times_us.max(initial=self.last_us)))


class Retirement(NamedTuple):
    """The last deletion of old rows, which may yet prove to be the first half of a rerun."""

    earlier: Span = Span()
    whole: int = 0
    # 0 if values repeat among the rows that stayed, so that equal ones may be chance.
    untimed: int = 0


class Account(msgspec.Struct, frozen=True):
    # Of the counted rows that have left the table, less the rows that were left out: their prints' sum, and number.
    balance: int = 0
    missing: int = 0
    # Whether rows have come since that are not simply the missing ones again.
    has_moved_on: bool = False
    retired_rows: int = 0
    retired: Span = Span()
    last_retirement: Retirement = Retirement()
    # The missing rows, also those already told of, and the times of those that there was no room for.
    notes: bytes = b""
    unnoted: Span = Span()
    # Of a table of labels: the ids that were dropped on no clear word, and have not come back.
    dropped_ids: bytes = b""

    @property
    def may_be_made_good(self) -> bool:
        """A rerun may delete its rows in one commit, and write them in the next."""
        return self.missing > 0 and not self.has_moved_on

    @property
    def is_short(self) -> bool:
        return bool(self.balance or self.dropped_ids)

    def written_off(self) -> Account:
        return replace(self, balance=0, missing=0, has_moved_on=False)


class Change(NamedTuple):
    """The rows that a commit took out and put in, but for those that it only copied."""

    gone: np.ndarray
    come: np.ndarray
    # The table's rows afterwards, in parts.
    scan: Callable[[], Iterable[np.ndarray]]
    # By the commit's own counts: at most so many records are inserts or could not count before; and if it deleted any.
    most_new: int | None
    deletes: bool
    # Whether its writer deleted by age.
    is_retention: bool


def _noted(rows: np.ndarray) -> np.ndarray:
    notes = np.empty(len(rows), _NOTE)
    notes["time"] = rows["time"]
    for name, fields in _LIKENESSES.items():
        notes[name] = _by(rows, fields)
    return notes


def _by(rows: np.ndarray, fields: Sequence[str]) -> Prints:
    return combined(len(rows), [np.ascontiguousarray(rows[field]) for field in fields])


def _with_notes(account: Account, notes: np.ndarray) -> Account:
    notes = notes[notes["time"].argsort(kind="stable")]
    unnoted = account.unnoted.including(notes["time"][:-MAX_REMOVED_ROWS])
    return replace(account, notes=notes[-MAX_REMOVED_ROWS:].tobytes(), unnoted=unnoted)


class _Entry:
    """One commit. A row that came and stands for a counted one is left out."""

    def __init__(self, account: Account, change: Change) -> None:
        self.account, self._change = account, change
        self._gone, self._come = (rows[is_usable(rows)] for rows in (change.gone, change.come))
        self._new = _noted(self._come)
        self._old = np.concatenate((_noted(self._gone), np.frombuffer(account.notes, _NOTE)))
        self._is_new: Mask = np.ones(len(self._new), np.bool_)
        self._is_missing = np.ones(len(self._old), np.bool_)
        # A view of those that left in this commit.
        self._has_just_left = self._is_missing[: len(self._gone)]
        self._owe(self._old[: len(self._gone)], 1)
        self._pair("whole", self._is_missing)

    def _owe(self, notes: np.ndarray, sign: int) -> None:
        balance = (self.account.balance + sign * total(notes["whole"])) % 2**64
        self.account = replace(
            self.account, balance=balance, missing=self.account.missing + sign * len(notes)
        )

    def _pair(self, likeness: str, among: Mask) -> None:
        pair_off(self._new[likeness], self._old[likeness][: len(among)], self._is_new, among)

    def _hold_to(self, most_new: int) -> None:
        """An UPDATE or MERGE says how many of its rows are new, and a MERGE's key says which."""
        if self._come["key"].any():
            pair_off(self._come["key"], self._gone["key"], self._is_new, self._has_just_left)
        for likeness in _LIKENESSES:
            if len(np.unique(self._come["record"][self._is_new])) > most_new:
                self._pair(likeness, self._has_just_left)
        records = np.unique(self._come["record"][self._is_new])
        self._is_new &= ~np.isin(self._come["record"], records[most_new:])

    def _retire_old_rows(self) -> None:
        left = self._has_just_left.nonzero()[0]
        left = left[self._gone["time"][left].argsort()]
        times_us, values = self._gone["time"][left], self._old["untimed"][left]

        def tally(rows: np.ndarray) -> tuple[Ints, Ints]:
            """For each that left, how many of these are no later, and then how many in all; and have its values."""
            by_time = np.bincount(times_us.searchsorted(rows["time"]), minlength=len(left) + 1).cumsum()
            return by_time, np.sum(values[:_TELLING_ROWS, None] == _by(rows, _LIKENESSES["untimed"]), axis=1)

        stay, alike = (-counts for counts in tally(self._change.come))
        for by_time, by_values in map(tally, self._change.scan()):
            stay += by_time
            alike += by_values
        if len(old := left[stay[:-1] < _OLD_SHARE * stay[-1]]):
            notes, account = self._old[old], self.account
            untimed = 0 if alike[: len(old)].any() else total(notes["untimed"])
            self.account = replace(
                account,
                retired_rows=account.retired_rows + len(old),
                retired=account.retired.including(notes["time"]),
                last_retirement=Retirement(account.retired, total(notes["whole"]), untimed),
            )
            self._has_just_left[old] = False
            self._owe(notes, -1)

    def _retire_the_rest(self) -> None:
        """They are old by another clock than --time. So new rows may have their times, and they stay noted."""
        notes = self._old[self._has_just_left.nonzero()[0]]
        self._owe(notes, -1)
        self.account = replace(self.account, retired_rows=self.account.retired_rows + len(notes))

    def _hold_back_retired_rows(self) -> None:
        account, last, new = self.account, self.account.last_retirement, self._new
        unusable = self._change.gone[~is_usable(self._change.gone)]
        is_completed = np.isin(new["place"], _by(unusable, _PLACE))
        is_back = self._is_new & account.retired.holds(new["time"]) & ~is_completed
        if last.whole and total(new["whole"][is_back]) == last.whole:
            count = account.retired_rows - int(is_back.sum())
            self.account = replace(
                account, retired_rows=count, retired=last.earlier, last_retirement=Retirement()
            )
            self._owe(new[is_back], 1)
        elif last.untimed and total(new["untimed"][self._is_new]) == last.untimed:
            is_back = self._is_new
        self._is_new &= ~is_back

    def find_stand_ins(self) -> None:
        change = self._change
        if change.most_new is not None:
            self._hold_to(change.most_new)
        if change.deletes and self._has_just_left.any():
            self._retire_old_rows()
        if change.is_retention:
            self._retire_the_rest()
        self._hold_back_retired_rows()
        self._is_new &= ~self.account.unnoted.holds(self._new["time"])
        if self._is_new.any():
            self.account = replace(self.account, has_moved_on=True)
        if change.most_new is None and (self._come["id"].any() or (self._come["time"] != NO_TIME).any()):
            self._pair("forecast", self._is_missing)
            self._pair("place", self._is_missing)
            # Equal values at another time may be chance, so they are heeded only while a doubt is coming anyway.
            if self.account.missing > np.sum(~self._is_new):
                self._pair("untimed", self._is_missing)

    def close(self) -> tuple[Account, Ints]:
        left_out = np.unique(self._come["record"][~self._is_new])
        self._owe(self._new[np.isin(self._come["record"], left_out)], -1)
        account = self.account if self.account.balance else self.account.written_off()
        if len(left_out) and not account.balance:  # They have all come back.
            account = replace(account, unnoted=Span())
        return _with_notes(account, self._old[self._is_missing]), left_out


def enter(account: Account, change: Change, *, rolls: bool) -> tuple[Account, Ints]:
    """Also gives the records that must not count. In a table that `rolls`, those are only the ones that are back."""
    entry = _Entry(account, change)
    if not rolls:
        entry.find_stand_ins()
    account, left_out = entry.close()
    return Account(notes=account.notes) if rolls else account, left_out
