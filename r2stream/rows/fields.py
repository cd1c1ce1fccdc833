"""From a batch of records to rows of numbers: picking fields, filtering, and unnesting lists."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from r2stream.errors import InputError, TooManySegments
from r2stream.io.batch import RECORD_KEY, RECORD_TIME, Batch, Wanted
from r2stream.jit import Bytes, Codes, Floats, Ints
from r2stream.rows.counts import LABELS, PREDICTIONS
from r2stream.rows.lists import Lists, check_lists_are_rows
from r2stream.rows.paths import Use, column_at, member_chains, time_column_at, time_parts, top_level_names
from r2stream.rows.rejects import TOO_MANY_SEGMENTS, Rejected
from r2stream.rows.segments import NO_ROOM, NOT_TEXT, Segments
from r2stream.rows.selection import Key, Selection
from r2stream.rows.withdrawals import ERASING, TIMED, TOMBSTONE, WITHDRAWAL, Withdrawals
from r2stream.settings import OUTPUT, Settings
from r2stream.stats.summarize import skipped_rows
from r2stream.stats.values import CAUSES, NO_VALUES, UNWEIGHTED, Values
from r2stream.text.buffers import Mask, is_text, joined, text_array, to_arrow, valid_of, values_of
from r2stream.text.conditions import by_field, matches
from r2stream.text.ids import Ids, lacks_id, read_ids
from r2stream.text.names import fold
from r2stream.text.numbers import find_decimal_mark, to_floats
from r2stream.text.options import flag
from r2stream.text.times import MAX_TIME_US, NO_TIME, TimeReader, all_in_range

_LIKELY_WORDS = {
    "y_true": ("actual", "true", "truth", "label", "target", "observed", "outcome", "real"),
    "y_pred": ("pred", "forecast", "hat", "estimate", "output", "score"),
    "baseline": ("base", "naive", "last", "previous", "champion"),
    "time": ("time", "date", "ts", "_at", "unnamed", "index"),
    "id": ("id", "key"),
}
_OUTPUT = Key(OUTPUT, "output")


@dataclass
class Rows:
    """What one batch gave. Predictions have no `y` of their own, and labels no `p`: there the two are one."""

    batch: Batch
    values: Values
    segments: Codes
    times: Ints | None
    # The record that each row came from; None if row i is record i.
    records: Ints | None
    rejected: list[Rejected]
    # Rows, and undecodable records, that `where` did not rule out.
    selected: int
    ids: Ids | None = None
    # Fields that no record of this batch has.
    absent: frozenset[str] = frozenset()
    # The types that the segment fields came in.
    types: dict[str, pa.DataType] = field(default_factory=dict)
    # Of labels: each row's kind of withdrawal or 0, if there are any. Such a row's value means nothing.
    withdrawals: Bytes | None = None
    # The fields of --label-delete that no label has had.
    absent_to_delete: frozenset[str] = frozenset()
    # Whether these records' keys are something other than their ids.
    has_other_keys: bool = False
    # Whether they are changes to a table, of which the last stands.
    are_changes: bool = False
    # The values of each predictor after the first, whose values and segments the above are.
    later: Sequence[Floats] = ()

    def by_predictor(self, segments: Segments) -> list[Rows]:
        if not self.later:
            return [self]
        each = zip(
            (self.segments, *segments.of_later_predictors(self.segments)),
            (self.values.p, *self.later),
            strict=True,
        )
        return [replace(self, later=(), segments=own, values=self.values._replace(p=p)) for own, p in each]

    @property
    def times_or_zero(self) -> Ints:
        return np.zeros(self.values.size, np.int64) if self.times is None else self.times

    def records_of(self, rows: Ints) -> Ints:
        return rows if self.records is None else self.records[rows]

    def only(self, keep: Mask) -> Rows:
        """The result shares this one's list of rejects."""
        return self if keep.all() else self.take(keep.nonzero()[0])

    def take(self, rows: Ints) -> Rows:
        times = None if self.times is None else self.times[rows]
        taken = replace(self, values=self.values.take(rows), segments=self.segments[rows], times=times)
        taken.records = self.records_of(rows)
        taken.ids = self.ids and self.ids.take(rows)
        taken.withdrawals = None if self.withdrawals is None else self.withdrawals[rows]
        taken.later = [p[rows] for p in self.later]
        return taken

    def places(self, rows: Ints) -> pa.Array:
        """As notes."""
        if self.ids:
            return joined(b"id ", self.ids.spelt(rows))
        return self.batch.places(self.records_of(rows))


class Fields:
    """The fields of one side: whole rows, predictions, or labels."""

    def __init__(self, settings: Settings, side: str, segments: Segments, *, is_timed: bool = False) -> None:
        """With `is_timed`, labels that name no time take their record's."""
        self.side, self._settings, self._segments = side, settings, segments
        labels = side == LABELS
        self._y = Key(settings.y_pred[0] if side == PREDICTIONS else settings.y_true, "number")
        self._p = Key(settings.y_true if labels else settings.y_pred[0], "number")
        self._later = [Key(path, "number") for path in settings.y_pred[1:] if not labels]
        self._baseline = (
            Key(settings.baseline_column, "number") if settings.baseline_column and not labels else None
        )
        peers = [*self._later, *filter(None, [self._baseline])]
        # A stream may lack these for long, as it does a challenger that starts later.
        self._optional = {key.path for key in peers} - {self._y.path, self._p.path}
        self._weight = Key(settings.weight, "number") if settings.weight and not labels else None
        time = (settings.label_time or (RECORD_TIME if is_timed else None)) if labels else settings.time
        self._time = Key(time, "time") if time else None
        self._outputs = settings.output_names
        by = () if labels else settings.by[:-1] if settings.predictors else settings.by
        self._by = [_OUTPUT if self._outputs and path == OUTPUT else Key(path) for path in by]
        self._ids = [Key(path) for path in (settings.label_id if labels else settings.id)]
        prefix = "label_" if labels else ""
        self._where = by_field(getattr(settings, f"{prefix}where") + getattr(settings, f"also_{prefix}where"))
        self._withdrawals = Withdrawals(settings, self._ids, has_keys=is_timed) if labels else None
        settings_by_key = [
            *((Key(path), prefix + "where") for path in self._where),
            *((key, "by") for key in self._by if key != _OUTPUT),
            *((key, prefix + "id") for key in self._ids),
            (self._baseline, "baseline"),
            *((key, "y_pred") for key in self._later),
            (self._weight, "weight"),
            (self._time, prefix + "time"),
            (self._p, "y_true" if labels else "y_pred"),
            (self._y, "y_pred" if side == PREDICTIONS else "y_true"),
        ]
        self._keys = list(dict.fromkeys(key for key, _ in reversed(settings_by_key) if key))
        self.settings_by_path = {key.path: setting for key, setting in reversed(settings_by_key) if key}
        paths = [*self.settings_by_path, *(self._withdrawals.paths if self._withdrawals else ())]
        names = dict.fromkeys(name for path in paths for name in self.top_level_names(path))
        members = member_chains([*paths, *time_parts(time or "")])
        self.wanted = Wanted(tuple(names), tuple(key.path for key in self._by if key != _OUTPUT), members)
        self._lists = Lists([self._p, self._y], self._ids, len(self._outputs), peers)
        time_format = None if time == RECORD_TIME else settings.time_format
        self._time_reader = TimeReader(settings.timezone, time_format)
        self._lenient_time_reader = TimeReader(settings.timezone, time_format, may_stop=False)

    @property
    def used_paths(self) -> list[str]:
        """With their alternatives and parts. A field that only filters may still vary."""
        paths = [path for path, setting in self.settings_by_path.items() if setting != "where"]
        return [each for path in paths for each in (path, *path.split("|"), *time_parts(path))]

    def recall_delete_fields(self, paths: Sequence[str]) -> None:
        """Labels of an earlier run had these."""
        if self._withdrawals:
            self._withdrawals.seen.update(paths)

    def top_level_names(self, path: str) -> list[str]:
        """The fields of a record in which `path` may start."""
        parts = time_parts(path) if self._time and path == self._time.path else []
        return [name for each in (path, *parts) for name in top_level_names(each)]

    def missing(self, path: str, origin: str, names: list[str]) -> InputError:
        setting = self.settings_by_path[path]
        if path == RECORD_TIME:
            need = "it needs --time to name the field that holds each row's time"
            return InputError(f"{origin} is no topic, so {need}")
        names = [" ".join(name.splitlines()) for name in names]
        others = [name for name in names if name not in self.settings_by_path]
        words = _LIKELY_WORDS.get(setting.removeprefix("label_"), ())
        likely = [name for word in words for name in others if word in fold(name)]
        likely = likely or difflib.get_close_matches(path, others, 1)
        choice = likely[0] if likely else "FIELD"
        choice = f'"{choice}"' if " " in choice else choice
        found = ", ".join(names[:40]) + (", …" if len(names) > 40 else "") if names else "no fields"
        return InputError(f'no field "{path}" in {origin}; it has: {found}. Try {flag(setting)} {choice}')

    def pick(self, batch: Batch, *, may_overflow: bool = False) -> Rows:
        """Safe on any thread. Changes nothing but the list of segment names, and the batch's spelling.

        With `may_overflow`, rows of segments past the limit are rejected, and are no error.
        """
        try:
            chosen, rows = self._pick(batch, may_overflow)
        except (InputError, pa.ArrowException) as error:
            if batch.spelling.may_stop or isinstance(error, TooManySegments):
                raise
            # The records of a batch share their types, so the fault is in every one of them.
            return self._all_rejected(batch, str(error))
        if not self._settings.outputs:
            check_lists_are_rows(chosen, rows.values.y, self._y.path)
        return rows

    def _all_rejected(self, batch: Batch, reason: str) -> Rows:
        nothing = {name: pa.nulls(0) for name in self.wanted.names}
        rows = self._pick(replace(batch, size=0, columns=nothing, faults={}))[1]
        explained = replace(batch, raw=lambda record: f"{reason}: {batch.raw(record)}")
        rejected = [Rejected("wrong_type", explained, np.arange(batch.size))]
        rows.absent = frozenset(self.settings_by_path)
        return replace(
            rows, batch=batch, records=np.empty(0, np.int64), rejected=rejected, selected=batch.size
        )

    def _pick(self, batch: Batch, may_overflow: bool = False) -> tuple[Selection, Rows]:
        # The mark of a CSV may be settled only by these very rows.
        numbers = Use(is_number=True, fixed_points=self._settings.decimal == "," or batch.spelling.is_local)
        columns, absent, lacking = {}, set(), []
        for key in self._keys:
            if key.kind == "time":
                column = time_column_at(batch, key.path)
            else:
                column = column_at(batch, key.path, numbers if key.kind == "number" else Use())
            if column is None and batch.has_schema:
                lacking.append(key)
            if column is None or (column.null_count == batch.size and not batch.has_schema):
                absent.add(key.path)
            columns[key] = pa.nulls(batch.size) if column is None else column
        chosen = Selection(batch, columns)
        unmarked = self._withdrawals.mark(chosen, self._y) if self._withdrawals else set()
        if WITHDRAWAL in columns and values_of(columns[WITHDRAWAL], np.uint8).all():
            lacking = [key for key in lacking if key in self._ids]
        if lacking:
            raise self.missing(lacking[0].path, batch.origin, batch.names())
        self._filter(chosen)
        places = self._lists.spread(chosen, numbers)
        if self._outputs and places is not None:
            codes = to_arrow((places % len(self._outputs)).astype(np.int32))
            chosen.columns[_OUTPUT] = pa.DictionaryArray.from_arrays(codes, text_array(self._outputs))
        selected = chosen.size + sum(len(rejected.records) for rejected in chosen.rejected)
        for key in self._ids:
            is_nameless = lacks_id(chosen.columns[key], key.path)
            if WITHDRAWAL in chosen.columns:
                is_tombstone = values_of(chosen.columns[WITHDRAWAL], np.uint8) == TOMBSTONE
                is_nameless = is_nameless[chosen.reject("tombstone", is_nameless & is_tombstone)]
            chosen.reject("no_id", is_nameless)
        times = self._read_times(chosen)
        numbers_by_key = self._read_numbers(chosen)
        values = self._values(numbers_by_key)
        by = {key.path: self._segments.named(chosen.columns[key], key.path) for key in self._by}
        ids = None
        if self._ids:
            id_columns = {key.path: chosen.columns[key] for key in self._ids}
            ids = read_ids(id_columns, chosen.positions, self._settings.timezone)
        # Last, so that rows that are refused use up no segments.
        segments = self._segments.encode(list(by.values()), chosen.size, may_overflow=may_overflow)
        rows = Rows(batch, values, segments, times, chosen.records, chosen.rejected, selected, ids)
        rows.later = [numbers_by_key[key] for key in self._later]
        rows.absent, rows.absent_to_delete = frozenset(absent - self._optional), frozenset(unmarked)
        if WITHDRAWAL in chosen.columns:
            rows.withdrawals = values_of(chosen.columns[WITHDRAWAL], np.uint8)
            y = np.where(rows.withdrawals, 0.0, values.y)
            rows.values = Values(y, y)
        if self._withdrawals and ids:
            rows.has_other_keys = self._withdrawals.has_other_keys(chosen, ids)
            rows.are_changes = self._withdrawals.are_changes(batch)
        rows.types = {path: column.type for path, column in by.items()}
        if (self._by or self._later) and chosen.size and segments.min() < 0:
            if batch.spelling.is_local and NOT_TEXT in segments:
                place = batch.place(int(chosen.records_of(np.flatnonzero(segments == NOT_TEXT))[0]))
                advice = "Try --encoding cp1252"
                raise InputError(f"a --by value at {place} is not UTF-8, or is too long. {advice}")
            rows = rows.only(chosen.reject("bad_segment", segments == NOT_TEXT))
            rows = rows.only(chosen.reject(TOO_MANY_SEGMENTS, rows.segments == NO_ROOM))
        rows.selected += len(self._later) * rows.values.size
        return chosen, rows

    def _filter(self, chosen: Selection) -> None:
        batch = chosen.batch
        if not batch.faults and not self._where:
            return
        keep, kinds = np.ones(batch.size, np.bool_), chosen.columns.get(WITHDRAWAL)
        for cause, records in batch.faults.items():
            if cause == "tombstone" and kinds is not None:
                continue
            chosen.rejected.append(Rejected(cause, batch, records))
            keep[records] = False
        for path, condition in self._where.items():
            is_met = matches(column := chosen.columns[Key(path)], path, condition)
            if self._withdrawals and kinds is not None:  # A delete need not have what a label has.
                is_waived = ~valid_of(column) | (path in self._withdrawals.paths and path != RECORD_KEY)
                is_met |= is_waived & (values_of(kinds, np.uint8) != 0)
            keep &= is_met
        if not keep.all():
            chosen.take(keep.nonzero()[0])

    def _read_times(self, chosen: Selection) -> Ints | None:
        if self._time is None:
            return None
        spelling, name = chosen.batch.spelling, f'"{self._time.path}" of {chosen.batch.origin}'
        column = chosen.columns[self._time] if chosen.size else pa.nulls(0)
        reader = self._time_reader if spelling.may_stop else self._lenient_time_reader
        times = reader.read(column, name, spelling.settled)
        if WITHDRAWAL in chosen.columns:
            kinds = values_of(chosen.columns[WITHDRAWAL], np.uint8)
            kinds = np.where((kinds == TIMED) & (times == NO_TIME), ERASING, kinds).astype(np.uint8)
            chosen.columns[WITHDRAWAL] = to_arrow(kinds)
            times = np.where(
                kinds > TIMED, MAX_TIME_US, times
            )  # Which neither moves time on nor holds it back.
        if not all_in_range(times):
            times = times[chosen.reject("bad_time", times == NO_TIME)]
        return times

    def _read_numbers(self, chosen: Selection) -> dict[Key, Floats]:
        spelling = chosen.batch.spelling
        columns = {key: chosen.columns[key] for key in self._keys if key.kind == "number"}
        decimal = spelling.settled.get("decimal")
        if spelling.is_local and not decimal:
            decimal = find_decimal_mark(
                [column for column in columns.values() if is_text(column.type)],
                chosen.batch.origin,
                point_is_likely=spelling.point_is_likely,
                given=self._settings.decimal,
                is_comma_separated=spelling.is_comma_separated,
            )
            if decimal:
                decimal = spelling.settled.setdefault("decimal", decimal)
        decimal = decimal or self._settings.decimal
        return {key: to_floats(column, f'"{key.path}"', decimal) for key, column in columns.items()}

    def _values(self, numbers: dict[Key, Floats]) -> Values:
        """Of the first predictor. It transforms those in `numbers` in place."""
        weights = numbers[self._weight] if self._weight else UNWEIGHTED
        if transform := self._settings.transform:
            scored = filter(None, (self._y, self._p, self._baseline, *self._later))
            numbers |= {key: _transformed(numbers[key], transform) for key in set(scored)}
        baselines = numbers[self._baseline] if self._baseline else NO_VALUES
        return Values(numbers[self._y], numbers[self._p], weights, b=baselines)


@np.errstate(all="ignore")
def _transformed(values: Floats, transform: str) -> Floats:
    """A value that has no logarithm becomes NaN, and a null stays one."""
    logs: Floats = getattr(np, transform)(values)
    return (
        logs
        if np.isfinite(logs.sum())
        else np.where(np.isnan(values), values, np.where(logs == -np.inf, np.nan, logs))
    )


def unusable(rows: Rows) -> tuple[Ints, list[Rejected]]:
    """The rows whose values add nothing, and the same by cause."""
    skipped, causes = skipped_rows(rows.values)
    found = np.unique(causes).tolist() if len(causes) else []
    records = (rows.records_of(skipped[causes == cause]) for cause in found)
    return skipped, [
        Rejected(CAUSES[cause], rows.batch, own) for cause, own in zip(found, records, strict=True)
    ]
