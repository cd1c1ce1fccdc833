"""Merging the states of several segments, whose rows may share labels and so say less than their number."""

import numpy as np

from r2stream.jit import Ints
from r2stream.stats.panes import Panes, regroup
from r2stream.stats.state import States


def pool_segments(keys: Ints, states: States, *, every_segment: bool) -> Panes:
    """The join counts shared labels within each segment and over all. For some segments, it takes a look."""
    pooled = regroup(keys, states)
    if every_segment:
        pooled.states["repeats"] = pooled.states["pooled_repeats"]
    elif (shared := states["pooled_repeats"] > states["repeats"]).any():
        # Segments with the same targets, of which one borrows labels, have the same labels. Where only
        # some are the same, the spread between stretches shows it.
        order = np.lexsort((states["y_mean"], states["n"], keys))
        earlier, later = order[:-1], order[1:]
        is_twin = (keys[earlier] == keys[later]) & (shared[earlier] | shared[later])
        for name in ("n", "y_mean", "ss_tot"):
            is_twin &= np.isclose(states[name][earlier], states[name][later], rtol=1e-10, atol=0)
        twins = later[is_twin]
        distinct = states["n"][twins] - states["repeats"][twins]
        np.add.at(pooled.states["repeats"], pooled.keys.searchsorted(keys[twins]), distinct)
    return pooled
