"""Errors as shares of the target. The moments' loop takes these sums too, where a division costs next to nothing."""

from r2stream.jit import add_any_order, add_product, helper, inline
from r2stream.stats.part import Figures, Part, State, plain, weighted
from r2stream.stats.values import Values, is_usable

# So that the sum stays finite, however small a target is.
_MAX_SHARE = 1e200


@inline
def share_of(e: float, y: float) -> float:
    return min(abs(e / y), _MAX_SHARE) if y != 0.0 else 0.0


@helper
def _set_shares(s: State, rows: Values) -> None:
    shares = weight = 0.0
    for row in range(len(rows.y)):
        y, p, w = rows.y[row], rows.p[row], rows.w[row]
        counts = is_usable(y, p, w) & (y != 0.0)
        share, w = share_of(y - p, y) if counts else 0.0, w if counts else 0.0
        shares, weight = add_product(shares, w, share), add_any_order(weight, w)
    s.abs_share, s.nonzero_weight = shares, weight


@inline
def _set_block(s: State, rows: Values, _is_plain: bool) -> None:
    s.relative_n = s.n
    # That loop takes no care of a target of zero.
    if len(rows.y) > 1 and not s.abs_share <= _MAX_SHARE * s.weight:
        _set_shares(s, rows)


@inline
def _read(s: State, out: Figures, _n_features: int) -> None:
    if s.relative_n == s.n and s.abs_y > 0.0:
        out.wape = s.abs_e / s.abs_y
        out.mape = s.abs_share / s.nonzero_weight


# `abs_share` is of |e| / |y|, over the rows whose y is not zero.
_FIELDS = plain("relative_n") + weighted("abs_y", "abs_share", "nonzero_weight")
PART = Part(74, _FIELDS, _read, figures=("wape", "mape"), set_block=_set_block)
