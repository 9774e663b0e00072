"""Recognises what git leaves in place of a large file when git-lfs is not installed."""

import re

MAX_POINTER_BYTES = 1024
_POINTER = re.compile(
    rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v1\r?\n(?:ext-.*\n)*"
    rb"oid sha256:[0-9a-f]{64}\r?\nsize \d+\s*"
)


def is_lfs_pointer(content: bytes) -> bool:
    return _POINTER.fullmatch(content) is not None
