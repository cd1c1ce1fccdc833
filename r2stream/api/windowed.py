"""Every window of a finite table."""

import warnings
from typing import Any

import pyarrow as pa

from r2stream.engine.core import Engine
from r2stream.errors import in_python_terms, python_errors
from r2stream.io.batch import Spelling
from r2stream.rows.fields import ROWS
from r2stream.rows.rejects import MEANINGS, rejected_counts
from r2stream.settings import TABLE_SETTINGS, Names, Settings, lists_settings
from r2stream.stats.state import CAUSES
from r2stream.text.durations import Length
from r2stream.text.options import check_names


@lists_settings(TABLE_SETTINGS)
def windowed_r2(
    data: Any,
    time: str | None = None,
    window: Length | None = None,
    step: Length | None = None,
    by: Names = None,
    **settings: Any,
) -> pa.Table:
    """A row for each segment and window of `data`, which is anything with Arrow's stream or array interface.

    >>> rows = {"ts": [0, 20, 40, 70, 90], "y_true": [1, 2, 4, 1, 3], "y_pred": [1, 2, 3, 1, 3]}
    >>> windowed_r2(rows, time="ts", window="1m", time_format="s").select(["n", "r2"]).to_pylist()
    [{'n': 3, 'r2': 0.7857142857142857}, {'n': 2, 'r2': 1.0}]
    """
    check_names(settings, TABLE_SETTINGS)
    with python_errors():
        engine = Engine(Settings.of(time=time, window=window, step=step, by=by, **settings), None)
        for prepared in engine.prepare_table(engine.fields(ROWS), data, Spelling()):
            engine.apply(prepared, now_us=0)
    warn_of_unplaced(engine.tally.counts)
    return engine.results(typed=True).whole_table(engine.every_window())


def warn_of_unplaced(counts: dict[str, int]) -> None:
    """A row that belongs to no window cannot show in any window's `skipped`."""
    for _, cause, count in rejected_counts(counts):
        if cause not in CAUSES:
            warnings.warn(
                f"{count:,} rows are in no window: {in_python_terms(MEANINGS[cause])}", stacklevel=3
            )
