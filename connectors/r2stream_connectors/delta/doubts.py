"""Commits after which the scores may not be the table's. Reading goes on, and each kind is a trouble for a while."""

from collections.abc import Mapping
from enum import StrEnum

import msgspec

LASTS_S = 3600.0


class Doubt(StrEnum):
    CHANGED = "changed rows"
    UNREMEMBERED = "rows among deleted ones"
    DOUBLED = "rows in the place of deleted ones"
    VACUUMED = "vacuumed files"
    DROPPED = "dropped labels"


_START_AGAIN = "To score the table as it is now, start a new state file"
_WHY = {
    Doubt.CHANGED: "{count} rows were left out, since they seem to replace counted rows with other values. "
    f"They may be corrections, or new rows. {_START_AGAIN}. "
    "If its true values get corrected, give it as --labels too, with --id",
    Doubt.UNREMEMBERED: "{count} rows were left out that may be new, since they are among the times of more "
    f"deleted rows than the state remembers. {_START_AGAIN}",
    Doubt.DOUBLED: "{count} rows were counted that may count twice, since they have the times of deleted rows, "
    f"which still count. {_START_AGAIN}",
    Doubt.VACUUMED: "rows were deleted from {count} files, which were vacuumed before that was read. "
    f"Those rows still count, and would count twice if written again. {_START_AGAIN}",
    Doubt.DROPPED: "{count} labels were dropped, as from a table that holds only the latest, so they still count. "
    "If that is right, use --label-rewrites add. If not, use --label-rewrites replace and a new state file",
}


class Raised(msgspec.Struct, frozen=True, array_like=True):
    total: int
    # Of the latest commit to raise it, and when that was read.
    version: int
    at_s: float


def lasting(raised: Mapping[Doubt, Raised], now_s: float) -> dict[Doubt, Raised]:
    return {doubt: each for doubt, each in raised.items() if now_s < each.at_s + LASTS_S}


def with_more(
    raised: Mapping[Doubt, Raised], counts: Mapping[Doubt, int], version: int, now_s: float
) -> dict[Doubt, Raised]:
    every = lasting(raised, now_s)
    for doubt, count in counts.items():
        if count:
            earlier = every[doubt].total if doubt in every else 0
            every[doubt] = Raised(earlier + count, version, now_s)
    return every


def as_troubles(raised: Mapping[Doubt, Raised], table: str, now_s: float) -> dict[str, str]:
    return {
        f"{table} ({doubt})": f"{table}, up to version {each.version}: "
        + _WHY[doubt].format(count=f"{each.total:,}")
        for doubt, each in lasting(raised, now_s).items()
    }
