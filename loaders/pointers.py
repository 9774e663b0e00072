"""Refuses an input that is only a git-LFS pointer."""

import io

from databundle.arrays.batch import Source
from databundle.base.errors import InputError
from databundle.base.lfs import MAX_POINTER_BYTES, is_lfs_pointer
from databundle.loaders.files import Reader


def refuse_lfs_pointer(stream: Reader, source: Source, *, seeks: bool) -> None:
    """`stream` is at its start, and stays there. `seeks` says that its format may never need its first bytes."""
    if seeks and not source.member and stream.seekable():
        size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        if size > MAX_POINTER_BYTES:
            return
    if hasattr(stream, "peek"):
        head = stream.peek(MAX_POINTER_BYTES)
    else:
        head = stream.read(MAX_POINTER_BYTES)
        stream.seek(0)
    if is_lfs_pointer(head):
        raise InputError(
            f"{source.place()} is only a git-LFS pointer, not the data. "
            "Run `git lfs install` and `git lfs pull` in a clone, or leave the file out with --exclude."
        )
