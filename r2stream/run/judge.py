"""What the engine makes of a batch, for a source that must know before it moves on."""

from r2stream.engine.core import Engine, Prepared
from r2stream.io.batch import Batch
from r2stream.jit import Ints
from r2stream.rows.fields import LABELS, Fields, Rows
from r2stream.rows.first_look import FirstLook


class Judge:
    def __init__(self, engine: Engine, fields: Fields, *, is_timed: bool) -> None:
        self._engine, self._fields, settings = engine, fields, engine.settings
        self._unsegmented = engine.unsegmented_fields(fields.side, is_timed=is_timed)
        # All that it takes to tell rows' times.
        self._timed = engine.unsegmented_fields(fields.side, is_timed=is_timed, with_ids=False)
        self.wanted, self.wanted_for_times = fields.wanted, self._timed.wanted
        # Of labels with no time, or the same time, the last to be read wins.
        self.wants_written_order = fields.side == LABELS
        has_times = bool(settings.label_time if fields.side == LABELS else settings.time)
        self.last_row_wins = fields.side == LABELS and not has_times
        self.expires_rows = has_times and engine.axis.is_time and bool(settings.max_delay)
        self.prunes_panes = bool(settings.retain) and fields.side != LABELS and has_times

    @property
    def reached_us(self) -> int:
        """The latest time among the rows that have been counted."""
        return self._engine.progress[self._fields.side].furthest_us

    def prepare(self, batch: Batch) -> Prepared:
        return self._engine.prepare(self._fields, batch, may_overflow=True)

    def rows(self, batch: Batch) -> Rows:
        """For a look at rows that are not being counted."""
        return self._unsegmented.pick(batch)

    def times(self, batch: Batch) -> Ints | None:
        return self._timed.pick(batch).times

    def check_fields(self, prepared: Prepared) -> None:
        """Raises if the first records of a file are many, and none has the fields."""
        if prepared.rows.absent:
            FirstLook(self._fields, resumed=False).see(prepared.rows, prepared.rows.rejected, continuous=True)
