"""What a commit means for a table of labels, which can be corrected and taken back."""

import numpy as np
from msgspec.structs import replace

from r2stream.io import Reader
from r2stream_connectors.delta.account import Account
from r2stream_connectors.delta.changes import ROW, Looker, Records, is_usable
from r2stream_connectors.delta.prints import Prints
from r2stream_connectors.delta.table import Commit, Step


def _rows_of(looker: Looker, version: int, ids: Prints | None = None) -> np.ndarray:
    """The table's labels of these ids, or all. It is scanned for them."""
    files = looker.table.files_at(version) if ids is None or len(ids) else []
    parts = (rows[is_usable(rows)] for rows in looker.rows_in_parts(Records(files)))
    own = (rows if ids is None else rows[np.isin(rows["id"], ids)] for rows in parts)
    return np.concatenate([np.empty(0, ROW), *own], dtype=ROW)


def _repeated(ids: Prints) -> Prints:
    distinct, counts = np.unique(ids, return_counts=True)
    return distinct[counts > 1]


def has_rival_labels(looker: Looker, version: int) -> bool:
    """Whether an id has several values."""
    pairs = np.unique(_rows_of(looker, version)[["id", "y"]])
    return len(_repeated(pairs["id"])) > 0


def label_steps(
    looker: Looker, commit: Commit, version: int, reader: Reader, account: Account
) -> tuple[list[Step], Account]:
    """An update corrects its id's label, and a delete withdraws it. An id that has other rows is read afresh.

    Labels stay if they go by retention, or as from a table that holds only the latest. The account has those.
    """
    gone, come = looker.difference(commit)
    old, new = (rows[is_usable(rows)] for rows in (looker.rows(gone), looker.rows(come)))
    is_updated = np.isin(old["id"], new["id"])
    deleted, dropped = old["id"][~is_updated], np.frombuffer(account.dropped_ids, "<u8")
    if reader.keeps_dropped_labels:
        deleted = deleted[:0]
    elif len(deleted) and not reader.withdraws_dropped_labels:
        if commit.is_retention:
            account, deleted = replace(account, retired_rows=account.retired_rows + len(deleted)), deleted[:0]
        elif commit.overwrites or not looker.table.files_at(version):
            dropped, deleted = np.union1d(dropped, deleted), deleted[:0]
    dropped = dropped[~np.isin(dropped, new["id"])]
    # Where labels have times, the one that was updated need not be its id's newest.
    timed = old["id"][is_updated & (not reader.last_row_wins)]
    staying = _rows_of(looker, version, np.union1d(deleted, timed))
    afresh = np.union1d(deleted, _repeated(staying["id"]))
    # A record with a list is withdrawn whole.
    records = old["record"][np.isin(old["id"], afresh)]
    withdrawn = np.unique(old["id"][np.isin(old["record"], records)])
    if len(np.setdiff1d(withdrawn, afresh)):
        staying = _rows_of(looker, version, withdrawn)
    again = new["record"][np.isin(new["id"], withdrawn)]
    updated = np.setdiff1d(new["record"][np.isin(new["id"], old["id"])], again)
    steps = [
        *gone.only(records).steps(are_changes=True, are_deleted=True),
        *come.only(updated).steps(are_changes=True),
        *come.without(np.concatenate((updated, again))).steps(),
    ]
    if len(withdrawn):
        files = looker.table.files_at(version)
        steps += Records(files).only(staying["record"][np.isin(staying["id"], withdrawn)]).steps()
    return steps, replace(account, dropped_ids=dropped.astype("<u8").tobytes())
