"""The sums that set a model beside another prediction of the same rows.

Only a wide state has them, at its end: one against the baseline, and one against the first of several predictors.
With e = y − ŷ and d = y − b, every sum is weighted, and is over the rows that have both.
"""

import numpy as np

from r2stream.jit import records_in

STRETCHES = 8
BASELINE, RIVAL = range(SLOTS := 2)
FIELD = "comparisons"
COMPARISON = np.dtype(
    [
        *((name, "f8") for name in ("n", "weight", "e2", "e2_low", "d2", "d2_low", "e4", "e2_d2", "d4")),
        # By the stretches of the state that holds it.
        *((name, "f8", (STRETCHES,)) for name in ("stretch_e2", "stretch_d2")),
    ],
    align=True,
)
# In a kernel. The count is a constant, so a narrow state's code has no trace of a loop over them.
comparisons_in, comparison = records_in(FIELD, COMPARISON)
