"""The rows that added nothing, by cause."""

from r2stream.jit import helper, inline
from r2stream.stats import values
from r2stream.stats.part import Field, Figures, Part, State
from r2stream.stats.values import CAUSES, USABLE, Values, row_at, skip_cause


@helper
def _count_causes(s: State, rows: Values) -> None:
    packed = 0  # Ten bits a cause, for all but the first row, so that the loop is vectorised.
    for row in range(1, len(rows.y)):
        cause = skip_cause(rows.y[row], rows.p[row], rows.w[row])
        packed += 0 if cause == USABLE else 1 << 10 * cause
    first = skip_cause(*row_at(rows, 0))
    for cause in range(len(CAUSES)):
        s.skipped[cause] = (packed >> 10 * cause & 1023) + (cause == first)


@inline
def _set_block(s: State, rows: Values, _is_plain: bool) -> None:
    if s.n < len(rows.y):
        _count_causes(s, rows)


@inline
def _read(s: State, out: Figures, _n_features: int) -> None:
    out.skipped = sum(s.skipped)
    out.skipped_null = s.skipped[values.NULL]
    out.skipped_nan = s.skipped[values.NAN]
    out.skipped_infinite = s.skipped[values.INFINITE]
    out.skipped_too_large = s.skipped[values.TOO_LARGE]
    out.skipped_bad_weight = s.skipped[values.BAD_WEIGHT]
    out.skipped_zero_weight = s.skipped[values.ZERO_WEIGHT]


_COUNTS = ["skipped", *(f"skipped_{cause}" for cause in CAUSES)]
PART = Part(27, [Field("skipped", shape=(len(CAUSES),))], _read, counts=_COUNTS, set_block=_set_block)
