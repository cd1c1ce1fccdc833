"""Errors as shares of the target. The moments' loop takes these sums too, where a division costs next to nothing."""

from r2stream.jit import inline
from r2stream.stats.part import Figures, Part, State, plain, weighted
from r2stream.stats.values import Values


@inline
def _set_block(s: State, _rows: Values, _is_plain: bool) -> None:
    s.relative_n = s.n


@inline
def _read(s: State, out: Figures, _n_features: int) -> None:
    if s.relative_n == s.n and s.abs_y > 0.0:
        out.wape = s.abs_e / s.abs_y
        out.mape = s.abs_share / s.nonzero_weight


# `abs_share` is of |e| / |y|, over the rows whose y is not zero.
_FIELDS = plain("relative_n") + weighted("abs_y", "abs_share", "nonzero_weight")
PART = Part(74, _FIELDS, _read, figures=("wape", "mape"), set_block=_set_block)
