"""Every window of a finite table."""

from typing import Any

import pyarrow as pa

from r2stream.errors import python_errors
from r2stream.io.batch import Spelling
from r2stream.rows.counts import ROWS
from r2stream.rows.rejects import warn_of_unplaced
from r2stream.run.job import Job
from r2stream.settings import TABLE_SETTINGS, Names, Settings, lists_settings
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
        job = Job(Settings.of(time=time, window=window, step=step, by=by, **settings))
        fields = job.reducer.fields(ROWS)
        for prepared in job.reducer.prepare_table(fields, data, Spelling(), may_overflow=False):
            job.count(prepared)
    warn_of_unplaced(job.checkpoint.counts)
    return job.results(typed=True).whole_table(job.engine.every_window())
