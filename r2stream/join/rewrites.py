"""What becomes of a file's old rows, once a new version of it has been read."""

from collections.abc import Iterator, Sequence

import numpy as np

from r2stream.errors import log
from r2stream.io.connectors import Replaced
from r2stream.join import repairs
from r2stream.join.exports import ROLLING_MOVES, Difference
from r2stream.join.index import END
from r2stream.join.kept import Kept
from r2stream.join.notes import JoinNotes
from r2stream.join.revisions import Revisions
from r2stream.join.row import ROW, UNMATCHED, UNTIMED, KeptRows
from r2stream.join.sources import Sources, Summary
from r2stream.rows.counts import LABELS
from r2stream.rows.delta import Delta

# Of the labels that a doubtful correction removes, so many are kept in case it was a move after all.
_MAX_DROPPED = 100_000


def _say(side: str, name: str, found: Difference, *, has_moved_on: bool) -> None:
    missing = found.missing.count
    if not has_moved_on:
        lost = f", with {missing:,} that it no longer has" * (missing > 0)
        late = "; windows whose rows have expired stay as they were" * found.has_expired
        log.warning("%s was corrected, so its old %s are taken back%s%s", name, side, lost, late)
    elif missing:
        log.warning(
            "%s was rewritten without %s of its labels. It may only have moved on, so they still count. "
            "If the file is to hold all that count, use `r2stream forget --replaced --every-version STATE FILE`. "
            "--label-rewrites settles this for good",
            *(name, f"{missing:,}"),
        )


class Rewrites:
    def __init__(
        self, kept: Kept, notes: JoinNotes, sources: Sources, revisions: Revisions, told: str | None
    ) -> None:
        """`told` is --label-rewrites."""
        self._told = told
        self._kept, self._table, self._notes = kept, kept.table, notes
        self._sources, self._revisions = sources, revisions

    def _is_due(self, old: Summary, new: Summary, judged: int) -> bool:
        """A file that is still being written is compared again each time that the overlap doubles, or is whole."""
        is_related = 2 * new.restating >= min(old.rows, new.rows) or old.first_us < self._notes.horizon_us
        has_grown = new.restating >= max(2 * judged, 1) or new.restating >= old.rows > judged
        return old.rows > 0 and is_related and has_grown

    def _lost_ends(self, old: Summary, new: Sequence[int]) -> list[bool]:
        ids = np.array(old.ends, np.uint64)
        self._kept.fetch(ids)
        places = (self._table.find(ids[end : end + 1])[0] for end in range(2))
        return [not np.isin(self._table.rows["source"][each], new).any() for each in places]

    def _compare(self, side: str, replaced: Replaced, last_us: int, found: Difference) -> Iterator[Delta]:
        table = self._table
        for places in self._kept.rows_of(replaced.old):
            is_restated = table.marked(repairs.mark_restated, places, np.array(replaced.new))
            is_spent = table.marked(repairs.mark_spent, places, table.delay_us)
            ages_us = last_us - table.rows["time"][places]
            if side == LABELS and table.have(places, UNTIMED).any():
                partners, times_us = table.partners(table.rows.take(places))
                ages_us = np.where(partners == END, 0, last_us - times_us)
            found.restated.add(ages_us[is_restated])
            found.missing.add(ages_us[is_missing := ~is_restated & ~is_spent])
            lost = places[is_missing & ~table.have(places, UNMATCHED)]
            found.lost.append(table.rows.take(lost[: _MAX_DROPPED - sum(map(len, found.lost))]))
            yield Delta()

    def _mind_new_times(self, replaced: Replaced, old: Summary) -> None:
        """A job that scores a file again may stamp it anew, but a nightly forecast for each store looks the same."""
        latest = self._sources[replaced.new[-1]]
        if old.rows and not latest.moves and not all(self._lost_ends(old, replaced.new)):
            latest.moves = old.moves + 1
            if latest.moves <= ROLLING_MOVES:
                log.warning(
                    "%s was rewritten with the same ids at other times. They may be new predictions, so both versions "
                    "count. If it was only scored again, use `r2stream forget --replaced STATE FILE`",
                    replaced.name,
                )

    def _take_dropped(self, replaced: Replaced, old: Summary) -> KeptRows:
        """Those that still have no other label."""
        for source in replaced.old:
            self._sources[source].dropped = b""
        labels = np.frombuffer(old.dropped, ROW)
        return self._revisions.unlabelled(labels) if len(labels) else labels

    def _have_labels_moved_on(self, old: Summary, new: Summary, found: Difference, dropped: KeptRows) -> bool:
        is_export = self._told == "add" or (len(dropped) > 0 and found.is_a_swap)
        return is_export or found.have_labels_moved_on(old, new)

    def replace(self, side: str, replaced: Replaced) -> Iterator[Delta]:
        """A correction removes the old version. Otherwise both stay, and a label that both have is kept once."""
        old, new = self._sources.total(replaced.old), self._sources.total(replaced.new)
        judged, found = self._sources[replaced.new[-1]].judged, Difference()
        if side == LABELS and self._told == "replace":
            if old.rows and not judged:
                self._sources[replaced.new[-1]].judged = 1
                found.has_expired = old.first_us < self._notes.horizon_us
                _say(side, replaced.name, found, has_moved_on=False)
                yield from self._revisions.supersede(replaced.old, replaced.new, only_repeated=False)
            return
        if side != LABELS and not new.restating:
            self._mind_new_times(replaced, old)
        if not self._is_due(old, new, judged):
            return
        self._sources[replaced.new[-1]].judged = new.restating
        yield from self._compare(side, replaced, old.last_us, found)
        if not found.restated.count:
            return
        # Some went when the new version was half written.
        found.shared = min(found.restated.count + judged, new.restating)
        found.added = new.rows - new.restating
        found.has_lost_first, found.has_lost_last = self._lost_ends(old, replaced.new)
        found.has_expired = old.first_us < self._notes.horizon_us
        dropped = self._take_dropped(replaced, old)
        has_moved_on = not replaced.is_put_back and (
            self._have_labels_moved_on(old, new, found, dropped)
            if side == LABELS
            else found.have_predictions_moved_on()
        )
        if has_moved_on and side != LABELS:
            return
        if has_moved_on and len(dropped) and found.missing.count:
            said = "%s is an export that moves on, so the %s labels that it dropped before count again"
            log.warning(said, replaced.name, f"{len(dropped):,}")
            old.moves += 1
            yield self._revisions.restore(dropped)
        latest = self._sources[replaced.new[-1]]
        latest.has_grown = old.has_grown or found.added > 0
        latest.moves = old.moves + (found.missing.count > 0) if has_moved_on else 0
        is_settled = has_moved_on or replaced.is_put_back or (new.has_edits and not found.added)
        if side == LABELS and found.missing.count and not is_settled:
            latest.dropped = np.concatenate((*found.lost, dropped), dtype=ROW)[:_MAX_DROPPED].tobytes()
        is_routine = self._told or (
            old.moves >= ROLLING_MOVES and found.missing.count and found.have_all_aged
        )
        if not (has_moved_on and is_routine):
            _say(side, replaced.name, found, has_moved_on=has_moved_on)
        yield from self._revisions.supersede(replaced.old, replaced.new, only_repeated=has_moved_on)
