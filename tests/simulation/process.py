"""One life of a job on a state file, wired as `r2stream run` wires it. A restart is another call."""

from contextlib import closing, nullcontext

from r2stream.run.delivery import ToSinks
from r2stream.run.job import Job
from r2stream.settings import Settings
from tests.simulation.crashes import FusedDatabase


def turns(state, clock, settings, sources, labels=(), *, sinks=(), until_us, watch=nullcontext):
    """Yields the job after each turn, and stops it in good order after the first at or past `until_us`.

    `watch` is given the job, and returns a context such as `job.watching(...)`. For downtime, move `clock.true_us`
    between two calls. For a crash, light `clock.fuse`, catch `Crash`, and mend it.
    """
    with closing(FusedDatabase(state, clock.fuse)) as database:
        job = Job(Settings.of(**settings), database, browsable=True, clock=clock)
        with watch(job), job.feeds(sources, labels) as feeds:
            for _ in job.run(feeds, ToSinks(sinks)):
                yield job
                if clock.true_us >= until_us:
                    feeds.stop()


def run(*args, **options):
    """The same, for when only the end matters. Returns the job, whose state file is closed."""
    *_, job = turns(*args, **options)
    return job
