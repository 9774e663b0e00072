"""Recognises what git leaves in place of a large file when git-lfs is not installed."""

import io
import re

from databundle.arrays.batch import Source
from databundle.base.errors import InputError
from databundle.loaders.files import Reader

_MAX_BYTES = 1024
_POINTER = re.compile(
    rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v1\r?\n(?:ext-.*\n)*"
    rb"oid sha256:[0-9a-f]{64}\r?\nsize \d+\s*"
)


def refuse_lfs_pointer(stream: Reader, source: Source, *, seeks: bool) -> None:
    """`stream` is at its start, and stays there. `seeks` says that its format may never need its first bytes."""
    if seeks and not source.member and stream.seekable():
        size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        if size > _MAX_BYTES:
            return
    if hasattr(stream, "peek"):
        head = stream.peek(_MAX_BYTES)
    else:
        head = stream.read(_MAX_BYTES)
        stream.seek(0)
    if _POINTER.fullmatch(head):
        raise InputError(
            f"{source.place()} is only a git-LFS pointer, not the data. "
            "Run `git lfs install` and `git lfs pull` in a clone, or leave the file out with --exclude."
        )
