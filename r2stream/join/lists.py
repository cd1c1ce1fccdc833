"""A withdrawal names a record, whose list of labels had an id for each position."""

from dataclasses import replace

import numpy as np

from r2stream.join.kept import Kept
from r2stream.rows.fields import Rows
from r2stream.text.fingerprints import are_among

# Positions are tried this many at first, and twice as many each time that any of them is known.
_FIRST_TRY = 8


def with_whole_lists(rows: Rows, kept: Kept) -> Rows:
    """Each withdrawal is followed by one for every later position that is kept, or is among these rows."""
    assert rows.ids and rows.withdrawals is not None
    open_rows, start, count = rows.withdrawals.nonzero()[0], 1, _FIRST_TRY
    owners, prints = [np.arange(rows.values.size)], [rows.ids.prints]
    while len(open_rows):
        tried_rows, tried = open_rows.repeat(count), np.tile(np.arange(start, start + count), len(open_rows))
        ids = rows.ids.in_lists(tried_rows, tried).prints
        kept.fetch(ids)
        is_known = np.ones(len(ids), np.bool_)
        is_known[kept.table.absent(ids)] = False
        is_known |= are_among(ids, rows.ids.prints)
        owners.append(tried_rows[is_known])
        prints.append(ids[is_known])
        open_rows, start, count = np.unique(owners[-1]), start + count, 2 * count
    order = np.concatenate(owners).argsort(kind="stable")
    whole = rows.take(np.concatenate(owners)[order])
    assert whole.ids
    whole.ids = replace(whole.ids, prints=np.concatenate(prints)[order], as_written=None)
    return whole
