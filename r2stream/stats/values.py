"""The numbers of a batch of rows, as one value. Only kernels take its columns one by one."""

from typing import Any, NamedTuple

import numpy as np

from r2stream.jit import Floats

UNWEIGHTED: Floats = np.empty(0)


class Values(NamedTuple):
    """A column that a run does not use is empty. Without `w`, each row weighs 1."""

    y: Floats
    p: Floats
    w: Floats = UNWEIGHTED

    @property
    def size(self) -> int:
        return len(self.y)

    def take(self, rows: Any) -> "Values":
        """By a slice, a mask or row numbers."""
        return Values(*[column[rows] if len(column) else column for column in self])

    def unlabelled(self) -> "Values":
        """With ŷ in place of y, so that a row is usable exactly if its prediction is."""
        return self._replace(y=self.p)
