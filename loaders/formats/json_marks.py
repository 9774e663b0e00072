"""Follows the quotes and brackets of JSON through blocks that may end anywhere, without parsing it."""

from typing import NamedTuple

import numpy as np

from databundle.arrays.batch import Source
from databundle.base.errors import InputError
from databundle.loaders.blocks import NEWLINE, Offsets

_MARKS = bytes(byte in b'"[]{},\n' for byte in range(256))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class Marks(NamedTuple):
    """The brackets and commas of a block that lie outside strings."""

    at: Offsets
    kinds: np.ndarray  # The bytes themselves.
    depths: Offsets  # How many brackets are open after each.
    broken: Offsets  # Where a line ends inside a string.


class Scanner:
    def __init__(self) -> None:
        self.depth = 0
        self._in_string = self._escaped = False

    def scan(self, block: bytes) -> Marks:
        """`block` is the next one, and not empty."""
        masked = (b"_" + block[1:] if self._escaped and block[0] in b'"\\' else block).replace(b"\\\\", b"__")
        self._escaped = masked.endswith(b"\\")
        at = np.flatnonzero(np.frombuffer(masked.replace(b'\\"', b"__").translate(_MARKS), np.bool_))
        kinds = np.frombuffer(block, np.uint8)[at]
        quotes, newlines = kinds == ord('"'), kinds == NEWLINE
        quoted = np.logical_xor.accumulate(quotes) ^ self._in_string
        kept = ~(quoted | quotes | newlines)
        depths = self.depth + np.cumsum(_STEPS[kinds[kept]], dtype=np.int64)
        self._in_string = bool(quoted[-1]) if len(at) else self._in_string
        self.depth = int(depths[-1]) if len(depths) else self.depth
        return Marks(at[kept], kinds[kept], depths, at[quoted & newlines])


def as_lines(data: bytes, commas: Offsets) -> bytes:
    """With a line end for each of these commas, and no others."""
    view = np.frombuffer(data.replace(b"\n", b" "), np.uint8).copy()
    view[commas] = NEWLINE
    return view.tobytes()


def open_string(source: Source, line: int) -> InputError:
    return InputError(f"{source.place(line)}: bad JSON: a string is not closed on this line or an earlier one.")
