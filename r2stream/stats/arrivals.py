"""The panes that a label join adds for predictions, whether or not a label ever comes."""

from r2stream.jit import Codes, Ints
from r2stream.stats.grouping import reduce_rows
from r2stream.stats.panes import Panes
from r2stream.stats.state import empty_states
from r2stream.stats.values import Values

_FROM_MOMENTS = {
    "unpaired_n": "n",
    "unpaired_mean": "p_mean",
    "unpaired_mean_low": "p_mean_low",
    "unpaired_weight": "weight",
    "unpaired_dp2": "dp2",
    # At once, not when a label comes: a model that emits NaN must not look healthy.
    "skipped": "skipped",
}


def prediction_panes(panes: Ints, segments: Codes, values: Values) -> Panes:
    """Each prediction must come here once, and again when its pane is rebuilt. `values.y` is not read."""
    keys, moments = reduce_rows(panes, segments, values.unlabelled())
    states = empty_states(len(keys))
    for name, source in _FROM_MOMENTS.items():
        states[name] = moments[source]
    states["predictions"] = states["unpaired_seen"] = moments["n"] + moments["skipped"].sum(axis=1)
    return Panes(keys, states)
