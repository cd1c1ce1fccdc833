"""The `Reader` that a job hands to each source."""

from r2stream.io.batch import Batch
from r2stream.jit import Ints
from r2stream.rows.counts import LABELS, ROWS
from r2stream.rows.fields import Rows
from r2stream.rows.first_look import FirstLook
from r2stream.rows.reducer import Prepared, Reducer


class SideReader:
    def __init__(self, reducer: Reducer, side: str, *, is_timed: bool, home: str | None = None) -> None:
        self._reducer, settings = reducer, reducer.settings
        self.fields = reducer.fields(side, is_timed=is_timed)
        self._unsegmented = reducer.unsegmented_fields(side, is_timed=is_timed)
        self._timed = reducer.unsegmented_fields(side, is_timed=is_timed, with_ids=False)
        self.wanted, self.wanted_for_times = self.fields.wanted, self._timed.wanted
        self.id_names = settings.label_id if side == LABELS else settings.id
        self.max_delay_us = settings.duration_us("max_delay")
        self.wants_written_order = self.takes_corrections = side == LABELS
        self.keeps_dropped_labels = settings.label_rewrites == "add"
        self.withdraws_dropped_labels = settings.label_rewrites == "replace"
        self.keeps_rows = side != ROWS
        has_times = bool(settings.label_time if side == LABELS else settings.time)
        self.home = home if self.keeps_rows else None
        self.last_row_wins = side == LABELS and not has_times
        self.expires_rows = has_times and reducer.axis.is_time and bool(settings.max_delay)
        self.prunes_panes = bool(settings.retain) and side != LABELS and has_times

    @property
    def reached_us(self) -> int:
        return self._reducer.progress[self.fields.side].furthest_us

    def prepare(self, batch: Batch) -> Prepared:
        return self._reducer.prepare(self.fields, batch)

    def rows(self, batch: Batch) -> Rows:
        return self._unsegmented.pick(batch)

    def times(self, batch: Batch) -> Ints | None:
        return self._timed.pick(batch).times

    def check_fields(self, prepared: Prepared) -> None:
        if prepared.rows.absent:
            FirstLook(self.fields, resumed=False).see(prepared.rows, prepared.rows.rejected, continuous=True)
