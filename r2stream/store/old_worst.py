"""The table `worst` of format 1, which has three rows of each pane, as samples."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from r2stream.rows.sample import SAMPLED, Kind, Sample
from r2stream.store.database import SAMPLE_SCHEMA, Database
from r2stream.store.sample_table import SampleTable
from r2stream.text.buffers import binary_array

_SLICE_ROWS = 50_000


def has_old_worst(database: Database) -> bool:
    return database.fetch("SELECT 1 FROM sqlite_schema WHERE name = 'worst'", ()) is not None


def old_worst(database: Database, low: int, high: int) -> Iterator[tuple[int, Sample]]:
    """A slice at a time, each with its origin."""
    query = "SELECT origin, place, pane, y_true, y_pred, segment FROM worst WHERE pane >= ? AND pane < ?"
    cursor = database.sql.execute(query, (low, high))
    while found := cursor.fetchmany(_SLICE_ROWS):
        for origin, own in groupby(sorted(found), lambda row: row[0]):
            _, places, *columns = zip(*own, strict=True)
            rows = np.zeros(len(places), SAMPLED)
            rows["pane"], rows["y"], rows["p"], rows["segment"] = columns
            rows["w"], rows["cell"] = 1.0, rows["segment"]
            yield origin, Sample(Kind.LARGEST, rows, binary_array(places))


def upgrade_worst(database: Database, low: int, high: int) -> None:
    """Inside a transaction."""
    for statement in SAMPLE_SCHEMA:
        database.sql.execute(statement)
    for origin, sample in old_worst(database, low, high):
        SampleTable(database).add(sample, origin)
    database.sql.execute("DROP TABLE worst")
