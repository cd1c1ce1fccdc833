"""Putting a job's reducer and engine together, from its settings and whatever its state file holds."""

from dataclasses import replace

from r2stream.engine.memory import Engine
from r2stream.engine.stored import StoredEngine
from r2stream.errors import StateError, log
from r2stream.join.pairing import Join
from r2stream.rows.counts import LABELS, OUTCOMES, PREDICTIONS, ROWS, Counts
from r2stream.rows.reducer import Reducer
from r2stream.rows.segments import Segments
from r2stream.settings import FIXED, Settings
from r2stream.store.activity import Activity
from r2stream.store.checkpoint import Checkpoint
from r2stream.store.database import Database
from r2stream.store.kept_table import KeptTable

_OF_LABELS = ("y_true", "label_id", "label_time", "label_where")


def stored_segments(settings: Settings, checkpoint: Checkpoint, database: Database | None) -> Segments:
    names = database.load_segments() if database and checkpoint.settings else ()
    segments = Segments(
        settings.by, settings.max_segments, names, checkpoint.segment_renames, predictors=settings.predictors
    )
    segments.load_types(checkpoint.segment_types)
    return segments


def _misread_sides(stored: Checkpoint, given: Settings, database: Database) -> tuple[str, ...]:
    """Those that never had a usable row, and are now given other fields. A typing error must lose nothing."""
    first, labels = stored.counts[PREDICTIONS if stored.join else ROWS], stored.counts[LABELS]
    if (
        not stored.settings
        or stored.origins
        or stored.spark[0]
        or (first.usable and (labels.usable or not stored.join))
    ):
        return ()
    old = Settings.of(**stored.settings)
    changed = {
        name for name in (*FIXED, *_OF_LABELS, "time_format") if getattr(given, name) != getattr(old, name)
    }
    # Labels that were handed in by calls cannot be read again.
    can_start_again = not labels.usable or database.load_positions()
    if (
        not first.usable
        and (first.read or old.where or labels.usable)
        and changed - {"step"}
        and can_start_again
    ):
        return tuple(OUTCOMES)
    return (LABELS,) if stored.join and not labels.usable and changed & {*_OF_LABELS, "time_format"} else ()


def _without(stored: Checkpoint, sides: tuple[str, ...], given: Settings) -> Checkpoint:
    if sides:
        log.warning("no row was usable with the last run's fields, so it reads them again")
        stored.counts = Counts(
            {name: n for name, n in stored.counts.named().items() if not name.startswith(sides)}
        )
        stored.examples = {name: own for name, own in stored.examples.items() if not name.startswith(sides)}
        stored.settings = (stored.settings or {}) | {name: getattr(given, name) for name in _OF_LABELS}
    return stored.to_resume()


def open_parts(
    given: Settings, database: Database | None, *, live: bool, browsable: bool
) -> tuple[Reducer, Engine]:
    checkpoint = database.load() if database else Checkpoint()
    misread = _misread_sides(checkpoint, given, database) if database else ()
    checkpoint = _without(checkpoint, misread, given)
    name = database.name if database else ""
    settings = given.resolved(checkpoint.settings, name, live=live)
    if checkpoint.origins:
        raise StateError(f"{name} is a merge of other state files, so it takes no rows of its own")
    segments, length = stored_segments(settings, checkpoint, database), settings.steps_per_window
    if settings.id:
        assert database, "a join keeps its rows in one"
        shelf, is_durable = KeptTable(database), database.is_durable
        join = checkpoint.join
        has_own_labels = (
            join.has_own_labels if join and checkpoint.counts[LABELS].read else given.has_own_labels
        )
        reducer: Reducer = Join(
            settings.with_own_labels() if has_own_labels else replace(settings, has_own_labels=False),
            segments,
            join,
            shelf,
            keeps_samples=browsable,
            is_durable=is_durable,
        )
    else:
        reducer = Reducer(settings, segments, checkpoint.reading, keeps_samples=browsable)
        # Panes that are stored may yet be asked for any figure.
        reducer.keeps_order = bool(database or browsable) or settings.has_interval
    if settings.explain_by and not browsable:
        log.warning("--explain-by keeps nothing without --state, --serve or an alert")
    if database is None:
        return reducer, Engine(checkpoint, length)
    checkpoint.settings = settings.stored()
    checkpoint.is_wide = settings.compares
    if settings.explain_by or checkpoint.has_features:
        checkpoint.has_features = True
        database.overwrite_what_is_deleted()
    if settings.axis.in_rows and settings.by:
        checkpoint.activity = checkpoint.activity or Activity()
    has_roll_ups = browsable or length > 16
    checkpoint.levels = checkpoint.levels or (reducer.axis.roll_up_levels() if has_roll_ups else [1])
    engine = StoredEngine(checkpoint, length, database)
    if misread:
        engine.start_again(misread, clears_rows=ROWS in misread)
    return reducer, engine
