"""What a source is told of the run that reads it, and what it may ask."""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

from r2stream.io.batch import Batch, Wanted
from r2stream.jit import Bytes, Floats, Ints
from r2stream.stats.values import Values
from r2stream.text.ids import Ids


class Rows(Protocol):
    """What a batch gave. Predictions have no `y` of their own, and labels no `p`."""

    values: Values
    times: Ints | None
    ids: Ids | None
    # Of labels: not 0 for each that takes one back.
    withdrawals: Bytes | None

    @property
    def later(self) -> Sequence[Floats]:
        """The values of further predictors."""

    @property
    def rejected(self) -> Sequence[object]:
        """Empty if every record that was wanted gave rows."""

    def records_of(self, rows: Ints) -> Ints:
        """Where in the batch they came from."""


class Prepared(Protocol):
    """A batch that is ready to be counted, once a piece brings it."""

    @property
    def rows(self) -> Rows: ...


class Reader(Protocol):
    """Most sources need only `wanted`. The rest is for one that must know what it has read before it moves on."""

    wanted: Wanted
    # All that it takes to tell rows' times.
    wanted_for_times: Wanted
    # Of a join: the paths of --id, and --max-delay if it has one.
    id_names: tuple[str, ...]
    max_delay_us: int | None
    # Of labels with no time, or the same time, the last to be read wins.
    wants_written_order: bool
    last_row_wins: bool
    # Whether rows are kept, and so can be taken back by their batch's `source`; and whether a file may be read
    # again although it has rows of its old version.
    keeps_rows: bool
    takes_corrections: bool
    # Whether labels still count once their source has dropped them. If neither is set, that is judged.
    keeps_dropped_labels: bool
    withdraws_dropped_labels: bool
    # Whether the times of these rows make kept rows expire, or old panes go.
    expires_rows: bool
    prunes_panes: bool
    # The folder of a join's state file.
    home: str | None

    @property
    def reached_us(self) -> int:
        """The latest time among the rows that have been counted."""

    def prepare(self, batch: Batch, /) -> Prepared:
        """For `Piece.prepared`. This and the next two are safe on any thread."""

    def rows(self, batch: Batch, /) -> Rows:
        """For a look at rows that are not being counted."""

    def times(self, batch: Batch, /) -> Ints | None:
        """The usable times in a batch of `wanted_for_times`, or None if rows have no time."""

    def check_fields(self, prepared: Any, /) -> None:
        """Given what `prepare` made of a file's first records, raises if they are many and none has the fields."""


class PlainReader:
    """For a look at records. With no positions and no --follow, a source hands it undecoded pieces."""

    wants_written_order = last_row_wins = expires_rows = prunes_panes = False
    keeps_rows = takes_corrections = keeps_dropped_labels = withdraws_dropped_labels = False
    reached_us = 0
    id_names: tuple[str, ...] = ()
    max_delay_us: int | None = None
    home: str | None = None

    def __init__(self, wanted: Wanted) -> None:
        self.wanted = self.wanted_for_times = wanted

    def _refuse(self, _: Any, /) -> NoReturn:
        raise TypeError("a plain read counts nothing, so its pieces must come with `decode`")

    prepare = rows = times = check_fields = _refuse
