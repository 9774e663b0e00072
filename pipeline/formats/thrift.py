"""As much of Thrift's compact protocol as the metadata of a Parquet file needs. Unknown fields pass through."""

import io
from typing import Any

I32, I64, BINARY, LIST, STRUCT = 5, 6, 8, 9, 12
_BOOLEANS, _BYTE, _INTEGERS = (1, 2), 3, (4, I32, I64)
_LONG_LIST = 15

Struct = dict[int, list[Any]]  # By field number, a type and a value. The value of a list is a type and the items.


def read_struct(stream: io.BytesIO) -> Struct:
    struct: Struct = {}
    number = 0
    while head := stream.read(1)[0]:
        number, kind = number + (head >> 4) if head >> 4 else _read(stream, I32), head & 15
        struct[number] = [kind, b"" if kind in _BOOLEANS else _read(stream, kind)]
    return struct


def _read(stream: io.BytesIO, kind: int) -> Any:
    if kind in _INTEGERS:
        return (zigzag := _read_varint(stream)) >> 1 ^ -(zigzag & 1)
    if kind == LIST:
        size, inner = divmod(stream.read(1)[0], 16)
        return inner, [_read(stream, inner) for _ in range(_read_varint(stream) if size == _LONG_LIST else size)]
    if kind == STRUCT:
        return read_struct(stream)
    assert kind in (BINARY, _BYTE), kind
    return stream.read(_read_varint(stream) if kind == BINARY else 1)


def _read_varint(stream: io.BytesIO) -> int:
    byte = stream.read(1)[0]
    return byte if byte < 128 else byte - 128 + (_read_varint(stream) << 7)


def encoded_struct(struct: Struct) -> bytes:
    pieces, before = [], 0
    for number, (kind, value) in sorted(struct.items()):
        step, before = number - before, number
        head = bytes([step << 4 | kind]) if 0 < step < 16 else bytes([kind]) + _encoded(number, I32)
        pieces.append(head + _encoded(value, kind))
    return b"".join(pieces) + b"\0"


def _encoded(value: Any, kind: int) -> bytes:
    """A struct may be given as its bytes."""
    if kind in _INTEGERS:
        return varint(value << 1 ^ value >> 63)
    if kind == LIST:
        inner, items = value
        head = bytes([min(len(items), _LONG_LIST) << 4 | inner]) + varint(len(items)) * (len(items) >= _LONG_LIST)
        return head + b"".join(_encoded(item, inner) for item in items)
    if isinstance(value, dict):
        return encoded_struct(value)
    return varint(len(value)) * (kind == BINARY) + bytes(value)


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
