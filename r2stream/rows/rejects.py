"""Records that add nothing, each with its cause and its place in the source."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

from r2stream.errors import in_python_terms
from r2stream.io.batch import Batch
from r2stream.jit import Ints
from r2stream.rows.counts import Counts
from r2stream.stats.values import CAUSES

_EXAMPLES_PER_CAUSE = 5
_EXAMPLE_CHARACTERS = 300

# By counter: the place and the start of a few records.
Examples = dict[str, list[tuple[str, str]]]

TOO_MANY_SEGMENTS = "too_many_segments"
MEANINGS = {
    "null": "y_true or y_pred is missing",
    "nan": "y_true or y_pred is NaN, is text that is not a number, or has no logarithm for --transform",
    "infinite": "y_true or y_pred is infinite",
    "too_large": "y_true or y_pred is past 1e50",
    "bad_weight": "the weight is missing, negative or past 1e30",
    "zero_weight": "the weight is zero",
    "bad_time": "the time is missing, unreadable, out of range, or in doubt without --time-format",
    "bad_segment": "a --by value is not UTF-8 or is longer than 1,024 bytes",
    TOO_MANY_SEGMENTS: "its segment is new, and there are already as many as --max-segments allows",
    "no_id": "the id is missing",
    "crowded_id": "its id already has 10,000 kept rows",
    "unequal_lists": "its lists differ in length, from each other or from --outputs",
    "wrong_type": "a field has a type that cannot be used, such as a struct for a number",
    "too_old": "it is older than what --retain or --max-delay still keeps",
    "malformed": "the record cannot be parsed",
    "total_row": "it is the total at the foot of a spreadsheet",
    "too_deep": "its JSON nests more than 64 levels",
    "unknown_schema": "no schema is known for it; see --registry and --schema",
    "tombstone": "the message has no value, and its key is not the id of a kept label",
}


class Reject(NamedTuple):
    place: str
    cause: str
    record: str


class Rejected(NamedTuple):
    """Some records of one batch. They are spelt out only on demand, since there may be millions."""

    cause: str
    batch: Batch
    records: Ints

    def spell_out(self, limit: int | None = None) -> Iterator[Reject]:
        for record in self.records[:limit].tolist():
            yield Reject(self.batch.place(record), self.cause, self.batch.raw(record))

    def examples(self, *, is_first: bool) -> list[tuple[str, str]]:
        found = self.spell_out(_EXAMPLES_PER_CAUSE if is_first else 1)
        return [(reject.place, reject.record[:_EXAMPLE_CHARACTERS]) for reject in found]


def keep_newest(examples: Examples, fresh: Examples) -> None:
    for name, own in fresh.items():
        examples[name] = (examples.get(name, []) + own)[-_EXAMPLES_PER_CAUSE:]


def warn_of_unplaced(counts: Counts) -> None:
    """A row that belongs to no window cannot show in any window's `skipped`."""
    for _, cause, count in counts.rejected():
        if cause not in CAUSES:
            why = in_python_terms(MEANINGS[cause])
            warnings.warn(f"{count:,} rows are in no window: {why}", stacklevel=3)
