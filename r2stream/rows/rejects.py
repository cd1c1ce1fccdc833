"""Records that add nothing, each with its cause and its place in the source."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from r2stream.io.batch import Batch
from r2stream.jit import Ints

_EXAMPLES_PER_CAUSE = 5
_EXAMPLE_CHARACTERS = 300

TOO_MANY_SEGMENTS = "too_many_segments"
MEANINGS = {
    "null": "y_true or y_pred is missing",
    "nan": "y_true or y_pred is NaN, or text that is not a number",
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
    "tombstone": "the message has no value",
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


class Tally:
    """Counters, and the newest few examples of each cause."""

    def __init__(
        self, counts: dict[str, int] | None = None, examples: dict[str, list[list[str]]] | None = None
    ) -> None:
        self.counts = Counter(counts or {})
        self.examples = examples or {}

    def reject(self, rejected: Rejected, side: str) -> None:
        name = f"{side}.rejected.{rejected.cause}"
        self.counts[name] += len(rejected.records)
        examples = self.examples.setdefault(name, [])
        fresh = rejected.spell_out(1 if examples else _EXAMPLES_PER_CAUSE)
        examples.extend([reject.place, reject.record[:_EXAMPLE_CHARACTERS]] for reject in fresh)
        del examples[:-_EXAMPLES_PER_CAUSE]

    def absorb(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        for name, examples in other.examples.items():
            self.examples[name] = (self.examples.get(name, []) + examples)[-_EXAMPLES_PER_CAUSE:]


def rejected_counts(counts: dict[str, int]) -> list[tuple[str, str, int]]:
    """Side, cause and count, largest first."""
    found = [
        (*name.split(".rejected."), count) for name, count in counts.items() if ".rejected." in name and count
    ]
    return sorted(((side, cause, count) for side, cause, count in found), key=lambda entry: -entry[2])  # type: ignore[misc]
