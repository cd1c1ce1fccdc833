"""All that a state file holds beside its tables of panes, segments, rows and positions. Each field is one note."""

import math
from typing import Any

import msgspec

from r2stream.join.notes import JoinNotes
from r2stream.rows.counts import PREDICTIONS, Counts
from r2stream.rows.delta import Reading
from r2stream.rows.rejects import Examples
from r2stream.stats.keys import MAX_PANE
from r2stream.stats.panes import Panes
from r2stream.store.activity import Activity
from r2stream.text.durations import DAY_US, SECOND_US

# As docs/alerts.md describes it.
Event = dict[str, Any]
_LEAST_PAUSE_US, _KEPT_PAUSES = 30 * SECOND_US, 4
_RECENT_RECORDS = 1000
# It holds two weekends.
_RHYTHM_US = 15 * DAY_US


class OutboxNotes(msgspec.Struct):
    """Arrays of little-endian 64-bit integers: those of a `Frontier`, and the unsent windows."""

    current: bytes = b""
    future: bytes = b""
    marks: bytes = b""
    # Of the windows that the marks were made for.
    length: int = 1


class Health(msgspec.Struct):
    updated_us: int
    rows_per_second: float
    lag_records: int | None = None
    unread_sources: int | None = None
    warnings: dict[str, str] = {}
    # Whether the run was meant to go on, so that its silence is a fault.
    is_continuous: bool = False
    # What is worth knowing, and is no fault.
    notices: dict[str, str] = {}


class Arrivals(msgspec.Struct):
    """Of one side's records, by the wall clock."""

    last_us: int
    # The longest recent pauses: each one's length, and when it ended.
    pauses: list[tuple[int, int]] = []

    # Among about the last thousand records.
    rejected_share: float = 0.0

    def note(self, now_us: int, read: int = 1, rejected: int = 0) -> None:
        """Records that are all rejected are no sign of life."""
        self.rejected_share += -math.expm1(-read / _RECENT_RECORDS) * (rejected / read - self.rejected_share)
        if rejected == read:
            return
        if now_us - self.last_us > _LEAST_PAUSE_US:
            pauses = [(now_us - self.last_us, now_us), *self.pauses]
            recent = (each for each in pauses if now_us < each[1] + max(_RHYTHM_US, 3 * each[0]))
            self.pauses = sorted(recent, reverse=True)[:_KEPT_PAUSES]
        self.last_us = now_us

    @property
    def usual_pause_us(self) -> int:
        """The second longest, since one outage is no habit."""
        return self.pauses[1][0] if len(self.pauses) > 1 else 0


class Case(msgspec.Struct, array_like=True):
    """One rule's alert for one segment, or for something else if `number` is below zero."""

    rule: str
    number: int
    name: tuple[str | None, ...]
    title: str
    # While it fires, unless its rule was at its cap.
    event: Event | None = None
    # What the rule must remember, to tell when it is over.
    limits: list[float] = []
    is_open: bool = True
    opened_us: int = 0
    # The first pane of the window that last spoke of it.
    low: int = -MAX_PANE
    # The last few stretches of panes that it has fired for.
    told: list[tuple[int, int]] = []
    # In panes: how old a window must be to end it, after one was revised at about that age.
    age: int = 0
    # The stretches that it has fired for since it opened, less those that a revision has mended.
    causes: list[tuple[int, int]] = []


class AlertNotes(msgspec.Struct):
    rules: list[str] = []
    cases: list[Case] = []
    recent: list[Event] = []
    # By courier.
    unsent: dict[str, list[Event]] = {}
    # A sentence for each courier that is failing.
    troubles: list[str] = []
    # The end of the newest complete window that has been judged.
    judged_to: int | None = None
    # The tumbling windows that commits have changed since they were last judged, by number.
    changed: list[int] = []
    # At the last look: how many records had been read, and the end and rows of each window that gave a verdict.
    judged_rows: int = 0
    judged: list[tuple[int, int]] = []
    # How many rows had been taken back by then.
    forgotten: int = 0
    # Since when records have come, and no score was judged.
    unjudged_us: int | None = None
    # When each recent pause in the labels ended, and its length.
    label_pauses: list[tuple[int, int]] = []

    @property
    def firing(self) -> list[Event]:
        return [case.event for case in self.cases if case.event]


class Origin(msgspec.Struct):
    """A state file that was merged into this one."""

    number: int
    counts: Counts = msgspec.field(default_factory=Counts)
    horizon: int = -MAX_PANE
    join: JoinNotes | None = None
    # The pane after its newest.
    end: int | None = None
    # With the merge's segment numbers.
    alerts: AlertNotes = msgspec.field(default_factory=AlertNotes)


class Checkpoint(msgspec.Struct):
    identity: str = ""
    # From `Settings.stored`.
    settings: dict[str, Any] | None = None
    # The lengths of the roll-ups, in panes: 1 first, and each divides the next.
    levels: list[int] = []
    # Whether the panes hold comparisons.
    is_wide: bool = False
    # Whether any run has kept features, which may be personal data.
    has_features: bool = False
    # Panes before this were pruned.
    horizon: int = -MAX_PANE
    counts: Counts = msgspec.field(default_factory=Counts)
    # How far each outcome has fallen in all, so that a metric of it can keep rising.
    undone: dict[str, int] = {}
    examples: Examples = {}
    segment_types: bytes | None = None
    segment_renames: int = 0
    reading: Reading | JoinNotes | None = None
    outbox: OutboxNotes = msgspec.field(default_factory=OutboxNotes)
    health: Health | None = None
    # By side.
    arrivals: dict[str, Arrivals] = {}
    # Only for windows of rows.
    activity: Activity | None = None
    alerts: AlertNotes = msgspec.field(default_factory=AlertNotes)
    # The streaming query's id, and its last micro-batch.
    spark: tuple[str | None, int] = (None, -1)
    # By identity.
    origins: dict[str, Origin] = {}
    # The sources' doubts that nobody is known to have been told, by name.
    doubts: dict[str, str] = {}

    @property
    def join(self) -> JoinNotes | None:
        return self.reading if isinstance(self.reading, JoinNotes) else None

    def without_emptied(self, windows: Panes) -> Panes:
        """A pane whose predictions were all forgotten stays, empty, so that a sink can be told so."""
        has_any = self.join and self.counts[PREDICTIONS].forgotten
        return windows.where(windows.states["predictions"] > 0) if has_any else windows

    def to_resume(self) -> Checkpoint:
        """A file that has read nothing, as after a run with mistyped fields, binds no settings."""
        return self if self.counts.read else Checkpoint(self.identity, alerts=self.alerts, spark=self.spark)
