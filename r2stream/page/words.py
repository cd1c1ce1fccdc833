"""Numbers in sentences and tooltips."""

import math

_UNITS_US = (("d", 86_400e6), ("h", 3600e6), ("min", 60e6))


def roughly(duration_us: int) -> str:
    """>>> roughly(430_000_000), roughly(90_000_000)
    ('7 min', '90 s')
    """
    unit, size_us = next((each for each in _UNITS_US if duration_us >= 2 * each[1]), ("s", 1e6))
    return f"{duration_us // size_us:,.0f} {unit}"


def shown(figure: str, value: float) -> str:
    """>>> shown("r2", -0.25), shown("wape", 0.0512), shown("n", 12000), shown("rmse", 12345.6)
    ('−0.250', '5.1%', '12,000', '12,346')
    """
    if math.isnan(value):
        return "undefined"
    style = ",.0f" if figure == "n" or 1000 <= abs(value) < 1e9 else ".4g"
    if figure.startswith(("r2", "skill")):
        style = ".3f" if value > -100 else ".3g"
    return format(value, ".1%" if figure == "wape" else style).replace("-", "−")
