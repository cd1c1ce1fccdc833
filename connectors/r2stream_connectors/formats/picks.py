"""Which fields of a record are wanted, at any depth."""

from r2stream.io import EVERY_FIELD, Wanted
from r2stream.text.names import fold

# Chains of folded names, each from the record down to a value that is wanted whole. Empty if nothing is wanted.
Picks = frozenset[tuple[str, ...]]
WHOLE: Picks = frozenset({()})


def picks_of(wanted: Wanted) -> Picks:
    if EVERY_FIELD in wanted.names:
        return WHOLE
    entered = {chain[0] for chain in wanted.members}
    chains = (*wanted.members, *((name,) for name in wanted.names if name not in entered))
    return frozenset(tuple(map(fold, chain)) for chain in chains)


def picks_in(picks: Picks, field: str) -> Picks:
    if picks == WHOLE:
        return WHOLE
    name = fold(field)
    inner = frozenset(chain[1:] for chain in picks if chain[0] == name)
    return WHOLE if () in inner else inner
