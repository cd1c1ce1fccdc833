"""Whether glibc keeps the space of large arrays that are freed. Keeping it is faster, and costs some 150 MB."""

import ctypes
import platform
from functools import cache

import numpy as np

_M_MMAP_THRESHOLD = -3


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def reuse_large_blocks() -> None:
    """Freeing one large block raises its thresholds, so that each batch's arrays are not faulted in again."""
    np.empty(30 << 20, np.uint8)


@cache
def return_large_blocks() -> None:
    """For the rest of the process's life."""
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def return_free_memory() -> None:
    if glibc := _glibc():
        glibc.malloc_trim(0)
