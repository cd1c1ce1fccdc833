"""Numbers as times since 1970, and telling them from years, steps and dates that are written as digits."""

import time
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from r2stream.jit import Ints, IntsOut, kernel
from r2stream.text.buffers import Mask, to_arrow, valid_of, values_of
from r2stream.text.durations import DAY_US, SECOND_US

NO_TIME = -(2**63)
# The years 1678 to 2261, which every dataframe library can hold.
MAX_TIME_US = 106_650 * DAY_US
UNIT_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}

# 1980 to 2100. Counts, and dates of 6, 8, 12 or 14 digits, nearly all fall outside.
_PLAUSIBLE_US = (3652 * DAY_US, 47_482 * DAY_US)
# September 2001. From here to a year ahead, a number that also spells a date does so by chance.
_RECENT_US = 10**9 * SECOND_US
_DATE_YEARS_S = (-2_208_988_800, 4_133_980_800)  # 1900 to 2100
_DIGIT_PATTERNS: tuple[str, ...] = ("%Y", "%Y%m", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S")
_DIGIT_PATTERNS += ("%d%m%Y%H", "%m%d%Y%H", "%y%m%d%H%M", "%y%m%d%H%M%S")
_HOURLY_PATTERNS = ("%Y%m%d%H", "%d%m%Y%H", "%m%d%Y%H")
_SAMPLE_VALUES = 1000

# int64 or float64
Numbers = NDArray[Any]


def now_us() -> int:
    return time.time_ns() // 1000


@kernel
def _scale_epochs(values: Ints, unit_ns: int, out: IntsOut) -> None:
    for row in range(len(values)):
        value, size = values[row], abs(values[row])
        # Without a unit, size tells: the years 1973 to 5138 in one unit overlap those in no other.
        unit = unit_ns or (
            10**9 if size < 10**11 else 10**6 if size < 10**14 else 10**3 if size < 10**17 else 1
        )
        if unit == 1:
            out[row] = value // 1000 if value != NO_TIME else NO_TIME
        else:
            scaled = float(value) * unit
            out[row] = value * (unit // 1000) if abs(scaled) <= MAX_TIME_US * 1000.0 else NO_TIME


@kernel
def _all_between(times_us: Ints, low_us: int, high_us: int) -> bool:
    fits = True
    for row in range(len(times_us)):
        fits &= (times_us[row] >= low_us) & (times_us[row] <= high_us)
    return fits


def all_in_range(times_us: Ints) -> bool:
    return _all_between(times_us, -MAX_TIME_US, MAX_TIME_US)


def round_times(ticks: NDArray[np.floating], tick_us: int) -> Ints:
    fits = np.abs(ticks) <= MAX_TIME_US / tick_us
    return np.where(fits, np.rint(np.where(fits, ticks, 0)).astype(np.int64) * tick_us, NO_TIME)


def scale_epochs(values: Numbers, unit: str | None) -> Ints:
    """Without a unit, each value's size tells it."""
    if values.dtype == np.int64:
        out = np.empty(len(values), np.int64)
        _scale_epochs(values.view(np.int64), UNIT_NS.get(unit or "", 0), out)
        return out
    if unit in UNIT_NS:
        return round_times(values * (UNIT_NS[unit] / 1e3), 1)
    size = np.abs(values)
    return round_times(values * np.select([size < 1e11, size < 1e14, size < 1e17], [1e6, 1e3, 1.0], 1e-3), 1)


def _spell_dates(values: Numbers, pattern: str) -> Mask:
    digits = len(pattern.replace("%Y", "YYYY"))  # Every other directive is as wide as its two digits.
    least = 10 ** (digits - 1 if pattern.startswith(("%Y", "%y")) else digits - 2)
    fits: Mask = (values >= least) & (values < 10**digits)
    fits[fits] = values[fits] % 1 == 0
    if fits.any():
        import pyarrow.compute as pc

        text = pc.ascii_lpad(to_arrow(values[fits].astype(np.int64)).cast(pa.string()), digits, "0")
        dates = pc.strptime(text, pattern, "s", error_is_null=True)
        seconds = values_of(dates, np.int64)
        fits[fits] = valid_of(dates) & (seconds >= _DATE_YEARS_S[0]) & (seconds < _DATE_YEARS_S[1])
    return fits


def doubtful_rows(values: Numbers, times_us: Ints, *, may_be_dates: bool) -> Ints:
    """The rows whose number, read as `times_us`, is no plausible epoch time. Each is judged alone."""
    soon_us = now_us() + 366 * DAY_US
    if _all_between(times_us, _RECENT_US, soon_us):
        return np.empty(0, np.int64)
    rows = np.flatnonzero((times_us < _RECENT_US) | (times_us > soon_us))
    is_doubtful = (times_us[rows] < _PLAUSIBLE_US[0]) | (times_us[rows] >= _PLAUSIBLE_US[1])
    for pattern in _DIGIT_PATTERNS if may_be_dates else ():
        is_doubtful[~is_doubtful] = _spell_dates(values[rows[~is_doubtful]], pattern)
    return rows[is_doubtful]


def are_hourly_dates(values: Numbers) -> bool:
    """Such as 1303202608, which alone is a fair epoch time. No run of seconds spells over 24 such hours."""
    distinct = np.unique(values[:_SAMPLE_VALUES])
    # The cheap test first: it spares real epoch times the import of Arrow's functions.
    if (
        len(distinct) <= 24
        or not distinct[len(distinct) // 2] < 10**10
        or (distinct % 100 < 24).mean() <= 0.9
    ):
        return False
    years = distinct // 100 % 10_000
    could_be = ((years >= 1900) & (years <= 2100)) | (distinct >= 1900 * 10**6)
    shares = (_spell_dates(distinct, pattern).mean() for pattern in _HOURLY_PATTERNS)
    return could_be.mean() > 0.9 and any(share > 0.9 for share in shares)


def likely_format(values: Numbers) -> tuple[str, str] | None:
    """What most of these numbers look like, and the time format that reads them so."""
    values = values[:_SAMPLE_VALUES]
    shares = {pattern: _spell_dates(values, pattern).mean() for pattern in _DIGIT_PATTERNS}
    pattern = max(shares, key=shares.__getitem__)
    if shares[pattern] > 0.5:
        return {"%Y": "a year", "%Y%m": "a month"}.get(pattern, "a date"), pattern
    middle = np.median(values)
    if 32_874 <= middle <= 54_789:  # 1990 to 2050, as is the next
        return "a spreadsheet's day number", "excel"
    if 7305 <= middle <= 29_220:
        return "a count of days since 1970", "days"
    return None
