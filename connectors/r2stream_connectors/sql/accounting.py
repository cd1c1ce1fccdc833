"""What it means that a row has gone: an update, a deletion, retention, or a doubt that the user must be told of."""

import numpy as np
import pyarrow as pa

from r2stream.io import Ints, Reader, Spelling, batch_of, pick_named
from r2stream.text.durations import HOUR_US
from r2stream_connectors.sql.cursors import KINDS
from r2stream_connectors.sql.ledger import Range
from r2stream_connectors.sql.position import Position
from r2stream_connectors.sql.query import Query
from r2stream_connectors.sql.tail import BLANK, FLAGS, LISTED, Prints

# Retention seldom goes by the cursor itself, so it may leave this share of the rows behind it.
_OLDEST_SHARE = 0.1
_SHORTEST_RETENTION_US = HOUR_US
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_FLAG_BITS = FLAGS.bit_length()
_ODD = 0x1E37_79B9_7F4A_7C15

CHANGED = (
    "rows that were counted have changed, or have gone while others may have taken their place. To count the "
    "table as it stands, use a new state. To make updates corrections, also give the address to --labels, with --id"
)
BACKFILLED = "rows have appeared far below the cursor, and are not counted. To count them, use a new state"
_MOVED = (
    "predictions may count twice, since their time or segment has changed. To count the table as it stands, use "
    "a new state. Such an update is a correction if the query reads one table, in which --id has a unique index"
)
_LIST_GONE = "lists of labels have gone, and still count. To withdraw one, put its row back with a null value"


def key_of(query: Query, reader: Reader) -> list[str]:
    """In a join only --id can serve, and labels need no proof: an id's last row stands."""
    if not reader.keeps_rows:
        return next(query.unique_columns(), [])
    ids = [query.names[index] for index in pick_named(reader.id_names, tuple(query.names)).values()]
    is_unique = not reader.takes_corrections and any({*key} <= {*ids} for key in query.unique_columns())
    return ids if is_unique else []


def _word_of(ids: Ints) -> Ints:
    return (ids[:, 0] * _ODD + ids[:, 1]) * _ODD


def with_ids(rows: Prints, records: pa.RecordBatch, reader: Reader) -> Prints:
    """A label takes the place of one with its id, and a prediction of one with its id, time and segment."""
    batch = batch_of(records, reader.wanted, "", 0, Spelling(may_stop=False))
    batch.are_changes = True
    given, keys, ids = reader.rows(batch), np.full(batch.size, BLANK), np.zeros((batch.size, 2), np.int64)
    if given.ids:
        owners, firsts, counts = np.unique(
            given.records_of(np.arange(given.values.size)), return_index=True, return_counts=True
        )
        ids[owners] = given.ids.prints[firsts].view(np.int64)
        words = _word_of(ids[owners]) + (
            0 if given.times is None or reader.takes_corrections else given.times[firsts]
        )
        is_withdrawal = given.withdrawals is not None and given.withdrawals[firsts] != 0
        keys[owners] = (words ^ words >> 32) << _FLAG_BITS | BLANK * is_withdrawal | LISTED * (counts > 1)
    return rows._replace(keys=keys ^ rows.keys, ids=ids)


def with_times(rows: Prints, records: pa.RecordBatch, reader: Reader) -> Prints:
    """For rows with no key. Retention may go by their time, and an update that moves the cursor mostly keeps it."""
    given = reader.rows(batch_of(records, reader.wanted, "", 0, Spelling(may_stop=False)))
    times = np.zeros(len(rows.keys), np.int64)
    if given.times is not None:
        times[given.records_of(np.arange(given.values.size))] = given.times.clip(min=0)
    return rows._replace(keys=times << _FLAG_BITS)


def retention_end(position: Position, reader: Reader, now_us: int, ranges: list[Range]) -> int:
    """Rows below this cursor are old. `ranges` are what the table has left below the tail."""
    head, kind = position.head, next(each for each in KINDS.values() if each.name == position.head.kind)
    cursors = np.concatenate([[_HIGHEST], *(rows.cursors for rows in position.tail.present_below(_HIGHEST))])
    summed = np.cumsum([0, *(each.rows for each in ranges)])
    lowest = _LOWEST if summed[-1] else int(cursors.min())
    if not reader.takes_corrections and lowest != _HIGHEST:
        # Rows since the last audit may be those that have gone, under a new cursor. A label's id would show that.
        cursors, lowest = cursors[cursors <= (_LOWEST if head.audited is None else head.audited)], _LOWEST
    cursors = np.sort(cursors[cursors < _HIGHEST])
    if (behind := int(_OLDEST_SHARE * (summed[-1] + len(cursors)))) < summed[-1]:
        end = ranges[summed.searchsorted(behind, "right") - 1].end
    else:
        end = int(min(cursors[behind - summed[-1]] + 1, cursors[-1])) if len(cursors) else _LOWEST
    if (recent := kind.present(now_us - _SHORTEST_RETENTION_US)) is not None:
        expired = (now_us - reader.max_delay_us) // kind.step_us if reader.max_delay_us else _LOWEST
        end = max(min(end, recent), expired)
    return max(end, lowest)


def account_for(gone: Prints, position: Position, reader: Reader, now_us: int) -> Ints:
    """Of rows that have just left the tail. Returns the ids whose labels are withdrawn, and notes any doubt."""
    head, tail = position.head, position.tail
    gone = gone.where(gone.keys & BLANK == 0)
    if head.key or not len(gone.keys):  # With a key, an update is known when its new version comes.
        return gone.ids[:0]
    for start in (
        (head.start, None) if reader.keeps_rows else ()
    ):  # Most new versions are among the open rows.
        if not len((gone := gone.where(tail.keys(start).count(gone.keys & ~FLAGS) == 0)).keys):
            return gone.ids
    if reader.takes_corrections and not reader.withdraws_dropped_labels:
        head.lost_labels += len(gone.keys)  # A query cannot tell retention or archiving from a retraction.
        return gone.ids[:0]
    is_old = gone.cursors < retention_end(position, reader, now_us, head.ledger.ranges)
    if reader.takes_corrections:
        gone = gone.where(~is_old)
        head.doubt = _LIST_GONE if (gone.keys & LISTED).any() else head.doubt
        return gone.where(gone.keys & LISTED == 0).ids
    present = Prints.joined(tail.present_below(_HIGHEST))
    is_new = present.cursors > (_LOWEST if head.audited is None else head.audited)
    if reader.keeps_rows:
        ids, others = _word_of(gone.ids), _word_of(present.ids)
        has_rows, has_earlier_rows = (np.isin(ids, each) for each in (others, others[~is_new]))
        head.doubt = _MOVED if (has_rows & ~(is_old & has_earlier_rows)).any() else head.doubt
        return gone.ids[:0]
    times, others = gone.keys >> _FLAG_BITS, present.keys >> _FLAG_BITS
    if len(earlier := others[~is_new & (others != 0)]):
        is_old |= (times != 0) & (times < earlier.min())
    # A time that rows had all along, as they do a date, names none of them.
    has_moved = (times != 0) & np.isin(times, np.setdiff1d(others[is_new], earlier))
    if (has_moved | ~is_old).any():
        head.doubt = CHANGED
    return gone.ids[:0]
