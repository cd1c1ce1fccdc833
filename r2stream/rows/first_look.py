"""Catching wrong field names in the first records."""

from r2stream.errors import InputError, log
from r2stream.rows.fields import Fields, Rows
from r2stream.rows.rejects import MEANINGS, Rejected

# A stream may open with stray records. This many without a usable one is no accident.
PATIENCE_RECORDS = 1000


def _messages_in(rows: Rows) -> int:
    """On a topic, one message may hold any number of rows, and must not use up the patience alone."""
    batch = rows.batch
    if batch.spelling.may_stop or not rows.selected:
        return rows.selected
    sample = range(0, batch.size, max(batch.size // PATIENCE_RECORDS, 1))
    return min(rows.selected, len(set(map(batch.place, sample))))


class FirstLook:
    def __init__(self, fields: Fields, *, resumed: bool) -> None:
        self._fields = fields
        self.is_settled = resumed
        self._absent = list(fields.settings_by_path)
        self._names: dict[str, None] = {}
        self._origin = ""
        self._records = self._selected = self._usable = 0
        self._messages = 0
        self._reason = ""
        self._warned = False

    @property
    def is_in_doubt(self) -> bool:
        return not self.is_settled and self._records > 0

    def see(
        self, rows: Rows, rejected: list[Rejected], *, continuous: bool, is_patient: bool = False
    ) -> None:
        """A run that `is_patient` has alerts to say what is wrong, and never stops for it."""
        if self.is_settled:
            return
        self._records += rows.batch.size
        self._selected += rows.selected
        self._usable += rows.selected - sum(len(each.records) for each in rejected)
        self._absent = [path for path in self._absent if path in rows.absent]
        self._origin = rows.batch.origin
        if self._absent:
            self._names.update(dict.fromkeys(rows.batch.names()))
            self._absent = [path for path in self._absent if path not in self._names]
        if rejected and not self._reason:
            example = next(max(rejected, key=lambda each: len(each.records)).spell_out(1))
            self._reason = f"At {example.place}, {MEANINGS[example.cause]}: {example.record[:200]}"
            self._names.update(dict.fromkeys(rows.batch.names()))
        # With the right fields, a model that emits only NaN is news to report, not a reason to stop.
        self.is_settled = not self._absent and (self._usable > 0 or (continuous and rows.values.size > 0))
        if self.is_in_doubt and continuous:
            self._messages += _messages_in(rows)
            if self._messages >= PATIENCE_RECORDS and not is_patient:
                raise self.error()
            if not self._warned:
                self._warned = True
                log.warning("%s (still waiting for a usable record)", self.error())

    def error(self) -> InputError:
        names = list(self._names)
        if self._absent and names:
            return self._fields.missing(self._absent[-1 if not self._selected else 0], self._origin, names)
        if not self._selected:
            return InputError(f"--where matches none of the {self._records:,} records of {self._origin}")
        found = f" Its fields are: {', '.join(names[:40])}." if names else ""
        return InputError(
            f"none of the {self._selected:,} rows of {self._origin} is usable. {self._reason}.{found} "
            "Check --y-true, --y-pred and --time, or see `r2stream peek`"
        )
