"""How long labels take, learnt without being fooled by the quick ones that arrive first."""

import numpy as np

from r2stream.join.kept import Predictions
from r2stream.stats.values import MAX_VALUE

_SHARE = 0.99
_MIN_WITNESSES = 20


def learn_delays(sample: Predictions, clock_us: int, max_delay_us: int) -> tuple[int, int] | None:
    """The median and 99th-percentile label delay, or None if no predictions are old enough to show them."""
    usable, labelled = np.abs(sample.values.p) <= MAX_VALUE, ~np.isnan(sample.values.y)
    ages = clock_us - sample.times

    def delays(among: np.ndarray) -> tuple[int, int]:
        median, late = np.quantile(sample.waits_us[among], [0.5, _SHARE], method="higher")
        return int(median), int(late)

    settled = labelled & (ages >= max_delay_us)
    if np.count_nonzero(settled) >= _MIN_WITNESSES:
        return delays(settled)
    # Younger predictions prove a delay only if 99% of them, not 99% of the labelled ones, are in.
    if labelled.any():
        for candidate in np.quantile(sample.waits_us[labelled], [_SHARE, 0.997, 1.0], method="higher"):
            old_enough = usable & (ages >= candidate)
            in_time = old_enough & labelled & (sample.waits_us <= candidate)
            if np.count_nonzero(in_time) >= max(_SHARE * np.count_nonzero(old_enough), _MIN_WITNESSES):
                return delays(in_time)[0], int(candidate)
    return None
