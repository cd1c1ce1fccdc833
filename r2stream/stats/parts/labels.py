"""What a label join counts. The join sets these fields itself."""

from r2stream.jit import inline
from r2stream.stats.part import Figures, Part, State, plain


@inline
def _read(s: State, out: Figures, _n_features: int) -> None:
    out.predictions = s.predictions
    usable = s.predictions - sum(s.skipped)
    if usable > 0.0:
        out.coverage = s.n / usable


# `predictions` are labelled or not. `repeats` are pairs whose label also serves an earlier prediction of
# the same segment, and `pooled_repeats` of any segment.
_FIELDS = plain("predictions", "repeats", "pooled_repeats")
PART = Part(24, _FIELDS, _read, counts=["predictions"], figures=["coverage"], needs="join")
