"""What a source's first times prove about their spelling. Where they leave doubt, the error names the way out."""

from functools import cache

import numpy as np
import pyarrow as pa

from r2stream.errors import InputError
from r2stream.jit import Ints
from r2stream.text import date_scan, epochs, time_text
from r2stream.text.buffers import Mask, raw_values, take, text_buffers, to_arrow
from r2stream.text.date_scan import LOCAL, UNREADABLE
from r2stream.text.durations import DAY_US, HOUR_US
from r2stream.text.epochs import Numbers, scale_epochs
from r2stream.text.time_text import Pattern

_DASHED = r"^.*\d.* (?P<start>\d\d?(?::\d\d)?)-(?P<end>\d\d?(?::\d\d)?)\s*$"
_DASH = r"-([\d:]+\s*)$"
_LIKELY_PATTERNS = (
    *("%Y-%m", "%Y/%m", "%m/%Y", "%m-%Y", "%b %Y", "%b-%Y", "%b-%y", "%Y %b"),
    *("%Y-%j", "%G-W%V", "%G-W%V-%u", "%y-%m-%d"),
)
_SAMPLE_VALUES = 20
_pattern = cache(Pattern)


def _example(text: pa.Array, row: int) -> str:
    return (raw_values(take(text, np.array([row])))[0] or b"").decode(errors="replace")[:60]


def proven_kind(values: Numbers, dates: int, name: str) -> str | None:
    """By the majority, so that neither gaps nor a few wild values decide."""
    values = values[values == values]
    doubtful = values[epochs.doubtful_rows(values, scale_epochs(values, None), may_be_dates=True)]
    if len(values) > dates and epochs.are_hourly_dates(values):
        doubtful = values
    if 2 * len(doubtful) > len(values) + dates:
        likely = epochs.likely_format(doubtful)
        advice = "For steps, leave out --time and give --window a number of rows. "
        advice += "For days since 1970, try --time-format days"
        if likely:
            advice = f'It looks like {likely[0]}. Try --time-format "{likely[1]}"'
        example = f"{np.sort(doubtful)[len(doubtful) // 2]}".removesuffix(".0")
        advice += ", or --time-format s if it is seconds since 1970"
        raise InputError(f"{example} in {name} is no likely epoch time. {advice}")
    if 2 * len(doubtful) == len(values) + dates:
        return None
    return "epoch" if len(values) > dates else "dates"


def proven_order(text: pa.Array, name: str) -> str | None:
    """None if no value is a date that needs an order."""
    days, dmy_kinds = time_text.scan(text, date_scan.DAY_FIRST)
    as_dmy = dmy_kinds != UNREADABLE
    as_mdy = time_text.scan(text, date_scan.MONTH_FIRST)[1] != UNREADABLE
    if not (as_dmy | as_mdy).any():
        return None
    only_dmy = (as_dmy & ~as_mdy).any()
    only_mdy = (as_mdy & ~as_dmy).any()
    example = _example(text, int(np.argmax(as_dmy | as_mdy)))
    if not only_mdy and _may_be_year_first(take(text, np.flatnonzero(as_dmy)), days[as_dmy], example):
        others = "--time-format dmy" if only_dmy else "--time-format dmy or --time-format mdy"
        advice = f"Try --time-format ymd or {others}"
        raise InputError(f'{name} could put the year first or last, as in "{example}". {advice}')
    if only_dmy != only_mdy:
        return "dmy" if only_dmy else "mdy"
    doubt = "mixes day-first and month-first dates" if only_dmy else "could put the day or the month first"
    raise InputError(f'{name} {doubt}, as in "{example}". Try --time-format dmy or --time-format mdy')


def _may_be_year_first(text: pa.Array, as_dmy_us: Ints, example: str) -> bool:
    """Not if that spreads the dates wider, since days change more often than years."""
    times, kinds = time_text.scan(text, date_scan.YEAR_FIRST)
    fits = kinds != UNREADABLE
    if fits.mean() <= 0.5:
        return False
    wider = np.ptp(times[fits] // DAY_US) - np.ptp(as_dmy_us[fits] // DAY_US)
    # A lone date with points is day-first by custom.
    return bool(wider < 0 or (wider == 0 and "." not in example[:8]))


def refuse_known_patterns(unread: pa.Array, name: str) -> None:
    sample = unread[:_SAMPLE_VALUES]
    for spelling in _LIKELY_PATTERNS:
        fits = _pattern(spelling).scan(sample)[1] != UNREADABLE
        if fits.mean() > 0.5:
            example = _example(sample, int(fits.argmax()))
            raise InputError(f'"{example}" in {name} is no usual time. Try --time-format "{spelling}"')


def _proven_dash(starts_us: Ints, ends_us: Ints, is_span: Mask, is_offset: Mask) -> str | None:
    # Spans come first, since one that runs past midnight looks like an offset.
    if is_span.any():
        return "span"
    if is_offset.any():
        return "offset"
    if np.ptp(starts_us) and not np.ptp(ends_us):
        return "offset"
    return "span" if np.ptp(starts_us) and not np.ptp(ends_us - starts_us) else None


def with_plain_dashes(
    text: pa.Array, name: str, settled: dict[str, str], *, may_stop: bool
) -> pa.Array | None:
    """With "08:00-09:00" spelt as the span or the zone's offset that it is. None if no value has that form."""
    offsets, data = text_buffers(text)
    if b"-" not in data[offsets[0] : offsets[-1]].tobytes():
        return None
    import pyarrow.compute as pc

    text = text.cast(pa.large_binary())
    clocks = map(time_text.clocks_as_times, pc.extract_regex(text, _DASHED).flatten())
    starts_us, start_kinds = time_text.scan(next(clocks), date_scan.UNKNOWN_ORDER)
    ends_us, end_kinds = time_text.scan(next(clocks), date_scan.UNKNOWN_ORDER)
    rows = (start_kinds == LOCAL) & (end_kinds == LOCAL)
    if not rows.any():
        return None
    runs_on = (ends_us > starts_us) | ((ends_us == 0) & (starts_us >= 12 * HOUR_US))
    names_a_zone = (ends_us > 0) & (ends_us <= 12 * HOUR_US) & (ends_us % (HOUR_US // 2) == 0)
    is_span = rows & runs_on & ~names_a_zone
    is_offset = rows & ~runs_on
    if may_stop and "dash" not in settled and rows.mean() > 0.5:
        proven = _proven_dash(starts_us[rows], ends_us[rows], is_span[rows], is_offset[rows])
        if proven is None:
            raise InputError(
                f'"{_example(text, int(rows.argmax())).removeprefix("1970-01-01 ")}" in {name} could be a span, '
                'or have an offset from UTC. Write a span as "08:00 - 09:00", and an offset as "08:00:00-09:00"'
            )
        settled["dash"] = proven
    if "dash" in settled:
        is_span = rows & (settled["dash"] == "span")
        is_offset = rows & ~is_span
    spans = pc.replace_substring_regex(text, _DASH, r" - \1")
    # After any date but a year-first one, an offset is too unusual to be believed.
    zoned = pc.replace_substring_regex(text, r"^(\s*\d{4}.*)" + _DASH, r"\1 -\2")
    return pc.if_else(to_arrow(is_span), spans, pc.if_else(to_arrow(is_offset), zoned, text))
