"""How much memory the process holds, and giving back what it has freed."""

import ctypes

import pyarrow as pa


def private_bytes() -> int:
    """Resident memory without mapped files."""
    import psutil

    usage = psutil.Process().memory_info()
    return int(usage.rss - getattr(usage, "shared", 0))


def release_freed() -> None:
    """Arrow and glibc each keep what a thread has freed, where neither the other nor another thread can use it."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
