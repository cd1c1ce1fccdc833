"""Whether glibc keeps the space of large arrays that are freed. Keeping it is faster, and costs some 150 MB."""

import ctypes
import platform
from functools import cache

import numpy as np

_M_MMAP_THRESHOLD = -3


def reuse_large_blocks() -> None:
    """Freeing one large block raises its thresholds, so that each batch's arrays are not faulted in again."""
    np.empty(30 << 20, np.uint8)


@cache
def return_large_blocks() -> None:
    """For the rest of the process's life."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
