"""What a join notices about its input that its user should hear."""

from collections.abc import Mapping

import msgspec
import numpy as np

from r2stream.jit import Ints
from r2stream.join import index
from r2stream.join.examples import Example, Examples
from r2stream.join.kept import Kept
from r2stream.join.overdue import LARGE_SHARE, Limits, Unmatched, overdue_shares
from r2stream.join.row import LABEL
from r2stream.join.table import Arrival
from r2stream.rows.counts import LABELS, PREDICTIONS, Counts, Tally
from r2stream.text.ids import Ids

_SHOWN_IDS = 3
_SIDES = (PREDICTIONS, LABELS)


class _Clash(msgspec.Struct):
    """The latest row that differs from another of its id, which its time does not tell apart."""

    id: str
    time_us: int


class _Stored(msgspec.Struct):
    examples: dict[str, list[Example]] = {}
    clashes: dict[str, _Clash] = {}


def _unmatched_rows(tally: Tally) -> int:
    return tally.waiting + tally.expired + tally.orphans


def _share_in_all(tally: Tally) -> Unmatched:
    return Unmatched(_unmatched_rows(tally) / max(_unmatched_rows(tally) + tally.paired + tally.matched, 1))


def _known(stored: bytes) -> _Stored:
    return msgspec.msgpack.decode(stored, type=_Stored) if stored else _Stored()


def unmatched_ids(stored: bytes) -> dict[str, list[str]]:
    """By side, oldest first: some that had no partner at that commit."""
    examples = _known(stored).examples
    return {side: list(dict.fromkeys(each.text for each in examples.get(side, ()))) for side in _SIDES}


class Findings:
    def __init__(self, kept: Kept, stored: bytes) -> None:
        self._kept = kept
        known = _known(stored)
        self._examples = {side: Examples(kept, known.examples.get(side, [])) for side in _SIDES}
        self._clashes = known.clashes
        # The last verdict, and what it was reached under.
        self._overdue: tuple[Unmatched, Unmatched] | None = None
        self._judged: tuple[int, Limits] | None = None

    def stored(self) -> bytes:
        examples = {side: each.stored() for side, each in self._examples.items()}
        return msgspec.msgpack.encode(_Stored(examples, self._clashes))

    def see(self, ids: Ids, times_us: Ints, tag: int, arrival: Arrival, *, may_differ: bool = False) -> None:
        side = LABELS if tag & LABEL else PREDICTIONS
        waiting = (arrival.outcomes == index.WAITING) | (arrival.outcomes == index.OUT_OF_REACH)
        self._examples[side].offer(ids, times_us, tag, np.flatnonzero(waiting))
        clashing = arrival.of_kind(index.CLASH)[1]
        if len(clashing) and not may_differ:
            row = int(clashing[times_us[clashing].argmax()])
            if side not in self._clashes or times_us[row] > self._clashes[side].time_us:
                self._clashes[side] = _Clash(ids.text(row), int(times_us[row]))

    def forget_matched(self) -> None:
        for examples in self._examples.values():
            examples.unmatched()

    def before_expiry(self, horizon_us: int) -> None:
        self.forget_matched()
        self._clashes = {side: clash for side, clash in self._clashes.items() if clash.time_us >= horizon_us}

    def forget_clashes(self) -> None:
        self._clashes = {}

    def clashes(self) -> dict[str, str]:
        found = {}
        if clash := self._clashes.get(PREDICTIONS):
            found["predictions_differ"] = (
                f'some predictions share an id, a time and a segment but differ, as for id "{clash.id}". All of '
                "them count. If a field such as a horizon or a model tells them apart, give it to --by. "
                "If a file was corrected in place, use `r2stream forget --replaced`"
            )
        if clash := self._clashes.get(LABELS):
            found["labels_conflict"] = (
                f'some labels for one id differ, and no time says which is newer, as for id "{clash.id}". The last '
                "to arrive counts. If that is wrong, order them with --label-time, or add a field to --id"
            )
        return found

    def _shown(self, side: str, until_us: int | None) -> str:
        """The newest up to `until_us`, if given. Otherwise the oldest, which are least likely just to be early."""
        examples = self._examples[side].unmatched()
        due = [each.text for each in examples if until_us is not None and each.time_us <= until_us]
        texts = list(dict.fromkeys(due))[-_SHOWN_IDS:] or list(dict.fromkeys(each.text for each in examples))
        shown = ", ".join(f'"{text}"' for text in texts[:_SHOWN_IDS])
        return f"{side.capitalize().removesuffix('s')} ids: {shown}. " if shown else ""

    def _evidence(self, until_us: Mapping[str, int], counts: Counts, out_of_reach: int) -> str:
        is_time_at_fault = 2 * out_of_reach >= min(_unmatched_rows(counts[side]) for side in _SIDES)
        advice = (
            f"{out_of_reach:,} ids match, but their times are further apart than --max-delay; check --label-time"
            if is_time_at_fault
            else "Check --id and --label-id"
        )
        return "".join(self._shown(side, until_us.get(side)) for side in _SIDES) + advice

    def unmatched(
        self, counts: Counts, limits: Limits | None, out_of_reach: int, *, final: bool, is_behind: bool
    ) -> dict[str, str]:
        """Without `limits` nothing new can be judged, and the last verdict stands."""
        final &= not is_behind  # A run that was stopped early.
        if limits and self._judged != (counts.read, limits):
            self._judged = (counts.read, limits)
            self._overdue = overdue_shares(self._kept, limits) if counts[LABELS].waiting else None
        in_all = (_share_in_all(counts[PREDICTIONS]), _share_in_all(counts[LABELS]))
        if (not is_behind or self._overdue) and not counts[PREDICTIONS].paired and min(in_all).share:
            evidence = self._evidence({}, counts, out_of_reach)
            return {"nothing_joins": f"no label has joined a prediction. {evidence}"}
        if final and min(side.share for side in in_all) >= LARGE_SHARE:
            predictions, labels = in_all
            which = ""
        elif self._overdue:
            predictions, labels = self._overdue
            which = "recent "
        else:
            return {}
        until_us = {side: each.until_us for side, each in zip(_SIDES, self._overdue or (), strict=False)}
        return {
            "many_unmatched": f"{predictions.share:.0%} of {which}predictions have no label, and {labels.share:.0%} "
            f"of {which}labels no prediction, so the scores leave them out. "
            + self._evidence(until_us, counts, out_of_reach)
        }
