"""Taking back files that a join has read."""

from collections.abc import Sequence
from contextlib import closing

from r2stream.errors import InputError, StateError
from r2stream.io import TakenBack, load_connector
from r2stream.join.pairing import Join
from r2stream.query.history import opened_history
from r2stream.rows.counts import LABELS
from r2stream.rows.delta import Delta
from r2stream.run.job import Job
from r2stream.store.database import Database, StatePath
from r2stream.text.times import format_time

NEWEST = slice(0, 1)


def _find(job: Job, url: str) -> dict[str, list[TakenBack]]:
    """Its versions, by side, since one log may hold both."""
    connector, positions, found = load_connector("source", url), job.engine.positions(), {}
    for side in job.reducer.sides:
        prefix = f"{side}:"
        own = {key.removeprefix(prefix): at for key, at in positions.items() if key.startswith(prefix)}
        if versions := connector.take_back(url, own):
            found[side] = [
                each._replace(positions={prefix + key: at for key, at in each.positions.items()})
                for each in versions
            ]
    return found


def _expired(join: Join, sources: Sequence[int]) -> str | None:
    total, horizon_us = join.sources.total(sources), join.expired_us
    if total.first_us >= horizon_us:
        return None
    span = f"predictions from {format_time(total.first_us)} to {format_time(total.last_us)}"
    which = "all" if total.last_us < horizon_us else f"those before {format_time(horizon_us)}"
    return f"its rows are for {span}, and {which} have expired"


def _forget(job: Job, url: str, state: str, versions: slice, *, partly: bool) -> str:
    join, counts = job.reducer, job.checkpoint.counts
    assert isinstance(join, Join)
    if not (found := _find(job, url)):
        raise InputError(f"{state} has not read {url}")
    if not (chosen := [each for own in found.values() for each in own[versions]]):
        raise InputError(f"{url} has not replaced another file of its name")
    sources = [source for each in chosen for source in each.sources]
    if (expired := _expired(join, sources)) and not partly:
        raise InputError(f"nothing is taken back of {url}: {expired}. Add --partly to take back the rest")
    before = {side: counts[side].forgotten for side in found}
    for taken in chosen:
        job.engine.apply(Delta(positions=dict(taken.positions)))
    # What the newest version of an export only repeated stays with the one before it.
    earlier = [each for each in found.get(LABELS, [])[1:] if versions == NEWEST and each.sources]
    job.take_steps(join.forget(sources, earlier[0].sources[-1] if earlier else 0))
    taken_back = " and ".join(f"{counts[side].forgotten - before[side]:,} {side}" for side in found)
    said = f"{url}: {taken_back} taken back" + (f"; {expired}, and stay" if expired else "")
    older = [each for own in found.values() for each in own[versions.stop or len(own) :]]
    if join.revisions.has_rows_of([source for each in older for source in each.sources]):
        said += ". Rows of its earlier versions still count: --every-version takes those back too"
    elif older and not versions.start:
        said += ". The versions that it replaced are not kept: to go back to one, put that file back"
    return said


def forget_files(state: StatePath, files: Sequence[str], versions: slice, *, partly: bool) -> list[str]:
    """`versions` count from the newest. All are taken back in one transaction, or none. Returns a line for each."""
    with opened_history(state) as history:
        settings = history.settings
        if not settings.id:
            raise StateError(
                f"{state} keeps no rows, so none can be taken back: only a run with --labels does"
            )
    with closing(Database(state, write=True)) as database, database.transaction(write=True):
        job = Job(settings, database, browsable=True)
        said = [_forget(job, url, database.name, versions, partly=partly) for url in files]
        job.commit()
        while job.reducer.has_chores:
            job.commit()
    return said
