"""Helpers for kernels that read valid UTF-8."""

from typing import Any

import numpy as np
import numpy.typing as npt
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from databundle.pipes.quality.characters import SPACE
from databundle.pipes.quality.compiling import kernel

Bytes = npt.NDArray[np.uint8]

_ONES, _LOW_BITS, _HIGH_BITS = (np.uint64(0x0101010101010101 * byte) for byte in (1, 0x7F, 0x80))


@kernel()
def decode(data: Bytes, at: int) -> tuple[int, int]:
    """The code point that starts here, and where the next one does."""
    code = int(np.int64(data[np.uint64(at)]))
    if code < 0x80:
        return code, at + 1
    size = 2 + (code >= 0xE0) + (code >= 0xF0)
    code &= 0x7F >> size
    for following in range(at + 1, at + size):
        code = code << 6 | data[np.uint64(following)] & 0x3F
    return code, at + size


@kernel()
def previous(data: Bytes, at: int) -> int:
    """Where the character that ends here starts."""
    at -= 1
    while data[np.uint64(at)] & 0xC0 == 0x80:
        at -= 1
    return at


@kernel()
def length(data: Bytes, start: int, stop: int) -> int:
    """In code points."""
    count = 0
    for at in range(start, stop):
        count += data[np.uint64(at)] & 0xC0 != 0x80
    return count


@kernel()
def strip(data: Bytes, start: int, stop: int, classes: Bytes) -> tuple[int, int]:
    while start < stop:
        code, following = decode(data, start)
        if not classes[code] & SPACE:
            break
        start = following
    while start < stop and classes[decode(data, previous(data, stop))[0]] & SPACE:
        stop = previous(data, stop)
    return start, stop


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    first = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(first, [arguments[1]]), context.get_value_type(types.uint64).as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def _load(_: Any, data: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=1)

    return types.uint64(data, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _store(_: Any, data: Any, at: Any, block: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=1)
        return context.get_dummy_value()

    return types.none(data, types.int64, types.uint64), generate


@kernel()
def eight_bytes(data: Bytes, at: int) -> Any:
    """As a *block*: one uint64, with the first byte lowest. All eight must lie within the array."""
    return _load(data, at)


@kernel()
def put_eight_bytes(data: Bytes, at: int, block: Any) -> None:
    _store(data, at, block)


@kernel()
def outside(block: Any, first: int, last: int) -> Any:
    """The high bit of each byte of a block that is not in a range of ASCII."""
    low = block & _LOW_BITS
    return (block | ~(low + _ONES * np.uint64(0x80 - first)) | low + _ONES * np.uint64(0x7F - last)) & _HIGH_BITS


@kernel()
def equal_to(block: Any, character: int) -> Any:
    return outside(block, character, character) ^ _HIGH_BITS


@kernel()
def before_first(high_bits: Any) -> int:
    """How many bytes come before the first that has its bit, from 0 to 8."""
    return int(np.int64(trailing_zeros(high_bits))) >> 3


@kernel()
def leading_letters(block: Any) -> int:
    """How many ASCII letters a block starts with."""
    return before_first(outside(block | _ONES * np.uint64(0x20), 0x61, 0x7A))


@kernel()
def find(data: Bytes, at: int, stop: int, character: int) -> int:
    """Where an ASCII character comes next, or `stop`."""
    while at + 8 <= stop:
        found = equal_to(eight_bytes(data, at), character)
        if found:
            return at + before_first(found)
        at += 8
    while at < stop and data[at] != character:
        at += 1
    return at


@kernel()
def mixed(value: Any) -> Any:
    """Spreads every bit of a uint64 over the others, one to one."""
    value = (value ^ value >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ value >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return value ^ value >> np.uint64(32)


@kernel()
def hash_of(data: Bytes, start: int, stop: int) -> Any:
    """A uint64."""
    value = mixed(np.uint64(stop - start))
    for at in range(start, stop - 7, 8):
        value = mixed(value ^ eight_bytes(data, at))
    rest = np.uint64(0)
    if stop - start >= 8:
        rest = eight_bytes(data, stop - 8)
    else:
        for at in range(start, stop):
            rest = rest << np.uint64(8) | np.uint64(data[at])
    return mixed(value ^ rest)
