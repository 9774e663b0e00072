"""How much memory the process holds, and what becomes of that which it frees."""

import ctypes

import pyarrow as pa

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_USUAL_MMAP_MAX = 65536
_LARGEST_BUFFER_KEPT = 16 << 20  # Two batches. Keeping more would raise the peak for a huge document.
_RESERVE_BYTES = 256 << 20  # Of addresses. Only those that get used take memory.
_MAPPED, _IN_HEAP = 4, 7  # Among the counts of mallinfo2.

_arrow_pool = pa.default_memory_pool()
_has_reserve = False


class _HeapCounts(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def private_bytes() -> int:
    """Resident memory without mapped files."""
    import psutil

    usage = psutil.Process().memory_info()
    return int(usage.rss - getattr(usage, "shared", 0))


def used_bytes() -> int:
    """The process's memory, if possible without the freed pages that the heap keeps."""
    return _allocated_bytes() if _has_reserve else private_bytes()


def _allocated_bytes() -> int:
    report = ctypes.CDLL(None).mallinfo2
    report.restype = _HeapCounts
    counts = report().counts
    return int(counts[_MAPPED] + counts[_IN_HEAP])


def keep_freed() -> None:
    """Have glibc reuse one batch's buffers for the next, as fresh pages from the system cost more than filling them."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _LARGEST_BUFFER_KEPT)
        set_option(_M_TRIM_THRESHOLD, 2 * _LARGEST_BUFFER_KEPT)


def reserve_heap() -> None:
    """Give glibc's heap a reserve whose pages stay, as new words make gigatoken's tables grow and move.

    They are not huge pages: a virtual machine can take longer to supply those than they save.
    """
    global _has_reserve
    library = ctypes.CDLL(None)
    if not hasattr(library, "mallinfo2"):
        return
    library.malloc.restype = ctypes.c_void_p
    library.mallopt(_M_TRIM_THRESHOLD, 2 * _RESERVE_BYTES)
    library.mallopt(_M_MMAP_MAX, 0)  # So the block is a part of the heap, and stays one when it is freed.
    block = library.malloc(ctypes.c_size_t(_RESERVE_BYTES))
    library.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
    if block and _allocated_bytes() >= _RESERVE_BYTES:  # Not so if another allocator has taken glibc's place.
        _has_reserve = True
        pa.set_memory_pool(pa.system_memory_pool())  # So Arrow's buffers and the others take turns in it.
    library.free(ctypes.c_void_p(block))


def release_freed() -> None:
    """Arrow and glibc each keep what a thread has freed, where neither the other nor another thread can use it."""
    _arrow_pool.release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    if _has_reserve:  # It has gone with the rest.
        reserve_heap()
