"""Finds and hashes the lines that are long enough to count as repeats."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import Offsets
from databundle.arrays.ragged import Ragged
from databundle.pipes.quality.characters import CLASSES
from databundle.pipes.quality.compiling import TEXTS, kernel, reads, writes
from databundle.pipes.quality.utf8 import Bytes, eight_bytes, find, mixed, strip

# In bytes of UTF-8, without the blanks around it. Shorter lines, such as headings and braces, repeat by nature.
SHORTEST_LINE = 32
VERSION = 1  # Raise it when the hash of a line can change.

_LF, _CR = b"\n\r"


class Lines(NamedTuple):
    starts: Offsets
    stops: Offsets  # After the line end, which is no part of the hash.
    hashes: npt.NDArray[np.uint64]
    rests: npt.NDArray[np.uint32]  # More bits of the hash.


def long_lines(texts: Ragged) -> Lines:
    most = len(texts.values) // SHORTEST_LINE
    room: list[Any] = [np.empty(most, dtype) for dtype in (np.int64, np.int64, np.uint64, np.uint32)]
    count = _find_lines(texts.values, texts.offsets, CLASSES, *room)
    return Lines(*(each[:count] for each in room))


@kernel(*TEXTS, reads("uint8"), writes("int64"), writes("int64"), writes("uint64"), writes("uint32"))
def _find_lines(
    data: Bytes, offsets: Offsets, classes: Bytes, starts: Offsets, stops: Offsets, hashes: Any, rests: Any
) -> int:
    count = 0
    for row in range(len(offsets) - 1):
        following, limit = offsets[row], offsets[row + 1]
        while following < limit:
            start, end = following, find(data, following, limit, _LF)
            following = min(end + 1, limit)
            if end - start < SHORTEST_LINE:
                continue
            first, last = strip(data, start, end, classes)
            if last - first < SHORTEST_LINE:
                continue
            end -= data[end - 1] == _CR
            one, other = mixed(np.uint64(end - start)), mixed(np.uint64(start - end))
            for at in range(start, end, 8):
                block = eight_bytes(data, min(at, end - 8))
                one, other = mixed(one ^ block), mixed(other + block)
            starts[count], stops[count], hashes[count], rests[count] = start, following, one, other
            count += 1
    return count
