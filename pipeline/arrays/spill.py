"""Keeps batches in a mapped scratch file, so that a dataset may be larger than memory."""

import contextlib
import errno
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO

import pyarrow as pa

from databundle.arrays.batch import Batch, read_rows, write_rows
from databundle.base.errors import UnavailableError
from databundle.base.settings import batch_bytes, cache_folder, unusable_cache


@contextlib.contextmanager
def explained_scratch() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UnavailableError(
            f"Cannot write scratch data in {cache_folder()}: {error}. Set DATABUNDLE_CACHE to a folder with room."
        ) from error


@contextlib.contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """A file in the cache folder with no name, which the system frees with its last reference, even after a kill."""
    folder = cache_folder()
    try:
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    except OSError as error:
        raise unusable_cache(folder, error) from error
    with explained_scratch(), file:
        yield file


def map_file(file: IO[bytes]) -> pa.Buffer:
    file.flush()
    return pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def spill(batches: Iterable[Batch]) -> list[Batch]:
    """The same batches, with all but the first few megabytes backed by a scratch file."""
    remaining = iter(batches)
    held: list[Batch] = []
    room = batch_bytes()
    for batch in remaining:
        held.append(batch)
        if (room := room - batch.rows.nbytes) < 0:
            break
    else:
        return held
    with scratch_file() as file:
        places = [_append(file, held.pop()), *(_append(file, batch) for batch in remaining)]
        mapped = map_file(file)
    return held + [replace(shell, rows=read_rows(mapped[start:])) for start, shell in places]


def _append(file: IO[bytes], batch: Batch) -> tuple[int, Batch]:
    start = file.tell()
    write_rows(file, batch.rows)
    return start, replace(batch, rows=None)
