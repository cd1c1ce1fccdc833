"""What a run tells people beside its results: progress, and a summary."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from r2stream.rows.counts import OUTCOMES, Counts, rejected_name
from r2stream.rows.rejects import MEANINGS
from r2stream.run.feeds import Feeds
from r2stream.run.job import Job


@contextmanager
def progress_bar(job: Job, feeds: Feeds) -> Iterator[Callable[[], None]]:
    """On a terminal. Yields the function that takes it away."""
    if not sys.stderr.isatty() or feeds.inflow().continuous:
        yield lambda: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    most = dict.fromkeys(feeds, 0)

    def draw() -> Any:
        most.update({feed: max(most[feed], feed.unread) for feed in feeds})
        done = [1 - feed.unread / unread for feed, unread in most.items() if unread]
        line = Table.grid(padding=(0, 2))
        line.add_row(ProgressBar(len(done) or None, sum(done), width=30), f"{job.records:,} records")
        return line

    console = Console(stderr=True)
    with Live(console=console, transient=True, redirect_stdout=False, get_renderable=draw) as live:
        yield live.stop


def summary(job: Job, before: Counts, rejects: Path | None) -> str:
    """Of this run. A join's outcomes are the state's totals, since a run also settles earlier rows."""
    counts, lines = job.checkpoint.counts, []
    new = counts - before
    rejected = new.rejected()
    for side in job.reducer.sides:
        totals = {name: getattr((counts if job.settings.id else new)[side], name) for name in OUTCOMES[side]}
        totals["skipped"] = sum(new[side].rejected.values())
        shown = [name for name, count in totals.items() if count or name == OUTCOMES[side][0]]
        outcomes = ", ".join(f"{totals[name]:,} {name}" for name in shown)
        scope = "; in all, " if job.settings.id and before[side].read else ": "
        lines.append(f"{new[side].read:,} {side} read{scope}{outcomes}")
        for _, cause, count in (entry for entry in rejected if entry[0] == side):
            place = job.checkpoint.examples[rejected_name(side, cause)][0][0]
            lines.append(f"  {count:,} {cause}: {MEANINGS[cause]} (as at {place})")
    if rejected:
        advice = "Add --rejects FILE to keep the skipped records"
        lines.append(f"They are in {rejects}" if rejects else advice)
    return "\n".join(lines)
