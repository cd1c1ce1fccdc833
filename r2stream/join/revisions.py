"""Changes to rows that were counted already: a longer delay, ids that are respelt, and files that are taken back."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from r2stream.errors import log
from r2stream.io.connectors import Replaced
from r2stream.jit import Ints
from r2stream.join import repairs, search
from r2stream.join.exports import Ages, has_moved_on
from r2stream.join.index import END
from r2stream.join.kept import Kept
from r2stream.join.maturity import Maturity
from r2stream.join.notes import JoinNotes
from r2stream.join.row import AS_WRITTEN, CORRECTS, LABEL, REPEATED, UNMATCHED, are_predictions, ids_of
from r2stream.join.sources import Sources, Summary
from r2stream.join.stale import Stale
from r2stream.rows.counts import LABELS, PREDICTIONS
from r2stream.rows.delta import Delta
from r2stream.text.buffers import Mask
from r2stream.text.fingerprints import Prints


class Revisions:
    """Each counts some rows out, changes them, and counts them in again."""

    def __init__(
        self, kept: Kept, notes: JoinNotes, stale: Stale, maturity: Maturity, sources: Sources
    ) -> None:
        self._kept, self._table, self._notes = kept, kept.table, notes
        self._stale, self._maturity, self._sources = stale, maturity, sources

    def _count(self, places: Ints, delta: Delta, sign: int, delay_us: int | None = None) -> None:
        rows = self._table.rows.take(places)
        found = self._table.predictions(places[are_predictions(rows)], delay_us)
        is_usable, is_paired = found.is_usable, found.is_paired
        self._stale.add(found)
        self._maturity.see(found.times[is_usable], are_labelled=False, sign=sign)
        self._maturity.see(found.times[is_paired], are_labelled=True, sign=sign)
        is_label, is_repeat = rows["tag"] & LABEL != 0, rows["tag"] & REPEATED != 0
        tags = rows["tag"][is_label & ~is_repeat & ~np.isnan(rows["value"])]
        for side, outcome, are_so in (
            (PREDICTIONS, "paired", is_paired),
            (PREDICTIONS, "waiting", is_usable & ~is_paired),
            (PREDICTIONS, "duplicates", is_repeat & ~is_label),
            (LABELS, "duplicates", is_repeat & is_label),
            (LABELS, "withdrawals", is_label & ~is_repeat & np.isnan(rows["value"])),
            (LABELS, "corrections", tags & CORRECTS != 0),
            (LABELS, "waiting", tags & UNMATCHED != 0),
            (LABELS, "matched", tags & (CORRECTS | UNMATCHED) == 0),
        ):
            tally, count = delta.counts[side], sign * int(np.count_nonzero(are_so))
            setattr(tally, outcome, getattr(tally, outcome) + count)
            tally.forgotten -= count  # What is counted out and not in again.

    def _count_in(self, places: Ints, delta: Delta) -> None:
        table = self._table
        table.apply(repairs.use_labels, places, table.delay_us)
        self._count(places, delta, 1)
        table.mark_changed(places)
        predictions = table.predictions_among(places)
        self._sources.note_labels_of(predictions)
        self._sources.cover(table.rows["source"][predictions], table.rows["time"][predictions])

    def follow_delay(self) -> Iterator[Delta]:
        """A longer --max-delay brings kept rows into each other's reach, and an older file has no coverage."""
        table, old_delay_us = self._table, self._notes.delay_us
        self._notes.delay_us, has_risen = table.delay_us, table.delay_us > old_delay_us
        if not (has_risen or self._maturity.is_blank):
            return
        self._maturity.forget()
        for places in self._kept.visit(are_predictions, lambda run: not run.is_of_labels):
            found, delta = table.predictions(places, old_delay_us), Delta()
            self._maturity.see(found.times[found.is_usable], are_labelled=False)
            self._maturity.see(found.times[found.is_paired], are_labelled=True)
            if has_risen:
                kin = table.find(ids_of(table.rows.take(places)))[0]
                places = np.concatenate((places, kin[table.have(kin, LABEL)]))
                self._count(places, delta, -1, old_delay_us)
                self._count_in(places, delta)
            yield delta

    def respell(self, written: Prints, by_value: Prints, delta: Delta) -> None:
        """A fingerprint cannot be respelt by itself, so a kept row is when its id turns up again."""
        differ = np.flatnonzero((written != by_value).any(axis=1))
        self._kept.fetch(written[differ])
        places, owners = self._table.find(written[differ])
        wanted = differ[np.unique(owners[self._table.have(places, AS_WRITTEN)])]
        if len(wanted):
            places = self._kept.adopt(np.concatenate((written[wanted], by_value[wanted])))
            self._count(places, delta, -1)
            self._table.apply(search.rename, written[wanted], by_value[wanted])
            self._count_in(places, delta)

    def _rows_of(self, sources: Sequence[int]) -> Iterator[Ints]:
        return self._kept.visit(
            lambda rows: np.isin(rows["source"], sources),
            lambda run: not set(sources).isdisjoint(run.header.sources),
        )

    def has_rows_of(self, sources: Sequence[int]) -> bool:
        return any(map(len, self._rows_of(sources)))

    def _marked(self, mark: Callable[..., None], places: Ints, *given: object) -> Mask:
        marks = np.empty(len(places), np.uint8)
        self._table.apply(mark, places, *given, marks)
        return marks.view(np.bool_)

    def forget(
        self, sources: Sequence[int], successors: Sequence[int] = (), *, only_restated: bool = False
    ) -> Iterator[Delta]:
        """Remove these files' rows. A label whose prediction has expired stays, as its effect does."""
        table, old, new = self._table, np.array(sources, np.int64), np.array(successors, np.int64)
        for places in self._rows_of(sources):
            kin, delta = np.sort(self._kept.adopt(ids_of(table.rows.take(places)))), Delta()
            self._count(kin, delta, -1)
            if successors:
                table.apply(repairs.keep_unedited, kin, old, new)
            going = kin[np.isin(table.rows["source"][kin], old)]
            going = going[~self._marked(repairs.mark_spent, going, table.delay_us)]
            if only_restated:
                going = going[self._marked(repairs.mark_restated, going, new)]
            table.apply(repairs.release_labels, table.predictions_among(going), table.delay_us)
            gone = np.zeros(table.count, np.uint8)
            gone[going] = 1
            kin = kin[gone[kin] == 0]
            kin -= going.searchsorted(kin)
            self._kept.remove(gone)
            table.apply(repairs.reclassify, kin, table.delay_us)
            table.blocks.changed(kin)
            self._count_in(kin, delta)
            yield delta

    def _lost_ends(self, old: Summary, new: Sequence[int]) -> list[bool]:
        ids = np.array(old.ends, np.uint64)
        self._kept.fetch(ids)
        places = (self._table.find(ids[end : end + 1])[0] for end in range(2))
        return [not np.isin(self._table.rows["source"][each], new).any() for each in places]

    def replace(self, replaced: Replaced) -> Iterator[Delta]:
        """The new version has been read. A correction removes the old one, and any other only what it restates."""
        old, new = self._sources.total(replaced.old), self._sources.total(replaced.new)
        is_related = 2 * new.restating >= min(old.rows, new.rows) or old.first_us < self._notes.horizon_us
        latest = self._sources[replaced.new[-1]]
        if not (old.rows and is_related and new.restating > 0 and new.restating >= 2 * latest.judged):
            return
        earlier, latest.judged = latest.judged, new.restating
        restated, missing = Ages(), Ages()
        for places in self._rows_of(replaced.old):
            is_restated = self._marked(repairs.mark_restated, places, np.array(replaced.new))
            is_spent = self._marked(repairs.mark_spent, places, self._table.delay_us)
            partners, times_us = self._table.partners(self._table.rows.take(places))
            ages_us = np.where(partners == END, 0, old.last_us - times_us)
            restated.add(ages_us[is_restated])
            missing.add(ages_us[~is_restated & ~is_spent])
            yield Delta()
        if not restated.count:
            return
        same = restated.count + earlier  # Those went when the new version was half written.
        added, lost_ends = max(new.rows - same, 0), self._lost_ends(old, replaced.new)
        if missing.count and has_moved_on(restated, missing, same, added, lost_ends):
            log.warning(
                "%s was rewritten without %s of its labels. It may only have moved on, so they still count. "
                "If they were wrong, use `r2stream forget --replaced`",
                *(replaced.name, f"{missing.count:,}"),
            )
            yield from self.forget(replaced.old, replaced.new, only_restated=True)
            return
        late = "; windows whose rows have expired stay as they were" * (old.first_us < self._notes.horizon_us)
        log.warning("%s was corrected, so its old labels are taken back%s", replaced.name, late)
        yield from self.forget(replaced.old, replaced.new)
