"""Changes to rows that were counted already: a longer delay, ids that are respelt, and files that are taken back."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from r2stream.jit import Ints
from r2stream.join import repairs, search
from r2stream.join.kept import Kept
from r2stream.join.maturity import Maturity
from r2stream.join.notes import JoinNotes
from r2stream.join.row import (
    AS_WRITTEN,
    CORRECTS,
    INHERITED,
    LABEL,
    OWN,
    REPEATED,
    UNMATCHED,
    UNTIMED,
    KeptRows,
    are_predictions,
    ids_of,
)
from r2stream.join.sources import Sources
from r2stream.join.stale import Stale
from r2stream.rows.counts import LABELS, PREDICTIONS
from r2stream.rows.delta import Delta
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

    def has_rows_of(self, sources: Sequence[int]) -> bool:
        return any(map(len, self._kept.rows_of(sources)))

    def forget(self, sources: Sequence[int], earlier: int = 0) -> Iterator[Delta]:
        """What they only inherited goes back to their `earlier` version, if it is given."""

        def not_inherited(kin: Ints) -> Ints:
            going, rows = self._from(sources, kin), self._table.rows
            stays = self._table.have(going, LABEL | INHERITED) & bool(earlier)
            rows["source"][going[stays]] = earlier
            rows["tag"][going[stays]] &= ~INHERITED
            return going[~stays]

        return self._remove(sources, not_inherited)

    def supersede(self, old: Sequence[int], new: Sequence[int], *, only_repeated: bool) -> Iterator[Delta]:
        """Remove a file's old version, or only those of its labels that the new one has too."""
        heirs = np.array(new, np.int64)

        def superseded(kin: Ints) -> Ints:
            self._table.apply(repairs.keep_unedited, kin, np.array(old, np.int64), heirs)
            going = self._from(old, kin)
            return going[self._table.marked(repairs.mark_inherited, going, heirs)] if only_repeated else going

        return self._remove(old, superseded)

    def unlabelled(self, labels: KeptRows) -> KeptRows:
        """Those whose ids are kept, with no label."""
        self._kept.fetch(ids := ids_of(labels))
        places, owners = self._table.find(ids)
        return labels.take(np.setdiff1d(owners, owners[self._table.have(places, LABEL)]))

    def restore(self, labels: KeptRows) -> Delta:
        """They were removed, and count again."""
        table, delta = self._table, Delta()
        kin = self._kept.adopt(ids_of(labels))
        self._count(kin, delta, -1)
        labels["home"], labels["tag"] = OWN, labels["tag"] & (LABEL | UNTIMED) | UNMATCHED
        table.append(labels)
        self._count_in(np.concatenate((kin, np.arange(table.count - len(labels), table.count))), delta)
        return delta

    def _from(self, sources: Sequence[int], places: Ints) -> Ints:
        return places[np.isin(self._table.rows["source"][places], sources)]

    def remove(self, places: Ints, delta: Delta) -> None:
        """`places` rise."""
        self._remove_among_kin(places, lambda _kin: places, delta)

    def _remove(self, sources: Sequence[int], choose: Callable[[Ints], Ints]) -> Iterator[Delta]:
        for places in self._kept.rows_of(sources):
            self._remove_among_kin(places, choose, delta := Delta())
            yield delta
        yield Delta(forgotten=list(sources))

    def _remove_among_kin(self, places: Ints, choose: Callable[[Ints], Ints], delta: Delta) -> None:
        """`choose` gets all the rows of their ids. A label whose prediction has expired stays, as its effect does."""
        table = self._table
        kin = np.sort(self._kept.adopt(ids_of(table.rows.take(places))))
        self._count(kin, delta, -1)
        going = choose(kin)
        going = going[~table.marked(repairs.mark_spent, going, table.delay_us)]
        table.apply(repairs.release_labels, table.predictions_among(going), table.delay_us)
        gone = np.zeros(table.count, np.uint8)
        gone[going] = 1
        kin = kin[gone[kin] == 0]
        kin -= going.searchsorted(kin)
        self._kept.remove(gone)
        table.apply(repairs.reclassify, kin, table.delay_us)
        table.blocks.changed(kin)
        self._count_in(kin, delta)
