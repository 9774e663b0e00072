"""How much memory the process holds, and what becomes of that which it frees."""

import ctypes

import pyarrow as pa

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_BUFFER_KEPT = 16 << 20  # Two batches. Keeping more would raise the peak for a huge document.


def private_bytes() -> int:
    """Resident memory without mapped files."""
    import psutil

    usage = psutil.Process().memory_info()
    return int(usage.rss - getattr(usage, "shared", 0))


def keep_freed() -> None:
    """Have glibc reuse one batch's buffers for the next, as fresh pages from the system cost more than filling them."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _LARGEST_BUFFER_KEPT)
        set_option(_M_TRIM_THRESHOLD, 2 * _LARGEST_BUFFER_KEPT)


def release_freed() -> None:
    """Arrow and glibc each keep what a thread has freed, where neither the other nor another thread can use it."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
