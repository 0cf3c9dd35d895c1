"""Host memory that the system commits only when it is written."""

import mmap

import numpy as np


def lazy_zeros(size: int) -> np.ndarray:
    """`size` zero bytes, aligned to a page of the system."""
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
