"""Masks of one bit a value, over which each pass is eight times shorter than over NumPy's booleans."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.arrays.ids import Ids
from databundle.arrays.ragged import Indexes, Mask

Bits = npt.NDArray[np.uint64]  # At least one clear bit follows the last value's.

_BLOCK = 1 << 18  # So many values, and their booleans, stay in a core's own cache.


def where(values: Ids, test: Callable[[Ids], Mask]) -> Bits:
    bits = np.zeros(len(values) // 64 + 1, "<u8")
    octets = bits.view(np.uint8)
    for start in range(0, len(values), _BLOCK):
        packed = np.packbits(test(values[start : start + _BLOCK]), bitorder="little")
        octets[start // 8 :][: len(packed)] = packed
    return bits


def shifted(bits: Bits) -> Bits:
    """Each bit moved one place on."""
    moved = bits << np.uint64(1)
    moved[1:] |= bits[:-1] >> np.uint64(63)
    return moved


def clear(bits: Bits, places: Indexes) -> None:
    np.bitwise_and.at(bits, places >> 6, ~(np.uint64(1) << (places & 63).astype(np.uint64)))


def places_of(bits: Bits) -> Indexes:
    filled = np.flatnonzero(bits.view(np.uint8) != 0)
    places = np.flatnonzero(np.unpackbits(bits.view(np.uint8).take(filled), bitorder="little").view(bool))
    return filled.take(places >> 3) << 3 | places & 7


def selected(values: npt.NDArray[np.uint8], bits: Bits) -> npt.NDArray[np.uint8]:
    """The values whose bits are set, which Arrow finds in under half the time that NumPy does."""
    array = pa.Array.from_buffers(pa.uint8(), len(values), [None, pa.py_buffer(values)])
    kept = array.filter(pa.Array.from_buffers(pa.bool_(), len(values), [None, pa.py_buffer(bits)]))
    return np.frombuffer(kept.buffers()[1], np.uint8, len(kept))
