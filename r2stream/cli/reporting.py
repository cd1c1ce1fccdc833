"""What a run tells people beside its results: progress, rejects and a summary."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import msgspec

from r2stream.engine.core import Engine
from r2stream.rows.fields import LABELS, PREDICTIONS, ROWS
from r2stream.rows.rejects import MEANINGS, Rejected, rejected_counts
from r2stream.run.pump import Pump

_OUTCOMES = {
    ROWS: ("counted",),
    PREDICTIONS: ("paired", "waiting", "expired", "duplicates"),
    LABELS: ("matched", "waiting", "orphans", "duplicates", "corrections"),
}


class RejectsFile:
    """Flushed before each commit, so a crash may repeat a line but never loses one."""

    def __init__(self, path: Path | None, *, append: bool) -> None:
        self._file = path.open("ab" if append else "wb") if path else None

    def write(self, rejected: list[Rejected]) -> None:
        if self._file:
            numbered = (
                pair
                for each in rejected
                for pair in zip(each.records.tolist(), each.spell_out(), strict=True)
            )
            self._file.write(
                msgspec.json.Encoder().encode_lines([reject._asdict() for _, reject in sorted(numbered)])
            )

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()


@contextmanager
def progress_bar(pump: Pump) -> Iterator[Callable[[], None]]:
    """On a terminal. Yields the function that takes it away."""
    if not sys.stderr.isatty() or pump.continuous:
        yield lambda: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    most = [0]

    def draw() -> Any:
        most[0] = max(most[0], left := pump.backlog)
        line = Table.grid(padding=(0, 2))
        line.add_row(ProgressBar(most[0] or None, most[0] - left, width=30), f"{pump.records:,} records")
        return line

    with Live(
        console=Console(stderr=True), transient=True, redirect_stdout=False, get_renderable=draw
    ) as live:
        yield live.stop


def summary(engine: Engine, before: Counter[str], rejects: Path | None) -> str:
    """Of this run. A join's outcomes are the state's totals, since a run also settles earlier rows."""
    counts, lines = engine.tally.counts, []
    new = counts - before
    rejected = rejected_counts(new)
    for side in engine.sides:
        totals = counts if engine.join else new
        outcomes = ", ".join(
            f"{totals[f'{side}.{name}']:,} {name}"
            for name in _OUTCOMES[side]
            if totals[f"{side}.{name}"] or name == _OUTCOMES[side][0]
        )
        skipped = sum(count for own, _, count in rejected if own == side)
        scope = "; in all, " if engine.join and before[f"{side}.read"] else ": "
        lines.append(
            f"{new[f'{side}.read']:,} {side} read{scope}{outcomes}"
            + (f", {skipped:,} skipped" if skipped else "")
        )
        for _, cause, count in (entry for entry in rejected if entry[0] == side):
            place = engine.tally.examples[f"{side}.rejected.{cause}"][0][0]
            lines.append(f"  {count:,} {cause}: {MEANINGS[cause]} (as at {place})")
    if rejected:
        lines.append(
            f"They are in {rejects}" if rejects else "Add --rejects FILE to keep the skipped records"
        )
    return "\n".join(lines)
