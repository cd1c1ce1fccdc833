"""What the state file remembers of a join, beside its rows."""

from msgspec import field

from r2stream.join.inlets import Inlet
from r2stream.rows.delta import Reading
from r2stream.stats.keys import MAX_PANE
from r2stream.text.times import MAX_TIME_US, NO_TIME

# In place of a window or a --max-delay that was not given.
UNBOUNDED_US = 2 * MAX_TIME_US


class JoinNotes(Reading, kw_only=True):
    # Shared labels are counted once in each tumbling window of this length.
    window_us: int
    delay_us: int
    horizon_us: int = -MAX_TIME_US
    # How far the labels have been read. For untimed labels, when the last ones arrived.
    clock_us: int = NO_TIME
    # Where the first side to speak began, which is as far as a side that never has can be said to be.
    first_us: int = NO_TIME
    # Whether any label has been usable. An older file does not say.
    has_labels: bool = True
    is_untimed: bool = False
    has_own_labels: bool = False
    # How far the predictions had been read when labels last came.
    answered_us: int = NO_TIME
    # The time of the first labels.
    heard_us: int = NO_TIME
    # How long labels have taken, as of that time.
    delays: bytes = b""
    learnt_us: int = NO_TIME
    median_delay_us: int | None = None
    late_delay_us: int | None = None
    # None while nothing is known that would make a window provisional.
    mature_after_us: int | None = None
    provisional_from: int = -MAX_PANE
    coverage: bytes = b""
    # Even the oldest predictions are still getting labels.
    is_filling: bool = False
    # The share that has a label, while that is too low to be taken for all that will come.
    low_coverage: float | None = None
    # Rows that met their id on the other side, but at too distant a time.
    out_of_reach: int = 0
    # Until an older file's rows are taken over: how many of the oldest have the fingerprint of their id's spelling.
    rows_as_written: int = 0
    # Whether any label has been an element of a list, and whether any has come from a file.
    has_lists: bool = False
    has_label_files: bool = False
    # The fields of --label-delete that some label has had.
    delete_fields: tuple[str, ...] = ()
    # By side, and by name.
    inlets: dict[str, dict[str, Inlet]] = field(default_factory=dict)
    # How many records' features have been given a number.
    described: int = 0
    spills: int = 0
    spilled_rows: int = 0
    # The keys of the panes that wait to be rebuilt.
    stale: bytes = b""
    findings: bytes = b""
