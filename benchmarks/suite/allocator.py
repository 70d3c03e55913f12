"""Tunes glibc's allocator for the peers, which allocate in every step."""

import ctypes

M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Reuse large blocks. By default they go back to the system and fault in again each step,
    which can more than double the time of a large LSTM."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
