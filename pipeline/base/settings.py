"""What the environment decides: cores, the cache folder and the size of a batch."""

import os
from pathlib import Path

from databundle.base.allowance import allowance
from databundle.base.errors import UnavailableError
from databundle.base.quantities import parse_count

BATCHES_PER_PARTITION = 32
WORKER_BYTES = 400_000_000  # The memory that is set aside for each worker.


def core_count() -> int:
    """The cores that this process may use, and has the memory for, under taskset, a container or Slurm."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allowed = allowance()
    return max(1, int(min(cores, allowed.cores, allowed.memory / WORKER_BYTES)))


def cache_folder() -> Path:
    import platformdirs

    folder = Path(os.environ.get("DATABUNDLE_CACHE") or platformdirs.user_cache_dir("databundle")).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unusable_cache(folder, error) from error
    return folder


def unusable_cache(folder: Path, error: OSError) -> UnavailableError:
    reason = "It is a file" if isinstance(error, FileExistsError) else error.strerror
    return UnavailableError(
        f"Cannot use {folder} as the cache folder: {reason}. Set DATABUNDLE_CACHE to a folder that you can write in."
    )


def batch_bytes() -> int:
    """How much input makes one batch. It never changes the output."""
    return (
        parse_count(given, "DATABUNDLE_BATCH_BYTES") if (given := os.environ.get("DATABUNDLE_BATCH_BYTES")) else 8 << 20
    )


def partition_bytes() -> int:
    """How much input makes one partition."""
    return batch_bytes() * BATCHES_PER_PARTITION


def huge_bytes() -> int:
    """A batch above this size holds a huge document, which is shared out among the cores."""
    return 3 * batch_bytes()
