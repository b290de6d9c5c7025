"""The memory of an arena."""

from mmap import PAGESIZE

import numpy as np


def allocate(size: int) -> np.ndarray:
    """On a page. Stores that run just ahead of loads at the same place in theirs delay them."""
    memory = np.empty(size + PAGESIZE, "uint8")
    return memory[-memory.ctypes.data % PAGESIZE :][:size]
