"""Putting a job's reducer and engine together, from its settings and whatever its state file holds."""

from r2stream.engine.memory import Engine
from r2stream.engine.stored import StoredEngine
from r2stream.errors import StateError
from r2stream.join.blocks import KeptBlocks
from r2stream.join.pairing import Join
from r2stream.rows.reducer import Reducer
from r2stream.rows.segments import Segments
from r2stream.settings import Settings
from r2stream.store.checkpoint import Checkpoint
from r2stream.store.database import Database


def stored_segments(settings: Settings, checkpoint: Checkpoint, database: Database | None) -> Segments:
    names = database.load_segments() if database and checkpoint.settings else ()
    segments = Segments(settings.by, settings.max_segments, names, checkpoint.segment_renames)
    segments.load_types(checkpoint.segment_types)
    return segments


def open_parts(
    given: Settings, database: Database | None, *, live: bool, browsable: bool
) -> tuple[Reducer, Engine]:
    checkpoint = database.load().to_resume() if database else Checkpoint()
    name = database.name if database else ""
    settings = given.resolved(checkpoint.settings, name, live=live)
    if checkpoint.origins:
        raise StateError(f"{name} is a merge of other state files, so it takes no rows of its own")
    segments, length = stored_segments(settings, checkpoint, database), settings.steps_per_window
    if settings.id:
        blocks = KeptBlocks(*database.load_kept()) if database and database.is_durable else None
        reducer: Reducer = Join(settings, segments, checkpoint.join, blocks, keeps_worst=browsable)
    else:
        reducer = Reducer(settings, segments, checkpoint.reading, keeps_worst=browsable)
    if database is None:
        return reducer, Engine(checkpoint, length)
    checkpoint.settings = settings.stored()
    has_roll_ups = browsable or length > 16
    checkpoint.levels = checkpoint.levels or (reducer.axis.roll_up_levels() if has_roll_ups else [1])
    engine = StoredEngine(checkpoint, length, database)
    engine.apply(reducer.resume(checkpoint.counts))
    return reducer, engine
